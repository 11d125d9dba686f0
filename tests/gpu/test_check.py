import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from accel.hf.graphs.step import Step
from bench.gpu import graphs, parity, parts, targets, worker
from bench.gpu.parity_pair import TOLERANCE, ParityPair
from bench.gpu.parts import PARTS, SERVER
from bench.gpu.stage import OutOfTimeError, Stage
from kvcache.kernels.gpu import tuning
from tests.backends import HAS_GPU, needs_triton

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"


class OnCard(Stage):
    """A rehearsal's sizes on the pretended GPU."""

    device, dtype = torch.device("cuda"), torch.float16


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
    assert outcomes(results) == dict.fromkeys(PARTS.keys() - {SERVER}, "passed")
    assert all(results[part] for part in outcomes(results))
    assert len(results["parity"]) - 1 == results["parity"][-1]["passed"] > 1
    assert sum(row["is_best"] for row in results["sweep"]) == 1
    timed = {row["kernel"] for row in results["attention"] if "microseconds" in row}
    assert {"copy", "bfloat16 SDPA flash", "bfloat16 accel", "int4"} <= timed
    verdicts = [row["verdict"] for row in results["targets"]]
    assert verdicts == ["not judged: a rehearsal"] * 5 + ["not run"] * 2
    assert "times mean nothing" in done.stdout


@needs_triton
def test_a_failing_part_does_not_stop_the_next(tmp_path):
    parts = ["--part", "parity", "--part", "eviction"]
    done, results = check(tmp_path, "--rehearse", *parts, PYTEST_ADDOPTS="--no-such-option")
    assert done.returncode == 1
    assert outcomes(results) == {"parity": "failed", "eviction": "passed"}
    assert "no-such-option" in done.stderr
    done, resumed = check(tmp_path, "--rehearse", *parts, "--resume")
    assert outcomes(resumed) == {"parity": "passed", "eviction": "passed"}
    assert resumed["eviction"] == results["eviction"]
    done, rerun = check(tmp_path, "--rehearse", "--part", "eviction")
    assert rerun["parity"] == resumed["parity"]
    assert rerun["eviction"] != resumed["eviction"]


@needs_triton
def test_a_part_is_ended_when_its_time_is_up(tmp_path):
    done, results = check(tmp_path, "--rehearse", "--part", "decode", "--seconds", "1")
    assert (done.returncode, results["parts"][0]["note"]) == (1, "out of time")


def test_a_part_stops_before_a_case_that_it_could_not_end(monkeypatch):
    now, begun = 0, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with pytest.raises(OutOfTimeError):
        for seconds in Stage(is_rehearsal=True, deadline=100).in_time([60, 15, 15, 15]):
            now += seconds
            begun.append(seconds)
    assert begun == [60, 15, 15]


@needs_triton
def test_parity_counts_the_tests_that_it_did_not_reach():
    rows = parity.run_tests(Stage(is_rehearsal=True, deadline=0))
    assert next(rows)["not_reached"] > 1
    with pytest.raises(OutOfTimeError):
        next(rows)


def test_the_checks_and_all_targets_fit_one_call():
    groups, left, limits = parts.turns(list(PARTS)), 570, {}
    for index, group in enumerate(groups):
        limit = parts.limit_of(groups[index:], left, is_first=not index)
        limits, left = limits | dict.fromkeys(group, limit), left - limit
    first = [name for name in PARTS if not PARTS[name].is_timed]
    first += ["attention", "decode", "prefill", "long-decode"]
    assert limits == {name: PARTS[name].seconds * (name in first) for name in PARTS}
    assert parts.limit_of([["parity"]], 570, is_first=True) == 570


def test_parity_runs_every_test_of_an_operator_that_has_a_triton_case():
    cases = re.compile(r"page_backend|fast_backend|FAST_BACKENDS|in_triton")
    files = {path for path in (parity.ROOT / "tests").rglob("test_*.py") if path != Path(__file__)}
    wanted = {path for path in files if cases.search(path.read_text())}
    roots = [parity.ROOT / path for path in parity.TESTS]
    assert not [path for path in wanted if not any(map(path.is_relative_to, roots))]


@pytest.mark.parametrize(
    ("target", "ratio", "verdict"),
    [
        (targets.DECODE, 0.95, "met"),
        (targets.LONG_DECODE, 1.9, "missed"),
        (targets.PREFILL, 1.1, "met"),
        (targets.PREFILL, 1.3, "missed"),
    ],
)
def test_a_target_is_judged_and_fails_no_check(target, ratio, verdict):
    row = target.judged(Stage(is_rehearsal=False), {"median": ratio})
    assert (row["verdict"], "ok" in row) == (verdict, False)
    assert sorted(x["verdict"] for x in targets.summary([row])) == [verdict, *["not run"] * 6]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("steps", "decode") else pytest.mark.exhaustive)
        for name, part in PARTS.items()
        if part.has_model and name != SERVER
    ],
)
def test_the_models_parts_pass_on_the_pretended_gpu(card, name):
    rows = list(worker.rows_of(name, OnCard(is_rehearsal=True)))
    checked = [row for row in rows if "ok" in row]
    assert len(checked) >= 2 and all(row["ok"] for row in checked), rows
    noted = [row for row in rows if row.keys() & {"warning", "unavailable"}]
    assert all("int2 without calibration" in str(row) for row in noted), noted
    in_graphs = (row.get("in_graphs", 1) for row in checked if "no graphs" not in str(row))
    assert set(in_graphs) == {1}


def test_steps_finds_a_graph_that_keeps_old_inputs(card, monkeypatch):
    load, first = Step.load, {}
    monkeypatch.setattr(Step, "load", lambda x, at, new: load(x, at, first.setdefault(x, new)))
    assert not next(worker.rows_of("steps", OnCard(is_rehearsal=True)))["ok"]


def test_attention_judges_its_targets_in_graphs(card, monkeypatch):
    monkeypatch.setattr("bench.core.graphs.STEPS_IN_A_GRAPH", 1)
    with card.counting() as counts:
        rows = list(worker.rows_of("attention", OnCard(is_rehearsal=True)))
    assert len(counts.captures) == sum("microseconds" in row for row in rows) > 3
    assert sum("target" in row for row in rows) == len(targets.ATTENTION)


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
