"""Applies a policy to a batch of sequences. Both hosts use it, and each frees its own pages."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from kvcache import kernels
from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import Rule
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.state import EvictionState, queries_kept
from kvcache.layer import Batch, Layer, LayerSpec, Mode, full_attention_layers
from quant.transfers import upload


def query_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


class Evictor:
    """A forward is `begin`, a `buffer.add` in each layer, and `commit`. Then `evict` may be due.

    Args:
        graph_tokens: the most tokens of a decode step under a CUDA graph, which needs buffers at a
            fixed address.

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
        graph_tokens: int = 0,
    ) -> None:
        self.policy, self.rule = policy, rule
        self.states: dict[int, EvictionState] = {}
        self.buffer: ScoreBuffer | None = None
        self._specs, self._query_heads, self._device = specs, query_heads, device
        self._layers = len(full_attention_layers(specs))
        self._query_counts: list[int] = []
        self._fixed = self._allocate(graph_tokens, graph_tokens) if graph_tokens else None

    def admit(self, sequence: int, shared: int = 0, prompt: int = 0) -> None:
        """Starts tracking a sequence. See `EvictionState.start` for the arguments."""
        self.states[sequence] = EvictionState.start(self.policy, self.rule, shared, prompt)

    def begin(self, counts: Sequence[int], mode: Mode) -> None:
        """Starts a forward in which the sequences get `counts` new tokens."""
        tokens, is_decode = sum(counts), mode == "decode"
        self._query_counts = [min(count, queries_kept(self.policy)) for count in counts]
        query_tokens: torch.Tensor | slice = slice(None)
        if self.policy.query_window and not is_decode:
            ends = zip(itertools.accumulate(counts), self._query_counts, strict=True)
            latest = [token for end, count in ends for token in range(end - count, end)]
            query_tokens = upload(latest, self._device, torch.long)
        if self._fixed and is_decode:
            features, queries = (part[:, :, :tokens] for part in self._fixed)
        else:
            features, queries = self._allocate(tokens, sum(self._query_counts))
        self.buffer = ScoreBuffer(
            self.policy,
            self._specs,
            features,
            queries if self.policy.query_window else None,
            query_tokens,
            is_deferred=is_decode and not self._fixed,
        )

    def commit(self, sequences: Sequence[int], counts: Sequence[int]) -> None:
        """Ends the forward. CUDA graph padding after these sequences is ignored."""
        if self.buffer is None:
            raise ValueError("no forward has begun")
        (features, queries), self.buffer = self.buffer.close(), None
        parts = features[:, :, : sum(counts)].split(list(counts), 2)
        latest = None if queries is None else queries.split(self._query_counts, 2)
        for place, (sequence, part) in enumerate(zip(sequences, parts, strict=True)):
            if sequence in self.states and counts[place]:
                recent = latest[place].clone() if latest else None
                self.states[sequence] = self.states[sequence].extended(part.clone(), recent)

    def evict(
        self, sequence: int, operands: Sequence[tuple[Layer, Batch]], moves_tail: bool
    ) -> np.ndarray:
        """Selects the survivors and compacts them. Returns the tokens dropped, `[layers, heads]`.

        Only a policy with a threshold waits for a GPU here, since its heads keep unequal numbers.

        Args:
            operands: each evicting layer, with a batch of this sequence alone.
            moves_tail: as in `kernels.compact`.
        """

        def read_keys(place: int, slots: torch.Tensor) -> torch.Tensor:
            layer, batch = operands[place]
            return kernels.read_keys(layer, batch, slots.to(batch.table.device)).to(self._device)

        before = self.states[sequence]
        after, (order, kept, tail) = before.select(read_keys)
        if after.evicted > before.evicted:
            for place, (layer, batch) in enumerate(operands):
                chosen = (part[place].to(batch.table.device) for part in (order, kept))
                kernels.compact(layer, batch, next(chosen), next(chosen), tail, moves_tail)
        self.states[sequence] = after
        is_equal = after.ranks is not None
        counts = np.full(kept.shape, int(after.survivors)) if is_equal else kept.cpu().numpy()
        return order.shape[2] - counts

    def _allocate(self, tokens: int, queries: int) -> tuple[torch.Tensor, torch.Tensor]:
        spec, policy = self._specs[full_attention_layers(self._specs)[0]], self.policy
        shape = (self._layers, spec.heads, tokens, policy.feature_size)
        features = torch.empty(shape, dtype=torch.float32, device=self._device)
        shape = (self._layers, self._query_heads, queries if policy.query_window else 0, spec.dim)
        return features, features.new_empty(shape, dtype=query_dtype(self._device))
