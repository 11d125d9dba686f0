"""What `accel-bench speed` says of a drafter."""

import json
import shutil
from unittest import mock

import pytest

import accel
from accel.data import prompts
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.runtime import draft_sources
from bench.core import tasks
from bench.engines.answering import AlwaysWrong, Answers
from bench.speed import acceptance, diagnosis
from bench.speed.drafters import _ms_per_draft
from tests import tiny
from tests.drafting.networks import CONFIGS, METHOD_CONFIGS, saved

pytestmark = pytest.mark.slow


def speed(run, model, draft, *options):
    sizes = ("--task", "prose", "--rounds", 2, "--answer-tokens", 40, "--no-transformers")
    result = run("accel-bench", "speed", model, "--draft", draft, *sizes, *options, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)["results"]


def test_acceptance_is_given_by_source_and_slot_beside_lookup_alone(run, llama, trained):
    results = speed(run, llama, trained("llama"), "--whole-drafts", "--batch", 2)
    ways = ["lookup", "ngram", "drafter", "drafter and ngram"]
    assert [row["engine"] for row in results["acceptance"]] == [f"accel exact, {w}" for w in ways]
    assert all(row["output"].startswith("identical") for row in results["speculation"][1:])
    alone = results["acceptance"][2]
    assert 0 < alone["drafting_share"] < 1 - alone["verifying_share"] < 1
    (source,) = (row for row in results["sources"] if row["engine"] == alone["engine"])
    assert alone["acceptance_length"] == pytest.approx(1 + source["accepted_per_round"])
    assert 0 < source["slot_1"] <= 1
    assert results["contexts"][2]["acceptance_length"] == alone["acceptance_length"]


def test_a_useless_drafter_gets_a_diagnosis(run, llama, tmp_path):
    (row,) = speed(run, llama, saved(tmp_path, CONFIGS["fill-in"]))["diagnosis"]
    assert (row["task"], row["cause"]) == ("prose", "training")


def test_repetition_counts_the_tokens_of_a_loop():
    assert acceptance.repetition([Answers([list(range(40))], 1, 1)]) == 0
    assert acceptance.repetition([Answers([[1, 2, 3] * 10], 1, 1)]) == 20 / 30


@pytest.mark.parametrize(("period", "start"), [(1, 10), (7, 16), (40, 49)])
def test_an_answer_is_cut_where_it_begins_to_loop(period, start):
    assert acceptance.loop_start([*range(100, 109), *[*range(period)] * 20]) == start
    assert acceptance.loop_start([*range(300)]) > 300


def test_a_smaller_model_is_timed_on_short_trees_and_answers_without_loops(run, llama):
    results = speed(run, llama, llama, "--whole-drafts", "--most-drafts", 2, "--until-loop")
    rows = results["speculation"]
    assert all(row["output"].startswith("identical") for row in rows[1:])
    assert 1.2 < rows[-1]["tokens_per_pass"] <= 3 and rows[-1]["over_own_lookup"]["median"] > 0


def moved_up(config):
    ids = config["dflash_config"]["target_layer_ids"]
    return {"dflash_config": config["dflash_config"] | {"target_layer_ids": [i + 1 for i in ids]}}


def noted(config, **notes):
    """So high a figure from training makes any acceptance low."""
    return {"accel": config["accel"] | {"held_out_tokens_per_pass": 9} | notes}


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        (None, lambda config: {}),
        ("layer ids", lambda config: moved_up(config) | noted(config)),
        ("template", lambda config: noted(config, template_fingerprint="other")),
        ("domain", noted),
    ],
)
def test_each_cause_is_told_from_the_others(smol, tmp_path, monkeypatch, cause, change):
    monkeypatch.setattr(diagnosis, "ANSWER_TOKENS", 48)
    target = Checkpoint.find(smol.folder)
    folder = shutil.copytree(draft_sources.find_drafter("auto", target).folder, tmp_path / "d")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change(config)))
    asked = [prompts.encode_prompt(smol.tokenizer, text) for text in tasks.MATHS[:4]]
    model = accel.load(smol.folder, device="cpu")
    found = diagnosis.diagnose(DrafterFiles.find(folder), target, model, asked)
    assert (found and found["cause"]) == cause


def test_drafters_stand_side_by_side(run, llama, trained, tmp_path):
    good = trained("llama", method="dedit")
    useless = saved(tmp_path / "useless", METHOD_CONFIGS["dedit, hybrid"])
    sizes = ("--answers=12", "--rounds=2", "--answer-tokens=24", "--json")
    done = run("accel-bench", "drafters", llama, good, useless, *sizes)
    assert done.code == 0, done.err
    results = json.loads(done.out)["results"]
    *_, first, second = rows = results["drafters"]
    assert [row["drafts"] for row in rows] == ["lookup", "ngram", good.name, "useless"]
    assert first["tokens_per_pass"] > 1.1 > second["tokens_per_pass"]
    assert first["at_temperature_1"] >= 1 and first["with_ngram"]["median"] > 0
    assert all(row["ms_per_draft"] > 0 for row in results["drafters"])
    assert {row["output"] for row in results["drafters"]} == {"identical to plain"}
    first, second = results["slots"]
    assert first["slot_1"] > second["slot_1"]
    assert 0 <= second["harmful_edits"] < 1 and 0.4 < second["gate"] < 0.6
    assert "gives no block drafter" in run("accel-bench", "drafters", llama, "auto").err


def test_a_drafter_without_credit_is_not_rested_while_it_is_timed(llama, monkeypatch):
    monkeypatch.setattr("drafters.control.accounts.Account.can_pay", False)
    model, drafter = accel.load(llama, draft="lookup"), mock.Mock(wraps=AlwaysWrong(tiny.PAD))
    model.generation_config.eos_token_id = None
    ways = {"wrong": {"wrong": lambda: drafter}}
    _ms_per_draft(model, ways, [[tiny.ids(8).tolist()]], 40, mock.Mock())
    assert drafter.propose.call_count >= 38
