"""Keeps the sinks of cached prefixes after their request has given up its residual window."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from kvcache.pool.group import LayerGroup, Region
from kvcache.quantization.layout import Part


class SinkBank:
    """An LRU cache of sinks' K and V, keyed by their tokens.

    A copy for every page that could start a sequence would add a quarter to an INT4 pool.

    Args:
        discardable: the context that allocates the copies. Call `clear` if they are discarded.
    """

    def __init__(self, groups: Sequence[LayerGroup], slots: int, discardable: Region) -> None:
        self._groups, self.slots = groups, slots
        one_set = [view[index] for view, index in self._parts(0)]
        with discardable():
            self._copies = [part.new_empty(slots, *part.shape) for part in one_set]
        self._slot_of: OrderedDict[Hashable, int] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies)

    @property
    def is_full(self) -> bool:
        return len(self._slot_of) == self.slots

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slot_of

    def save(self, key: Hashable, residual: int) -> None:
        if key not in self._slot_of:
            slot = self._slot_of.popitem(last=False)[1] if self.is_full else len(self._slot_of)
            for copy, (view, index) in zip(self._copies, self._parts(residual), strict=True):
                copy[slot] = view[index]
            self._slot_of[key] = slot
        self._slot_of.move_to_end(key)

    def load(self, key: Hashable, residual: int) -> None:
        self._slot_of.move_to_end(key)
        for copy, (view, index) in zip(self._copies, self._parts(residual), strict=True):
            view[index] = copy[self._slot_of[key]]

    def clear(self) -> None:
        self._slot_of.clear()

    def _parts(self, residual: int) -> list[Part]:
        return [part for group in self._groups for part in group.sinks_of(residual)]
