"""A cache that is kept between calls gives what a new one would, or is refused."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from tests import tiny
from tests.drafting.scripted import Oracle, draft_with
from tests.tiny import forward


@pytest.fixture(scope="module")
def exact(llama):
    return accel.load(llama, device="cpu")


def generated(model, ids, cache=None, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 12, "eos_token_id": None, CACHE_KEYWORD: cache} | options
    return model.generate(ids, **options)


def filled(model, ids, **options):
    cache = accel.new_cache(model)
    return cache, generated(model, ids, cache, **options)


@contextmanager
def tokens_read(model):
    """Gives a list of how many tokens each pass took."""
    counts = []

    def count(layer, given, output):
        counts.append(output.shape[:2].numel())

    with model.model.layers[0].register_forward_hook(count):
        yield counts


def joined(*parts):
    return torch.cat(parts, 1)


# From the first prompt's 100 ids and the whole first turn: the next prompt, and its unread tokens.
PROMPTS = {
    "the next turn": (lambda ids, turn: joined(turn, tiny.ids(1, 9)), 10),
    "the same": (lambda ids, turn: ids, 1),
    "all that is cached": (lambda ids, turn: turn[:, :-1], 1),
    "shorter": (lambda ids, turn: ids[:, :30], 1),
    "edited": (lambda ids, turn: joined(ids[:, :70], ids[:, 70:] + 1), 30),
    "another document": (lambda ids, turn: joined(ids, ids) + 1, 200),
}


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize(("change", "unread"), PROMPTS.values(), ids=PROMPTS)
def test_the_common_prefix_is_reused_and_the_rest_is_read(llama, draft, change, unread):
    model, ids = accel.load(llama, draft=draft, device="cpu"), tiny.ids(1, 100) // 2
    cache, turn = filled(model, ids)
    prompt = change(ids, turn)
    with tokens_read(model) as counts:
        actual = generated(model, prompt, cache)
    assert torch.equal(actual, generated(tiny.plain(llama), prompt))
    assert counts[0] == unread
    assert cache.get_seq_length() == actual.shape[1] - 1


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 3}],
)
def test_one_row_serves_several_and_any_of_those_serves_the_next_turn(exact, options):
    cache, turn = filled(exact, tiny.ids(1, 80))
    with tokens_read(exact) as counts:
        several = generated(exact, turn, cache, **options)
    assert torch.equal(several, generated(exact, turn, **options))
    assert counts[0] == 3
    with tokens_read(exact) as counts:
        last = generated(exact, several[-1:], cache)
    assert torch.equal(last, generated(exact, several[-1:]))
    assert counts[0] <= (12 if "num_beams" in options else 1)


def test_a_system_prompt_serves_a_batch_that_is_padded_after_it(exact):
    ids, cache = tiny.ids(2, 90), accel.new_cache(exact)
    ids[1, :60], mask = ids[0, :60], torch.ones(2, 90, dtype=torch.long)
    mask[0, 60:70] = 0
    forward(exact, ids[:1, :60], cache)
    with tokens_read(exact) as counts:
        actual = generated(exact, ids, cache, attention_mask=mask)
    assert torch.equal(actual, generated(exact, ids, attention_mask=mask))
    assert counts[0] == 2 * 30


def test_rows_may_change_places_and_padding(exact):
    cache, turn = filled(exact, tiny.ids(2, 50))
    ids = joined(torch.full((2, 3), tiny.PAD), turn.flip(0))
    with tokens_read(exact) as counts:
        actual = generated(exact, ids, cache, attention_mask=(torch.arange(65) > 2).repeat(2, 1))
    assert torch.equal(actual[:, 3:], generated(exact, turn.flip(0)))
    assert counts[0] == 2


def test_tokens_that_were_read_at_other_positions_are_read_again(exact):
    ids, cache = tiny.ids(1, 50), accel.new_cache(exact)
    forward(exact, ids[:, :40], cache, position_ids=torch.arange(0, 80, 2)[None])
    assert torch.equal(generated(exact, ids, cache), generated(exact, ids))


def test_a_mask_over_the_cache_may_come_with_only_the_new_ids(exact):
    (cache, turn), more = filled(exact, tiny.ids(1, 50)), tiny.ids(1, 9)
    new, mask = joined(turn[:, -1:], more), torch.ones(1, 71, dtype=torch.long)
    with pytest.raises(accel.AccelError, match="60 columns before the ids, and the cache holds 61"):
        generated(exact, new, cache, attention_mask=mask[:, 1:])
    actual = generated(exact, new, cache, attention_mask=mask, num_beams=2)
    assert torch.equal(actual, generated(exact, joined(turn, more), num_beams=2)[:, 61:])


def test_embeddings_are_told_apart_and_match_the_ids_that_they_stand_for(exact):
    embed, soft = exact.get_input_embeddings(), torch.randn(1, 40, 72)
    cache, answer = filled(exact, None, inputs_embeds=soft)
    edited = joined(soft[:, :25], soft[:, 25:] * 1.5)
    for prompt, unread in ((joined(soft, embed(answer)), 1), (edited, 15)):
        with tokens_read(exact) as counts:
            actual = generated(exact, None, cache, inputs_embeds=prompt)
        assert torch.equal(actual, generated(exact, None, inputs_embeds=prompt))
        assert counts[0] == unread


@pytest.mark.parametrize(("length", "unread"), [(100, 24), (390, 1)])
def test_going_far_back_refills_the_residual_window(llama, length, unread):
    model, ids = accel.load(llama, kv="int4", recent=24, device="cpu"), tiny.ids(1, 400)
    cache, _ = filled(model, ids)
    with tokens_read(model) as counts:
        generated(model, ids[:, :length], cache, max_new_tokens=1)
    assert counts == [unread]
    assert cache.store.residual_start(0) <= length - 24


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {"evict": "key-norm", "kv_budget": 64, "recent": 16}, "eviction"),
        ("gemma3", {}, "a sliding window"),
    ],
)
def test_where_it_cannot_go_back_it_says_so_and_stays_whole(checkpoint, name, options, cause):
    model, ids = accel.load(checkpoint(name), device="cpu", **options), tiny.ids(1, 330)
    cache, turn = filled(model, ids)
    clone = copy.deepcopy(cache)
    with pytest.raises(accel.AccelError, match=f"back to 99 of its 341 tokens, and {cause}"):
        generated(model, ids[:, :100], cache)
    assert torch.equal(generated(model, turn, cache), generated(model, turn, clone))
    assert torch.equal(generated(model, turn[:, :331], cache, max_new_tokens=11), turn)
    if cause == "eviction":
        # Its last token was read before the eviction that ended the prompt.
        with pytest.raises(accel.AccelError, match="back to 329"):
            generated(model, ids, cache)
    assert torch.equal(generated(model, ids + 1, cache), generated(model, ids + 1))


@pytest.mark.parametrize(
    ("made", "used", "message"),
    [
        ({"kv": "int4"}, {"kv": "int8"}, "made with kv=int4, and this model has kv=int8"),
        ({"kv": "int4"}, {}, "this model has kv=exact"),
        ({"kv": "int4"}, {"kv": "int4", "recent": 9}, "recent=128"),
        ({}, {"evict": "window"}, "evict=none"),
        ({"evict": "window"}, {"evict": "window", "keep": 0.5}, "keep=0.25"),
        ({"scan": "fathom", "scan_from": 600}, {}, "scan=fathom"),
        ({}, {"dtype": "float16"}, "other weights"),
    ],
)
def test_other_settings_are_refused(llama, made, used, message):
    cache, turn = filled(accel.load(llama, device="cpu", **made), tiny.ids(1, 40))
    model = accel.load(llama, device="cpu", **used)
    for call in (generated, forward):
        with pytest.raises(accel.AccelError, match=message):
            call(model, turn, cache)
    assert cache.get_seq_length() == 51


def test_other_weights_are_refused_until_the_cache_is_reset(checkpoint, tmp_path):
    model, other = (accel.load(checkpoint("llama", seed), device="cpu") for seed in (0, 1))
    cache, turn = filled(model, tiny.ids(1, 40))
    with pytest.raises(accel.AccelError, match="other weights"):
        generated(other, turn, cache)
    changed = accel.load(tiny.save(tiny.model(rms_norm_eps=1e-2), tmp_path), device="cpu")
    with pytest.raises(accel.AccelError, match="another config"):
        generated(changed, turn, cache)
    state = (layer := model.model.layers[1]).state_dict()
    state["self_attn.k_proj.weight"][7, 7] += 1
    layer.load_state_dict(state)
    with pytest.raises(accel.AccelError, match="other weights"):
        generated(model, turn, cache)
    cache.reset()
    assert torch.equal(generated(other, turn, cache), generated(other, turn))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_second_load_of_the_same_model_takes_the_cache(checkpoint, name):
    first, second = (accel.load(checkpoint(name), device="cpu") for _ in range(2))
    cache, turn = filled(first, tiny.ids(1, 40))
    restored = pickle.loads(pickle.dumps(cache))
    assert torch.equal(generated(second, turn, restored), generated(first, turn, cache))


def test_a_streamer_that_raises_leaves_only_what_it_was_given(llama):
    model, ids = accel.load(llama, device="cpu"), tiny.ids(1, 87)
    expected, streamed = generated(model, ids, max_new_tokens=40), []

    class Streamer:
        def put(self, tokens):
            streamed.append(tokens)
            if len(streamed) == 4:
                raise KeyboardInterrupt

    cache = accel.new_cache(draft_with(model, Oracle(expected.tolist())))
    with pytest.raises(KeyboardInterrupt):
        generated(model, ids, cache, max_new_tokens=40, streamer=Streamer())
    assert cache.get_seq_length() == 89
    prompt = joined(expected[:, :90], tiny.ids(1, 20))
    draft_with(model, None)
    assert torch.equal(generated(model, prompt, cache), generated(model, prompt))


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (1100, {}, "past the model's context"),
        (20, {"output_attentions": True}, "output_attentions"),
        (
            0,
            {"inputs_embeds": torch.ones(1, 5, 72), "attention_mask": torch.ones(1, 56)},
            "whole text",
        ),
    ],
)
def test_a_refused_prompt_leaves_the_cache_whole(exact, length, options, message):
    cache, _ = filled(exact, tiny.ids(1, 40))
    with pytest.raises(accel.AccelError, match=message):
        generated(exact, tiny.ids(1, length) if length else None, cache, **options)
    assert cache.get_seq_length() == 51
