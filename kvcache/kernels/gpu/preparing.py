"""A layer's first kernel: head norms, RoPE, the page write, and the queries' change of basis.

Its programs have four jobs that need nothing from each other: queries, keys, values, and the
division of the attention that follows. A job whose tensor is None is left out.
"""

import triton
import triton.language as tl

from kvcache.kernels.gpu import addresses, division, numbers, packing

# The inner channels of one product with a matrix, and the steps of a drift in one.
CHUNK = tl.constexpr(16)


@triton.jit(do_not_specialize=addresses.COUNTS)
def prepare_rows(
    offsets: tl.tensor,
    lengths: tl.tensor,
    residuals: tl.tensor,
    origins: tl.tensor,
    ancestors: tl.tensor,
    located: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    residual_keys: tl.tensor,
    residual_values: tl.tensor,
    table: tl.tensor,
    columns: int,
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    cos: tl.tensor,
    sin: tl.tensor,
    query_norm: tl.tensor,
    query_eps: float,
    query_offset: float,
    key_norm: tl.tensor,
    key_eps: float,
    key_offset: float,
    key_means: tl.tensor,
    key_encode: tl.tensor,
    key_decode: tl.tensor,
    key_matrix_stride: int,
    value_means: tl.tensor,
    value_encode: tl.tensor,
    value_matrix_stride: int,
    drift: tl.tensor,
    drift_steps: int,
    drift_pages: int,
    firsts: tl.tensor,
    rotated: tl.tensor,
    centres: tl.tensor,
    drifts: tl.tensor,
    scale: float,
    sinks: int,
    residual_pages: int,
    window: int,
    written: int,
    programs: int,
    residual_splits: int,
    block_rows: int,
    sequences: int,
    skipped: int,
    tokens: int,
    heads: int,
    group: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RESIDUAL_KEYS: tl.constexpr,
    RESIDUAL_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is `(blocks of rows in all jobs, heads)`. Keys are stored if there are values.

    A block may span sequences, so that a batch of single tokens shares each read of a matrix.
    """
    block, head = tl.program_id(0), tl.program_id(1)
    if firsts is not None:
        if block == 0:
            if head == 0:
                runs, piece = sequences * heads, (skipped, tokens)
                batch = (runs, heads, lengths, offsets, piece, written, window, group, block_rows)
                division.divide(firsts, batch, (programs, residual_splits))
            return
        block -= 1
    if key_means is not None:
        key_means += head * KEYS.dim

    if queries is not None:
        if block < tl.cdiv(tokens * group, ROWS):
            row = block * ROWS + tl.arange(0, ROWS)
            at, own = (row // group).to(tl.int64), head * group + row % group
            is_query = row < tokens * group
            rows = queries + at * query_stride + own * KEYS.dim
            if cos is not None:
                _rope(rows, is_query, at, cos, sin, query_norm, query_eps, query_offset, KEYS)
            if rotated is not None:
                flat = at * heads * group + own
                inner = _channels(KEYS)
                turned = _in_basis(rows, is_query, None, key_decode, key_matrix_stride, KEYS)
                results = rotated + flat * KEYS.dim
                is_inside = is_query[:, None] & (inner < KEYS.dim)[None, :]
                tl.store(results[:, None] + inner[None, :], turned, is_inside)
                if centres is not None:
                    tl.store(
                        centres + flat, scale * _centres(rows, is_query, key_means, KEYS), is_query
                    )
                if drifts is not None:
                    logits = drifts + flat * drift_steps
                    _store_drifts(logits, results, is_query, drift, drift_steps, scale, KEYS.dim)
            return
        block -= tl.cdiv(tokens * group, ROWS)

    if new_keys is not None:
        blocks = tl.cdiv(tokens, ROWS)
        token = block % blocks * ROWS + tl.arange(0, ROWS)
        key_rows = new_keys + token.to(tl.int64) * key_stride + head * KEYS.dim
        if cos is not None:  # noqa: SIM102
            if block < blocks:
                _rope(
                    key_rows, token < tokens, token, cos, sin, key_norm, key_eps, key_offset, KEYS
                )
        if new_values is not None:
            pools, windows, ids, width = addresses.resolve(
                located, keys, values, residual_keys, residual_values, table, columns
            )
            tables, held_in = (offsets, lengths, ids, width), (residuals, residual_pages, sinks)
            real = token < tl.minimum(tokens, tl.load(offsets + sequences))
            sequence = division.sequences_of(token, offsets, sequences)
            position, in_pool, in_residual = _places(token, real, sequence, tables, held_in)
            if block < blocks:
                stored = _in_basis(key_rows, real, key_means, key_encode, key_matrix_stride, KEYS)
                if drift is not None:
                    if ancestors is not None:
                        depth = numbers.bit_count(tl.load(ancestors + token, real, 0))
                        position += depth - (token - tl.load(offsets + sequence))
                    if origins is not None:
                        position += tl.load(origins + sequence)
                    stored -= _drift_at(position, real, drift, drift_steps, drift_pages, KEYS)
                packing.put(pools[0], in_pool, stored, _channels(KEYS), KEYS)
                if RESIDUAL_KEYS is not None:
                    packing.put(windows[0], in_residual, stored, _channels(KEYS), RESIDUAL_KEYS)
            elif not VALUES.holds_keys:
                if value_means is not None:
                    value_means += head * VALUES.dim
                given = new_values + token.to(tl.int64) * value_stride + head * VALUES.dim
                held = _in_basis(
                    given, real, value_means, value_encode, value_matrix_stride, VALUES
                )
                packing.put(pools[1], in_pool, held, _channels(VALUES), VALUES)
                if RESIDUAL_VALUES is not None:
                    packing.put(windows[1], in_residual, held, _channels(VALUES), RESIDUAL_VALUES)


@triton.jit
def _places(
    token: tl.tensor, real: tl.tensor, sequence: tl.tensor, tables: tl.tuple, window: tl.tuple
) -> tl.tuple:
    """The positions of new tokens `[ROWS]`, and their places in the pool and the residual window.

    A place is a page, a slot, and whether to write there.
    """
    offsets, lengths, table, columns = tables
    residuals, residual_pages, sinks = window
    head, heads = tl.program_id(1), tl.num_programs(1)
    run = sequence.to(tl.int64) * heads + head
    position = tl.load(lengths + run) + token - tl.load(offsets + sequence)
    # Rows that this same call would overwrite are left out.
    age = tl.load(offsets + sequence + 1) - token
    to_pool = real & (age <= columns * 64)
    page = tl.load(table + run * columns + position // 64 % columns, to_pool, 0).to(tl.int64)

    capacity = tl.maximum(residual_pages * 64 - sinks, 1)
    slot = tl.where(position < sinks, position, sinks + (position - sinks) % capacity)
    first = (tl.load(residuals + sequence).to(tl.int64) * heads + head) * residual_pages
    to_residual = real & ((position < sinks) | (age <= capacity))
    return position, (page, position % 64, to_pool), (first + slot // 64, slot % 64, to_residual)


@triton.jit
def _rope(
    rows: tl.tensor,
    real: tl.tensor,
    token: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """`quant.kernels.rope_` for pointers `rows` `[ROWS]`. All threads then see the results."""
    HALF: tl.constexpr = LAYOUT.dim // 2
    channel = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    at, mask = rows[:, None] + channel, real[:, None] & (channel < HALF)
    low, high = numbers.load(at, mask), numbers.load(at + HALF, mask)
    if norm is not None:
        size = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / LAYOUT.dim + eps)
        low = low * size * (offset + numbers.load(norm + channel, channel < HALF))
        high = high * size * (offset + numbers.load(norm + HALF + channel, channel < HALF))
    angle = token.to(tl.int64)[:, None] * LAYOUT.dim + channel
    first = low * numbers.load(cos + angle, mask) - high * numbers.load(sin + angle, mask)
    angle += HALF
    second = high * numbers.load(cos + angle, mask) + low * numbers.load(sin + angle, mask)
    # Several threads may have loaded one element.
    tl.debug_barrier()
    numbers.store(at, first, mask)
    numbers.store(at + HALF, second, mask)
    tl.debug_barrier()


@triton.jit
def _channels(LAYOUT: tl.constexpr) -> tl.tensor:
    """The channel in each of a row's `fields * width` columns, as `packing.put` takes them.

    Padding gets a channel past the last. Values are padded field by field.
    """
    channel = tl.arange(0, LAYOUT.fields * LAYOUT.width)
    if not LAYOUT.holds_keys and LAYOUT.width != LAYOUT.columns:
        column = channel % LAYOUT.width
        channel = tl.where(
            column < LAYOUT.columns, channel // LAYOUT.width * LAYOUT.columns + column, LAYOUT.dim
        )
    return channel


@triton.jit
def _in_basis(
    rows: tl.tensor,
    real: tl.tensor,
    mean: tl.tensor,
    matrices: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """`(row - mean) @ matrix` in `_channels`' order, for pointers `rows` `[ROWS]`.

    `mean` and `matrices` may be None. Padding columns are zero.
    """
    channel = _channels(LAYOUT)[None, :]
    inside = channel < LAYOUT.dim
    if matrices is None:
        result = numbers.load(rows[:, None] + channel, real[:, None] & inside)
        if mean is not None:
            result -= tl.load(mean + channel, inside, 0)
    else:
        matrix = matrices + tl.program_id(1) * stride
        result = tl.zeros((rows.shape[0], channel.shape[1]), tl.float32)
        for first in range(0, LAYOUT.dim, CHUNK):
            inner = first + tl.arange(0, CHUNK)
            x = numbers.load(rows[:, None] + inner[None, :], real[:, None])
            if mean is not None:
                x -= tl.load(mean + inner)[None, :]
            part = tl.load(matrix + inner[:, None] * LAYOUT.dim + channel, inside, 0)
            result = tl.dot(x, part, result, "tf32x3")
    return result


@triton.jit
def _centres(rows: tl.tensor, real: tl.tensor, mean: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Each query's product `[ROWS]` with the keys' mean, which may be None."""
    if mean is None:
        return tl.zeros(rows.shape, tl.float32)
    else:
        channel = _channels(KEYS)
        centre = tl.load(mean + channel, channel < KEYS.dim, 0)
        return tl.sum(_in_basis(rows, real, None, None, 0, KEYS) * centre[None, :], 1)


@triton.jit
def _store_drifts(
    logits: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    drift: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Multiplies the queries that were just stored at `rows` `[ROWS]` by each step of a drift."""
    tl.debug_barrier()
    for start in range(0, steps, 4 * CHUNK):
        step = start + tl.arange(0, 4 * CHUNK)[None, :]
        corners = drift + (step * tl.num_programs(1) + tl.program_id(1)) * DIM
        result = tl.zeros((rows.shape[0], 4 * CHUNK), tl.float32)
        for first in range(0, DIM, CHUNK):
            inner = first + tl.arange(0, CHUNK)
            x = tl.load(rows[:, None] + inner[None, :], real[:, None], 0)
            result = tl.dot(x, tl.load(corners + inner[:, None], step < steps, 0), result, "tf32x3")
        tl.store(logits[:, None] + step, result * scale, real[:, None] & (step < steps))


@triton.jit
def _drift_at(
    position: tl.tensor,
    real: tl.tensor,
    drift: tl.tensor,
    steps: tl.tensor,
    pages: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """`Drift.at` in `_channels`' order, for `position` `[ROWS]`."""
    channel, span = _channels(KEYS)[None, :], pages * 64
    mask, share = real[:, None] & (channel < KEYS.dim), (position % span / span)[:, None]
    result = tl.zeros(mask.shape, tl.float32)
    for later in tl.static_range(2):
        step = tl.minimum(position // span + later, steps - 1)[:, None]
        corner = drift + (step * tl.num_programs(1) + tl.program_id(1)) * KEYS.dim + channel
        result += tl.load(corner, mask, 0) * (share if later else 1 - share)
    return result
