"""Run with `pytest tests/benchmarks --benchmark-enable`. Otherwise each runs once, and small."""

import pytest
import torch

from bench.kernels import operators
from kvcache.kernels import write
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import Codec, Format
from tests.pages import Paged, random_transform


@pytest.fixture
def cold_bytes(benchmark):
    return operators.COLD_BYTES if benchmark.enabled else 0


@pytest.mark.parametrize("kv", ["exact", "int8", "k8v4", "int4", "int2", "kv4-rl"])
@pytest.mark.parametrize("queries", [1, 8, 32])
def test_attention(benchmark, cold_bytes, kv, queries):
    tokens = 32768 if benchmark.enabled else 300
    benchmark.group = f"attention, {queries} new tokens"
    out = benchmark(operators.attention_step(kv, tokens, 1, queries, cold_bytes))
    assert out.shape == (queries, operators.QUERY_HEADS, operators.HEAD_DIM)
    assert out.isfinite().all()


@pytest.mark.benchmark(group="linear")
@pytest.mark.parametrize("rows", [1, 4, 8, 16, 512])
def test_linear(benchmark, cold_bytes, rows):
    out = benchmark(operators.linear_step(rows, cold_bytes))
    assert float(out.std()) == pytest.approx(operators.HIDDEN**0.5, rel=0.1)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("tokens", [1, 512])
def test_write(benchmark, bits, tokens):
    heads, dim = operators.KV_HEADS, operators.HEAD_DIM
    storage = Format(Codec(bits), Codec(bits), sinks=4, recent=128)
    paged = Paged(LayerSpec(heads, dim, storage, random_transform(heads, dim)), 1, tokens)
    benchmark.group = f"write, {tokens} tokens"
    benchmark(write, paged.layer, paged.batch([tokens]), *torch.randn(2, tokens, heads, dim))
    first = paged.batch([1]).pool_places(0, 0, torch.tensor([0]))
    assert paged.layer.keys.get(*first).isfinite().all()
