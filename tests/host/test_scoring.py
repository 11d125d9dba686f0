"""A forward whose logits are read shows what decoding would lose."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import accel
from tests import tiny
from tests.tiny import error, forward

LOSSY = {
    "packed": {"kv": "int4", "recent": 8},
    "evicting": {"evict": "key-norm", "kv_budget": 64, "recent": 16},
    "packed and evicting": {"kv": "int4", "evict": "window", "keep": 0.3, "recent": 16},
    "scanning": {"scan": "fathom", "scan_keys": 128, "scan_from": 150},
    "packed and scanning": {"kv": "int8", "scan": "fathom", "scan_keys": 128, "scan_from": 150},
}
lossy = pytest.mark.parametrize("options", LOSSY.values(), ids=LOSSY)


def single_steps(model, ids):
    cache = accel.new_cache(model)
    return torch.cat([forward(model, token, cache) for token in ids.split(1, 1)], 1)


@lossy
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
@pytest.mark.slow
def test_one_forward_scores_as_single_steps_do(checkpoint, name, options):
    model, ids = accel.load(checkpoint(name), device="cpu", **options), tiny.ids(1, 300)
    steps, output = single_steps(model, ids), model(ids, labels=ids)
    of_settings = error(steps, tiny.plain(checkpoint(name))(ids).logits)
    assert of_settings > 1e-3
    assert error(output.logits, steps) < of_settings / 10
    loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:])
    assert_close(output.loss, loss)


@lossy
def test_every_way_to_ask_for_more_than_the_last_logits_gives_the_same(llama, options):
    model, ids = accel.load(llama, device="cpu", **options), tiny.ids(1, 300)
    expected = model(ids).logits
    assert torch.equal(model(ids, use_cache=False, return_dict=False)[0], expected)
    assert_close(model(ids, logits_to_keep=2).logits, expected[:, -2:])
    assert_close(model(ids, logits_to_keep=torch.tensor([200])).logits, expected[:, 200:201])
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, expected)
    assert_close(model.lm_head(model.model(ids).last_hidden_state), expected)


@lossy
def test_padded_rows_score_as_they_do_alone(llama, options):
    model, ids = accel.load(llama, device="cpu", **options), tiny.ids(3, 300)
    mask = torch.ones_like(ids)
    mask[0, :45] = mask[1, 210:] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    together = model(ids, attention_mask=mask, position_ids=positions).logits
    for row, real in enumerate(mask.bool()):
        alone = model(ids[row, real][None]).logits[0]
        of_settings = error(alone, tiny.plain(llama)(ids[row, real][None]).logits[0])
        assert error(together[row, real], alone) < of_settings / 10


def test_a_short_forward_evicts_where_single_steps_would(llama):
    model, ids = accel.load(llama, device="cpu", **LOSSY["evicting"]), tiny.ids(1, 200)
    cache = accel.new_cache(model)
    pieces = torch.cat([forward(model, part, cache) for part in ids.split(25, 1)], 1)
    assert_close(pieces, single_steps(model, ids), atol=2e-4, rtol=0)


def test_hidden_states_and_router_logits_cover_every_token(checkpoint):
    source, ids = checkpoint("qwen3_moe"), tiny.ids(2, 100)
    wanted = {"output_hidden_states": True, "output_router_logits": True}
    ours = accel.load(source, evict="window", keep=1, device="cpu")(ids, **wanted)
    theirs = tiny.plain(source)(ids, **wanted)
    for name in ("hidden_states", "router_logits"):
        assert_close(ours[name], theirs[name], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("kv", "passes"), [("exact", [1, 1, 1]), ("int4", [10, 1, 1])])
def test_a_prompt_and_an_exact_score_take_one_pass(llama, kv, passes):
    model, ids, counted = accel.load(llama, kv=kv, device="cpu"), tiny.ids(1, 300), []
    model.model.layers[0].register_forward_hook(lambda *_: counted.append(counted.pop() + 1))
    for options in ({}, {"logits_to_keep": 1}):
        counted.append(0)
        model(ids, **options)
    counted.append(0)
    model.generate(ids, max_new_tokens=1)
    assert counted == passes


def test_an_interrupted_score_leaves_the_cache_as_it_was(llama):
    model, ids = accel.load(llama, kv="int4", device="cpu"), tiny.ids(1, 200)
    cache, fail = accel.new_cache(model), mock.Mock(side_effect=[None, None, KeyboardInterrupt])
    forward(model, ids[:, :50], cache)
    with model.model.layers[1].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        forward(model, tiny.ids(1, 100), cache)
    assert cache.get_seq_length() == 50
    assert error(forward(model, ids[:, 50:], cache), model(ids).logits[:, 50:]) < 1e-3
