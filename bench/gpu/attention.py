"""Attention's time under CUDA graphs, beside the fastest bfloat16 attention and a plain copy."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.errors import first_line
from bench.core import timing
from bench.core.results import Row
from bench.gpu.stage import Stage, Step
from bench.kernels import operators
from bench.kernels.operators import COLD_BYTES, HEAD_DIM, KV_HEADS, attention_steps, format_of
from kvcache.quantization.codecs import exact_format

# Batch, cached tokens and new tokens.
CASES = [(8, 32768, 1), (1, 8192, 1), (1, 32768, 1), (1, 131072, 1), (64, 4096, 1), (8, 32768, 8)]
BACKENDS = ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"]


def compare(stage: Stage) -> Iterator[Row]:
    heads, dim, cold = stage.pick((KV_HEADS, HEAD_DIM, COLD_BYTES), (1, 32, 1))
    formats = {"bfloat16 pages": exact_format(torch.bfloat16)}
    formats |= {kv: format_of(kv) for kv in stage.pick(["int8", "int4", "int2"], ["int4"])}
    for batch, tokens, queries in stage.pick(CASES, [(1, 200, 1)]):
        case = {"batch": batch, "tokens": tokens, "new_tokens": queries}
        cache = torch.randn(2, batch, heads, tokens, dim, dtype=torch.bfloat16)
        caches = operators.copies(cache.clone, cache.nbytes, cold)
        contenders: dict[str, Sequence[Step]] = {
            "copy": [partial(cache.copy_, source) for source in caches],
            **_sdpa_steps(caches, queries),
        }
        for name, fmt in formats.items():
            contenders[name] = attention_steps(fmt, tokens, batch, queries, cold, heads, dim)
        graphs = {}
        for name, steps in contenders.items():
            try:
                graphs[name] = stage.graph_of(steps)
            except RuntimeError as error:
                if name in formats:
                    raise
                yield {**case, "kernel": name, "unavailable": first_line(error)[:100]}

        timings = stage.microseconds(graphs, 9)
        best = timing.fastest(timings, "bfloat16")
        for name, times in timings.items():
            row: Row = {**case, "kernel": name, "microseconds": timing.spread(times)}
            # A copy both reads and writes.
            moved = cache.nbytes * (2 if name == "copy" else 1)
            if name in formats:
                moved = batch * heads * tokens * 2 * formats[name].keys.row_bytes(dim)
            row["gb_per_second"] = timing.spread([moved / us / 1e3 for us in times])
            if name != "copy":
                row["speed_over_bfloat16"] = timing.ratio(best, times)
            yield row
        del contenders, graphs, caches


def _sdpa_steps(caches: Sequence[torch.Tensor], queries: int) -> dict[str, Sequence[Step]]:
    """SDPA on each of `caches` `[2, batch, heads, tokens, dim]`, with no mask or append."""
    _, batch, heads, _, dim = caches[0].shape
    query = torch.randn(batch, heads * operators.GROUP, queries, dim, dtype=torch.bfloat16)

    def run(backend: str, rows: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        keys, values = cache
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(rows, keys, values, enable_gqa=rows is query)

    layouts = {"": query, ", heads folded": query.view(batch, heads, -1, dim)}
    return {
        f"bfloat16 SDPA {backend.partition('_')[0].lower()}{layout}": [
            partial(run, backend, rows, cache) for cache in caches
        ]
        for backend in BACKENDS
        for layout, rows in layouts.items()
    }
