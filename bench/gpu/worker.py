"""Runs one part of the check in this process, and appends its rows to a file as they come."""

import importlib
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from accel.cli import terminal
from accel.errors import AccelWarning
from bench.core.results import Row
from bench.gpu.parts import PARTS, SERVER
from bench.gpu.processes import STOPPED_EARLY, read_rows
from bench.gpu.stage import OutOfTimeError, Stage
from quant.kernels import backends


def rows_of(name: str, stage: Stage, entries: Sequence[str] = ()) -> Iterator[Row]:
    """The part's rows, and one for each fallback that accel announces on the way."""
    module, _, function = PARTS[name].function.rpartition(".")
    part = getattr(importlib.import_module(f"bench.gpu.{module}"), function)
    torch.manual_seed(0)
    with ExitStack() as stack:
        if not PARTS[name].has_model:
            stack.enter_context(stage.device)
            stack.enter_context(backends.use_triton())
        heard: list[Row] = []

        def hear(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
            # The log keeps it if the part crashes before its next row.
            terminal.note(f"warning: {message}")
            if category is AccelWarning:
                heard.append({"warning": str(message)})

        stack.enter_context(warnings.catch_warnings(action="default", category=AccelWarning))
        warnings.showwarning = hear
        for row in part(stage, entries) if name in ("sweep", SERVER) else part(stage):
            yield from (*heard, row)
            heard.clear()


def main(name: str, size: str, deadline: str, path: str, *entries: str) -> int:
    stage = Stage(size == "rehearsal", float(deadline), read_rows(Path(path)))
    with Path(path).open("a", buffering=1) as file:
        try:
            for row in rows_of(name, stage, entries):
                print(json.dumps(row), file=file)
        except OutOfTimeError:
            return STOPPED_EARLY
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
