"""Applies a policy to the sequences of a store, one by one. The store frees the pages."""

from collections.abc import Sequence

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.recorder import Recorder
from kvcache.eviction.rule import Rule
from kvcache.eviction.state import EvictionState
from kvcache.layer import Batch, Layer, LayerSpec


class Evictor(Recorder):
    """After a forward's `commit`, `evict` may be due.

    Attributes:
        states: the eviction state of each sequence. A sequence without one is never evicted.
    """

    def __init__(
        self,
        policy: Policy,
        rule: Rule,
        specs: Sequence[LayerSpec],
        query_heads: int,
        device: torch.device,
    ) -> None:
        super().__init__(policy, specs, query_heads, device)
        self.rule = rule
        self.states: dict[int, EvictionState] = {}

    def admit(self, sequence: int) -> None:
        self.states[sequence] = EvictionState.start(self.policy, self.rule)

    def commit(self, sequences: Sequence[int], counts: Sequence[int]) -> None:
        """Ends the forward. CUDA graph padding after these sequences is ignored."""
        features, queries = self._close()
        parts = features[:, :, : sum(counts)].split(list(counts), 2)
        latest = None if queries is None else queries.split(self._query_counts, 2)
        for place, (sequence, part) in enumerate(zip(sequences, parts, strict=True)):
            if sequence in self.states and counts[place]:
                recent = latest[place].clone() if latest else None
                self.states[sequence] = self.states[sequence].extended(part.clone(), recent)

    def evict(self, sequence: int, operands: Sequence[tuple[Layer, Batch]]) -> np.ndarray:
        """Selects the survivors and compacts them. Returns the tokens dropped, `[layers, heads]`.

        Only a policy with a threshold waits for a GPU here, since its heads keep unequal numbers.

        Args:
            operands: each evicting layer, with a batch of this sequence alone.
        """

        def read_keys(place: int, slots: torch.Tensor) -> torch.Tensor:
            layer, batch = operands[place]
            return kernels.read_keys(layer, batch, slots.to(batch.table.device)).to(self._device)

        before = self.states[sequence]
        after, (order, kept, tail) = before.select(read_keys)
        if after.evicted > before.evicted:
            for place, (layer, batch) in enumerate(operands):
                chosen = (part[place].to(batch.table.device) for part in (order, kept))
                kernels.compact(layer, batch, next(chosen), next(chosen), tail)
        self.states[sequence] = after
        is_equal = after.ranks is not None
        counts = np.full(kept.shape, int(after.survivors)) if is_equal else kept.cpu().numpy()
        return order.shape[2] - counts
