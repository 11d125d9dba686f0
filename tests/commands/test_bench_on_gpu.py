"""`accel-bench --device cuda` on the pretended GPU, where transformers compiles nothing."""

import json
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from transformers import CompileConfig

from accel.io.checkpoint import Checkpoint
from bench.core import candidates
from bench.engines import alone, static_cache
from bench.engines.answering import Answerer
from bench.engines.static_cache import StaticAnswerer
from bench.kernels import on_gpu, packed_linears
from bench.tune import search, text, trials
from quant import native
from tests import tiny
from tests.backends import HAS_GPU
from tests.card import Card
from tests.drafting.networks import CONFIGS, saved

EAGER, STATIC = "transformers float16", "transformers float16, static cache"
SPEED = ("--context", 40, "--rounds", 1, "--new-tokens", 2, "--kv", "exact")


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """The interpreter computes bfloat16 wrongly."""
    built = tiny.model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    return tiny.save(built.half(), tmp_path_factory.mktemp("half"))


@pytest.fixture
def empty_card():
    with Card(has_values=False) as pretended:
        yield pretended


def measured(run, *arguments):
    result = run("accel-bench", *arguments, "--json")
    assert result.code == 0, result.err
    document = json.loads(result.out)
    machine = document["machine"]
    assert (document["format_version"], machine["kernels"]) == (1, "triton")
    assert machine["gpu"] == "Pretended GPU, sm_90, 80 GiB"
    return document["results"], result.err


def by(column, rows):
    return {row[column]: row for row in rows}


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
@pytest.mark.parametrize(
    "command",
    [
        "speed no/model",
        "quality no/model",
        "document no/model",
        "drafters no/model auto",
        "tune no/model -o out --context 600",
        "kernels",
    ],
)
def test_cuda_without_a_gpu_is_one_line_before_the_model_is_looked_for(run, command):
    result = run("accel-bench", *command.split(), "--device", "cuda")
    result.assert_one_line("--device cuda needs an NVIDIA GPU, and torch finds none")


def test_other_devices_are_refused(run):
    run("accel-bench", "kernels", "--device", "mps").assert_one_line("takes cpu, cuda or a GPU")


@pytest.mark.parametrize("command", ["speed", "document", "quality"])
def test_llama_cpp_is_no_peer_of_a_gpu(run, card, command):
    run("accel-bench", command, "no/model", "--llama-cpp").assert_one_line("add --device cpu")


def test_the_cpu_can_be_chosen_beside_a_gpu(run, half, card):
    with card.counting() as counts:
        result = run("accel-bench", "speed", half, *SPEED, "--device", "cpu", "--json")
    assert "gpu" not in json.loads(result.out)["machine"]
    assert not counts.operators


def test_speed_says_which_engines_replayed_graphs(run, half, card, tmp_path):
    saved = tmp_path / "speed.json"
    found, warnings = measured(run, "speed", half, *SPEED, "--peak-memory", "-o", saved)
    rows = by("engine", found["decoding"])
    shares = {name: row["in_graphs"] for name, row in rows.items()}
    assert shares == {EAGER: 0, STATIC: 0, "accel exact": 1}
    assert f"{STATIC} replayed a CUDA graph in only 0%" in warnings
    assert all(row["prompt_seconds"] and row["over_static_cache"] for row in rows.values())
    # 49 positions, rounded up to 16, of K and V in 16 bits.
    assert rows[STATIC]["kv_bytes"] == 64 * 2 * 32 * 2
    assert list(by("engine", found["peak_memory"])) == list(rows)
    assert run("accel-bench", "report", saved, "-o", tmp_path / "page.html").code == 0
    assert "Pretended GPU" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_baseline_that_fails_is_left_out_aloud(run, half, card, monkeypatch):
    def refuse(*unused):
        raise NotImplementedError("no static cache here")

    monkeypatch.setattr(static_cache, "new_cache", refuse)
    task = ("--task", "maths", "--answer-tokens", 2)
    found, warnings = measured(run, "speed", half, *SPEED, *task)
    assert list(by("engine", found["decoding"])) == [EAGER, "accel exact"]
    assert STATIC not in by("engine", found["speculation"])
    assert f"{STATIC} is left out, since it fails: no static cache here" in warnings


def test_a_full_gpu_is_one_line(run, half, card, monkeypatch):
    def overflow(*unused):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1")

    monkeypatch.setattr(candidates.Candidate, "load", overflow)
    result = run("accel-bench", "speed", half, *SPEED)
    result.assert_one_line("does not fit the GPU: CUDA out of memory. Tried to allocate 2 GiB.")


def test_no_graph_is_captured_while_answers_are_timed(run, half, card, tmp_path, monkeypatch):
    captures, answer = [], Answerer.answer

    def counted(answerer, *arguments):
        with card.counting() as counts:
            answers = answer(answerer, *arguments)
        captures.append(len(counts.captures))
        return answers

    monkeypatch.setattr(Answerer, "answer", counted)
    (tmp_path / "mine.csv").write_text("Prompt\nabababab\nHello\n")
    options = ("--prompts", tmp_path / "mine.csv", "--answer-tokens", 4, "--rounds", 1)
    found, _ = measured(run, "speed", half, *options, "--batch", 2, "--whole-drafts")
    rows = by("engine", found["speculation"])
    assert list(rows) == [EAGER, STATIC, "accel exact", "accel exact, lookup"]
    assert rows["accel exact"]["output"] == f"identical to {EAGER}"
    assert rows["accel exact"]["in_graphs"] == rows["accel exact, lookup"]["in_graphs"] == 1
    assert any(captures[:3]) and captures[3:] == [0] * 3


def test_drafters_are_compared_on_the_gpu(run, card, tmp_path):
    model = tiny.save(tiny.model().half(), tmp_path / "model")
    (folder := tmp_path / "drafter").mkdir()
    (tmp_path / "mine.csv").write_text("Prompt\nHi\n")
    options = ("--prompts", tmp_path / "mine.csv", "--answer-tokens", 4, "--rounds", 1)
    # The interpreter would take minutes, and the drafter's kernels have their own tests.
    with native.use_backend(native.REFERENCE), card.counting() as counts:
        drafter = saved(folder, CONFIGS["fill-in"])
        result = run("accel-bench", "drafters", model, drafter, *options, "--json")
    assert result.code == 0, result.err
    rows = by("drafts", json.loads(result.out)["results"]["drafters"])
    assert rows["drafter"]["output"] == "identical to plain"
    assert counts.operators


def test_a_document_is_scored_against_float32(run, half, card):
    options = ("--context", 16, "--answer-tokens", 3, "--rounds", 1, "--kv", "exact")
    rows = by("engine", measured(run, "document", half, *options)[0]["document"])
    assert list(rows) == [EAGER, STATIC, "accel exact", "accel exact, lookup"]
    assert 0 < rows["accel exact"]["kl"] < 1e-3
    assert rows["accel exact"]["in_graphs"] == 1


def test_quality_is_what_the_cpu_measures(run, half, card, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')
    options = ("--kv", "int4", "--recent", 8, "--history", 64, "--scored", 16, "--passages", 1)
    more = ("--needles", 1, "--needle-context", 64, "--rollouts", 1, "--rollout-tokens", 2)
    more += ("--questions", tmp_path / "sums.jsonl", "--answer-tokens", 2)
    found, _ = measured(run, "quality", half, *options, *more)
    on_cpu = run("accel-bench", "quality", half, *options, "--needles=0", "--device=cpu", "--json")
    [expected] = json.loads(on_cpu.out)["results"]["divergence"]
    assert list(found) == ["divergence", "needles", "accuracy", "mismatch"]
    assert found["divergence"][0]["kl"] == pytest.approx(expected["kl"], rel=0.3)


def test_a_reference_that_does_not_fit_runs_on_the_cpu(run, half, card, monkeypatch):
    monkeypatch.setattr(candidates, "REFERENCE_SHARE", 0)
    options = ("--kv", "exact", "--history", 16, "--scored", 4, "--passages", 1, "--needles", 0)
    found, warnings = measured(run, "quality", half, *options)
    assert found["divergence"][0]["kl"] < 1e-3
    assert "the float32 reference does not fit the GPU" in warnings


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 4])
def test_kernels_run_in_graphs_on_cold_data(run, empty_card, monkeypatch, queries):
    plans = []

    class Wrapper:
        """FlashInfer's two, as far as they are used."""

        def __init__(self, workspace, layout, use_tensor_cores=False):
            assert workspace.is_cuda and layout == "HND"

        def plan(self, *arguments, **options):
            plans.append(arguments)

        def run(self, query, pages):
            assert (query.shape, pages.shape) == ((8 * queries, 32, 128), (8 * 512, 2, 8, 64, 128))
            return query.clone()

    kinds = ("BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper")
    flashinfer = SimpleNamespace(**dict.fromkeys(kinds, Wrapper), __spec__=ModuleSpec("x", None))
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setattr("bench.core.graphs.STEPS_IN_A_GRAPH", 2)
    options = ("--batch", 8, "--queries", queries, "--kv", "int4", "--rows", 1, "--rounds", 1)
    with empty_card.counting() as counts:
        found, _ = measured(run, "kernels", *options)
    timed = by("kernel", found["attention"]).keys()
    assert {"copy", "bfloat16 FlashInfer", "bfloat16 accel", "accel int4"} <= timed
    assert [len(arguments) for arguments in plans] == [7 + (queries > 1)]
    assert len(counts.captures) == len(timed) + len(found["linear"])


@pytest.mark.slow
def test_packed_kernels_run_in_graphs(run, empty_card, monkeypatch):
    for name in ("VOCABULARY", "INNER"):
        monkeypatch.setattr(packed_linears if name == "VOCABULARY" else on_gpu, name, 128)
    monkeypatch.setattr(on_gpu, "cold_bytes", lambda: 1)
    monkeypatch.setattr("bench.core.graphs.STEPS_IN_A_GRAPH", 1)
    options = ("--context", 0, "--rows", 1, "--rows", 512, "--packed", "--rounds", 1)
    rows = measured(run, "kernels", *options)[0]["packed_linear"]
    timed = {(row["kernel"], row["rows"]) for row in rows}
    assert {("rrq4", 1), ("rrq4", 512), ("archead", 1), ("bfloat16", 512)} <= timed


def test_tune_counts_the_gpus_bytes_and_times_graphs(half, card, monkeypatch):
    monkeypatch.setattr(trials, "ROUNDS", 1)
    monkeypatch.setattr(trials, "ROUND_TOKENS", 3)
    [candidate] = candidates.candidates([str(half)], {"kv": "exact"}, device=torch.device("cuda"))
    model = candidate.load()
    reader = trials.Reader(model, text.Case(text.Passage(tiny.ids(40), 36)))
    with card.counting() as counts:
        [seconds] = trials.time_readers({search.PLAIN: reader}).values()
    assert len(seconds) == 1 and len(counts.replays) >= 2 * 2
    assert trials.weight_bytes(model) == model.get_memory_footprint()
    assert reader.score().nbytes > trials.weight_bytes(model)


@pytest.fixture
def compilations(monkeypatch):
    """Has transformers trace its steps on the CPU, as it does on a GPU."""
    traced = []
    config = CompileConfig(dynamic=False, backend=lambda graph, *_, **__: traced.append(1) or graph)
    config._compile_all_devices = True
    monkeypatch.setitem(static_cache.OPTIONS, "compile_config", config)
    torch.compiler.reset()
    return traced


@pytest.fixture
def peer(half):
    return candidates.load_peer(Checkpoint.find(half), torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("most_tokens", [1, alone.MOST_PROMPT_TOKENS])
def test_the_static_baseline_compiles_once(peer, compilations, monkeypatch, most_tokens):
    monkeypatch.setattr(alone, "MOST_PROMPT_TOKENS", most_tokens)
    ids = tiny.ids(2, 20)
    expected = peer.generate(ids, max_new_tokens=14, eos_token_id=None, do_sample=False)
    for room in (None, 34):
        engine = alone.peer(peer, ids, room)
        for tokens in (3, 5, 5):
            engine.decode(tokens)
        assert torch.equal(engine.ids, expected)
    assert len(compilations) == 1


@pytest.mark.slow
def test_the_static_baseline_answers_as_the_eager_one(peer, compilations):
    shared = tiny.ids(12).tolist()
    batches = [[shared + tiny.ids(count).tolist()] for count in (3, 9)]
    with torch.no_grad():
        document = peer(torch.tensor([shared]))[tiny.CACHE_KEYWORD]
    for prefix in (None, lambda: document):
        static = StaticAnswerer.tried(STATIC, peer, batches, 6, prefix)
        for prompts in batches:
            assert static.answer(prompts, 6).rows == Answerer(peer).answer(prompts, 6).rows
    assert len(compilations) == 1
