"""Keeps the sinks of cached prefixes after their request has given up its residual window."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager

import torch

from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.quantization.layout import Pages, Part

# Returns the context in which tensors are allocated.
Region = Callable[[], AbstractContextManager[object]]


class SinkBank:
    """An LRU cache of sinks' K and V, keyed by their tokens.

    A copy for every page that could start a sequence would add a quarter to an INT4 pool.

    Args:
        residuals: the K and V pages of all residual windows, by layer, request row and head.
        rows: the number of request rows.
        discardable: the context that allocates the copies. Call `clear` if they are discarded.
    """

    def __init__(
        self,
        residuals: Sequence[Pages],
        specs: Sequence[LayerSpec],
        rows: int,
        slots: int,
        discardable: Region,
    ) -> None:
        heads, fmt, device = specs[0].heads, specs[0].format, residuals[0].data.device
        self._residuals, self._stride, self.slots = residuals, heads * fmt.residual_pages, slots
        windows = torch.arange(len(specs) * rows * heads, device=device).view(-1, rows, heads)
        first_pages = windows[:, 0].flatten() * fmt.residual_pages
        positions = torch.arange(fmt.sinks, device=device)
        self._pages = (first_pages[:, None] + positions // PAGE_TOKENS).flatten()
        self._places = (positions % PAGE_TOKENS).repeat(len(first_pages))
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
        pages = self._pages + residual * self._stride
        return [part for kv in self._residuals for part in kv.token_parts(pages, self._places)]
