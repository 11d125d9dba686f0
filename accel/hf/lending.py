"""Lends a `generate`'s cache to the drafters that use it."""

import functools
import weakref
from collections.abc import Callable, Sequence

from accel.errors import warn
from accel.hf.cache import PagedCache
from accel.hf.own_layers import are_untouched
from accel.hf.runtime import Runtime
from accel.runtime.lent_pages import LentPages
from drafters.control.controller import Controller
from drafters.self_drafting.target import Borrower


def lend_pages(
    controller: Controller, runtime: Runtime, cache: PagedCache, starts: Callable[[], Sequence[int]]
) -> None:
    """`starts` is a method that gives the position of each row's next token."""
    # In a cycle, the cache would wait for the garbage collector.
    weak_starts = weakref.WeakMethod(starts)
    is_whole = functools.cache(functools.partial(are_untouched, runtime))
    is_trusting = controller.is_trusting

    def open_pages(rows: Sequence[int], room: Sequence[int] | None) -> LentPages | None:
        if (room or is_trusting) and not is_whole():
            return _go_without("an adapter or a hook has changed the model's layers")
        store, wanted = cache.store, dict(zip(rows, room or [1] * len(rows), strict=True))
        if store.is_dense:
            store.begin([wanted.get(row, 0) for row in range(len(store.lengths))], "decode")
        if not store.is_dense:
            return _go_without("the scan has started")
        positions = (weak_starts() or list)()
        return LentPages(store.operands, rows, [positions[row] for row in rows])

    for drafter in controller.drafters.values():
        if isinstance(drafter, Borrower):
            drafter.open_pages = open_pages


def _go_without(reason: str) -> LentPages | None:
    warn(f"only n-grams draft, since {reason}")
    return None
