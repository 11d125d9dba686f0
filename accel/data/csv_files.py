"""Reads CSV and TSV as spreadsheets save them and people type them."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.errors import AccelError

DELIMITERS = ",;\t|"
# The header is looked for in this many rows that are not blank.
HEAD_ROWS = 20
# Text holds no NUL, so with this delimiter each row is one cell.
_NO_DELIMITER = "\0"
_NUMBER = re.compile(r"[-+$€£]?\d[-\d.,:/ %]*")
_PROSE = re.compile(r"\S+\s.*|.*[.?!？。]", re.DOTALL)
_NOT_A_HEADING = re.compile(rf"{_NUMBER.pattern}|.* .*[.?!]|.*[,;\t|？。].*|.*:|# .*", re.DOTALL)


@dataclass(frozen=True)
class _Row:
    """The lines are counted from 1, and the cells are stripped and in lower case."""

    first_line: int
    last_line: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that a spreadsheet pads a row with."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell), default=0)

    @property
    def has_values(self) -> bool:
        """Whether a cell is a number, a sentence or a label, which headings seldom are."""
        return any(map(_NOT_A_HEADING.fullmatch, self.cells))

    def columns(self, names: Collection[str]) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if cell in names}


def read_rows(
    text: str, path: Path, names: Sequence[str], optional: Collection[str] = ()
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's line number, and its cells keyed by their lower-case headings.

    The header must have one of `names`. No column in `names` or `optional` may appear twice.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, path, names)
    headings = header.cells
    for name in (*names, *optional):
        if headings.count(name) > 1:
            raise AccelError(f"{path}, line {header.first_line}: two columns are named {name}")
    # People do not quote the commas in a single column.
    delimiter = header.delimiter if len(headings) > 1 else _NO_DELIMITER
    body = itertools.islice(io.StringIO(text), header.last_line, None)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = header.last_line + 1
    try:
        for cells in reader:
            row = _Row(line, line, delimiter, _folded(cells))
            if row.width > len(headings):
                raise AccelError(
                    f"{path}, line {line}: {len(cells)} cells under {len(headings)} headings; "
                    "quote the text"
                )
            # Joined exports repeat the header.
            if row.width and row.cells[: row.width] != headings[: header.width]:
                yield line, dict.fromkeys(headings, "") | dict(zip(headings, cells, strict=False))
            line = header.last_line + 1 + reader.line_num
    except csv.Error as error:
        raise AccelError(
            f"{path}, line {line}: a cell that starts with a quote does not end with one; "
            'quote the whole cell, and write each quote in it as ""'
        ) from error


def _find_header(text: str, path: Path, names: Sequence[str]) -> _Row:
    """A name alone does not make a header: a title or a value may be the same word."""
    heads = {delimiter: _head(text, delimiter) for delimiter in DELIMITERS}
    rows = sorted(itertools.chain(*heads.values()), key=lambda r: (r.first_line, -len(r.cells)))
    named = [row for row in rows if row.columns(names)]
    if not named:
        widest = max(rows, key=lambda row: row.width * (not row.has_values), default=None)
        raise AccelError(f"{path}, {_lacks(widest, names)}")

    header, titles = named[0], 0
    for row in named[1:]:
        if _is_title_of(header, row, heads[row.delimiter], names):
            header, titles = row, row.first_line
    above = [row for row in rows if titles < row.first_line < header.first_line and row.width > 1]
    below = [row for row in heads[header.delimiter] if row.first_line > header.first_line]
    if _is_record(header, above, below, names):
        real = max(above, key=lambda row: row.width, default=header)
        hint = f"; if line {header.first_line} is the header, delete the lines above it"
        raise AccelError(f"{path}, {_lacks(real, names)}{hint * (not header.has_values)}")
    if header.width == 1 < len(header.cells) and below and below[0].width > 1:
        raise AccelError(
            f"{path}, line {header.first_line}: this may be a title or a header, since line "
            f"{below[0].first_line} has cells under no heading; name every column"
        )
    return header


def _head(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    line = 1
    for cells in reader:
        if any(cell.strip(f"{DELIMITERS} ") for cell in cells):
            rows.append(_Row(line, reader.line_num, delimiter, _folded(cells)))
        if len(rows) > HEAD_ROWS:
            break
        line = reader.line_num + 1
    return rows


def _is_title_of(title: _Row, row: _Row, head: list[_Row], names: Sequence[str]) -> bool:
    """Whether `row`, further down, is the header of a table that `title` stands above."""
    between = [r for r in head if title.first_line < r.first_line < row.first_line]
    below = [r for r in head if r.first_line > row.first_line]
    if row.first_line == title.first_line or not below:
        return False
    is_table = not between and all(len(r.cells) == len(row.cells) for r in below)
    has_prose = is_table and _heads_prose(row, below, names)
    if has_prose and not _heads_prose(title, [row, *below], names):
        return True
    if row.has_values or any(r.width >= row.width for r in between):
        return False
    if row.width > title.width:
        return 2 * sum(row.width <= len(r.cells) <= len(row.cells) for r in below) >= len(below)
    is_set_apart = row.first_line > title.last_line + 1 and row.width == 1
    return title.has_values or (is_set_apart and not between)


def _is_record(row: _Row, above: list[_Row], below: list[_Row], names: Sequence[str]) -> bool:
    """Whether the name in `row` is a value, as in a column of types."""
    recurs = any(r.columns(names) & row.columns(names) for r in below if r.cells != row.cells)
    if row.has_values:
        has_prose = any(map(_PROSE.fullmatch, row.cells)) and not _heads_prose(row, below, names)
        return bool(above or recurs or has_prose or _NUMBER.fullmatch(row.cells[0]))
    headers = [r for r in above if r.width >= row.width and not r.has_values]
    # Notes above a table end with a blank line.
    is_set_apart = all(r.last_line + 1 < row.first_line for r in above)
    return bool(headers) and (recurs or not is_set_apart)


def _heads_prose(row: _Row, below: list[_Row], names: Sequence[str]) -> bool:
    """Whether a column that `row` names holds more than single words and numbers."""
    cells = (r.cells[at] for r in below for at in row.columns(names) if at < len(r.cells))
    return any(map(_PROSE.fullmatch, cells))


def lacks_column(names: Sequence[str], found: Sequence[str]) -> str:
    listed = ", ".join(cell[:30] for cell in found[:40] if cell).replace("\n", " ")
    return f"{_no_column(names)} (it has {listed}); name one with --data-field"


def _no_column(names: Sequence[str]) -> str:
    return "no column is named " + " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _lacks(row: _Row | None, names: Sequence[str]) -> str:
    if row is None:
        return f"line 1: {_no_column(names)}"
    if not row.has_values:
        return f"line {row.first_line}: {lacks_column(names, row.cells)}"
    found = ", ".join(cell[:30] for cell in row.cells[:12] if cell).replace("\n", " ")
    return f"line {row.first_line}: {_no_column(names)}, as this is no header ({found}); add one"


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
