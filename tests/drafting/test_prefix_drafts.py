"""The drafter that decodes with a copy of the model. Here the copy has all the bits."""

import pytest
import torch

import accel
from accel.hf import prefix_drafts
from accel.hf.prefix_drafts import DRAFTS, PrefixDrafter
from drafters.base import Request
from tests import tiny
from tests.drafting.scripted import draft_with
from tests.drafting.test_speculation import encoded, generated


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_rows_may_join_skip_diverge_and_leave(checkpoint, name, monkeypatch):
    monkeypatch.setattr(prefix_drafts, "MIN_CHANCE", 0)
    drafter, plain = (
        PrefixDrafter(accel.load(checkpoint(name), device="cpu")),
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


def test_a_cpu_ends_a_draft_that_is_unsure(llama):
    (draft,) = (
        PrefixDrafter(accel.load(llama, device="cpu"))
        .propose({0: Request([1, 2], 31, None)})
        .values()
    )
    assert len(draft.tokens) == 1 and draft.confidences[0] < prefix_drafts.MIN_CHANCE


def test_sampled_drafts_share_the_targets_noise(llama, monkeypatch, verify_everything):
    monkeypatch.setattr(prefix_drafts, "MIN_CHANCE", 0)
    monkeypatch.setattr("drafters.control.estimates.NEGLIGIBLE_CHANCE", 0)
    model = draft_with(
        accel.load(llama, device="cpu"), PrefixDrafter(accel.load(llama, device="cpu"))
    )
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "eos_token_id": None}
    expected = generated(tiny.plain(llama), encoded(), **options)
    assert torch.equal(generated(model, encoded(), **options), expected)
    assert accel.stats(model).accepted_tokens == accel.stats(model).drafted_tokens > 100
