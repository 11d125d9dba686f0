"""The clock is scripted: the real race runs, and each mix is then given a time by its name."""

import json
from dataclasses import replace

import pytest
import torch

import accel
from accel.hf.model import runtime_of
from bench.core import passages
from bench.core.log_probs import mean_kl
from bench.tune import drafts, parts, search, text, trials
from bench.tune.command import bytes_in
from bench.tune.mixes import PLAIN, Mix, finalists
from bench.tune.parts import Parts
from tests import tiny

pytestmark = pytest.mark.slow

COSTS = {"rrq8": 0.8, "rrq6": 0.7, "rrq4": 0.6, "int8": 0.9, "k8v4": 0.8, "int4": 0.7}


@pytest.fixture
def tune(run, llama, tmp_path, monkeypatch):
    def scripted(costs, draft_costs):
        time_readers, answered = trials.time_readers, drafts.answered

        def scripted_times(readers):
            shares = {
                mix: [costs.get(n, 1.0) for n in str(mix).split(", ")]
                for mix in time_readers(readers)
            }
            return {mix: [float(torch.tensor(own).prod())] for mix, own in shares.items()}

        def scripted_answers(*arguments):
            return {
                name: [replace(a, seconds_per_token=draft_costs.get(name, 1.0)) for a in own]
                for name, own in answered(*arguments).items()
            }

        monkeypatch.setattr(trials, "time_readers", scripted_times)
        monkeypatch.setattr(drafts, "answered", scripted_answers)

    def call(*options, costs=COSTS, draft_costs=None):
        scripted(costs, draft_costs or {})
        monkeypatch.setattr(trials, "ROUNDS", 1)
        monkeypatch.setattr(drafts, "ANSWER_TOKENS", 8)
        return run("accel-bench", "tune", llama, "-o", tmp_path / "out", "--context", 600, *options)

    return call


def results_of(result):
    assert result.code == 0, result.err
    return json.loads(result.out)["results"]


def test_the_bundle_holds_the_fastest_mix_inside_the_limit(tune, run, llama, tmp_path):
    found = results_of(tune("--max-kl", 0.005, "--json", draft_costs={"lookup": 0.5}))
    kl = {row["choice"]: row["kl"] for row in found["screening"]}
    allowed = {
        f"{weights}, {kv}": COSTS[weights] * COSTS[kv]
        for weights in ("rrq8", "rrq6", "rrq4")
        for kv in ("int8", "k8v4", "int4")
        if kl.get(weights, 1) + kl.get(kv, 1) <= 0.005
    }
    assert 1 < len(allowed) < 9
    assert found["choice"][0]["mix"] == min(allowed, key=allowed.get)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]

    # The written bundle, on the held-out text, loses just what was reported.
    model, plain = (accel.load(own, device="cpu") for own in (tmp_path / "out", llama))
    cases = text.split(tiny.tokenizer(), (), 600).held_out
    scores = [[trials.Reader(m, case).score() for m in (plain, model)] for case in cases]
    measured = sum(mean_kl(a.log_probs, b.log_probs) for a, b in scores) / len(cases)
    assert measured == pytest.approx(found["confirmation"][-1]["kl"], rel=1e-3)
    assert 0 < measured <= 0.005
    assert scores[0][1].nbytes == found["choice"][0]["total_bytes"]

    assert list(runtime_of(model).sources) == ["lookup"]
    assert not runtime_of(accel.load(tmp_path / "out", draft="none", device="cpu")).sources
    assert "lookup" in run("accel", "inspect", tmp_path / "out").out


def test_a_sweep_finds_what_the_search_passed_over(tune, monkeypatch):
    for module in (parts, search):
        monkeypatch.setattr(module, "FORMATS", ("int8", "int2"))
    monkeypatch.setattr(parts, "WIDTHS", (8,))
    costs = {"rrq8": 0.8, "int8": 0.9, "int2": 0.1}
    monkeypatch.setattr(search, "finalists", lambda *_: [Mix(8)])
    found = results_of(tune("--max-kl", 0.002, "--sweep", "--json", costs=costs))
    assert found["confirmation"][0]["mix"] == "rrq8"
    assert found["choice"][0]["mix"] == "rrq8, int8"
    swept = {row["mix"]: row.get("verdict") for row in found["sweep"]}
    assert "over the KL" in swept["int2"]
    assert swept["int8"] is swept["plain"] is None


def test_it_says_so_when_nothing_helps(tune, tmp_path):
    result = tune(costs={"rrq8": 0.99, "int8": 1.2})
    assert result.code == 0 and "Nothing helps here" in result.err
    assert not list(tmp_path.iterdir())


def test_no_loss_leaves_only_drafts(tune, llama, tmp_path):
    found = results_of(tune("--max-kl", 0, "--json", draft_costs={"lookup": 0.5}))
    assert (found["choice"][0]["mix"], found["choice"][0]["draft"]) == ("plain", "lookup")
    ids, model = tiny.ids(1, 9).repeat(1, 3), accel.load(tmp_path / "out", device="cpu")
    assert torch.equal(*(m.generate(ids, max_new_tokens=20) for m in (model, tiny.plain(llama))))
    assert accel.stats(model).drafted_tokens


def test_a_winner_that_fails_on_held_out_text_gives_way(tune, monkeypatch):
    score, load = trials.Reader.score, Parts.load

    def marked(parts, mix):
        model = load(parts, mix)
        model.forgets = mix.kv == "int4"
        return model

    def forgetful(reader):
        found = score(reader)
        return found._replace(recalled=[not reader.model.forgets] * len(found.recalled))

    monkeypatch.setattr(Parts, "load", marked)
    monkeypatch.setattr(trials.Reader, "score", forgetful)
    found = results_of(tune("--max-kl", 1, "--json", costs={"int8": 0.9, "int4": 0.5}))
    verdicts = [(row["mix"], row["verdict"]) for row in found["confirmation"]]
    assert verdicts == [("int4", "loses needles"), ("int8", "confirmed")]
    assert found["choice"][0]["mix"] == "int8"


def test_memory_forces_eviction_even_if_that_is_slower(tune, tmp_path):
    options = ("--max-kl", 9, "--memory", "285kB", "--evict", "window", "--json")
    choice = results_of(tune(*options, costs={}))["choice"][0]
    assert "keep" in choice["mix"] and choice["total_bytes"] <= 285_000
    assert runtime_of(accel.load(tmp_path / "out", device="cpu")).parts.eviction.settings.keep < 1


def test_limits_that_nothing_meets_are_named(tune, tmp_path):
    result = tune("--memory", "10kB")
    assert result.code == 1
    assert "nothing fits 10.0 kB within a KL of 0.02; the smallest mix" in result.err
    assert not list(tmp_path.iterdir())


def test_with_little_time_it_measures_less_and_says_so(tune):
    result = tune("--minutes", 1e-4, "--max-kl", 1, "--json")
    assert results_of(result)["confirmation"][0]["passages"] == 2
    assert "2 of 6 mixes are raced" in result.err and "over --minutes" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--memory", "lots"], "a size such as 4GB"),
        (["--max-kl", "nan"], "--max-kl must be"),
        (["--minutes", "0"], "--minutes must be"),
        (["--context", "2000"], "past the model's context"),
        (["--evict", "oldest"], "unknown evict"),
        (["--data", "{model}/chat_template.jinja"], "600 tokens in each half"),
        (["-o", "{model}"], "exists and is not a bundle"),
    ],
)
def test_bad_input_is_refused_before_any_work(tune, llama, options, message):
    result = tune(*(option.format(model=llama) for option in options))
    result.assert_one_line(message)
    assert " ..." not in result.err


def test_choosing_and_confirming_share_no_text(tmp_path):
    (tmp_path / "two.txt").write_text("a" * 3000 + "b" * 3000)
    tokenizer = tiny.tokenizer()
    found = text.split(tokenizer, [tmp_path / "two.txt"], 600)
    assert {*"".join(tokenizer.decode(c.passage.ids) for c in [*found.short, found.long])} == {"a"}
    assert all("aaa" not in tokenizer.decode(case.passage.ids) for case in found.held_out)
    assert not {*map(tuple, found.prompts)} & {*map(tuple, found.held_out_prompts)}


def test_the_datas_own_prompts_time_the_drafts(tmp_path):
    filler = passages.language_reference()
    lines = [json.dumps({"prompt": f"Mine {n}: {filler[200 * n :][:200]}"}) for n in range(20)]
    (tmp_path / "mine.jsonl").write_text("\n".join(lines))
    found = text.split(tiny.tokenizer(), [tmp_path / "mine.jsonl"], 600)
    assert all("Mine" in tiny.tokenizer().decode(ids) for ids in found.prompts)


def test_each_cache_gets_the_first_weights_that_are_allowed():
    def is_allowed(mix):
        return (mix.weight_bits, mix.kv) != (6, "int4") and mix.kv != "int2"

    formats = ["exact", "int8", "int4", "int2"]
    found = finalists([Mix(6), Mix(8), PLAIN], formats, [Mix(keep=0.5)], is_allowed)
    dense, evicting = ["rrq6", "rrq6, int8", "rrq8, int4"], ["rrq6", "rrq8, int4"]
    assert list(map(str, found)) == dense + [f"{name}, keep 0.5" for name in evicting]


def test_sizes_are_read_as_people_write_them():
    sizes = ["2000", "4GB", "1.5 g", "512MiB", "2e9", "1_000 kB"]
    assert list(map(bytes_in, sizes)) == [2000, 4e9, 1.5e9, 512 << 20, 2e9, 1e6]
