"""Products with a packed matrix, in one launch or through cuBLAS, and lookups of its rows."""

import torch
import triton
import triton.language as tl

from quant.grids import UNSIGNED
from quant.kernels.gpu.codes import as_floats, load_pairs, load_step_and_zero
from quant.kernels.gpu.hadamard import mixed
from quant.kernels.gpu.launch import Launch
from quant.kernels.gpu.symmetric import RUN, SHRINK, load_runs
from quant.kernels.gpu.tiles import tile_for, tile_product
from quant.kernels.operand import Operand
from quant.weights import PANEL_OUTPUTS

# More rows than this go through cuBLAS. It comes from arithmetic, and has not been timed.
# Dequantizing moves 2.5 bytes for each 4-bit weight, in which time an A100 does 380 operations and
# an H100 740. The fused kernel's second product wastes 2 for each row: even at 190 and 370 rows.
FUSED_ROWS = 256
# float32 has no tensor cores to hide that second product.
FUSED_FLOAT32_ROWS = 32
# The most dense weights that exist at a time. A 12,288 x 4,096 matrix fits whole.
SCRATCH_BYTES = 128 << 20
# A program of `dequantize_rows` takes so many rows and inputs.
_ROWS, _INPUTS = 16, 256
_UNSIGNED = tl.constexpr(UNSIGNED)


@triton.jit(do_not_specialize=["rows"])
def multiply_packed(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    unit: tl.tensor | None,
    centre: float,
    headroom: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    first = tl.program_id(1) * OUTPUTS
    output = first + tl.arange(0, OUTPUTS)[:, None]
    is_row, is_output = row < rows, output < outputs
    # Every tile lies inside the padded matrix, and without a mask its loads stay wide.
    total = headroom * tile_product(
        x + row * inputs, is_row, data, scales, first, None, inputs, 1, unit, centre,
        BITS, GROUP, KIND, SPLITS, OUTPUTS, STAGES,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + output, is_output).to(tl.float32)
    tl.store(out + row * outputs + output, total, is_row & is_output)


@triton.jit(do_not_specialize=["count"])
def dequantize_rows(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor | None,
    first: int,
    count: int,
    outputs: int,
    inputs: int,
    unit: tl.tensor | None,
    centre: float,
    rotation: tl.tensor | None,
    headroom: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes `count` rows: those of `ids`, or else those from `first` on.

    A program takes `PARTS` groups of each, or runs if the grid is symmetric. It undoes `rotation`.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    part = (tl.program_id(1) * PARTS + tl.arange(0, PARTS))[:, None, None]
    groups = tl.cdiv(inputs, GROUP)
    if ids is None:
        output, is_known = first + row, tl.full(row.shape, 1, tl.int1)
    else:
        wanted = tl.load(ids + row, row < count, -1)
        output, is_known = wanted.to(tl.int32), (wanted >= 0) & (wanted < outputs)
    if KIND == _UNSIGNED:
        mask = is_known & (part < groups)
        pairs = load_pairs(data, output, part, groups, mask, BITS, GROUP)
        codes, _ = as_floats(pairs, BITS, tl.float32)
        step, zero = load_step_and_zero(scales, output, part, groups, mask, unit, centre, BITS)
        values = tl.reshape(codes, (PARTS, ROWS, GROUP)) * step + zero
    else:
        runs = load_runs(
            data, scales, output, part, groups, is_known, BITS, GROUP, KIND, tl.float32
        )
        values = tl.reshape(runs, (PARTS, ROWS, RUN)) * (tl.load(unit) * SHRINK)
    column = part * values.shape[2] + tl.arange(0, values.shape[2])
    if rotation is not None:
        values = mixed(values) * tl.load(rotation + column, column < inputs)
    values = tl.where(is_known, values * headroom, float("nan"))
    tl.store(out + row.to(tl.int64) * inputs + column, values, (row < count) & (column < inputs))


def plan(x: torch.Tensor, matrix: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> Launch:
    """The fused product of `x` `[rows, inputs]` into `out` `[rows, outputs]`."""
    tile = tile_for(x, matrix, len(x), matrix.outputs)
    grid = (triton.cdiv(len(x), tile.rows), triton.cdiv(matrix.outputs, tile.outputs))
    arguments = (
        *(x, matrix.data, matrix.scales, bias, out, len(x), matrix.outputs, matrix.inputs),
        *(matrix.unit, matrix.centre, matrix.headroom(x.dtype)),
    )
    return Launch(multiply_packed, grid, arguments, tile.options(x, matrix))


def plan_rows(matrix: Operand, ids: torch.Tensor | int, out: torch.Tensor) -> Launch:
    """Fills `out` `[n, inputs]` with the rows `ids` `[n]`, or with those from this panel's on.

    The former are a lookup's. The latter are for a product with `rotated_input`.
    """
    listed, first = (None, ids) if isinstance(ids, int) else (ids, 0)
    basis = (None, matrix.headroom(out.dtype)) if listed is None else (matrix.rotation, 1.0)
    size = matrix.group if matrix.kind == UNSIGNED else RUN.value
    parts = max(1, min(_INPUTS, triton.next_power_of_2(matrix.inputs)) // size)
    grid = (triton.cdiv(len(out), _ROWS), triton.cdiv(matrix.inputs, parts * size))
    arguments = (
        *(out, matrix.data, matrix.scales, listed, first, len(out), matrix.outputs, matrix.inputs),
        *(matrix.unit, matrix.centre, *basis, matrix.bits, matrix.group, matrix.kind, parts, _ROWS),
    )
    return Launch(dequantize_rows, grid, arguments, {"num_warps": 4})


def multiply(x: torch.Tensor, matrix: Operand, bias: torch.Tensor | None) -> torch.Tensor:
    """`[rows, outputs]` for a contiguous `rotated_input` `x` `[rows, inputs]`."""
    out = x.new_empty(len(x), matrix.outputs)
    if len(x) <= (FUSED_FLOAT32_ROWS if x.dtype is torch.float32 else FUSED_ROWS):
        plan(x, matrix, bias, out).run()
        return out
    step = max(1, SCRATCH_BYTES // (x[0].nbytes * PANEL_OUTPUTS)) * PANEL_OUTPUTS
    x, scratch = x.detach(), x.new_empty(min(step, matrix.outputs), matrix.inputs)
    for first in range(0, matrix.outputs, step):
        # cuBLAS writes a range of columns in place.
        part = out[:, first : first + step]
        plan_rows(matrix, first, dense := scratch[: part.shape[1]]).run()
        if bias is None:
            torch.mm(x, dense.T, out=part)
        else:
            torch.addmm(bias[first : first + step].to(x.dtype), x, dense.T, out=part)
    return out
