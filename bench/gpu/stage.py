"""Where a part of the check runs: on a GPU at full size, or rehearsed in Triton's interpreter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from bench.core import timing

# Enough that the cost of launching a graph and waiting for it is negligible.
STEPS_IN_A_GRAPH = 64

T = TypeVar("T")
Step = Callable[[], object]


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

    def graph_of(self, steps: Sequence[Step]) -> Step:
        """A graph that cycles through `steps`, each on its own copy of the data, and syncs."""

        def cycle() -> None:
            for index in range(self.pick(STEPS_IN_A_GRAPH, 1)):
                steps[index % len(steps)]()

        replay = self.captured(cycle)

        def run(kept_alive: object = steps) -> None:
            replay()
            self.synchronize()

        return run

    def microseconds(self, graphs: Mapping[str, Step], rounds: int) -> dict[str, list[float]]:
        """The time of one step in each round, for graphs from `graph_of`."""
        seconds = timing.interleave(graphs, self.pick(rounds, 1))
        steps = self.pick(STEPS_IN_A_GRAPH, 1)
        return {name: [1e6 * s / steps for s in times] for name, times in seconds.items()}
