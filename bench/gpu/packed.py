"""The packed head's and RRQ's time under CUDA graphs, beside PyTorch's bfloat16 product."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.core import timing
from bench.core.results import Row
from bench.gpu.stage import Stage
from bench.kernels.operators import COLD_BYTES, HIDDEN, INNER
from bench.kernels.packed_linears import DENSE, VOCABULARY, contenders
from quant.kernels import linear


def compare(stage: Stage) -> Iterator[Row]:
    vocabulary, inner, hidden = stage.pick((VOCABULARY, INNER, HIDDEN), (64, 64, 64))
    cold = stage.pick(COLD_BYTES, 1)
    for shape, weights in contenders(vocabulary, inner, hidden, stage.dtype, cold):
        for rows in stage.pick([1, 16], [1]):
            x = torch.randn(rows, hidden, dtype=stage.dtype)
            graphs = {
                name: stage.graph_of([partial(linear, x, matrix) for matrix in matrices])
                for name, matrices in weights.items()
            }
            timings = stage.microseconds(graphs, 5)
            for name, times in timings.items():
                nbytes = weights[name][0].nbytes
                yield {
                    "shape": shape,
                    "rows": rows,
                    "kernel": name,
                    "microseconds": timing.spread(times),
                    "gb_per_second": timing.spread([nbytes / us / 1e3 for us in times]),
                    "speed_over_bfloat16": timing.ratio(timings[DENSE], times),
                }
