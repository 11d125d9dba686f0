"""Scores keys from the plane runs that have been gathered to the GPU."""

import torch
import triton
import triton.language as tl

from kvcache.quantization import planes
from quant.kernels.gpu.launch import Launch

SEGMENT_BLOCKS, PLANES = tl.constexpr(planes.SEGMENT_BLOCKS), tl.constexpr(planes.PLANES)
# Eight words fill a sector of 32 bytes.
TILE_BLOCKS = 8


@triton.jit(do_not_specialize=["tokens"])
def score_keys(
    runs: tl.tensor,
    offsets: tl.tensor,
    depths: tl.tensor,
    queries: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    room: tl.tensor,
    dim: tl.constexpr,
    group: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program takes `BLOCKS` blocks of one head, for all of its queries."""
    first, head = tl.program_id(0) * BLOCKS, tl.program_id(1)
    runs += ((first // SEGMENT_BLOCKS).to(tl.int64) * tl.num_programs(1) + head) * room
    word, bit = tl.arange(0, 2 * BLOCKS)[:, None], tl.arange(0, 32)[None, :]
    block, rows = first % SEGMENT_BLOCKS + word // 2, head * group + tl.arange(0, GROUP)
    is_real = tl.arange(0, GROUP) < group
    sums = tl.zeros([GROUP, 2 * BLOCKS, 32], tl.float32)
    for channel in range(dim):
        depth = tl.load(depths + head * dim + channel)
        if depth > 0:
            run = runs + tl.load(offsets + head * dim + channel)
            scales = tl.load(run.to(tl.pointer_type(tl.float16)) + block).to(tl.float32)
            words = (run + 2 * SEGMENT_BLOCKS).to(tl.pointer_type(tl.int32))
            words += word % 2 * SEGMENT_BLOCKS + block
            codes = tl.zeros([2 * BLOCKS, 32], tl.int32)
            # Triton 3.9's interpreter refuses the comparison of two scalars as a mask.
            word_depths = depth + tl.zeros_like(word)
            for plane in tl.static_range(PLANES):
                bits = tl.load(words + plane * 2 * SEGMENT_BLOCKS, plane < word_depths, 0)
                codes = 2 * codes + (bits >> bit & 1)
            middle = 8.0 - 8.0 / (1 << depth.to(tl.int32)).to(tl.float32)
            keys = (codes.to(tl.float32) - middle) * (scales / 8)
            query = tl.load(queries + rows * dim + channel, is_real, 0.0)
            sums += query[:, None, None] * keys[None]
    token = (first * 64 + word * 32 + bit)[None]
    places = scores + rows.to(tl.int64)[:, None, None] * tokens + token
    tl.store(places, sums, is_real[:, None, None] & (token < tokens))


def plan(
    runs: torch.Tensor,
    offsets: torch.Tensor,
    depths: torch.Tensor,
    queries: torch.Tensor,
    scores: torch.Tensor,
) -> Launch:
    """Fills `scores` `[heads, group, tokens]`. `gather_planes` and `scan` give the other shapes."""
    (heads, group, tokens), dim = scores.shape, queries.shape[2]
    sizes = (tokens, runs.shape[2], dim, group, triton.next_power_of_2(group), TILE_BLOCKS)
    grid = (triton.cdiv(tokens, TILE_BLOCKS * planes.BLOCK), heads)
    arguments = (runs, offsets, depths, queries, scores, *sizes)
    return Launch(score_keys, grid, arguments, {"num_warps": 4})
