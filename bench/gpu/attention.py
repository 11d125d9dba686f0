"""Attention's time under CUDA graphs, beside the fastest bfloat16 attention and a plain copy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.errors import first_line
from bench.core import timing
from bench.core.results import Row
from bench.gpu.stage import Stage
from bench.kernels import operators
from kvcache.quantization.codecs import exact_format

Step = Callable[[], object]

# Batch, cached tokens and new tokens.
CASES = [(8, 32768, 1), (1, 8192, 1), (1, 32768, 1), (1, 131072, 1), (64, 4096, 1), (8, 32768, 8)]
BACKENDS = ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"]
# So many that launching a graph and waiting for it do not count.
STEPS_IN_A_GRAPH = 64


def microseconds(
    stage: Stage, graphs: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """Each round's time for one step, of graphs from `graph_of`."""
    seconds = timing.interleave(graphs, stage.pick(rounds, 1))
    steps = stage.pick(STEPS_IN_A_GRAPH, 1)
    return {name: [1e6 * s / steps for s in times] for name, times in seconds.items()}


def graph_of(stage: Stage, steps: Sequence[Step]) -> Step:
    """Goes round the steps, each on its own copy of the data, and waits for the end."""

    def go_round() -> None:
        for index in range(stage.pick(STEPS_IN_A_GRAPH, 1)):
            steps[index % len(steps)]()

    replay = stage.captured(go_round)

    def run(kept_alive: object = steps) -> None:
        replay()
        stage.synchronize()

    return run


def compare(stage: Stage) -> Iterator[Row]:
    heads, dim, cold = stage.pick(
        (operators.KV_HEADS, operators.HEAD_DIM, operators.COLD_BYTES), (1, 32, 1)
    )
    formats = {"bfloat16 pages": exact_format(torch.bfloat16)}
    formats |= {
        kv: operators.format_of(kv) for kv in stage.pick(["int8", "int4", "int2"], ["int4"])
    }
    for batch, tokens, queries in stage.pick(CASES, [(1, 200, 1)]):
        case = {"batch": batch, "tokens": tokens, "new_tokens": queries}
        cache = torch.randn(2, batch, heads, tokens, dim, dtype=torch.bfloat16)
        caches = operators.copies(cache.clone, cache.nbytes, cold)
        contenders: dict[str, Sequence[Step]] = {
            "copy": [partial(cache.copy_, own) for own in caches],
            **_sdpa_steps(caches, queries),
        }
        for name, fmt in formats.items():
            contenders[name] = operators.attention_steps(
                fmt, tokens, batch, queries, cold, heads, dim
            )
        graphs = {}
        for name, steps in contenders.items():
            try:
                graphs[name] = graph_of(stage, steps)
            except RuntimeError as error:
                if name in formats:
                    raise
                yield {**case, "kernel": name, "unavailable": first_line(error)[:100]}

        times = microseconds(stage, graphs, 9)
        best = timing.fastest(times, "bfloat16")
        for name, own in times.items():
            row: Row = {**case, "kernel": name, "microseconds": timing.spread(own)}
            # A copy both reads and writes.
            moved = cache.nbytes * (2 if name == "copy" else 1)
            if name in formats:
                moved = batch * heads * tokens * 2 * formats[name].keys.row_bytes(dim)
            row["gb_per_second"] = timing.spread([moved / us / 1e3 for us in own])
            yield row | ({} if name == "copy" else {"speed_over_bfloat16": timing.ratio(best, own)})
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
