"""Reads the text that users give with `--data`, as they happen to save it."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.errors import AccelError, warn

# The last two are those of GSM8K and of MT-Bench, whose first turn is taken.
FIELDS = ("messages", "text", "prompt", "question", "turns")
# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20


@dataclass(frozen=True)
class Sample:
    """Plain `text`, or chat `messages`. A prompt is a chat with one message, from the user."""

    text: str = ""
    messages: tuple[dict[str, str], ...] = ()
    task: str = ""


class NotTextError(AccelError):
    pass


def read_samples(source: str | Path) -> list[Sample]:
    """Every sample in a file, or in the files below a folder, in order."""
    path = Path(source).expanduser()
    if not path.exists():
        raise AccelError(f"there is no file or folder {path}")
    samples = list(_read_folder(path) if path.is_dir() else _read_file(path))
    if not samples:
        raise AccelError(f"{path} holds no text")
    return samples


def read_answered(source: str | Path) -> list[tuple[str, Sample, str]]:
    """Each prompt in a file, between its place and its record's `answer`."""
    path, found = Path(source).expanduser(), []
    for place, record in _records(path):
        if sample := _sample(record, place):
            answer = _folded(record).get("answer") if isinstance(record, dict) else None
            if isinstance(answer, bool) or not isinstance(answer, str | int | float):
                raise AccelError(f"{place}: the record needs an answer, as text or a number")
            found.append((place, sample, str(answer)))
    if not found:
        raise AccelError(f"{path} holds no questions")
    return found


def decode_text(raw: bytes, path: Path | str) -> str:
    """The text in any usual encoding, with plain line ends. `path` is for messages."""
    text = _decode(raw, path)
    if control := re.search(r"[\x00-\x08]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise NotTextError(f"{path}, line {line}: this is binary data, not text")
    return re.sub(r"\r*\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def _decode(raw: bytes, path: Path | str) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if encoding is None:
        # Without a mark, UTF-16 shows by a zero in every other byte.
        even, odd = raw[:4096:2].count(0), raw[1:4096:2].count(0)
        if max(even, odd) > max(len(raw[:4096]) // 8, 8 * min(even, odd)):
            encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        # Text with valid multi-byte characters is damaged UTF-8, and not in a code page.
        if encoding or 0 in raw or not raw.decode("utf-8", "ignore").isascii():
            kind = NotTextError if 0 in raw and not encoding else AccelError
            raise kind(f"{path}, line {line}: not valid {encoding or 'UTF-8'} text") from error
    warn(f"{path}, line {line}: not UTF-8, so the file is read as Windows-1252")
    return raw.decode("cp1252", "replace")


def _read_folder(folder: Path) -> Iterator[Sample]:
    skipped, size = [], 0
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parent.parts)
        if path.is_file() and not hidden and not path.name.startswith("."):
            try:
                yield from _read_file(path)
            except NotTextError:
                skipped.append(path)
            else:
                _check_size(size := size + path.stat().st_size, folder)
    if skipped:
        warn(f"skipped {len(skipped)} files that are not text, such as {skipped[0]}")


def _read_file(path: Path) -> Iterator[Sample]:
    for place, record in _records(path):
        if sample := _sample(record, place):
            yield sample


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its place, for messages. A plain text is one record."""
    try:
        _check_size(path.stat().st_size, path)
        text, suffix = decode_text(path.read_bytes(), path), path.suffix.lower()
    except OSError as error:
        raise AccelError(f"cannot read {path}: {error.strerror}") from error
    if not text.strip():
        return
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        yield str(path), text.strip("\n")
        return
    for place, record in (_json_records if "json" in suffix else _csv_records)(text, path):
        yield f"{path}, {place}", record


def most_bytes() -> int:
    """Reading holds several copies of a text, so more would only end in the kernel's kill."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _check_size(size: int, path: Path) -> None:
    if size > (most := most_bytes()):
        raise AccelError(
            f"{path} has more than {most:,} bytes, a quarter of the memory; give a sample of it"
        )


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """JSON and JSON Lines are both a run of values, whatever the file is called."""
    decoder, content = json.JSONDecoder(strict=False), re.compile(r"\S")
    position, counted, line = 0, 0, 1
    while start := content.search(text, position):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A JSON Lines record that is cut short fails only in the line after it.
            is_record = path.suffix.lower() != ".json" and text[counted : counted + 2] not in (
                "{\n",
                "[\n",
            )
            raise AccelError(
                f"{path}, line {line if is_record else error.lineno}: invalid JSON ({error.msg})"
            ) from error
        except RecursionError as error:
            raise AccelError(f"{path}, line {line}: the JSON is nested too deeply") from error
        if isinstance(value, dict) and not set(_folded(value)) & set(FIELDS):
            lists = [item for item in value.values() if isinstance(item, list)]
            is_whole_file = line == 1 and not content.search(text, position)
            value = lists[0] if len(lists) == 1 and is_whole_file else value
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _csv_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    lines = text.split("\n")
    start, delimiter, header = _find_header(lines, path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = io.StringIO("\n".join(lines[start + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = start + 2
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                if len(header) > 1:
                    raise csv.Error(
                        f"{len(row)} cells under {len(header)} headings; quote the text"
                    )
                row = [lines[line - 1]]
            if any(cell.strip() for cell in row) and [c.strip().lower() for c in row] != header:
                yield (
                    f"line {line}",
                    dict.fromkeys(header, "") | dict(zip(header, row, strict=False)),
                )
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise AccelError(f"{path}, line {line}: {error}") from error


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names. Spreadsheets often put a title above it."""
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if set(names := [cell.strip().lower() for cell in cells]) & set(FIELDS):
                return index, delimiter, names
    raise AccelError(f"{path}, line 1: no column is named text, prompt or messages")


def _folded(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _is_chat(value: list[Any]) -> bool:
    return bool(value) and all(isinstance(item, dict) and "role" in _folded(item) for item in value)


def _sample(record: Any, place: str) -> Sample | None:
    """None for a blank record."""
    if record is None or record == {}:
        return None
    if isinstance(record, str | list):
        record = {"text" if isinstance(record, str) else "messages": record}
    fields = _folded(record) if isinstance(record, dict) else {}
    if not set(fields) & set(FIELDS):
        found = f" (it has {', '.join(fields)})" if fields else ""
        raise AccelError(f"{place}: the record has no text, prompt or messages{found}")
    task = "" if fields.get("task") is None else str(fields["task"]).strip()
    for name in FIELDS:
        value = fields.get(name)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            continue
        if name == "messages" or (name == "prompt" and isinstance(value, list)):
            return Sample(messages=_messages(value, place), task=task)
        if name == "turns" and isinstance(value, list):
            value = value[0]
        text = _string(value, f"{place}: {name}")
        if name == "text":
            return Sample(text, task=task)
        return Sample(messages=({"role": "user", "content": text},), task=task)
    return None


def _string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise AccelError(f"{what} must be a string, not {type(value).__name__}")
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return value.encode("utf-8", "replace").decode()


def _messages(value: Any, place: str) -> tuple[dict[str, str], ...]:
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except ValueError as error:
            raise AccelError(f"{place}: messages is not valid JSON") from error
    if not isinstance(value, list) or not _is_chat(value):
        raise AccelError(f"{place}: messages must be a list of objects with a role and content")
    messages = []
    for message in map(_folded, value):
        content = message.get("content", ...) or ""
        if isinstance(content, list):
            content = "".join(
                str(part.get("text", "")) for part in content if isinstance(part, dict)
            )
        if content is ...:
            raise AccelError(f"{place}: a message has no content")
        role = _string(message["role"], f"{place}: a role").strip().lower()
        messages.append({"role": role, "content": _string(content, f"{place}: content")})
    return tuple(messages)
