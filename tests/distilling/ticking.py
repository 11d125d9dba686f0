"""A script: the `accel` command on the tests' clock, so that a slow machine trains as much."""

import runpy

import pytest

from accel.compression.weights.distillation.budget import Budget
from tests.distilling.conftest import Clock

clock, report = Clock(pytest.MonkeyPatch()), Budget.report
Budget.report = lambda *given: (clock.progress("", 0, 0), report(*given))
runpy.run_module("accel", run_name="__main__")
