"""Converts a network's modules to the weights that the fast kernels take."""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from quant.kernels import RMSNorm, gated_linear, linear
from quant.weights import Weight

M = TypeVar("M", bound=nn.Module)


class FastMLP(NamedTuple):
    norm: RMSNorm
    gate: Weight
    up: Weight
    down: Weight

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """`residual + mlp(norm(x))`, for `x` `[..., inputs]` and `residual` `[..., outputs]`."""
        return linear(gated_linear(x, self.gate, self.up, "silu", self.norm), self.down, residual)


class Converter:
    """Moves modules to `device`, with matrices in `dtype` and the rest in `compute_dtype`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.compute_dtype = torch.float32 if device.type == "cpu" else dtype

    def linear(self, module: Any) -> Weight:
        weight, bias = module.weight.to(self.device, self.dtype), getattr(module, "bias", None)
        return Weight(weight, None if bias is None else bias.to(self.device))

    def norm(self, module: Any) -> RMSNorm:
        weight = module.weight.detach().to(self.device, self.compute_dtype, copy=True)
        return RMSNorm(weight, module.eps)

    def mlp(self, mlp: Any, norm: Any) -> FastMLP:
        gate, up, down = map(self.linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        return FastMLP(self.norm(norm), gate, up, down)

    def module(self, module: M) -> M:
        """A copy whose linear layers run on the kernels. Buffers keep their dtype."""
        module = copy.deepcopy(module).to(self.device)
        for parent in list(module.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, name, _FastLinear(self.linear(child)))
        for parameter in module.parameters():
            parameter.data = parameter.data.to(self.compute_dtype)
        return module


class _FastLinear(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self._weight = weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self._weight)
