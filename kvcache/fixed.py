"""The store that a CUDA graph is captured on."""

import itertools

import numpy as np
import torch

from kvcache.eviction.score_buffer import ScoreBuffer
from kvcache.eviction.store import EvictingStore
from kvcache.layer import Batch, Layer, addresses_of
from kvcache.store import KVStore
from kvcache.trees import chain
from quant.transfers import Mirror


class FixedStore(KVStore):
    """Has no pages, only tables at fixed addresses, which `point_at` fills from a real store.

    The kernels look the pages up in those tables as they run. So a graph serves every store with
    the `constants` of `like`, and no pool has to be allocated ahead or kept in place.

    Args:
        sequences, tokens: the most that a decode step may have. The rest is padding.
        max_tokens: the most for one sequence. If that is several, they run as trees.
    """

    def __init__(self, like: KVStore, sequences: int, tokens: int, max_tokens: int) -> None:
        super().__init__(like.specs, like.device)
        self.lengths, self.counts, self._tokens = [1] * sequences, [1] * sequences, tokens
        self._evictor = like.new_evictor() if isinstance(like, EvictingStore) else None
        shared = [(len(self.specs), 12), (sequences + 1,), (sequences,), (tokens,)]
        shared.append((len(self.specs), sequences))
        by_layer = [(sequences, spec.heads) for spec in self.specs for _ in range(2)]
        self._mirror = Mirror([*shared, *by_layer], self.device)
        self._mirror.arrays[2][:] = range(sequences)
        addresses, offsets, residuals, ancestors, origins, *rest = self._mirror.tensors
        self._fixed = [
            Batch(
                *(lengths.new_empty(*lengths.shape, 0), lengths, offsets, starts, residuals),
                max_tokens,
                own,
                addresses=places.view(torch.int64),
                ancestors=ancestors if max_tokens > 1 else None,
            )
            for places, own, lengths, starts in zip(
                addresses, origins, rest[::2], rest[1::2], strict=True
            )
        ]

    @property
    def score_buffer(self) -> ScoreBuffer | None:
        return self._evictor.buffer if self._evictor else None

    def begin_pass(self) -> None:
        if self._evictor:
            self._evictor.begin([1] * self._tokens, "decode")

    def operands(self, index: int) -> tuple[Layer, Batch]:
        return self.layers[index], self._fixed[index]

    def point_at(self, store: KVStore) -> None:
        """Describes the pass that `store` has begun, in one copy to the device."""
        addresses, offsets, _, ancestors, origins, *by_layer = self._mirror.arrays
        rows, extents = len(store.counts), list(map(store.extent, range(len(self.specs))))
        tables = (extent.table for extent in extents)
        addresses.view(np.int64)[:] = list(map(addresses_of, store.layers, tables))
        offsets[1:] = sum(store.counts)
        offsets[1:rows] = list(itertools.accumulate(store.counts[:-1]))
        origins[:, :rows] = np.add(np.array(store.skipped)[:, None], store.origins or 0)
        trees = store.trees or map(chain, store.counts)
        ancestors[: offsets[-1]] = [mask for tree in trees for mask in tree]
        numbers = (part for extent in extents for part in extent[1:])
        for array, part in zip(by_layer, numbers, strict=True):
            array[:rows], array[rows:] = part, 0
        self._mirror.send()
