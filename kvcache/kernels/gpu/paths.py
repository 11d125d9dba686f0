"""Moves the accepted paths' rows in all layers, with one launch for each layout of rows."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kvcache.kernels.gpu.row_bytes import PAGE, row_addresses, row_layout
from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from quant.kernels.gpu.launch import Launch
from quant.transfers import upload

TOKENS = tl.constexpr(MAX_DECODE_TOKENS)
MOVED_BYTES = tl.constexpr(128)


@triton.jit
def _places(located: tl.tensor, at: tl.tensor, moves: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """The pages and slots of the positions `at` `[TOKENS]`."""
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    ids, size = tl.load(located + 2).to(tl.pointer_type(tl.int32)), tl.load(located + 3)
    if WINDOW:
        sinks = tl.load(located + 4)
        at = tl.where(at < sinks, at, sinks + (at - sinks) % (size * PAGE - sinks))
        return (tl.load(ids + sequence) * heads + head) * size + at // PAGE, at
    else:
        return tl.load(ids + (sequence * heads + head) * size + at // PAGE % size, moves, 0), at


@triton.jit
def move_paths(
    located: tl.tensor, paths: tl.tensor, LAYOUT: tl.constexpr, WINDOW: tl.constexpr
) -> None:
    """The grid is heads, sequences, and the rows of `located`, which `plan` describes."""
    located += 5 * tl.program_id(2)
    data = tl.load(located).to(tl.pointer_type(tl.uint8))
    lengths = tl.load(located + 1).to(tl.pointer_type(tl.int32))
    length = tl.load(lengths + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0))
    depths = tl.arange(0, TOKENS)
    tokens = tl.load(paths + tl.program_id(1) * TOKENS + depths)
    moves = tokens != depths
    old_pages, old_slots = _places(located, length + tokens, moves, WINDOW)
    new_pages, new_slots = _places(located, length + depths, moves, WINDOW)
    for first in range(0, LAYOUT[1], MOVED_BYTES):
        byte = first + tl.arange(0, MOVED_BYTES)[None, :]
        mask = moves[:, None] & (byte < LAYOUT[1])
        rows = tl.load(row_addresses(data, old_pages, old_slots, byte, LAYOUT), mask)
        # One row's target may be another's source.
        tl.debug_barrier()
        tl.store(row_addresses(data, new_pages, new_slots, byte, LAYOUT), rows, mask)


def plan(operands: Sequence[tuple[Layer, Batch]], paths: torch.Tensor) -> list[Launch]:
    """The launches for `kvcache.kernels.keep_paths`. `paths` is int32 `[sequences, 32]`."""
    alike: dict[tuple[Any, ...], list[tuple[int, ...]]] = {}
    for layer, batch in operands:
        fmt, lengths = layer.spec.format, batch.lengths.data_ptr()
        in_pool = (lengths, batch.table.data_ptr(), batch.table.shape[2], 0)
        in_window = (lengths, batch.residuals.data_ptr(), fmt.residual_pages, fmt.sinks)
        parts = [(pages, False, in_pool) for pages in layer.pools]
        parts += [(pages, True, in_window) for pages in layer.residuals if fmt.residual_pages]
        for pages, is_window, numbers in parts:
            key = (layer.spec.heads, row_layout(pages), is_window)
            alike.setdefault(key, []).append((pages.data.data_ptr(), *numbers))
    located = upload([row for rows in alike.values() for row in rows], paths.device)
    shares = located.split([*map(len, alike.values())])
    return [
        Launch(move_paths, (heads, len(paths), len(own)), (own, paths, *constants), {})
        for (heads, *constants), own in zip(alike, shares, strict=True)
    ]
