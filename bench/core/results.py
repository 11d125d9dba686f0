"""Results as tables and as JSON. docs/benchmarks.md describes the format."""

import datetime
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import JustifyMethod
from rich.table import Table

from accel.cli import terminal
from accel.utils.units import size
from accel.version import __version__
from quant import native

FORMAT_VERSION = 1
# These columns repeat parts of a setting's name, so tables omit them.
NAME_PARTS = ("kv_format", "policy")
SPREAD = ("median", "low", "high")

Row = dict[str, Any]


@dataclass(frozen=True)
class Section:
    """`name` is the key in JSON. A cell is text, a number, a `timing.spread` or None."""

    name: str
    title: str
    rows: list[Row]

    def columns(self) -> dict[str, bool]:
        """The columns to show, and whether each holds text."""
        names = dict.fromkeys(key for row in self.rows for key in row if key not in NAME_PARTS)
        return {name: any(isinstance(row.get(name), str) for row in self.rows) for name in names}


def as_document(
    benchmark: str, settings: dict[str, Any], sections: Sequence[Section], gpu: Row | None = None
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": benchmark,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "machine": machine(gpu),
        "settings": settings,
        "titles": {section.name: section.title for section in sections},
        "results": {section.name: section.rows for section in sections},
    }


def machine(gpu: Row | None = None) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "threads": torch.get_num_threads(),
        "kernels": native.cpu_backend(),
        "python": platform.python_version(),
        # `scripts/gpu-check` runs without being installed.
        "accel-llm": __version__,
        **{package: metadata.version(package) for package in ("torch", "transformers")},
        **(gpu or {}),
    }


def print_sections(sections: Sequence[Section], gpu: Row | None = None) -> None:
    screen = terminal.console()
    for section in sections:
        columns = section.columns()
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column, is_text in columns.items():
            justify: JustifyMethod = "left" if is_text else "right"
            table.add_column(heading(column), justify=justify, overflow="fold")
        for row in section.rows:
            table.add_row(*(cell(column, row.get(column)) for column in columns))
        screen.print(f"\n{section.title}", style="bold")
        screen.print(table)
    about = ", ".join(f"{key} {value}" for key, value in machine(gpu).items())
    screen.print(f"\n{about}", style="dim")


def heading(column: str) -> str:
    words = column.replace("_per_second", "/s").replace("_", " ")
    return re.sub(r"\b(kv|kl|sdpa|f16|gpu|cuda)\b", lambda word: word[0].upper(), words)


def cell(column: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{_number(value['median'])} ({_number(value['low'])}–{_number(value['high'])})"
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if column.endswith("bytes"):
        return size(value)
    return _number(value) if isinstance(value, float) else f"{value:,}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
