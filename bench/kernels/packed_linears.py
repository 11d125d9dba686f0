"""Packed matrices against our 16-bit linear layer, at Qwen3-8B's shapes and on random codes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from accel.io.packing_config import SHORTLIST
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from bench.kernels.formats import GRIDS
from bench.kernels.operators import COLD_BYTES, HIDDEN, INNER, copies, cycling
from quant.grids import LARGEST_SCALE, UNSIGNED, Grid
from quant.head import Head, LowRank
from quant.kernels import linear
from quant.methods import archead
from quant.packed import PackedWeight
from quant.weights import Weight

VOCABULARY, MOST_HEAD_ROWS = 151936, 32
DENSE = "bfloat16"
HEAD_GRID = Grid(4, unit=0.01 / LARGEST_SCALE, centre=7.5)


def random_packed(
    grid: Grid, outputs: int, inputs: int, dtype: torch.dtype, kind: Any = PackedWeight
) -> Any:
    """A matrix of random codes, on the default device."""

    def read(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        count, groups = rows.stop - rows.start, -(-inputs // grid.group)
        codes = torch.randint(1 << grid.bits, (count, groups * grid.group), dtype=torch.uint8)
        if grid.kind != UNSIGNED:
            return codes, torch.randint(96, 120, (count, groups, 1), dtype=torch.uint8)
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

    def layer(grid: Grid, activation_bits: int) -> Weight:
        weight: PackedWeight = random_packed(grid, inner, hidden, dtype)
        weight.activation_bits = activation_bits
        return weight

    # 8-bit activations would lose more than 8-bit weights do. A GPU has none.
    cases = {"rrq8": (Grid(8), 16), "rrq4": (Grid(4), 8)}
    cases |= {name: (GRIDS[name], 8) for name in ("int6", "int4", "nvfp4", "int3")}
    if torch.get_default_device().type == "cpu":
        cases["int4, 16-bit activations"] = (GRIDS["int4"], 16)
    widths = {name: many(partial(layer, *case)) for name, case in cases.items()}
    yield f"{inner} × {hidden}", {DENSE: many(partial(dense, inner)), **widths}


def packed_linears(row_counts: Sequence[int], rounds: int, progress: Progress) -> Section:
    rows: list[Row] = []
    for shape, weights in contenders(VOCABULARY, INNER, HIDDEN, torch.bfloat16, COLD_BYTES):
        # A prompt needs only its last token's logits.
        counts = [n for n in row_counts if n <= MOST_HEAD_ROWS or "archead" not in weights]
        for count in counts or [1]:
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
