import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bench.gpu import graphs
from bench.gpu.parity_pair import TOLERANCE, ParityPair
from bench.gpu.stage import Stage
from kvcache.kernels.gpu import tuning
from tests.backends import HAS_GPU, needs_triton

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"
PARTS = ["parity", "graphs", "replay", "disassembly", "sweep", "attention"]
PARTS += ["packed", "eviction", "scan", "decode"]


def check(folder, *arguments, **variables):
    env = os.environ | {"PYTHON": sys.executable, **variables}
    done = subprocess.run([SCRIPT, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    path = folder / "gpu-check.json"
    return done, json.loads(path.read_text())["results"] if path.exists() else None


def outcomes(results):
    return {row["part"]: row["outcome"] for row in results["parts"]}


@needs_triton
@pytest.mark.exhaustive
def test_a_rehearsal_runs_every_part(tmp_path):
    done, results = check(tmp_path, "--rehearse", "--seconds", "1800")
    assert done.returncode == 0, done.stderr
    assert outcomes(results) == dict.fromkeys(PARTS, "passed")
    assert all(results[part] for part in PARTS)
    assert len(results["parity"]) - 1 == results["parity"][-1]["passed"] > 1
    assert sum(row["is_best"] for row in results["sweep"]) == 1
    timed = {row["kernel"] for row in results["attention"] if "microseconds" in row}
    assert {"copy", "bfloat16 SDPA flash", "bfloat16 pages", "int4"} <= timed
    assert "times mean nothing" in done.stdout


@needs_triton
def test_a_failing_part_does_not_stop_the_next(tmp_path):
    parts = ["--part", "parity", "--part", "attention"]
    done, results = check(tmp_path, "--rehearse", *parts, PYTEST_ADDOPTS="--no-such-option")
    assert done.returncode == 1
    assert outcomes(results) == {"parity": "failed", "attention": "passed"}
    assert "no-such-option" in done.stderr
    done, resumed = check(tmp_path, "--rehearse", *parts, "--resume")
    assert outcomes(resumed) == {"attention": "passed", "parity": "passed"}
    assert resumed["attention"] == results["attention"]


@needs_triton
def test_a_part_is_ended_when_its_time_is_up(tmp_path):
    done, results = check(tmp_path, "--rehearse", "--part", "decode", "--seconds", "1")
    assert (done.returncode, results["parts"][0]["note"]) == (1, "out of time")


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_without_a_gpu_it_points_to_the_rehearsal(tmp_path):
    done, results = check(tmp_path)
    assert (done.returncode, results) == (1, None)
    assert "--rehearse" in done.stderr


@pytest.mark.parametrize("server", graphs.recordings())
def test_the_whole_recording_replays_in_padded_batches(native_backend, server):
    events = graphs.recordings()[server]
    assert any(event["admit"][1] for event in events if "admit" in event), "no prefix hit"
    pair = ParityPair(Stage(is_rehearsal=True), "int4")
    assert 0 < max(graphs.replayed(pair, events)) < TOLERANCE
    assert len(pair.graphs) >= 3


def test_a_chips_winners_are_stored_beside_the_defaults(tmp_path, monkeypatch):
    defaults = tuning.tables()[tuning.DEFAULT]
    winner = replace(defaults["4/128/step"], programs=3)
    monkeypatch.setattr(tuning, "TABLES", tmp_path / "tuning.json")
    try:
        tuning.store("sm_1", {"4/128/step": winner})
        assert tuning.tables()[tuning.DEFAULT] == defaults
        assert tuning.config_for("sm_1", "4/128/step") == winner
        assert tuning.config_for("sm_1", "2/128/step") == defaults["2/128/step"]
    finally:
        tuning.tables.cache_clear()
