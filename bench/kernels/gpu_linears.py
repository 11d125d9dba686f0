"""Linear layers' times in CUDA graphs: PyTorch's 16-bit product, and ours on packed weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch

from bench.core import graphs, timing
from bench.core.results import Row
from bench.kernels.packed_linears import DENSE
from quant.kernels import linear
from quant.weights import Weight


def compare(
    shape: str, weights: Mapping[str, Sequence[Weight]], row_counts: Iterable[int], rounds: int
) -> Iterator[Row]:
    """`weights` has copies of each kind of matrix on the default device, `DENSE` among them."""
    dense, device = weights[DENSE][0], torch.get_default_device()
    for count in row_counts:
        x = torch.randn(count, dense.inputs, dtype=dense.dtype)
        timers = {
            name: graphs.timer([partial(linear, x, matrix) for matrix in matrices], device)
            for name, matrices in weights.items()
        }
        timings = timing.in_turns(timers, rounds)
        for name, times in timings.items():
            nbytes = weights[name][0].nbytes
            yield {
                "shape": shape,
                "rows": count,
                "kernel": name,
                "microseconds": timing.spread(times),
                "gb_per_second": timing.spread([nbytes / us / 1e3 for us in times]),
                "speed_over_bfloat16": timing.ratio(timings[DENSE], times),
            }
