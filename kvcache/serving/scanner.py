"""The key scan in a shared pool. Each long request has bit planes of its own, beside the pool."""

from collections.abc import Sequence

import torch

from kvcache import kernels
from kvcache.layer import Batch, Layer
from kvcache.scan.index import KeyIndex, Scan
from kvcache.scan.paged import attend_scanning


class Scanner:
    """Requests go by their rows. Planes are built from the pages, also of a cached prefix."""

    def __init__(self, layers: Sequence[Layer], scan: Scan) -> None:
        self._layers, self._scan = layers, scan
        self._indexes: dict[int, dict[int, KeyIndex]] = {}
        self._running: list[dict[int, KeyIndex]] = []
        self._lengths: Sequence[int] = ()
        self._counts: Sequence[int] = ()

    @property
    def is_dense(self) -> bool:
        return not any(self._running)

    def forget(self, row: int) -> None:
        self._indexes.pop(row, None)

    def begin(self, rows: Sequence[int], lengths: Sequence[int], counts: Sequence[int]) -> None:
        """A decode step of `counts` tokens after `lengths`."""
        specs = [layer.spec for layer in self._layers]
        for row, length, count in zip(rows, lengths, counts, strict=True):
            if length + count >= self._scan.start and row not in self._indexes:
                self._indexes[row] = self._scan.new_indexes(specs)
        self._running = [self._indexes.get(row, {}) for row in rows]
        self._lengths, self._counts = lengths, counts

    def write_and_attend(
        self,
        index: int,
        batch: Batch,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """As `kernels.write_and_attend` in decode mode."""
        layer, indexes = self._layers[index], [own.get(index) for own in self._running]
        kernels.write(layer, batch, keys, values)
        return attend_scanning(layer, batch, self._lengths, self._counts, indexes, queries, scale)
