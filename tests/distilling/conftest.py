import functools
import itertools
import json
import warnings

import pytest

import accel
from accel.compression.weights.distillation.trainer import Trainer
from accel.io.checkpoint import MANIFEST
from tests import tiny

MODULES = "accel.compression.weights.distillation"
# A context of 64 tokens makes short rows, and a rotation needs multiples of 32 inputs.
SHAPE = {"max_position_embeddings": 64, "hidden_size": 64, "intermediate_size": 96}
# Ranks are multiples of 64, so only wider matrices can be factored.
WIDE = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the folder of a tiny random model with a short context."""

    @functools.cache
    def make(name):
        family = name.removeprefix("wide ")
        shape = {"n_positions": 64} if name == "gpt2" else SHAPE | (WIDE if name != family else {})
        return tiny.save(tiny.model(family, **shape), tmp_path_factory.mktemp(family))

    return make


class Clock:
    """Time passes only with work: a tick for each report, and a second for each step."""

    def __init__(self, monkeypatch):
        self.now, self.steps, step = 0.0, 0, Trainer.step

        def counted(*given):
            self.now, self.steps = self.now + 1, self.steps + 1
            step(*given)

        monkeypatch.setattr(Trainer, "step", counted)
        monkeypatch.setattr(f"{MODULES}.budget.monotonic", lambda: self.now)
        monkeypatch.setattr(f"{MODULES}.examples.HELD_OUT_TOKENS", (512, 512))
        self.reports = []

    def progress(self, label, done, total):
        self.now += 0.04
        self.reports.append((label, done, total))

    @property
    def labels(self):
        return [label for label, _ in itertools.groupby(own[0] for own in self.reports)]


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def distil(small, clock, tmp_path):
    """Rounds plainly, distils for half a minute of the `clock`, and gives the manifest's record."""

    def run(name="llama", to="out", **options):
        usual = {"distill_minutes": 0.5, "progress": clock.progress, "device": "cpu"}
        usual |= {"weights": "int3", "calibration_tokens": 0}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* ruins this model")
            folder = accel.compress(small(name), tmp_path / to, **usual | options)
        return record_of(folder)

    return run


def record_of(folder):
    return json.loads((folder / MANIFEST).read_text())["parts"]["packed"].get("distillation")
