"""Eviction in the transformers host, on tiny random models."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import accel
from accel.hf.cache import CACHE_KEYWORD
from kvcache.eviction.policy import Policy
from tests import backends, tiny
from tests.drafting.scripted import Oracle, draft_with
from tests.eviction.masking import evicting, masked, reachable_bytes, watched_cache
from tests.tiny import error, forward, prefill

POLICIES = ("window", "key-norm", "kvzap", "kvpop", "kvpop-delayed")


def in_pieces(model, ids, cache, sizes):
    """A piece that is longer than a block is a prompt."""
    parts = ids.split(sizes, 1)
    return torch.cat([(prefill if p.shape[1] > 32 else forward)(model, p, cache) for p in parts], 1)


def generated(model, prompts, tokens=150, pad=tiny.PAD, **options):
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(own)) + own for own in prompts])
    mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in prompts])
    options = {"eos_token_id": None, "max_new_tokens": tokens} | options
    return model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()


def prompts_of(*lengths):
    return [tiny.ids(length).tolist() for length in lengths]


@pytest.mark.parametrize(
    ("name", "policy", "size"),
    [
        *(("llama", policy, {"kv_budget": 100}) for policy in POLICIES),
        *(("llama", policy, {"keep": 0.3}) for policy in ("window", "kvzap", "kvpop-delayed")),
        *((name, "kvzap", {"keep": 0.3}) for name in ("qwen2", "qwen3_moe", "gemma3", "gpt2")),
    ],
)
def test_logits_are_those_of_masked_attention_and_the_best_tokens_stay(
    checkpoint, name, policy, size
):
    model, ids = evicting(checkpoint(name), policy, recent=40, **size), tiny.ids(1, 900)
    cache, passes = watched_cache(model)
    logits = in_pieces(model, ids, cache, [650, *[1] * 60, 20, 32, 7, 100, 31])
    expected, tokens, masks = masked(checkpoint(name), ids, passes)
    assert_close(logits, expected, atol=2e-4, rtol=0)
    assert error(logits[:, 512:], tiny.plain(checkpoint(name))(ids).logits[:, 512:]) > 0.02

    scorer, stays = cache.store.policy, masks[:, :, -1]
    scores, _ = scorer.score(scorer.features(tokens)[:, :, 4:], None, scorer.delay(40))
    scored = 896 - 40
    priorities = scores[..., : scored - 4] + scorer.decay * torch.arange(4, scored)
    assert stays[..., :4].all() and stays[..., scored:].all()
    stays = stays[..., 4:scored]
    # Scores are ranked in float16, which moves each by up to this much.
    rounding = scores[..., : scored - 4].abs() * 2**-11
    highest, lowest = priorities + rounding, priorities - rounding
    if "kv_budget" in size:
        assert (stays.sum(2) == 100 - 44).all()
        worst, best = highest.where(stays, 1e9).amin(2), lowest.where(~stays, -1e9).amax(2)
        assert (worst > best - 1e-4).all()
    elif policy == "kvzap":
        high, low, kept = (x[..., : 508 - 40] for x in (highest, lowest, stays))
        assert high[kept].min() > low[~kept].max() - 1e-4
        assert stays.float().mean() == pytest.approx(0.3, abs=0.02)
        assert len(stays.sum(2).unique()) > 1
    else:
        assert (stays.sum(2) == 256 - 44).all()


class FirstHead(Policy):
    has_threshold = True

    def features(self, tokens, layers=slice(None)):
        features = torch.zeros_like(tokens.keys[..., :1]).transpose(1, 2).clone()
        features[:, 0] = 1
        return features


def test_k1_heads_that_keep_nothing_give_their_pages_back(tmp_path):
    source = tiny.save(tiny.model(num_key_value_heads=4, max_position_embeddings=4096), tmp_path)
    model, ids = evicting(source, FirstHead(), keep=0.25), tiny.ids(1, 2048)
    cache, passes = watched_cache(model)
    logits = prefill(model, ids, cache)
    assert_close(logits, masked(source, ids, passes)[0], atol=2e-4, rtol=0)
    assert cache.store.held[:, 0].tolist() == [[2048, 20, 20, 20]] * 2
    dense = 2 * 4 * 2048 * 32 * 2 * 4
    assert 0.25 * dense < cache.nbytes < 0.28 * dense
    assert cache.nbytes == reachable_bytes(cache)


@pytest.mark.parametrize("kv", ["exact", "int4"])
@pytest.mark.parametrize("policy", ["kvzap", "kvpop-delayed"])
def test_a_fixed_budget_holds_the_same_bytes_at_any_length(llama, kv, policy):
    model = evicting(llama, policy, kv_budget=128, kv=kv)
    cache, held = accel.new_cache(model), set()
    prefill(model, tiny.ids(2, 256), cache)
    for _ in range(10):
        in_pieces(model, tiny.ids(2, 64), cache, 16)
        held.add(cache.nbytes)
        assert cache.nbytes == reachable_bytes(cache)
    assert len(held) == 1
    assert (cache.store.held == 128 + 64).all()


def test_k2_a_long_prompt_is_never_held_whole(llama):
    model = evicting(llama, "key-norm", kv_budget=64)
    cache, peaks = accel.new_cache(model), []
    hook = model.model.layers[-1].register_forward_hook(lambda *_: peaks.append(cache.nbytes))
    with hook, mock.patch("kvcache.eviction.store.PREFILL_CHUNK", 128):
        forward(model, tiny.ids(1, 1024), cache, logits_to_keep=1)
    dense = 2 * 2 * 1024 * 32 * 2 * 4
    assert len(peaks) == 8
    assert cache.nbytes < 0.07 * dense < max(peaks) < 0.2 * dense


@pytest.mark.parametrize("pad", [tiny.PAD, 7])
@pytest.mark.parametrize("policy", ["kvzap", "kvpop-delayed"])
def test_k3_padded_rows_match_their_solo_runs(llama, policy, pad):
    model, prompts = evicting(llama, policy, keep=0.25, recent=40), prompts_of(20, 200, 700)
    alone = [generated(model, [prompt])[0] for prompt in prompts]
    assert generated(model, prompts, pad=pad) == alone


def test_k4_positions_count_the_tokens_seen(llama):
    model, ids = evicting(llama, "key-norm", kv_budget=64), tiny.ids(1, 311)
    cache, passes = watched_cache(model)
    logits = in_pieces(model, ids, cache, [300, 1, 10])
    assert cache.get_seq_length() == 311
    assert (cache.store.held == 64 + 311 - 256).all()
    assert_close(logits, masked(llama, ids, passes)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_keeping_everything_changes_nothing_in_a_chunked_prompt(checkpoint, name):
    model, plain = evicting(checkpoint(name), "kvzap", keep=1), tiny.plain(checkpoint(name))
    embeddings, mask = torch.randn(2, 700, 72), torch.ones(2, 700, dtype=torch.long)
    mask[0, :150] = 0
    inputs = {"inputs_embeds": embeddings, "attention_mask": mask, "output_hidden_states": True}
    actual, expected = model(**inputs), plain(**inputs)
    pairs = zip((actual.logits, *actual.hidden_states), (expected[0], *expected[-1]), strict=True)
    for ours, theirs in pairs:
        assert_close(ours[mask.bool()], theirs[mask.bool()], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kv", ["int8", "int4", "kv4-rl"])
def test_packed_pages_add_only_their_own_error(llama, kv):
    ids, sizes = tiny.ids(1, 800), [600, *[8] * 25]

    def logits(kv, **size):
        model = evicting(llama, "window", kv=kv, sinks=4, **size)
        return in_pieces(model, ids, accel.new_cache(model), sizes)[:, 600:]

    # Fewer tokens average out less of the rounding.
    of_format = error(logits(kv, keep=1), logits("exact", keep=1))
    assert 0 < error(logits(kv, kv_budget=90), logits("exact", kv_budget=90)) < 2 * of_format


def test_with_only_the_residual_left_2_bit_pages_are_never_read(llama):
    """So a token that the residual window has lost or misplaced would show."""
    ids = tiny.ids(1, 256 + 1)
    with pytest.warns(accel.AccelWarning, match="poor"):
        models = [
            evicting(llama, "window", kv_budget=44, recent=40, kv=kv) for kv in ("exact", "int2")
        ]
    exact, packed = (tiny.decoded_logits(model, ids, 256) for model in models)
    assert error(packed, exact) < 0.02


@pytest.mark.skipif(backends.HAS_GPU, reason="it runs a model on the CPU, in the interpreter")
@pytest.mark.slow
def test_the_triton_backends_give_the_same_logits(llama):
    model, ids = evicting(llama, "kvzap", keep=0.3), tiny.ids(1, 140)
    expected = in_pieces(model, ids, accel.new_cache(model), [100, 28, 12])
    with backends.running_in(backends.TRITON):
        actual = in_pieces(model, ids, accel.new_cache(model), [100, 28, 12])
    assert error(actual, expected) < 1e-4


@pytest.mark.parametrize("policy", ["kvzap", "kvpop-delayed"])
def test_each_beam_has_the_score_of_its_own_run(llama, policy):
    model, ids = evicting(llama, policy, keep=0.3, recent=40), tiny.ids(1, 250)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0, "eos_token_id": None}
    out = model.generate(
        ids, max_new_tokens=150, return_dict_in_generate=True, output_scores=True, **options
    )
    for beam, score in zip(out.sequences, out.sequences_scores, strict=True):
        logits = in_pieces(model, beam[None, :-1], accel.new_cache(model), [250, *[1] * 149])
        own = logits[0, 249:].log_softmax(1).gather(1, beam[250:, None]).sum()
        assert own == pytest.approx(float(score), abs=5e-3)


def test_copies_of_a_row_share_pages_until_they_differ(llama):
    model = evicting(llama, "kvzap", keep=0.5)
    cache, ids = accel.new_cache(model), tiny.ids(4, 70)
    prefill(model, tiny.ids(1, 900), cache)
    alone, solo = cache.nbytes, copy.deepcopy(cache)
    cache.batch_repeat_interleave(4)
    logits = in_pieces(model, ids, cache, 10)
    assert cache.nbytes < 2.6 * alone
    assert_close(logits[2:3], in_pieces(model, ids[2:3], solo, 10), atol=2e-4, rtol=0)


@pytest.mark.parametrize("policy", ["kvzap", "kvpop-delayed"])
@pytest.mark.parametrize("stops", [False, True])
def test_drafts_change_no_token(llama, policy, stops):
    model, prompts = evicting(llama, policy, keep=0.3, recent=40), prompts_of(250, 600)
    options = {"stopping_criteria": [lambda ids, _: torch.tensor([ids.shape[1] > 740] * 2)] * stops}
    expected = generated(model, prompts, 200, **options)
    answers = [prompt + answer for prompt, answer in zip(prompts, expected, strict=True)]
    draft_with(model, Oracle(answers, wrong=lambda row, slot: slot == 5 + 20 * row))
    assert generated(model, prompts, 200, **options) == expected
    assert accel.stats(model).target_passes < 100


def test_a_block_drafter_reads_a_chunked_prompt(llama, trained):
    model, prompts = (
        evicting(llama, "key-norm", keep=0.3, draft=trained("llama")),
        prompts_of(600, 90),
    )
    drafted = generated(model, prompts, 40)
    assert accel.stats(model).drafted_tokens
    assert drafted == generated(draft_with(model, None), prompts, 40)


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize("hides_padding", [True, False])
def test_a_row_that_ends_early_keeps_its_tokens_for_the_next_turn(llama, draft, hides_padding):
    model, ids = evicting(llama, "kvpop", kv_budget=80, draft=draft), tiny.ids(2, 200)

    def first_turn(rows):
        def ending(tokens, scores):
            is_due = (tokens[:, 0] == ids[0, 0]) & (tokens.shape[1] == 205)
            scores[:, tiny.END] = torch.where(is_due, 1e9, -1e9)
            return scores

        cache, options = accel.new_cache(model), {"max_new_tokens": 200}
        with mock.patch("accel.hf.processors.first_unknown", return_value=None):
            return model.generate(
                rows, logits_processor=[ending], **{CACHE_KEYWORD: cache}, **options
            ), cache

    (both, cache), (alone, solo), turn = first_turn(ids), first_turn(ids[:1]), tiny.ids(1, 40)
    assert (both.shape[1], alone.shape[1]) == (400, 206)
    mask = torch.ones(2, 399 + 40, dtype=torch.long)
    mask[0, 206:399] = not hides_padding
    positions = torch.arange(40) + torch.tensor([[206], [399]])
    actual = forward(model, turn.expand(2, -1), cache, attention_mask=mask, position_ids=positions)
    forward(model, alone[:, -1:], solo)
    assert_close(actual[:1], forward(model, turn, solo), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("policy", "min_length"), [("kvzap", 216), ("kvpop-delayed", 224)])
def test_a_crop_goes_back_to_the_last_eviction_and_no_further(llama, policy, min_length):
    model, ids = evicting(llama, policy, kv_budget=100, recent=40), tiny.ids(1, 400)
    cache = accel.new_cache(model)
    in_pieces(model, ids[:, :280], cache, [260, 20])
    expected = in_pieces(model, ids[:, 280:], copy.deepcopy(cache), 8)
    with pytest.raises(ValueError, match=f"no fewer than {min_length}"):
        cache.crop(min_length - 1)
    cache.crop(260)
    in_pieces(model, tiny.ids(1, 20), cache, 10)
    cache.crop(260)
    assert_close(in_pieces(model, ids[:, 260:], cache, 4)[:, 20:], expected, atol=2e-4, rtol=0)


def test_a_cache_within_its_budget_crops_anywhere(llama):
    model, ids = evicting(llama, "key-norm", kv_budget=512), tiny.ids(1, 300)
    cache = accel.new_cache(model)
    expected = forward(model, ids, cache)
    for length in (100, 2):
        cache.crop(length)
        assert_close(
            forward(model, ids[:, length:], cache), expected[:, length:], atol=2e-4, rtol=0
        )


def test_an_interrupted_prompt_leaves_a_cache_that_works(llama):
    model, ids = evicting(llama, "key-norm", kv_budget=64), tiny.ids(1, 700)
    cache, fail = accel.new_cache(model), mock.Mock(side_effect=[None, KeyboardInterrupt])
    with model.model.layers[0].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        forward(model, ids, cache)
    assert cache.get_seq_length() == 0
    assert torch.equal(forward(model, ids, cache), forward(model, ids, accel.new_cache(model)))


@pytest.mark.parametrize("sizes", [[300], [319, 1, 1]])
def test_an_interrupted_eviction_empties_the_cache(llama, sizes):
    model, ids = evicting(llama, "key-norm", kv_budget=160), tiny.ids(1, sum(sizes))
    cache, parts = accel.new_cache(model), ids.split(sizes, 1)
    for part in parts[:-1]:
        forward(model, part, cache)
    failing = mock.patch("kvcache.kernels.compact", side_effect=[None, KeyboardInterrupt])
    with failing, pytest.raises(KeyboardInterrupt):
        forward(model, parts[-1], cache)
    assert torch.equal(forward(model, ids, cache), forward(model, ids, accel.new_cache(model)))


def test_a_cache_outlives_inference_mode_and_a_refused_input(llama):
    model, ids = evicting(llama, "key-norm", kv_budget=160), tiny.ids(1, 702)
    cache = accel.new_cache(model)
    with torch.inference_mode():
        in_pieces(model, ids[:, :701], cache, [700, 1])
    with pytest.raises(ValueError, match="holds 1 sequences and the input has 2"):
        forward(model, tiny.ids(2, 40), cache)
    expected = in_pieces(model, ids, accel.new_cache(model), [700, 1, 1])[:, -1:]
    assert torch.equal(forward(model, ids[:, 701:], cache), expected)
