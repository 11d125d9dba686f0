"""The two products of attention, for one tile of one page.

The tensor cores take 16 rows but only 8 columns. With few query rows, those are the columns, and
tokens or channels lie along axis 0. With more they are the rows, as in FlashAttention, so that the
softmax weights stay in their threads. `MATH.axis` is the axis of the tokens, and shapes are given
here for axis 0.

A byte's fields are separate products, so no code is moved. The products see raw levels; scales and
offsets touch only their results and the weights.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from kvcache.kernels.gpu import numbers
from kvcache.kernels.gpu.page_layout import PageLayout

TINY = tl.constexpr(1e-30)
TWO_DIGITS = tl.constexpr(127.0 * 256)


@dataclass(frozen=True)
class Arithmetic:
    """What a loop over tiles is compiled for. Codes are multiplied as int8, or else in 16 bits."""

    keys: PageLayout
    values: PageLayout
    integer_keys: bool
    integer_values: bool
    axis: int
    tokens: int


@triton.jit
def by_row(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`[ROWS]` as `[1, ROWS]`."""
    return tl.expand_dims(x, MATH.axis)


@triton.jit
def by_token(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`[n]` as `[n, 1]`, for tokens or channels."""
    return tl.expand_dims(x, 1 - MATH.axis)


@triton.jit
def zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, MATH: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COUNT) if MATH.axis else (COUNT, ROWS), tl.float32)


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

    Any byte is a valid code, so only float values are masked by `stored` `[TOKENS]`, if given.
    """
    WIDTH: tl.constexpr = LAYOUT.width
    if LAYOUT.bits >= 8:
        column, token = tl.arange(0, WIDTH), slot + tl.arange(0, TOKENS)
        if LAYOUT.holds_keys:
            at, mask = token[:, None] + column[None, :] * 64, column[None, :] < LAYOUT.dim
        else:
            at, mask = column[:, None] + token[None, :] * LAYOUT.dim, column[:, None] < LAYOUT.dim
        if LAYOUT.dim == WIDTH:
            mask = tl.full(mask.shape, 1, tl.int1)
        if stored is not None and LAYOUT.bits > 8 and not LAYOUT.holds_keys:
            mask &= stored[None, :]
        if LAYOUT.bits == 8:
            tile = tl.load(page + at, mask)
        else:
            tile = numbers.load_floats(page, at, mask, LAYOUT)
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
    at = start + (line * (REAL_WORDS * 4) + byte // 64 * 16 + byte % 16)
    if LINES <= REAL_LINES and WORDS <= REAL_WORDS:
        tile = tl.load(at)
    else:
        tile = tl.load(at, (line < REAL_LINES) & (byte // 64 < REAL_WORDS // 4))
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
    """A stored row is `scale * level * unit + shift`. Both are `[TOKENS]`, and may be NaN."""
    at = (page + LAYOUT.code_bytes).to(tl.pointer_type(tl.int16)) + slot + tl.arange(0, TOKENS)
    scale = numbers.from_bfloat16_bits(tl.load(at))
    shift = scale * (0.5 if INTEGER and LAYOUT.bits == 8 else 0.0)
    if LAYOUT.affine:
        shift += scale * ((2**LAYOUT.bits - 1) / 2) + numbers.from_bfloat16_bits(tl.load(at + 64))
    return scale, shift


@triton.constexpr_function
def _has_shift(part: PageLayout, integer: bool) -> bool:
    return bool(part.affine or (part.bits == 8 and integer))


@triton.constexpr_function
def _precision(part: PageLayout) -> str | None:
    """The three parts of tf32x3 do not fit for a wide head."""
    return None if part.bits < 32 else "tf32x3" if part.width <= 256 else "ieee"


@triton.constexpr_function
def _unit(bits: int, integer: bool) -> float:
    return 1.0 if bits > 8 else 2.0 ** (bits - 8) if integer else numbers.half_unit(False)


@triton.jit
def _dot(
    tile: tl.tensor,
    operand: tl.tensor,
    sums: tl.tensor,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr = None,
) -> tl.tensor:
    if MATH.axis:
        return tl.dot(operand, tile, sums, PRECISION, out_dtype=sums.dtype)
    else:
        return tl.dot(tile, operand, sums, PRECISION, out_dtype=sums.dtype)


@triton.jit
def _two_digit_dot(
    levels: tl.tensor, digits: tl.tuple, like: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    high = _dot(levels, digits[0], tl.zeros(like.shape, tl.int32), MATH)
    return _dot(levels, digits[1], high << 8, MATH)


@triton.jit
def load_queries(
    rows: tl.tensor, real: tl.tensor, scale: tl.tensor, MATH: tl.constexpr
) -> tl.tuple:
    """The operands `[width, ROWS]`, their unit and their sums, from pointers `rows` `[ROWS]`.

    `scale` goes into the last two, so that a 16-bit query meets 16-bit pages unrounded.
    """
    KEYS: tl.constexpr = MATH.keys
    inside = by_token(tl.arange(0, KEYS.width) < KEYS.columns, MATH) & by_row(real, MATH)
    peak, total, parts = tl.full(rows.shape, TINY, tl.float32), tl.zeros(rows.shape, tl.float32), ()
    for field in tl.static_range(tl.constexpr(KEYS.fields)):
        part = tl.load(by_row(rows, MATH) + by_token(channels(KEYS, field), MATH), inside, 0)
        peak = tl.maximum(peak, tl.max(tl.abs(part), MATH.axis))
        total += tl.sum(part, MATH.axis)
        parts += (part,)
    # A maximum drops NaN, and a sum keeps it.
    unit = peak + 0 * total

    operands = ()
    if KEYS.bits > 8:
        operands, unit = (numbers.as_operand(parts[0], KEYS),), tl.full(rows.shape, 1, tl.float32)
    elif not MATH.integer_keys:
        for field in tl.static_range(tl.constexpr(KEYS.fields)):
            operands += ((parts[field] / by_row(peak, MATH)).to(tl.float16),)
    elif KEYS.bits == 8:
        # One digit would add as much error as these keys have.
        operands = numbers.digits(parts[0] * by_row(1 / peak * TWO_DIGITS, MATH))
        unit /= TWO_DIGITS
    else:
        for field in tl.static_range(tl.constexpr(KEYS.fields)):
            operands += (numbers.digits(parts[field] * by_row(127 / peak, MATH))[1],)
        unit /= 127
    return operands, unit * (scale * _unit(KEYS.bits, MATH.integer_keys)), total * scale


@triton.jit
def logits(page: tl.tensor, slot: tl.tensor, queries: tl.tuple, MATH: tl.constexpr) -> tl.tuple:
    """`[TOKENS, ROWS]`, undefined where no token is stored, and a factor `[ROWS]` to apply."""
    KEYS: tl.constexpr = MATH.keys
    operands, unit, total = queries
    tile = _load(page, slot, None, KEYS, MATH.tokens)
    if MATH.axis:
        tile = tile.T
    sums = zeros(MATH.tokens, unit.shape[0], MATH)
    if KEYS.bits > 8:
        result = _dot(tile, operands[0], sums, MATH, _precision(KEYS))
    else:
        if not MATH.integer_keys:
            for field in tl.static_range(tl.constexpr(KEYS.fields)):
                levels = numbers.half_levels(tile, KEYS.bits, field, False)
                sums = _dot(levels, operands[field], sums, MATH)
        elif KEYS.bits == 8:
            sums = _two_digit_dot(numbers.integer_levels(tile, 8, 0), operands, sums, MATH)
        else:
            sums = sums.to(tl.int32)
            for field in tl.static_range(tl.constexpr(KEYS.fields)):
                levels = numbers.integer_levels(tile, KEYS.bits, field)
                sums = _dot(levels, operands[field], sums, MATH)
        scale, shift = _scales(page, slot, KEYS, MATH.tokens, MATH.integer_keys)
        result = sums.to(tl.float32) * by_token(scale, MATH)
        if _has_shift(KEYS, MATH.integer_keys):
            result = result * by_row(unit, MATH) + by_token(shift, MATH) * by_row(total, MATH)
            unit = tl.full(unit.shape, 1, tl.float32)
    return result, unit


@triton.jit
def empty_sums(ROWS: tl.constexpr, MATH: tl.constexpr) -> tl.tuple:
    """The running sums of values: `[width, ROWS]` for each field, and `[ROWS]` for all."""
    fields = ()
    for _ in tl.static_range(tl.constexpr(MATH.values.fields)):
        fields += (zeros(MATH.values.width, ROWS, MATH),)
    return fields, tl.zeros((ROWS,), tl.float32)


@triton.jit
def add_values(
    page: tl.tensor,
    slot: tl.tensor,
    stored: tl.tensor,
    weights: tl.tensor,
    fade: tl.tensor,
    sums: tl.tuple,
    MATH: tl.constexpr,
) -> tl.tuple:
    """Rescales the running sums by `fade` `[ROWS]`, and adds a tile by `weights` `[TOKENS, ROWS]`.

    `stored` `[TOKENS]` is None if all are.
    """
    VALUES: tl.constexpr = MATH.values
    fields, shifts = sums
    tile = _load(page, slot, stored, VALUES, MATH.tokens)
    # A latent's page is laid out as keys.
    if VALUES.holds_keys != (MATH.axis == 1):
        tile = tile.T
    added = ()
    if VALUES.bits > 8:
        if VALUES.holds_keys and stored is not None:
            tile = tl.where(by_row(stored, MATH), tile, 0)
        operand, faded = numbers.as_operand(weights, VALUES), fields[0] * by_row(fade, MATH)
        added = (_dot(tile, operand, faded, MATH, _precision(VALUES)),)
    else:
        scale, shift = _scales(page, slot, VALUES, MATH.tokens, MATH.integer_values)
        if stored is not None:
            scale, shift = tl.where(stored, scale, 0), tl.where(stored, shift, 0)
        if _has_shift(VALUES, MATH.integer_values):
            shifts = shifts * fade + tl.sum(weights * by_token(shift, MATH), MATH.axis)
        if MATH.integer_values:
            added = _add_integers(tile, weights * by_token(scale, MATH), fade, fields, MATH)
        else:
            # bfloat16 has float32's range, so no weight vanishes beside a strong sink, and the
            # sums need no unit and can stay in the tensor cores.
            operand = numbers.as_operand(weights * by_token(scale, MATH), VALUES)
            for field in tl.static_range(len(fields)):
                levels = numbers.half_levels(tile, VALUES.bits, field, True)
                added += (_dot(levels, operand, fields[field] * by_row(fade, MATH), MATH),)
    return added, shifts


@triton.jit
def summed(sums: tl.tuple, FIELD: tl.constexpr, MATH: tl.constexpr) -> tl.tensor:
    """The weighted sums `[width, ROWS]` of this field's channels."""
    IS_LEVELS: tl.constexpr = MATH.values.bits <= 8 and not MATH.integer_values
    UNIT: tl.constexpr = numbers.half_unit(True) if IS_LEVELS else 1.0
    return sums[0][FIELD] * UNIT + by_row(sums[1], MATH)


@triton.jit
def _add_integers(
    tile: tl.tensor, weights: tl.tensor, fade: tl.tensor, fields: tl.tuple, MATH: tl.constexpr
) -> tl.tuple:
    BITS: tl.constexpr = MATH.values.bits
    # Each tile has its own unit, or its weights would vanish beside a strong sink.
    peak = tl.maximum(tl.max(weights, MATH.axis), TINY)
    unit = by_row(peak * (_unit(BITS, True) / TWO_DIGITS), MATH)
    # With one digit, a flat tail would round to zero beside one large weight.
    digits, added = numbers.digits(weights * by_row(1 / peak * TWO_DIGITS, MATH)), ()
    for field in tl.static_range(len(fields)):
        levels = numbers.integer_levels(tile, BITS, field)
        product = _two_digit_dot(levels, digits, fields[field], MATH)
        added += (fields[field] * by_row(fade, MATH) + product.to(tl.float32) * unit,)
    return added
