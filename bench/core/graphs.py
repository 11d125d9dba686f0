"""Timing kernels in CUDA graphs, where a launch costs the host nothing. A CPU just runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch

from accel.hf.graphs import capture
from bench.core import timing

# Enough that the gap between two replays is negligible.
STEPS_IN_A_GRAPH = 64

T = TypeVar("T")
Step = Callable[[], object]


def captured(step: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """`step` as a graph. It first runs once, to compile."""
    step()
    if device.type != "cuda":
        return step
    graph, result = capture.captured(step)

    # A graph holds addresses, and only `step` keeps what lies there alive.
    def replay(kept_alive: object = step) -> T:
        graph.replay()
        return result

    return replay


def timer(steps: Sequence[Step], device: torch.device) -> Callable[[], float]:
    """Each call gives one step's microseconds. Each of `steps` has its own copy of the data."""
    repeats = -(-STEPS_IN_A_GRAPH // len(steps)) if device.type == "cuda" else 1
    count = repeats * len(steps)

    def cycle() -> None:
        for step in [*steps] * repeats:
            step()

    replay = captured(cycle, device)
    if device.type != "cuda":
        return lambda: 1e6 * timing.seconds_of(replay) / count

    def microseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU is busy with the first replay while the host launches the timed one.
        replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end)) / count

    return microseconds


@contextmanager
def counting_replays() -> Iterator[list[None]]:
    """Yields a list that grows with each replay of any graph, torch.compile's included."""
    replays, replay = list[None](), torch.cuda.CUDAGraph.replay

    def counted(graph: Any) -> None:
        replays.append(None)
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        yield replays
