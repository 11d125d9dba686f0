"""The fused write. `kvcache.codecs` has the formulas, and `kvcache.layout` the byte order."""

import triton
import triton.language as tl

from kvcache.kernels.gpu import bases, numbers

TINY = tl.constexpr(1e-30)
SEQUENCES = tl.constexpr(64)


@triton.jit(do_not_specialize=["tokens", "sequences", "columns", "sinks", "ring_pages"])
def write_rows(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ring_keys: tl.tensor,
    ring_values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    rings: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    key_matrices: tl.tensor,
    value_matrices: tl.tensor,
    key_stride: int,
    value_stride: int,
    tokens: int,
    sequences: int,
    columns: int,
    sinks: int,
    ring_pages: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RING_KEYS: tl.constexpr,
    RING_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is `(blocks of tokens, heads, 2)`.

    A block may span sequences, so that a batch of single tokens shares each read of a matrix.
    """
    head, heads = tl.program_id(1), tl.num_programs(1)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = token < tokens
    sequence = tl.zeros((ROWS,), tl.int32)
    for first in range(1, sequences, SEQUENCES):
        later = first + tl.arange(0, SEQUENCES)
        starts = tl.load(offsets + later, later < sequences, 2**31 - 1)
        sequence += tl.sum((starts[None, :] <= token[:, None]).to(tl.int32), 1)
    own = sequence.to(tl.int64) * heads + head
    position = tl.load(lengths + own) + token - tl.load(offsets + sequence)
    # Rows that this same call would overwrite are left out.
    age = tl.load(offsets + sequence + 1) - token
    to_pool = real & (age <= columns * 64)
    page = tl.load(table + own * columns + position // 64 % columns, to_pool, 0).to(tl.int64)
    in_pool = (page, position % 64, to_pool)

    capacity = tl.maximum(ring_pages * 64 - sinks, 1)
    slot = tl.where(position < sinks, position, sinks + (position - sinks) % capacity)
    page = (tl.load(rings + sequence).to(tl.int64) * heads + head) * ring_pages + slot // 64
    in_ring = (page, slot % 64, real & ((position < sinks) | (age <= capacity)))

    at = (token.to(tl.int64) * heads + head) * KEYS.dim
    if tl.program_id(2) == 0:
        rows, channel = _stored(new_keys + at, real, key_means, key_matrices, key_stride, KEYS)
        _put(keys, in_pool, rows, channel, KEYS)
        if RING_KEYS is not None:
            _put(ring_keys, in_ring, rows, channel, RING_KEYS)
    else:
        value_rows, order = _stored(
            new_values + at, real, value_means, value_matrices, value_stride, VALUES
        )
        _put(values, in_pool, value_rows, order, VALUES)
        if RING_VALUES is not None:
            _put(ring_values, in_ring, value_rows, order, RING_VALUES)


@triton.jit
def _stored(
    rows: tl.tensor,
    real: tl.tensor,
    means: tl.tensor,
    matrices: tl.tensor,
    stride: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """The rows in their basis, `[ROWS, fields * width]`, and each column's channel.

    Padding gets a channel past the last. Values are padded field by field.
    """
    channel = tl.arange(0, SIDE.fields * SIDE.width)
    if not SIDE.holds_keys and SIDE.width != SIDE.columns:
        column = channel % SIDE.width
        channel = tl.where(
            column < SIDE.columns, channel // SIDE.width * SIDE.columns + column, SIDE.dim
        )
    if means is not None:
        means += tl.program_id(1) * SIDE.dim
    if matrices is not None:
        matrices += tl.program_id(1) * stride
    return bases.turned(rows, real, means, matrices, channel, channel < SIDE.dim, SIDE.dim), channel


@triton.jit
def _put(
    data: tl.tensor, places: tl.tuple, rows: tl.tensor, channel: tl.tensor, SIDE: tl.constexpr
) -> None:
    """Stores `rows` `[ROWS, columns]`. Narrow codes need the columns in `_stored`'s order."""
    pages, slots, wanted = places
    page, slot = (data + pages * SIDE.page_bytes)[:, None], slots[:, None]
    inside = (channel < SIDE.dim)[None, :]
    if SIDE.bits <= 8:
        codes, scale, offset = _encode(rows, inside, SIDE)
        scales = (page + SIDE.code_bytes).to(tl.pointer_type(tl.int16)) + slot
        tl.store(scales, numbers.bfloat16_bits(scale), wanted[:, None])
        if SIDE.affine:
            tl.store(scales + 64, numbers.bfloat16_bits(offset), wanted[:, None])
    if SIDE.bits < 8:
        _put_narrow(page, slot, wanted[:, None], codes, SIDE)
    else:
        at = channel[None, :] * 64 + slot if SIDE.holds_keys else slot * SIDE.dim + channel[None, :]
        mask = wanted[:, None] & inside
        if SIDE.bits == 32:
            tl.store(page.to(tl.pointer_type(tl.float32)) + at, rows, mask)
        elif SIDE.bits == 16:
            tl.store(page.to(tl.pointer_type(tl.int16)) + at, numbers.bfloat16_bits(rows), mask)
        else:
            tl.store(page + at, codes.to(tl.uint8), mask)


@triton.jit
def _put_narrow(
    page: tl.tensor, slot: tl.tensor, wanted: tl.tensor, codes: tl.tensor, SIDE: tl.constexpr
) -> None:
    ROWS: tl.constexpr = codes.shape[0]
    shifts, column = tl.arange(0, SIDE.fields) * SIDE.bits, tl.arange(0, SIDE.width)[None, :]
    if SIDE.holds_keys:
        fields = codes.reshape(ROWS, SIDE.width // 4, SIDE.fields, 4)
        packed = tl.sum(fields << shifts[None, None, :, None], 2).reshape(ROWS, SIDE.width)
        at = (column // 4 * 64 + slot) * 4 + column % 4
    else:
        packed = tl.sum(codes.reshape(ROWS, SIDE.fields, SIDE.width) << shifts[None, :, None], 1)
        at = (slot // 4 * SIDE.columns + column) * 4 + slot % 4
    tl.store(page + at, packed.to(tl.uint8), wanted & (column < SIDE.columns))


@triton.jit
def _encode(rows: tl.tensor, inside: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Codes shaped as `rows`, and scales and offsets `[ROWS, 1]`. Padding is zero in `rows`."""
    TOP: tl.constexpr = 2.0**SIDE.bits - 1
    offset = tl.zeros((rows.shape[0], 1), tl.float32)
    if SIDE.affine:
        low = tl.min(tl.where(inside, rows, float("inf")), 1, keep_dims=True)
        high = tl.max(tl.where(inside, rows, float("-inf")), 1, keep_dims=True)
        if SIDE.rank:
            limit = _ranked_size(rows, inside, SIDE.rank)
            low, high = tl.clamp(low, -limit, limit), tl.clamp(high, -limit, limit)
        offset = _rounded(low)
        scale = _rounded(tl.maximum(high - offset, 0) / TOP)
        codes = _cut(rows - offset, scale, 0.5, TOP)
    elif SIDE.bits == 8:
        scale = _rounded(tl.max(tl.abs(rows), 1, keep_dims=True) / 127)
        codes = _cut(rows, scale, 128.0, TOP)
    else:
        squares = tl.sum(rows * rows, 1, keep_dims=True)
        codes = _cut(rows, SIDE.step * tl.sqrt(squares / SIDE.dim), (TOP + 1) / 2, TOP)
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
    """Each row's `RANK`th smallest magnitude, found bit by bit. As integers they sort alike."""
    sizes = tl.where(inside, tl.abs(rows).to(tl.int32, bitcast=True), 2**31 - 1)
    found = tl.zeros((rows.shape[0], 1), tl.int32)
    for bit in range(31):
        tried = found | (2**30 >> bit)
        found = tl.where(
            tl.sum((sizes < tried).to(tl.int32), 1, keep_dims=True) < RANK, tried, found
        )
    return found.to(tl.float32, bitcast=True)
