"""The fused write. `kvcache.quantization` has the formulas and the byte order."""

import triton
import triton.language as tl

from kvcache.kernels.gpu import addresses, bases, numbers

TINY = tl.constexpr(1e-30)
SEQUENCES = tl.constexpr(64)


@triton.jit(
    do_not_specialize=[
        "tokens",
        "sequences",
        "columns",
        "sinks",
        "residual_pages",
        "drift_steps",
        "drift_pages",
    ]
)
def write_rows(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    located: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    residual_keys: tl.tensor,
    residual_values: tl.tensor,
    table: tl.tensor,
    columns: int,
    lengths: tl.tensor,
    offsets: tl.tensor,
    residuals: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    key_matrices: tl.tensor,
    value_matrices: tl.tensor,
    drift: tl.tensor,
    origins: tl.tensor,
    drift_steps: int,
    drift_pages: int,
    key_stride: int,
    value_stride: int,
    tokens: int,
    sequences: int,
    sinks: int,
    residual_pages: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RESIDUAL_KEYS: tl.constexpr,
    RESIDUAL_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is `(blocks of tokens, heads, 2)`, whose last axis is 1 for a latent.

    A block may span sequences, so that a batch of single tokens shares each read of a matrix.
    """
    head, heads = tl.program_id(1), tl.num_programs(1)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = token < tl.minimum(tokens, tl.load(offsets + sequences))
    pools, windows, pages, width = addresses.resolve(
        located, keys, values, residual_keys, residual_values, table, columns
    )
    sequence = tl.zeros((ROWS,), tl.int32)
    for first in range(1, sequences, SEQUENCES):
        later = first + tl.arange(0, SEQUENCES)
        starts = tl.load(offsets + later, later < sequences, 2**31 - 1)
        sequence += tl.sum((starts[None, :] <= token[:, None]).to(tl.int32), 1)
    row = sequence.to(tl.int64) * heads + head
    position = tl.load(lengths + row) + token - tl.load(offsets + sequence)
    # Rows that this same call would overwrite are left out.
    age = tl.load(offsets + sequence + 1) - token
    to_pool = real & (age <= width * 64)
    page = tl.load(pages + row * width + position // 64 % width, to_pool, 0).to(tl.int64)
    in_pool = (page, position % 64, to_pool)

    capacity = tl.maximum(residual_pages * 64 - sinks, 1)
    slot = tl.where(position < sinks, position, sinks + (position - sinks) % capacity)
    page = (tl.load(residuals + sequence).to(tl.int64) * heads + head) * residual_pages + slot // 64
    in_residual = (page, slot % 64, real & ((position < sinks) | (age <= capacity)))

    at = token.to(tl.int64) * heads + head
    if tl.program_id(2) == 0:
        rows, channel = _stored(
            new_keys + at * KEYS.dim, real, key_means, key_matrices, key_stride, KEYS
        )
        if drift is not None:
            span, mask = drift_pages * 64, real[:, None] & (channel < KEYS.dim)[None, :]
            turned = position
            if origins is not None:
                turned += tl.load(origins + sequence)
            share = (turned % span / span)[:, None]
            for later in tl.static_range(2):
                step = tl.minimum(turned // span + later, drift_steps - 1)
                corner = drift + ((step * heads + head) * KEYS.dim)[:, None] + channel[None, :]
                rows -= tl.load(corner, mask, 0) * (share if later else 1 - share)
        _put(pools[0], in_pool, rows, channel, KEYS)
        if RESIDUAL_KEYS is not None:
            _put(windows[0], in_residual, rows, channel, RESIDUAL_KEYS)
    elif not VALUES.holds_keys:
        value_rows, order = _stored(
            new_values + at * VALUES.dim, real, value_means, value_matrices, value_stride, VALUES
        )
        _put(pools[1], in_pool, value_rows, order, VALUES)
        if RESIDUAL_VALUES is not None:
            _put(windows[1], in_residual, value_rows, order, RESIDUAL_VALUES)


@triton.jit
def _stored(
    rows: tl.tensor,
    real: tl.tensor,
    means: tl.tensor,
    matrices: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """The rows in their basis, `[ROWS, fields * width]`, and each column's channel.

    Padding gets a channel past the last. Values are padded field by field.
    """
    channel = tl.arange(0, LAYOUT.fields * LAYOUT.width)
    if not LAYOUT.holds_keys and LAYOUT.width != LAYOUT.columns:
        column = channel % LAYOUT.width
        channel = tl.where(
            column < LAYOUT.columns, channel // LAYOUT.width * LAYOUT.columns + column, LAYOUT.dim
        )
    if means is not None:
        means += tl.program_id(1) * LAYOUT.dim
    if matrices is not None:
        matrices += tl.program_id(1) * stride
    return bases.rotated(
        rows, real, means, matrices, channel, channel < LAYOUT.dim, LAYOUT.dim
    ), channel


@triton.jit
def _put(
    data: tl.tensor, places: tl.tuple, rows: tl.tensor, channel: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Stores `rows` `[ROWS, columns]`. Narrow codes need the columns in `_stored`'s order."""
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
