"""The callback through which long-running work reports its progress."""

from collections.abc import Callable

# Called with a label, the finished steps and the total steps.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    pass


def counter(progress: Progress, label: str, total: int) -> Callable[[float], None]:
    """Takes the amounts that are done, one after another."""
    done = 0.0

    def add(amount: float) -> None:
        nonlocal done
        done += amount
        progress(label, min(total, round(done)), total)

    return add
