"""Fathom: keys are stored as bit planes, and each query reads the planes that matter most to it."""

import torch

from kvcache import kernels
from kvcache.layer import LayerSpec
from kvcache.quantization import planes
from kvcache.sparse.basis import KeyBasis, moment_of, water_fill
from kvcache.sparse.index import SINKS, KeyIndex, KeyReader

SAMPLED_KEYS = 2048


class Fathom(KeyIndex):
    """Without a calibrated basis, it fits one to the tokens that it first indexes."""

    _fitted: KeyBasis | None = None

    @staticmethod
    def bytes_for(tokens: int, spec: LayerSpec) -> int:
        return planes.store_bytes(tokens, spec.heads, spec.dim)

    @staticmethod
    def max_bits(dim: int) -> float:
        return dim * (planes.PLANES + planes.SCALE_BITS)

    @property
    def basis(self) -> KeyBasis:
        return self._fitted or self.scan.bases[self.layer]

    @property
    def nbytes(self) -> int:
        fitted = self._fitted.tensors().values() if self._fitted else ()
        return super().nbytes + sum(tensor.nbytes for tensor in fitted)

    @property
    def store(self) -> torch.Tensor:
        """The bit planes, laid out as in `kvcache.quantization.planes`."""
        return self._records(self.length)

    def truncate(self, length: int) -> None:
        if length < self.fitted_on:
            self._fitted, self.length, self.fitted_on = None, 0, 0
        super().truncate(length)

    def extend(self, end: int, read: KeyReader, device: torch.device) -> None:
        scan, start = self.scan, self.length
        if not scan.bases and not self._fitted:
            self.fitted_on = count = min(self.fitted_on or end, end)
            sample = torch.arange(SINKS, count, -(-count // SAMPLED_KEYS), device=device).int()
            moment = moment_of(read(sample), sample, scan.ropes[self.layer], scan.context)
            self._fitted = KeyBasis.of(moment, scan.uses_pca).to(device)
        while start < end:
            stop = min(end, start - start % planes.SEGMENT + planes.SEGMENT)
            keys = self.basis.keys(read(torch.arange(start, stop, device=device).int()))
            # The sinks are outliers, and would coarsen their block.
            keys[: max(0, SINKS - start)] = 0
            planes.put(self._records(stop), start // planes.BLOCK, keys)
            start = stop

    def best(
        self, queries: torch.Tensor, tokens: range, count: int, read: KeyReader
    ) -> torch.Tensor:
        rotated, bits = self.basis.queries(queries), self.scan.bits
        depths = water_fill(rotated, self.basis.variances, bits)
        return kernels.scan(self.store, rotated, depths, bits, tokens, count)

    def _records(self, tokens: int) -> torch.Tensor:
        data = self.region.data[: self.bytes_for(tokens, self.spec)]
        return data.view(-1, self.spec.heads, self.spec.dim, planes.RECORD_BYTES)
