"""`accel-bench kernels --packed`, at a step's, a verified block's and a prompt's rows."""

from collections.abc import Iterator

from bench.core.results import Row
from bench.gpu.stage import Stage
from bench.kernels import gpu_linears
from bench.kernels.operators import COLD_BYTES, HIDDEN, INNER
from bench.kernels.packed_linears import VOCABULARY, contenders


def compare(stage: Stage) -> Iterator[Row]:
    sizes = stage.pick((VOCABULARY, INNER, HIDDEN), (64, 64, 64))
    matrices = list(contenders(*sizes, stage.dtype, stage.pick(COLD_BYTES, 1)))
    for rows in stage.in_time(stage.pick([1, 16, 512], [1])):
        for shape, weights in matrices:
            yield from gpu_linears.compare(shape, weights, [rows], stage.pick(5, 1))
