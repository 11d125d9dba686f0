"""Rotary position embedding (Su et al., arXiv 2104.09864), pairing channels i and i + dim / 2."""

import ctypes

import torch

from quant import native
from quant.kernels.norm import Norm, RMSNorm

_native_rope = native.function(
    "accel_rope", native.Span, ctypes.c_int64, ctypes.POINTER(Norm), native.Span, native.Span
)


def rope_(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, norm: RMSNorm | None = None
) -> None:
    """Normalises each head if asked, then rotates it, in place.

    Args:
        x: `[tokens, heads, dim]`, contiguous.
        cos: `[tokens, dim]`.
        sin: `[tokens, dim]`.
    """
    tokens, _, dim = x.shape
    if cos.shape != (tokens, dim):
        raise ValueError(f"cos is {tuple(cos.shape)} where the input needs {(tokens, dim)}")
    if native.backend_for(x) == native.REFERENCE:
        x.copy_(rotate(norm.reference(x) if norm else x, cos, sin))
        return
    _native_rope(
        native.span(x), dim, norm and norm.descriptor(), native.span(cos), native.span(sin)
    )


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """The reference: `x` `[tokens, heads, dim]` rotated by `cos` and `sin` `[tokens, dim]`."""
    low, high = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]
