"""The network as it is trained, and as it drafts."""

import pytest
import torch
from torch.testing import assert_close

import accel
from accel.hf.aux_hidden import AuxHiddenStates
from accel.hf.cache import CACHE_KEYWORD
from drafters.base import Request
from drafters.block_drafter.drafting import MAX_BORROWED, BlockSource
from drafters.block_drafter.live import LiveBlocks
from drafters.train.scoring import AnchorSet, DraftScorer
from tests import tiny
from tests.drafting.networks import CONFIGS, HIDDEN, example, network, tables
from tests.drafting.scripted import best_path, pick_by_functions

every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@every_config
def test_d12_drafting_gives_the_logits_of_training(backend, config, monkeypatch):
    """Two rows, whose features come a few at a time, and are not always asked about."""
    monkeypatch.setattr("drafters.block_drafter.row_blocks.SLACK", 3)
    pick_by_functions(monkeypatch)
    model, frozen, cases = network(config), tables(), [example(), example()]
    drafter, starts, drafts = (
        BlockSource(model, frozen, torch.float32)(),
        [0, 0],
        model.shape.drafts,
    )

    def forced(case, anchor, seen):
        def pick(slot, logits):
            seen.append(logits)
            return int(case.tokens[anchor + 1 + slot])

        return Request(case.tokens[: anchor + 1].tolist(), 31, pick)

    for anchors in ([1, 12], [2, 15], [5, 16], [30, 17], [31, 33]):
        seen = [[], []]
        for row, case in enumerate(cases):
            for at in range(starts[row], anchors[row], 4):
                drafter.observe(row, at, case.features[at : min(at + 4, anchors[row])])
        starts = anchors
        drafter.propose({row: forced(cases[row], anchors[row], seen[row]) for row in (0, 1)})
        pieces = [AnchorSet(c, torch.tensor([a, 35])) for c, a in zip(cases, anchors, strict=True)]
        expected = DraftScorer(model, frozen)(pieces).logits[::2]
        assert expected.shape[1] == drafts
        assert_close(torch.stack([*map(torch.stack, seen)]), expected, atol=2e-4, rtol=0)


@every_config
def test_d12_features_at_and_after_the_anchor_are_not_seen(config):
    scorer, case = DraftScorer(network(config), tables()), example()

    def logits(scrambled_from):
        features = case.features.clone()
        features[scrambled_from:].normal_()
        return scorer([AnchorSet(case._replace(features=features), torch.tensor([20, 30]))]).logits[
            0
        ]

    assert torch.equal(logits(20), logits(40))
    assert not torch.allclose(logits(19), logits(40), atol=1e-3)


@pytest.mark.parametrize(("name", "first"), [("fill-in", 3), ("shifted", 4)])
def test_the_layout_decides_how_many_tokens_follow_the_anchor(name, first):
    case = example()
    scores = DraftScorer(network(CONFIGS[name]), tables())(
        [AnchorSet(case, torch.tensor([10, 37]))]
    )
    assert scores.labels[0].tolist() == case.tokens[11 : 11 + first].tolist()
    assert scores.labels[1].tolist() == [*case.tokens[38:].tolist(), -1, -1][:first]


@pytest.mark.parametrize("name", ["fill-in", "mlp head"])
def test_a_reduced_vocabulary_grows_by_the_contexts_tokens(name, monkeypatch):
    pick_by_functions(monkeypatch)
    frozen, case = tables(torch.arange(280, 290)), example()
    drafter = BlockSource(network(CONFIGS[name]), frozen, torch.float32)()
    context, allowed = case.tokens.tolist(), []

    def pick(slot, logits):
        allowed.append(set(logits.isfinite().nonzero().flatten().tolist()))
        return int(logits.argmax())

    def proposed(picker):
        drafter.forget(0)
        drafter.observe(0, 0, case.features)
        return drafter.propose({0: Request(context, 31, picker)})[0]

    sampled, greedy = proposed(pick), best_path(proposed(None))
    assert allowed[0] == {*range(280, 290), *context}
    assert greedy.tokens == sampled.tokens
    assert greedy.confidences == pytest.approx(sampled.confidences, rel=1e-4)


@pytest.mark.parametrize("ids", [None, torch.arange(250, 290)])
def test_greedy_drafts_are_those_of_the_slot_by_slot_loop(backend, ids, monkeypatch):
    """Rows differ in their limits and in their own tokens."""
    source = BlockSource(network(CONFIGS["mlp head"]), tables(ids), torch.float32)
    states = torch.randn(12, 4, HIDDEN) * torch.linspace(0.1, 3, 12)[:, None, None]
    contexts = [torch.randint(300, (2 + 5 * row,)).tolist() for row in range(12)]

    pick_by_functions(monkeypatch)
    monkeypatch.setattr(LiveBlocks, "final_states", lambda _: states)

    def drafts(pick):
        drafter = source()
        for row, own in enumerate(contexts):
            drafter.observe(row, 0, torch.zeros(len(own) - 1, 2, HIDDEN))
        requests = [Request(own, 2 + row % 4, pick) for row, own in enumerate(contexts)]
        return drafter.propose(dict(enumerate(requests))).values()

    trees, expected = drafts(None), drafts(lambda _, logits: int(logits.argmax()))
    actual = [best_path(tree, 2 + row % 4) for row, tree in enumerate(trees)]
    assert [draft.tokens for draft in actual] == [draft.tokens for draft in expected]
    assert len({len(draft.tokens) for draft in actual}) > 2
    for own, other in zip(actual, expected, strict=True):
        assert own.confidences == pytest.approx(other.confidences, rel=1e-3)
    for tree, other in zip(trees, expected, strict=True):
        path = (other.tokens[0],)
        wanted = {token: chance for token, chance in other.children(path) if chance > 1e-6}
        assert dict(tree.children(path)[: len(wanted)]) == pytest.approx(wanted, rel=1e-3)


def test_a_markov_head_scores_each_parents_children():
    model, frozen, case = network(CONFIGS["mlp head"]), tables(), example()
    drafter = BlockSource(model, frozen, torch.float32)()
    drafter.observe(0, 0, case.features[:20])
    tree = drafter.propose({0: Request(case.tokens[:21].tolist(), 31, None)})[0]
    for parent in (3, 4, 200):
        case.tokens[21] = parent
        best = DraftScorer(model, frozen)([AnchorSet(case, torch.tensor([20]))]).logits[0, 1]
        chances, tokens = (part.tolist() for part in best.softmax(0).topk(6))
        expected = dict(zip(tokens, chances, strict=True))
        assert dict(tree.children((parent,))) == pytest.approx(expected, rel=1e-3)


def test_d10_an_unasked_drafter_holds_no_more_than_its_window():
    source = BlockSource(network(CONFIGS["sliding both ways"]), tables(), torch.float32)
    drafter = source()
    drafter.observe(0, 0, torch.randn(5000, 2, HIDDEN))
    for at in range(5000, 5100):
        drafter.observe(0, at, torch.randn(1, 2, HIDDEN))
    assert sum(part.untyped_storage().nbytes() for part in drafter._rows[0].features) < 20 * 576
    assert drafter.propose({0: Request([1] * 5101, 3, None)})[0].tokens
    # Features that end elsewhere than at the anchor belong to another text.
    drafter.observe(0, 5100, torch.randn(1, 2, HIDDEN))
    assert drafter.propose({0: Request([1] * 70, 3, None)}) == {}


def test_an_unasked_drafter_does_not_keep_rejected_tokens_alive():
    drafter, kept = BlockSource(network(CONFIGS["fill-in"]), tables(), torch.float32)(), []
    for at in range(200):
        whole = torch.randn(3, 30, 2, HIDDEN)
        kept.append(whole[:, 0].clone())
        for row in range(3):
            drafter.observe(row, at, whole[row, :1])
    parts = [drafter._rows[row].features for row in range(3)]
    assert torch.equal(torch.stack([*map(torch.cat, parts)], 1), torch.stack(kept))
    storages = {
        x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for own in parts for x in own
    }
    assert sum(storages.values()) <= 200 * kept[0].nbytes + MAX_BORROWED * whole.nbytes


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_tap_i_is_transformers_hidden_state_i_plus_one(checkpoint, name):
    model, ids = accel.load(checkpoint(name), device="cpu"), tiny.ids(2, 40)
    mask = (torch.arange(40) >= torch.tensor([[0], [7]])).long()
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    expected = tiny.plain(checkpoint(name))(ids, output_hidden_states=True, **inputs).hidden_states
    cache = accel.new_cache(model)
    with AuxHiddenStates([0], cache).on(model) as aux_hidden:
        model(ids, **inputs, **{CACHE_KEYWORD: cache})
        model(ids[:, :3])
        first, second = aux_hidden.take()
    assert tiny.error(torch.cat((first, second))[:, 0], expected[1][mask.bool()]) < 1e-4


@every_config
def test_training_in_bfloat16_scores_much_the_same(config):
    scorer, pieces = (
        DraftScorer(network(config), tables()),
        [AnchorSet(example(), torch.tensor([3, 30]))],
    )
    with torch.autocast("cpu", torch.bfloat16):
        quick = scorer(pieces).logits
    assert 0 < tiny.error(quick, scorer(pieces).logits) < 0.05
