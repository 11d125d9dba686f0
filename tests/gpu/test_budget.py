"""Syncs, copies and launches at Qwen3-8B's shape, on the pretended GPU without values."""

from unittest import mock

import pytest
import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.runtime import runtime_of
from kvcache import kernels
from tests import tiny, zoo
from tests.card import Card, Forbidden
from tests.card.device import counts_of
from tests.pages import random_transform

LAYERS = 4
EXPERTS = ("sort_pairs", "multiply_experts")
QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


@pytest.fixture
def card():
    with Card(has_values=False, processors=132) as pretended:
        yield pretended


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model's, for its tokenizer."""
    return tiny.save(tiny.model("qwen3"), tmp_path_factory.mktemp("qwen"))


def large(folder, **options):
    config = transformers.Qwen3Config(
        **QWEN3_8B, num_hidden_layers=LAYERS, name_or_path=str(folder)
    )
    with torch.device("cuda"):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Fitting needs values.
    transforms = [random_transform(8, 128, drift=(33, 4)) for _ in range(LAYERS)]
    with mock.patch("accel.hf.model.fit_hadamard", return_value=transforms):
        return accel.load(plain, **options)


def per_step(card, model, rows=3, prompt=1020, steps=8, **options):
    """What that many more steps of `generate` add, once their graphs are captured."""
    ids = torch.ones(rows, prompt, dtype=torch.long, device="cuda")
    (mask := ids.clone())[1:, :5] = 0

    def counted(tokens):
        with card.counting() as counts:
            model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)
        return vars(counts)

    counted(3 + steps)
    short, long = counted(3), counted(3 + steps)
    assert not long["captures"]
    return {kind: (len(long[kind]) - len(short[kind])) / steps for kind in long}


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, {}),
        ({"kv": "int4"}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}),
        ({"kv": "int8", "evict": "snapkv", "kv_budget": 512}, {"eos_token_id": 5}),
        ({"kv": "int4", "evict": "key-norm"}, {"eos_token_id": 5}),
    ],
    ids=str,
)
def test_a_step_is_one_replay_and_one_sync_also_as_it_grows_and_evicts(
    card, folder, options, given
):
    model = large(folder, **options)
    # It is one kernel on a GPU, and several in torch's CPU build.
    with mock.patch("torch.nn.functional.rms_norm", lambda x, *_: x.clone()):
        cost = per_step(card, model, **given)
    assert cost["replays"] == 1 and cost["syncs"] <= 1
    (graph,) = card.graphs
    inside = counts_of(graph.events)
    assert not (inside.syncs or inside.uploads or inside.downloads)
    assert len(inside.launches) <= 3 * LAYERS
    if "evict" not in options:
        assert cost["launches"] == 0
        # Two norms, seven products, the gate's two operators and two sums.
        assert len(inside.operators) <= 13 * LAYERS + 20


def test_a_forward_of_the_users_own_never_waits(card, folder):
    model, token = large(folder, kv="int4"), torch.ones(2, 1, dtype=torch.long, device="cuda")
    tiny.prefill(model, token.expand(2, 62), cache := accel.new_cache(model))
    tiny.forward(model, token, cache)
    with card.counting() as counts:
        for _ in range(70):
            tiny.forward(model, token, cache)
    assert (len(counts.replays), counts.syncs) == (70, [])


def test_a_prompts_layers_never_wait(card, folder):
    model, ids = large(folder, kv="int4"), torch.ones(2, 4096, dtype=torch.long, device="cuda")
    (mask := ids.repeat(1, 2))[1, :100] = 0
    cache, layers = accel.new_cache(model), runtime_of(model).blocks()
    for columns in (4096, 8192):
        marks = []
        with (
            layers[0].register_forward_pre_hook(lambda *_, m=marks: m.append(len(card.events))),
            layers[-1].register_forward_hook(lambda *_, m=marks: m.append(len(card.events))),
        ):
            model(ids, attention_mask=mask[:, :columns], logits_to_keep=1, **{CACHE_KEYWORD: cache})
        counts = counts_of(card.events[slice(*marks)])
        assert not counts.syncs
        # An empty history costs no launch.
        assert ("attend_in_splits" in counts.launches) == (columns > 4096)


@pytest.mark.parametrize("kind", [x for x in zoo.FAMILIES if x != "llama4_text"])
def test_every_family_is_captured(card, kind):
    model = accel.load(zoo.model(kind).bfloat16().cuda())
    cost = per_step(card, model, prompt=20, steps=2, eos_token_id=None)
    assert cost["replays"] == 1 and cost["syncs"] <= 1
    attention = [x for x in counts_of(card.graphs[0].events).launches if x not in EXPERTS]
    assert len(attention) <= 3 * len(runtime_of(model).anatomy.uses)


def test_a_model_that_needs_the_texts_length_says_so(card):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    reasons = {
        "places tokens by the cache's length": zoo.model("llama4_text"),
        "RoPE scaling changes with the length": zoo.model("llama", rope_parameters=rope),
    }
    for reason, plain in reasons.items():
        model = accel.load(plain.bfloat16().cuda())
        with pytest.warns(accel.AccelWarning, match=reason):
            model.generate(tiny.ids(1, 4).cuda(), max_new_tokens=2)
        assert accel.stats(model).graph_passes == 0


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda lengths: lengths.max().item(), "reads a value"),
        (lambda lengths: lengths + lengths.new_tensor([0]), "copies between"),
    ],
)
def test_a_fault_planted_in_attention_is_found(card, folder, monkeypatch, fault, found):
    def faulty(layer, batch, *others, **more):
        fault(batch.lengths)
        return kernels.step.write_and_attend(layer, batch, *others, **more)

    model = large(folder)
    monkeypatch.setattr("kvcache.kernels.decoder.write_and_attend", faulty)
    with pytest.raises(accel.AccelWarning, match=found):
        per_step(card, model)
    # Without the host's own check, the capture fails.
    monkeypatch.setattr("accel.hf.graphs.step.Step.rehearse", lambda *_: None)
    with pytest.raises(accel.AccelWarning, match="the capture fails: a step"):
        per_step(card, model, rows=1)
    fault = lambda lengths: lengths + torch.zeros(8)  # noqa: E731
    with pytest.raises(Forbidden, match="two devices"):
        per_step(card, model)
