"""Kernel times at Qwen3-8B's shapes, on random data.

Each contender cycles through several copies of its data, so that, as in a real model, nothing is
still in the CPU's cache when its turn comes again.
"""

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from accel.config.kv import KVSettings
from accel.runtime.kv_specs import format_for
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from kvcache.kernels import write, write_and_attend
from kvcache.layer import Batch, Layer, LayerSpec, Mode
from kvcache.page_table import PageTable
from kvcache.quantization.basis import Basis, Transform
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, Format
from quant.kernels import linear
from quant.kernels.checksum import checksum
from quant.weights import Weight

QUERY_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
GROUP = QUERY_HEADS // KV_HEADS
HIDDEN, INNER = 4096, 12288
COLD_BYTES = 256 << 20
FILL_TOKENS = 4096

T = TypeVar("T")


def cycling(step: Callable[[Any], object], inputs: Sequence[Any]) -> Callable[[], object]:
    """Each call runs `step` on the next of `inputs`."""
    cycle = itertools.cycle(inputs)
    return lambda: step(next(cycle))


def copies(make: Callable[[], T], nbytes: int, cold_bytes: int) -> list[T]:
    """Enough copies of `nbytes` each to fill `cold_bytes`, and at least one."""
    return [make() for _ in range(max(1, -(-cold_bytes // nbytes)))]


def attention_step(
    kv: str, tokens: int, batch: int = 1, queries: int = 1, cold_bytes: int = COLD_BYTES
) -> Callable[[], object]:
    return cycling(
        operator.call, attention_steps(format_of(kv), tokens, batch, queries, cold_bytes)
    )


def format_of(kv: str) -> Format:
    return format_for(KVSettings.resolve({"kv": kv}))


def attention_steps(
    fmt: Format,
    tokens: int,
    batch: int,
    queries: int,
    cold_bytes: int,
    heads: int = KV_HEADS,
    dim: int = HEAD_DIM,
) -> list[Callable[[], torch.Tensor]]:
    """One layer's write and attention on the default device, for each copy of its pages."""
    device = torch.get_default_device()
    dtype = torch.bfloat16 if device.type == "cuda" and fmt != Format() else torch.float32
    new = [torch.randn(batch * queries, n * heads, dim, dtype=dtype) for n in (GROUP, 1, 1)]
    history = torch.randn(batch * min(tokens, FILL_TOKENS), heads, dim, dtype=dtype)
    table = PageTable(heads, None, device)
    table.reserve([0] * batch, [tokens + queries] * batch)

    def batch_at(length: int, count: int) -> Batch:
        lengths = torch.full((batch, heads), length, dtype=torch.int32)
        offsets = torch.arange(batch + 1, dtype=torch.int32) * count
        residuals = torch.arange(batch, dtype=torch.int32)
        return Batch(table.tensor, lengths, offsets, torch.zeros_like(lengths), residuals, count)

    is_packed = fmt.keys.bits <= 8
    bases = [_random_basis(heads, dim) if is_packed else Basis() for _ in ("keys", "values")]
    first = Layer(LayerSpec(heads, dim, fmt, Transform(bases[0], bases[1])), device)
    first.grow(table.pages, batch)
    for start in range(0, tokens, FILL_TOKENS):
        count = min(FILL_TOKENS, tokens - start)
        rows = (history[: batch * count], history[-batch * count :].flip(-1))
        write(first, batch_at(start, count), *rows)
    step = batch_at(tokens, queries)

    def decode(layer: Layer) -> torch.Tensor:
        # A prefill that wrote would change the residual window for its next run.
        mode: Mode = "prefill" if queries > MAX_DECODE_TOKENS else "decode"
        operands = (layer, step, mode, new[0], new[1], new[2], dim**-0.5)
        return write_and_attend(*operands, writes=mode == "decode")

    layers = copies(partial(copy.deepcopy, first), first.nbytes, cold_bytes)
    return [partial(decode, layer) for layer in layers]


def linear_step(rows: int, cold_bytes: int = COLD_BYTES) -> Callable[[], object]:
    dense = torch.randn(INNER, HIDDEN, dtype=torch.bfloat16)
    step = partial(linear, torch.randn(rows, HIDDEN))
    return cycling(step, copies(partial(Weight, dense), dense.nbytes, cold_bytes))


def attention(
    formats: Sequence[str],
    lengths: Sequence[int],
    batch: int,
    queries: int,
    rounds: int,
    progress: Progress,
) -> Section:
    rows: list[Row] = []
    for tokens in lengths:
        shape = (2, batch, KV_HEADS, tokens, HEAD_DIM)
        contenders = {"read of the bfloat16 cache": _read(torch.Size(shape).numel() * 2)}
        for dtype in (torch.float32, torch.bfloat16):
            contenders |= _sdpa_steps(torch.randn(shape, dtype=dtype), queries)
        contenders |= {f"accel {kv}": attention_step(kv, tokens, batch, queries) for kv in formats}
        seconds = timing.interleave(contenders, rounds, f"Attention, {tokens:,} tokens", progress)
        rows += [
            {
                "tokens": tokens,
                "kernel": name,
                "ms": timing.spread([1000 * s for s in times]),
                "speed_over_read": timing.ratio(timing.fastest(seconds, "read"), times),
                "speed_over_best_sdpa": timing.ratio(timing.fastest(seconds, "SDPA"), times),
            }
            for name, times in seconds.items()
        ]
        del contenders
    title = f"Attention at Qwen3-8B's shape, batch {batch}, {queries} new token(s), random data"
    return Section("attention", title, rows)


def linears(row_counts: Sequence[int], rounds: int, progress: Progress) -> Section:
    rows: list[Row] = []
    dense = torch.randn(INNER, HIDDEN)
    read = _read(dense.nbytes // 2)
    for count in row_counts:
        step = partial(F.linear, torch.randn(count, HIDDEN))
        plain = cycling(step, copies(dense.clone, dense.nbytes, COLD_BYTES))
        contenders = {"read": read, "accel": linear_step(count), "torch": plain}
        seconds = timing.interleave(contenders, rounds, f"Linear, {count} rows", progress)
        rows.append(
            {
                "rows": count,
                "ms": timing.spread([1000 * s for s in seconds["accel"]]),
                "time_over_read": timing.ratio(seconds["accel"], seconds["read"]),
                "speed_over_torch_float32": timing.ratio(seconds["torch"], seconds["accel"]),
            }
        )
    return Section("linear", f"Linear, {INNER} × {HIDDEN} random bfloat16 weights", rows)


def _read(nbytes: int) -> Callable[[], object]:
    ones = partial(torch.ones, nbytes, dtype=torch.uint8)
    return cycling(checksum, copies(ones, nbytes, COLD_BYTES))


def _random_basis(heads: int, dim: int) -> Basis:
    rotations = torch.linalg.qr(torch.randn(heads, dim, dim)).Q
    return Basis.of(torch.zeros(heads, dim), rotations, rotations.clone())


def _sdpa_steps(cache: torch.Tensor, queries: int) -> dict[str, Callable[[], object]]:
    """SDPA on `cache` `[2, batch, heads, tokens, dim]`, with no mask or append to pay for."""
    query = cache.new_empty(cache.shape[1], QUERY_HEADS, queries, HEAD_DIM).normal_()
    folded = query.view(cache.shape[1], KV_HEADS, -1, HEAD_DIM)
    caches = itertools.cycle(copies(cache.clone, cache.nbytes, COLD_BYTES))

    def run(rows: torch.Tensor) -> torch.Tensor:
        keys, values = next(caches)
        return F.scaled_dot_product_attention(rows, keys, values, enable_gqa=rows is query)

    name = f"SDPA {str(cache.dtype).removeprefix('torch.')}"
    return {name: partial(run, query), f"{name}, heads folded": partial(run, folded)}
