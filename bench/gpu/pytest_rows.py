"""A pytest plugin that sends each test's outcome down a pipe, and starts none after a deadline."""

import json
import os
import time
from collections import Counter
from typing import Any

import pytest

PIPE, LAST_START = "ACCEL_TEST_ROWS", "ACCEL_TEST_LAST_START"
NOT_REACHED = "not_reached"

_pipe: list[int] = []


def pytest_configure(config: Any) -> None:
    # xdist's workers pass their reports on to the first process.
    if not hasattr(config, "workerinput"):
        _pipe.append(int(os.environ[PIPE]))


def pytest_itemcollected(item: Any) -> None:
    """`-k triton` also finds a test that gets its back end from a fixture."""
    item.extra_keyword_matches.update(item.fixturenames)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Every test's first case goes before any second one, so that a short run meets each kernel."""
    seen, places = Counter[str](), {}
    for item in items:
        seen[test := item.nodeid.partition("[")[0]] += 1
        places[item] = seen[test]
    items.sort(key=places.__getitem__)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    if time.monotonic() > float(os.environ[LAST_START]):
        pytest.skip(NOT_REACHED)


def pytest_runtest_logreport(report: Any) -> None:
    if not _pipe or (report.passed and report.when != "call"):
        return
    row = {"test": report.nodeid.rpartition("/")[2], "outcome": report.outcome}
    if not report.passed:
        row["reason"] = report.longreprtext.strip()[-300:]
    if report.skipped and NOT_REACHED in row["reason"]:
        row["outcome"] = NOT_REACHED
    line = json.dumps(row | {"ok": not report.failed}) + "\n"
    os.write(_pipe[0], line.encode())
