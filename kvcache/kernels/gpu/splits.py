"""Split-KV attention. A program takes one KV head, a block of its query rows and some pages.

A row is one query head of one new token, so a page is read once for a whole group and a whole
draft. The first splits read the residual window and the others the pool. Each writes a normalised
output and the base-2 logarithm of its mass, which is minus infinity if it saw no token.
"""

import triton
import triton.language as tl

from kvcache.kernels.gpu import addresses, division, numbers, products
from kvcache.kernels.gpu.products import by_row, by_token


@triton.jit(do_not_specialize=addresses.COUNTS)
def attend_in_splits(
    offsets: tl.tensor,
    lengths: tl.tensor,
    residual_starts: tl.tensor,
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
    firsts: tl.tensor,
    rotated: tl.tensor,
    centres: tl.tensor,
    drifts: tl.tensor,
    outputs: tl.tensor,
    log_masses: tl.tensor,
    scale: float,
    softcap: float,
    drift_steps: int,
    drift_pages: int,
    sinks: int,
    recent: int,
    residual_pages: int,
    window: int,
    written: int,
    residual_splits: int,
    sequences: int,
    skipped: int,
    tokens: int,
    heads: int,
    group: int,
    POOL: tl.constexpr,
    RESIDUAL: tl.constexpr,
    CAPPED: tl.constexpr,
    WRAPS: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid has a program for each place in `outputs`, of which `firsts` uses the first ones.

    `launches.Scratch` has the shapes. `scale` and `softcap` are for base 2. `WRAPS` is for a
    sliding window, whose table columns wrap around.
    """
    program = tl.program_id(0)
    if program >= tl.load(firsts + sequences * heads):
        return
    run = division.run_of(program, firsts, sequences * heads)
    sequence, head = run // heads, run % heads
    first_token, count, before = division.new_tokens(offsets, sequence, (skipped, tokens))
    first, blocks = tl.load(firsts + run), tl.cdiv(count * group, BLOCK_ROWS)
    split, splits = (program - first) // blocks, (tl.load(firsts + run + 1) - first) // blocks
    # Later rows see more tokens, so they go first.
    row = (blocks - 1 - (program - first) % blocks) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real = row < count * group
    flat = ((first_token + row // group).to(tl.int64) * heads + head) * group + row % group

    length = tl.load(lengths + run)
    stored = length + (tl.load(offsets + sequence + 1) - tl.load(offsets + sequence)) * written
    index = before + tl.minimum(row // group, count - 1)
    position, tree = length + index, ()
    if ancestors is not None:
        own = tl.load(ancestors + tl.load(offsets + sequence) + index)
        position = length + numbers.bit_count(own)
        tree = (own | (1 << index), length, stored)
    # A row sees positions `oldest` to `end`. From `fresh` on, they are in the residual window.
    if CHUNKED:
        oldest = position - position % window
    else:
        oldest = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    end = tl.minimum(position + 1, stored)
    fresh = tl.maximum(position + 1 - recent, tl.load(residual_starts + run))

    place = program.to(tl.int64) * BLOCK_ROWS
    target = (outputs + place * POOL.values.dim, log_masses + place, real)
    rows = (rotated + flat * POOL.keys.dim, real, scale)
    cap, drift = (), ()
    if CAPPED:
        cap = (tl.load(centres + flat, real, 0), softcap)
    if drifts is not None:
        origin = 0 if origins is None else tl.load(origins + sequence)
        drift = (drifts + flat * drift_steps, real, drift_steps, drift_pages * 64, origin)
    pools, windows, ids, width = addresses.resolve(
        located, keys, values, residual_keys, residual_values, table, columns
    )
    if split >= residual_splits:
        pages = (pools, ids + run.to(tl.int64) * width, width)
        seen = (tl.maximum(oldest, sinks), tl.minimum(end, fresh))
        part = (split - residual_splits, splits - residual_splits)
        _read_pool(target, rows, pages, seen, part, (cap, drift, tree), POOL, WRAPS, STAGES)
    elif RESIDUAL is not None:
        page = (tl.load(residuals + sequence).to(tl.int64) * heads + head) * residual_pages
        shape = (page, sinks, residual_pages * 64, stored)
        bounds, share = (oldest, fresh, end), (split, residual_splits)
        _read_residual(target, rows, windows, shape, bounds, share, (cap, drift, tree), RESIDUAL)


@triton.jit
def _read_pool(
    target: tl.tuple,
    rows: tl.tuple,
    pages: tl.tuple,
    seen: tl.tuple,
    part: tl.tuple,
    extras: tl.tuple,
    MATH: tl.constexpr,
    WRAPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each row sees the positions in the range `seen`. `part` is (this split, all splits)."""
    TOKENS: tl.constexpr = MATH.tokens
    starts, ends = seen
    start, end, shared = tl.min(starts), tl.max(ends), tl.min(ends)
    tree = extras[2]
    if len(tree) > 0:
        # A tree's tokens lie in later slots than their positions.
        end, shared = tl.where(end > tree[1], tree[2], end), tl.minimum(shared, tree[1])
    base = start // TOKENS
    tiles = tl.where(start < end, tl.cdiv(end, TOKENS) - base, 0)
    share, longer = tiles // part[1], tiles % part[1]
    first = base + part[0] * share + tl.minimum(part[0], longer)
    last = first + share + (part[0] < longer).to(tl.int32)
    if first >= last:
        tl.store(target[1] + tl.arange(0, starts.shape[0]), float("-inf"), target[2])
    else:
        queries = products.load_queries(rows[0], rows[1], rows[2], MATH)
        state = _empty_state(starts.shape[0], MATH)
        # The tiles from `low` to `high` need no mask, since every row sees them whole.
        low = tl.minimum(tl.maximum(first, tl.cdiv(tl.max(starts), TOKENS)), last)
        high = tl.maximum(tl.minimum(last, shared // TOKENS), low)
        if len(extras[1]) > 0:
            # They must also lie between two of a drift's corners.
            high = tl.where(extras[1][4] % TOKENS == 0, high, low)
        spans = by_row(tl.maximum(ends - starts, 0).to(tl.uint32), MATH)
        for edge in tl.range(first, last - (high - low), num_stages=STAGES):
            tile = tl.where(edge < low, edge, edge + high - low)
            positions = tile * TOKENS + tl.arange(0, TOKENS)
            stored = (positions - start).to(tl.uint32) < (end - start).to(tl.uint32)
            at = _positions(by_token(positions, MATH), tree, MATH)
            visible = (at - by_row(starts, MATH)).to(tl.uint32) < spans
            if len(tree) > 0:
                visible &= _is_in_lineage(by_token(positions, MATH), tree, MATH)
            state = _take_pooled(state, queries, pages, tile, stored, visible, extras, MATH, WRAPS)
        for tile in tl.range(low, high, num_stages=STAGES):
            state = _take_pooled(state, queries, pages, tile, None, None, extras, MATH, WRAPS)
        _store_split(target, state, MATH)


@triton.jit
def _take_pooled(
    state: tl.tuple,
    queries: tl.tuple,
    pages: tl.tuple,
    tile: tl.tensor,
    stored: tl.tensor,
    visible: tl.tensor,
    extras: tl.tuple,
    MATH: tl.constexpr,
    WRAPS: tl.constexpr,
) -> tl.tuple:
    TOKENS: tl.constexpr = MATH.tokens
    pools, ids, columns = pages
    column = tile // (64 // TOKENS)
    page = tl.load(ids + (column % columns if WRAPS else column)).to(tl.int64)
    place = (pools, page, tile % (64 // TOKENS) * TOKENS)
    near, at = tile * TOKENS, by_token(tile * TOKENS + tl.arange(0, TOKENS), MATH)
    if visible is not None and len(extras[2]) > 0:
        # A tile may begin inside a tree, whose positions go back as far as its root.
        near, at = tl.minimum(near, extras[2][1]), _positions(at, extras[2], MATH)
    return _take_tile(state, queries, place, (near, at), stored, visible, extras, MATH)


@triton.jit
def _positions(slots: tl.tensor, tree: tl.tuple, MATH: tl.constexpr) -> tl.tensor:
    """The positions of the tokens in `slots` `[TOKENS, 1]`, for each row that sees them.

    An ancestor's depth is the count of those before it. Loading depths would spill registers.
    """
    if len(tree) > 0:
        lineages, length, _ = tree
        earlier = (1 << tl.minimum(tl.maximum(slots - length, 0), 31)) - 1
        slots = tl.minimum(slots, length) + numbers.bit_count(by_row(lineages, MATH) & earlier)
    return slots


@triton.jit
def _is_in_lineage(slots: tl.tensor, tree: tl.tuple, MATH: tl.constexpr) -> tl.tensor:
    """Whether the token in each of `slots` is a row's history, its ancestor or its own."""
    lineages, length, end = tree
    bits = by_row(lineages, MATH) >> tl.minimum(tl.maximum(slots - length, 0), 31)
    return (slots < length) | (((bits & 1) != 0) & (slots < end))


@triton.jit
def _read_residual(
    target: tl.tuple,
    rows: tl.tuple,
    windows: tl.tuple,
    shape: tl.tuple,
    seen: tl.tuple,
    part: tl.tuple,
    extras: tl.tuple,
    MATH: tl.constexpr,
) -> None:
    """Reads the residual window in slot order, and computes each slot's position."""
    TOKENS: tl.constexpr = MATH.tokens
    page, sinks, slots, length = shape
    queries = products.load_queries(rows[0], rows[1], rows[2], MATH)
    state = _empty_state(seen[0].shape[0], MATH)
    oldest, fresh, end = by_row(seen[0], MATH), by_row(seen[1], MATH), by_row(seen[2], MATH)
    any_fresh = tl.min(seen[1])
    tree = extras[2]
    if len(tree) > 0:
        any_fresh = tl.minimum(any_fresh, tree[1])
    # Most rows of a prefill are past the recent tokens.
    used = tl.minimum(tl.where(any_fresh < length, slots, sinks), length)
    for first in tl.range(part[0] * TOKENS, used, part[1] * TOKENS, num_stages=1):
        slot = first + tl.arange(0, TOKENS)
        laps = tl.maximum(length - 1 - slot, 0) // (slots - sinks)
        positions = tl.where(slot < sinks, slot, slot + laps * (slots - sinks))
        stored = (positions < length) & ((positions < sinks) | (positions >= any_fresh))
        near = by_token(positions, MATH)
        at = _positions(near, tree, MATH)
        visible = (at >= oldest) & (at < end) & ((at < sinks) | (at >= fresh))
        if len(tree) > 0:
            visible &= _is_in_lineage(near, tree, MATH)
            near = tl.minimum(near, tree[1])
        place = (windows, page + first // 64, first // TOKENS % (64 // TOKENS) * TOKENS)
        state = _take_tile(state, queries, place, (near, at), stored, visible, extras, MATH)
    _store_split(target, state, MATH)


@triton.jit
def _empty_state(ROWS: tl.constexpr, MATH: tl.constexpr) -> tl.tuple:
    """Each row's highest logit, its mass, and its sums of values."""
    # Finite, so that a row that has seen nothing subtracts no infinity from another.
    peak = tl.full((ROWS,), -3e38, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), products.empty_sums(ROWS, MATH)


@triton.jit
def _take_tile(
    state: tl.tuple,
    queries: tl.tuple,
    place: tl.tuple,
    positions: tl.tuple,
    stored: tl.tensor,
    visible: tl.tensor,
    extras: tl.tuple,
    MATH: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax. `stored` and `visible` are None for a whole tile."""
    peak, mass, sums = state
    pools, page, slot = place
    cap, drift, _ = extras
    logits, factor = products.logits(pools[0] + page * MATH.keys.page_bytes, slot, queries, MATH)
    if visible is not None or len(drift) + len(cap) > 0:
        logits, factor = logits * by_row(factor, MATH), tl.full(factor.shape, 1, tl.float32)
    if len(drift) > 0:
        if visible is None:
            logits += _linear_drift_logits(drift, positions[0], MATH)
        else:
            logits += _drift_logits(drift, positions[0], positions[1], MATH)
    if len(cap) > 0:
        logits = cap[1] * numbers.tanh((logits + by_row(cap[0], MATH)) / cap[1])
    if visible is not None:
        logits = tl.where(visible, logits, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(logits, MATH.axis) * factor)
    weights = tl.exp2(logits * by_row(factor, MATH) - by_row(new_peak, MATH))
    fade = tl.exp2(peak - new_peak)
    value_page = pools[1] + page * MATH.values.page_bytes
    sums = products.add_values(value_page, slot, stored, weights, fade, sums, MATH)
    return new_peak, mass * fade + tl.sum(weights, MATH.axis), sums


@triton.jit
def _drift_logits(
    drift: tl.tuple, near: tl.tensor, positions: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    """`[TOKENS, ROWS]` for `positions` `[TOKENS, 1]`, each less than a page after its `near`."""
    rows, has_row, steps, span, origin = drift
    corners, real, step = by_row(rows, MATH), by_row(has_row, MATH), (near + origin) // span
    first = tl.load(corners + tl.minimum(step, steps - 1), real, 0)
    second = tl.load(corners + tl.minimum(step + 1, steps - 1), real, 0)
    third = tl.load(corners + tl.minimum(step + 2, steps - 1), real, 0)
    share = (positions + origin - step * span) / span
    return (
        first
        + (second - first) * tl.minimum(share, 1)
        + (third - second) * tl.maximum(share - 1, 0)
    )


@triton.jit
def _linear_drift_logits(drift: tl.tuple, start: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """As `_drift_logits`, for a tile from position `start` on that has no corner inside."""
    rows, has_row, steps, span, origin = drift
    step = ((start + origin).to(tl.uint32) // span.to(tl.uint32)).to(tl.int32)
    first = tl.load(by_row(rows, MATH) + tl.minimum(step, steps - 1), by_row(has_row, MATH), 0)
    second = tl.load(by_row(rows, MATH) + tl.minimum(step + 1, steps - 1), by_row(has_row, MATH), 0)
    slope = (second - first) * (1 / span)
    level = first + slope * (start + origin - step * span)
    return level + slope * by_token(tl.arange(0, MATH.tokens).to(tl.float32), MATH)


@triton.jit
def _store_split(target: tl.tuple, state: tl.tuple, MATH: tl.constexpr) -> None:
    VALUES: tl.constexpr = MATH.values
    outputs, log_masses, real = target
    peak, mass, sums = state
    row = tl.arange(0, real.shape[0])
    tl.store(log_masses + row, peak + tl.log2(mass), real)
    inside = by_token(tl.arange(0, VALUES.width) < VALUES.columns, MATH) & by_row(real, MATH)
    for field in tl.static_range(tl.constexpr(VALUES.fields)):
        at = by_row(row * VALUES.dim, MATH) + by_token(products.channels(VALUES, field), MATH)
        result = products.summed(sums, field, MATH) * by_row(1 / mass, MATH)
        tl.store(outputs + at, result, inside)
