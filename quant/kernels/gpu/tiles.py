"""One program's tile of a product, with a packed matrix or a dense one, and the tile's shape.

A symmetric grid is dequantized in registers. The others' scales have too many bits for that. Their
codes are whole numbers, which 16-bit floats hold exactly. So they go to the tensor cores as they
are, and a group's scales apply to its product.

With few rows, a program's warps each take a share of the inputs, and add their sums at the end.
Programs share nothing, so there is no atomic, no workspace, and one result on every run.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from quant.grids import UNSIGNED
from quant.kernels.gpu.codes import (
    INTERPRETED,
    as_floats,
    load_pairs,
    load_step_and_zero,
    ones_like,
)
from quant.kernels.gpu.symmetric import RUN, SHRINK, load_runs
from quant.kernels.operand import Operand

# These come from the chips' sizes and the disassembly. No card has been timed.
# About one program for each SM of a large GPU.
PROGRAMS = 128
# Up to so many rows, the inputs are split among the warps.
SPLIT_ROWS = 64
# The loads in flight. This leaves room for the other buffers in sm_89's 99 KB.
PREFETCH_BYTES = 48 << 10
# Four threads share a row of the tensor cores' operand. On a symmetric grid each decodes a run.
_DEPTH, _UNSIGNED = tl.constexpr(4 * RUN), tl.constexpr(UNSIGNED)


class Tile(NamedTuple):
    splits: int
    outputs: int
    rows: int

    def stage_bytes(self, x: torch.Tensor, matrix: Operand) -> int:
        """What one turn of the loop loads."""
        width = matrix.bits or 8 * x.itemsize
        return self.splits * depth_of(matrix) * (self.outputs * width // 8 + self.rows * x.itemsize)

    def options(self, x: torch.Tensor, matrix: Operand) -> dict[str, Any]:
        """A launch's keywords, for a kernel that passes its constants on to `tile_product`."""
        stage = self.stage_bytes(x, matrix)
        least = 1 if matrix.kind != UNSIGNED and stage > PREFETCH_BYTES * 3 // 4 else 2
        return {
            "BITS": matrix.bits,
            "GROUP": matrix.group,
            "KIND": matrix.kind,
            "SPLITS": self.splits,
            "OUTPUTS": self.outputs,
            "ROWS": self.rows,
            "STAGES": 1 + min(max(PREFETCH_BYTES // stage, least), 4),
            "num_warps": max(self.splits, 4),
            # Left to itself, the assembler spills a few registers to fit a third program.
            "maxnreg": 255 if self.rows >= 32 else None,
        }


def depth_of(matrix: Operand) -> int:
    """The inputs that a split takes in one turn of the loop."""
    return matrix.group if matrix.kind == UNSIGNED else int(_DEPTH.value)


def tile_for(x: torch.Tensor, matrix: Operand, rows: int, outputs: int) -> Tile:
    """For a product of `rows` rows, like those of `x`, with `outputs` of the matrix's outputs."""
    turns = triton.cdiv(matrix.inputs, depth_of(matrix))
    if x.dtype is torch.float32:
        return Tile(1, 64, 16)
    if rows > SPLIT_ROWS:
        return Tile(1, 64 if matrix.bits else 128, 64)
    if turns < 4:
        return Tile(1, 64, 16)
    height = min(max(triton.next_power_of_2(rows), 8), 32)
    wide_programs = triton.cdiv(rows, height) * triton.cdiv(outputs, 32)
    # A wider tile reads `x` less often. Where that leaves few programs, each gets more warps.
    tile = Tile(8, 32 if wide_programs >= PROGRAMS else 16, height)
    has_room = (
        matrix.bits and height < 32 and tile.stage_bytes(x, matrix) <= PREFETCH_BYTES * 2 // 3
    )
    is_deep = has_room and turns >= 16 and wide_programs < 2 * PROGRAMS
    return tile if is_deep else tile._replace(splits=4)


@triton.jit
def tile_product(
    x: tl.tensor,
    is_row: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor | None,
    first: int,
    end: int | None,
    inputs: int,
    INPUT_STRIDE: tl.constexpr,
    unit: tl.tensor | None,
    centre: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Float32 `[OUTPUTS, rows]`, for the matrix's rows from `first` on. None from `end` on is read.

    Args:
        x: `[1, rows]`, the address of each row, which is read if `is_row`.
        data: a packed matrix's. Without `scales`, the address `[OUTPUTS, 1]` of each dense row.
    """
    # Triton gives each warp its own matrices of a batched product.
    if SPLITS > 1:
        split = tl.arange(0, SPLITS)[:, None, None]
        total = tl.zeros((SPLITS, OUTPUTS, x.shape[1]), tl.float32)
    else:
        split = 0
        total = tl.zeros((OUTPUTS, x.shape[1]), tl.float32)
    if KIND == _UNSIGNED:
        total = _add_groups(
            total, split, x, is_row, data, scales, first, end, inputs, INPUT_STRIDE, unit, centre,
            BITS, GROUP, SPLITS, STAGES,
        )  # fmt: skip
    else:
        total = _add_runs(
            total, split, x, is_row, data, scales, first, end, inputs, BITS, GROUP, KIND, SPLITS,
            STAGES,
        ) * (tl.load(unit) * SHRINK)  # fmt: skip
    if SPLITS > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit
def _add_groups(
    total: tl.tensor,
    split: tl.tensor,
    x: tl.tensor,
    is_row: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor | None,
    first: int,
    end: int | None,
    inputs: int,
    INPUT_STRIDE: tl.constexpr,
    unit: tl.tensor | None,
    centre: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    output = first + tl.arange(0, total.shape[-2])[:, None]
    is_output, groups, lane = _is_before(output, end), tl.cdiv(inputs, GROUP), tl.arange(0, GROUP)
    for start in tl.range(0, groups, SPLITS, num_stages=STAGES):
        group = start + split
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
            codes = tl.reshape(codes, total.shape[:-1] + (GROUP,))  # noqa: RUF005 (Triton has no *)
            step, zero = load_step_and_zero(scales, output, group, groups, mask, unit, centre, BITS)
            total += step * _dot(codes, factors, None)
            # A product with ones sums the group without moving values between threads.
            ones = tl.reshape(ones_like(pairs, factors.dtype), codes.shape)
            total += (zero - offset * step) * _dot(ones, factors, None)
    return total


@triton.jit
def _add_runs(
    total: tl.tensor,
    split: tl.tensor,
    x: tl.tensor,
    is_row: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    first: int,
    end: int | None,
    inputs: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The tensor cores give each of a row's four threads every fourth quad of inputs.

    A sum may have any order, so both operands are permuted until a thread's quads are one run.
    It then decodes whole words by constant shifts, and each scale once.
    """
    EIGHTS: tl.constexpr = total.shape[-2] // 8
    # In this order, a warp writes and reads adjacent words of shared memory. Without the middle
    # axis, Triton would take them for an operand, and transpose them a word at a time.
    piece = tl.arange(0, SPLITS * EIGHTS * 4)[:, None, None]
    output = first + piece // 4 % EIGHTS * 8 + tl.arange(0, 8)
    run = piece // (4 * EIGHTS) * 4 + piece % 4
    is_output, groups, lane = _is_before(output, end), tl.cdiv(inputs, GROUP), tl.arange(0, _DEPTH)
    if SPLITS > 1:
        lane = lane // 4 % 4 * RUN + lane // 16 * 4 + lane % 4
    for start in tl.range(0, tl.cdiv(inputs, _DEPTH), SPLITS, num_stages=STAGES):
        column = (start + split) * _DEPTH + lane[:, None]
        factors = tl.load(x + column, is_row & (column < inputs), 0.0)
        weights = load_runs(
            data, scales, output, start * 4 + run, groups, is_output, BITS, GROUP, KIND,
            factors.dtype,
        )  # fmt: skip
        quads = tl.reshape(weights, (SPLITS * EIGHTS, 4, 8, RUN // 4, 4))
        quads = tl.permute(quads, (0, 2, 3, 1, 4) if SPLITS > 1 else (0, 2, 1, 3, 4))
        total = _dot(tl.reshape(quads, total.shape[:-1] + (_DEPTH,)), factors, total)  # noqa: RUF005
    return total


@triton.jit
def _is_before(output: tl.tensor, end: int | None) -> tl.tensor:
    return tl.full(output.shape, 1, tl.int1) if end is None else output < end


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    if INTERPRETED:
        # The interpreter would multiply bfloat16's bits.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
