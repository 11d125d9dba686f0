"""Eviction in a shared pool, whose pages serve all layers and heads at once.

Every head keeps its own tokens, but all keep equally many, so whole pages come free. Those lie
between the survivors and the recent window, and leave a gap of zeros in the request's row.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.state import EvictionState
from kvcache.layer import LayerSpec, Mode
from kvcache.pool.shared import SharedPool
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS, pages_for


def in_whole_pages(rule: Rule) -> Rule:
    """The nearest rule that a shared pool can follow, and that keeps no less."""
    window = max(1, pages_for(rule.window)) * PAGE_TOKENS
    budget = rule.budget and pages_for(max(rule.budget, rule.sinks + window)) * PAGE_TOKENS
    return replace(rule, window=window, budget=budget, is_equal=True)


def state_bytes(specs: Sequence[LayerSpec], policy: Policy, rule: Rule) -> tuple[int, int]:
    """The most that an `Evictor` holds for each page, and for each request."""
    floats = 4 * len(specs) * specs[0].heads
    notes = (rule.window + EVICT_EVERY + 2 * MAX_DECODE_TOKENS) * policy.feature_size
    return floats * PAGE_TOKENS, floats * (notes + policy.memory_size) + 8


class Evictor:
    """Requests go by their rows. One that is not `admit`ted evicts nothing.

    Attributes:
        notebook: for the layers of the forward that is running to fill.
    """

    notebook: ScoreBuffer

    def __init__(self, pool: SharedPool, policy: Policy, rule: Rule, rows: int) -> None:
        self._pool, self._policy, self.rule = pool, policy, rule
        self._specs = [layer.spec for layer in pool.layers]
        self._ledgers: dict[int, EvictionState] = {}
        self._gaps: dict[int, range] = {}
        # A CUDA graph writes a decode step's notes, so they need a fixed address.
        self._step_notes = self._empty_notes(rows * MAX_DECODE_TOKENS)

    def admit(self, row: int, shared: int, prompt: int) -> None:
        """Of the `prompt`, the first `shared` tokens are a cached prefix, which stays as it is."""
        self._ledgers[row] = EvictionState.start(self._policy, self.rule, shared, prompt)

    def forget(self, row: int) -> None:
        self._ledgers.pop(row, None)
        if self._gaps.pop(row, None):
            self._pool.leave_gap(row, range(0))

    def evicted(self, row: int) -> int:
        return len(self._gaps.get(row, ()))

    def begin(self, tokens: int, mode: Mode) -> None:
        notes = self._step_notes[:, :, :tokens] if mode == "decode" else self._empty_notes(tokens)
        is_deferred = mode == "decode" and notes.is_cpu
        self.notebook = ScoreBuffer(self._policy, self._specs, notes, is_deferred)

    def commit(self, rows: Sequence[int], counts: Sequence[int]) -> None:
        """Ends a forward that had `counts` tokens for these rows."""
        parts = self.notebook.close()[:, :, : sum(counts)].split(list(counts), 2)
        for row, notes in zip(rows, parts, strict=True):
            if ledger := self._ledgers.get(row):
                self._ledgers[row] = ledger.extended(notes.clone())
        del self.notebook

    def evict(self, row: int, length: int, slots: torch.Tensor) -> torch.Tensor | None:
        """Drops any notes past `length`, and evicts if that is due.

        Args:
            slots: int32 `[rows, positions]`, each token's place. The row's is rewritten.

        Returns:
            The ids `[n]` of the pages that have come free, if any have.
        """
        if (ledger := self._ledgers.get(row)) is None:
            return None
        ledger = self._ledgers[row] = ledger.truncated(length)
        if not ledger.is_due:
            return None
        ledger, (order, kept, tail) = ledger.judge()
        self._ledgers[row], gap = ledger, self._gaps.get(row, range(0))
        new_gap = range(ledger.pinned + int(ledger.survivors), ledger.judged)
        if len(new_gap) == len(gap):
            return None
        rows, lengths, counts = torch.tensor([[row], [length], [0]], device=slots.device)
        batch = self._pool.batch(slots, rows, lengths, counts, 0)
        for layer, own_order, own_kept in zip(self._pool.layers, order, kept, strict=True):
            kernels.compact(layer, batch, own_order, own_kept, tail, moves_tail=False)

        live = torch.cat((slots[row, : gap.start], slots[row, gap.stop : new_gap.stop]))
        slots[row, : new_gap.start] = live[: new_gap.start]
        slots[row, new_gap.start : new_gap.stop] = 0
        self._gaps[row] = new_gap
        self._pool.leave_gap(row, new_gap)
        return live[new_gap.start :: PAGE_TOKENS].long() // PAGE_TOKENS

    def _empty_notes(self, tokens: int) -> torch.Tensor:
        shape = (len(self._specs), self._specs[0].heads, tokens, self._policy.feature_size)
        return torch.zeros(shape, dtype=torch.float32, device=self._pool.layers[0].keys.data.device)
