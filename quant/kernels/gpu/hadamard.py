"""The rotation of `quant.kernels.rotation`, in one launch."""

import torch
import triton
import triton.language as tl

from quant.grids import ROTATION_BLOCK
from quant.kernels.gpu.launch import Launch

_BLOCK, _STAGES = tl.constexpr(ROTATION_BLOCK), tl.constexpr(ROTATION_BLOCK.bit_length() - 1)
# A program takes so many blocks: 16 bytes for each thread.
_BLOCKS = 32


@triton.jit
def mixed(blocks: tl.tensor) -> tl.tensor:
    """Float32 `[..., BLOCK]` times the Hadamard matrix. Sums over pairs need only shuffles."""
    x = blocks
    for stage in tl.static_range(_STAGES):
        x = tl.reshape(x, (blocks.numel >> stage + 1, 2, 1 << stage))
        total = tl.sum(x, 1, keep_dims=True)
        x = tl.where(tl.arange(0, 2)[:, None] == 0, total, total - 2 * x)
    return tl.reshape(x, blocks.shape) * _BLOCK**-0.5


@triton.jit
def rotate_rows(
    x: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    inputs: int,
    headroom: float,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)
    at, is_input = tl.program_id(0).to(tl.int64) * inputs + column, column < inputs
    scaled = tl.load(x + at, is_input).to(tl.float32) * tl.load(rotation + column, is_input)
    tl.store(out + at, mixed(scaled) * (1 / headroom), is_input)


def plan(x: torch.Tensor, rotation: torch.Tensor, headroom: float, out: torch.Tensor) -> Launch:
    """Fills `out` with `rotate(x, rotation) / headroom`. Both are contiguous `[rows, inputs]`."""
    grid = (len(x), triton.cdiv(len(rotation), _BLOCKS * ROTATION_BLOCK))
    arguments = (x, rotation, out, len(rotation), headroom, _BLOCKS)
    return Launch(rotate_rows, grid, arguments, {"num_warps": 4})
