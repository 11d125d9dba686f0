"""The callback through which long-running work reports its progress."""

from collections.abc import Callable

# Called with a label, the finished steps and the total steps.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    pass
