"""Where a part of the check runs: on a GPU at full size, or rehearsed in Triton's interpreter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    is_rehearsal: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.is_rehearsal else "cuda")

    @property
    def dtype(self) -> torch.dtype:
        """The interpreter computes bfloat16 wrongly."""
        return self.pick(torch.bfloat16, torch.float32)

    def pick(self, real: T, tiny: T) -> T:
        return tiny if self.is_rehearsal else real

    def synchronize(self) -> None:
        if not self.is_rehearsal:
            torch.cuda.synchronize()

    def captured(self, step: Callable[[], T]) -> Callable[[], T]:
        """`step` as a CUDA graph. It first runs once, to compile. A rehearsal captures nothing."""
        step()
        if self.is_rehearsal:
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()

        def replay() -> T:
            graph.replay()
            return result

        return replay
