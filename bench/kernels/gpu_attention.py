"""Attention's time in CUDA graphs, beside the fastest bfloat16 kernels and a plain copy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.errors import first_line
from bench.core import graphs, timing
from bench.core.graphs import Step
from bench.core.results import Row
from bench.kernels.operators import GROUP, HEAD_DIM, KV_HEADS, attention_steps, copies
from kvcache.quantization.codecs import PAGE_TOKENS, Format, exact_format, pages_for

COPY, BFLOAT16 = "copy", "bfloat16"
SDPA_BACKENDS = ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")
# What FlashInfer's documentation recommends.
WORKSPACE_BYTES = 128 << 20


class Case(NamedTuple):
    """`tokens` are cached, and `queries` new, in each sequence."""

    batch: int
    tokens: int
    queries: int
    heads: int = KV_HEADS
    dim: int = HEAD_DIM


def compare(case: Case, formats: Mapping[str, Format], rounds: int, cold: int) -> Iterator[Row]:
    """On the default device. Each contender goes round `cold` bytes, which must exceed the L2."""
    device, (batch, tokens, queries, heads, dim) = torch.get_default_device(), case
    about = {"batch": batch, "tokens": tokens, "new_tokens": queries}
    cache = torch.randn(2, batch, heads, tokens, dim, dtype=torch.bfloat16)
    caches = [cache, *copies(cache.clone, cache.nbytes, cold)[1:]]
    # Copying the keys over the values moves as many bytes as attention reads.
    timers = {COPY: graphs.timer([partial(x[1].copy_, x[0]) for x in caches], device)}
    for name, steps in _baselines(case, caches).items():
        try:
            timers[name] = graphs.timer(steps(), device)
        except Exception as error:  # FlashInfer compiles its kernels now, and may fail in any way
            yield about | {"kernel": name, "unavailable": first_line(error)[:100]}
    moved = dict.fromkeys(timers, cache.nbytes)
    for name, fmt in {f"{BFLOAT16} accel": exact_format(torch.bfloat16), **formats}.items():
        ours = attention_steps(fmt, tokens, batch, queries, cold, heads, dim)
        timers[name] = graphs.timer(ours, device)
        moved[name] = batch * heads * tokens * (fmt.keys.row_bytes(dim) + fmt.values.row_bytes(dim))

    timings = timing.in_turns(timers, rounds)
    best = timing.fastest(timings, BFLOAT16)
    for name, times in timings.items():
        yield about | {
            "kernel": name,
            "microseconds": timing.spread(times),
            "gb_per_second": timing.spread([moved[name] / us / 1e3 for us in times]),
            "speed_over_best_bfloat16": None if name == COPY else timing.ratio(best, times),
        }


def _baselines(case: Case, caches: Sequence[torch.Tensor]) -> dict[str, Callable[[], list[Step]]]:
    """Each makes a step for each of `caches` `[2, batch, heads, tokens, dim]`. None appends."""
    shape = (case.batch, case.heads * GROUP, case.queries, case.dim)
    query = torch.randn(shape, dtype=torch.bfloat16)
    layouts = {"": query, ", heads folded": query.view(case.batch, case.heads, -1, case.dim)}

    def run(backend: str, rows: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(
                rows, cache[0], cache[1], enable_gqa=rows is query
            )

    def sdpa(backend: str, rows: torch.Tensor) -> list[Step]:
        return [partial(run, backend, rows, cache) for cache in caches]

    found: dict[str, Callable[[], list[Step]]] = {
        f"{BFLOAT16} SDPA {backend.partition('_')[0].lower()}{layout}": partial(sdpa, backend, rows)
        for backend in SDPA_BACKENDS
        for layout, rows in layouts.items()
    }
    if query.is_cuda and find_spec("flashinfer"):
        found[f"{BFLOAT16} FlashInfer"] = partial(_flashinfer, case, len(caches))
    return found


def _flashinfer(case: Case, count: int) -> list[Step]:
    """Its paged kernels, on tensor cores as it advises for grouped heads. Planning is not timed."""
    flashinfer = import_module("flashinfer")
    batch, tokens, queries, heads, dim = case
    pages, firsts = pages_for(tokens), torch.arange(batch + 1, dtype=torch.int32)
    last = torch.full((batch,), (tokens - 1) % PAGE_TOKENS + 1, dtype=torch.int32)
    table = (firsts * pages, torch.arange(batch * pages, dtype=torch.int32), last)
    sizes = (heads * GROUP, heads, dim, PAGE_TOKENS)
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    # Its planning makes tensors on the host.
    with torch.device("cpu"):
        if queries == 1:
            kind = flashinfer.BatchDecodeWithPagedKVCacheWrapper
            (wrapper := kind(workspace, "HND", use_tensor_cores=True)).plan(
                *table, *sizes, **dtypes
            )
        else:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
            wrapper.plan(firsts * queries, *table, *sizes, causal=True, **dtypes)
    query = torch.randn(batch * queries, heads * GROUP, dim, dtype=torch.bfloat16)
    pool = partial(torch.randn, batch * pages, 2, heads, PAGE_TOKENS, dim, dtype=torch.bfloat16)
    return [partial(wrapper.run, query, pool()) for _ in range(count)]
