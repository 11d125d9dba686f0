"""The paged KV cache of a batch of sequences, for all layers of a model."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from kvcache import kernels
from kvcache.layer import Batch, Layer, LayerSpec, Mode
from kvcache.page_table import PageTable
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, pages_for
from kvcache.trees import Paths, Trees, is_in_place
from quant.transfers import Mirror, upload

Devices = torch.device | Sequence[torch.device]
MAX_ORIGIN = 1 << 28


class Group(NamedTuple):
    """Layers that agree in these share a page table. They hold none of the `skipped` tokens."""

    window: int | None
    heads: int
    device: torch.device
    skipped: int = 0

    def held(self, lengths: Sequence[int]) -> Sequence[int]:
        return [max(0, n - self.skipped) for n in lengths] if self.skipped else lengths


class Extent(NamedTuple):
    """A `Batch`'s `table`, with its `lengths` and `residual_starts` as the host has them."""

    table: torch.Tensor
    lengths: np.ndarray
    residual_starts: np.ndarray


class Holding(NamedTuple):
    """A layer's tokens between passes: each head has those from `firsts` to `ends`.

    The arrays broadcast to `[sequences, heads]`, and `table` is as in a `Batch`.
    """

    table: torch.Tensor
    firsts: np.ndarray
    ends: np.ndarray
    residual_starts: np.ndarray


# What a store knows beside its K and V, by name.
Bookkeeping = dict[str, torch.Tensor]


class KVStore:
    """A forward pass is `begin`, one `attend` for each layer, and `commit`.

    A pass that is never committed leaves the sequences at their old lengths. The first pass fixes
    the number of sequences, and only real tokens are stored, never padding. After a pass of trees,
    `keep_paths` or `truncate` must leave only one path of each.

    Args:
        device: one for all layers, or each layer's.
        skipped: for each layer, how many of a sequence's first tokens it never gets.
    """

    def __init__(
        self, specs: Sequence[LayerSpec], device: Devices, skipped: Sequence[int] = ()
    ) -> None:
        self.devices = [device] * len(specs) if isinstance(device, torch.device) else list(device)
        self.specs, self.device = list(specs), self.devices[0]
        self.skipped = list(skipped or [0] * len(specs))
        layers = zip(specs, self.devices, self.skipped, strict=True)
        self._groups = [Group(x.window, x.heads, on, count) for x, on, count in layers]
        self._chunk_sizes = {spec.window for spec in specs if spec.window and spec.is_chunked}
        self._residual_capacity = min(spec.format.residual_capacity for spec in specs)
        self.recent = max(spec.format.recent for spec in specs)
        self.is_exact = not any(spec.format.values.has_codes for spec in specs)
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and releases the memory."""
        self.layers = list(map(Layer, self.specs, self.devices))
        self.lengths: list[int] = []
        self._tables = {x: PageTable(x.heads, x.window, x.device) for x in set(self._groups)}
        self._residual_starts: list[int] = []
        self.origins: list[int] = []
        self._room: tuple[int, ...] = ()
        self._batches: dict[Group, Batch] = {}
        self._numbers = np.zeros((2, 0, 1), np.int32)
        self.counts: Sequence[int] = ()
        self.trees: Trees | None = None
        self._ends: list[int] = []
        self._mode: Mode = "decode"

    @property
    def nbytes(self) -> int:
        """Bytes held: pools with their free pages, residual windows and tables."""
        tables = sum(table.tensor.nbytes for table in self._tables.values())
        return tables + sum(layer.nbytes for layer in self.layers)

    @property
    def constants(self) -> list[Any]:
        """What a pass reads and never changes. Copies of the store share it."""
        return [*self.specs]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update((id(constant), constant) for constant in self.constants)
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    @property
    def is_dense(self) -> bool:
        """Whether `kernels.attend` on a layer's `operands` is all that `attend` needs."""
        return True

    @property
    def is_lossless(self) -> bool:
        """Whether prefill and decode give the same attention at any length."""
        return self.is_exact

    def next_chunk(self, counts: Sequence[int], is_prompt: bool) -> tuple[list[int], Mode]:
        """How many of these new tokens one pass may take, and in which mode.

        Prompt tokens may attend to each other unquantized. Others must match single-token decoding.
        A prefill ends where the chunk of a chunked window does.
        """
        if is_prompt or (self.is_lossless and max(counts) > MAX_DECODE_TOKENS):
            lengths, most = self.lengths or [0] * len(counts), list(counts)
            for size in self._chunk_sizes:
                most = [min(n, size - at % size) for n, at in zip(most, lengths, strict=True)]
            return most, "prefill"
        return [min(count, MAX_DECODE_TOKENS) for count in counts], "decode"

    def can_truncate(self, sequence: int, length: int) -> bool:
        """Whether the sequence can be rolled back to `length` with no token missing."""
        return all(
            length >= group.skipped and table.can_truncate(sequence, length - group.skipped)
            for group, table in self._tables.items()
        )

    def residual_start(self, sequence: int) -> int:
        """The first position, after the sinks, that is still in the residual window."""
        return self._residual_starts[sequence] if self.recent else 0

    def preallocate(self, lengths: Sequence[int]) -> None:
        """Sizes the pools for sequences this long, which saves copying them as they grow."""
        for table in self._tables.values():
            table.grow(sum(min(pages_for(n), table.max_columns or n) for n in lengths))

    def check_batch(self, counts: Sequence[int]) -> None:
        if self.lengths and len(counts) != len(self.lengths):
            raise ValueError(
                f"the cache holds {len(self.lengths)} sequences and the input has {len(counts)}"
            )

    def set_origins(self, positions: Sequence[int]) -> None:
        """Takes each sequence's next position in RoPE, and keeps it for those that are empty."""
        old = zip(
            self.origins or [0] * len(positions), self.lengths or [0] * len(positions), strict=True
        )
        self.origins = [
            origin if length else min(max(0, new), MAX_ORIGIN)
            for (origin, length), new in zip(old, positions, strict=True)
        ]

    def begin(self, counts: Sequence[int], mode: Mode, trees: Trees | None = None) -> None:
        """Makes room for `counts` new tokens in the sequences. Without `trees` they are chains."""
        if trees and (mode != "decode" or list(map(len, trees)) != list(counts)):
            raise ValueError("trees need decode mode, and ancestors for each new token")
        if mode == "decode" and max(counts) > MAX_DECODE_TOKENS:
            raise ValueError(f"decode mode takes {MAX_DECODE_TOKENS} tokens, not {max(counts)}")
        self.check_batch(counts)
        if not self.lengths:
            self.lengths, self._residual_starts = [0] * len(counts), [0] * len(counts)
        self._mode, self.counts, self.trees = mode, counts, trees
        self._ends = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        self._reserve()
        if not self._tables:
            return

        residual_starts = list(map(min, self._residual_starts, self.lengths))
        self._residual_starts = [
            max(start, end - self._residual_capacity)
            for start, end in zip(residual_starts, self._ends, strict=True)
        ]
        self._numbers = np.array([self.lengths, residual_starts], np.int32)[..., None]
        self._batches = {}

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
        """Runs `kernels.write_and_attend`, which documents the arguments, on one layer."""
        layer, batch = self.operands(index)
        return kernels.write_and_attend(
            layer, batch, self._mode, queries, keys, values, scale, sink_logits, writes, rope
        )

    def write(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Stores the new tokens without attending."""
        kernels.write(*self.operands(index), keys, values)

    def operands(self, index: int) -> tuple[Layer, Batch]:
        """One layer's pages and its tables for the current pass."""
        if (group := self._groups[index]) not in self._batches:
            self._batches[group] = self._batch(group)
        return self.layers[index], self._batches[group]

    def extent(self, index: int) -> Extent:
        """As `operands`, without sending anything to the device."""
        lengths, starts = self._numbers_of(group := self._groups[index])
        return Extent(self._tables[group].tensor, lengths, starts)

    def holding(self, index: int) -> Holding:
        table = self._tables[group := self._groups[index]]
        numbers = (table.oldest, group.held(self.lengths), group.held(self._residual_starts))
        firsts, ends, starts = np.array(numbers)[..., None]
        return Holding(table.tensor, firsts, ends, starts)

    def bookkeeping(self) -> Bookkeeping:
        """With each layer's rows, this is all that `allocate` needs to make the store again."""
        rows = len(self.lengths)
        tables = map(self._tables.get, self._groups)
        numbers = {
            "lengths": self.lengths,
            "origins": self.origins or [0] * rows,
            "residual_starts": self._residual_starts,
            "oldest": [table.oldest if table else [0] * rows for table in tables],
        }
        return {name: torch.tensor(x, device="cpu") for name, x in numbers.items()}

    def allocate(self, saved: Bookkeeping) -> None:
        """Gives an empty store the sequences of a `bookkeeping`, with pages yet to be filled."""
        self._ends, self.origins = saved["lengths"].tolist(), saved["origins"].tolist()
        self.lengths = [0] * len(self._ends)
        self._reserve()
        self.lengths, self._residual_starts = self._ends, saved["residual_starts"].tolist()
        for group, oldest in zip(self._groups, saved["oldest"].tolist(), strict=True):
            if table := self._tables.get(group):
                table.oldest = list(map(max, table.oldest, oldest))

    def commit(self, is_last_chunk: bool = True) -> None:
        self.lengths = self._ends
        if not self.trees:
            self._batches = {}

    def keep_paths(self, paths: Paths) -> None:
        """Keeps only these of the last pass's new tokens."""
        if not all(map(is_in_place, paths)):
            self._move_paths(paths)
        parts = zip(self.lengths, self.counts, paths, strict=True)
        self.truncate([length - count + len(path) for length, count, path in parts])

    def truncate(self, lengths: Sequence[int]) -> None:
        """Shortens the sequences. Tokens that the residual window has lost are read from pages."""
        if any(not 0 <= new <= old for new, old in zip(lengths, self.lengths, strict=True)):
            raise ValueError(f"cannot shorten sequences of {self.lengths} tokens to {lengths}")
        for group, table in self._tables.items():
            if min(lengths, default=group.skipped) < group.skipped:
                raise ValueError(f"cannot go back before {group.skipped} tokens: layers lack them")
            table.check_truncate(group.held(lengths))
        for group, table in self._tables.items():
            table.truncate(group.held(lengths))
        self.lengths, self.trees, self._batches = list(lengths), None, {}
        self._residual_starts = list(map(min, self._residual_starts, lengths))

    def select(self, sequences: Sequence[int]) -> None:
        """Keeps these sequences in this order. Repeated ones share pages until they differ."""
        if not sequences:
            raise ValueError("select at least one sequence")
        order = [range(len(self.lengths))[sequence] for sequence in sequences]
        self.lengths = [self.lengths[sequence] for sequence in order]
        self.origins = [self.origins[sequence] for sequence in order if self.origins]
        self._residual_starts = [self._residual_starts[sequence] for sequence in order]
        for table in self._tables.values():
            table.select(order)
        indices = {device: upload(order, device) for device in set(self.devices)}
        for layer, device in zip(self.layers, self.devices, strict=True):
            layer.select_residuals(indices[device])

    def _move_paths(self, paths: Paths) -> None:
        kernels.keep_paths([*map(self.operands, range(len(self.layers)))], paths)

    def _ancestors(self) -> list[int]:
        return [mask for tree in self.trees or () for mask in tree]

    def _batch(self, group: Group) -> Batch:
        counts, rows, masks = self.counts, len(self.counts), self._ancestors()
        shapes = (*[(rows, group.heads)] * 2, (rows + 1,), (rows,), (rows,), (len(masks),))
        mirror = Mirror(shapes, group.device)
        offsets = [0, *itertools.accumulate(counts)]
        places = [origin + group.skipped for origin in self.origins] or group.skipped
        numbers = (*self._numbers_of(group), offsets, range(rows), places, masks)
        for array, part in zip(mirror.arrays, numbers, strict=True):
            array[...] = part
        mirror.send()
        lengths, starts, firsts, residuals, origins, ancestors = mirror.tensors
        tables = (self._tables[group].tensor, lengths, firsts, starts, residuals)
        shift = origins if group.skipped or any(self.origins) else None
        known = (counts, any(self.lengths))
        return Batch(*tables, max(counts), shift, *known, ancestors=ancestors if masks else None)

    def _numbers_of(self, group: Group) -> np.ndarray:
        """The running pass's lengths and residual starts, `[2, sequences, 1]`."""
        return np.maximum(self._numbers - group.skipped, 0) if group.skipped else self._numbers

    def _drop_full_tables(self) -> None:
        """For a subclass that holds the full-attention layers' tokens in another way."""
        self._tables = {group: table for group, table in self._tables.items() if group.window}

    def _reserve(self) -> None:
        copies = {
            group: table.reserve(group.held(self.lengths), group.held(self._ends))
            for group, table in self._tables.items()
        }
        room = (len(self.lengths), *(table.pages for table in self._tables.values()))
        if room == self._room and not any(copies.values()):
            return
        for layer, group in zip(self.layers, self._groups, strict=True):
            table = self._tables.get(group)
            layer.grow(table.pages if table else 0, len(self.lengths))
            if pages := copies.get(group):
                layer.copy_pages(*pages)
        self._room = room


def held_bytes(specs: Sequence[LayerSpec], tokens: int) -> int:
    """`KVStore.nbytes` after one prompt of this length, computed on the meta device."""
    store = KVStore(specs, torch.device("meta"))
    store.begin([tokens], "prefill")
    return store.nbytes
