"""KVShot (arXiv 2604.26412): the drafter attends to the target's own keys and values."""

import torch
import torch.nn.functional as F
from torch import nn

from drafters.dflash.shape import HYBRID_CONTEXT, Angles, Shape
from quant.kernels.rope import rotate


class CrossAttention(nn.Module):
    """Runs before a layer. Its output starts at zero. A hybrid also gates it, starting at 0.5."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        joined, self._heads = len(shape.layer_ids) * shape.kv_width, (-1, shape.dim)
        self.norm = nn.RMSNorm(shape.hidden, shape.eps)
        self.q_proj = nn.Linear(shape.hidden, shape.heads * shape.dim, bias=False)
        self.k_proj, self.v_proj = (
            nn.Linear(joined, shape.kv_heads * shape.dim, bias=False) for _ in range(2)
        )
        self.q_norm, self.k_norm = (nn.RMSNorm(shape.dim, shape.eps) for _ in range(2))
        self.o_proj = nn.Linear(shape.heads * shape.dim, shape.hidden, bias=False)
        nn.init.zeros_(self.o_proj.weight)
        is_gated = shape.context == HYBRID_CONTEXT
        self.gate = nn.Parameter(torch.zeros(shape.hidden)) if is_gated else None

    def kv(self, target_kv: torch.Tensor, angles: Angles) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values `[tokens, kv_heads, dim]`, rotated by the first `tokens` angles.

        `target_kv` is the target's K (before RoPE) and V, `[2, tokens, aux_layers, kv_width]`.
        """
        cos, sin = (part[: target_kv.shape[1]] for part in angles)
        keys, values = F.rms_norm(target_kv, target_kv.shape[-1:], eps=1e-6).flatten(2)
        keys = self.k_proj(keys).unflatten(1, self._heads).to(cos.dtype)
        return rotate(self.k_norm(keys), cos, sin), self.v_proj(values).unflatten(1, self._heads)

    def queries(self, x: torch.Tensor, angles: Angles) -> torch.Tensor:
        """`[rows, heads, dim]` for `x` `[rows, hidden]`, rotated by the last `rows` angles."""
        cos, sin = (part[-len(x) :] for part in angles)
        queries = self.q_proj(self.norm(x)).unflatten(1, self._heads).to(cos.dtype)
        return rotate(self.q_norm(queries), cos, sin)

    def add(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        """`x` is `[rows, hidden]`, and `attended` `[rows, heads * dim]`."""
        out = self.o_proj(attended)
        return x + (out if self.gate is None else self.gate.sigmoid() * out)


class CacheReader(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.layers = nn.ModuleList(CrossAttention(shape) for _ in shape.layer_masks)

    def before(self, index: int) -> CrossAttention:
        layer = self.layers[index]
        assert isinstance(layer, CrossAttention)
        return layer

    def gates(self) -> list[float]:
        """Each layer's mean gate value. Only a hybrid drafter has gates."""
        gates = (self.before(index).gate for index in range(len(self.layers)))
        return [float(gate.detach().float().sigmoid().mean()) for gate in gates if gate is not None]
