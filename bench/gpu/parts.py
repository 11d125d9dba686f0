"""Runs one part of the check in this process, and appends its rows to a file as they come."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from bench.core.results import Row
from bench.gpu import attention, disassembly, eviction, graphs, packed, pytest_rows, scan, sweep
from bench.gpu.stage import Stage
from quant.kernels import backends

ROOT = Path(__file__).parents[2]


def parity(stage: Stage) -> Iterator[Row]:
    """The tests that all back ends of an operator share."""
    chosen = stage.pick("triton", "triton and (heads_may_differ or thin_part)")
    workers = ["-n", str(max(1, min(12, (os.cpu_count() or 1) - 3)))] if find_spec("xdist") else []
    options = ["-k", chosen, "-o", "addopts=", "--tb=short", "-p", pytest_rows.__name__]
    names = ("attention", "triton", "packed", "eviction", "scan")
    tests = [f"tests/kernels/test_{name}.py" for name in names]
    tests += ["tests/store/test_codecs.py", *stage.pick(workers, [])]
    (rows, pipe), outcomes = os.pipe(), Counter[str]()
    env = os.environ | {pytest_rows.PIPE: str(pipe)}
    command = [sys.executable, "-m", "pytest", *tests, *options]
    with subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[pipe]) as run, open(rows) as lines:
        os.close(pipe)
        for row in map(json.loads, lines):
            outcomes[row["outcome"]] += 1
            yield row
    yield {"test": "all", **outcomes, "ok": run.returncode == 0 and outcomes["passed"] > 0}


def decode(stage: Stage) -> Iterator[Row]:
    # Importing transformers takes seconds, which the other parts need not spend.
    from bench.gpu import decoding

    return decoding.decode(stage)


def run(name: str, stage: Stage, keys: Sequence[str], output: Path) -> None:
    parts: dict[str, Callable[[Stage], Iterator[Row]]] = {
        "parity": parity,
        "graphs": graphs.rejections,
        "replay": graphs.replay,
        "disassembly": disassembly.report,
        "sweep": partial(sweep.sweep, keys=keys),
        "attention": attention.compare,
        "packed": packed.compare,
        "eviction": eviction.compare,
        "scan": scan.compare,
        "decode": decode,
    }
    torch.manual_seed(0)
    torch.set_default_device(stage.device)
    with backends.use_triton(), output.open("w", buffering=1) as file:
        for row in parts[name](stage):
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    part, size, path, *entries = sys.argv[1:]
    run(part, Stage(size == "rehearsal"), entries, Path(path))
