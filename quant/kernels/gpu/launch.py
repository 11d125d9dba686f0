"""A planned launch, which can be run or only compiled."""

from typing import Any, NamedTuple


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        if all(self.grid):
            self.kernel[self.grid](*self.arguments, **self.options)
