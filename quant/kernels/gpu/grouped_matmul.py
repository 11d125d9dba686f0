"""Sorts tokens by expert, and multiplies each block of them by its expert's matrix.

A launch's shape depends only on the number of pairs. Each program finds its expert on the device,
so only the chosen experts' weights are read, and in place.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from quant.kernels.gpu.launch import Launch
from quant.kernels.gpu.tiles import SPLIT_ROWS, tile_for, tile_product
from quant.kernels.operand import Operand

# torch has a grouped kernel for bfloat16 on these major compute capabilities, and fewer groups
# than this. Everywhere else it reads the offsets on the host, and loops.
TORCH_MAJORS, TORCH_GROUPS = (9, 10), 1024


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    chosen: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    pairs: int,
    experts: int,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert and a last one for the skipped pairs."""
    expert, at = tl.program_id(0), 0
    for first in range(0, pairs, BLOCK):
        ids = _experts_of(chosen, first + tl.arange(0, BLOCK), pairs, experts)
        at += tl.sum((ids < expert).to(tl.int32))
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own = (_experts_of(chosen, pair, pairs, experts) == expert) & (pair < pairs)
        tl.store(order + at + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        at += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, at, expert < experts)


@triton.jit
def _experts_of(chosen: tl.tensor, pair: tl.tensor, pairs: int, experts: int) -> tl.tensor:
    ids = tl.load(chosen + pair, pair < pairs, -1)
    return tl.where((ids >= 0) & (ids < experts), ids, experts)


@triton.jit
def multiply_experts(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    experts: int,
    pairs_per_row: int,
    outputs: int,
    inputs: int,
    expert_stride: int,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    unit: tl.tensor | None,
    centre: float,
    headroom: float,
    EXPERTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each expert's pairs are cut into blocks. A program takes one, and a tile of its `outputs`."""
    each = tl.arange(0, EXPERTS)
    starts = tl.load(ends + each - 1, (each > 0) & (each < experts), 0)
    blocks = tl.cdiv(tl.load(ends + each, each < experts, 0) - starts, ROWS)
    is_before = tl.cumsum(blocks, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= experts:
        return
    block = tl.program_id(0) - tl.sum(tl.where(is_before, blocks, 0))
    at = tl.load(ends + expert - 1, expert > 0, 0) + block * ROWS + tl.arange(0, ROWS)[None, :]
    is_row = at < tl.load(ends + expert)
    pair = tl.load(order + at, is_row, 0)

    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_output, stacked = output < outputs, expert * outputs + output
    if scales is None:
        data += expert.to(tl.int64) * expert_stride + output * OUTPUT_STRIDE
    total = headroom * tile_product(
        x + (pair // pairs_per_row).to(tl.int64) * inputs, is_row, data, scales,
        expert * outputs + tl.program_id(1) * OUTPUTS, (expert + 1) * outputs, inputs,
        INPUT_STRIDE, unit, centre, BITS, GROUP, KIND, SPLITS, OUTPUTS, STAGES,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + stacked, is_output).to(tl.float32)
    tl.store(out + pair.to(tl.int64) * outputs + output, total, is_row & is_output)


def plan_routes(chosen: torch.Tensor, order: torch.Tensor, ends: torch.Tensor) -> Launch:
    """Fills `Routes` from `chosen` `[pairs]`."""
    arguments = (chosen, order, ends, len(chosen), len(ends), 512)
    return Launch(sort_pairs, (len(ends) + 1,), arguments, {"num_warps": 4})


def plan(
    x: torch.Tensor,
    stack: Operand,
    order: torch.Tensor,
    ends: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Launch:
    """As `grouped_linear`, into `out` `[pairs, outputs]`."""
    (pairs, outputs), experts = out.shape, len(ends)
    used = min(pairs, experts)
    tile = tile_for(x, stack, _busy_rows(pairs, experts), used * outputs)
    grid = (min(pairs, pairs // tile.rows + used), triton.cdiv(outputs, tile.outputs))
    arguments = (
        *(x, stack.data, stack.scales, bias if bias is None else bias.contiguous(), out),
        *(order, ends, experts, pairs // len(x), outputs, stack.inputs),
        *(stack.data.stride() if stack.scales is None else (1, 1, 1)),
        *(stack.unit, stack.centre, stack.headroom(x.dtype), triton.next_power_of_2(experts)),
    )
    return Launch(multiply_experts, grid, arguments, tile.options(x, stack))


def multiply(
    x: torch.Tensor,
    stack: Operand,
    order: torch.Tensor,
    ends: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """As `plan`. With few rows, sorting them for torch's kernel would cost more than it saves."""
    if _busy_rows(len(order), len(ends)) <= SPLIT_ROWS or not _torch_has_kernel(x, stack):
        plan(x, stack, order, ends, bias, out).run()
        return
    products = F.grouped_mm(x[order // (len(order) // len(x))], stack.data.mT, offs=ends)
    if bias is not None:
        places = torch.arange(len(order), dtype=ends.dtype, device=x.device)
        products += bias[torch.searchsorted(ends, places, right=True).clamp_(max=len(ends) - 1)]
    out.index_copy_(0, order.long(), products)


def _busy_rows(pairs: int, experts: int) -> int:
    """Twice the mean, so that most experts' rows fit one block."""
    return triton.cdiv(2 * pairs, experts)


def _torch_has_kernel(x: torch.Tensor, stack: Operand) -> bool:
    data = stack.data
    return (
        x.is_cuda
        and data.dtype is torch.bfloat16
        and torch.cuda.get_device_capability(x.device)[0] in TORCH_MAJORS
        and len(data) < TORCH_GROUPS
        # Its rows must be aligned to 16 bytes.
        and (data.is_contiguous() or data.mT.is_contiguous())
        and not (data.shape[1] % 8 or data.shape[2] % 8 or data.data_ptr() % 16)
    )
