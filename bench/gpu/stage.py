"""Where a part of the check runs, and for how long: on a GPU, or rehearsed at tiny sizes."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from bench.core import graphs, timing
from bench.core.results import Row

T = TypeVar("T")


class OutOfTimeError(Exception):
    """A part has stopped with cases left."""


@dataclass(frozen=True)
class Stage:
    """The part's process is killed at `deadline`, on `time.monotonic`.

    Attributes:
        earlier: the rows of an earlier run, for a part that goes on from them.
    """

    is_rehearsal: bool
    deadline: float = math.inf
    earlier: Sequence[Row] = ()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.is_rehearsal else "cuda")

    @property
    def dtype(self) -> torch.dtype:
        """The interpreter computes bfloat16 wrongly."""
        return self.pick(torch.bfloat16, torch.float32)

    def pick(self, real: T, tiny: T) -> T:
        return tiny if self.is_rehearsal else real

    def in_time(self, cases: Iterable[T]) -> Iterator[T]:
        """Yields each case while there is time for a usual one, or else stops the part.

        The first one compiles kernels that the others share, so it counts for half.
        """
        seconds: list[float] = []
        for case in cases:
            if (started := time.monotonic()) + statistics.median_low(
                seconds or [0]
            ) > self.deadline:
                raise OutOfTimeError
            yield case
            seconds.append((time.monotonic() - started) * (1 if seconds else 0.5))

    def captured(self, step: Callable[[], T]) -> Callable[[], T]:
        return graphs.captured(step, self.device)

    def graph_of(self, steps: Sequence[graphs.Step]) -> Callable[[], float]:
        return graphs.timer(steps, self.device)

    def microseconds(
        self, timers: Mapping[str, Callable[[], float]], rounds: int
    ) -> dict[str, list[float]]:
        """The time of one step in each round, for the results of `graph_of`."""
        return timing.in_turns(timers, self.pick(rounds, 1))
