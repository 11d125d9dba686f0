"""The key scan in a shared pool. Each long request has bit planes of its own, beside the pool."""

import math
from collections.abc import Callable, Sequence

import torch

from kvcache import kernels
from kvcache.layer import Batch, Layer
from kvcache.quantization import planes
from kvcache.sparse.index import KeyIndex, Scan
from kvcache.sparse.memory import NoRoomError
from kvcache.sparse.paged import attend_scanning


class Scanner:
    """Requests go by their rows. Planes are built from the pages, also of a cached prefix."""

    def __init__(
        self, layers: Sequence[Layer], scan: Scan, on_refusal: Callable[[str], object]
    ) -> None:
        self._layers, self._scan, self._on_refusal = layers, scan, on_refusal
        self._sizes: dict[int, float] = {}
        self._indexes: dict[int, dict[int, KeyIndex]] = {}
        self._running: list[dict[int, KeyIndex]] = []
        self._lengths: Sequence[int] = ()
        self._counts: Sequence[int] = ()

    @property
    def is_dense(self) -> bool:
        return not any(self._running)

    def forget(self, row: int) -> None:
        self._indexes.pop(row, None)
        self._sizes.pop(row, None)

    def begin(self, rows: Sequence[int], lengths: Sequence[int], counts: Sequence[int]) -> None:
        """A decode step of `counts` tokens after `lengths`."""
        ends = {row: n + count for row, n, count in zip(rows, lengths, counts, strict=True)}
        specs, wanted = [layer.spec for layer in self._layers], 0.0
        for row, end in ends.items():
            size = planes.store_bytes(end, specs[0].heads, specs[0].dim)
            if end < self._scan.start or size <= self._sizes.get(row, 0):
                continue
            try:
                # Memory is taken only as it is written, so this step's other requests count too.
                wanted += len(specs) * (size - self._sizes.get(row, 0))
                self._scan.memory.check_room(wanted)
                self._indexes[row] = self._indexes.get(row) or self._scan.new_indexes(specs)
                for index in self._indexes[row].values():
                    index.reserve(end)
                self._sizes[row] = size
            except NoRoomError as error:
                self._indexes[row], self._sizes[row] = {}, math.inf
                self._on_refusal(f"a request attends densely, since {error}")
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
