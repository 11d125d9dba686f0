"""Eviction in a server's pool, without a server."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kvcache.eviction import pooled
from kvcache.eviction.policies import POLICIES, kvpop
from kvcache.eviction.pooled import PoolEvictor, in_whole_pages, state_bytes
from kvcache.eviction.rule import Rule
from kvcache.eviction.store import EvictingStore
from kvcache.kernels import write_and_attend
from kvcache.layer import LayerSpec
from kvcache.pool.capacity import Capacity
from kvcache.pool.shared import SharedPool
from kvcache.quantization.codecs import Codec, Format
from tests import tiny
from tests.card import Card
from tests.pages import buffers

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
HEADS, QUERY_HEADS, DIM, TOKENS = 2, 4, 32, 1024
NAMES = ["window", "key-norm", "kvpop-delayed", "snapkv"]
INT4 = LayerSpec(HEADS, DIM, Format(Codec(4), Codec(4), sinks=4, recent=100))
# The last has more bits for its keys, as a sensitive layer does.
PACKED = [INT4, replace(INT4, format=replace(INT4.format, keys=Codec(8)))]
MIXED = [LayerSpec(1, 16, window=100), LayerSpec(HEADS, DIM), LayerSpec(HEADS, DIM)]


def policy_of(name, layers):
    if name != "kvpop-delayed":
        return POLICIES[name]()
    size = kvpop.DelayedKVpop.feature_size
    shapes = {"first": (2 * DIM, 8), "first_bias": (1, 8), "last": (8, size)}
    shapes |= {"last_bias": (1, size), "mix": (2 * kvpop.CELL, 4), "out": (4, 1)}
    return POLICIES[name]({k: torch.randn(layers, HEADS, *x) / 3 for k, x in shapes.items()})


class Served:
    """A pool, with the part of a scheduler that gives out its pages. Row 0 is padding."""

    def __init__(self, specs, policy, rule, requests, pages, device=CPU):
        self.pool = SharedPool(specs, Capacity(pages, requests, 0), TOKENS // 64, device, True)
        self.evictor = PoolEvictor(self.pool, policy.to(device), rule, QUERY_HEADS, requests + 1)
        self.slots = torch.zeros(requests + 1, TOKENS, dtype=torch.int32, device=device)
        self.pages, self.free, self.ends = pages, list(range(1, pages + 1)), {}
        for row in range(1, requests + 1):
            self.evictor.admit(row)

    def allocate(self, row, end):
        for start in range(self.ends.get(row, 0), end, 64):
            first = 64 * self.free.pop(random.randrange(len(self.free)))
            self.slots[row, start : start + 64] = torch.arange(first, first + 64)
            self.ends[row] = start + 64

    def take_back(self, freed):
        self.free += [page for part in freed for page in part.tolist()]
        held = [page for page in (self.slots[:, ::64] // 64).flatten().tolist() if page]
        assert sorted(held + self.free) == list(range(1, self.pages + 1))

    def forward(self, rows, lengths, counts, mode, inputs):
        """`inputs` has each layer's queries, keys and values. Returns each layer's attention."""
        self.take_back(self.evictor.evict(rows, lengths, self.slots))
        for row, length, count in zip(rows, lengths, counts, strict=True):
            self.allocate(row, length + count)
        self.evictor.begin(counts, mode)
        numbers = torch.tensor([rows, lengths, counts])
        batches, outs = self.pool.batches(self.slots, *numbers, max(counts)), []
        for index, (layer, new) in enumerate(zip(self.pool.layers, inputs, strict=True)):
            self.evictor.buffer.add(index, torch.zeros(sum(counts), 8), *new, 0.2)
            outs.append(write_and_attend(layer, batches[index], mode, *new, 0.2))
        self.take_back(self.evictor.commit(rows, lengths, self.slots, mode == "prefill"))
        return outs


def alone(store, count, mode, inputs):
    store.begin([count], mode)
    outs = []
    for index, new in enumerate(inputs):
        store.score_buffer.add(index, torch.zeros(count, 8), *new, 0.2)
        outs.append(store.attend(index, *new, 0.2))
    store.commit()
    return outs


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("specs", "share", "round_elements"),
    [
        (MIXED, {"keep": 0.3}, 1 << 25),
        (PACKED, {"budget": 256}, 1 << 25),
        (MIXED[1:], {"budget": 256}, 1),
    ],
    ids=["keep", "budget", "rounds"],
)
def test_each_request_attends_as_it_would_alone(name, specs, share, round_elements):
    """With `keep`, the budget grows by a page now and then, and that eviction drops nothing."""
    random.seed(0)
    rule, policy, rows = in_whole_pages(Rule(4, 100, **share)), policy_of(name, 2), [3, 1, 4, 2]
    served = Served(specs, policy, rule, len(rows), 48)
    for data in (data for layer in served.pool.layers for data in buffers(layer)):
        data.fill_(0xFF)
    stores = [EvictingStore(specs, CPU, policy, rule, QUERY_HEADS) for _ in rows]
    lengths, prompts = [0] * len(rows), [[512, 130, 400, 512], [70, 1, 290, 70]]
    while max(lengths) < TOKENS - 64:
        mode = "prefill" if prompts else "decode"
        counts = prompts.pop(0) if prompts else [min(32, 64 - n % 64) for n in lengths]
        inputs = [
            [torch.randn(sum(counts), n, x.dim) for n in (QUERY_HEADS, x.heads, x.heads)]
            for x in specs
        ]
        with mock.patch.dict(pooled.ROUND_ELEMENTS, cpu=round_elements):
            outs = served.forward(rows, lengths, counts, mode, inputs)
        rejected = random.choice([0, 0, 5]) * (mode == "decode")
        for place, (store, count) in enumerate(zip(stores, counts, strict=True)):
            own = [[x.split(counts)[place] for x in layer] for layer in inputs]
            for out, expected in zip(outs, alone(store, count, mode, own), strict=True):
                assert tiny.error(out.split(counts)[place], expected) < 1e-5
            lengths[place] += max(1, count - rejected)
            store.truncate([lengths[place]])
    evicted = [len(served.evictor.gap(row)) for row in rows]
    assert evicted == [n - store.held.max() for n, store in zip(lengths, stores, strict=True)]
    assert min(evicted) > 0


def test_a_sliding_window_longer_than_the_recent_tokens_is_refused():
    with pytest.raises(ValueError, match="sliding window still reads"):
        Served(MIXED, POLICIES["window"](), in_whole_pages(Rule(4, 64, 0.5)), 1, 4)


def costs_on_a_gpu(name, requests, layers):
    """What the evictor adds to a prefill, to a step, and to a step in which all requests evict."""
    # Only a policy that needs no padding for it gets requests of different lengths.
    rows, spread = list(range(1, requests + 1)), 64 * (name in ("window", "key-norm"))
    rule, counts = in_whole_pages(Rule(4, 64, 0.5)), [511 + spread * (n % 3) for n in rows]
    specs, policy, costs = PACKED * (layers // 2), policy_of(name, layers), []
    with Card(has_values=False) as card:
        served = Served(specs, policy, rule, requests, 16 * requests, CUDA)
        evictor, lengths = served.evictor, [0] * requests
        per_page, per_request = state_bytes(specs, evictor.policy, rule, QUERY_HEADS, CUDA)
        assert evictor.nbytes == per_page * (served.pages + 1) + (per_request - 8) * (requests + 1)
        for mode in ("prefill", "decode", "decode"):
            with card.counting() as counted:
                freed = evictor.evict(rows, lengths, served.slots)
                evictor.begin(counts, mode)
                freed += evictor.commit(rows, lengths, served.slots, mode == "prefill")
            assert not counted.syncs and not counted.downloads
            costs.append((len(counted.operators), counted.launches, len(freed)))
            lengths, counts = list(map(sum, zip(lengths, counts, strict=True))), [1] * requests
    return costs


@pytest.mark.parametrize("name", NAMES)
def test_launches_do_not_grow_with_requests_or_layers_and_nothing_syncs(name):
    prefill, step, evicting = costs = costs_on_a_gpu(name, 3, 2)
    assert costs == costs_on_a_gpu(name, 24, 2)
    # SnapKV reads every key, which it does one layer at a time.
    assert (costs == costs_on_a_gpu(name, 3, 12)) == (name != "snapkv")
    kernels = ["compact_pools"] * 3 + ["select_rows"] + ["shift_residuals"] * 2
    assert sorted(prefill[1]) == sorted(evicting[1]) == kernels
    assert step[1:] == ([], 0) and step[0] <= 4


def test_a_shared_prefix_leaves_room_for_the_tokens_right_after_it():
    """The prefix would use up an early chunk's budget, so the whole prompt's applies at once."""
    rule, spec = in_whole_pages(Rule(4, 128, 0.5)), LayerSpec(HEADS, DIM)
    served = Served([spec], POLICIES["key-norm"](), rule, 1, TOKENS // 64)
    served.evictor.admit(1, shared=320, prompt=TOKENS)
    served.allocate(1, 320)
    for length, count in ((320, 256), (576, 256), (832, 192)):
        rows = [torch.randn(count, heads, DIM) for heads in (QUERY_HEADS, HEADS, HEADS)]
        served.forward([1], [length], [count], "prefill", [rows])
        assert served.evictor.gap(1) == range(rule.budget_at(TOKENS) - 128, length + count - 128)
    assert rule.budget_at(576) - 128 < 320 < rule.budget_at(TOKENS) - 128
