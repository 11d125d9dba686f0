"""The commands that train and measure a model's own drafts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from drafters.train.loop import Loop
from tests import manual
from tests.commands.test_train_drafter import SMALL, origin, train, weights  # noqa: F401

pytestmark = pytest.mark.slow
METHODS = ["--method adamtp", "--method adamtp --lora-rank 2", "--method sbd --passes 2"]


@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_run_resumes_to_the_same_file(train, llama, tmp_path, monkeypatch, method):  # noqa: F811
    arguments, step = ["--steps", "20", *method.split()], Loop.step

    def failing(trainer, progress):
        if trainer.steps == 17:
            raise OSError("the power is off")
        return step(trainer, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "step", failing)
        assert train(llama, tmp_path / "stopped", *arguments).code == 1
    assert "Going on from step 16" in train(llama, tmp_path / "stopped", *arguments).err
    done = train(llama, tmp_path / "whole", *arguments)
    assert done.out.count("identical") == 4, done.err
    stopped, whole = (
        {x.name: x.read_bytes() for x in (tmp_path / own).iterdir()} for own in ("stopped", "whole")
    )
    assert stopped == whole and ("adapter_model.safetensors" in whole) == ("lora" in method)


@pytest.mark.parametrize("method", METHODS[1:])
def test_two_processes_train_it(llama, tmp_path, method):
    documented = next(own for own in manual.blocks("docs/drafters.md", "sh") if "torchrun" in own)
    own = f"{llama} -o {tmp_path}/two --steps 6 {method} {' '.join(SMALL)}"
    script = documented.replace("MODEL -o my-drafter", own).replace("node 4", "node 2")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-c", script], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert origin(tmp_path / "two")["processes"] == 2


def test_all_methods_share_answers_and_segments_change_what_is_learnt(train, llama, tmp_path):  # noqa: F811
    shared = ["--work", tmp_path / "w", "--steps", "3"]
    assert train(llama, tmp_path / "sbd", *shared, "--method", "sbd").code == 0
    for method in ("dflash", "adamtp"):
        for loss in ("distill", "distill+segments"):
            done = train(
                llama, tmp_path / (method + loss), *shared, "--method", method, "--loss", loss
            )
            assert done.code == 0 and "Going on from" in done.err
        assert weights(tmp_path / f"{method}distill") != weights(tmp_path / (method + loss))


def test_overwriting_takes_its_own_adapter_away_and_leaves_the_users(train, llama, tmp_path):  # noqa: F811
    brief, adapter = (
        ["--steps", "1", "--method", "adamtp", "--overwrite"],
        tmp_path / "d/adapter_config.json",
    )
    assert "with --adapter" in train(llama, tmp_path / "d", *brief, "--lora-rank", "2").out
    assert (
        adapter.exists() and train(llama, tmp_path / "d", *brief).code == 0 and not adapter.exists()
    )
    adapter.write_text("mine")
    assert train(llama, tmp_path / "d", *brief).code == 0
    assert "adapter_config.json" in train(llama, tmp_path / "d", *brief, "--lora-rank", "2").err
    assert adapter.read_text() == "mine"


@pytest.mark.parametrize(
    ("model", "arguments", "reason"),
    [
        ("llama", "--method sbd --layers 2", "--layers does not apply to sbd"),
        ("llama", "--method sbd --drafts 1", "at least 2 drafts"),
        ("llama", "--method adamtp --window 9", "--window does not apply to adamtp"),
        ("llama", "--method adamtp --passes 2", "--passes is for"),
        ("llama", "--lora-rank 4", "--lora-rank does not apply to dflash"),
        ("gpt2", "--method sbd", "--method sbd needs a model like Llama"),
        ("qwen3_moe", "--method adamtp --lora-rank 4", "'qwen3_moe' is not one"),
    ],
)
def test_bad_options_get_one_line(train, checkpoint, tmp_path, model, arguments, reason):  # noqa: F811
    train(checkpoint(model), tmp_path / "d", *arguments.split()).assert_one_line(reason)


def test_heads_need_no_particular_family(train, checkpoint, tmp_path):  # noqa: F811
    done = train(checkpoint("gpt2"), tmp_path / "d", "--method", "adamtp", "--steps", "2")
    assert done.out.count("identical") == 4, done.err


def rows_of(done, section):
    assert done.code == 0, done.err
    return json.loads(done.out)["results"][section]


def test_lossy_measures_early_exits(run, routed):
    sizes = ["--answers", "3", "--rounds", "2", "--answer-tokens", "30", "--json"]
    whole, never, default = rows_of(
        run("accel-bench", "lossy", routed, "--exit-threshold", "1", *sizes), "lossy"
    )
    for row in (whole, never):
        assert (row["top1_agreement"], row["kl"], row["layers_skipped"]) == (1, 0, 0)
    assert default["setting"] == "exit_threshold 0.5 (default)" and default["passes_per_token"] == 1
    assert default["layers_skipped"] > 0.3 and default["kl"] > 0 and default["top1_agreement"] < 1


def test_lossy_measures_unverified_blocks(run, llama, sbd, tmp_path):
    (file := tmp_path / "q.jsonl").write_text(
        '{"question": "What is 1 + 1?", "answer": "#### 2"}\n' * 3
    )
    given = [
        "--draft",
        sbd,
        "--unverified-blocks",
        "0",
        "--unverified-blocks",
        "99",
        "--questions",
        file,
    ]
    done = run(
        "accel-bench", "lossy", llama, *given, "--rounds", "1", "--answer-tokens", "25", "--json"
    )
    _, careful, hasty = rows_of(done, "lossy")
    assert careful["passes_per_token"] == 1 and hasty["passes_per_token"] == 9 / 25
    assert 0 < careful["kl"] < hasty["kl"] and hasty["questions"] == 3
    run("accel-bench", "lossy", llama).assert_one_line("give a bundle with early exits")


def test_generate_counts_the_passes_over_masks(run, llama, sbd):
    given = ["--max-new-tokens", "13", "--draft", sbd, "--unverified-blocks", "0"]
    assert "13 written in 13 passes" in run("accel", "generate", llama, "hi", *given).err


def test_a_drafter_in_a_models_place_is_named(run, adamtp):
    run("accel", "generate", adamtp, "hi").assert_one_line("is a drafter; give its model")
    run("accel", "inspect", adamtp).assert_one_line("a model or a drafter, not a bundle")


def test_drafters_compares_every_kind(run, llama, adamtp, sbd, routed):
    sizes = ["--answers", "2", "--rounds", "1", "--answer-tokens", "12", "--json"]
    done = run("accel-bench", "drafters", llama, adamtp, sbd, *sizes)
    assert [row["drafts"] for row in rows_of(done, "slots")] == ["adamtp", "sbd"]
    rows = rows_of(done, "drafters") + rows_of(
        run("accel-bench", "drafters", routed, "tide", *sizes), "drafters"
    )
    assert len(rows) == 7 and all(row["output"] == "identical to plain" for row in rows)


def test_speed_turns_a_bundles_exits_off_for_its_drafts(run, routed):
    sizes = [
        "--task",
        "prose",
        "--rounds",
        "1",
        "--answer-tokens",
        "12",
        "--json",
        "--whole-drafts",
    ]
    rows = rows_of(run("accel-bench", "speed", routed, "--draft", "tide", *sizes), "speculation")
    ours = {row["engine"]: row for row in rows if row["engine"].startswith("accel")}
    assert ours["accel exact, drafter"]["tokens_per_pass"] > 1
    assert all(row["output"].startswith("identical") for row in ours.values())
