"""The interface of a sparse scan: an index of one sequence's keys in one layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvcache.calibration.rope import Rope
from kvcache.layer import LayerSpec, full_attention_layers
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, PAGE_TOKENS
from kvcache.sparse.basis import KeyBasis
from kvcache.sparse.memory import HostMemory, Region

# These are always attended, so an index never holds a draft token that may be rejected.
SINKS, RECENT = 4, MAX_DECODE_TOKENS
# A sequence may run past its model's context, and reserving addresses costs nothing.
CONTEXTS_RESERVED = 4

# Takes int32 positions `[n]`, and gives those keys `[n, heads, dim]` in the model's basis.
KeyReader = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Scan:
    """One model's scan settings. `ropes` and `bases` have an entry for each layer.

    Attributes:
        bits: the bits read per key, scales included.
        keys: how many keys each query head attends to.
        start: a query with fewer tokens than this attends to all.
        uses_pca: whether a basis fitted per sequence uses principal axes.
        bases: calibrated key bases. Without them, each sequence fits its own.
    """

    method: type["KeyIndex"]
    bits: float
    keys: int
    start: int
    context: int
    ropes: Sequence[Rope | None]
    uses_pca: bool
    memory: HostMemory
    bases: Sequence[KeyBasis] = ()

    def __deepcopy__(self, memo: dict[int, object]) -> "Scan":
        return self

    @property
    def capacity(self) -> int:
        return CONTEXTS_RESERVED * self.context

    def index_bytes(self, specs: Sequence[LayerSpec], tokens: int) -> int:
        """The size of one sequence's indexes in all layers."""
        return sum(self.method.bytes_for(tokens, spec) for spec in specs if spec.window is None)

    def new_indexes(self, specs: Sequence[LayerSpec]) -> dict[int, "KeyIndex"]:
        """Empty indexes for one sequence, one for each layer without a sliding window."""
        layers = full_attention_layers(specs)
        regions = self.memory.reserve(len(layers), self.method.bytes_for(self.capacity, specs[0]))
        return {
            layer: self.method(self, layer, specs[layer], region)
            for layer, region in zip(layers, regions, strict=True)
        }


class KeyIndex:
    """An index of the first `length` tokens, in whole pages, which catches up when queried.

    A method implements `bytes_for`, `extend` and `best`, and keeps its data in `region`. One that
    fits something to its first tokens counts them in `fitted_on`, so that a saved cache, which
    holds no index, gets the same one again.
    """

    def __init__(self, scan: Scan, layer: int, spec: LayerSpec, region: Region) -> None:
        self.scan, self.layer, self.spec, self.region = scan, layer, spec, region
        self.length = self.fitted_on = 0

    @staticmethod
    def bytes_for(tokens: int, spec: LayerSpec) -> int:
        raise NotImplementedError

    @staticmethod
    def max_bits(dim: int) -> float:
        """The most bits that it can read of a key with this many channels."""
        return math.inf

    def extend(self, end: int, read: KeyReader, device: torch.device) -> None:
        """Indexes the tokens from `length` to `end`."""
        raise NotImplementedError

    def best(
        self, queries: torch.Tensor, tokens: range, count: int, read: KeyReader
    ) -> torch.Tensor:
        """Int32 `[heads, group, count]`: the best `tokens` for `queries` `[heads, group, dim]`."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return self.region.nbytes

    def reserve(self, length: int) -> None:
        """Allocates the memory for a sequence of this length."""
        self.region.grow(self.bytes_for(length, self.spec))

    def truncate(self, length: int) -> None:
        self.length = min(self.length, length - length % PAGE_TOKENS)

    def catch_up(self, position: int, read: KeyReader, device: torch.device) -> int:
        """Indexes what the query at this position scans, and returns where that ends."""
        end = (position + 1 - RECENT) // PAGE_TOKENS * PAGE_TOKENS
        if self.length < end:
            self.reserve(end)
            self.extend(end, read, device)
            self.length = end
        return end

    def choose(
        self, queries: torch.Tensor, position: int, read: KeyReader, latest: Sequence[int] = ()
    ) -> torch.Tensor:
        """Int32 slots `[heads, group, keys]` for float32 `queries` `[heads, group, dim]`.

        In a tree, `latest` is the slots of the last tokens up to `position`.
        """
        end = self.catch_up(position, read, queries.device)
        always = [*range(SINKS), *range(end, position + 1 - len(latest)), *latest]
        found = self.best(queries, range(SINKS, end), self.scan.keys - len(always), read)
        return torch.cat((found.new_tensor(always).expand(*found.shape[:2], -1), found), 2)
