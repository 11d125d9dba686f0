"""A store whose long sequences attend through the scan."""

import copy
from collections.abc import Sequence
from functools import partial

import torch

from kvcache import kernels
from kvcache.layer import Layer, LayerSpec, Mode, full_attention_layers
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.sparse import offload
from kvcache.sparse.index import Scan
from kvcache.sparse.offload import OffloadedKV
from kvcache.sparse.scanner import Scanner, keys_at
from kvcache.store import Bookkeeping, KVStore
from kvcache.trees import Paths, Trees, chain


class ScanningStore(KVStore):
    """Acts as a plain `KVStore` until a sequence reaches the scan's start.

    Unquantized K and V then move to host memory, once. Quantized ones stay in their pages.
    """

    def __init__(self, specs: Sequence[LayerSpec], device: torch.device, scan: Scan) -> None:
        self.scan = scan
        self._full = full_attention_layers(specs)
        super().__init__(specs, device)

    def reset(self) -> None:
        super().reset()
        self.scanner = Scanner(self.specs, self.scan)
        self.offloaded: list[OffloadedKV] = []

    @property
    def nbytes(self) -> int:
        """Bytes held, including host memory."""
        return super().nbytes + self.scanner.nbytes + self._offloaded_bytes()

    @property
    def is_dense(self) -> bool:
        return not self.scanner.indexes and not self.offloaded

    @property
    def is_lossless(self) -> bool:
        return False

    def next_chunk(self, counts: Sequence[int], is_prompt: bool) -> tuple[list[int], Mode]:
        """An unquantized cache is lossless before the scan starts, so one prefill covers that."""
        if not is_prompt and self.is_exact and self.is_dense:
            lengths = zip(counts, self.lengths or [0] * len(counts), strict=True)
            dense = [min(count, self.scan.start - 1 - length) for count, length in lengths]
            if max(dense) > MAX_DECODE_TOKENS:
                return super().next_chunk(dense, True)
        return super().next_chunk(counts, is_prompt)

    def begin(self, counts: Sequence[int], mode: Mode, trees: Trees | None = None) -> None:
        self.check_batch(counts)
        lengths = self.lengths or [0] * len(counts)
        ends = list(map(sum, zip(lengths, counts, strict=True)))
        is_offloaded = self.is_exact and (bool(self.offloaded) or max(ends) >= self.scan.start)
        row_bytes = max(0, self._row_bytes(ends) - self._offloaded_bytes()) if is_offloaded else 0
        self.scan.memory.check_room(row_bytes)
        self.scanner.begin(range(len(counts)), lengths, counts, row_bytes, trees)
        if is_offloaded and not self.offloaded:
            self._move_to_host(len(ends))
        super().begin(counts, mode, trees)

    def attend(
        self,
        index: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        sink_logits: torch.Tensor | None = None,
        writes: bool = True,
        rope: kernels.Rotary | None = None,
    ) -> torch.Tensor:
        """A layer that scans has no learned sinks, and shares its K and V with no other."""
        if self.is_dense or self.specs[index].window:
            return super().attend(index, queries, keys, values, scale, sink_logits, writes, rope)
        if not len(queries):
            return queries
        if rope:
            rope.apply_(queries, keys)
        if self._mode == "prefill" and not self.offloaded:
            out = kernels.attend_prefill(*self.operands(index), queries, keys, values, scale)
            self.write(index, keys, values)
            return out
        self.write(index, keys, values)
        if not self.offloaded:
            return self.scanner.attend(index, *self.operands(index), queries, scale)

        outs, parts = [], (x.split(list(self.counts)) for x in (queries, keys, values))
        for sequence, (q, k, v) in enumerate(zip(*parts, strict=True)):
            if not len(q):
                continue
            rows = self.offloaded[sequence].rows(index, self._ends[sequence])
            if self._mode == "decode":
                key_index = self.scanner.indexes.get(sequence, {}).get(index)
                ancestors = self.trees[sequence] if self.trees else chain(len(q))
                outs.append(offload.attend_decoding(rows, key_index, q, ancestors, scale))
            else:
                history = rows[: self.lengths[sequence]]
                outs.append(offload.attend_prefilling(self.specs[index], history, q, k, v, scale))
        return torch.cat(outs)

    def write(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """A prefill also indexes its keys, which would otherwise hold up the first step."""
        if not self.offloaded or self.specs[index].window:
            super().write(index, keys, values)
        if self.specs[index].window:
            return
        parts = zip(*(x.split(list(self.counts)) for x in (keys, values)), strict=True)
        for sequence, (k, v) in enumerate(parts):
            if self.offloaded:
                rows = self.offloaded[sequence].append(index, self.lengths[sequence], k, v)
            if self._mode == "prefill" and (end := self._ends[sequence]) >= self.scan.start:
                if self.offloaded:
                    read = partial(offload.keys_at, rows)
                else:
                    layer, batch = self.operands(index)
                    read = partial(keys_at, layer, batch.only(sequence))
                self.scanner.indexes[sequence][index].catch_up(end - 1, read, self.device)

    def bookkeeping(self) -> Bookkeeping:
        fitted_on = torch.zeros(len(self.lengths), len(self.specs), dtype=torch.long, device="cpu")
        for sequence, indexes in self.scanner.indexes.items():
            for layer, index in indexes.items():
                fitted_on[sequence, layer] = index.fitted_on
        return super().bookkeeping() | {"scan_fitted_on": fitted_on}

    def allocate(self, saved: Bookkeeping) -> None:
        lengths = saved["lengths"].tolist()
        is_offloaded = self.is_exact and max(lengths) >= self.scan.start
        row_bytes = self._row_bytes(lengths) * is_offloaded
        self.scan.memory.check_room(row_bytes)
        self.scanner.begin(range(len(lengths)), lengths, [0] * len(lengths), row_bytes)
        for sequence, indexes in self.scanner.indexes.items():
            for layer, index in indexes.items():
                index.fitted_on = int(saved["scan_fitted_on"][sequence, layer])
        if is_offloaded:
            self._move_to_host(len(lengths))
        super().allocate(saved)

    def select(self, sequences: Sequence[int]) -> None:
        """As in `KVStore`, but a repeated sequence gets its own copy of its host memory."""
        order = [range(len(self.lengths))[sequence] for sequence in sequences]
        if not self.is_dense:
            ends = [self.lengths[sequence] for sequence in order]
            wanted = sum(self.scan.index_bytes(self.specs, n) for n in ends if n >= self.scan.start)
            wanted += self._row_bytes(ends) if self.offloaded else 0
            self.scan.memory.check_room(wanted - self.scanner.nbytes - self._offloaded_bytes())
        rows = [
            copy.deepcopy(self.offloaded[old]) if old in order[:place] else self.offloaded[old]
            for place, old in enumerate(order if self.offloaded else ())
        ]
        self.scanner.select(order)
        super().select(order)
        self.offloaded = rows

    def _move_paths(self, paths: Paths) -> None:
        if not self.offloaded:
            super()._move_paths(paths)
            return
        windowed = (index for index, spec in enumerate(self.specs) if spec.window)
        kernels.keep_paths([*map(self.operands, windowed)], paths)
        for rows, end, count, path in zip(
            self.offloaded, self._ends, self.counts, paths, strict=True
        ):
            rows.keep_path(end - count, path)

    def _move_to_host(self, sequences: int) -> None:
        moved = [OffloadedKV(self.scan, self.specs) for _ in range(sequences)]
        if any(self.lengths):
            super().begin([0] * sequences, "decode")
        for sequence, length in enumerate(self.lengths):
            positions = torch.arange(length, dtype=torch.int32, device=self.device)
            for index in self._full if length else ():
                layer, batch = self.operands(index)
                rows = kernels.read(
                    layer, batch.only(sequence), positions.repeat(layer.spec.heads, 1)
                )
                moved[sequence].append(index, 0, *rows.chunk(2, -1))
        for index in self._full:
            self.layers[index] = Layer(self.specs[index], self.device)
        self._drop_full_tables()
        self.offloaded, self._batches = moved, {}

    def _offloaded_bytes(self) -> int:
        return sum(rows.nbytes for rows in self.offloaded)

    def _row_bytes(self, lengths: Sequence[int]) -> int:
        return len(self._full) * sum(lengths) * offload.token_bytes(self.specs[self._full[0]])
