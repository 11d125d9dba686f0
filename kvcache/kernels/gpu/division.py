"""Divides a batch's attention among programs by length, on the device.

A run is one KV head of one sequence. Its query rows form blocks, and each block reads the run's
pages in the same number of splits. A program has one split of one block, and its own place in the
scratch memory. `firsts` `[runs + 1]` is where each run's programs start, split after split.
"""

import triton
import triton.language as tl

# A split pays for loading its queries and storing its output, about the traffic of one page.
MIN_PAGES = tl.constexpr(2)
RUNS = tl.constexpr(512)
SEARCHED = tl.constexpr(64)
NEVER = tl.constexpr(2**31 - 1)


@triton.jit
def new_tokens(offsets: tl.tensor, sequence: tl.tensor, piece: tl.tuple) -> tl.tuple:
    """A sequence's new tokens within `piece`, which is the first token and the count of a launch.

    Returns where they start in the piece, how many they are, and how many come before it.
    """
    skipped, tokens = piece
    start, end = tl.load(offsets + sequence) - skipped, tl.load(offsets + sequence + 1) - skipped
    first = tl.maximum(start, 0)
    return first, tl.maximum(tl.minimum(end, tokens) - first, 0), first - start


@triton.jit
def divide(firsts: tl.tensor, batch: tl.tuple, shares: tl.tuple) -> None:
    """Fills `firsts`. `shares` is the programs to share out, and the splits that each block adds.

    A run gets its share of the programs, rounded down so that they fit the GPU in one wave, but
    one split at least. So no split is longer than twice the mean, or than twice `MIN_PAGES`.
    """
    programs, residual_splits = shares
    runs, work = batch[0], tl.zeros((RUNS,), tl.float32)
    for first in range(0, runs, RUNS):
        blocks, pages = _sizes(first + tl.arange(0, RUNS), batch)
        work += blocks.to(tl.float32) * pages
    rate = tl.minimum(programs / tl.maximum(tl.sum(work), 1), 1 / MIN_PAGES)
    done = tl.zeros((), tl.int32)
    tl.store(firsts, done)
    for first in range(0, runs, RUNS):
        run = first + tl.arange(0, RUNS)
        blocks, pages = _sizes(run, batch)
        own = blocks * (residual_splits + tl.maximum((pages * rate).to(tl.int32), 1))
        tl.store(firsts + run + 1, done + tl.cumsum(own), run < runs)
        done += tl.sum(own)


@triton.jit
def _sizes(run: tl.tensor, batch: tl.tuple) -> tl.tuple:
    """Each run's blocks of rows, and about how many pages a block reads."""
    runs, heads, lengths, offsets, piece, written, window, group, block_rows = batch
    real = tl.minimum(run, runs - 1)
    _, count, before = new_tokens(offsets, real // heads, piece)
    seen = tl.load(lengths + real) + (before + count) * written
    seen = tl.where(window > 0, tl.minimum(seen, window), seen)
    return tl.where(run < runs, tl.cdiv(count * group, block_rows), 0), tl.cdiv(seen, 64)


@triton.jit
def run_of(program: tl.tensor, firsts: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """The run of a program below `firsts[runs]`. Each round of loads narrows it `SEARCHED` fold."""
    run, span = tl.zeros((), tl.int32), runs
    while span > 1:
        span = tl.cdiv(span, SEARCHED)
        tried = run + tl.arange(0, SEARCHED) * span
        reached = tl.load(firsts + tried, tried < runs, NEVER) <= program
        run += (tl.sum(reached.to(tl.int32)) - 1) * span
    return run


@triton.jit
def sequences_of(token: tl.tensor, offsets: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """The sequence of each new token `[n]`. Padding gets the last one."""
    sequence = tl.zeros(token.shape, tl.int32)
    for first in range(1, sequences, SEARCHED):
        later = first + tl.arange(0, SEARCHED)
        starts = tl.load(offsets + later, later < sequences, NEVER)
        sequence += tl.sum((starts[None, :] <= token[:, None]).to(tl.int32), 1)
    return sequence
