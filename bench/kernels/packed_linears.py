"""Packed matrices against our 16-bit linear layer, at Qwen3-8B's shapes and on random codes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from accel.io.packing_config import SHORTLIST
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from bench.kernels.operators import COLD_BYTES, HIDDEN, INNER, copies, cycling
from quant.grids import LARGEST_SCALE, Grid
from quant.head import Head, LowRank
from quant.kernels import linear
from quant.methods import archead
from quant.packed import PackedWeight
from quant.weights import Weight

VOCABULARY = 151936
DENSE = "bfloat16"
HEAD_GRID = Grid(4, unit=0.01 / LARGEST_SCALE, centre=7.5)


def random_packed(
    grid: Grid, outputs: int, inputs: int, dtype: torch.dtype, kind: Any = PackedWeight
) -> Any:
    """A matrix of random codes, on the default device."""

    def read(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        count, groups = rows.stop - rows.start, -(-inputs // grid.group)
        codes = torch.randint(1 << grid.bits, (count, groups * grid.group), dtype=torch.uint8)
        if grid.unit:
            return codes, torch.randint(200, 256, (count, groups, 1), dtype=torch.uint8)
        return codes, ((torch.rand(count, groups, 2) + 1) * torch.tensor([-0.05, 0.1])).half()

    return kind(grid, (outputs, inputs), read, torch.get_default_device(), dtype)


def random_head(outputs: int, inputs: int, dtype: torch.dtype, exact: Weight | None = None) -> Head:
    head: Head = random_packed(HEAD_GRID, outputs, inputs, dtype, Head)
    left = random_packed(archead.LEFT_GRID, outputs, archead.RANK, dtype)
    head.low_rank = LowRank(left, torch.randn(archead.RANK, inputs) / 8)
    head.exact, head.shortlist = exact, SHORTLIST
    return head


def contenders(
    vocabulary: int, inner: int, hidden: int, dtype: torch.dtype, cold_bytes: int
) -> Iterator[tuple[str, dict[str, list[Weight]]]]:
    """Yields the head's shape, then a layer's, with enough copies of each format to stay cold."""

    def many(make: Callable[[], Weight]) -> list[Weight]:
        first = make()
        missing = cold_bytes - first.nbytes
        return [first, *copies(make, first.nbytes, missing)] if missing > 0 else [first]

    def dense(outputs: int) -> Weight:
        return Weight(torch.empty(outputs, hidden, dtype=dtype).uniform_(-0.1, 0.1))

    tables = many(partial(dense, vocabulary))
    head = partial(random_head, vocabulary, hidden, dtype)
    heads = {"archead": many(head), "archead, shortlist": many(partial(head, tables[0]))}
    yield f"{vocabulary} × {hidden}", {DENSE: tables, **heads}
    del tables, heads
    widths = {
        f"rrq{b}": many(partial(random_packed, Grid(b), inner, hidden, dtype)) for b in (8, 6, 4, 2)
    }
    yield f"{inner} × {hidden}", {DENSE: many(partial(dense, inner)), **widths}


def packed_linears(row_counts: Sequence[int], rounds: int, progress: Progress) -> Section:
    rows: list[Row] = []
    for shape, weights in contenders(VOCABULARY, INNER, HIDDEN, torch.bfloat16, COLD_BYTES):
        for count in row_counts or [1]:
            step = partial(linear, torch.randn(count, HIDDEN))
            steps = {name: cycling(step, matrices) for name, matrices in weights.items()}
            seconds = timing.interleave(steps, rounds, f"{shape}, {count} rows", progress)
            rows += [
                {
                    "shape": shape,
                    "rows": count,
                    "kernel": name,
                    "weight_bytes": weights[name][0].nbytes,
                    "ms": timing.spread([1000 * s for s in times]),
                    "speed_over_bfloat16": timing.ratio(seconds[DENSE], times),
                }
                for name, times in seconds.items()
            ]
    return Section("packed_linear", "Packed weights against our 16-bit linear, random codes", rows)
