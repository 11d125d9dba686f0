"""Shared by `accel` and `accel-bench`: the console, progress bars, and errors as one line."""

import io
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any, NoReturn

import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer.core import TyperCommand

from accel.errors import first_line
from accel.utils.escapes import PrintableStream, escape_logs, printable
from accel.utils.progress import Progress

# Where there is no terminal, long work prints a line this often.
LOG_SECONDS = 30


class _Console(Console):
    def render_str(self, text: str, **style: Any) -> Text:
        """Escapes control characters in every string, including table cells and headings."""
        return super().render_str(printable(text), **style)


class _Command(TyperCommand):
    def invoke(self, call: Any) -> Any:
        """Escapes control characters in all output to a terminal, such as a streamed answer."""
        if not sys.stdout.isatty():
            return super().invoke(call)
        with redirect_stdout(PrintableStream(sys.stdout)):
            return super().invoke(call)


class _App(typer.Typer):
    def command(self, *arguments: Any, **keywords: Any) -> Any:
        keywords.setdefault("cls", _Command)
        return super().command(*arguments, **keywords)


def console(stderr: bool = False) -> Console:
    """Names and model output are never read as markup or escapes, and a pipe gets whole lines."""
    stream = sys.stderr if stderr else sys.stdout
    is_terminal = stream.isatty()
    return _Console(
        # Bypass the escaping stream, which would break the console's styles.
        file=stream.raw_stream if isinstance(stream, PrintableStream) else stream,
        markup=False,
        emoji=False,
        highlight=False,
        width=None if is_terminal else 160,
    )


def note(message: str) -> None:
    console(stderr=True).print(message, soft_wrap=True)


def echo(message: str) -> None:
    console().print(message, soft_wrap=True)


def print_rows(rows: Any, *headings: str) -> None:
    table = Table(*headings, show_header=bool(headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    for column in table.columns:
        column.overflow = "fold"
    console().print(table)


def new_app(description: str) -> typer.Typer:
    return _App(
        help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


def run(app: typer.Typer, name: str) -> None:
    """Runs a command. ACCEL_DEBUG=1 shows the traceback behind an error."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    if isinstance(sys.stdout, io.TextIOWrapper):
        # An answer must not end at the first character that the locale lacks.
        sys.stdout.reconfigure(errors="replace")

    def show_warning(message: Any, *place: Any, **more: Any) -> None:
        note(f"{name}: warning: {message}")

    def stop(number: int, frame: Any) -> NoReturn:
        # Exit by an exception, so that partial output is cleaned up.
        os.write(2, f"{name}: interrupted\n".encode())
        raise SystemExit(128 + number)

    warnings.showwarning = show_warning
    escape_logs()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        app(prog_name=name)
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("ACCEL_DEBUG"):
            raise
        note(f"{name}: error: {first_line(error)}")
        raise SystemExit(1) from None
    finally:
        # Last, since typer sets a hook of its own.
        sys.excepthook = _show_traceback


def _show_traceback(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    sys.stderr.write(printable("".join(traceback.format_exception(error))))


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each label on a terminal, and lines elsewhere, with the time that is left.

    Bars are drawn only when a step ends, so that no thread disturbs a benchmark.
    """
    screen = console(stderr=True)
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    display = bars.Progress(
        *columns,
        bars.TimeRemainingColumn(),
        # Steps differ in length, so a short window's estimate would swing.
        speed_estimate_period=600,
        console=screen,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not screen.is_terminal,
    )
    tasks: dict[str, bars.TaskID] = {}
    logged = time.monotonic()

    def report(label: str, done: int, total: int) -> None:
        nonlocal logged
        if label not in tasks:
            logged = time.monotonic()
            tasks[label] = display.add_task(printable(label))
            display.start()
            if display.disable:
                note(f"{label} ...")
        display.update(tasks[label], completed=done, total=total, refresh=True)
        if display.disable and time.monotonic() - logged > LOG_SECONDS:
            logged, left = time.monotonic(), display.tasks[tasks[label]].time_remaining
            estimate = f", about {timedelta(seconds=left)} left" if left else ""
            note(f"{label}: {done} of {total}{estimate}")

    try:
        yield report
    finally:
        if tasks and not display.disable:
            display.stop()
