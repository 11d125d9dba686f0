"""Keeps the indexes of a batch's long sequences, and attends through them. Both hosts use it."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from kvcache import kernels
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.sparse.index import KeyIndex, Scan
from kvcache.sparse.memory import NoRoomError
from kvcache.trees import Trees, chain, path_to


class Scanner:
    """A sequence gets its `indexes`, by layer, once it reaches the scan's start.

    Args:
        on_refusal: if given, a sequence whose indexes do not fit attends densely, and this is
            called with the reason. Otherwise `begin` raises a `NoRoomError`.
    """

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        scan: Scan,
        on_refusal: Callable[[str], object] | None = None,
    ) -> None:
        self._specs, self._scan, self._on_refusal = specs, scan, on_refusal
        self.indexes: dict[int, dict[int, KeyIndex]] = {}
        self._running: list[dict[int, KeyIndex]] = []
        self._lengths: Sequence[int] = ()
        self._counts: Sequence[int] = ()
        self._trees: Trees | None = None

    @property
    def nbytes(self) -> int:
        return sum(index.nbytes for layers in self.indexes.values() for index in layers.values())

    @property
    def is_dense(self) -> bool:
        """Whether no sequence of the running forward scans."""
        return not any(self._running)

    def forget(self, sequence: int) -> None:
        self.indexes.pop(sequence, None)

    def select(self, sequences: Sequence[int]) -> None:
        """Keeps these sequences, renumbered from 0. A repeated one gets a copy of its indexes."""
        self.indexes = {
            place: copy.deepcopy(layers) if sequence in sequences[:place] else layers
            for place, sequence in enumerate(sequences)
            if (layers := self.indexes.get(sequence))
        }

    def begin(
        self,
        sequences: Sequence[int],
        lengths: Sequence[int],
        counts: Sequence[int],
        other_bytes: int = 0,
        trees: Trees | None = None,
    ) -> None:
        """Starts a forward of `counts` tokens after `lengths`, which also needs `other_bytes`."""
        for sequence, length, count in zip(sequences, lengths, counts, strict=True):
            # A crop, or a forward that was never committed, may have left tokens behind.
            for index in self.indexes.get(sequence, {}).values():
                index.truncate(length)
            if length + count < self._scan.start or self.indexes.get(sequence) == {}:
                continue
            try:
                # Memory is committed only on write, so count what earlier sequences reserved.
                other_bytes += self._reserve(sequence, length + count, other_bytes)
            except NoRoomError as error:
                if not self._on_refusal:
                    raise
                self.indexes[sequence] = {}
                self._on_refusal(f"a request attends densely, since {error}")
        self._running = [self.indexes.get(sequence, {}) for sequence in sequences]
        self._lengths, self._counts, self._trees = lengths, counts, trees

    def attend(
        self, number: int, layer: Layer, batch: Batch, queries: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """As `kernels.attend`, in the model's layer `number`. Early tokens attend densely."""
        out, firsts = torch.empty_like(queries), itertools.accumulate(self._counts, initial=0)
        runs = zip(self._running, self._lengths, self._counts, firsts, strict=False)
        for sequence, (indexes, length, count, first) in enumerate(runs):
            tree = self._trees[sequence] if self._trees else chain(count)
            least = self._scan.start - 1 - length if indexes else count
            dense = max((k + 1 for k in range(count) if tree[k].bit_count() < least), default=0)
            single, early = batch.only(sequence, dense), slice(first, first + dense)
            if dense:
                masks = None if batch.ancestors is None else batch.ancestors[early]
                part = replace(single, ancestors=masks)
                out[early] = kernels.attend(layer, part, queries[early], scale)
            for k in (k for k in range(count) if tree[k].bit_count() >= least):
                slots, query = [length + token for token in path_to(tree, k)], queries[first + k]
                out[first + k] = _attend_one(layer, single, indexes[number], query, slots, scale)
        return out

    def _reserve(self, sequence: int, length: int, other_bytes: int) -> int:
        """Grows the sequence's indexes for `length` tokens, and returns the bytes added."""
        held = sum(index.region.nbytes for index in self.indexes.get(sequence, {}).values())
        if (wanted := self._scan.index_bytes(self._specs, length) - held) > 0:
            self._scan.memory.check_room(other_bytes + wanted)
        if sequence not in self.indexes:
            self.indexes[sequence] = self._scan.new_indexes(self._specs)
        for index in self.indexes[sequence].values() if wanted > 0 else ():
            index.reserve(length)
        return max(0, wanted)


def keys_at(layer: Layer, batch: Batch, positions: torch.Tensor) -> torch.Tensor:
    """A `KeyReader` for the one sequence of `batch`."""
    return kernels.read_keys(layer, batch, positions.repeat(layer.spec.heads, 1)).transpose(0, 1)


def _attend_one(
    layer: Layer, batch: Batch, index: KeyIndex, query: torch.Tensor, slots: list[int], scale: float
) -> torch.Tensor:
    """`slots` are those of the new tokens that lead up to the query's, and its own."""
    spec, queries = layer.spec, query.float().unflatten(0, (layer.spec.heads, -1))
    position, recent = slots[0] + len(slots) - 1, spec.format.recent
    chosen = index.choose(queries, position, partial(keys_at, layer, batch), slots)
    fresh = [*slots, slots[-1] + 1][-1 - recent] if recent < len(slots) else position + 1 - recent
    rows = kernels.read(layer, batch, chosen.flatten(1), fresh)
    places = torch.arange(len(rows), dtype=torch.int32, device=query.device).repeat(spec.heads)
    if (decode := spec.transform.keys.decode) is not None:
        queries = queries @ decode
    out = kernels.attend_chosen(rows.unflatten(2, (2, -1)), queries, places.view_as(chosen), scale)
    return spec.transform.values.restore_heads(out).flatten(0, 1)
