"""Decoding in CUDA graphs, on the pretended GPU and with real values."""

import copy
import gc
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.forward import forward_ragged
from accel.hf.graphs import compiling, runner
from accel.hf.graphs.step import Shape
from kvcache.fixed import FixedStore
from tests import tiny, zoo
from tests.card import Card
from tests.tiny import error

OUTPUTS = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
SMALL = {"num_key_value_heads": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny.save(tiny.model("qwen3", head_dim=32, **SMALL), tmp_path_factory.mktemp("qwen"))


def pair(source, **options):
    """The model with graphs and without."""
    return [accel.load(source, dtype="float32", cuda_graphs=x, **options) for x in (None, False)]


def padded(*lengths):
    columns = torch.arange(max(lengths))
    mask = (columns >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tiny.ids(*mask.shape).cuda(), "attention_mask": mask.cuda()}


def logits_of(model, inputs, tokens, **more):
    return torch.stack(model.generate(**inputs, max_new_tokens=tokens, **OUTPUTS, **more).logits)


def started(model, tokens=5):
    tiny.prefill(model, torch.arange(tokens)[None].cuda(), cache := accel.new_cache(model))
    return cache


def step(model, cache, token=7):
    return tiny.forward(model, torch.tensor([[token]]).cuda(), cache)


@pytest.mark.parametrize("options", [{}, {"kv": "int4", "recent": 2, "sinks": 1}], ids=str)
def test_one_graph_follows_a_pool_that_grows_and_serves_the_next_cache(qwen, card, options):
    graphed, eager = pair(qwen, **options)
    # The first and the second row each cross into a new page. The fourth row is padding.
    inputs = padded(63, 62, 9)
    with card.counting() as counts:
        actual = logits_of(graphed, inputs, 5)
    assert error(actual, logits_of(eager, inputs, 5)) < 1e-3
    assert (len(counts.captures), accel.stats(graphed).graph_passes) == (1, 4)
    assert accel.stats(graphed).kv_bytes == accel.stats(eager).kv_bytes
    assert accel.stats(eager).graph_passes == 0

    gc.collect()
    inputs = padded(3, 4, 5, 6)
    with card.counting() as counts:
        actual = logits_of(graphed, inputs, 2)
    assert error(actual, logits_of(eager, inputs, 2)) < 1e-3
    assert (len(counts.captures), len(counts.replays)) == (0, 1)


def test_a_graph_that_kept_a_pools_address_would_be_caught(qwen, card, monkeypatch):
    def baked(fixed, store):
        vars(fixed).update(operands=store.operands)
        store.operands(0)

    monkeypatch.setattr(FixedStore, "point_at", baked)
    with pytest.raises(RuntimeError, match="reads freed memory"):
        logits_of(pair(qwen)[0], padded(63), 4)


def test_ragged_blocks_and_their_rollbacks_share_a_graph(qwen, card):
    models, inputs, found = pair(qwen, kv="int8", recent=4), padded(62, 8, 5), []
    for model in models:
        cache, logits = accel.new_cache(model), []
        with cache.prefilling():
            model(**inputs, **{CACHE_KEYWORD: cache})
        for rows in ([[1, 2, 3, 4, 5], [6], [7, 8]], [[9], [], [1, -2, 3, -1]]):
            starts, futures = list(cache.store.lengths), torch.tensor([11, 12]).cuda()
            logits.append(forward_ragged(model, cache, rows, starts, futures=futures).logits[0])
            cache.truncate([at + min(2, len(row)) for at, row in zip(starts, rows, strict=True)])
        assert cache.log.read(2, 9)[0, -2:].tolist() == [1, 12]
        found.append(torch.cat(logits))
    assert error(*found) < 1e-3
    assert len(card.graphs) == 1


@pytest.mark.parametrize("evict", ["key-norm", "snapkv"])
def test_eviction_keeps_the_same_tokens(qwen, card, evict):
    models = pair(qwen, evict=evict, kv_budget=40, recent=16, sinks=4)
    inputs = padded(62, 20, 5)
    actual, expected = (model.generate(**inputs, max_new_tokens=5, **OUTPUTS) for model in models)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-3
    assert actual[CACHE_KEYWORD].store.held[0, 0, 0] == 42
    assert accel.stats(models[0]).graph_passes == 4


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_other_families_give_what_they_do_on_a_cpu(card, tmp_path, kind):
    folder, inputs = tiny.save(zoo.model(kind).float(), tmp_path), padded(6, 3, 2)
    on_cpu = {name: x.cpu() for name, x in inputs.items()}
    expected = logits_of(accel.load(folder, device="cpu"), on_cpu, 3)
    assert error(logits_of(model := accel.load(folder), inputs, 3).cpu(), expected) < 1e-3
    assert accel.stats(model).graph_passes == 2


def test_a_step_past_the_end_leaves_no_trace(qwen, card):
    (graphed, eager), inputs = pair(qwen), padded(62)
    end = int(eager.generate(**inputs, max_new_tokens=3)[0, -1])
    given = inputs | OUTPUTS | {"eos_token_id": end, "max_new_tokens": 9}
    actual, expected = graphed.generate(**given), eager.generate(**given)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert len(actual.logits) == len(expected.logits) == 3
    assert actual[CACHE_KEYWORD].store.lengths == [64]
    # The next turn reads only what is new.
    more = torch.cat((actual.sequences, tiny.ids(1, 3).cuda()), 1)
    turns = [
        logits_of(model, {"input_ids": more, CACHE_KEYWORD: out[CACHE_KEYWORD]}, 1)
        for model, out in ((graphed, actual), (eager, expected))
    ]
    assert error(*turns) < 1e-3


def test_a_step_past_the_end_takes_its_random_numbers_back(qwen, card):
    models, given = pair(qwen), padded(3) | {"do_sample": True, "max_new_tokens": 5}
    torch.manual_seed(1)
    end, found = int(models[1].generate(**given)[0, 4]), []
    for model in models:
        torch.manual_seed(1)
        ids = model.generate(**given, eos_token_id=end)
        found.append((ids.tolist(), torch.rand(4, device="cuda").tolist()))
    assert found[0] == found[1]
    assert [accel.stats(model).target_passes for model in models] == [3, 2]


def test_a_processor_of_the_users_own_sees_no_step_past_the_end(qwen, card):
    seen = []

    def ending(ids, scores):
        seen.append(ids.shape[1])
        return scores + 1e9 * (torch.arange(scores.shape[1], device="cuda") == 3 + len(seen))

    pair(qwen)[0].generate(**padded(4), logits_processor=[ending], eos_token_id=6, max_length=20)
    assert seen == [4, 5, 6]


def test_a_grammar_is_not_asked_past_the_end(qwen, card):
    following = {(): [10], (10,): [11], (10, 11): [6]}
    allowed = {"prefix_allowed_tokens_fn": lambda _, ids: following[tuple(ids.tolist()[4:])]}
    ids = pair(qwen)[0].generate(**padded(4), **allowed, eos_token_id=6, max_length=20)
    assert ids[0, 4:].tolist() == [10, 11, 6]


def test_the_late_check_for_the_end_runs_on_the_models_own_gpu(qwen, card):
    model, inside, seen = pair(qwen)[0], [], []

    @contextmanager
    def choosing(device):
        inside.append(device)
        yield
        inside.pop()

    streamer = SimpleNamespace(put=lambda _: seen.append(list(inside)), end=lambda: None)
    with mock.patch("torch.cuda.device", choosing):
        model.generate(**padded(4), max_new_tokens=3, streamer=streamer, eos_token_id=None)
    assert seen[1:] == [[model.device]] * 3


def test_copies_of_a_cache_and_of_a_model_work(qwen, card):
    model = pair(qwen)[0]
    expected = step(model, copy.deepcopy(cache := started(model)))
    assert torch.equal(step(model, copy.deepcopy(cache)), expected)
    assert len(card.graphs) == 1
    twin = copy.deepcopy(model)
    assert torch.equal(step(twin, started(twin)), expected)
    with torch.inference_mode():
        assert torch.equal(step(model, cache), expected)


def scale_a_norm(model):
    model.model.norm.weight.data = 2 * model.model.norm.weight


def load_new_weights(model):
    model.load_state_dict({name: 1.5 * x for name, x in model.state_dict().items()})


def swap_a_module(model):
    model.model.norm = torch.nn.Identity()


def set_an_attribute(model):
    model.model.rotary_emb.attention_scaling = 3.0


@pytest.mark.parametrize(
    "change", [scale_a_norm, load_new_weights, swap_a_module, set_an_attribute]
)
def test_a_change_to_the_model_takes_effect(qwen, card, change):
    models = pair(qwen)
    before = step(models[0], started(models[0]))
    for model in models:
        change(model)
    actual, expected = (step(model, started(model)) for model in models)
    assert error(actual, expected) < 1e-3 < error(actual, before)
    assert len(card.graphs) == 2
    # The first graph is gone by now.
    gc.collect()
    assert error(step(models[0], started(models[0])), expected) < 1e-3


def test_a_change_to_the_config_takes_effect(qwen, card):
    model = pair(qwen)[0]
    step(model, cache := started(model))
    model.config.output_hidden_states = True
    with pytest.warns(accel.AccelWarning, match="also returns hidden_states"):
        assert len(model(torch.tensor([[3]]).cuda(), **{CACHE_KEYWORD: cache}).hidden_states) == 3


def test_changes_between_texts_are_no_reason_to_go_without_graphs(qwen, card):
    model = pair(qwen)[0]
    for strength in range(3):
        model.model.rotary_emb.attention_scaling = 1 + strength / 10
        step(model, started(model))
    assert len(card.graphs) == 3


def test_a_capture_that_ran_out_of_memory_is_tried_again_for_the_next_text(qwen, card):
    model = pair(qwen)[0]
    with (
        mock.patch("accel.hf.graphs.step.captured", side_effect=torch.OutOfMemoryError),
        pytest.warns(accel.AccelWarning, match="no memory left"),
    ):
        step(model, cache := started(model))
    step(model, cache)
    assert not card.graphs
    step(model, started(model))
    assert len(card.graphs) == 1


def test_a_hook_runs_at_every_step_and_the_graphs_come_back_without_it(qwen, card):
    model, calls = pair(qwen)[0], []
    step(model, cache := started(model))
    with (
        model.model.layers[1].register_forward_hook(lambda *_: calls.append(1)),
        pytest.warns(accel.AccelWarning, match="without CUDA graphs.* layers.1 has a hook"),
    ):
        for _ in range(runner.RESTING_STEPS + 1):
            step(model, cache)
    assert len(calls) == runner.RESTING_STEPS + 1
    step(model, cache)
    assert len(card.graphs) == 2


def test_a_model_that_keeps_changing_is_not_captured_at_every_step(qwen, card):
    model = pair(qwen)[0]
    cache = started(model)
    with pytest.warns(accel.AccelWarning, match="change between steps"):
        for strength in range(5):
            model.model.rotary_emb.attention_scaling = 1 + strength / 10
            step(model, cache)
    assert len(card.graphs) == 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda x: x + x.sum().item(), "reads a value from the GPU"),
        (lambda x: x + x[x > 0].sum(), "reads a value from the GPU"),
        (lambda x: x + x.new_tensor([1.0]), "copies between the host and the GPU"),
        (lambda x: x + torch.ones(1).pin_memory().cuda(non_blocking=True), "copies between"),
    ],
)
def test_a_model_that_involves_the_host_runs_eagerly_and_says_so(qwen, card, fault, reason):
    class Faulty(torch.nn.Module):
        def forward(self, x):
            return fault(x)

    models = pair(qwen)
    for model in models:
        model.model.norm = Faulty()
    with pytest.warns(accel.AccelWarning, match=f"without CUDA graphs.*{reason}") as said:
        actual, expected = (step(model, started(model)) for model in models)
        step(models[0], started(models[0]))
    assert error(actual, expected) < 1e-5
    assert (len(said), card.graphs) == (1, [])


def test_a_replay_that_is_wrong_is_not_used(qwen, card, monkeypatch):
    def forgetful(fixed, store):
        point_at(fixed, store)
        fixed.operands(0)[1].lengths.zero_()
        fixed.operands(0)[1].offsets.zero_()

    point_at = FixedStore.point_at
    monkeypatch.setattr(FixedStore, "point_at", forgetful)
    with pytest.warns(accel.AccelWarning, match="a replay differs from the stock forward"):
        actual, expected = (
            logits_of(model, {"input_ids": torch.arange(9)[None].cuda()}, 3) for model in pair(qwen)
        )
    assert error(actual, expected) < 1e-5


def test_without_a_working_compiler_the_graph_is_still_captured(card, checkpoint, monkeypatch):
    def broken(forward):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(compiling, "compiled", broken)
    model = accel.load(checkpoint("gpt2"), dtype="float32")
    with pytest.warns(accel.AccelWarning, match="without torch.compile.*no C compiler"):
        logits_of(model, padded(4), 3)
    assert accel.stats(model).graph_passes == 2


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [({"output_hidden_states": True}, "also returns hidden_states"), ({"autocast": 1}, "autocast")],
)
def test_a_step_that_no_graph_can_stand_for_says_so(qwen, card, keywords, reason):
    model, keywords = pair(qwen)[0], dict(keywords)
    cache, casting = started(model), torch.autocast("cuda", enabled="autocast" in keywords)
    keywords.pop("autocast", None)
    with pytest.warns(accel.AccelWarning, match=reason), casting:
        output = model(torch.tensor([[3]]).cuda(), **{CACHE_KEYWORD: cache}, **keywords)
    assert len(output.hidden_states or ()) == 3 * len(keywords)


def test_a_load_checks_the_kernels_that_it_will_use(qwen):
    with Card(checks_kernels=True) as card, card.counting() as counts:
        accel.load(qwen, dtype="float16", evict="key-norm")
    assert {"attend_in_splits", "select_rows", "compact_pool"} <= {*counts.launches}


def test_few_shapes_cover_all_steps_with_bounded_padding():
    shapes = {Shape.of([count] + [1] * 7): count for count in range(1, 33)}
    assert len(shapes) == 4
    for rows in range(1, runner.MAX_TOKENS + 1):
        assert rows <= Shape.of([1] * rows).tokens < min(2 * rows, rows + 64)
