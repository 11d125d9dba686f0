"""Lends a `generate`'s cache to the drafters that use it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from accel.errors import explained, warn
from accel.hf.cache import PagedCache
from accel.hf.own_layers import are_untouched
from accel.hf.runtime import Runtime
from accel.runtime.lent_pages import LentPages
from drafters.control.controller import Controller
from drafters.self_drafting.target import Borrower, no_pages
from kvcache.sparse.memory import NoRoomError


@contextmanager
def lending(
    controller: Controller, runtime: Runtime, cache: PagedCache, starts: Callable[[], Sequence[int]]
) -> Iterator[None]:
    """`starts` gives the position of each row's next token."""
    is_whole = functools.cache(functools.partial(are_untouched, runtime))
    is_trusting = controller.is_trusting

    def open_pages(rows: Sequence[int], room: Sequence[int] | None) -> LentPages | None:
        if (room or is_trusting) and not is_whole():
            return _go_without("an adapter or a hook has changed the model's layers")
        store, wanted = cache.store, dict(zip(rows, room or [1] * len(rows), strict=True))
        if store.is_dense:
            with explained("the cache has no room", NoRoomError):
                store.begin([wanted.get(row, 0) for row in range(len(store.lengths))], "decode")
        if not store.is_dense:
            return _go_without("the scan has started")
        positions = starts()
        return LentPages(store.operands, rows, [positions[row] for row in rows])

    borrowers = [x for x in controller.drafters.values() if isinstance(x, Borrower)]
    for drafter in borrowers:
        drafter.open_pages = open_pages
    try:
        yield
    finally:
        # In a cycle of references, the cache would wait for the garbage collector.
        for drafter in borrowers:
            drafter.open_pages = no_pages


def _go_without(reason: str) -> LentPages | None:
    warn(f"only n-grams draft, since {reason}")
    return None
