"""The two products of attention, for one tile of one page.

Tokens and channels are the products' rows, and query rows their columns: the tensor cores take 16
of the first but only 8 of the second. A byte's fields are separate products, so no code is moved.
The products see raw levels; scales and offsets touch only their results and the weights.
"""

import triton
import triton.language as tl

from kvcache.kernels.gpu import numbers
from kvcache.kernels.gpu.page_layout import PageLayout

TINY = tl.constexpr(1e-30)
TWO_DIGITS = tl.constexpr(127.0 * 256)


@triton.jit
def channels(LAYOUT: tl.constexpr, FIELD: tl.constexpr) -> tl.tensor:
    """The channel `[width]` that this field holds in each of a row's bytes."""
    column = tl.arange(0, LAYOUT.width)
    if LAYOUT.holds_keys:
        return (column // 4 * LAYOUT.fields + FIELD) * 4 + column % 4
    else:
        return FIELD * LAYOUT.columns + column


@triton.jit
def _load(
    page: tl.tensor, slot: tl.tensor, stored: tl.tensor, LAYOUT: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    """Keys `[TOKENS, width]` or values `[width, TOKENS]`.

    Any byte is a valid code, so only floats are masked by `stored` `[TOKENS]`.
    """
    WIDTH: tl.constexpr = LAYOUT.width
    if LAYOUT.bits >= 8:
        column, token = tl.arange(0, WIDTH), slot + tl.arange(0, TOKENS)
        if LAYOUT.holds_keys:
            at, mask = token[:, None] + column[None, :] * 64, column[None, :] < LAYOUT.dim
        else:
            at, mask = column[:, None] + token[None, :] * LAYOUT.dim, column[:, None] < LAYOUT.dim
            if LAYOUT.bits > 8:
                mask &= stored[None, :]
        if LAYOUT.bits == 8:
            tile = tl.load(page + at, mask)
        else:
            tile = numbers.load_floats(page, at, mask, LAYOUT.bits)
    elif LAYOUT.holds_keys:
        tile = _load_words(page + slot * 4, WIDTH // 4, LAYOUT.columns // 4, TOKENS, 64)
    else:
        tile = _load_words(page + slot * LAYOUT.columns, TOKENS // 4, 16, WIDTH, LAYOUT.columns)
    return tile


@triton.jit
def _load_words(
    start: tl.tensor,
    LINES: tl.constexpr,
    REAL_LINES: tl.constexpr,
    WORDS: tl.constexpr,
    REAL_WORDS: tl.constexpr,
) -> tl.tensor:
    """Bytes that lie as `[REAL_LINES][REAL_WORDS][4]`, as `[WORDS, LINES * 4]`.

    Neighbouring threads need the same word of four lines. So four lines are interleaved on the way
    to shared memory, 16 bytes at a time, and those threads then read four different banks.
    """
    byte = tl.arange(0, WORDS * 16)[None, :]
    line = tl.arange(0, LINES // 4)[:, None] * 4 + byte // 16 % 4
    within = byte // 64 * 16 + byte % 16
    mask = (line < REAL_LINES) & (byte // 64 < REAL_WORDS // 4)
    tile = tl.load(start + (line * (REAL_WORDS * 4) + within), mask)
    tile = tile.reshape(LINES // 4, WORDS // 4, 4, 4, 4).permute(1, 3, 0, 2, 4)
    return tile.reshape(WORDS, LINES * 4)


@triton.jit
def _scales(
    page: tl.tensor,
    slot: tl.tensor,
    LAYOUT: tl.constexpr,
    TOKENS: tl.constexpr,
    INTEGER: tl.constexpr,
) -> tl.tuple:
    """A stored row is `scale * level * unit + shift`. Both are `[TOKENS, 1]`, and may be NaN."""
    at = (page + LAYOUT.code_bytes).to(tl.pointer_type(tl.int16)) + slot + tl.arange(0, TOKENS)
    scale = numbers.from_bfloat16_bits(tl.load(at))
    shift = scale * (0.0 if INTEGER and LAYOUT.bits < 8 else 0.5)
    if LAYOUT.affine:
        shift += scale * ((2**LAYOUT.bits - 1) / 2) + numbers.from_bfloat16_bits(tl.load(at + 64))
    return scale[:, None], shift[:, None]


@triton.constexpr_function
def _has_shift(part: PageLayout, integer: bool) -> bool:
    return bool(part.affine or part.bits == 8 or not integer)


@triton.constexpr_function
def _precision(part: PageLayout) -> str | None:
    """The three parts of tf32x3 do not fit for a wide head."""
    return None if part.bits < 32 else "tf32x3" if part.width <= 256 else "ieee"


@triton.constexpr_function
def _unit(bits: int, integer: bool) -> float:
    return 2.0 ** (bits - 8) if integer else 1.0


@triton.jit
def load_queries(
    rows: tl.tensor, real: tl.tensor, KEYS: tl.constexpr, INTEGER: tl.constexpr
) -> tl.tuple:
    """The operands `[width, ROWS]`, their unit and their sums, from pointers `rows` `[ROWS]`."""
    inside = (tl.arange(0, KEYS.width) < KEYS.columns)[:, None] & real[None, :]
    peak, total, parts = tl.full(rows.shape, TINY, tl.float32), tl.zeros(rows.shape, tl.float32), ()
    for field in tl.static_range(tl.constexpr(KEYS.fields)):
        part = tl.load(rows[None, :] + channels(KEYS, field)[:, None], inside, 0)
        peak, total = tl.maximum(peak, tl.max(tl.abs(part), 0)), total + tl.sum(part, 0)
        parts += (part,)
    # A maximum drops NaN, and a sum keeps it.
    unit = peak + 0 * total

    operands = ()
    if KEYS.bits > 8:
        operands = (numbers.as_operand(parts[0], KEYS.bits),)
    elif not INTEGER:
        for field in tl.static_range(tl.constexpr(KEYS.fields)):
            operands += ((parts[field] / peak[None, :]).to(tl.float16),)
    elif KEYS.bits == 8:
        # One digit would add as much error as these keys have.
        operands = numbers.digits(parts[0] * (1 / peak * TWO_DIGITS)[None, :])
        unit /= TWO_DIGITS
    else:
        for field in tl.static_range(tl.constexpr(KEYS.fields)):
            operands += (numbers.digits(parts[field] * (127 / peak)[None, :])[1],)
        unit /= 127
    return operands, unit * _unit(KEYS.bits, INTEGER), total


@triton.jit
def logits(
    page: tl.tensor,
    slot: tl.tensor,
    stored: tl.tensor,
    queries: tl.tuple,
    KEYS: tl.constexpr,
    INTEGER: tl.constexpr,
) -> tl.tensor:
    """`[TOKENS, ROWS]`, undefined where no token is stored."""
    TOKENS: tl.constexpr = stored.shape[0]
    operands, unit, total = queries
    tile = _load(page, slot, stored, KEYS, TOKENS)
    if KEYS.bits > 8:
        result = tl.dot(tile, operands[0], input_precision=_precision(KEYS))
    else:
        sums = tl.zeros((TOKENS, unit.shape[0]), tl.int32 if INTEGER else tl.float32)
        if INTEGER and KEYS.bits == 8:
            sums = _two_digit_dot(numbers.integer_levels(tile, 8, 0), operands)
        else:
            for field in tl.static_range(tl.constexpr(KEYS.fields)):
                if INTEGER:
                    levels = numbers.integer_levels(tile, KEYS.bits, field)
                else:
                    levels = numbers.half_levels(tile, KEYS.bits, field)
                sums = tl.dot(levels, operands[field], sums, out_dtype=sums.dtype)
        scale, shift = _scales(page, slot, KEYS, TOKENS, INTEGER)
        result = sums.to(tl.float32) * scale * unit[None, :]
        if _has_shift(KEYS, INTEGER):
            result += shift * total[None, :]
    return result


@triton.jit
def add_values(
    page: tl.tensor,
    slot: tl.tensor,
    stored: tl.tensor,
    weights: tl.tensor,
    fade: tl.tensor,
    sums: tl.tuple,
    shifts: tl.tensor,
    VALUES: tl.constexpr,
    INTEGER: tl.constexpr,
) -> tl.tuple:
    """Rescales the running sums by `fade` `[ROWS]`, and adds a tile by `weights` `[TOKENS, ROWS]`.

    `sums` has `[width, ROWS]` for each field. `shifts` `[ROWS]` belongs to all their channels.
    """
    TOKENS: tl.constexpr = stored.shape[0]
    tile = _load(page, slot, stored, VALUES, TOKENS)
    if VALUES.holds_keys:
        # A latent's page is laid out as keys.
        tile = tl.where(stored[None, :], tile.T, 0) if VALUES.bits > 8 else tile.T
    added = ()
    if VALUES.bits > 8:
        operand, faded = numbers.as_operand(weights, VALUES.bits), sums[0] * fade[None, :]
        added = (tl.dot(tile, operand, faded, _precision(VALUES)),)
    else:
        scale, shift = _scales(page, slot, VALUES, TOKENS, INTEGER)
        if _has_shift(VALUES, INTEGER):
            shifts = shifts * fade + tl.sum(weights * tl.where(stored[:, None], shift, 0), 0)
        weights *= tl.where(stored[:, None], scale, 0)
        # Each tile has its own scale, or its weights would vanish beside a strong sink.
        peak = tl.maximum(tl.max(weights, 0), TINY)
        TOP: tl.constexpr = TWO_DIGITS if INTEGER else 1024.0
        weights *= (1 / peak * TOP)[None, :]
        unit = peak * (_unit(VALUES.bits, INTEGER) / TOP)
        # With one digit, a flat tail would round to zero beside one large weight.
        operand = numbers.digits(weights) if INTEGER else weights.to(tl.float16)
        for field in tl.static_range(tl.constexpr(VALUES.fields)):
            if INTEGER:
                product = _two_digit_dot(numbers.integer_levels(tile, VALUES.bits, field), operand)
            else:
                product = tl.dot(numbers.half_levels(tile, VALUES.bits, field), operand)
            added += (sums[field] * fade[None, :] + product.to(tl.float32) * unit[None, :],)
    return added, shifts


@triton.jit
def _two_digit_dot(levels: tl.tensor, digits: tl.tuple) -> tl.tensor:
    high = tl.dot(levels, digits[0], out_dtype=tl.int32)
    return tl.dot(levels, digits[1], high << 8, out_dtype=tl.int32)
