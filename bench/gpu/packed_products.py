"""The packed head's and RRQ's time under CUDA graphs, beside PyTorch's bfloat16 product."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.core import timing
from bench.core.results import Row
from bench.gpu.attention import graph_of, microseconds
from bench.gpu.stage import Stage
from bench.kernels import operators, packed_linears
from quant.kernels import linear


def compare(stage: Stage) -> Iterator[Row]:
    vocabulary, inner, hidden, cold = stage.pick(
        (packed_linears.VOCABULARY, operators.INNER, operators.HIDDEN, operators.COLD_BYTES),
        (64, 64, 64, 1),
    )
    for shape, weights in packed_linears.contenders(vocabulary, inner, hidden, stage.dtype, cold):
        for rows in stage.pick([1, 16], [1]):
            x = torch.randn(rows, hidden, dtype=stage.dtype)
            graphs = {
                name: graph_of(stage, [partial(linear, x, one) for one in own])
                for name, own in weights.items()
            }
            times = microseconds(stage, graphs, 5)
            for name, own in times.items():
                yield {
                    "shape": shape,
                    "rows": rows,
                    "kernel": name,
                    "microseconds": timing.spread(own),
                    "gb_per_second": timing.spread(
                        [weights[name][0].nbytes / us / 1e3 for us in own]
                    ),
                    "speed_over_bfloat16": timing.ratio(times[packed_linears.DENSE], own),
                }
