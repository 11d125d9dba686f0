"""Recomputes the target's K and V from its aux hidden states, for a drafter that reads them.

They are taken before RoPE and quantization. So the drafter need not know how the cache packs or
evicts, and the same stored answers can train every `draft_context`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.errors import AccelError
from accel.hf.runtime import runtime_of


def target_kv_after(model: Any, layer_ids: Sequence[int]) -> Callable[[torch.Tensor], torch.Tensor]:
    """`Tables.target_kv` for the layers that follow these."""
    runtime = runtime_of(model)
    layers = runtime.blocks()

    @torch.no_grad()
    def target_kv(features: torch.Tensor) -> torch.Tensor:
        aux_hidden = zip(layer_ids, features.to(runtime.dtype).unbind(1), strict=True)
        return torch.stack([torch.stack(_kv(layers[i + 1], hidden)) for i, hidden in aux_hidden], 2)

    return target_kv


def _kv(layer: Any, x: torch.Tensor) -> list[torch.Tensor]:
    parts = dict(layer.named_modules())
    if {"ln_1", "attn.c_attn"} <= parts.keys():
        return list(layer.attn.c_attn(layer.ln_1(x)).chunk(3, 1)[1:])
    if not {"input_layernorm", "self_attn.k_proj", "self_attn.v_proj"} <= parts.keys():
        raise AccelError("a drafter cannot read this model's K and V; use draft_context='hidden'")
    attention, x = layer.self_attn, layer.input_layernorm(x)
    keys = attention.k_proj(x)
    if norm := parts.get("self_attn.k_norm"):
        keys = norm(keys.unflatten(1, (-1, norm.weight.shape[-1]))).flatten(1)
    return [keys, attention.v_proj(x)]
