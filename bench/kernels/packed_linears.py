"""Packed matrices against our 16-bit linear layer, at Qwen3-8B's shapes and on random codes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from accel.io.packing_config import SHORTLIST
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from bench.kernels.operators import COLD_BYTES, HIDDEN, INNER, copies
from quant.grids import LARGEST_SCALE, Grid
from quant.head import Head, Thin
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
    """On the default device."""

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
    head.thin = Thin(left, torch.randn(archead.RANK, inputs) / 8)
    head.exact, head.shortlist = exact, SHORTLIST
    return head


def contenders(
    vocabulary: int, inner: int, hidden: int, dtype: torch.dtype, cold_bytes: int
) -> Iterator[tuple[str, dict[str, list[Weight]]]]:
    """For the head and then a layer: each contender's copies, enough of them to stay cold."""

    def many(make: Callable[[], Weight]) -> list[Weight]:
        first = make()
        return [
            first,
            *(
                copies(make, first.nbytes, cold_bytes - first.nbytes)
                if first.nbytes < cold_bytes
                else ()
            ),
        ]

    def dense(outputs: int) -> Weight:
        return Weight(torch.empty(outputs, hidden, dtype=dtype).uniform_(-0.1, 0.1))

    tables = many(partial(dense, vocabulary))
    head = partial(random_head, vocabulary, hidden, dtype)
    yield (
        f"{vocabulary} × {hidden}",
        {
            DENSE: tables,
            "archead": many(head),
            "archead, shortlist": many(partial(head, tables[0])),
        },
    )
    del tables
    widths = {
        f"rrq{b}": many(partial(random_packed, Grid(b), inner, hidden, dtype)) for b in (8, 6, 4, 2)
    }
    yield f"{inner} × {hidden}", {DENSE: many(partial(dense, inner)), **widths}


def packed_linears(row_counts: Sequence[int], rounds: int, progress: Progress) -> Section:
    rows: list[Row] = []
    for shape, weights in contenders(VOCABULARY, INNER, HIDDEN, torch.bfloat16, COLD_BYTES):
        for count in row_counts or [1]:
            x = torch.randn(count, HIDDEN)
            steps = {name: partial(_next, x, itertools.cycle(own)) for name, own in weights.items()}
            seconds = timing.interleave(steps, rounds, f"{shape}, {count} rows", progress)
            rows += [
                {
                    "shape": shape,
                    "rows": count,
                    "kernel": name,
                    "weight_bytes": weights[name][0].nbytes,
                    "ms": timing.spread([1000 * s for s in own]),
                    "speed_over_bfloat16": timing.ratio(seconds[DENSE], own),
                }
                for name, own in seconds.items()
            ]
    return Section("packed_linear", "Packed weights against our 16-bit linear, random codes", rows)


def _next(x: torch.Tensor, weights: Iterator[Weight]) -> torch.Tensor:
    return linear(x, next(weights))
