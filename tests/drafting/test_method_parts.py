"""What each paper says of its own method."""

import pytest
import torch
from torch.testing import assert_close

from drafters.dflash.shape import MethodSettings
from drafters.methods import dspine, flashmap
from drafters.methods.assembly import method_of
from drafters.methods.base import greedy, guess
from drafters.train.metrics import draft_metrics
from drafters.train.scoring import AnchorSet, DraftScorer
from drafters.train.step_loss import Objective, StepLossInputs
from tests.drafting.networks import HIDDEN, METHOD_CONFIGS, example, network, tables


def lesson_for(name, progress=0.5, **changes):
    scorer = DraftScorer(network(METHOD_CONFIGS[name] | changes), tables())
    pieces = [AnchorSet(example(300), torch.arange(1, 290))]
    return method_of(scorer.network), StepLossInputs(
        Objective(scorer, "ce", 0), pieces, 1, progress
    )


def scored_logits(method, inputs):
    """The arguments of each term of the method's loss."""
    terms, loss = [], inputs.loss
    inputs.loss = lambda *given: terms.append(given) or loss(*given)
    method.loss(inputs.blocks, inputs)
    return terms


@pytest.mark.parametrize("passes", [1, 2, 3, 4])
def test_k_passes_of_xpress_give_the_first_k_tokens_of_a_loop(passes):
    method, inputs = lesson_for("xpress", method_passes=passes, block_size=7)
    blocks, looped = inputs.blocks, torch.zeros_like(inputs.tokens)
    refine = method.refiner(blocks)[1]
    for slot in range(6):
        looped[:, slot] = guess(blocks, refine(looped)).tokens[:, slot]
    drafted = method.draft(blocks, greedy)[-1].tokens
    assert torch.equal(drafted[:, :passes], looped[:, :passes])
    assert not torch.equal(drafted, looped)


def test_xpress_is_trained_on_the_passes_that_draft():
    method, inputs = lesson_for("xpress")
    guesses = method.draft(inputs.blocks, greedy)
    inputs.tokens = guesses[0].tokens
    (forced,), (bare,), (free,) = scored_logits(method, inputs)
    assert_close([bare, forced, free], [own.logits for own in guesses[:3]])


def test_xpress_stores_the_tables_that_it_learnt():
    method, tokens = method_of(network(METHOD_CONFIGS["xpress"])), torch.arange(300)
    method.begin_training(tables(), is_fresh=True)
    with torch.no_grad():
        learnt, before = method.w1(tokens), method.w1.weight.clone()
        method.end_training()
    assert_close(method.state_dict()["w1.weight"], learnt)
    assert not torch.allclose(learnt, before)


def test_dspines_transition_cache_holds_what_training_scores():
    method, inputs = lesson_for("dspine")
    bare, walked = method.draft(inputs.blocks, greedy)
    inputs.tokens = walked.tokens
    _, (refined, among) = scored_logits(method, inputs)
    assert_close(refined.sort().values, walked.logits.sort().values, atol=1e-4, rtol=0)
    assert torch.equal(among.sort().values, bare.logits.topk(16).indices.sort().values)
    assert not torch.equal(bare.tokens, walked.tokens)


def test_dspine_tells_the_true_predecessor_only_at_first():
    def depends_on_truth(progress):
        method, inputs = lesson_for("dspine", progress)
        told = scored_logits(method, inputs)[0][0]
        return (told != method.draft(inputs.blocks, greedy)[0].logits).any(2).any(1).float()

    assert 0.4 < depends_on_truth(0.1).mean() < 0.6
    assert not depends_on_truth(0.34).any()


def test_dspines_codes_are_the_whitened_head():
    head = tables().head
    basis, codes = dspine.code_space(head, 300, 16)
    rows = torch.nn.functional.normalize(head.dense())
    left = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).U[:, :16]
    expected = torch.nn.functional.normalize(left)
    assert_close(codes @ codes.T, expected @ expected.T, atol=1e-3, rtol=0)
    assert basis.shape == (HIDDEN, 16)


def test_tensors_have_the_authors_names():
    def sizes(name, prefix):
        state = network(METHOD_CONFIGS[name]).state_dict().items()
        return {k.removeprefix(prefix): tuple(x.shape) for k, x in state if k.startswith(prefix)}

    assert sizes("xpress", "xpress_head.") == {
        **dict.fromkeys(("w1.weight", "w2.weight"), (300, 16)),
        **dict.fromkeys(("down_h.weight", "down_g.weight"), (16, HIDDEN)),
        **dict.fromkeys(("mlp.gate_proj.weight", "mlp.up_proj.weight"), (32, 16)),
        "in_proj.weight": (16, 48),
        "mix.L": (16, 4, 4),
        "mlp.down_proj.weight": (16, 32),
    }
    assert sizes("dspine", "selected_prefix_bridge.") == {
        **dict.fromkeys(("prev.weight", "gate.weight", "predecessor_gate.weight"), (8, 16)),
        "codebook": (300, 16),
        "early_read_weights": (1, 16, HIDDEN),
        "read_weight": (16, HIDDEN),
        "feature_write_weights": (2, HIDDEN, 8),
        "gate.bias": (8,),
    }


@pytest.mark.parametrize("mix", ["sure", "unsure", "none"])
def test_proposal_mix_puts_right_the_slots_that_it_names(mix):
    method, inputs = lesson_for("dedit")
    method.settings = MethodSettings("dedit", 16, 3, mix)
    draft = method.draft(inputs.blocks, greedy)[0]
    inputs.tokens = draft.tokens + 1
    is_told = method.proposal_mix(draft, inputs) == inputs.tokens
    by_sureness = is_told.gather(1, draft.confidences().argsort(1, descending=mix == "sure"))
    assert (by_sureness.int().diff() <= 0).all()
    assert float(is_told.float().mean()) == pytest.approx(0 if mix == "none" else 0.375, abs=0.07)


def test_dedit_is_trained_on_the_passes_that_draft():
    method, inputs = lesson_for("dedit", method_proposal_mix="none")
    guesses = method.draft(inputs.blocks, greedy)
    assert_close(
        [term for (term,) in scored_logits(method, inputs)], [g.logits for g in guesses[:2]]
    )


def test_the_study_counts_slots_and_harmful_edits(monkeypatch):
    scorer = DraftScorer(network(METHOD_CONFIGS["dedit"]), tables())
    lengths = torch.tensor([[1, 3], [2, 0], [1, 1], [0, 0]])
    changes = torch.tensor([[0, 1], [0, 1], [0, 1], [0, 0]]).bool()
    monkeypatch.setattr(scorer, "accepted_prefixes", lambda _: (lengths, changes))
    found = draft_metrics(scorer, [example(6)])
    assert (found.harmful_edits, found.helpful_edits) == (1 / 3, 1 / 3)
    assert (found.slots, found.tokens_per_pass) == ([0.5, 0.5, 1], 4)


@pytest.mark.parametrize("clock", [0.1, 0.5, 0.9])
def test_flashmaps_clock_is_the_chance_of_seeing_the_token(clock):
    s = flashmap.time_at(torch.tensor(clock), 500)
    x = (1 - s) * torch.randn(20_000, 500) + s * (torch.arange(500) == 0)
    assert float((x.argmax(1) == 0).float().mean()) == pytest.approx(clock, abs=0.015)


def test_flashmaps_target_lands_where_two_half_jumps_do():
    method, inputs = lesson_for("flashmap")
    x, (start, middle, end) = (
        torch.randn(289, 3, 300),
        torch.tensor([0.2, 0.5, 0.8]).view(3, 1, 1, 1),
    )

    def jump(x, *clocks):
        return flashmap.jump(x, method.denoise(inputs.blocks, x, *clocks).softmax(2), *clocks)

    wanted = method.two_half_jumps(inputs.blocks, x, start, end)
    expected = jump(jump(x, start, middle), middle, end)
    assert_close(flashmap.jump(x, wanted, start, end), expected, atol=1e-3, rtol=0)


def test_flashmaps_second_stage_copies_the_end_of_its_first():
    scorer = DraftScorer(network(METHOD_CONFIGS["flashmap"]), tables())
    objective, pieces = Objective(scorer, "ce", 0), [AnchorSet(example(), torch.arange(1, 30))]
    scorer.network.norm.weight.mul_(2)
    assert objective(pieces, 2, 0.9) > 0.1
    objective(pieces, 2, 0.6)
    assert abs(objective(pieces, 2, 0.9)) < 1e-5
