"""The block drafter of a GPU, against that of a CPU."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch

from accel.errors import AccelWarning
from accel.hf.graphs.drafter import DraftGraphs
from drafters.base import Pick, Request
from drafters.block_drafter import drafting
from drafters.block_drafter.drafting import BatchDrafter, BlockSource, Workspace
from drafters.block_drafter.ring import Rings
from drafters.verify import Sampler
from quant.weights import Weight
from tests import tiny
from tests.card import Card
from tests.drafting.networks import CONFIGS, HIDDEN, METHOD_CONFIGS, network, tables
from tests.drafting.scripted import best_path

EVERY = CONFIGS | METHOD_CONFIGS
every_config = pytest.mark.parametrize("name", EVERY)


def with_graphs():
    return DraftGraphs(SimpleNamespace(graphs=True, weights=SimpleNamespace(value="")))


def vocabulary_for(name):
    """A table of bigrams has a column for every token."""
    return None if name in ("table head", "specforge") else torch.arange(200, 290)


def on_card(model, frozen, dtype=torch.float32):
    embedding, head = (Weight(table.dense().to("cuda", dtype)) for table in frozen[:2])
    ids = None if frozen.ids is None else frozen.ids.cuda()
    return BlockSource(model, frozen._replace(embedding=embedding, head=head, ids=ids), dtype)


def rounds(source, drafter, is_sampled=False, rows=3, count=8):
    """The drafts of rows that grow at their own pace, skip rounds, end, and start afresh."""
    torch.manual_seed(1)
    rng, sampler, found = random.Random(0), Sampler(rows, is_greedy=False), []
    sampler.pick(0, 0, torch.zeros(tiny.VOCABULARY, device=source.device))
    contexts = {row: [rng.randrange(200)] for row in range(rows)}
    for number in range(count):
        if number == count // 2:
            drafter.forget(0)
            contexts[0] = [7]
        for row, context in contexts.items():
            fresh = rng.choice([1, 2, 5, 30])
            features = torch.randn(fresh, len(drafter.layer_ids), HIDDEN).to(source.device)
            drafter.observe(row, len(context) - 1, features)
            context += [rng.randrange(tiny.VOCABULARY) for _ in range(fresh)]
        requests = {
            row: Request(
                contexts[row], 1 + row, Pick(sampler, row, number, 0.7) if is_sampled else None
            )
            for row in rng.sample(range(rows), rng.choice([2, rows]))
        }
        found.append((drafter.propose(requests), requests))
        if source.device.type == "cpu":
            # A tree is valid only until the next round.
            found[-1] = (dict(chains(*found[-1])), requests)
    return [pair for own in found for pair in chains(*own)]


def chains(drafts, requests):
    return [(row, best_path(draft, requests[row].limit)) for row, draft in drafts.items()]


def assert_same(actual, expected):
    assert [(row, own.tokens) for row, own in actual] == [
        (row, own.tokens) for row, own in expected
    ]
    for (_, own), (_, other) in zip(actual, expected, strict=True):
        assert own.confidences == pytest.approx(other.confidences, rel=2e-3)


@pytest.fixture
def small_sizes(monkeypatch):
    """Rings wrap, and prompts take several chunks."""
    monkeypatch.setattr("drafters.block_drafter.network.MAX_CONTEXT", 20)
    monkeypatch.setattr("drafters.block_drafter.ring.KEY_STEP", 4)
    monkeypatch.setattr("drafters.block_drafter.ring.CHUNK_TOKENS", 10)
    monkeypatch.setattr(drafting, "MIN_KEYS", 8)


@every_config
@pytest.mark.parametrize("is_sampled", [False, True])
def test_it_drafts_what_a_cpu_does(name, is_sampled, small_sizes):
    source = BlockSource(network(EVERY[name]), tables(vocabulary_for(name)), torch.float32)
    batched = BatchDrafter(source, Workspace(Rings(source)))
    assert_same(rounds(source, batched, is_sampled), rounds(source, source(), is_sampled))


@every_config
@pytest.mark.slow
def test_graphs_replay_those_drafts_and_serve_the_next_batch(name, small_sizes):
    model, frozen = network(EVERY[name]), tables(vocabulary_for(name))
    source = BlockSource(model, frozen, torch.float32)
    expected = rounds(source, source(), is_sampled=True, count=4)
    with Card() as card:
        source = on_card(model, frozen)
        source.new_runner = with_graphs
        assert_same(rounds(source, source(), is_sampled=True, count=4), expected)
        with card.counting() as counts:
            assert_same(rounds(source, source(), is_sampled=True, count=4), expected)
        assert copy.deepcopy(source._spare.run) is not source._spare.run
    assert (len(counts.captures), len(counts.replays)) == (0, 4)


def steady_round(card, source, rows, is_sampled):
    """What the second round of so many rows does."""
    drafter, sampler = source(), Sampler(rows, is_greedy=False)
    sampler.pick(0, 9, torch.zeros(tiny.VOCABULARY).cuda())
    features = torch.randn(rows, 8, len(drafter.layer_ids), HIDDEN).to("cuda", source.dtype)
    picks = [Pick(sampler, row, 1, 0.7) if is_sampled else None for row in range(rows)]
    for start in (0, 4):
        with card.counting() as counts:
            for row in range(rows):
                drafter.observe(row, start, features[row, start : start + 4])
            contexts = [[*range(row, row + start + 5)] for row in range(rows)]
            drafter.propose({row: Request(contexts[row], 31, picks[row]) for row in range(rows)})
    return counts


@every_config
@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_round_never_waits_and_its_launches_do_not_grow_with_the_batch(name, is_sampled, card):
    source = on_card(network(EVERY[name]), tables(vocabulary_for(name)), torch.bfloat16)
    few, many = (steady_round(card, source, rows, is_sampled) for rows in (2, 13))
    assert few.syncs == many.syncs == []
    assert (few.operators, few.uploads) == (many.operators, many.uploads)


def test_a_method_that_reads_the_device_runs_without_graphs_and_says_so(card, monkeypatch):
    monkeypatch.setattr("drafters.methods.dedit.has_settled", torch.equal)
    source = on_card(network(EVERY["dedit"]), tables())
    expected = rounds(source, BatchDrafter(source, Workspace(Rings(source))), count=2)
    source.new_runner = with_graphs
    with (
        pytest.warns(AccelWarning, match="drafting without CUDA graphs"),
        card.counting() as counts,
    ):
        assert_same(rounds(source, source(), count=2), expected)
    assert not counts.captures


def test_rows_past_the_memory_budget_wait_for_a_free_ring(card, monkeypatch):
    source = on_card(network(CONFIGS["sliding both ways"]), tables())
    monkeypatch.setattr(drafting, "_budget", lambda _: 3 * Rings(source).ring_bytes)
    drafter, features = source(), torch.randn(1, 2, HIDDEN).cuda()

    def drafted(start, rows):
        for row in rows:
            drafter.observe(row, start, features)
        return list(drafter.propose(dict.fromkeys(rows, Request([1] * (start + 2), 3, None))))

    said = []
    source.warn = said.append
    assert drafted(0, range(5)) == [0, 1, 2]
    assert "room for 3 sequences" in said[0]
    drafter.forget(1)
    assert drafted(1, [0, 2, 3, 4]) == [0, 2, 3]
    assert len(drafter._workspace.rings) == 3


def test_a_row_of_nan_does_not_spoil_its_ring_for_the_next(small_sizes):
    source = BlockSource(network(CONFIGS["fill-in"]), tables(), torch.float32)
    drafter = BatchDrafter(source, Workspace(Rings(source)))
    drafter.observe(0, 0, torch.full((40, 2, HIDDEN), torch.nan))
    assert drafter.propose({0: Request([1] * 41, 3, None)})[0].tokens
    drafter.forget(0)
    assert_same(rounds(source, drafter), rounds(source, source()))
