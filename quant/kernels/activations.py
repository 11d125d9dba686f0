"""What a native product with `activation_bits` of 8 does to its input, in plain PyTorch."""

import torch

from quant.grids import grouped
from quant.kernels.rotation import mixed, rotate

# The largest code, `kLargestByte` in csrc/cpu/kernels.h.
LARGEST = 127


def at_8_bits(x: torch.Tensor, group: int, rotation: torch.Tensor | None) -> torch.Tensor:
    """The input for which an exact product equals the 8-bit one of `x` `[..., inputs]`.

    `group` and `rotation` `[inputs]` are the matrix's.
    """
    rows = x.float().reshape(-1, x.shape[-1])
    groups = grouped(rows if rotation is None else rotate(rows, rotation), group)
    step = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / LARGEST
    rows = ((groups / step).round() * step).flatten(1)[:, : x.shape[-1]]
    return (rows if rotation is None else mixed(rows) / rotation).reshape(x.shape).to(x.dtype)
