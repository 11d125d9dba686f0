"""Split-KV attention. A program takes one KV head, a block of its query rows and some pages.

A row is one query head of one new token, so a page is read once for a whole group and a whole
draft. The first splits read the residual window and the others the pool. Each writes a normalised
output and the base-2 logarithm of its mass, which is minus infinity if it saw no token.
"""

import triton
import triton.language as tl

from kvcache.kernels.gpu import addresses, numbers, products

# A split pays for loading its queries and storing its output, about the traffic of one page.
MIN_TOKENS = tl.constexpr(128)


@triton.jit(
    do_not_specialize=[
        "columns",
        "sinks",
        "recent",
        "residual_pages",
        "window",
        "written",
        "residual_splits",
        "splits",
        "blocks",
        "drift_steps",
        "drift_pages",
    ]
)
def attend_in_splits(
    queries: tl.tensor,
    outputs: tl.tensor,
    log_masses: tl.tensor,
    located: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    residual_keys: tl.tensor,
    residual_values: tl.tensor,
    table: tl.tensor,
    columns: int,
    lengths: tl.tensor,
    offsets: tl.tensor,
    residual_starts: tl.tensor,
    residuals: tl.tensor,
    origins: tl.tensor,
    centres: tl.tensor,
    drifts: tl.tensor,
    softcap: float,
    drift_steps: int,
    drift_pages: int,
    sinks: int,
    recent: int,
    residual_pages: int,
    window: int,
    written: int,
    residual_splits: int,
    splits: int,
    blocks: int,
    group: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RESIDUAL_KEYS: tl.constexpr,
    RESIDUAL_VALUES: tl.constexpr,
    WRAPS: tl.constexpr,
    CHUNKED: tl.constexpr,
    INTEGER: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    RESIDUAL_TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is `(splits * blocks, heads, sequences)`.

    `queries` is float32 `[tokens, heads, group, dim]`, in the keys' basis and scaled for base 2.
    `outputs` is `[tokens, heads, group, splits, value_dim]`, and `log_masses` lacks its last axis.
    `WRAPS` is for a sliding window, whose table columns wrap around.

    `centres` `[tokens, heads, group]` is what the keys' mean adds to a logit. It comes only with
    a `softcap`. `drifts` `[tokens, heads, group, drift_steps]` is what their drift adds, if any.
    """
    split, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    head, heads, sequence = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    first_token = tl.load(offsets + sequence)
    count = tl.load(offsets + sequence + 1) - first_token
    # Later rows see more tokens, so they go first.
    first_row = (blocks - 1 - block) * ROWS
    if first_row >= count * group:
        return
    row = first_row + tl.arange(0, ROWS)
    real = row < count * group
    flat = ((first_token + row // group).to(tl.int64) * heads + head) * group + row % group

    length = tl.load(lengths + sequence * heads + head)
    stored = length + count * written
    position = length + tl.minimum(row // group, count - 1)
    # A row sees positions `oldest` to `end`. From `fresh` on, they are in the residual window.
    if CHUNKED:
        oldest = position - position % window
    else:
        oldest = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    end = tl.minimum(position + 1, stored)
    fresh = tl.maximum(position + 1 - recent, tl.load(residual_starts + sequence * heads + head))
    rows = (queries + flat * KEYS.dim, real, outputs, log_masses, flat * splits + split)
    cap, drift = (), ()
    if centres is not None:
        cap = (tl.load(centres + flat, real, 0), softcap)
    if drifts is not None:
        origin = 0 if origins is None else tl.load(origins + sequence)
        drift = (drifts + flat * drift_steps, drift_steps, drift_pages * 64, origin)

    pools, windows, ids, width = addresses.resolve(
        located, keys, values, residual_keys, residual_values, table, columns
    )
    if split >= residual_splits:
        pages = ids + (sequence * heads + head).to(tl.int64) * width
        seen = (tl.maximum(oldest, sinks), tl.minimum(end, fresh))
        part = (split - residual_splits, splits - residual_splits)
        _read_pool(
            rows,
            pools[0],
            pools[1],
            pages,
            width,
            seen,
            part,
            cap,
            drift,
            KEYS,
            VALUES,
            WRAPS,
            INTEGER,
            TOKENS,
            STAGES,
        )
    elif RESIDUAL_KEYS is not None:
        page = (tl.load(residuals + sequence).to(tl.int64) * heads + head) * residual_pages
        residual = (
            windows[0] + page * RESIDUAL_KEYS.page_bytes,
            windows[1] + page * RESIDUAL_VALUES.page_bytes,
        )
        shape = (sinks, residual_pages * 64, stored)
        _read_residual(
            rows,
            residual,
            shape,
            (oldest, fresh, end),
            (split, residual_splits),
            cap,
            drift,
            RESIDUAL_KEYS,
            RESIDUAL_VALUES,
            RESIDUAL_TOKENS,
        )


@triton.jit
def _read_pool(
    rows: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    columns: tl.tensor,
    seen: tl.tuple,
    part: tl.tuple,
    cap: tl.tuple,
    drift: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    WRAPS: tl.constexpr,
    INTEGER: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each row sees the positions in the range `seen`. `part` is (this split, all splits)."""
    starts, ends = seen
    start, end = tl.min(starts), tl.max(ends)
    first, last = start // TOKENS, tl.where(start < end, tl.cdiv(end, TOKENS), 0)
    share = tl.maximum(tl.cdiv(last - first, part[1]), MIN_TOKENS // TOKENS)
    first += part[0] * share
    last = tl.minimum(last, first + share)
    if first >= last:
        _store_empty_split(rows)
    else:
        queries = products.load_queries(rows[0], rows[1], KEYS, INTEGER)
        state = _empty_state(starts.shape[0], VALUES)
        spans = tl.maximum(ends - starts, 0).to(tl.uint32)
        for tile in tl.range(first, last, num_stages=STAGES):
            column = tile // (64 // TOKENS)
            page = tl.load(pages + (column % columns if WRAPS else column)).to(tl.int64)
            slot = tile % (64 // TOKENS) * TOKENS
            positions = tile * TOKENS + tl.arange(0, TOKENS)
            stored = (positions - start).to(tl.uint32) < (end - start).to(tl.uint32)
            visible = (positions[:, None] - starts[None, :]).to(tl.uint32) < spans[None, :]
            logits = products.logits(
                keys + page * KEYS.page_bytes, slot, stored, queries, KEYS, INTEGER
            )
            if len(drift) > 0:
                logits += _drift_logits(drift, rows[1][None, :], tile * TOKENS, positions[:, None])
            place = (values + page * VALUES.page_bytes, slot, stored)
            state = _take_tile(state, logits, cap, visible, place, VALUES, INTEGER)
        _store_split(rows, state, VALUES)


@triton.jit
def _read_residual(
    rows: tl.tuple,
    residual: tl.tuple,
    shape: tl.tuple,
    seen: tl.tuple,
    part: tl.tuple,
    cap: tl.tuple,
    drift: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Reads the residual window in slot order, and computes each slot's position."""
    sinks, slots, length = shape
    oldest, fresh, end = seen
    queries = products.load_queries(rows[0], rows[1], KEYS, False)
    state = _empty_state(end.shape[0], VALUES)
    any_fresh = tl.min(fresh)
    for first in tl.range(
        part[0] * TOKENS, tl.minimum(slots, length), part[1] * TOKENS, num_stages=1
    ):
        slot = first + tl.arange(0, TOKENS)
        laps = tl.maximum(length - 1 - slot, 0) // (slots - sinks)
        positions = tl.where(slot < sinks, slot, slot + laps * (slots - sinks))
        stored = (positions < length) & ((positions < sinks) | (positions >= any_fresh))
        at = positions[:, None]
        visible = (
            (at >= oldest[None, :]) & (at < end[None, :]) & ((at < sinks) | (at >= fresh[None, :]))
        )
        page = tl.cast(first // 64, tl.int64)
        within = first // TOKENS % (64 // TOKENS) * TOKENS
        key_page = residual[0] + page * KEYS.page_bytes
        logits = products.logits(key_page, within, stored, queries, KEYS, False)
        if len(drift) > 0:
            logits += _drift_logits(drift, rows[1][None, :], at, at)
        place = (residual[1] + page * VALUES.page_bytes, within, stored)
        state = _take_tile(state, logits, cap, visible, place, VALUES, False)
    _store_split(rows, state, VALUES)


@triton.jit
def _drift_logits(
    drift: tl.tuple, real: tl.tensor, near: tl.tensor, positions: tl.tensor
) -> tl.tensor:
    """`[TOKENS, ROWS]` for `positions` `[TOKENS, 1]`, each less than a page after its `near`."""
    corners, steps, span, origin = drift
    step = (near + origin) // span
    first = tl.load(corners[None, :] + tl.minimum(step, steps - 1), real, 0)
    second = tl.load(corners[None, :] + tl.minimum(step + 1, steps - 1), real, 0)
    third = tl.load(corners[None, :] + tl.minimum(step + 2, steps - 1), real, 0)
    share = (positions + origin - step * span) / span
    return (
        first
        + (second - first) * tl.minimum(share, 1)
        + (third - second) * tl.maximum(share - 1, 0)
    )


@triton.jit
def _empty_state(ROWS: tl.constexpr, VALUES: tl.constexpr) -> tl.tuple:
    """Each row's highest logit, its mass, and its sums of values and of their shifts."""
    sums = ()
    for _ in tl.static_range(tl.constexpr(VALUES.fields)):
        sums += (tl.zeros((tl.constexpr(VALUES.width), ROWS), tl.float32),)
    zeros = tl.zeros((ROWS,), tl.float32)
    # Finite, so that a row that has seen nothing subtracts no infinity from another.
    return tl.full((ROWS,), -3e38, tl.float32), zeros, sums, zeros


@triton.jit
def _take_tile(
    state: tl.tuple,
    logits: tl.tensor,
    cap: tl.tuple,
    visible: tl.tensor,
    place: tl.tuple,
    VALUES: tl.constexpr,
    INTEGER: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax. `logits` and `visible` are `[TOKENS, ROWS]`."""
    peak, mass, sums, shifts = state
    value_page, slot, stored = place
    if len(cap) > 0:
        logits = cap[1] * numbers.tanh((logits + cap[0][None, :]) / cap[1])
    logits = tl.where(visible, logits, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 0))
    weights, fade = tl.exp2(logits - new_peak[None, :]), tl.exp2(peak - new_peak)
    sums, shifts = products.add_values(
        value_page, slot, stored, weights, fade, sums, shifts, VALUES, INTEGER
    )
    return new_peak, mass * fade + tl.sum(weights, 0), sums, shifts


@triton.jit
def _store_split(rows: tl.tuple, state: tl.tuple, VALUES: tl.constexpr) -> None:
    _, real, outputs, log_masses, places = rows
    peak, mass, sums, shifts = state
    tl.store(log_masses + places, peak + tl.log2(mass), real)
    inside = (tl.arange(0, VALUES.width) < VALUES.columns)[:, None] & real[None, :]
    for field in tl.static_range(tl.constexpr(VALUES.fields)):
        at = outputs + places[None, :] * VALUES.dim + products.channels(VALUES, field)[:, None]
        tl.store(at, (sums[field] + shifts[None, :]) * (1 / mass)[None, :], inside)


@triton.jit
def _store_empty_split(rows: tl.tuple) -> None:
    _, real, _, log_masses, places = rows
    tl.store(log_masses + places, float("-inf"), real)
