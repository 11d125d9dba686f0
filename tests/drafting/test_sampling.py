"""Sampled output follows the target's distribution, and the same test catches a wrong rule."""

from collections import Counter
from itertools import product

import pytest
import torch

import accel
from drafters import verify
from drafters.base import Draft
from drafters.verify import Sampler
from tests import tiny
from tests.drafting.scripted import draft_with

TARGET, DRAFTER = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.4, 0.3, 0.3])


def fits(counts, probabilities):
    """Pearson's chi-squared test, at a level of one in a thousand."""
    draws = sum(counts.values())
    possible = {outcome: draws * p for outcome, p in probabilities.items() if p > 0}
    statistic = sum((counts[outcome] - mean) ** 2 / mean for outcome, mean in possible.items())
    tail = torch.special.gammaincc(*torch.tensor([len(possible) - 1, statistic]) / 2)
    return set(counts) <= set(possible) and float(tail) > 1e-3


def trusts_the_drafter(draft, choose):
    """Deliberately wrong: accepts whatever is drafted."""
    yield from draft.tokens


@pytest.mark.parametrize("top_k", [3, 2])
@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("rule", [verify.accept, trusts_the_drafter])
def test_the_rule_keeps_the_targets_frequencies(rule, is_sampled, top_k):
    target = TARGET * (torch.arange(3) < top_k)
    scores, guesses, counts = target.log(), DRAFTER.log(), Counter()
    sampler = Sampler(50_000 if rule is verify.accept else 2000, is_greedy=False)
    for row in range(sampler.rows):
        draft = verify.Tree.chain([sampler.pick(row, 0, guesses) if is_sampled else 0])
        counts[next(rule(draft, lambda slot, row=row: sampler.pick(row, slot, scores)))] += 1
    expected = dict(enumerate((target / target.sum()).tolist()))
    assert fits(counts, expected) == (rule is verify.accept)


def test_a_drafter_that_shares_the_noise_is_mostly_accepted():
    sampler = Sampler(2000, is_greedy=False)
    picks = [[sampler.pick(row, 0, p.log()) for p in (TARGET, DRAFTER)] for row in range(2000)]
    # Independent draws would agree 35% of the time, and the best possible coupling 90%.
    assert 0.85 < sum(a == b for a, b in picks) / 2000 < 0.92


def test_scores_that_allow_no_token_are_an_error():
    with pytest.raises(ValueError, match="allow no token"):
        Sampler(1, is_greedy=False).pick(0, 0, torch.full((3,), -torch.inf))


class Guesser:
    """Draws its drafts from a fixed distribution, with the target's noise."""

    LOGITS = torch.nn.functional.pad(DRAFTER.log(), (0, tiny.VOCABULARY - 3), value=-torch.inf)

    def propose(self, requests):
        return {
            row: Draft([r.pick(slot, self.LOGITS) for slot in range(r.limit)], [0.9] * r.limit)
            for row, r in requests.items()
        }


def never_refuses(draft, choose):
    """Deliberately wrong: goes on with logits that were computed after a refused token."""
    yield from map(choose, range(len(draft) + 1))


@pytest.mark.parametrize("rule", [verify.accept, never_refuses])
@pytest.mark.slow
def test_generate_keeps_the_joint_distribution(llama, rule, monkeypatch, verify_everything):
    monkeypatch.setattr("accel.hf.speculation.accept", rule)
    prompt, outcomes = tiny.ids(1, 2), torch.tensor(list(product(range(3), repeat=3)))
    logits = tiny.plain(llama)(torch.cat((prompt.expand(27, -1), outcomes), 1)).logits[:, 1:-1, :3]
    chances = (logits / 0.9).softmax(-1).gather(2, outcomes[..., None]).prod(1).flatten()
    expected = dict(zip(map(tuple, outcomes.tolist()), chances.tolist(), strict=True))

    model, counts = draft_with(accel.load(llama, device="cpu"), Guesser()), Counter()
    options = {"do_sample": True, "temperature": 0.9, "suppress_tokens": list(range(3, 300))}
    for _ in range(40):
        ids = model.generate(prompt, max_new_tokens=3, num_return_sequences=100, **options)
        counts.update(map(tuple, ids[:, 2:].tolist()))
    assert accel.stats(model).accepted_tokens > 0
    assert fits(counts, expected) == (rule is verify.accept)


def test_noise_that_was_drawn_ahead_is_taken_back(llama, verify_everything):
    """So that a second answer does not depend on the first one's drafts either."""
    prompt, options = tiny.ids(1, 9), {"do_sample": True, "max_new_tokens": 60}
    options["eos_token_id"] = list(range(0, 300, 10))

    def two_answers(model):
        torch.manual_seed(0)
        return [model.generate(prompt, **options).tolist() for _ in range(2)]

    drafting = draft_with(accel.load(llama, device="cpu"), Guesser())
    assert two_answers(drafting) == two_answers(tiny.plain(llama))


def test_another_users_draws_are_not_repeated():
    sampler = Sampler(1, is_greedy=False)
    sampler.pick(0, 3, TARGET)
    torch.rand(1)
    sampler.pick(0, 5, TARGET)
    state = torch.get_rng_state()
    sampler.finish(2)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_seed_gives_one_text_whatever_the_controller_chooses(llama):
    model, prompt = accel.load(llama, draft="lookup", device="cpu"), tiny.ids(3, 9)
    options = {"do_sample": True, "max_new_tokens": 80, "suppress_tokens": list(range(2, 300))}

    def sampled(engine):
        torch.manual_seed(7)
        return engine.generate(prompt, **options)

    expected = sampled(tiny.plain(llama))
    assert all(torch.equal(sampled(model), expected) for _ in range(3))
