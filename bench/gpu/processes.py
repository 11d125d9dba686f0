"""Runs each part of the check in its own process, since a fault poisons a CUDA context."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from bench.core.results import Row

LOG_CHARACTERS = 3000
# The exit status of a part that has left cases out to end in time.
STOPPED_EARLY = 75


class Outcome(NamedTuple):
    """`rows` are what the part wrote before it ended. `code` is None if it ran out of time."""

    rows: list[Row]
    code: int | None
    seconds: float
    log: str


def run_together(
    earlier: Mapping[str, Sequence[Row]],
    rehearse: bool,
    keys: Sequence[str],
    limit: float,
    on_rows: Callable[[str, list[Row]], None],
) -> dict[str, Outcome]:
    """`earlier` has the parts to run, each with the rows that it goes on from."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        started, outcomes = time.monotonic(), {}
        running: dict[str, subprocess.Popen[bytes]] = {}
        stack.callback(_stop_all, running)
        sizes = {}
        for name, rows in earlier.items():
            sizes[name] = (folder / name).write_text("".join(f"{json.dumps(x)}\n" for x in rows))
            running[name] = _start(name, rehearse, keys, started + limit, folder)
        while running:
            time.sleep(0.1)
            seconds = time.monotonic() - started
            for name, process in list(running.items()):
                if (code := process.poll()) is not None or seconds > limit:
                    _stop(running.pop(name))
                    log = (folder / f"{name}.log").read_text(errors="replace")[-LOG_CHARACTERS:]
                    outcomes[name] = Outcome(read_rows(folder / name), code, seconds, log)
                elif growth := (folder / name).stat().st_size - sizes[name]:
                    sizes[name] += growth
                    on_rows(name, read_rows(folder / name))
    return outcomes


def read_rows(path: Path) -> list[Row]:
    """Leaves out a last line that is still being written."""
    return list(map(json.loads, path.read_text().split("\n")[:-1]))


def _start(
    name: str, rehearse: bool, keys: Sequence[str], deadline: float, folder: Path
) -> "subprocess.Popen[bytes]":
    # A process either interprets kernels or compiles them.
    env = os.environ | {"TRITON_INTERPRET": str(int(rehearse and name != "disassembly"))}
    if rehearse:
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    arguments = [
        name,
        "rehearsal" if rehearse else "real",
        str(deadline),
        str(folder / name),
        *keys,
    ]
    command = [sys.executable, "-m", "bench.gpu.worker", *arguments]
    with (folder / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, env=env, stdout=log, stderr=log, process_group=0)


def _stop_all(running: "dict[str, subprocess.Popen[bytes]]") -> None:
    for process in running.values():
        _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Kills the process group: a crashed part's workers would keep their memory on the card."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
