"""How long work reports its progress without printing."""

from collections.abc import Callable

# Called with what is being done, the steps finished, and the steps in all.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    pass
