"""`accel-bench kernels`' attention, at the targets' shape and then at others."""

from collections.abc import Iterator

from bench.core.results import Row
from bench.gpu import targets
from bench.gpu.stage import Stage
from bench.kernels import gpu_attention
from bench.kernels.gpu_attention import Case
from bench.kernels.operators import COLD_BYTES, format_of

Cases = list[tuple[Case, tuple[str, ...]]]
# The first is the targets'. The last two compile further kernels.
CASES: Cases = [
    (Case(8, 32768, 1), ("int4", "int2")),
    *((Case(1, tokens, 1), ("int4", "int2")) for tokens in (32768, 1024, 131072)),
    (Case(64, 4096, 1), ("int4", "int2")),
    (Case(8, 32768, 8), ("int4", "int2")),
    (Case(8, 32768, 1), ("int8",)),
]
TINY: Cases = [(Case(1, 200, 1, heads=1, dim=32), ("int4", "int2"))]


def compare(stage: Stage) -> Iterator[Row]:
    for index, (case, names) in enumerate(stage.in_time(stage.pick(CASES, TINY))):
        formats = {kv: format_of(kv) for kv in names}
        rounds, cold = stage.pick((9, COLD_BYTES), (1, 1))
        for row in gpu_attention.compare(case, formats, rounds, cold):
            yield row
            if not index and (target := targets.ATTENTION.get(row["kernel"])):
                yield target.judged(stage, row["speed_over_best_bfloat16"])
