"""The tables of `accel-bench kernels` on a GPU, which is the default device here."""

from collections.abc import Sequence
from functools import partial

import torch

from accel.config.kv import EXACT
from accel.errors import AccelError, warn
from accel.utils.progress import Progress
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.kernels import gpu_attention, gpu_linears, operators, packed_linears
from bench.kernels.operators import HIDDEN, INNER
from quant.kernels import backends
from quant.weights import Weight

# A read that goes round this many times the L2 cache finds none of its data there.
L2_MULTIPLE = 4


def check(device: torch.device) -> None:
    if backends.backend_on(device) != backends.TRITON:
        reason = backends.missing_reason(device) or "the references were asked for"
        raise AccelError(f"there are no GPU kernels to time: {reason}")


def cold_bytes() -> int:
    cache = torch.cuda.get_device_properties(torch.get_default_device()).L2_cache_size
    return max(operators.COLD_BYTES, L2_MULTIPLE * int(cache))


def attention(
    formats: Sequence[str],
    lengths: Sequence[int],
    batch: int,
    queries: int,
    rounds: int,
    progress: Progress,
) -> Section:
    """Exact pages are always timed, as one of the bfloat16 kernels."""
    packed = {f"accel {kv}": operators.format_of(kv) for kv in formats if kv != EXACT}
    rows: list[Row] = []
    for tokens in tracked(lengths, "Attention", progress):
        case = gpu_attention.Case(batch, tokens, queries)
        for row in gpu_attention.compare(case, packed, rounds, cold_bytes()):
            if "unavailable" not in row:
                rows.append(row)
            elif "SDPA" not in row["kernel"]:
                warn(f"{row['kernel']} is left out, since it fails: {row['unavailable']}")
    return Section("attention", "Attention at Qwen3-8B's shape in CUDA graphs, random data", rows)


def linears(row_counts: Sequence[int], rounds: int, progress: Progress) -> Section:
    dense = torch.randn(INNER, HIDDEN, dtype=torch.bfloat16)
    matrices = map(Weight, operators.copies(dense.clone, dense.nbytes, cold_bytes()))
    weights, counts = {packed_linears.DENSE: [*matrices]}, tracked(row_counts, "Linear", progress)
    rows = list(gpu_linears.compare(f"{INNER} × {HIDDEN}", weights, counts, rounds))
    for row in rows:
        del row["speed_over_bfloat16"]
    return Section("linear", "PyTorch's bfloat16 product, which accel uses on a GPU", rows)


def packed(row_counts: Sequence[int], rounds: int, progress: Progress) -> Section:
    sizes, rows = (packed_linears.VOCABULARY, INNER, HIDDEN), list[Row]()
    counts = partial(tracked, row_counts or [1], progress=progress)
    for shape, weights in packed_linears.contenders(*sizes, torch.bfloat16, cold_bytes()):
        rows += gpu_linears.compare(shape, weights, counts(shape), rounds)
    return Section("packed_linear", "Packed weights against PyTorch's bfloat16 product", rows)
