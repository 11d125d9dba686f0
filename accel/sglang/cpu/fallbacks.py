"""Replacements for what SGLang does on a CPU through Triton, its own kernels or a compiler."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from sglang.srt.mem_cache.allocation import get_last_loc_torch
from sglang.srt.runtime_context import get_parallel

HEAD_TOKENS = 1024

last_slots = get_last_loc_torch


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def restore_heads(padded: Any, *args: Any) -> None:
    """Undo head padding, which only SGLang's CPU platform can load. Ranks then share KV heads."""
    heads = padded.hf_config.original_num_attention_heads
    if padded.num_attention_heads != heads:
        for config in (padded, padded.hf_config, padded.hf_text_config):
            config.num_attention_heads = heads
            config.num_key_value_heads = padded.hf_config.original_total_num_kv_heads


def share_threads(*, device: str) -> None:
    """SGLang wants a NUMA node for each rank. Ours share the cores, unless the user sets them."""
    if "OMP_NUM_THREADS" not in os.environ:
        ranks = get_parallel().tp_size * get_parallel().dp_size
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


def assign(
    rows: torch.Tensor,
    slots: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    new_slots: torch.Tensor,
    batch_size: int,
) -> None:
    """Scatter `new_slots` `[n]` into `slots` `[all rows, positions]`. The others are `[batch]`."""
    shares = new_slots.split((ends - starts).tolist())
    for row, start, share in zip(rows.tolist(), starts.tolist(), shares, strict=True):
        slots[row, start : start + len(share)] = share


def block_slots(
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    draft_token_num: int,
    **kwargs: Any,
) -> torch.Tensor:
    """Each request's next slots in `req_to_token` `[all rows, positions]`, concatenated."""
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def copy_in_torch(pool: Any) -> None:
    pool._kv_copy_config, pool.use_native_move_kv_cache = None, True


def without_streams(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mock.patch.object(torch.Tensor, "record_stream", nothing):
        return original(*args, **kwargs)


def draw_seeded(
    log_weights: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Sample `[n, 1]` from `log_weights` `[n, choices]`. `seeds` and `positions` are `[n]`."""
    noise = [
        np.random.default_rng((seed % 2**64, position)).gumbel(size=log_weights.shape[1])
        for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True)
    ]
    return torch.from_numpy((log_weights.numpy() + noise).argmax(1, keepdims=True))


def draw_from_head(
    original: Callable[..., Any],
    probs: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Sort only the top of `probs` `[n, vocabulary]`, if top-k or top-p `[n]` drops the rest.

    A sort of the whole vocabulary takes a fifth of a small model's step, for each request.
    """
    if probs.shape[1] > HEAD_TOKENS and not kwargs.get("return_filtered_probs"):
        head, tokens = probs.topk(HEAD_TOKENS)
        if ((top_ks <= HEAD_TOKENS) | (head.sum(1) > top_ps + 1e-4)).all():
            ranks = original(head, top_ks, top_ps, *args, **kwargs)
            return tokens.gather(1, ranks.long()[:, None]).flatten().int()
    return original(probs, top_ks, top_ps, *args, **kwargs)


def never_compile(*args: Any, **kwargs: Any) -> None:
    """Compiling would stall all requests for seconds, or end a server that has no compiler."""
    torch.compiler.set_stance("force_eager")
