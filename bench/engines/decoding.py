"""A prefilled model that decodes on request, through its ordinary `generate`."""

from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from accel.hf.cache import CACHE_KEYWORD
from accel.probe.anatomy import states_of
from bench.core import devices, timing
from bench.engines.stopwatch import Stopwatch


class Generating:
    """A transformers model, plain or from accel.

    Args:
        ids: `[batch, tokens]`.
        cache: one that already holds all but the last token. Without it, `ids` are prefilled.
        options: for `generate`.
    """

    def __init__(
        self,
        model: Any,
        ids: torch.Tensor,
        cache: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.ids, self.cache, self._options = model, ids, cache, options or {}
        self.prompt_seconds: float | None = None
        if cache is None:
            started = devices.clock(ids.device)
            self.decode(1)
            self.prompt_seconds = devices.clock(ids.device) - started

    def decode(self, tokens: int, **options: Any) -> None:
        """Runs `tokens` greedy decode steps."""
        output = self.model.generate(
            self.ids,
            attention_mask=torch.ones_like(self.ids),
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            **{CACHE_KEYWORD: self.cache} | self._options | options,
        )
        self.ids, self.cache = output.sequences, output[CACHE_KEYWORD]

    def step_seconds(self, tokens: int) -> float:
        """The mean time of `tokens` steps.

        A GPU runs one more before them, since transformers never replays a graph for the first
        step of a `generate`, and setting one up takes as long as several steps.
        """
        if not self.ids.is_cuda:
            return timing.seconds_of(lambda: self.decode(tokens)) / tokens
        self.decode(tokens + 1, streamer=(watch := Stopwatch(self.ids.device)))
        return watch.seconds / tokens

    def kv_bytes(self) -> int:
        return cache_bytes(self.cache)

    def continued_by(self, model: Any) -> "Generating":
        cache = cast_cache(self.cache, model)
        return Generating(model, self.ids[:, :-1] if cache is None else self.ids, cache)


def cache_bytes(cache: Any) -> int:
    if hasattr(cache, "nbytes"):
        return int(cache.nbytes)
    held = [vars(layer).get(name) for layer in cache.layers for name in ("keys", "values")]
    held += [state for layer in cache.layers for state in states_of(layer)]
    return sum(tensor.nbytes for tensor in held if tensor is not None)


def cast_cache(cache: Any, model: Any) -> DynamicCache | None:
    """A copy of `cache` in a plain `model`'s dtype, or None unless all layers are full attention.

    A CPU without bfloat16 units takes minutes over a long prompt, and the time to decode does
    not depend on which model filled the cache.
    """
    if any(type(layer) is not DynamicLayer for layer in cache.layers):
        return None
    cast = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        cast.update(layer.keys.to(model.dtype), layer.values.to(model.dtype), index)
    return cast
