"""Eviction in a server's pool, whose pages serve all layers and heads at once.

Every head keeps its own tokens, but all keep equally many, so whole pages are freed. They lie
between the survivors and the recent window, and leave a gap of zeros in the request's row.
All requests that are due evict together, and the host reads nothing from the device.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.pool_scores import (
    Chunk,
    Eviction,
    PoolScores,
    Ring,
    columns_of,
    spans,
    unscored_tokens,
)
from kvcache.eviction.recorder import Recorder, query_dtype
from kvcache.eviction.rule import Rule
from kvcache.eviction.state import queries_kept
from kvcache.layer import LayerSpec, full_attention_layers
from kvcache.pool.shared import SharedPool
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS, pages_for
from kvcache.trees import Paths
from quant.transfers import upload

# Further requests wait for another round once a temporary tensor would have this many elements.
# A CPU has no launches to save, and is fastest while those tensors stay in its cache.
ROUND_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 18}


def in_whole_pages(rule: Rule) -> Rule:
    """Rounds a rule up to whole pages and equal heads, as a shared pool needs."""
    window = max(1, pages_for(rule.window)) * PAGE_TOKENS
    budget = rule.budget and pages_for(max(rule.budget, rule.sinks + window)) * PAGE_TOKENS
    return replace(rule, window=window, budget=budget, is_equal=True)


def state_bytes(
    specs: Sequence[LayerSpec], policy: Policy, rule: Rule, query_heads: int, device: torch.device
) -> tuple[int, int]:
    """The bytes that a `PoolEvictor` holds per page, and per request."""
    full = [specs[index] for index in full_attention_layers(specs)]
    floats, block = 4 * len(full) * full[0].heads, _graph_tokens(device)
    features = (unscored_tokens(rule) + block) * policy.feature_size
    queries = policy.query_window and queries_kept(policy) + block
    queries *= len(full) * query_heads * full[0].dim * query_dtype(device).itemsize
    # The pool holds two numbers for each row's gap.
    return floats * PAGE_TOKENS, floats * (features + policy.memory_size) + queries + 8


@dataclass
class _Request:
    """`scored` is where its last eviction ended, and `prompt` is as in `Rule.room`."""

    pinned: int
    scored: int
    prompt: int
    gap: range = range(0)


class PoolEvictor(Recorder):
    """Requests are keyed by their row. One that has not been admitted here never evicts.

    Attributes:
        sliding_window: the longest of the other layers' windows, or 0.
    """

    def __init__(
        self, pool: SharedPool, policy: Policy, rule: Rule, query_heads: int, rows: int
    ) -> None:
        specs, device = [layer.spec for layer in pool.layers], pool.layers[0].keys.data.device
        super().__init__(policy, specs, query_heads, device, rows * _graph_tokens(device))
        self.sliding_window = max(spec.window or 0 for spec in specs)
        if self.sliding_window > rule.window:
            raise ValueError("eviction would move tokens that a sliding window still reads")
        self._pool, self._rule = pool, rule
        self._full = [pool.layers[index] for index in full_attention_layers(specs)]
        slots = len(self._full[0].keys.data) // self._full[0].spec.heads * PAGE_TOKENS
        full = [layer.spec for layer in self._full]
        self._scores = PoolScores(policy, rule, full, query_heads, rows, slots, device)
        self._requests: dict[int, _Request] = {}
        self._last: tuple[Ring, Chunk] | None = None

    @property
    def nbytes(self) -> int:
        return self._scores.nbytes + sum(part.nbytes for part in self._fixed or ())

    def admit(self, row: int, shared: int = 0, prompt: int = 0) -> None:
        """Tracks a `prompt` whose first `shared` tokens are a cached prefix, and must stay.

        The prefix would use up an early chunk's budget, so the whole prompt's applies at once.
        """
        pinned = max(self._rule.sinks, shared)
        self._requests[row] = _Request(pinned, pinned, prompt if shared else 0)

    def forget(self, row: int) -> None:
        self._requests.pop(row, None)

    def gap(self, row: int) -> range:
        """The row's positions that have no page."""
        return self._requests[row].gap if row in self._requests else range(0)

    def evict(
        self, rows: Sequence[int], lengths: Sequence[int], slots: torch.Tensor
    ) -> list[torch.Tensor]:
        """Evicts where that is due. Any tokens past `lengths` were rejected drafts.

        Args:
            slots: int32 `[all rows, positions]`, each token's slot. These rows' are rewritten.

        Returns:
            The ids of the freed pages, in parts `[n]`.
        """
        return self._evict(self._due(rows, lengths), slots, None)

    def commit(
        self, rows: Sequence[int], lengths: Sequence[int], slots: torch.Tensor, is_final: bool
    ) -> list[torch.Tensor]:
        """Ends a forward that began at `lengths`, and ignores a CUDA graph's padding after `rows`.

        If the new tokens are final, it also evicts, and returns what `evict` does.
        """
        features, queries = self._close()
        places = [place for place, row in enumerate(rows) if row in self._requests]
        self._last = None
        if not places:
            return []
        counts, query_counts = np.array(self._counts), np.array(self._query_counts)
        own, ends = np.array(rows)[places], np.array(lengths)[places] + counts[places]
        chunk = Chunk(features, own, ends, counts.cumsum()[places], counts[places])
        if queries is not None:
            stops = query_counts.cumsum()[places]
            self._last = (
                self._scores.queries,
                Chunk(queries, own, ends, stops, query_counts[places]),
            )
            self._scores.queries.put(self._last[1])
        due = self._due(own.tolist(), ends.tolist()) if is_final else []
        freed = self._evict(due, slots, chunk)
        if queries is None:
            self._last = self._scores.features, chunk
            self._scores.features.put(chunk)
        self._last = None if is_final else self._last
        return freed

    def keep_paths(self, paths: Paths) -> None:
        """After the `commit` of trees, gives each position what its accepted token left."""
        if self._last:
            (ring, chunk), order = self._last, np.arange(sum(self._counts))
            for path, first in zip(
                paths, itertools.accumulate(self._counts, initial=0), strict=False
            ):
                order[first : first + len(path)] = first + np.array(path, int)
            ring.put(chunk._replace(values=chunk.values[:, :, upload(order, self._device)]))

    def _due(self, rows: Sequence[int], lengths: Sequence[int]) -> list[Eviction]:
        due = []
        for row, seen in zip(rows, lengths, strict=True):
            r, end = self._requests.get(row), self._rule.window_start(seen)
            if r and end > r.scored:
                candidates = end - r.pinned - len(r.gap)
                kept = min(candidates, self._rule.room(end, r.pinned, r.prompt))
                gap = (r.gap.start if r.gap else r.pinned + kept, len(r.gap))
                due.append(Eviction(row, seen, r.pinned, r.scored, end, candidates, kept, *gap))
        return due

    def _evict(
        self, due: Sequence[Eviction], slots: torch.Tensor, newer: Chunk | None
    ) -> list[torch.Tensor]:
        policy, spec = self.policy, self._full[0].spec

        def scores_like(e: Eviction) -> Hashable:
            return policy.memory_size and (e.end - e.scored, e.scored == e.pinned)

        def selects_like(e: Eviction) -> Hashable:
            latest = min(policy.query_window, e.seen - e.scored)
            return latest and (e.pinned, e.candidates, e.kept, e.seen - e.end, latest)

        for alike in _grouped(due, scores_like):
            self._scores.rank(alike, slots, newer)
        for e in due:
            self._requests[e.row].scored = e.end
        freed, most = [], ROUND_ELEMENTS[self._device.type]
        # A policy that reads queries holds one layer's keys and values, in float32.
        width = spec.heads * max(len(self._full), 2 * spec.dim * bool(policy.query_window))
        for alike in _grouped((e for e in due if e.kept < e.candidates), selects_like):
            step = max(1, most // (width * max(e.candidates for e in alike)))
            for first in range(0, len(alike), step):
                self._compact(alike[first : first + step], slots)
                freed.append(self._unmap(alike[first : first + step], slots))
        return freed

    def _compact(self, evictions: Sequence[Eviction], slots: torch.Tensor) -> None:
        numbers = np.array([(e.row, e.seen, 0) for e in evictions]).T.copy()
        rows, lengths, counts = upload(numbers, self._device)
        batch = self._pool.batch(slots, rows, lengths, counts, 0)
        order = self._scores.select(
            evictions, slots, lambda place, at: kernels.read_keys(self._full[place], batch, at)
        )
        cuts = [kernels.Cut(e.candidates, e.kept, e.seen - e.end) for e in evictions]
        kernels.compact_together(self._full, batch, order, cuts)

    def _unmap(self, evictions: Sequence[Eviction], slots: torch.Tensor) -> torch.Tensor:
        """Of the pages after the old gap, the survivors' move before it. Returns the others."""
        e = columns_of(evictions)
        starts, counts = e.gap_start + e.gap, e.end - e.gap_start - e.gap
        sources = spans(starts, counts)
        targets = sources - np.repeat(e.gap, counts)
        stays = targets < np.repeat(e.pinned + e.kept, counts)
        indices = np.stack((np.repeat(e.row, counts), sources, targets))
        indices = np.concatenate((indices[:, stays], indices[:, ~stays]), 1)
        (rows, old, new), moved = upload(indices, self._device), int(stays.sum())
        found = slots[rows, old]
        slots[rows, old] = torch.zeros_like(found)
        slots[rows[:moved], new[:moved]] = found[:moved]
        gaps = [range(one.pinned + one.kept, one.end) for one in evictions]
        for one, gap in zip(evictions, gaps, strict=True):
            self._requests[one.row].gap = gap
        self._pool.leave_gaps(e.row.tolist(), gaps)
        return found[moved::PAGE_TOKENS].long() // PAGE_TOKENS


def _graph_tokens(device: torch.device) -> int:
    """The tokens of each row in the buffers that a CUDA graph fills."""
    return 0 if device.type == "cpu" else MAX_DECODE_TOKENS


def _grouped(
    evictions: Iterable[Eviction], key: Callable[[Eviction], Hashable]
) -> Iterator[list[Eviction]]:
    groups: dict[Hashable, list[Eviction]] = {}
    for eviction in evictions:
        groups.setdefault(key(eviction), []).append(eviction)
    yield from groups.values()
