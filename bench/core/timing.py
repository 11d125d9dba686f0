"""Timing on a noisy machine: contenders take turns, and ratios are taken within a round."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from accel.utils.progress import Progress, silent


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    label: str = "",
    progress: Progress = silent,
) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one round of warm-up."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds + 1):
        # Alternate the order, so that no contender always runs after the same one.
        for name in names[:: -1 if index % 2 else 1]:
            started = time.perf_counter()
            contenders[name]()
            seconds[name].append(time.perf_counter() - started)
        progress(label, index, rounds)
    return {name: times[1:] for name, times in seconds.items()}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def fastest(seconds: Mapping[str, list[float]], prefix: str = "") -> list[float]:
    """The times of the fastest contender whose name starts with `prefix`."""
    return min((s for name, s in seconds.items() if name.startswith(prefix)), key=statistics.median)
