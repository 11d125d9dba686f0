"""Reads the records of a data file: JSON, JSON Lines, CSV, Parquet or plain text."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from accel.data import csv_files
from accel.data.chat_logs import folded, is_chat, parsed
from accel.data.encoding import NotTextError, decode_text
from accel.errors import AccelError, first_line

# Fields that are read along with the text's field.
COMPANIONS = ("answer", "task", "tools", "functions", "system")
ANSWERS = ("completion", "input", "context", "output", "response")
PARQUET_ROWS, GZIP_BYTES = 256, 1 << 24

# Each record follows its location, which error messages use.
Records = Iterator[tuple[str, Any]]


def max_bytes() -> int:
    """Reading holds several copies of a text, so a larger one would run out of memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


class RecordReader:
    """Reads the files of `source`, up to `max_bytes()` in all. The text is in one of `fields`."""

    def __init__(self, source: Path, fields: Sequence[str], takes_plain_text: bool) -> None:
        self._source, self._fields, self._takes_plain_text = source, fields, takes_plain_text
        self._bytes = 0

    def read(self, path: Path) -> Records:
        """A plain text file is one record."""
        is_gzipped = path.suffix.lower() == ".gz"
        suffix = (Path(path.stem) if is_gzipped else path).suffix.lower()
        if suffix == ".parquet" and not is_gzipped:
            yield from self._parquet_records(path)
            return
        if not (text := self._text(path, is_gzipped)).strip():
            return
        if suffix in (".json", ".jsonl", ".ndjson"):
            records = _json_records(text, path, suffix, self._fields)
        elif suffix in (".csv", ".tsv"):
            records = _csv_records(text, path, self._fields)
        elif self._takes_plain_text:
            yield str(path), text.strip("\n")
            return
        else:
            raise NotTextError(f"{path} is plain text, so it has no field {self._fields[0]}")
        yield from ((f"{path}, {place}", record) for place, record in records)

    def _text(self, path: Path, is_gzipped: bool) -> str:
        try:
            self._check_size(path, path.stat().st_size)
            content = self._unzipped(path) if is_gzipped else path.read_bytes()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise AccelError(f"{path} is not a whole gzip file: {error}") from error
        except OSError as error:
            raise AccelError(f"cannot read {path}: {error.strerror}") from error
        text = decode_text(content, path)
        self._count(len(content))
        return text

    def _unzipped(self, path: Path) -> bytes:
        pieces = []
        with gzip.open(path) as file:
            while piece := file.read(GZIP_BYTES):
                pieces.append(piece)
                self._check_size(path, (len(pieces) - 1) * GZIP_BYTES + len(piece))
        return b"".join(pieces)

    def _parquet_records(self, path: Path) -> Records:
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                names = folded({name: name for name in file.schema_arrow.names})
                if names.keys().isdisjoint(self._fields):
                    raise AccelError(f"{path}: {csv_files.lacks_column(self._fields, list(names))}")
                wanted = (*self._fields, *COMPANIONS, *ANSWERS)
                columns, row = [column for name, column in names.items() if name in wanted], 0
                for batch in file.iter_batches(PARQUET_ROWS, columns=columns):
                    self._count(batch.nbytes)
                    for record in batch.to_pylist():
                        yield f"{path}, row {(row := row + 1)}", record
        except (pyarrow.ArrowException, OSError) as error:
            raise AccelError(f"cannot read {path} as Parquet: {first_line(error)}") from error

    def _count(self, size: int) -> None:
        self._bytes += size
        self._check_size(self._source, self._bytes)

    @staticmethod
    def _check_size(path: Path, size: int) -> None:
        if size > (most := max_bytes()):
            raise AccelError(
                f"{path} has more than {most:,} bytes, a quarter of the memory; give a sample of it"
            )


def _json_records(text: str, path: Path, suffix: str, fields: Sequence[str]) -> Records:
    """JSON and JSON Lines are both read as a sequence of values, whatever the file's suffix."""

    def has_field(record: dict[str, Any]) -> bool:
        return not folded(record).keys().isdisjoint(fields)

    decoder, content = json.JSONDecoder(strict=False), re.compile(r"\S")
    position, counted, line = 0, 0, 1
    while start := content.search(text, position):
        is_first = not position
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A JSON Lines record that is cut short fails only in the line after it.
            is_record = suffix != ".json" and not text.startswith(("{\n", "[\n"), counted)
            line = line if is_record else error.lineno
            raise AccelError(f"{path}, line {line}: invalid JSON ({error.msg})") from error
        except RecursionError as error:
            raise AccelError(f"{path}, line {line}: the JSON is nested too deeply") from error
        is_whole_file = is_first and not content.search(text, position)
        value = _unwrapped(value, fields) if is_whole_file and isinstance(value, dict) else value
        if isinstance(value, list) and (not is_chat(value) or any(map(has_field, value))):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _unwrapped(file: dict[str, Any], fields: Sequence[str]) -> Any:
    """The records of a file such as `{"data": [...]}`, or else the file as one record."""
    lists = [item for item in file.values() if isinstance(item, list)]
    if len(lists) != 1:
        return file
    if not (names := folded(file).keys() & fields):
        return lists[0]
    # These two are also usual names beside, or for, a list of records.
    is_ambiguous = names <= {"conversations", "instruction"} and not folded(file).keys() & ANSWERS
    return lists[0] if is_ambiguous and lists[0] and not is_chat(lists[0]) else file


def _csv_records(text: str, path: Path, fields: Sequence[str]) -> Records:
    for line, record in csv_files.read_rows(text, path, fields, ("answer", "task", "tools")):
        # A cell may hold a serialized list.
        for name in record.keys() & {*fields, "completion"} - {"text"}:
            cell = parsed(record[name])
            if is_chat(cell) or (name == "turns" and isinstance(cell, list)):
                record[name] = cell
        yield f"line {line}", record
