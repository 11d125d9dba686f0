"""A network's modules as operands of the linear kernels."""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from quant.kernels import RMSNorm, gated_linear, linear
from quant.weights import Weight

M = TypeVar("M", bound=nn.Module)


def fast_linear(module: Any, device: torch.device, dtype: torch.dtype) -> Weight:
    bias = getattr(module, "bias", None)
    return Weight(module.weight.to(device, dtype), bias if bias is None else bias.to(device))


def fast_norm(module: Any, device: torch.device, dtype: torch.dtype) -> RMSNorm:
    wanted = torch.float32 if device.type == "cpu" else dtype
    return RMSNorm(module.weight.detach().to(device, wanted, copy=True), module.eps)


def fast_module(module: M, device: torch.device, dtype: torch.dtype) -> M:
    """A copy whose linear layers run on the kernels. Tables keep the dtype that they have."""
    module = copy.deepcopy(module).to(device)
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, _FastLinear(fast_linear(child, device, dtype)))
    for parameter in module.parameters():
        parameter.data = parameter.data.to(torch.float32 if device.type == "cpu" else dtype)
    return module


class _FastLinear(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self._weight = weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self._weight)


class FastMLP(NamedTuple):
    norm: RMSNorm
    gate: Weight
    up: Weight
    down: Weight

    @classmethod
    def of(cls, mlp: Any, norm: Any, device: torch.device, dtype: torch.dtype) -> "FastMLP":
        parts = (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        return cls(fast_norm(norm, device, dtype), *(fast_linear(p, device, dtype) for p in parts))

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """`residual + mlp(norm(x))`, for `x` `[rows, inputs]` and `residual` `[rows, outputs]`."""
        return linear(gated_linear(x, self.gate, self.up, "silu", self.norm), self.down, residual)
