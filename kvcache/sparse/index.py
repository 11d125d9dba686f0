"""One sequence's bit planes in one layer, and the keys that they choose for a query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from kvcache import kernels
from kvcache.layer import LayerSpec
from kvcache.quantization import planes
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.sparse.basis import KeyBasis, moment_of, water_fill
from kvcache.sparse.memory import HostMemory, Region

# These are always attended. The planes thus hold no token that a rejected draft could take back.
SINKS, RECENT = 4, MAX_DECODE_TOKENS
SAMPLED_KEYS = 2048
# A sequence may run past its model's context, and addresses cost nothing.
CONTEXTS_RESERVED = 4

# Takes int32 positions `[n]`, and gives those keys `[n, heads, dim]` in the model's basis.
KeyReader = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Scan:
    """A model's settings. The sequences have an entry for each of its layers.

    Attributes:
        bits: read of each key, scales included.
        keys: attended by each query head.
        start: a query with fewer tokens than this attends to all.
        frequencies: RoPE's, `[dim / 2]`.
        rotates: whether a sequence's own basis has principal axes.
        bases: if given, they stand in for each sequence's own.
    """

    bits: float
    keys: int
    start: int
    context: int
    frequencies: Sequence[torch.Tensor | None]
    rotates: bool
    memory: HostMemory
    bases: Sequence[KeyBasis] = ()
    index_type: ClassVar["type[KeyIndex] | None"] = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Scan":
        return self

    @property
    def capacity(self) -> int:
        return CONTEXTS_RESERVED * self.context

    def new_indexes(self, specs: Sequence[LayerSpec]) -> dict[int, "KeyIndex"]:
        """One sequence's, for each layer without a sliding window."""
        layers = [index for index, spec in enumerate(specs) if spec.window is None]
        size = planes.store_bytes(self.capacity, specs[0].heads, specs[0].dim)
        regions = self.memory.reserve(len(layers), size)
        return {
            layer: (self.index_type or KeyIndex)(self, layer, specs[layer], region)
            for layer, region in zip(layers, regions, strict=True)
        }


def scanned_end(position: int) -> int:
    """The query at this position scans the tokens before that, and attends to all later ones."""
    return (position + 1 - RECENT) // planes.BLOCK * planes.BLOCK


class KeyIndex:
    """It catches up with its sequence when it is asked, a whole block at a time."""

    def __init__(self, scan: Scan, layer: int, spec: LayerSpec, region: Region) -> None:
        self.scan, self._layer, self._spec, self._region = scan, layer, spec, region
        self.basis = scan.bases[layer] if scan.bases else None
        self.length = self._sampled = 0

    @property
    def nbytes(self) -> int:
        own = self.basis.tensors().values() if self.basis and not self.scan.bases else ()
        return self._region.nbytes + sum(tensor.nbytes for tensor in own)

    @property
    def store(self) -> torch.Tensor:
        """As in `kvcache.quantization.planes`."""
        return self._records(self.length)

    def reserve(self, length: int) -> None:
        """Takes the memory for a sequence this long now."""
        self._records(length)

    def truncate(self, length: int) -> None:
        if length < self._sampled:
            self.basis, self.length, self._sampled = None, 0, 0
        self.length = min(self.length, length - length % planes.BLOCK)

    def catch_up(self, position: int, read: KeyReader, device: torch.device) -> KeyBasis:
        """Encodes what the query at this position scans. The first call fixes the basis."""
        end, scan = scanned_end(position), self.scan
        if self.basis is None:
            sample = torch.arange(SINKS, end, -(-end // SAMPLED_KEYS), device=device).int()
            moment = moment_of(read(sample), sample, scan.frequencies[self._layer], scan.context)
            self.basis, self._sampled = KeyBasis.of(moment, scan.rotates).to(device), end
        while (start := self.length) < end:
            stop = min(end, start - start % planes.SEGMENT + planes.SEGMENT)
            keys = self.basis.keys(read(torch.arange(start, stop, device=device).int()))
            # The sinks are outliers, and would coarsen their block.
            keys[: max(0, SINKS - start)] = 0
            planes.put(self._records(stop), start // planes.BLOCK, keys)
            self.length = stop
        return self.basis

    def choose(self, queries: torch.Tensor, position: int, read: KeyReader) -> torch.Tensor:
        """Int32 `[heads, group, keys]`, for float32 `queries` `[heads, group, dim]`."""
        end, device = scanned_end(position), queries.device
        always = [*range(SINKS), *range(end, position + 1)]
        basis = self.catch_up(position, read, device)
        found = self.best(queries, basis, range(SINKS, end), self.scan.keys - len(always))
        return torch.cat((found.new_tensor(always).expand(*found.shape[:2], -1), found), 2)

    def best(
        self, queries: torch.Tensor, basis: KeyBasis, tokens: range, count: int
    ) -> torch.Tensor:
        """As `kernels.scan`, for queries in the model's basis."""
        rotated, bits = basis.queries(queries), self.scan.bits
        depths = water_fill(rotated, basis.variances, bits)
        return kernels.scan(self.store, rotated, depths, bits, tokens, count)

    def _records(self, tokens: int) -> torch.Tensor:
        shape = (self._spec.heads, self._spec.dim)
        self._region.grow(size := planes.store_bytes(tokens, *shape))
        return self._region.data[:size].view(-1, *shape, planes.RECORD_BYTES)
