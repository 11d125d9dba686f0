"""Gives each forward a `ScoreBuffer`, and hands on what the layers have put in it."""

import itertools
from collections.abc import Sequence

import torch

from kvcache.eviction.policy import Policy
from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.state import queries_kept
from kvcache.layer import LayerSpec, Mode, full_attention_layers
from quant.transfers import upload


def query_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


class Recorder:
    """A forward is `begin`, a `buffer.add` in each layer, and a subclass's `commit`.

    Args:
        graph_tokens: the most tokens of a decode step under a CUDA graph, which needs buffers at a
            fixed address.
    """

    def __init__(
        self,
        policy: Policy,
        specs: Sequence[LayerSpec],
        query_heads: int,
        device: torch.device,
        graph_tokens: int = 0,
    ) -> None:
        self.policy = policy
        self.buffer: ScoreBuffer | None = None
        self._specs, self._query_heads, self._device = specs, query_heads, device
        self._layers = len(full_attention_layers(specs))
        self._counts: Sequence[int] = ()
        self._query_counts: list[int] = []
        self._fixed = self._allocate(graph_tokens, graph_tokens) if graph_tokens else None

    def begin(self, counts: Sequence[int], mode: Mode) -> None:
        """Starts a forward in which the sequences get `counts` new tokens."""
        tokens, is_decode = sum(counts), mode == "decode"
        self._counts = counts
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

    def _close(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.buffer is None:
            raise ValueError("no forward has begun")
        closed, self.buffer = self.buffer.close(), None
        return closed

    def _allocate(self, tokens: int, queries: int) -> tuple[torch.Tensor, torch.Tensor]:
        spec, policy = self._specs[full_attention_layers(self._specs)[0]], self.policy
        shape = (self._layers, spec.heads, tokens, policy.feature_size)
        features = torch.empty(shape, dtype=torch.float32, device=self._device)
        shape = (self._layers, self._query_heads, queries if policy.query_window else 0, spec.dim)
        return features, features.new_empty(shape, dtype=query_dtype(self._device))
