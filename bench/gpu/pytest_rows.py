"""A pytest plugin that sends each test's outcome down a pipe as soon as it is known."""

import json
import os
from typing import Any

PIPE = "ACCEL_TEST_ROWS"

_pipe: list[int] = []


def pytest_configure(config: Any) -> None:
    # xdist's workers pass their reports on to the first process.
    if not hasattr(config, "workerinput"):
        _pipe.append(int(os.environ[PIPE]))


def pytest_runtest_logreport(report: Any) -> None:
    if not _pipe or (report.passed and report.when != "call"):
        return
    row = {"test": report.nodeid.rpartition("::")[2], "outcome": report.outcome}
    if not report.passed:
        row["reason"] = report.longreprtext.strip()[-300:]
    line = json.dumps(row | {"ok": not report.failed}) + "\n"
    os.write(_pipe[0], line.encode())
