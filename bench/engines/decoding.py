"""A prefilled model that decodes on request, through its ordinary `generate`."""

import time
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from accel.hf.cache import CACHE_KEYWORD
from accel.probe.anatomy import states_of


class Generating:
    """A transformers model, plain or from accel.

    Args:
        ids: `[batch, tokens]`.
        cache: one that already holds all but the last token. Without it, `ids` are prefilled.
    """

    def __init__(self, model: Any, ids: torch.Tensor, cache: Any = None) -> None:
        self.model, self.ids, self.cache = model, ids, cache
        self.prompt_seconds: float | None = None
        if cache is None:
            started = time.perf_counter()
            self.decode(1)
            self.prompt_seconds = time.perf_counter() - started

    def decode(self, tokens: int) -> None:
        """Runs `tokens` greedy decode steps."""
        output = self.model.generate(
            self.ids,
            attention_mask=torch.ones_like(self.ids),
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            **{CACHE_KEYWORD: self.cache},
        )
        self.ids, self.cache = output.sequences, output[CACHE_KEYWORD]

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
