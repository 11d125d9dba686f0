"""Recomputes the target's K and V from its aux hidden states, for a drafter that reads them.

They are taken before RoPE and quantization. So the drafter need not know how the cache packs or
evicts, and the same stored answers can train every `draft_context`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.hf.convert import decoder_layers
from accel.hf.layers import fused_norm
from quant import kernels


def target_kv_after(model: Any, layer_ids: Sequence[int]) -> Callable[[torch.Tensor], torch.Tensor]:
    """`Tables.target_kv` for the layers that follow these."""
    layers = decoder_layers(model)
    kv = _gpt2_kv if model.config.model_type == "gpt2" else _rotary_kv
    dtype = torch.float32 if model.device.type == "cpu" else model.dtype

    @torch.no_grad()
    def target_kv(features: torch.Tensor) -> torch.Tensor:
        aux_hidden = zip(layer_ids, features.to(dtype).unbind(1), strict=True)
        return torch.stack([torch.stack(kv(layers[i + 1], hidden)) for i, hidden in aux_hidden], 2)

    return target_kv


def _rotary_kv(layer: Any, x: torch.Tensor) -> list[torch.Tensor]:
    attention = layer.self_attn
    matrices = (attention.k_proj.matrix, attention.v_proj.matrix)
    keys, values = kernels.linears(x, matrices, fused_norm(layer.input_layernorm))
    if norm := attention.head_norms()[1]:
        keys = norm.reference(keys.unflatten(1, (-1, attention.head_dim))).flatten(1)
    return [keys, values]


def _gpt2_kv(layer: Any, x: torch.Tensor) -> list[torch.Tensor]:
    return list(layer.attn.c_attn(layer.ln_1(x)).chunk(3, 1)[1:])
