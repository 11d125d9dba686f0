import json
import sys

import pytest
import torch

import accel
from bench.core import timing
from bench.core.log_probs import mean_kl
from bench.engines.answering import Answerer
from bench.quality import needles
from bench.speed.speculation import compare
from tests import tiny
from tests.commands.running import in_subprocess


def results(run, *arguments):
    result = run("accel-bench", *arguments, "--json")
    assert result.code == 0, result.err
    document = json.loads(result.out)
    assert (document["format_version"], document["benchmark"]) == (1, arguments[0])
    return document["results"]


def test_speed_races_both_baselines_and_counts_bytes(run, llama):
    options = ("--context", 900, "--batch", 2, "--rounds", 2, "--new-tokens", 2)
    rows = {row["engine"]: row for row in results(run, "speed", llama, *options)["decoding"]}
    held = [row["kv_bytes"] for row in rows.values()]
    assert list(rows) == [
        "transformers float32",
        "transformers bfloat16",
        "accel exact",
        "accel int4 hadamard",
    ]
    assert held[3] < held[1] == held[0] / 2
    assert set(rows["accel exact"]["over_best_transformers"]) == {"median", "low", "high"}


def test_speculation_is_reported_for_each_task_in_a_file(run, llama, tmp_path):
    (tmp_path / "mine.csv").write_text("Task,Prompt\nloop,abababab\n,Hello\nloop,cdcd\n")
    options = ("--prompts", tmp_path / "mine.csv", "--answer-tokens", 30, "--rounds", 2)
    rows = results(run, "speed", llama, *options, "--always-wrong")["speculation"]
    assert [row["task"] for row in rows] == ["loop"] * 7 + ["mine"] * 7
    plain, lookup, wrong = rows[4:7]
    assert plain["output"] == "identical to transformers float32"
    assert lookup["output"] == wrong["output"] == "identical to accel exact"
    assert plain["tokens_per_pass"] == wrong["tokens_per_pass"] == 1
    assert {"over_own_plain", "over_transformers", "over_their_lookup"} <= set(lookup)


def test_speculation_is_timed_on_batches_of_random_prompts(run, llama):
    options = ("--task", "random", "--batch", 8, "--answer-tokens", 8, "--no-transformers")
    rows = results(run, "speed", llama, "--kv", "int8", *options, "--rounds", 1)["speculation"]
    assert [row.get("output") for row in rows] == [None, "identical to accel int8 hadamard"]


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_changed_answer_is_shown_with_its_logit_gap(llama, is_ours):
    plain, batch = tiny.plain(llama), [tiny.ids(9).tolist(), tiny.ids(5).tolist()]
    reference = (
        Answerer(accel.load(llama, device="cpu"), sources={}) if is_ours else Answerer(plain)
    )
    expected, actual = (reference.answer(batch, 6) for _ in range(2))
    best = plain(torch.tensor([batch[1] + expected.rows[1][:3]])).logits[0, -1].detach().topk(2)
    actual.rows[1][3] = int(best.indices[1])
    report = compare("it", reference, [batch], [expected], [actual])
    assert report == f"leaves it in answer 2 at token 4; logit gap {-best.values.diff()[0]:.1e}"


def test_quality_reads_packed_tokens(run, llama):
    options = ("--kv", "exact", "--kv", "int8", "--kv", "int4", "--recent", 8, "--needles", 2)
    found = results(run, "quality", llama, *options, "--history", 100, "--scored", 40)
    exact, int8, int4 = (row["kl"] for row in found["divergence"])
    assert exact < 1e-6 < int8 < int4 / 10
    assert [row["needles"] for row in found["needles"]] == [2] * 4


def test_the_mismatch_report_shows_what_the_window_saves(run, llama):
    options = ("--passages", 0, "--needles", 0, "--rollouts", 2, "--rollout-tokens", 60)
    rows = results(run, "quality", llama, "--kv", "kv4-rl", *options)["mismatch"]
    _, protected, unprotected = (row["mean_gap"] for row in rows)
    assert 0 < protected < unprotected / 2


def test_kernels_prints_tables_and_saves_json(run, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.kernels.operators.COLD_BYTES", 0)
    options = ("--context", 256, "--kv", "exact", "--rows", 4, "--rounds", 1)
    printed = run("accel-bench", "kernels", *options, "-o", tmp_path / "out.json").out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert all(row["kernel"] in printed for row in saved["results"]["attention"])
    assert [row["rows"] for row in saved["results"]["linear"]] == [4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["speed", "{model}", "--context", "2000"], "past the model's context"),
        (["speed", "{model}", "{other}"], "share one base model"),
        (["quality", "{model}", "--data", "{model}/chat_template.jinja"], "too short"),
        (["speed", "{model}", "--task", "poems"], "no task 'poems'; choose from edit"),
        (["kernels", "-o", "{model}/nowhere/out.json"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(run, llama, checkpoint, arguments, message):
    filled = [argument.format(model=llama, other=checkpoint("qwen2")) for argument in arguments]
    run("accel-bench", *filled).assert_one_line(message)


def test_contenders_take_turns_and_the_warm_up_is_dropped():
    order = []
    seconds = timing.interleave({name: lambda n=name: order.append(n) for name in "ab"}, 2)
    assert "".join(order) == "abbaab"
    assert [len(times) for times in seconds.values()] == [2, 2]
    assert timing.fastest({"x slow": [3, 3], "x quick": [1, 2], "y": [0, 0]}, "x") == [1, 2]


def test_kl_runs_from_the_reference():
    expected, actual = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    assert mean_kl(expected, actual) == pytest.approx(0.5108, abs=1e-4)


def test_a_needle_counts_only_if_every_digit_is_predicted():
    needle = needles.needle_of(tiny.tokenizer(), seed=0)
    answer = tiny.tokenizer().decode(needle.asked[-needle.answer_tokens :])
    assert answer.strip().isdigit()
    assert answer in tiny.tokenizer().decode(needles.plant([5] * 300, [(0.5, needle)]))
    perfect = torch.eye(tiny.VOCABULARY)[torch.tensor(needle.asked).roll(-1)]
    assert needles.is_recalled(perfect, needle)
    perfect[-2] = perfect[-2].roll(1)
    assert not needles.is_recalled(perfect, needle)


@pytest.mark.slow
def test_the_demo_answers_and_prints_its_table(llama):
    result = in_subprocess(sys.executable, "-m", "bench.demo", "--model", llama, "--tokens", 300)
    assert result.code == 0, result.err
    lines = result.out.split("\n")
    plain, exact = (
        lines[lines.index(f"{n}:") + 1] for n in ("transformers float32", "accel exact")
    )
    assert plain == exact != ""
    assert all(heading in result.out for heading in ("tokens/s", "KV bytes", "KL", "exact, lookup"))
