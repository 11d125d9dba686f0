"""The scores of all requests in a server's pool, in buffers that one launch reads or writes.

The host knows every count, so it computes the indices, and nothing is read back from the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.recorder import query_dtype
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.eviction.state import KeyReader, queries_kept, rounded, score_cached
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from quant.transfers import upload


class Eviction(NamedTuple):
    """One request's eviction, or with arrays `[requests]` for fields, those of several.

    Attributes:
        seen: its length, evicted tokens included.
        pinned: this many first tokens always stay.
        scored, end: the tokens between these positions leave the window now.
        candidates: those tokens and the earlier survivors, of which `kept` stay.
        gap_start, gap: the position and the number of the tokens that are already gone.
    """

    row: int
    seen: int
    pinned: int
    scored: int
    end: int
    candidates: int
    kept: int
    gap_start: int
    gap: int


class Chunk(NamedTuple):
    """A forward's features or queries. The arrays are `[requests]`.

    Attributes:
        values: `[layers, heads, tokens, size]`.
        ends: each request's length after the forward.
        stops, counts: where its tokens end in `values`, and how many they are.
    """

    values: torch.Tensor
    rows: np.ndarray
    ends: np.ndarray
    stops: np.ndarray
    counts: np.ndarray


def columns_of(evictions: Sequence[Eviction]) -> Any:
    """An `Eviction` whose fields are arrays."""
    return Eviction(*np.array(evictions).T)


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts` numbers from `starts` on, laid end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def unscored_tokens(rule: Rule) -> int:
    """The most tokens whose features a request needs between two forwards."""
    return rule.window + EVICT_EVERY + MAX_DECODE_TOKENS


class Ring:
    """Each row's values for its latest `size` tokens. Position decides, so a rollback is free."""

    def __init__(self, rows: int, size: int, like: torch.Tensor) -> None:
        """`like` is `[layers, heads, any, width]`."""
        self.data, self._size = like.new_empty(rows * size, *like.shape[:2], like.shape[3]), size

    def put(self, chunk: Chunk) -> None:
        counts = np.minimum(chunk.counts, self._size)
        indices = (
            spans(chunk.stops - counts, counts),
            self._places(chunk.rows, chunk.ends, counts),
        )
        sources, targets = upload(np.stack(indices), self.data.device)
        self.data.index_copy_(0, targets, chunk.values.movedim(2, 0).index_select(0, sources))

    def get(
        self, rows: np.ndarray, ends: np.ndarray, counts: np.ndarray, newer: Chunk | None = None
    ) -> torch.Tensor:
        """`[tokens, layers, heads, width]`: each row's `counts` tokens before `ends`.

        `newer` has these rows' tokens that have not been put. It may be longer than the ring.
        """
        places = upload(self._places(rows, ends, counts), self.data.device)
        values = self.data.index_select(0, places)
        if newer is None:
            return values
        own = (rows[:, None] == newer.rows).argmax(1)
        stops, firsts = newer.stops[own], np.repeat((newer.stops - newer.counts)[own], counts)
        sources = spans(stops - newer.ends[own] + ends - counts, counts)
        is_new = sources >= firsts
        targets, sources = upload(np.stack((is_new.nonzero()[0], sources[is_new])), values.device)
        return values.index_copy_(0, targets, newer.values.movedim(2, 0).index_select(0, sources))

    def _places(self, rows: np.ndarray, ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.repeat(rows * self._size, counts) + spans(ends - counts, counts) % self._size


class PoolScores:
    """What `EvictionState` holds for one sequence, for all rows of a pool.

    Args:
        specs: the layers that evict.
        slots: how many tokens the pool has room for, with the padding page.
    """

    def __init__(
        self,
        policy: Policy,
        rule: Rule,
        specs: Sequence[LayerSpec],
        query_heads: int,
        rows: int,
        slots: int,
        device: torch.device,
    ) -> None:
        self._policy, self._delay, self._device = policy, policy.delay(rule.window), device
        layers, heads = len(specs), specs[0].heads
        like = torch.empty(
            layers, heads, 0, policy.feature_size, device=device, dtype=torch.float32
        )
        self.features = Ring(rows, unscored_tokens(rule), like)
        query = like.new_empty(layers, query_heads, 0, specs[0].dim, dtype=query_dtype(device))
        self.queries = Ring(rows, queries_kept(policy), query)
        self._memories = like.new_empty(rows, layers, heads, policy.memory_size)
        self._memory_shape: Sequence[int] = ()
        # By token slot: a survivor's priority, or its position if the policy scores it again.
        self._ranks = like.new_empty(slots, layers, heads)
        self._ranks[0].zero_()

    @property
    def nbytes(self) -> int:
        held = (self.features.data, self.queries.data, self._memories, self._ranks)
        return sum(tensor.nbytes for tensor in held)

    def rank(self, evictions: Sequence[Eviction], slots: torch.Tensor, newer: Chunk | None) -> None:
        """Scores the tokens that leave the window. `slots` is `[all rows, positions]`.

        With a memory, the requests must have equally many such tokens, and all or none be new.
        """
        e, policy = columns_of(evictions), self._policy
        counts = e.end - e.scored
        indices = np.stack((np.repeat(e.row, counts), spans(e.scored, counts)))
        rows, positions = upload(indices, self._device)
        ranks = positions.float().expand(*self._ranks.shape[1:], -1)
        if not policy.query_window:
            features = self.features.get(e.row, e.end + self._delay, counts + self._delay, newer)
            if policy.memory_size:
                scores = self._remember(features, e.row, e.scored[0] == e.pinned[0])
            else:
                scores, _ = policy.score(features.movedim(0, 2), None, 0)
            ranks = rounded(scores) + policy.decay * ranks
        self._ranks[slots[rows, positions]] = ranks.movedim(2, 0)

    def select(
        self, evictions: Sequence[Eviction], slots: torch.Tensor, read_keys: KeyReader
    ) -> torch.Tensor:
        """Moves the survivors' ranks, and returns the order for `kernels.compact_together`.

        For a policy that reads queries, the requests must have their tokens in the same places, and
        `read_keys` takes the heads of them all.
        """
        e = columns_of(evictions)
        # One selection serves all: those that keep fewer lead with padding that is always kept.
        most = int(e.kept.max())
        leads = (most - e.kept)[:, None]
        columns = np.arange((leads[:, 0] + e.candidates).max())
        numbers = columns - leads
        sides = (numbers < 0).astype(np.int64) - (numbers >= e.candidates[:, None])
        stored = e.pinned[:, None] + numbers * (sides == 0)
        positions = stored + (stored >= e.gap_start[:, None]) * e.gap[:, None]
        unpadded = np.minimum(columns + leads, columns[-1])
        indices = np.broadcast_arrays(e.row[:, None], positions, sides, unpadded, leads)
        rows, places, side, own, lead = upload(np.stack(indices), self._device)

        places = slots[rows, places] * (side == 0)
        ranks = self._ranks[places].movedim(1, 3).contiguous()
        if self._policy.query_window:
            priorities = self._score_keys(evictions[0], e, ranks, read_keys)
        else:
            priorities = ranks.where((side == 0)[:, None, None], torch.inf * side[:, None, None])
        order, _ = kernels.select(priorities, most)
        self._ranks[places] = ranks.gather(3, order.long()).movedim(3, 1)
        return order.gather(3, own[:, None, None].expand_as(order)) - lead[:, None, None].int()

    def _remember(self, features: torch.Tensor, rows: np.ndarray, is_first: bool) -> torch.Tensor:
        """From `[tokens, layers, heads, feature_size]` to scores `[layers, heads, fewer]`."""
        own = upload(rows, self._device)
        before = None if is_first else self._memories[own].view(-1, *self._memory_shape)
        score = torch.vmap(self._policy.score, (0, None if is_first else 0, None))
        features = features.unflatten(0, (len(rows), -1)).movedim(1, 3)
        scores, after = score(features, before, self._delay)
        assert after is not None
        self._memory_shape, self._memories[own] = after.shape[1:], after.flatten(3)
        return torch.flatten(scores.movedim(0, 2), 2)

    def _score_keys(
        self, first: Eviction, e: Any, positions: torch.Tensor, read_keys: KeyReader
    ) -> torch.Tensor:
        """`positions` and the result are `[requests, layers, heads, candidates]`."""
        requests = len(positions)
        latest = np.full(requests, min(self._policy.query_window, first.seen - first.scored))
        queries = self.queries.get(e.row, e.seen, latest).unflatten(0, (requests, -1))
        # Heads are scored apart, so the requests go as further heads.
        queries, positions = queries.permute(2, 0, 3, 1, 4), positions.movedim(0, 1)
        given = (queries.flatten(1, 2), positions.flatten(1, 2), first.pinned)
        scores = score_cached(self._policy, *given, first.seen - first.gap, read_keys)
        return rounded(scores).unflatten(1, (requests, -1)).movedim(1, 0).contiguous()
