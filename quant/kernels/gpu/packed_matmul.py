"""Matrix multiplication by a `PackedWeight`, whose module describes the layout.

Codes are whole numbers up to 255, which 16-bit floats hold exactly. So they go to the tensor cores
as they are, and a group's scales apply to its product.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from quant.grids import SCALE_BIAS, SCALE_SHIFT
from quant.kernels.gpu.launch import Launch
from quant.weights import PANEL_OUTPUTS, TILE_OUTPUTS

# Rows per program: the tensor cores' minimum, and the number for prefill.
FEW_ROWS, MANY_ROWS = 16, 64
# Inputs are split among programs until there are about this many: four for each of an H100's
# SMs. No card has been measured.
PROGRAMS, MIN_SPLIT_GROUPS = 528, 4

_PANEL, _TILE = tl.constexpr(PANEL_OUTPUTS), tl.constexpr(TILE_OUTPUTS)
_SCALE_SHIFT, _SCALE_BIAS = tl.constexpr(SCALE_SHIFT), tl.constexpr(SCALE_BIAS)


@triton.jit
def _fields(words: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """`[panel, GROUP]` in the inputs' order, from `words` `[panel, GROUP * BITS / 32]`."""
    place = tl.arange(0, 32 // BITS)
    shifts = place % 2 * 16 + place // 2 * BITS
    return tl.reshape(words[:, :, None] >> shifts[None, None, :] & (1 << BITS) - 1, (_PANEL, GROUP))


@triton.jit
def _codes(starts: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """A group's codes, from the address `[panel, 1]` of each output's first word."""
    if BITS == 6:
        # Four pairs lie in two words: in the first 24 bits of their joined halves, or the last.
        quad, half = tl.arange(0, GROUP // 8)[None, :], tl.arange(0, 2)[None, None, :] * 16
        at = starts + (quad // 2 * 3 + quad % 2) * _TILE
        low, high = tl.load(at)[:, :, None] >> half, tl.load(at + _TILE)[:, :, None] >> half
        joined = (low & 0xFFFF | high << 16) >> (quad % 2 * 8)[:, :, None]
        shifts = tl.arange(0, 4)[None, None, :, None] * BITS
        codes = tl.reshape(joined[:, :, None, :] >> shifts & 63, (_PANEL, GROUP))
    else:
        words = tl.load(starts + tl.arange(0, GROUP * BITS // 32)[None, :] * _TILE)
        codes = _fields(words, BITS, GROUP)
    return codes


@triton.jit
def multiply_packed(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    split_groups: int,
    unit: float,
    centre: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_UNIT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes a block of rows, a panel, and a split of the inputs."""
    panel, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    lane, groups = tl.arange(0, _PANEL), tl.cdiv(inputs, GROUP)
    output, group_words = panel * _PANEL + lane, GROUP * BITS // 32 * _TILE
    starts = data + (output // _TILE * groups * group_words + output % _TILE)[:, None]
    total = tl.zeros((_PANEL, ROWS), tl.float32)
    for group in range(split * split_groups, tl.minimum((split + 1) * split_groups, groups)):
        column = group * GROUP + tl.arange(0, GROUP)
        is_real = (column < inputs)[:, None] & (row < rows)[None, :]
        factors = tl.load(x + column[:, None] + row[None, :] * inputs, is_real, 0)
        codes = _codes(starts + group * group_words, BITS, GROUP).to(factors.dtype)
        products = tl.dot(codes, factors, input_precision="ieee")
        if HAS_UNIT:
            code = tl.load(scales + (panel * groups + group) * _PANEL + lane).to(tl.int32)
            step = ((code << _SCALE_SHIFT) + _SCALE_BIAS).to(tl.float32, bitcast=True) * unit
            zero = -centre * step
        else:
            pair = scales + (panel * groups + group) * 2 * _PANEL + lane
            step = tl.load(pair + _PANEL).to(tl.float32) / (1 << BITS)
            zero = tl.load(pair).to(tl.float32) + step / 2
        total += (
            step[:, None] * products + zero[:, None] * tl.sum(factors.to(tl.float32), 0)[None, :]
        )
    places = out + (split * rows + row[None, :]) * outputs + output[:, None]
    tl.store(places, total, (output < outputs)[:, None] & (row < rows)[None, :])


def plan(x: torch.Tensor, weight: Any) -> tuple[Launch, torch.Tensor]:
    """The launch for `x` `[rows, inputs]`, and its result `[splits, rows, outputs]`."""
    grid, (panels, groups, *_) = weight.grid, weight.scales.shape
    is_few = len(x) <= FEW_ROWS or x.dtype is torch.float32
    rows = FEW_ROWS if is_few else MANY_ROWS
    blocks = triton.cdiv(len(x), rows)
    split_groups = max(MIN_SPLIT_GROUPS, triton.cdiv(groups * panels * blocks, PROGRAMS))
    splits = triton.cdiv(groups, split_groups)
    out = x.new_empty(
        splits, len(x), weight.outputs, dtype=torch.float32 if splits > 1 else x.dtype
    )
    arguments = (
        *(x, weight.data, weight.scales, out, len(x), weight.outputs, weight.inputs, split_groups),
        *(grid.unit or 0.0, float(grid.centre), grid.bits, grid.group, grid.unit is not None, rows),
    )
    return Launch(multiply_packed, (blocks, panels, splits), arguments, {"num_warps": 4}), out


def multiply(x: torch.Tensor, weight: Any) -> torch.Tensor:
    """`[rows, outputs]` for `x` `[rows, inputs]`, without the bias."""
    if x.device != weight.data.device:
        raise ValueError(f"the input is on {x.device} and the weight on {weight.data.device}")
    launch, out = plan(x.contiguous(), weight)
    launch.run()
    return out[0] if len(out) == 1 else out.sum(0).to(x.dtype)
