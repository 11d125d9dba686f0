"""Decoding on a GPU, where each engine has the card to itself.

The caches of two engines seldom fit it together, and its times are steady without taking turns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, DynamicLayer

from accel.hf.cache import CACHE_KEYWORD
from bench.core import devices, graphs
from bench.engines import static_cache
from bench.engines.decoding import Generating

# The activations of more tokens at once would not fit beside their cache.
MOST_PROMPT_TOKENS = 1 << 16
# torch.compile compiles in a graph's first step, and captures in its second.
WARM_UP_TOKENS = 4


class Measured(NamedTuple):
    """`seconds` has a step's time in each round. `in_graphs` is the share that were replays."""

    seconds: list[float]
    in_graphs: float
    kv_bytes: int


def room_for(context: int, tokens: int, rounds: int) -> int:
    """The positions that a prompt and `measure` take."""
    return context + 1 + (WARM_UP_TOKENS + 1) + rounds * (tokens + 1)


def measure(engine: Generating, tokens: int, rounds: int) -> Measured:
    engine.step_seconds(WARM_UP_TOKENS)
    with graphs.counting_replays() as replays:
        seconds = [engine.step_seconds(tokens) for _ in range(rounds)]
    return Measured(seconds, min(1.0, len(replays) / (rounds * tokens)), engine.kv_bytes())


def warmed_up(start: Callable[[], Generating], device: torch.device) -> Generating:
    """Reads the prompt twice, since the first time compiles kernels."""
    start()
    devices.free_memory(device)
    return start()


def peer(model: Any, ids: torch.Tensor, room: int | None = None) -> Generating:
    """Plain transformers after the prompts `ids` `[batch, tokens]`. `room` sizes a static cache."""
    started = devices.clock(ids.device)
    cache: Any = static_cache.new_cache(model, room) if room else None
    if len(ids) > 1 and ids.numel() > MOST_PROMPT_TOKENS and has_plain_layers(model):
        cache = DynamicCache(config=model.config) if cache is None else cache
        _read_by_row(model, ids[:, :-1], cache)
    engine = Generating(model, ids, cache, static_cache.OPTIONS if room else None)
    if cache is not None:
        engine.decode(1)
    engine.prompt_seconds = devices.clock(ids.device) - started
    return engine


def has_plain_layers(model: Any) -> bool:
    """Whether a cache holds every token's K and V and nothing else, so that it can be copied."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


@torch.no_grad()
def _read_by_row(model: Any, ids: torch.Tensor, cache: Any) -> None:
    rows = [model(row, use_cache=True, logits_to_keep=1)[CACHE_KEYWORD] for row in ids.split(1)]
    for index in range(len(rows[0].layers)):
        # Each layer is freed as it is copied.
        pairs = [(layer.keys, layer.values) for layer in (row.layers.pop(0) for row in rows)]
        cache.update(*map(torch.cat, zip(*pairs, strict=True)), index)
