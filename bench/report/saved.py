"""Reads what the benchmarks have saved. docs/benchmarks.md describes the format."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from accel.errors import AccelError
from accel.io.json_files import check_version, read_json
from bench.core.results import FORMAT_VERSION, SPREAD, Row, Section


class Run(NamedTuple):
    file: str
    benchmark: str
    date: str
    machine: Row
    settings: Row
    sections: list[Section]


_ABOUT = {"benchmark": str, "date": str, "machine": dict, "settings": dict}


def read_run(path: Path) -> Run:
    document = read_json(path)
    for name, kind in (_ABOUT | {"results": dict}).items():
        if not isinstance(document.get(name), kind):
            raise AccelError(f"{path} is not a result of accel-bench: it has no valid {name!r}")
    check_version(document, path, FORMAT_VERSION)
    titles = document["titles"] if isinstance(document.get("titles"), dict) else {}
    sections = []
    for name, rows in document["results"].items():
        _check_rows(rows, f"{path}, results.{name}")
        title = titles.get(name) or name.replace("_", " ").capitalize()
        sections.append(Section(name, str(title), rows))
    return Run(path.name, sections=sections, **{name: document[name] for name in _ABOUT})


def is_number(value: Any) -> bool:
    """JSON's integers may be too large for a float."""
    return type(value) is float or (type(value) is int and abs(value) <= sys.float_info.max)


def _check_rows(rows: Any, place: str) -> None:
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise AccelError(f"{place}: this is not a list of rows")
    for number, row in enumerate(rows, 1):
        for column, value in row.items():
            is_spread = isinstance(value, dict) and all(is_number(value.get(k)) for k in SPREAD)
            if not (is_spread or is_number(value) or isinstance(value, str | bool | None)):
                raise AccelError(f"{place}, row {number}: {column!r} is no text, number or timing")
