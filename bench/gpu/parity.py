"""Runs the tests that all back ends of an operator share, on Triton."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from bench.core.results import Row
from bench.gpu import pytest_rows
from bench.gpu.stage import OutOfTimeError, Stage

ROOT = Path(__file__).parents[2]
TESTS = ("tests/kernels", "tests/store/test_codecs.py")
# The other checks run meanwhile, and each worker has a CUDA context.
SPARE_CORES, MOST_WORKERS = 5, 12
# A test that has begun may have several kernels to compile.
LAST_TEST_SECONDS = 25


def run_tests(stage: Stage) -> Iterator[Row]:
    chosen = stage.pick("triton", "triton and (heads_may_differ or thin_part)")
    options = ["-k", chosen, "-o", "addopts=", "--tb=short", "-p", pytest_rows.__name__]
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) - SPARE_CORES)
    if workers > 1 and find_spec("xdist") and not stage.is_rehearsal:
        options += ["-n", str(workers), "--maxschedchunk", "1"]
    (rows, pipe), outcomes = os.pipe(), Counter[str]()
    last_start = str(stage.deadline - LAST_TEST_SECONDS)
    env = os.environ | {pytest_rows.PIPE: str(pipe), pytest_rows.LAST_START: last_start}
    env["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, "-m", "pytest", *TESTS, *options]
    with subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[pipe]) as run, open(rows) as lines:
        os.close(pipe)
        for row in map(json.loads, lines):
            outcomes[row["outcome"]] += 1
            if row["outcome"] != pytest_rows.NOT_REACHED:
                yield row
    has_tests = outcomes["passed"] + outcomes[pytest_rows.NOT_REACHED] > 0
    yield {"test": "all", **outcomes, "ok": run.returncode == 0 and has_tests}
    if outcomes[pytest_rows.NOT_REACHED]:
        raise OutOfTimeError
