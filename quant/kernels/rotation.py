"""Rotates a product's input in blocks, which spreads its outliers and those of the weights.

The idea is QuIP#'s (arXiv 2402.04396). A block is as large as a group, so a rank's shard of the
inputs can be rotated alone.
"""

import torch

BLOCK = 32


def rotate(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`mixed(x * scales)` in the dtype of `x` `[..., inputs]`, for float32 `scales` `[inputs]`."""
    return mixed(x * scales).to(x.dtype)


def mixed(x: torch.Tensor) -> torch.Tensor:
    """Each block of `x` `[..., inputs]` times Sylvester's Hadamard matrix, as float32.

    The matrix is orthogonal and symmetric, so this is its own inverse.
    """
    blocks, span = x.float().unflatten(-1, (-1, BLOCK)), 1
    while span < BLOCK:
        first, second = blocks.unflatten(-1, (-1, 2, span)).unbind(-2)
        blocks, span = torch.stack((first + second, first - second), -2).flatten(-3), 2 * span
    return blocks.flatten(-2) * BLOCK**-0.5
