"""The RMS norm, which other operators also fuse in."""

import ctypes
from typing import NamedTuple

import torch
import torch.nn.functional as F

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


_native_norm = native.function("accel_norm", native.Span, ctypes.POINTER(Norm), native.Span)


def rms_norm(x: torch.Tensor, norm: RMSNorm) -> torch.Tensor:
    """Normalises `[..., channels]`."""
    fits = x.shape[-1:] == norm.weight.shape
    if x.is_cuda and fits and not norm.offset and norm.weight.dtype is x.dtype:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    if native.backend_for(x) == native.REFERENCE or not fits:
        return norm.reference(x)
    out = torch.empty_like(x := x.contiguous())
    _native_norm(native.span(x), norm.descriptor(), native.span(out))
    return out
