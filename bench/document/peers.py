"""transformers and llama.cpp, each in its fastest setting.

A short trial picks that setting first, since all settings together would not fit in memory.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch

from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import BFLOAT16, FLOAT32, Candidate, load_peer, peer_loaders
from bench.core.results import Row
from bench.document.readers import LlamaCppResuming, Reader, Resuming
from bench.document.requests import Requests
from bench.engines import alone, llama_cpp, static_cache
from bench.engines.answering import Answerer, seconds_per_token
from bench.engines.static_cache import StaticAnswerer
from bench.speed.speculation import take_turns

LLAMA_CPP = f"llama.cpp {llama_cpp.F16}"
# Without drafts all tokens take the same time, so a few are enough.
PLAIN_TOKENS = 12
TRIAL_ROUNDS, TRIAL_TOKENS, TRIAL_LAYERS = 3, 6, 2
# What llama-cpp-python suggests for CPUs, and its default.
LOOKUPS = (2, 10)


def transformers(
    checkpoint: Checkpoint, float32: Reader, asked: Requests, progress: Progress
) -> tuple[dict[str, Resuming], list[Row]]:
    """The faster of float32 and bfloat16, and the rows of their comparison."""
    bfloat16 = float32.continued_by(load_peer(checkpoint, torch.bfloat16), asked.shared)
    engines = {
        name: Resuming(reader, Answerer(reader.model), PLAIN_TOKENS)
        for name, reader in ((FLOAT32, float32), (BFLOAT16, bfloat16))
    }
    batches = [asked.prompts[:1]] * TRIAL_ROUNDS
    answers = take_turns(engines, batches, TRIAL_TOKENS, "Choosing transformers' dtype", progress)
    best, rows = _winner(seconds_per_token(answers))
    return {best: engines[best]}, rows


def transformers_on_gpu(candidate: Candidate, asked: Requests, tokens: int) -> dict[str, Resuming]:
    """Eagerly and with a static cache, on one copy of the weights."""
    [(name, load)] = peer_loaders(candidate).items()
    reader = Reader.plain(model := load(), asked.shared)
    engines = {name: Resuming(reader, Answerer(model))}
    # Any other static cache reads the document again before each answer, which is not timed.
    prefix = reader.rewound if alone.has_plain_layers(model) else None
    name, batches = name + static_cache.SUFFIX, [[prompt] for prompt in asked.prompts]
    if static := StaticAnswerer.tried(name, model, batches, tokens, prefix):
        engines[name] = Resuming(reader, static)
    return engines


def fastest_llama_cpp(
    checkpoint: Checkpoint,
    asked: Requests,
    capacity: int,
    ends: frozenset[int],
    cleanup: ExitStack,
    progress: Progress,
) -> tuple[dict[str, LlamaCppResuming], list[Row]]:
    """F16 and Q8_0 weights, each with and without lookup, and the rows of the cache trial."""
    setting, rows = _cache_setting(checkpoint, asked.shared, progress)
    engines = {}
    for kind in (llama_cpp.F16, llama_cpp.Q8_0):
        name = f"llama.cpp {kind}"
        progress(f"Reading with {name}", 0, 1)
        weights = cleanup.enter_context(llama_cpp.engine_maker(checkpoint, kind))
        engine = weights.engine(setting, asked.shared, capacity)
        resuming = partial(LlamaCppResuming, engine, len(asked.shared), ends)
        engines[name] = resuming(max_tokens=PLAIN_TOKENS)
        engines |= {f"{name}, lookup of {count}": resuming(count) for count in LOOKUPS}
        progress(f"Reading with {name}", 1, 1)
    return engines, rows


def _cache_setting(
    checkpoint: Checkpoint, ids: list[int], progress: Progress
) -> tuple[str, list[Row]]:
    """Each setting needs its own prefill, so the trial runs only the first layers."""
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
    fastest = timing.fastest(seconds)
    rows: list[Row] = [
        {"setting": name, "over_the_fastest": timing.ratio(fastest, times)}
        for name, times in seconds.items()
    ]
    return next(name for name, times in seconds.items() if times is fastest), rows
