"""Wraps a linear layer with third-party quantization as a `Weight`."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quant.weights import Weight


def is_third_party(module: nn.Module) -> bool:
    """A model's own subclass, such as a router, may have more tensors than a weight and a bias."""
    is_own = type(module).__module__.startswith("transformers.models.")
    if "forward" in vars(module) or not (
        is_own or type(module) in (nn.Linear, nn.Embedding, Conv1D)
    ):
        return True
    return not holds_only(module, "weight", "bias", *(module.state_dict() if is_own else ()))


def holds_only(module: nn.Module, *names: str) -> bool:
    """Whether its state is only float parameters of 16 bits or more, with these names."""
    return all(
        name in names and type(x) is nn.Parameter and x.is_floating_point() and x.element_size() > 1
        for name, x in module.state_dict(keep_vars=True).items()
    )


class ThirdPartyWeight(Weight):
    """The module runs its own forward, including the bias, so its layer cannot be fused."""

    tiled, bias = False, None

    def __init__(
        self, module: Any, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._module, self.dtype, self._device = module, dtype, device
        self.outputs, self.inputs = shape

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self._module(x.to(self.dtype))
        return out.to(x.dtype)

    def dense(self) -> torch.Tensor:
        probes = torch.eye(self.inputs + 1, self.inputs, device=self._device)
        outs = self.multiply(probes)
        return (outs[:-1] - outs[-1]).T.to(self.dtype)

    def assign(self, dense: torch.Tensor) -> None:
        raise ValueError("weights that another tool has quantized cannot be overwritten")

    def tensors(self) -> list[torch.Tensor]:
        """Some tools keep their codes in parameters, and others in buffers."""
        named = (*self._module.named_parameters(), *self._module.named_buffers())
        held = [x.data for name, x in named if name != "bias" and x.numel()]
        return [leaf for x in held for leaf in _plain_tensors(x)]


def _plain_tensors(x: Any) -> list[torch.Tensor]:
    """The memory of a tensor, or of those that a subclass wraps, as bytes can view it."""
    if hasattr(x, "__tensor_flatten__"):
        return [
            leaf for name in x.__tensor_flatten__()[0] for leaf in _plain_tensors(getattr(x, name))
        ]
    return [x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(-1)]
