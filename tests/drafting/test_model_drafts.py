"""Drafts from another model. In most of these it is a copy of the target."""

import json
import math

import pytest
import torch

import accel
from accel.hf.model_drafts import DRAFTS, ModelDrafter
from accel.hf.runtime import runtime_of
from drafters.base import Prices, Request
from drafters.sources import steps
from tests import tiny, zoo
from tests.drafting.scripted import alone, draft_with, whole_chains
from tests.drafting.test_speculation import encoded, generated


def drafter_of(source, **limits):
    return ModelDrafter(accel.load(source, device="cpu"), tiny.VOCABULARY, **limits)


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_rows_may_join_skip_diverge_and_leave(checkpoint, name):
    drafter, plain = (
        drafter_of(checkpoint(name)),
        tiny.plain(checkpoint(name)),
    )
    contexts = {row: tiny.ids(1, length)[0].tolist() for row, length in enumerate((70, 3, 40))}
    for number, rows in enumerate([[1], [0, 1], [2, 0], [0, 1, 2], [1, 2], [0, 2]]):
        if number == 4:
            drafter.forget(1)
            contexts[1] = [5, 6]
        drafts = drafter.propose({row: Request(contexts[row], 2 + 2 * row, None) for row in rows})
        for row in rows:
            ids, count = torch.tensor([contexts[row]]), min(DRAFTS, 2 + 2 * row)
            expected = plain.generate(ids, max_new_tokens=count, eos_token_id=None)[0, -count:]
            assert drafts[row].tokens == expected.tolist()
            contexts[row] += [*drafts[row].tokens[:number], *[9] * (40 if number == 2 else 1)]


def test_a_cpu_drafts_as_far_as_it_pays(llama):
    def confidences(prices):
        drafter = drafter_of(llama)
        drafter.prices = prices
        return drafter.propose({0: Request([1, 2], 31, None)})[0].confidences

    whole = confidences(None)
    assert len(whole) == DRAFTS and confidences(Prices()) == whole[:1]
    # So large that the steps' own time does not count.
    saved = 1e30
    for length in (1, 2, 4):
        gain = 1.01 * steps.STEP_GAIN * math.prod(whole[:length]) * saved
        assert confidences(Prices(saved, gain)) == whole[:length]


def test_sampled_drafts_share_the_targets_noise(llama, monkeypatch, verify_everything):
    monkeypatch.setattr(steps, "SURE_CHANCE", 0)
    model = draft_with(accel.load(llama, device="cpu"), drafter_of(llama))
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "eos_token_id": None}
    expected = generated(tiny.plain(llama), encoded(), **options)
    with whole_chains():
        assert torch.equal(generated(model, encoded(), **options), expected)
    assert accel.stats(model).accepted_tokens == accel.stats(model).drafted_tokens > 100


def test_a_long_text_is_read_without_its_middle(llama):
    drafter, plain = drafter_of(llama, most_read=80, most_held=120), tiny.plain(llama)
    context, skipped = tiny.ids(500).tolist(), []
    for _ in range(12):
        (draft,) = drafter.propose({0: Request(context, 31, None)}).values()
        skipped.append(drafter._rows[0].skipped)
        seen = torch.tensor([context[:20] + context[20 + skipped[-1] :]])
        expected = plain.generate(seen, max_new_tokens=DRAFTS, eos_token_id=None)[0, -DRAFTS:]
        assert draft.tokens == expected.tolist() and drafter._cache.store.lengths[0] <= 120
        context += [*draft.tokens[:4], 9]
    assert skipped[0] == 420 and len(set(skipped)) == 2


def test_rows_past_the_limit_wait_for_a_free_place(llama):
    drafter, requests = drafter_of(llama, most_rows=1), dict.fromkeys((4, 5), Request([1], 2, None))
    assert [*drafter.propose(requests)] == [4]
    assert not drafter.propose({5: requests[5]})
    drafter.forget(4)
    assert [*drafter.propose({5: requests[5]})] == [5]


def test_a_recurrent_model_drafts(tmp_path, monkeypatch, verify_everything):
    monkeypatch.setattr(steps, "SURE_CHANCE", 0)
    source = tiny.save(zoo.model("qwen3_5_text"), tmp_path)
    with pytest.warns(accel.AccelWarning, match="is no smaller than"):
        model = alone(accel.load(source, draft=source, device="cpu"))
    with whole_chains():
        actual = generated(model, encoded(), eos_token_id=None)
    assert torch.equal(actual, generated(tiny.plain(source), encoded(), eos_token_id=None))
    assert accel.stats(model).accepted_tokens == accel.stats(model).drafted_tokens > 100


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.7}])
def test_a_packed_bundle_drafts_for_its_model(llama, tmp_path, options):
    small = accel.compress(llama, tmp_path, weights="int4", kv="int4", calibration_tokens=0)
    model = accel.load(llama, draft=small, device="cpu")
    assert [*runtime_of(model).sources] == ["lookup", "ngram", "drafter"]
    expected = generated(tiny.plain(llama), encoded(), **options)
    assert torch.equal(generated(alone(model), encoded(), **options), expected)
    assert accel.stats(model).accepted_tokens > 30


@pytest.mark.parametrize("sizes", [(300, 320), (320, 300)])
def test_vocabularies_may_be_padded_differently(tmp_path, sizes, verify_everything):
    target = tiny.save(tiny.model(vocab_size=sizes[0]), tmp_path / "target")
    small = tiny.save(tiny.model(vocab_size=sizes[1], num_hidden_layers=1), tmp_path / "small")
    model, options = accel.load(target, draft=small), {"do_sample": True, "top_k": 0}
    expected = generated(tiny.plain(target), encoded(), **options)
    assert torch.equal(generated(alone(model), encoded(), **options), expected)
    assert accel.stats(model).drafted_tokens > 0


def test_a_model_with_another_tokenizer_is_refused(llama, tmp_path):
    other = tiny.save(tiny.model(), tmp_path)
    saved = json.loads((other / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {str(n): 100 + n for n in range(10)}
    (other / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(
        accel.AccelError, match=r"another tokenizer, in which \d+ of the model's 300"
    ):
        accel.load(llama, draft=other)
