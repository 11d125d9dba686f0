"""Reads a long prompt in chunks, so that eviction bounds the cache while it is being read."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch

from accel.hf.runtime import Pass
from kvcache.eviction.store import EvictingStore

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


def read_in_chunks(base: Any) -> None:
    base.forward = functools.update_wrapper(functools.partial(_forward, base.forward), base.forward)


def _forward(stock: Callable[..., Any], **keywords: Any) -> Any:
    step: Pass = keywords["accel_pass"]
    if not step.chunked_counts:
        return stock(**keywords)
    before = step.cache.store.lengths
    try:
        return _in_chunks(stock, step, keywords)
    except BaseException:
        # Earlier chunks have evicted, so there is no way back. `generate` can read it all again.
        if step.cache.store.lengths != before:
            step.cache.reset()
        raise


def _in_chunks(stock: Callable[..., Any], whole: Pass, keywords: dict[str, Any]) -> Any:
    """Each chunk has the rows' real tokens end to end. The caller's hook commits the last one."""
    cache, shape = whole.cache, (whole.rows, whole.columns)
    store = cast(EvictingStore, cache.store)
    cells = torch.arange(whole.rows * whole.columns, device=store.device).view(shape)
    if keywords.get("position_ids") is None:
        keywords["position_ids"] = cells[:1] + cache.get_seq_length()
    inputs = {
        name: keywords[name].expand(whole.rows, *keywords[name].shape[1:]).flatten(0, 1)
        for name in _PER_TOKEN
        if keywords.get(name) is not None
    }
    cells = cells.flatten() if whole.real is None else cells[whole.real]
    starts = [0, *itertools.accumulate(whole.chunked_counts)][:-1]
    wants_tuple, keywords["return_dict"] = keywords.get("return_dict") is False, True
    states: list[torch.Tensor] = []
    left = list(whole.chunked_counts)
    while any(left):
        if states:
            store.commit(is_last_chunk=False)
        counts = store.next_chunk(left)
        left = [n - taken for n, taken in zip(left, counts, strict=True)]
        own = torch.cat([cells[at : at + n] for at, n in zip(starts, counts, strict=True)])
        starts = [at + n for at, n in zip(starts, counts, strict=True)]
        store.begin(counts, "prefill")
        step = Pass(cache, 1, len(own), None, None, "prefill")
        output = stock(
            **keywords | {k: x[own][None] for k, x in inputs.items()} | {"accel_pass": step}
        )
        parts = (output.last_hidden_state, *(output.hidden_states or ()))
        states = states or [part.new_zeros(*shape, part.shape[-1]) for part in parts]
        for all_states, part in zip(states, parts, strict=True):
            all_states.flatten(0, 1)[own] = part[0]
    output.last_hidden_state = states[0]
    if output.hidden_states:
        output.hidden_states = tuple(states[1:])
    return output.to_tuple() if wants_tuple else output
