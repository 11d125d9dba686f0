"""A planned launch, which can be run or only compiled."""

from typing import Any, NamedTuple

import torch


class Launch(NamedTuple):
    """The first argument is a tensor, on the device that runs the kernel."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def all_options(self) -> dict[str, Any]:
        # Triton 3.9 warns unless this is chosen, and will then stop fusing multiply-adds.
        return {"enable_fp_fusion": True} | self.options

    def run(self) -> None:
        if not all(self.grid):
            return
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(self.arguments[0]):
            self.kernel[self.grid](*self.arguments, **self.all_options)
