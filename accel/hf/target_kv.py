"""The model's keys and values for a drafter that reads them, worked out again from its taps.

They are what the cache was given, before RoPE and rounding. So the drafter need not know how the
cache packs or evicts, and one store of answers trains every kind of context.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.hf.convert import decoder_layers
from accel.hf.layers import fused_norm
from quant import kernels


def target_kv_after(model: Any, layer_ids: Sequence[int]) -> Callable[[torch.Tensor], torch.Tensor]:
    """`Tables.cached` for the layers that follow these."""
    layers = decoder_layers(model)
    kv = _gpt2_kv if model.config.model_type == "gpt2" else _rotary_kv
    dtype = torch.float32 if model.device.type == "cpu" else model.dtype

    @torch.no_grad()
    def cached(features: torch.Tensor) -> torch.Tensor:
        aux_hidden = zip(layer_ids, features.to(dtype).unbind(1), strict=True)
        return torch.stack([torch.stack(kv(layers[i + 1], hidden)) for i, hidden in aux_hidden], 2)

    return cached


def _rotary_kv(layer: Any, x: torch.Tensor) -> list[torch.Tensor]:
    own = layer.self_attn
    matrices = (own.k_proj.matrix, own.v_proj.matrix)
    keys, values = kernels.linears(x, matrices, fused_norm(layer.input_layernorm))
    if norm := own.head_norms()[1]:
        keys = norm.reference(keys.unflatten(1, (-1, own.head_dim))).flatten(1)
    return [keys, values]


def _gpt2_kv(layer: Any, x: torch.Tensor) -> list[torch.Tensor]:
    return list(layer.attn.c_attn(layer.ln_1(x)).chunk(3, 1)[1:])
