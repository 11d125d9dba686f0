"""One layer's page table under eviction, where heads may hold different numbers of pages."""

from collections.abc import Sequence

import numpy as np
import torch

from kvcache.layer import Layer
from quant.transfers import upload

# Copying a pool costs about as much as two decode steps' reads. A single sequence copies at most
# once in 64 steps, but in a batch every sequence would, so there the pool keeps 1/32 spare.
SPARE_DIVISOR = 32


class HeadTable:
    """`tensor` is the `table` of a `Batch`. Sequences may share pages until one of them writes."""

    def __init__(self, layer: Layer, sequences: int) -> None:
        self._layer = layer
        self._publish(np.full((sequences, layer.spec.heads, 1), -1, np.int32))

    def select(self, sequences: Sequence[int]) -> None:
        self._publish(self._ids[list(sequences)])

    def fit(self, needed: np.ndarray, written_from: np.ndarray, may_shrink: bool) -> None:
        """Gives each head `needed` pages, unshared from the column `written_from` on.

        Both are `[sequences, heads]`. If `may_shrink`, the pool gives up the pages that are free.
        """
        columns = np.arange(max(1, needed.max()))
        ids = np.full((*needed.shape, len(columns)), -1, np.int32)
        ids[..., : self._ids.shape[2]] = self._ids[..., : len(columns)]
        is_needed = columns < needed[..., None]
        ids[~is_needed] = -1
        is_shared = self._must_copy(ids, columns >= written_from[..., None])
        is_new = is_shared | (is_needed & (ids < 0))

        used, count = np.unique(ids[ids >= 0]), int(is_new.sum())
        wanted, size = len(used) + count, len(self._layer.keys.data)
        spare = wanted // SPARE_DIVISOR * (len(ids) > 1)
        if size < wanted or (may_shrink and size > wanted + 2 * spare):
            size = wanted + spare
            self._layer.repack(self._on_device(used).long(), size)
            ids[ids >= 0] = np.searchsorted(used, ids[ids >= 0])
            used = np.arange(len(used))
        sources = ids[is_shared]
        ids[is_new] = np.setdiff1d(np.arange(size), used, assume_unique=True)[:count]
        if len(sources):
            self._layer.copy_pages(self._on_device(sources), self._on_device(ids[is_shared]))
        self._publish(ids)

    @staticmethod
    def _must_copy(ids: np.ndarray, is_written: np.ndarray) -> np.ndarray:
        """Marks the entries to copy. A page stays with its readers, else with its first writer."""
        flat, writes = ids.ravel(), is_written.ravel()
        by_claim = np.argsort(writes, kind="stable")
        is_keeper = np.zeros(len(flat), bool)
        is_keeper[by_claim[np.unique(flat[by_claim], return_index=True)[1]]] = True
        return (writes & ~is_keeper & (flat >= 0)).reshape(ids.shape)

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return upload(array, self._layer.keys.data.device)

    def _publish(self, ids: np.ndarray) -> None:
        self._ids, self.tensor = ids, self._on_device(ids)
