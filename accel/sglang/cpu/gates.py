"""The small fused operators around attention and experts that SGLang has only in Triton."""

from typing import Any

import torch
import torch.nn.functional as F

Projections = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def split_projections(qkvz: torch.Tensor, gates: torch.Tensor, *sizes: int) -> Projections:
    """Qwen3.5's `[tokens, channels]` as q, k and v together, z, the rate and the decay."""
    key_heads, heads, key_dim, value_dim = sizes
    mixed, z = qkvz.tensor_split([2 * key_heads * key_dim + heads * value_dim], 1)
    return mixed, z.unflatten(1, (heads, value_dim)), gates[:, :heads], gates[:, heads:]


def split_grouped_projections(qkvz: torch.Tensor, gates: torch.Tensor, *sizes: int) -> Projections:
    """As `split_projections`, for Qwen3-Next, which keeps each key head's channels together."""
    key_heads, heads, key_dim, value_dim = sizes
    width = heads // key_heads * value_dim
    *mixed, z = qkvz.unflatten(1, (key_heads, -1)).split([key_dim, key_dim, width, width], 2)
    rate, decay = gates.unflatten(1, (key_heads, 2, -1)).transpose(1, 2).flatten(2).unbind(1)
    return torch.cat([x.flatten(1) for x in mixed], 1), z.reshape(-1, heads, value_dim), rate, decay


def gate_attention(out: torch.Tensor, gate: torch.Tensor, inplace: bool = True) -> torch.Tensor:
    """`out` is `[tokens, heads * dim]`, and `gate` `[tokens, heads, dim]`."""
    return out * gate.sigmoid().reshape(out.shape)


def gate_norm(norm: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Both are `[rows, dim]`."""
    opened = gate.sigmoid() if norm.activation == "sigmoid" else F.silu(gate)
    return F.rms_norm(x, x.shape[1:], norm.weight.to(x.dtype), norm.eps) * opened


def add_shared_expert(
    hidden: torch.Tensor, weight: torch.Tensor, shared: torch.Tensor, out: torch.Tensor
) -> None:
    """`weight` `[hidden]` makes the shared expert's gate. The others are `[tokens, hidden]`."""
    out.addcmul_(shared, (hidden @ weight).sigmoid()[:, None])
