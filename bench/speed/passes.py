"""The time of one forward pass on a CPU: of a whole prompt, and of a few tokens after one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from accel.compression.weights.calibration import compute_dtype
from accel.hf.cache import CACHE_KEYWORD
from bench.core import devices, log_probs, timing
from bench.core.candidates import load_peer
from bench.core.log_probs import Passage
from bench.core.results import Row, Section
from bench.core.timing import Timed, Timer
from bench.engines.decoding import Generating
from bench.engines.llama_cpp.engine import Library
from bench.speed.decoding import speed_rows
from bench.speed.lineup import Lineup

# One pass is too short to time alone.
PASSES_PER_ROUND = 4


def prefill(lineup: Lineup, tokens: int) -> Section:
    """From an empty cache to the logits of the first new token."""
    ids, models = lineup.prompts(1, tokens), dict(lineup.models)
    if lineup.with_transformers:
        dtype = compute_dtype(devices.CPU)
        name = f"transformers {str(dtype).removeprefix('torch.')}"
        models = {name: load_peer(lineup.checkpoint, dtype)} | models
    engines = {
        name: Timed(partial(timing.seconds_of, partial(Generating, model, ids)), {})
        for name, model in models.items()
    }
    with ExitStack() as stack:
        if lineup.peers:
            engines |= lineup.peers.prefill(stack.enter_context(Library()), ids[0].tolist())
        timers = {name: engine.timer for name, engine in engines.items()}
        seconds = timing.in_turns(timers, lineup.rounds, "Reading the prompt", lineup.progress)
    rows = [row | engines[row["engine"]].cells for row in speed_rows(seconds, tokens)]
    title = f"A prompt of {tokens:,} tokens: median (lowest–highest) of {lineup.rounds} rounds"
    return Section("prefill", title, lineup.described(rows))


def passes(lineup: Lineup, context: int, widths: Sequence[int]) -> Section:
    """As when a draft is verified, a pass gives the logits of all its tokens."""
    widths = sorted({1, *widths})
    ids, timers = lineup.prompts(1, context + widths[-1])[0], dict[str, Timer]()
    for name, model in lineup.models.items():
        cache = log_probs.prefilled(model, Passage(ids, context))
        for width in widths:
            run = partial(_forward, model, Passage(ids[: context + width], context), cache)
            timers[f"{width} {name}"] = partial(_mean_seconds, run, partial(cache.crop, -width))
    seconds = timing.in_turns(timers, lineup.rounds, "Timing passes", lineup.progress)
    rows: list[Row] = [
        {
            "engine": name,
            "tokens": width,
            "milliseconds": timing.spread([1000 * s for s in seconds[f"{width} {name}"]]),
            "over_one_token": timing.ratio(seconds[f"{width} {name}"], seconds[f"1 {name}"]),
        }
        for name in lineup.models
        for width in widths
    ]
    title = (
        f"The time of a pass after {context:,} tokens: "
        f"median (lowest–highest) of {lineup.rounds} rounds"
    )
    return Section("passes", title, rows)


@torch.no_grad()
def _forward(model: Any, passage: Passage, cache: Any) -> None:
    model(**passage.inputs(passage.history, len(passage.ids), model), **{CACHE_KEYWORD: cache})


def _mean_seconds(run: Callable[[], None], undo: Callable[[], None]) -> float:
    seconds = 0.0
    for _ in range(PASSES_PER_ROUND):
        seconds += timing.seconds_of(run)
        undo()
    return seconds / PASSES_PER_ROUND
