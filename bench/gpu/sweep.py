"""Finds each tuning entry's fastest configuration among the correct ones that do not spill."""

import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial

import torch

from bench.core import timing
from bench.core.results import Row
from bench.gpu import compiling, shipped
from bench.gpu.stage import Stage
from bench.kernels import operators
from kvcache.kernels.gpu import tuning
from kvcache.kernels.gpu.tuning import Config
from quant import native
from quant.kernels import backends
from quant.kernels.check import worst_error

# Batch and cached tokens. A configuration's score is the geometric mean of its times.
CASES = [(8, 32768), (1, 32768)]
# Rows, warps and axis, by the kind of entry; then tokens and stages.
SHAPES = {
    "step": [(8, 1, 0), (8, 2, 0), (8, 4, 0)],
    "block": [(16, 1, 1), (16, 2, 0), (32, 1, 1), (64, 4, 1)],
    "prefill": [(64, 4, 1), (128, 4, 1), (128, 8, 1)],
}
TILES = [(64, 5), (32, 5), (64, 3), (32, 7)]
PROGRAMS = [1, 2, 4, 8, 12, 16]
FINALISTS = 4
TOLERANCE = 0.05


def sweep(stage: Stage, keys: Sequence[str]) -> Iterator[Row]:
    """The row of an entry's winner has `is_best`."""
    count = stage.pick(min(16, os.cpu_count() or 1), 1)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as workers:
        for key in keys[: stage.pick(None, 1)]:
            current = tuning.config_for(tuning.chip_of(stage.device), key)
            tried, sound = _candidates(key, current)[: stage.pick(None, 2)], []
            # Compiling takes most of the time, and workers leave its results in Triton's cache.
            faults = workers.map(partial(_fault, stage, key), tried)
            for config, (is_wrong, reason) in zip(tried, faults, strict=True):
                if reason:
                    yield {"entry": key, **asdict(config), "refused": reason, "ok": not is_wrong}
                else:
                    sound.append(config)
            yield from _compare(stage, key, sound)


def _candidates(key: str, current: Config) -> list[Config]:
    fmt, _, _ = shipped.parse(key)
    routes = tuning.ROUTES if fmt.keys.bits <= 8 else ("float",)
    grid = itertools.product(routes, SHAPES[key.rpartition("/")[2]], TILES)
    others = [
        Config(route, rows, warps, *tile, 8 // warps, axis)
        for route, (rows, warps, axis), tile in grid
    ]
    return list(dict.fromkeys([current, *others]))


def _fault(stage: Stage, key: str, config: Config) -> tuple[bool, str | None]:
    """Whether the configuration is wrong, and why it cannot be shipped."""
    fmt, dim, count = shipped.parse(key)
    if not stage.is_rehearsal:
        major, minor = torch.cuda.get_device_capability()
        launch = shipped.decode_step(fmt, dim, count, config)["attend_in_splits"]
        if reason := compiling.unfit_reason(launch, 10 * major + minor):
            return False, reason
    with stage.device, backends.use_triton(**asdict(config)):
        (step,) = _steps(stage, key, 2, 1000, cold_bytes=1)
        actual = step()
        with native.use_backend(native.REFERENCE):
            error = worst_error(actual, step())
    return (False, None) if error < TOLERANCE else (True, f"its error is {error:.2g}")


def _compare(stage: Stage, key: str, configs: list[Config]) -> Iterator[Row]:
    cold = stage.pick(operators.COLD_BYTES, 1)
    cases = [_steps(stage, key, *case, cold) for case in stage.pick(CASES, CASES[:1])]

    def scores(tried: list[Config], rounds: int) -> list[tuple[Config, dict[str, float]]]:
        times = []
        for steps in cases:
            graphs = {}
            for config in tried:
                with backends.use_triton(**asdict(config)):
                    graphs[str(config)] = stage.graph_of(steps)
            times.append(stage.microseconds(graphs, rounds).values())
        means = [
            timing.spread(list(map(statistics.geometric_mean, zip(*by_case, strict=True))))
            for by_case in zip(*times, strict=True)
        ]
        return sorted(zip(tried, means, strict=True), key=lambda pair: pair[1]["median"])

    screened = scores(configs, 3)
    best = [config for config, _ in screened[: stage.pick(FINALISTS, 1)]]
    tuned = scores([replace(c, programs=n) for c in best for n in stage.pick(PROGRAMS, [1])], 3)
    for place, (config, score) in enumerate(tuned + screened):
        yield {"entry": key, **asdict(config), "microseconds": score, "is_best": place == 0}


def _steps(
    stage: Stage, key: str, batch: int, tokens: int, cold_bytes: int
) -> list[Callable[[], torch.Tensor]]:
    fmt, dim, count = shipped.parse(key)
    batch, tokens, heads = stage.pick((batch, tokens, operators.KV_HEADS), (1, 200, 1))
    return operators.attention_steps(fmt, tokens, batch, count, cold_bytes, heads, dim)
