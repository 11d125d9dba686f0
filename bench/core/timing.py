"""Timing on a noisy machine: contenders take turns, and ratios are taken within a round."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from accel.utils.progress import Progress, silent

# Runs a contender once, and gives the seconds that count.
Timer = Callable[[], float]


class Timed(NamedTuple):
    """A contender that is ready to run, and what its row shows beside its speed."""

    timer: Timer
    cells: dict[str, Any]


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    label: str = "",
    progress: Progress = silent,
) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one round of warm-up."""
    timers = {name: partial(seconds_of, run) for name, run in contenders.items()}
    return in_turns(timers, rounds, label, progress)


def in_turns(
    timers: Mapping[str, Timer],
    rounds: int,
    label: str = "",
    progress: Progress = silent,
) -> dict[str, list[float]]:
    """As `interleave`, for contenders that time themselves."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds + 1):
        # Alternate the order, so that no contender always runs after the same one.
        for name in names[:: -1 if index % 2 else 1]:
            times[name].append(timers[name]())
        progress(label, index, rounds)
    return {name: values[1:] for name, values in times.items()}


def seconds_of(run: Callable[[], object]) -> float:
    """By the host's clock, which does not wait for a GPU."""
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def fastest(seconds: Mapping[str, list[float]], prefix: str = "") -> list[float]:
    """The times of the fastest contender whose name starts with `prefix`."""
    return min((s for name, s in seconds.items() if name.startswith(prefix)), key=statistics.median)


def winner(seconds: Mapping[str, list[float]]) -> tuple[str, list[dict[str, Any]]]:
    """The fastest of a peer's settings, and a row for each."""
    best = fastest(seconds)
    rows = [{"setting": name, "over_the_fastest": ratio(best, x)} for name, x in seconds.items()]
    return next(name for name, times in seconds.items() if times is best), rows
