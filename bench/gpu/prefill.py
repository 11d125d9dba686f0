"""A prompt's time from end to end, on random weights, beside transformers' fastest attention."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from accel.config.kv import EXACT
from accel.hf.cache import CACHE_KEYWORD
from bench.core import devices, timing
from bench.core.results import Row
from bench.gpu import models, targets
from bench.gpu.stage import Stage
from quant.kernels.check import worst_error

FLASH, DEFAULT = "transformers, flash attention", "transformers, SDPA's own choice"
# The engine, the tokens that are cached already, and the prompt's. The first two are the target's.
CASES = [
    (FLASH, 0, 32768),
    ("int4", 0, 32768),
    ("int4", 28672, 4096),
    (DEFAULT, 0, 32768),
    (EXACT, 0, 32768),
    (EXACT, 28672, 4096),
]
TINY_DIVISOR = 512
# Reading the history in INT4 adds about 0.07.
PACKED_HISTORY_TOLERANCE = 0.25


def compare(stage: Stage) -> Iterator[Row]:
    """Every case ends on the same text, so all must give the first one's logits."""
    seconds: dict[tuple[str, int], list[float]] = {}
    model = loaded_as = expected = None
    for engine, *sizes in stage.in_time(CASES):
        history, tokens = (n // stage.pick(1, TINY_DIVISOR) for n in sizes)
        is_ours = engine not in (FLASH, DEFAULT)
        if engine != loaded_as:
            model, loaded_as = None, engine
            model = models.plain(stage)
            model = models.loaded(model, kv=engine) if is_ours else model
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if engine == FLASH else nullcontext():
            times, logits = _timed(model, is_ours, history, tokens, stage.pick(2, 1))
        seconds[engine, history], expected = times, logits if expected is None else expected
        error, is_packed = worst_error(logits, expected), history and engine != EXACT
        yield {
            "engine": f"accel {engine}" if is_ours else engine,
            "history": history,
            "tokens": tokens,
            "seconds": timing.spread(times),
            "time_over_flash": None if history else timing.ratio(times, seconds[FLASH, 0]),
            "error": error,
            "ok": error < (PACKED_HISTORY_TOLERANCE if is_packed else models.TOLERANCE),
        }
        if (engine, history) == ("int4", 0):
            yield targets.PREFILL.judged(stage, timing.ratio(times, seconds[FLASH, 0]))


@torch.no_grad()
def _timed(
    model: Any, is_ours: bool, history: int, tokens: int, rounds: int
) -> tuple[list[float], torch.Tensor]:
    """The seconds of each round after a warm-up, and the last logits `[vocabulary]`."""
    earlier, prompt = models.random_ids(model, 1, history + tokens).split([history, tokens], 1)
    cache, times = accel.new_cache(model) if is_ours else None, []

    def read(ids: torch.Tensor) -> Any:
        with cache.prefilling() if cache is not None else nullcontext():
            return model(ids, use_cache=True, logits_to_keep=1, **{CACHE_KEYWORD: cache}).logits

    if history:
        read(earlier)
    for _ in range(rounds + 1):
        started, logits = devices.clock(prompt.device), read(prompt)
        times.append(devices.clock(prompt.device) - started)
        if cache is not None:
            cache.crop(-tokens) if history else cache.reset()
    return times[1:], logits[0, 0]
