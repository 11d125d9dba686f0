"""SnapKV, which is also the proof that a policy can read recent queries."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import accel
from kvcache.eviction.policies.snapkv import SnapKV
from tests import tiny
from tests.drafting.scripted import Oracle, draft_with
from tests.eviction.masking import evicting, masked, reachable_bytes, watched_cache
from tests.eviction.test_host import generated, in_pieces, prompts_of


def votes(queries, keys, sees):
    """The paper's, from `queries` `[group, 32, dim]`, `keys` `[n, dim]` and a mask `[32, n]`."""
    weights = (queries @ keys.T).masked_fill(~sees, -torch.inf).softmax(-1).sum((0, 1))
    return F.pad(weights, (3, 3)).unfold(0, 7, 1).amax(1)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "gpt2"])
def test_each_eviction_keeps_what_the_last_32_queries_attend_to(checkpoint, name):
    """A prompt in two chunks, then single steps and blocks, against stock attention."""
    model, ids = evicting(checkpoint(name), "snapkv", kv_budget=120, recent=40), tiny.ids(1, 770)
    cache, passes, seen = *watched_cache(model), []
    logits = in_pieces(model, ids, cache, [650, *[1] * 60, 30, 28, 2])
    expected, tokens, masks = masked(checkpoint(name), ids, passes, seen)
    assert_close(logits, expected, atol=2e-4, rtol=0)
    assert cache.nbytes == reachable_bytes(cache)

    for length in (512, 650, 704, 768):
        end = length - length % 64 - 40
        for queries, keys, layer in zip(seen, tokens.keys, masks, strict=True):
            for head, mask in enumerate(layer):
                held, stays = mask[length - 1].nonzero()[:, 0], mask[length]
                asking = queries.unflatten(0, (len(layer), -1))[head, :, length - 32 : length]
                sees = held <= torch.arange(length - 32, length)[:, None]
                scores = votes(asking, keys[held, head], sees)
                is_candidate = (held >= 4) & (held < end)
                kept, dropped = (scores[is_candidate & own] for own in (stays[held], ~stays[held]))
                assert len(kept) == 120 - 44 and len(dropped)
                # Their logarithms are ranked in float16.
                assert kept.min() > dropped.max() * 0.99


@pytest.mark.parametrize("kv", ["exact", "int4"])
def test_the_policy_gets_keys_in_the_models_basis_and_order(llama, kv):
    class Recording(SnapKV):
        def score_keys(self, queries, keys):
            given.append((queries, keys))
            return super().score_keys(queries, keys)

    given, ids = [], tiny.ids(1, 256)
    for own in ("exact", kv):
        model = evicting(llama, Recording(), kv_budget=100, kv=own)
        tiny.prefill(model, ids, accel.new_cache(model))
    (queries, keys), (packed_queries, packed_keys) = given[0], given[2]
    assert (queries.shape, keys.shape) == ((2, 2, 32, 32), (2, 256, 32))
    assert_close(packed_queries, queries)
    assert tiny.error(packed_keys, keys) < (0.15 if kv == "int4" else 1e-6)


def test_batches_and_drafts_change_no_token(llama):
    model, prompts = evicting(llama, "snapkv", keep=0.3, recent=40), prompts_of(20, 250, 600)
    alone = [generated(model, [prompt])[0] for prompt in prompts]
    assert generated(model, prompts) == alone
    answers = [prompt + answer for prompt, answer in zip(prompts, alone, strict=True)]
    draft_with(model, Oracle(answers, wrong=lambda row, slot: slot == 5 + 10 * row))
    assert generated(model, prompts) == alone
    assert accel.stats(model).target_passes < 100


def test_a_crop_leaves_none_of_the_dropped_queries(llama):
    model, ids = evicting(llama, "snapkv", kv_budget=100, recent=40), tiny.ids(1, 400)
    cache = accel.new_cache(model)
    in_pieces(model, ids[:, :300], cache, [260, 20, 20])
    expected = in_pieces(model, ids[:, 300:], copy.deepcopy(cache), 4)
    in_pieces(model, tiny.ids(1, 19), cache, 19)
    cache.crop(300)
    assert_close(in_pieces(model, ids[:, 300:], cache, 4), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("recent", [0, 8])
def test_a_recent_window_shorter_than_the_queries_works(llama, tmp_path, recent):
    model = accel.load(accel.compress(llama, tmp_path, evict="snapkv", kv_budget=70, recent=recent))
    cache = accel.new_cache(model)
    assert in_pieces(model, tiny.ids(1, 450), cache, [130, *[32] * 10]).isfinite().all()
    assert (cache.store.held == 70 + 2).all()
