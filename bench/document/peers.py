"""transformers and llama.cpp, each in its fastest setting.

A short race picks that setting first, since all of them together would not fit in memory.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch

from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import BFLOAT16, FLOAT32, load_peer
from bench.core.results import Row
from bench.document.readers import LlamaCppResuming, Reader, Resuming
from bench.document.requests import Requests
from bench.engines import llama_cpp
from bench.engines.answering import Answerer
from bench.speed.speculation import take_turns

LLAMA_CPP = f"llama.cpp {llama_cpp.F16}"
# Without drafts every token takes as long as the last, so a few give the speed.
PLAIN_TOKENS = 12
TRIAL_ROUNDS, TRIAL_TOKENS, TRIAL_LAYERS = 3, 6, 2
# What llama-cpp-python suggests for CPUs, and its default.
LOOKUPS = (2, 10)


def transformers(
    checkpoint: Checkpoint, wide: Reader, asked: Requests, progress: Progress
) -> tuple[dict[str, Resuming], list[Row]]:
    """The faster of `wide`, which is float32, and bfloat16, with the rows of their race."""
    narrow = wide.continued_by(load_peer(checkpoint, torch.bfloat16), asked.shared)
    ways = {
        name: Resuming(reader, Answerer(reader.model), PLAIN_TOKENS)
        for name, reader in ((FLOAT32, wide), (BFLOAT16, narrow))
    }
    batches = [asked.prompts[:1]] * TRIAL_ROUNDS
    answers = take_turns(ways, batches, TRIAL_TOKENS, "Choosing transformers' dtype", progress)
    best, rows = _winner({n: [a.seconds_per_token for a in own] for n, own in answers.items()})
    return {best: ways[best]}, rows


def fastest_llama_cpp(
    checkpoint: Checkpoint,
    asked: Requests,
    capacity: int,
    ends: frozenset[int],
    cleanup: ExitStack,
    progress: Progress,
) -> tuple[dict[str, LlamaCppResuming], list[Row]]:
    """F16 and Q8_0 weights, each with and without lookup, and the rows of the caches' race."""
    setting, rows = _cache_setting(checkpoint, asked.shared, progress)
    ways = {}
    for kind in (llama_cpp.F16, llama_cpp.Q8_0):
        name = f"llama.cpp {kind}"
        progress(f"Reading with {name}", 0, 1)
        weights = cleanup.enter_context(llama_cpp.engine_maker(checkpoint, kind))
        engine = weights.engine(setting, asked.shared, capacity)
        way = partial(LlamaCppResuming, engine, len(asked.shared), ends)
        ways[name] = way(most=PLAIN_TOKENS)
        ways |= {f"{name}, lookup of {count}": way(count) for count in LOOKUPS}
        progress(f"Reading with {name}", 1, 1)
    return ways, rows


def _cache_setting(
    checkpoint: Checkpoint, ids: list[int], progress: Progress
) -> tuple[str, list[Row]]:
    """Each setting must read the document for itself, so they race on the first layers alone."""
    label, capacity = "Choosing llama.cpp's cache", len(ids) + TRIAL_TOKENS * (5 * TRIAL_ROUNDS + 1)
    progress(label, 0, 1)
    with llama_cpp.engine_maker(checkpoint, layers=TRIAL_LAYERS) as weights:
        steps = {
            setting: partial(weights.engine(setting, ids, capacity).decode, TRIAL_TOKENS)
            for setting in llama_cpp.CACHE_SETTINGS
        }
        seconds = timing.interleave(steps, 5 * TRIAL_ROUNDS, label, progress)
    best, rows = _winner(seconds)
    return best, [row | {"setting": f"llama.cpp, {row['setting']}"} for row in rows]


def _winner(seconds: Mapping[str, list[float]]) -> tuple[str, list[Row]]:
    fastest = timing.fastest(seconds, "")
    rows: list[Row] = [
        {"setting": name, "over_the_fastest": timing.ratio(fastest, own)}
        for name, own in seconds.items()
    ]
    return next(name for name, own in seconds.items() if own is fastest), rows
