"""Selection and compaction. They run once in 64 steps, so a program takes a whole head."""

import torch
import triton
import triton.language as tl

from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.quantization.layout import Pages
from quant.kernels.gpu.launch import Launch

PAGE = tl.constexpr(PAGE_TOKENS)
SELECT_TILE = 1024
MOVED_BYTES = 4096


@triton.jit
def _keys(priorities: tl.tensor, places: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Sort keys from 0 to 2^32 in the same order as the floats, and -1 past the end."""
    bits = tl.load(priorities + places, places < size, 0.0).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(places < size, tl.where(bits < 0, -1 - bits, bits + 2147483648), -1)


@triton.jit
def _reaching(
    priorities: tl.tensor, size: tl.tensor, cut: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros([TILE], tl.int32)
    for first in range(0, size, TILE):
        counts += (_keys(priorities, first + tl.arange(0, TILE), size) >= cut).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["size", "count"])
def select_rows(
    priorities: tl.tensor,
    order: tl.tensor,
    all_kept: tl.tensor,
    movers: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    priorities, order, movers = priorities + row * size, order + row * size, movers + row * size
    lanes = tl.arange(0, TILE)
    passing = tl.zeros([TILE], tl.int32)
    for first in range(0, size, TILE):
        inside = first + lanes < size
        passing += (inside & (tl.load(priorities + first + lanes, inside) >= threshold)).to(
            tl.int32
        )
    kept = tl.minimum(tl.sum(passing), count)
    tl.store(all_kept + row, kept)

    cut, bit = tl.zeros([], tl.int64), tl.full([], 2147483648, tl.int64)
    for _ in range(32):
        cut = tl.where(_reaching(priorities, size, cut + bit, TILE) >= kept, cut + bit, cut)
        bit = bit >> 1

    # Earlier ties are evicted. The nth gap is marked -n, then filled by the nth moved survivor.
    losing = _reaching(priorities, size, cut, TILE) - kept
    gaps, moved = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, size, TILE):
        places = first + lanes
        keys = _keys(priorities, places, size)
        ties = (keys == cut).to(tl.int32)
        stays = (keys > cut) | ((keys == cut) & (tl.cumsum(ties) > losing))
        is_gap, moves = ~stays & (places < kept), stays & (places >= kept)
        numbers = gaps + tl.cumsum(is_gap.to(tl.int32))
        tl.store(order + places, tl.where(is_gap, -numbers, places), places < size)
        tl.store(movers + moved + tl.cumsum(moves.to(tl.int32)) - 1, places, moves)
        losing -= tl.sum(ties)
        gaps += tl.sum(is_gap.to(tl.int32))
        moved += tl.sum(moves.to(tl.int32))
    tl.debug_barrier()
    for first in range(0, kept, TILE):
        marks = tl.load(order + first + lanes, first + lanes < kept, 0)
        tl.store(order + first + lanes, tl.load(movers - marks - 1, marks < 0), marks < 0)


@triton.jit
def _addresses(
    data: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    CODES: tl.constexpr,
    ROW: tl.constexpr,
    PIECE: tl.constexpr,
    TOGETHER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`[tokens, WIDTH]`: where each byte of these rows is."""
    byte, slot = tl.arange(0, WIDTH)[None, :], (slots % PAGE)[:, None]
    code = (slot - slot % TOGETHER) * CODES + (byte // PIECE * TOGETHER + slot % TOGETHER) * PIECE
    scale = (byte - byte % 2) * PAGE + 2 * slot + byte % 2
    within = tl.where(byte < CODES, code + byte % PIECE, scale)
    return data + pages.to(tl.int64)[:, None] * (PAGE * ROW) + within


@triton.jit(do_not_specialize=["columns", "size", "tail", "moved_tail"])
def compact_pool(
    data: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    order: tl.tensor,
    all_kept: tl.tensor,
    columns: tl.tensor,
    size: tl.tensor,
    tail: tl.tensor,
    moved_tail: tl.tensor,
    CODES: tl.constexpr,
    ROW: tl.constexpr,
    PIECE: tl.constexpr,
    TOGETHER: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    table, kept = table + head * columns, tl.load(all_kept + head)
    start = tl.load(lengths + head) - tail - size
    for first in range(0, kept + moved_tail, TILE):
        places = first + tl.arange(0, TILE)
        chosen = tl.load(order + head * size + places, places < kept, 0)
        sources = start + tl.where(places < kept, chosen, places - kept + size)
        targets = start + places
        moves = (places < kept + moved_tail) & (sources != targets)
        mask = moves[:, None] & (tl.arange(0, WIDTH) < ROW)[None, :]
        pages = tl.load(table + sources // PAGE, moves, 0)
        rows = tl.load(_addresses(data, pages, sources, CODES, ROW, PIECE, TOGETHER, WIDTH), mask)
        # Rows only move towards the start, so a tile can overwrite no source but its own.
        tl.debug_barrier()
        pages = tl.load(table + targets // PAGE, moves, 0)
        tl.store(_addresses(data, pages, targets, CODES, ROW, PIECE, TOGETHER, WIDTH), rows, mask)


@triton.jit(do_not_specialize=["size", "tail"])
def shift_residual(
    data: tl.tensor,
    before: tl.tensor,
    residuals: tl.tensor,
    lengths: tl.tensor,
    all_kept: tl.tensor,
    size: tl.tensor,
    tail: tl.tensor,
    sinks: tl.constexpr,
    residual_pages: tl.constexpr,
    CODES: tl.constexpr,
    ROW: tl.constexpr,
    PIECE: tl.constexpr,
    TOGETHER: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`before` is a copy of this sequence's residual window."""
    head, ages = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    mask = (ages < tail)[:, None] & (tl.arange(0, WIDTH) < ROW)[None, :]
    place = tl.load(lengths + head) - 1 - ages - sinks
    sources = sinks + place % (residual_pages * PAGE - sinks)
    targets = sinks + (place - size + tl.load(all_kept + head)) % (residual_pages * PAGE - sinks)
    pages = head * residual_pages + sources // PAGE
    rows = tl.load(_addresses(before, pages, sources, CODES, ROW, PIECE, TOGETHER, WIDTH), mask)
    pages = (tl.load(residuals) * tl.num_programs(1) + head) * residual_pages + targets // PAGE
    tl.store(_addresses(data, pages, targets, CODES, ROW, PIECE, TOGETHER, WIDTH), rows, mask)


def plan_select(
    priorities: torch.Tensor, count: int, threshold: float, order: torch.Tensor, kept: torch.Tensor
) -> Launch:
    """The launch for `kvcache.kernels.select`, which documents the shapes."""
    if priorities.dtype is not torch.float32 or not priorities.is_contiguous():
        raise ValueError("priorities must be contiguous float32")
    numbers = (priorities.shape[-1], count, float(threshold), SELECT_TILE)
    arguments = (priorities, order, kept, torch.empty_like(order), *numbers)
    return Launch(select_rows, (kept.numel(),), arguments, {"num_warps": 8})


def plan_compact(
    layer: Layer, batch: Batch, order: torch.Tensor, kept: torch.Tensor, tail: int, moves_tail: bool
) -> list[Launch]:
    """The launches for `kvcache.kernels.compact`, which documents the shapes."""
    (heads, size), fmt, options = order.shape, layer.spec.format, {"num_warps": 8, "num_stages": 1}
    tables = (batch.table, batch.lengths, order, kept, batch.table.shape[2])
    launches = []
    for pool in layer.pools:
        arguments = (pool.data, *tables, size, tail, tail * moves_tail, *_row_layout(pool))
        launches.append(Launch(compact_pool, (heads,), arguments, options))
    for residual in layer.residuals if fmt.residual_pages else ():
        windows = residual.data.unflatten(0, (-1, heads * fmt.residual_pages))
        before = windows.index_select(0, batch.residuals)
        layout, held = _row_layout(residual), min(tail, fmt.residual_capacity)
        tensors = (residual.data, before, batch.residuals, batch.lengths, kept)
        arguments = (*tensors, size, held, fmt.sinks, fmt.residual_pages, *layout)
        grid = (triton.cdiv(held, layout[-1]), heads)
        launches.append(Launch(shift_residual, grid, arguments, options))
    return launches


def _row_layout(pages: Pages) -> tuple[int, ...]:
    """The kernels' constants for a row's byte layout. See `kvcache.quantization.layout`."""
    bits, row = pages.codec.bits, pages.codec.row_bytes(pages.dim)
    codes, width = pages.dim * bits // 8, triton.next_power_of_2(row)
    if pages.holds_keys:
        piece, together = 4 if bits < 8 else bits // 8, PAGE_TOKENS
    else:
        piece, together = 1 if bits < 8 else codes, 4
    return codes, row, piece, together, width, MOVED_BYTES // width
