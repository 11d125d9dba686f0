"""One program's tile of a product, with a packed matrix or a dense one, and the tile's shape.

Codes are whole numbers, which 16-bit floats hold exactly. So they go to the tensor cores as they
are, and a group's scales apply to its product.

With few rows, a program's warps each take a share of the inputs, and add their sums at the end.
Programs share nothing, so there is no atomic, no workspace, and one result on every run.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from quant.kernels.gpu.codes import (
    INTERPRETED,
    as_floats,
    load_pairs,
    load_step_and_zero,
    ones_like,
)
from quant.kernels.operand import Operand

# These come from the chips' sizes and the disassembly. No card has been timed.
# About one program for each SM of a large GPU.
PROGRAMS = 128
# Up to so many rows, the inputs are split among the warps.
SPLIT_ROWS = 64
# The loads in flight. This leaves room for the other buffers in sm_89's 99 KB.
PREFETCH_BYTES = 48 << 10


class Tile(NamedTuple):
    splits: int
    outputs: int
    rows: int

    def options(self, x: torch.Tensor, matrix: Operand) -> dict[str, Any]:
        """A launch's keywords, for a kernel that passes its constants on to `tile_product`."""
        width = matrix.bits or 8 * x.itemsize
        stage = self.splits * matrix.group * (self.outputs * width // 8 + self.rows * x.itemsize)
        return {
            "BITS": matrix.bits,
            "GROUP": matrix.group,
            "SPLITS": self.splits,
            "OUTPUTS": self.outputs,
            "ROWS": self.rows,
            "STAGES": 1 + min(max(PREFETCH_BYTES // stage, 2), 4),
            "num_warps": max(self.splits, 4),
            # Left to itself, the assembler spills a few registers to fit a third program.
            "maxnreg": 255 if self.rows >= 32 else None,
        }


def tile_for(x: torch.Tensor, matrix: Operand, rows: int, outputs: int) -> Tile:
    """For a product of `rows` rows, like those of `x`, with `outputs` of the matrix's outputs."""
    groups = triton.cdiv(matrix.inputs, matrix.group)
    if x.dtype is torch.float32:
        return Tile(1, 64, 16)
    if rows > SPLIT_ROWS:
        return Tile(1, 64 if matrix.bits else 128, 64)
    if groups < 4:
        return Tile(1, 64, 16)
    height = min(max(triton.next_power_of_2(rows), 8), 32)
    wide_programs = triton.cdiv(rows, height) * triton.cdiv(outputs, 32)
    # A wider tile reads `x` less often. Where that leaves few programs, each gets more warps.
    has_room = matrix.bits and height < 32 and groups >= 16
    splits = 8 if has_room and wide_programs < 2 * PROGRAMS else 4
    return Tile(splits, 32 if wide_programs >= PROGRAMS else 16, height)


@triton.jit
def tile_product(
    x: tl.tensor,
    is_row: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor | None,
    output: tl.tensor,
    is_output: tl.tensor,
    inputs: int,
    INPUT_STRIDE: tl.constexpr,
    unit: float | None,
    centre: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Float32 `[outputs, rows]`.

    Args:
        x: `[1, rows]`, the address of each row, which is read if `is_row`.
        data: a packed matrix's. Without `scales`, the address `[outputs, 1]` of each dense row.
        output: `[outputs, 1]`, a packed matrix's rows. Each is read if `is_output`.
    """
    # Triton gives each warp its own matrices of a batched product.
    if SPLITS > 1:
        split = tl.arange(0, SPLITS)[:, None, None]
        SHAPE: tl.constexpr = (SPLITS, output.shape[0])
    else:
        split = 0
        SHAPE: tl.constexpr = (output.shape[0],)  # type: ignore[no-redef]
    groups, lane = tl.cdiv(inputs, GROUP), tl.arange(0, GROUP)
    total = tl.zeros(SHAPE + (x.shape[1],), tl.float32)  # noqa: RUF005 (Triton has no *)
    for first in tl.range(0, groups, SPLITS, num_stages=STAGES):
        group = first + split
        column = group * GROUP + lane[:, None]
        factors = tl.load(x + column, is_row & (column < inputs), 0.0)
        if scales is None:
            across = group * GROUP + lane[None, :]
            weights = tl.load(data + across * INPUT_STRIDE, is_output & (across < inputs), 0.0)
            total = _dot(weights, factors, total)
        else:
            mask = is_output & (group < groups)
            pairs = load_pairs(data, output, group, groups, mask, BITS, GROUP)
            codes, offset = as_floats(pairs, BITS, factors.dtype)
            codes = tl.reshape(codes, SHAPE + (GROUP,))  # noqa: RUF005
            step, zero = load_step_and_zero(scales, output, group, groups, mask, unit, centre, BITS)
            total += step * _dot(codes, factors, None)
            # A product with ones sums the group without moving values between threads.
            ones = tl.reshape(ones_like(pairs, factors.dtype), codes.shape)
            total += (zero - offset * step) * _dot(ones, factors, None)
    if SPLITS > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    if INTERPRETED:
        # The interpreter would multiply bfloat16's bits.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
