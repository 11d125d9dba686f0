"""A store whose long sequences attend through the scan."""

import copy
from collections.abc import Sequence
from functools import partial

import torch

from kvcache import kernels
from kvcache.layer import Layer, LayerSpec, Mode
from kvcache.quantization import planes
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.sparse import hosted, paged
from kvcache.sparse.hosted import HostedRows
from kvcache.sparse.index import KeyIndex, Scan
from kvcache.store import KVStore


class ScanningStore(KVStore):
    """It is an ordinary store until a sequence reaches the scan's start.

    Exact rows then move to host memory, once. Packed ones stay in their pages.
    """

    def __init__(self, specs: Sequence[LayerSpec], device: torch.device, scan: Scan) -> None:
        self.scan = scan
        self._full = [index for index, spec in enumerate(specs) if spec.window is None]
        super().__init__(specs, device)

    def reset(self) -> None:
        super().reset()
        self.indexes: dict[int, dict[int, KeyIndex]] = {}
        self.hosted: list[HostedRows] = []

    @property
    def nbytes(self) -> int:
        """As in `KVStore`, and what is in host memory."""
        return super().nbytes + self._host_bytes()

    @property
    def is_dense(self) -> bool:
        return not self.indexes and not self.hosted

    @property
    def is_lossless(self) -> bool:
        return False

    def next_chunk(self, counts: Sequence[int], is_prompt: bool) -> tuple[list[int], Mode]:
        """Exact rows lose nothing before the scan starts, so one prefill takes those."""
        if not is_prompt and self.is_exact and self.is_dense:
            lengths = zip(counts, self.lengths or [0] * len(counts), strict=True)
            dense = [min(count, self.scan.start - 1 - length) for count, length in lengths]
            if max(dense) > MAX_DECODE_TOKENS:
                return dense, "prefill"
        return super().next_chunk(counts, is_prompt)

    def begin(self, counts: Sequence[int], mode: Mode) -> None:
        self.check_batch(counts)
        ends = list(map(sum, zip(self.lengths or [0] * len(counts), counts, strict=True)))
        long = [sequence for sequence, end in enumerate(ends) if end >= self.scan.start]
        if long:
            self.scan.memory.check_room(self._bytes_for(ends) - self._host_bytes())
            if self.is_exact and not self.hosted:
                self._move_to_host(len(ends))
        # A crop, or a pass that was never committed, may have left blocks behind.
        for sequence, indexes in self.indexes.items():
            for index in indexes.values():
                index.truncate(self.lengths[sequence])
        super().begin(counts, mode)
        for sequence in long:
            if sequence not in self.indexes:
                self.indexes[sequence] = self.scan.new_indexes(self.specs)

    def attend(
        self,
        index: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        if self.is_dense or self.specs[index].window:
            return super().attend(index, queries, keys, values, scale)
        if not len(queries):
            return queries
        indexes = [self.indexes.get(own, {}).get(index) for own in range(len(self.lengths))]
        if self.hosted:
            self.write(index, keys, values)
            parts = (x.split(list(self.counts)) for x in (queries, keys, values))
            return torch.cat(
                [
                    self._attend_hosted(index, sequence, indexes[sequence], scale, *own)
                    for sequence, own in enumerate(zip(*parts, strict=True))
                    if len(own[0])
                ]
            )
        layer, batch = self.operands(index)
        if self._mode == "prefill":
            out = kernels.attend_prefill(layer, batch, queries, keys, values, scale)
            self.write(index, keys, values)
            return out
        self.write(index, keys, values)
        return paged.attend_scanning(
            layer, batch, self.lengths, self.counts, indexes, queries, scale
        )

    def write(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """A prefill also encodes its planes, which would otherwise hold up the first step."""
        if not self.hosted or self.specs[index].window:
            super().write(index, keys, values)
        if self.specs[index].window:
            return
        parts = zip(*(x.split(list(self.counts)) for x in (keys, values)), strict=True)
        for sequence, own in enumerate(parts):
            if self.hosted:
                rows = self.hosted[sequence].append(index, self.lengths[sequence], *own)
            if self._mode == "prefill" and (end := self._ends[sequence]) >= self.scan.start:
                if self.hosted:
                    read = partial(hosted.keys_at, rows)
                else:
                    layer, batch = self.operands(index)
                    read = partial(paged.keys_at, layer, batch.only(sequence))
                self.indexes[sequence][index].catch_up(end - 1, read, self.device)

    def select(self, sequences: Sequence[int]) -> None:
        """What is in host memory is copied for a sequence that is repeated."""
        order = [range(len(self.lengths))[sequence] for sequence in sequences]
        if not self.is_dense:
            ends = [self.lengths[sequence] for sequence in order]
            self.scan.memory.check_room(self._bytes_for(ends) - self._host_bytes())
        indexes, rows = {}, []
        for place, sequence in enumerate(order):
            take = copy.deepcopy if sequence in order[:place] else lambda part: part
            if sequence in self.indexes:
                indexes[place] = take(self.indexes[sequence])
            rows += [take(self.hosted[sequence])] if self.hosted else []
        super().select(order)
        self.indexes, self.hosted = indexes, rows

    def _attend_hosted(
        self, layer: int, sequence: int, index: KeyIndex | None, scale: float, *new: torch.Tensor
    ) -> torch.Tensor:
        (queries, keys, values), length = new, self.lengths[sequence]
        rows = self.hosted[sequence].rows(layer, length + len(keys))
        if self._mode == "decode":
            return hosted.attend_decoding(rows, index, queries, scale)
        return hosted.attend_prefilling(
            self.specs[layer], rows[:length], queries, keys, values, scale
        )

    def _move_to_host(self, sequences: int) -> None:
        moved = [HostedRows(self.scan, self.specs) for _ in range(sequences)]
        if any(self.lengths):
            super().begin([0] * sequences, "decode")
        for sequence, length in enumerate(self.lengths):
            positions = torch.arange(length, dtype=torch.int32, device=self.device)
            for index in self._full if length else ():
                layer, batch = self.operands(index)
                rows = kernels.read(layer, batch.only(sequence), positions.repeat(self._heads, 1))
                moved[sequence].append(index, 0, *rows.unbind(2))
        for index in self._full:
            self.layers[index] = Layer(self.specs[index], self.device)
        del self._tables[None]
        self.hosted, self._batches = moved, {}

    def _host_bytes(self) -> int:
        indexes = (index for own in self.indexes.values() for index in own.values())
        return sum(rows.nbytes for rows in self.hosted) + sum(index.nbytes for index in indexes)

    def _bytes_for(self, lengths: Sequence[int]) -> int:
        spec = self.specs[0]
        rows = sum(lengths) * hosted.token_bytes(spec) * self.is_exact
        long = (length for length in lengths if length >= self.scan.start)
        return len(self._full) * (
            rows + sum(planes.store_bytes(n, spec.heads, spec.dim) for n in long)
        )
