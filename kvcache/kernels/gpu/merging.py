"""A layer's last kernel: merges the splits, and takes the result back to the model's basis.

Inside the split kernel, each program would read a matrix as large as eight INT4 pages.
"""

import triton
import triton.language as tl

from kvcache.kernels.gpu import addresses, division, numbers

LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=addresses.COUNTS)
def merge_splits(
    offsets: tl.tensor,
    firsts: tl.tensor,
    outputs: tl.tensor,
    log_masses: tl.tensor,
    centres: tl.tensor,
    sink_logits: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    value_means: tl.tensor,
    value_decode: tl.tensor,
    value_matrix_stride: int,
    sequences: int,
    skipped: int,
    tokens: int,
    heads: int,
    group: int,
    CAPPED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The grid is `(blocks of a head's rows, heads)`. `SPLITS` are read at a time."""
    head, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, real = row // group, row < tokens * group
    flat = (token.to(tl.int64) * heads + head) * group + row % group
    sequence = division.sequences_of(skipped + token, offsets, sequences)
    first_token, count, _ = division.new_tokens(offsets, sequence, (skipped, tokens))
    first = tl.load(firsts + sequence * heads + head)
    programs = tl.load(firsts + sequence * heads + head + 1) - first
    blocks, own = tl.maximum(tl.cdiv(count * group, BLOCK_ROWS), 1), row - first_token * group
    # Padding has no splits, and so gets zeros.
    splits = tl.where((own >= 0) & (own < count * group), programs // blocks, 0)
    place = (first + blocks - 1 - own // BLOCK_ROWS) * BLOCK_ROWS + own % BLOCK_ROWS

    channel = tl.arange(0, WIDTH)
    inside = channel < DIM
    peak, mass = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for done in range(0, tl.max(splits), SPLITS):
        split = done + tl.arange(0, SPLITS)[None, :]
        places = (place[:, None] + split * (blocks * BLOCK_ROWS)[:, None]).to(tl.int64)
        exists = split < splits[:, None]
        logs = tl.load(log_masses + places, exists, float("-inf"))
        at = outputs + places[:, :, None] * DIM + channel[None, None, :]
        parts = tl.load(at, exists[:, :, None] & inside[None, None, :], 0)
        new_peak = tl.maximum(peak, tl.max(logs, 1))
        weights, fade = tl.exp2(logs - new_peak[:, None]), tl.exp2(peak - new_peak)
        # A split that saw no token has no output. Masking its load would wait for `logs`.
        parts = tl.where((logs != float("-inf"))[:, :, None], parts, 0)
        sums = sums * fade[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)

    log_sum, share = (peak + tl.log2(mass)) * LN_2, tl.where(mass == 0, 0.0, 1.0)
    # Capped logits include the keys' mean already.
    if centres is not None and not CAPPED:
        log_sum += tl.load(centres + flat, splits > 0, 0) * LN_2
    if log_sums is not None:
        tl.store(log_sums + flat, log_sum, real)
    if sink_logits is not None:
        sink = tl.load(sink_logits + head * group + row % group).to(tl.float32)
        share = tl.where(mass == 0, 0.0, tl.sigmoid(log_sum - sink))
    sums *= (share / tl.where(mass == 0, 1, mass))[:, None]
    if value_means is not None:
        value_means += head * DIM
    target = (out + flat * DIM, real, share)
    if value_decode is None:
        _store(target, value_means, sums, channel, inside)
    else:
        STEP: tl.constexpr = 32 if WIDTH <= 256 else 8192 // WIDTH
        matrix = value_decode + head * value_matrix_stride
        for start in range(0, DIM, STEP):
            outer = start + tl.arange(0, STEP)
            mask = inside[:, None] & (outer < DIM)[None, :]
            part = tl.load(matrix + outer[None, :] * DIM + channel[:, None], mask, 0)
            if ROWS == 1:
                result = tl.sum(sums.T * part, 0)[None, :]
            else:
                result = tl.dot(sums, part, input_precision="tf32x3")
            _store(target, value_means, result, outer, outer < DIM)


@triton.jit
def _store(
    target: tl.tuple, mean: tl.tensor, result: tl.tensor, channel: tl.tensor, inside: tl.tensor
) -> None:
    rows, real, share = target
    if mean is not None:
        result += share[:, None] * tl.load(mean + channel, inside, 0)[None, :]
    numbers.store(rows[:, None] + channel[None, :], result, real[:, None] & inside[None, :])
