"""Progress reports for a loop."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from accel.utils.progress import Progress

T = TypeVar("T")


def tracked(items: Collection[T], label: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items):
        progress(label, done, len(items))
        yield item
    progress(label, len(items), len(items))
