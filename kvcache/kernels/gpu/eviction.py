"""Selection and compaction. They run once in 64 steps, so a program takes a whole head."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kvcache.kernels.gpu.row_bytes import PAGE, row_addresses, row_layout
from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import Format
from kvcache.quantization.layout import Pages
from quant.kernels.gpu.launch import Launch
from quant.transfers import upload

SELECT_TILE = 1024
MOVED_BYTES = 4096
SHIFTED_BYTES = 8192
# Left to itself, ptxas spills the widest rows to save registers.
OPTIONS = {"num_warps": 8, "num_stages": 1, "maxnreg": 255}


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
def _close_gaps(
    data: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    kept: tl.tensor,
    moved_tail: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One head's `size` candidates begin at `start`."""
    byte = tl.arange(0, WIDTH)[None, :]
    for first in range(0, kept + moved_tail, TILE):
        places = first + tl.arange(0, TILE)
        chosen = tl.load(order + places, places < kept, 0)
        sources = start + tl.where(places < kept, chosen, places - kept + size)
        targets = start + places
        moves = (places < kept + moved_tail) & (sources != targets)
        mask = moves[:, None] & (byte < LAYOUT[1])
        pages = tl.load(table + sources // PAGE, moves, 0)
        rows = tl.load(row_addresses(data, pages, sources, byte, LAYOUT), mask)
        # Rows only move towards the start, so a tile can overwrite no source but its own.
        tl.debug_barrier()
        pages = tl.load(table + targets // PAGE, moves, 0)
        tl.store(row_addresses(data, pages, targets, byte, LAYOUT), rows, mask)


@triton.jit
def _rotate(
    data: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    dropped: tl.tensor,
    tail: tl.tensor,
    SINKS: tl.constexpr,
    PAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Shifts one head's residual window in place: a tile is a few bytes of all its rows."""
    ages, capacity = tl.arange(0, TILE), PAGES * PAGE - SINKS
    is_held = (ages < tl.minimum(tail, capacity))[:, None]
    place = length - 1 - ages - SINKS
    sources, targets = SINKS + place % capacity, SINKS + (place - dropped) % capacity
    for first in range(0, LAYOUT[1], WIDTH):
        byte = first + tl.arange(0, WIDTH)[None, :]
        mask = is_held & (byte < LAYOUT[1])
        pages = window * PAGES + sources // PAGE
        rows = tl.load(row_addresses(data, pages, sources, byte, LAYOUT), mask)
        tl.debug_barrier()
        pages = window * PAGES + targets // PAGE
        tl.store(row_addresses(data, pages, targets, byte, LAYOUT), rows, mask)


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
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    table, order = table + head * columns, order + head * size
    start, kept = tl.load(lengths + head) - tail - size, tl.load(all_kept + head)
    _close_gaps(data, table, order, start, size, kept, moved_tail, LAYOUT, TILE, WIDTH)


@triton.jit(do_not_specialize=["size", "tail"])
def shift_residual(
    data: tl.tensor,
    residuals: tl.tensor,
    lengths: tl.tensor,
    all_kept: tl.tensor,
    size: tl.tensor,
    tail: tl.tensor,
    SINKS: tl.constexpr,
    PAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    window = tl.load(residuals) * tl.num_programs(0) + head
    length, dropped = tl.load(lengths + head), size - tl.load(all_kept + head)
    _rotate(data, window, length, dropped, tail, SINKS, PAGES, LAYOUT, TILE, WIDTH)


@triton.jit
def _locate(located: tl.tensor, cuts: tl.tensor) -> tl.tuple:
    """On a grid of heads, sequences and layers: the layer's pages, and the sequence's `Cut`."""
    data = tl.load(located + 2 * tl.program_id(2)).to(tl.pointer_type(tl.uint8))
    cut = cuts + 3 * tl.program_id(1)
    return data, tl.load(cut), tl.load(cut + 1), tl.load(cut + 2)


@triton.jit(do_not_specialize=["columns", "layers", "width"])
def compact_pools(
    located: tl.tensor,
    cuts: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    order: tl.tensor,
    columns: tl.tensor,
    layers: tl.tensor,
    width: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`located` has the address of each pool, and its layer's index in `order`."""
    data, size, kept, tail = _locate(located, cuts)
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    layer, row = tl.load(located + 2 * tl.program_id(2) + 1), sequence * heads + head
    order += ((sequence * layers + layer) * heads + head) * width
    start = tl.load(lengths + row) - tail - size
    _close_gaps(data, table + row * columns, order, start, size, kept, 0, LAYOUT, TILE, WIDTH)


@triton.jit
def shift_residuals(
    located: tl.tensor,
    cuts: tl.tensor,
    residuals: tl.tensor,
    lengths: tl.tensor,
    SINKS: tl.constexpr,
    PAGES: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    data, size, kept, tail = _locate(located, cuts)
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    window = tl.load(residuals + sequence) * heads + head
    length = tl.load(lengths + sequence * heads + head)
    _rotate(data, window, length, size - kept, tail, SINKS, PAGES, LAYOUT, TILE, WIDTH)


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
    (heads, size), fmt, launches = order.shape, layer.spec.format, []
    tables = (batch.table, batch.lengths, order, kept, batch.table.shape[2])
    for pool in layer.pools:
        arguments = (pool.data, *tables, size, tail, tail * moves_tail, *_pool_constants(pool))
        launches.append(Launch(compact_pool, (heads,), arguments, OPTIONS))
    for residual in layer.residuals if fmt.residual_pages else ():
        tensors = (residual.data, batch.residuals, batch.lengths, kept)
        arguments = (*tensors, size, tail, *_window_constants(residual, fmt))
        launches.append(Launch(shift_residual, (heads,), arguments, OPTIONS))
    return launches


def plan_compact_together(
    layers: Sequence[Layer], batch: Batch, order: torch.Tensor, cuts: Sequence[tuple[int, ...]]
) -> list[Launch]:
    """The launches for `kvcache.kernels.compact_together`: one for each layout of rows."""
    alike: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
    for index, layer in enumerate(layers):
        fmt = layer.spec.format
        parts = [((compact_pools, *_pool_constants(pool)), pool) for pool in layer.pools]
        if fmt.residual_pages:
            parts += [((shift_residuals, *_window_constants(x, fmt)), x) for x in layer.residuals]
        for key, pages in parts:
            alike.setdefault(key, []).append((pages.data.data_ptr(), index))
    located = upload([pair for pairs in alike.values() for pair in pairs], order.device)
    sizes, (sequences, _, heads, width) = upload(cuts, order.device, torch.int32), order.shape
    operands = {
        compact_pools: (
            batch.table,
            batch.lengths,
            order,
            batch.table.shape[2],
            len(layers),
            width,
        ),
        shift_residuals: (batch.residuals, batch.lengths),
    }
    launches = []
    shares = located.split([len(pairs) for pairs in alike.values()])
    for (kernel, *constants), own in zip(alike, shares, strict=True):
        arguments = (own, sizes, *operands[kernel], *constants)
        launches.append(Launch(kernel, (heads, sequences, len(own)), arguments, OPTIONS))
    return launches


def _pool_constants(pages: Pages) -> tuple[Any, ...]:
    layout = row_layout(pages)
    width = triton.next_power_of_2(layout[1])
    return layout, MOVED_BYTES // width, width


def _window_constants(pages: Pages, fmt: Format) -> tuple[Any, ...]:
    tile = triton.next_power_of_2(fmt.residual_capacity)
    return fmt.sinks, fmt.residual_pages, row_layout(pages), tile, max(1, SHIFTED_BYTES // tile)
