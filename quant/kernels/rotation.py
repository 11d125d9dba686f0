"""Rotates a product's input in blocks, which spreads its outliers and those of the weights.

The idea is QuIP#'s (arXiv 2402.04396). A block is as large as a group, so a rank's shard of the
inputs can be rotated alone.
"""

import torch

from quant.grids import ROTATION_BLOCK
from quant.kernels import backends
from quant.kernels.operand import headroom_for
from quant.kernels.tracing import opaque


def rotated_input(x: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """`rotate(x, scales) / headroom_for(x.dtype)` for `x` `[rows, inputs]`, or `x` itself."""
    return x if scales is None else _rotated_input(x, scales)


@opaque("(Tensor x, Tensor scales) -> Tensor", lambda x, scales: x.new_empty(x.shape))
def _rotated_input(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if backends.backend_on(x.device) != backends.TRITON:
        return rotate(x, scales / headroom_for(x.dtype)).contiguous()
    from quant.kernels.gpu.hadamard import plan

    plan(x.contiguous(), scales, headroom_for(x.dtype), out := x.new_empty(x.shape)).run()
    return out


def rotate(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`mixed(x * scales)` in the dtype of `x` `[..., inputs]`, for float32 `scales` `[inputs]`."""
    return mixed(x * scales).to(x.dtype)


def mixed(x: torch.Tensor) -> torch.Tensor:
    """Each block of `x` `[..., inputs]` times Sylvester's Hadamard matrix, as float32.

    The matrix is orthogonal and symmetric, so this is its own inverse.
    """
    blocks, span = x.float().unflatten(-1, (-1, ROTATION_BLOCK)), 1
    while span < ROTATION_BLOCK:
        first, second = blocks.unflatten(-1, (-1, 2, span)).unbind(-2)
        blocks, span = torch.stack((first + second, first - second), -2).flatten(-3), 2 * span
    return blocks.flatten(-2) * ROTATION_BLOCK**-0.5
