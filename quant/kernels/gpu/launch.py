"""A planned launch, which can be run or only compiled."""

from typing import Any, NamedTuple


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def all_options(self) -> dict[str, Any]:
        # Triton 3.9 warns unless this is chosen, and will then stop fusing multiply-adds.
        return {"enable_fp_fusion": True} | self.options

    def run(self) -> None:
        if all(self.grid):
            self.kernel[self.grid](*self.arguments, **self.all_options)
