"""Quantizes rows into their pages. `kvcache.quantization` has the formulas and the byte order."""

import triton
import triton.language as tl

from kvcache.kernels.gpu import numbers

TINY = tl.constexpr(1e-30)


@triton.jit
def put(
    data: tl.tensor, places: tl.tuple, rows: tl.tensor, channel: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Stores `rows` `[ROWS, columns]`. Narrow codes need the columns field by field."""
    pages, slots, wanted = places
    page, slot = (data + pages * LAYOUT.page_bytes)[:, None], slots[:, None]
    inside = (channel < LAYOUT.dim)[None, :]
    if LAYOUT.bits <= 8:
        codes, scale, offset = _encode(rows, inside, LAYOUT)
        scales = (page + LAYOUT.code_bytes).to(tl.pointer_type(tl.int16)) + slot
        tl.store(scales, numbers.bfloat16_bits(scale), wanted[:, None])
        if LAYOUT.affine:
            tl.store(scales + 64, numbers.bfloat16_bits(offset), wanted[:, None])
    if LAYOUT.bits < 8:
        _put_narrow(page, slot, wanted[:, None], codes, LAYOUT)
    else:
        at = (
            channel[None, :] * 64 + slot
            if LAYOUT.holds_keys
            else slot * LAYOUT.dim + channel[None, :]
        )
        mask = wanted[:, None] & inside
        if LAYOUT.bits == 32:
            tl.store(page.to(tl.pointer_type(tl.float32)) + at, rows, mask)
        elif LAYOUT.is_float16:
            tl.store(page.to(tl.pointer_type(tl.float16)) + at, rows, mask)
        elif LAYOUT.bits == 16:
            tl.store(page.to(tl.pointer_type(tl.int16)) + at, numbers.bfloat16_bits(rows), mask)
        else:
            tl.store(page + at, codes.to(tl.uint8), mask)


@triton.jit
def _put_narrow(
    page: tl.tensor, slot: tl.tensor, wanted: tl.tensor, codes: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    ROWS: tl.constexpr = codes.shape[0]
    shifts, column = tl.arange(0, LAYOUT.fields) * LAYOUT.bits, tl.arange(0, LAYOUT.width)[None, :]
    if LAYOUT.holds_keys:
        fields = codes.reshape(ROWS, LAYOUT.width // 4, LAYOUT.fields, 4)
        packed = tl.sum(fields << shifts[None, None, :, None], 2).reshape(ROWS, LAYOUT.width)
        at = (column // 4 * 64 + slot) * 4 + column % 4
    else:
        packed = tl.sum(
            codes.reshape(ROWS, LAYOUT.fields, LAYOUT.width) << shifts[None, :, None], 1
        )
        at = (slot // 4 * LAYOUT.columns + column) * 4 + slot % 4
    tl.store(page + at, packed.to(tl.uint8), wanted & (column < LAYOUT.columns))


@triton.jit
def _encode(rows: tl.tensor, inside: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Codes shaped as `rows`, and scales and offsets `[ROWS, 1]`. Padding is zero in `rows`."""
    TOP: tl.constexpr = 2.0**LAYOUT.bits - 1
    offset = tl.zeros((rows.shape[0], 1), tl.float32)
    if LAYOUT.affine:
        low = tl.min(tl.where(inside, rows, float("inf")), 1, keep_dims=True)
        high = tl.max(tl.where(inside, rows, float("-inf")), 1, keep_dims=True)
        if LAYOUT.rank:
            limit = _ranked_size(rows, inside, LAYOUT.rank)
            low, high = tl.clamp(low, -limit, limit), tl.clamp(high, -limit, limit)
        offset = _rounded(low)
        scale = _rounded(tl.maximum(high - offset, 0) / TOP)
        codes = _cut(rows - offset, scale, 0.5, TOP)
    elif LAYOUT.bits == 8:
        scale = _rounded(tl.max(tl.abs(rows), 1, keep_dims=True) / 127)
        codes = _cut(rows, scale, 128.0, TOP)
    else:
        squares = tl.sum(rows * rows, 1, keep_dims=True)
        codes = _cut(rows, LAYOUT.step * tl.sqrt(squares / LAYOUT.dim), (TOP + 1) / 2, TOP)
        scale = squares / tl.maximum(tl.sum(rows * (codes - TOP / 2), 1, keep_dims=True), TINY)
    return codes, scale, offset


@triton.jit
def _cut(x: tl.tensor, step: tl.tensor, START: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    return tl.clamp(x / tl.maximum(step, TINY) + START, 0.0, TOP).to(tl.int32)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    return numbers.from_bfloat16_bits(numbers.bfloat16_bits(x))


@triton.jit
def _ranked_size(rows: tl.tensor, inside: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """Each row's `RANK`th smallest magnitude, found bit by bit. Their bits sort the same."""
    sizes = tl.where(inside, tl.abs(rows).to(tl.int32, bitcast=True), 2**31 - 1)
    found = tl.zeros((rows.shape[0], 1), tl.int32)
    for bit in range(31):
        tried = found | (2**30 >> bit)
        found = tl.where(
            tl.sum((sizes < tried).to(tl.int32), 1, keep_dims=True) < RANK, tried, found
        )
    return found.to(tl.float32, bitcast=True)
