"""Kernels before and after split attention: rotate the queries, then merge and rotate back.

Inside the split kernel, each program would read a matrix as large as eight INT4 pages.
"""

import triton
import triton.language as tl

PREFILL_CHUNK = tl.constexpr(16)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def rotated(
    rows: tl.tensor,
    real: tl.tensor,
    mean: tl.tensor,
    matrix: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """The columns `channel` of `(row - mean) @ matrix`, for pointers `rows` `[ROWS]`.

    `mean` and `matrix` may be None. The result is zero unless `real` `[ROWS]` and `inside`.
    """
    if matrix is None:
        result = tl.load(rows[:, None] + channel[None, :], real[:, None] & inside[None, :], 0).to(
            tl.float32
        )
        if mean is not None:
            result -= tl.load(mean + channel, inside, 0)[None, :]
    else:
        result = tl.zeros((rows.shape[0], channel.shape[0]), tl.float32)
        for first in range(0, DIM, PREFILL_CHUNK):
            inner = first + tl.arange(0, PREFILL_CHUNK)
            x = tl.load(rows[:, None] + inner[None, :], real[:, None], 0).to(tl.float32)
            if mean is not None:
                x -= tl.load(mean + inner)[None, :]
            part = tl.load(matrix + inner[:, None] * DIM + channel[None, :], inside[None, :], 0)
            result = tl.dot(x, part, result, "tf32x3")
    return result


@triton.jit
def _program_rows(count: tl.tensor, group: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows in `[tokens, heads, group]`, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (row // group * tl.num_programs(1) + tl.program_id(1)) * group + row % group, row < count


@triton.jit(do_not_specialize=["count"])
def rotate_queries(
    queries: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    matrix_stride: int,
    scale: float,
    count: int,
    group: int,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is `(blocks of a head's count rows, heads, DIM / WIDTH)`."""
    flat, real = _program_rows(count, group, ROWS)
    channel = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    if matrices is not None:
        matrices += tl.program_id(1) * matrix_stride
    result = rotated(queries + flat * DIM, real, None, matrices, channel, channel < DIM, DIM)
    mask = real[:, None] & (channel < DIM)[None, :]
    tl.store(out + flat[:, None] * DIM + channel[None, :], result * (scale / LN_2), mask)


@triton.jit(do_not_specialize=["count", "splits"])
def merge_splits(
    outputs: tl.tensor,
    log_masses: tl.tensor,
    end: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    matrices: tl.tensor,
    matrix_stride: int,
    scale: float,
    count: int,
    splits: int,
    group: int,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The grid is `(blocks of a head's count rows, heads)`. `SPLITS` are read at a time."""
    flat, real = _program_rows(count, group, ROWS)
    head, channel = tl.program_id(1), tl.arange(0, WIDTH)
    inside = channel < DIM
    has_splits = real & (flat < tl.load(end).to(tl.int64) * tl.num_programs(1) * group)
    peak, mass = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)
        places = flat[:, None] * splits + split[None, :]
        logs = tl.load(
            log_masses + places, has_splits[:, None] & (split < splits)[None, :], float("-inf")
        )
        new_peak = tl.maximum(peak, tl.max(logs, 1))
        weights, fade = tl.exp2(logs - new_peak[:, None]), tl.exp2(peak - new_peak)
        # A split that saw no token wrote no output.
        mask = (logs != float("-inf"))[:, :, None] & inside[None, None, :]
        parts = tl.load(outputs + places[:, :, None] * DIM + channel[None, None, :], mask, 0)
        sums = sums * fade[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)

    if log_sums is not None:
        logs = (peak + tl.log2(mass)) * LN_2
        if key_means is not None:
            for first in range(0, KEY_DIM, WIDTH):
                inner, is_key = first + channel, first + channel < KEY_DIM
                rows = rotated(queries + flat * KEY_DIM, real, None, None, inner, is_key, KEY_DIM)
                mean = tl.load(key_means + head * KEY_DIM + inner, is_key, 0)
                logs += scale * tl.sum(rows * mean[None, :], 1)
        tl.store(log_sums + flat, logs, real)
    sums /= tl.where(mass == 0, 1, mass)[:, None]
    if value_means is not None:
        value_means += head * DIM
    target = (out + flat * DIM, real, mass != 0, value_means)
    if matrices is None:
        _store(target, sums, channel, inside)
    else:
        STEP: tl.constexpr = 2 * PREFILL_CHUNK if WIDTH <= 256 else 8192 // WIDTH
        for first in range(0, DIM, STEP):
            outer = first + tl.arange(0, STEP)
            at = matrices + head * matrix_stride + outer[None, :] * DIM + channel[:, None]
            part = tl.load(at, inside[:, None] & (outer < DIM)[None, :], 0)
            if ROWS == 1:
                result = tl.sum(sums.T * part, 0)[None, :]
            else:
                result = tl.dot(sums, part, input_precision="tf32x3")
            _store(target, result, outer, outer < DIM)


@triton.jit
def _store(target: tl.tuple, result: tl.tensor, channel: tl.tensor, inside: tl.tensor) -> None:
    rows, real, saw_any, mean = target
    if mean is not None:
        result += tl.where(saw_any[:, None], tl.load(mean + channel, inside, 0)[None, :], 0)
    tl.store(rows[:, None] + channel[None, :], result, real[:, None] & inside[None, :])
