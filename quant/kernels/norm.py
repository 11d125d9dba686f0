"""The RMS norm that other operators fuse in."""

import ctypes
from typing import NamedTuple

import torch

from quant import native


class Norm(ctypes.Structure):
    _fields_ = (("weight", native.Span), ("eps", ctypes.c_float), ("offset", ctypes.c_float))


class RMSNorm(NamedTuple):
    """`x / rms(x) * (offset + weight)`, with `weight` `[channels]`. Gemma's offset is 1."""

    weight: torch.Tensor
    eps: float
    offset: float = 0.0

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        """Normalises `[..., channels]`."""
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (wide * (self.offset + self.weight.float())).to(x.dtype)

    def descriptor(self) -> Norm:
        return Norm(native.span(self.weight), self.eps, self.offset)
