"""A server's rounds on a GPU, under a scheduler that reads each step after launching the next."""

import random
from array import array
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from accel.hf.graphs.drafter import DraftGraphs
from accel.sglang.drafts.ahead import AheadDrafting
from accel.sglang.drafts.budget import MEMORY_SHARE, budget
from accel.sglang.drafts.drafting import HostDrafting, Limits
from accel.sglang.plan import Plan
from drafters.base import Draft, Request
from drafters.block_drafter.ahead import AheadDrafter
from drafters.block_drafter.drafting import BlockSource
from drafters.sources.lookup import Lookup
from quant.transfers import Download, upload
from tests import tiny
from tests.drafting.networks import HIDDEN, network, tables
from tests.drafting.test_batch_drafter import EVERY, assert_same, chains, on_card, vocabulary_for

ONE_RANK = SimpleNamespace(is_first_rank=True, broadcast_object=lambda x: x, broadcast=lambda x: x)
LIMITS = Limits(
    widths=(1, 2, 4, 8),
    context=10_000,
    evicts=False,
    requests=64,
    drafter_rows=64,
    vocabulary=1 << 20,
)
PROMPT = 40
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Server:
    """Its model writes `texts`, whatever it is given. A pass is free up to 128 tokens."""

    def __init__(self, texts, sources, device, limits=LIMITS, watching=nullcontext):
        self.drafting = AheadDrafting(sources, limits, ONE_RANK, device, overlaps=True)
        self.texts, self._device, self._watching = texts, device, watching
        self._truth = upload([text + [0] * 17 for text in texts], device)
        self.widths, self.counts, self.now = [], [], 0.0
        if device == CPU:
            self.drafting.controller.clock = lambda: self.now
        sampling = SimpleNamespace(max_new_tokens=len(texts[0]) - PROMPT)
        self.requests = [
            SimpleNamespace(
                kv=SimpleNamespace(req_pool_idx=row),
                origin_input_ids=array("q", text[:PROMPT]),
                output_ids=array("q"),
                sampling_params=sampling,
            )
            for row, text in enumerate(texts)
        ]

    def run(self, rounds):
        rows, drafting = len(self.texts), self.drafting
        drafting.begin_step()
        drafting.restart(self.requests)
        drafting.read_prompts(self.requests, [0] * rows, [PROMPT] * rows, self._features(PROMPT))
        latest, lengths = self._truth[:, PROMPT], upload([PROMPT] * rows, self._device)
        last = Download(torch.stack((torch.ones_like(latest), latest), 1))
        for _ in range(rounds):
            with self._watching() as counts:
                drafting.begin_step()
                blocks = drafting.plan(self.requests, lengths, latest, True)
                self.now += max(1, rows * blocks.width / 128)
                accepted = blocks.accept(self._truth.gather(1, blocks.positions + 1).flatten())
                drafting.learn(blocks, accepted, self._features(blocks.width))
            self.widths.append(blocks.width)
            self.counts.append(counts)
            latest, lengths = accepted.bonus, lengths + accepted.counts
            result = Download(torch.cat((accepted.counts[:, None], accepted.tokens), 1))
            for request, (count, *tokens) in zip(self.requests, last.tolist(), strict=True):
                request.output_ids.extend(tokens[:count])
            last = result
        for request, text in zip(self.requests, self.texts, strict=True):
            assert list(request.output_ids) == text[PROMPT:][: len(request.output_ids)]
        return self

    @property
    def speed(self):
        """Over that of plain decoding."""
        return sum(len(r.output_ids) for r in self.requests) / len(self.requests) / self.now

    def _features(self, tokens):
        reader = self.drafting.controller.reader
        size = reader and (len(self.texts) * tokens, len(reader.layer_ids) * HIDDEN)
        return reader and torch.ones(size, device=self._device)


def repeating(rows, length=3000):
    periods = (random.Random(row).sample(range(200), 15) for row in range(rows))
    return [(period * length)[:length] for period in periods]


def noise(rows, length=1000):
    """Lookup nearly always has a draft, which is seldom right."""
    return [random.Random(row).choices(range(100), k=length) for row in range(rows)]


class Wrong:
    def propose(self, requests):
        return {row: Draft([999] * r.limit, [0.99] * r.limit) for row, r in requests.items()}


def block_source():
    model = network(EVERY["sliding"])
    source = on_card(model, tables(vocabulary_for("sliding")))
    source.new_runner = DraftGraphs
    return source


@pytest.mark.parametrize(("rows", "width", "least"), [(1, 8, 7), (16, 8, 7), (64, 2, 1.8)])
def test_a_copy_is_drafted_as_widely_as_is_worth_while(rows, width, least):
    server = Server(repeating(rows), {"lookup": Lookup}, CPU).run(200)
    assert Counter(server.widths).most_common(1)[0][0] >= width
    assert server.speed > least


@pytest.mark.parametrize("source", [Lookup, Wrong])
def test_wrong_drafts_for_64_requests_back_off_to_none(source):
    server = Server(noise(64), {"a": source}, CPU).run(300)
    assert server.speed > 0.97
    assert server.widths[-100:].count(1) >= 95


def test_drafts_come_back_when_the_text_starts_to_repeat():
    texts = [a + b for a, b in zip(noise(32, 200), repeating(32), strict=True)]
    widths = Server(texts, {"lookup": Lookup}, CPU).run(300).widths
    assert widths[100:150].count(1) >= 45
    assert widths[-50:].count(1) <= 5


def test_a_batch_over_the_cap_asks_no_source():
    limits, asked = LIMITS._replace(requests=3), []
    source = {"a": lambda: SimpleNamespace(propose=lambda requests: asked.append(1) or {})}
    assert set(Server(repeating(4), source, CPU, limits).run(10).widths) == {1}
    assert not asked
    Server(repeating(3), source, CPU, limits).run(10)
    assert asked


def test_no_draft_goes_past_the_answers_end():
    server = Server(repeating(2, PROMPT + 30), {"lookup": Lookup}, CPU)
    server.drafting.controller._experience.ignores_cost = True
    assert [len(request.output_ids) for request in server.run(5).requests] == [30, 30]


@pytest.mark.parametrize("rows", [1, 5])
def test_no_round_waits_for_the_gpu(card, rows):
    sources = {"lookup": Lookup, "drafter": block_source()}
    texts = (noise(1, 300) + repeating(4, 300))[:rows]
    server = Server(texts, sources, GPU, watching=card.counting)
    server.drafting.controller._experience.ignores_cost = True
    server.run(12)
    replaying = [counts for counts in server.counts if not counts.captures]
    assert len(replaying) >= 9
    assert all((counts.syncs, len(counts.replays)) == ([], 1) for counts in replaying)
    assert rows == 1 or len(server.requests[1].output_ids) == 1 + 11 * 8


def test_a_round_without_drafts_adds_a_few_small_launches(card):
    texts = [list(range(300))] * 4
    server = Server(texts, {"lookup": Lookup}, GPU, watching=card.counting).run(6)
    assert server.widths == [1] * 6
    for counts in server.counts[1:]:
        assert (counts.syncs, counts.uploads, len(counts.downloads)) == ([], [], 1)
        # Two of them are the model's.
        assert len(counts.operators) <= 6


@pytest.mark.parametrize("name", [n for n in EVERY if network(EVERY[n]).shape.context == "hidden"])
def test_the_drafter_needs_no_lengths_on_the_host(name, monkeypatch):
    """Rows accept any part of a block, rest for long enough to go round a ring, and start anew."""
    monkeypatch.setattr("drafters.block_drafter.network.MAX_CONTEXT", 20)
    monkeypatch.setattr("drafters.block_drafter.ring.KEY_STEP", 4)
    model, rng = network(EVERY[name]), random.Random(0)
    source = BlockSource(model, tables(vocabulary_for(name)), torch.float32)
    late, reference, contexts = AheadDrafter(source, 3), source(), {}
    size, found = (len(late.layer_ids), HIDDEN), ([], [])
    for number in range(40):
        for row in range(3) if number == 0 else [1] if number == 33 else ():
            contexts[row] = rng.choices(range(tiny.VOCABULARY), k=1 + 30 + 7 * row)
            parts = torch.randn(30 + 7 * row, *size).split(30)
            for drafter in (late, reference):
                drafter.forget(row)
                for at, part in enumerate(parts):
                    drafter.observe(row, 30 * at, part)
        rows, width = rng.sample(range(3), 3), rng.choice([1, 4, 8])
        lengths = torch.tensor([len(contexts[row]) - 1 for row in rows])
        late.begin_round(rows, torch.tensor([contexts[row][-1] for row in rows]), lengths)
        if not 3 < number < 30:
            requests = {row: Request(contexts[row], 9, None) for row in rows[number % 2 :]}
            for own, drafter in zip(found, (late, reference), strict=True):
                own += chains(drafter.propose(requests), requests)
        features, counts = torch.randn(3, width, *size), torch.randint(1, width + 1, (3,))
        late.observe_blocks(features, lengths[:, None] + torch.arange(width), counts)
        for row, part, count in zip(rows, features, counts.tolist(), strict=True):
            reference.observe(row, len(contexts[row]) - 1, part[:count].clone())
            contexts[row] += rng.choices(range(tiny.VOCABULARY), k=count)
        features.fill_(torch.nan)
    assert_same(*found)


def test_a_row_without_a_ring_takes_the_next_that_is_free():
    model = network(EVERY["sliding"])
    drafter = AheadDrafter(BlockSource(model, tables(), torch.float32), 1)
    size = (len(drafter.layer_ids), HIDDEN)

    def drafted(rows, length):
        lengths = torch.full((len(rows),), length)
        drafter.begin_round(rows, lengths, lengths)
        drafts = drafter.propose(dict.fromkeys(rows, Request([1], 3, None)))
        drafter.observe_blocks(
            torch.randn(len(rows), 1, *size), lengths[:, None], lengths // length
        )
        return list(drafts)

    for row in (7, 8):
        drafter.observe(row, 0, torch.randn(5, *size))
    assert drafted([8, 7], 5) == [7]
    drafter.forget(7)
    assert [drafted([8], 6), drafted([8], 7)] == [[], [8]]


def held_bytes(tensors):
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


def test_a_paused_drafter_stays_within_its_budget():
    model = network(EVERY["sliding both ways"])
    source = BlockSource(model, tables(), torch.float32)
    rows, nbytes = budget(Plan(False, None), model.shape, 4, 64, 8, free=24 << 20)
    assert 1 < rows < 40
    assert nbytes <= MEMORY_SHARE * (24 << 20)
    limits = LIMITS._replace(requests=8, drafter_rows=rows)
    server = Server(noise(40), {"drafter": source}, CPU, limits).run(150)
    drafter = server.drafting.controller.reader
    assert len(drafter.reserve()) == len(drafter._rows) == rows
    assert held_bytes([drafter.reserve().kv, *(p.features for p in drafter._pending)]) <= nbytes


def test_on_a_cpu_only_the_budgets_rows_keep_features():
    model = network(EVERY["sliding"])
    source = BlockSource(model, tables(), torch.float32)
    drafting = HostDrafting({"drafter": source}, LIMITS._replace(drafter_rows=2), ONE_RANK)
    features = torch.ones(5, len(model.shape.layer_ids) * HIDDEN)
    requests = Server(noise(4), {}, CPU).requests
    for request in requests:
        request.finished, request.is_retracted = lambda: False, False
    for request in requests:
        # The first ends with its prefill.
        requests[0].finished = lambda own=request: own is requests[3]
        drafting.restart([request])
        drafting.read_prompts([request], [0], [5], features)
    assert sorted(drafting.controller.reader._rows) == [1, 3]


@pytest.mark.parametrize(("cap", "drafts"), [(2, False), (3, True)])
def test_the_cap_holds_on_a_cpu(cap, drafts):
    texts = repeating(3)
    drafting = HostDrafting({"lookup": Lookup}, LIMITS._replace(requests=cap), ONE_RANK)
    drafting.controller._experience.ignores_cost = True
    latest, lengths = torch.tensor(texts)[:, PROMPT], torch.full((3,), PROMPT)
    blocks = drafting.plan(Server(texts, {}, CPU).requests, lengths, latest, True)
    assert (blocks.width > 1) == drafts
