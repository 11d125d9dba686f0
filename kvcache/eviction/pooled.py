"""Eviction in a server's pool, whose pages serve all layers and heads at once.

Every head keeps its own tokens, but all keep equally many, so whole pages are freed. They lie
between the survivors and the recent window, and leave a gap of zeros in the request's row.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kvcache.eviction.evictor import Evictor, query_dtype
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.eviction.state import queries_kept
from kvcache.layer import LayerSpec
from kvcache.pool.shared import SharedPool
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS, pages_for


def in_whole_pages(rule: Rule) -> Rule:
    """Rounds a rule up to whole pages and equal heads, as a shared pool needs."""
    window = max(1, pages_for(rule.window)) * PAGE_TOKENS
    budget = rule.budget and pages_for(max(rule.budget, rule.sinks + window)) * PAGE_TOKENS
    return replace(rule, window=window, budget=budget, is_equal=True)


def state_bytes(
    specs: Sequence[LayerSpec], policy: Policy, rule: Rule, query_heads: int, device: torch.device
) -> tuple[int, int]:
    """The most bytes that an `Evictor` holds per page, and per request."""
    floats = 4 * len(specs) * specs[0].heads
    features = (rule.window + EVICT_EVERY + 2 * MAX_DECODE_TOKENS) * policy.feature_size
    queries = policy.query_window and 2 * (queries_kept(policy) + MAX_DECODE_TOKENS)
    queries *= len(specs) * query_heads * specs[0].dim * query_dtype(device).itemsize
    return floats * PAGE_TOKENS, floats * (features + policy.memory_size) + queries + 8


class PoolEvictor(Evictor):
    """An `Evictor` whose sequences are keyed by their row in the request pool."""

    def __init__(
        self, pool: SharedPool, policy: Policy, rule: Rule, query_heads: int, rows: int
    ) -> None:
        specs, device = [layer.spec for layer in pool.layers], pool.layers[0].keys.data.device
        graph_tokens = 0 if device.type == "cpu" else rows * MAX_DECODE_TOKENS
        super().__init__(policy, rule, specs, query_heads, device, graph_tokens)
        self._pool = pool
        # An eviction that drops nothing leaves the gap where it is, so the state cannot tell it.
        self._gaps: dict[int, range] = {}

    def forget(self, row: int) -> None:
        self.states.pop(row, None)
        if self._gaps.pop(row, None):
            self._pool.leave_gap(row, range(0))

    def evicted(self, row: int) -> int:
        return len(self._gaps.get(row, ()))

    def free_pages(self, row: int, length: int, slots: torch.Tensor) -> torch.Tensor | None:
        """Truncates the row to `length`, and evicts if that is due.

        Args:
            slots: int32 `[rows, positions]`, each token's slot. This row's are rewritten.

        Returns:
            The ids `[n]` of the freed pages, or None if there are none.
        """
        state = self.states[row] = self.states[row].truncated(length)
        if not state.is_due:
            return None
        rows, lengths, counts = torch.tensor([[row], [length], [0]], device=slots.device)
        batch = self._pool.batch(slots, rows, lengths, counts, 0)
        self.evict(row, [(layer, batch) for layer in self._pool.layers], moves_tail=False)
        state, old = self.states[row], self._gaps.get(row, range(0))
        new = range(state.pinned + int(state.survivors), state.scored)
        if len(new) == len(old):
            return None
        live = torch.cat((slots[row, : old.start], slots[row, old.stop : new.stop]))
        slots[row, : new.start] = live[: new.start]
        slots[row, new.start : new.stop] = 0
        self._gaps[row] = new
        self._pool.leave_gap(row, new)
        return live[new.start :: PAGE_TOKENS].long() // PAGE_TOKENS
