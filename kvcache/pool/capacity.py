"""Divides a memory budget among pages, residual windows and the sinks of cached prefixes."""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import PAGE_TOKENS

RESIDUAL_SHARE = 0.15
# Chats mostly start alike, so few sets of sinks are needed. These cost 0.7% of an INT4 pool.
PAGES_PER_SINK_SLOT = 32
MIN_SINK_SLOTS = 16
# A cached prefix needs window pages for its last tokens only.
CACHED_WINDOW_SHARE = 1 / 16


@dataclass(frozen=True)
class Capacity:
    """What a server can allocate. The pool also holds page 0 and row 0, for padding."""

    pages: int
    requests: int
    sink_slots: int
    window_pages: int = 0

    @property
    def tokens(self) -> int:
        return self.pages * PAGE_TOKENS


@dataclass(frozen=True)
class Windows:
    """The layers whose pages the server frees as they leave the window, and how many they need.

    Attributes:
        per_request, prefill: the pages that a running request holds, and that prefills add.
        share: their pages for each page of the other layers, if the user has chosen that.
        fewest: with fewer pages, the server would never admit a request that fills a window.
    """

    layers: Collection[int] = ()
    per_request: int = 0
    prefill: int = 0
    share: float | None = None
    fewest: int = 0

    def pages_beside(self, pages: int, requests: int) -> int:
        if not self.layers:
            return 0
        if self.share is not None:
            return max(self.fewest, int(self.share * pages))
        running = requests * self.per_request + self.prefill
        return max(self.fewest, min(pages, running + int(CACHED_WINDOW_SHARE * pages)))


NO_WINDOWS = Windows()


def groups_of(specs: Sequence[LayerSpec], windowed: Collection[int]) -> list[list[int]]:
    """The indices of the layers that can share a page table and a buffer of residual windows."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, spec in enumerate(specs):
        shape = (spec.heads, spec.dim, spec.value_dim, spec.is_latent, spec.window is None)
        groups.setdefault((*shape, index in windowed), []).append(index)
    return list(groups.values())


class Sizer:
    """Counts every byte of a `SharedPool` whose tables have this many columns.

    `extras` are additional bytes per page and per request.
    """

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        columns: int,
        keeps_prefixes: bool,
        extras: tuple[int, int] = (0, 0),
        windows: Windows = NO_WINDOWS,
    ) -> None:
        self._windows = windows
        self._window_page = sum(specs[index].page_bytes for index in windows.layers)
        self._page = sum(spec.page_bytes for spec in specs) - self._window_page + extras[0]
        residuals = sum(s.format.residual_pages * s.residual_row_bytes for s in specs)
        self._residual = residuals * PAGE_TOKENS
        self._sinks = sum(s.format.sinks * s.residual_row_bytes for s in specs) * keeps_prefixes
        # A row's int32 entries in each `Batch`, and its residual window's start between batches.
        heads = sum(specs[members[0]].heads for members in groups_of(specs, windows.layers))
        self._tables = 4 * (heads * (columns + 3) + 2) + extras[1]

    def residual_bytes(self, capacity: Capacity) -> int:
        return (capacity.requests + 1) * self._residual

    def requests_within(self, budget: int, max_pages: int | None, pages: int) -> int:
        """How many requests of this many pages fit, each with its residual window."""
        windows = min(pages, self._windows.per_request) * self._window_page
        count = budget // (pages * self._page + windows + self._residual + self._tables)
        return count if max_pages is None else min(count, max_pages // pages)

    def held_bytes(self, capacity: Capacity) -> int:
        pages = (capacity.pages + 1) * self._page + capacity.sink_slots * self._sinks
        pages += (capacity.window_pages + 1) * self._window_page
        return pages + self.residual_bytes(capacity) + (capacity.requests + 1) * self._tables + 4

    def fit(self, budget: int, max_pages: int | None, requests: range) -> Capacity:
        """The capacity with the most pages that fits the budget. It may have none.

        Args:
            requests: the allowed numbers of requests. It takes the highest whose residual windows
                stay within `RESIDUAL_SHARE` of the pool, or else the lowest.
        """

        def with_most_pages(count: int) -> Capacity:
            limit = budget // (self._page or self._window_page) if max_pages is None else max_pages
            too_many = bisect.bisect_right(
                range(limit + 1), budget, key=lambda n: self.held_bytes(self._capacity(n, count))
            )
            return self._capacity(max(0, too_many - 1), count)

        def residual_share(count: int) -> float:
            capacity = with_most_pages(count)
            # A running request holds at least one page.
            is_idle = count > capacity.pages
            return 1 if is_idle else self.residual_bytes(capacity) / self.held_bytes(capacity)

        allowed = bisect.bisect_right(requests, RESIDUAL_SHARE, key=residual_share)
        return with_most_pages(requests[max(0, allowed - 1)])

    def _capacity(self, pages: int, requests: int) -> Capacity:
        slots = max(MIN_SINK_SLOTS, pages // PAGES_PER_SINK_SLOT) if self._sinks else 0
        return Capacity(pages, requests, slots, self._windows.pages_beside(pages, requests))
