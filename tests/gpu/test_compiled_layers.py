"""What `torch.compile` makes of the stock layers. It runs on the CPU, on untiled weights."""

import functools
from types import SimpleNamespace

import pytest
import torch

import accel
from accel.hf.adoption import adopt
from accel.hf.graphs import compiling
from accel.hf.runtime import runtime_of
from quant import native
from tests import tiny, zoo

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    torch._dynamo.reset()
    with native.use_backend(native.REFERENCE), compiling.settings():
        yield
    torch._dynamo.reset()


def decoded(model, widths, is_compiled):
    tiny.prefill(model, torch.arange(9)[None], cache := accel.new_cache(model))

    def mark(stock, batch, keywords):
        batch.is_compiled = is_compiled

    runtime_of(model).graphs = SimpleNamespace(run=mark)
    logits = [tiny.forward(model, torch.arange(width)[None], cache) for width in widths]
    runtime_of(model).graphs = None
    return torch.cat(logits, 1)


@pytest.mark.parametrize("kind", ["olmo2", "gemma2", "phi3", "qwen3_5_text", "gpt2"])
def test_layers_and_widths_share_a_few_compiled_graphs(kind, monkeypatch):
    sizes = []

    def counting(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    monkeypatch.setattr(
        compiling, "compiled", functools.cache(functools.partial(torch.compile, backend=counting))
    )
    model = adopt(zoo.model(kind, num_hidden_layers=8).float())
    assert compiling.prepare(runtime_of(model))
    expected = decoded(model, (1, 2, 4, 8), False)
    assert not sizes
    decoded(model, (1, 2), True)
    count = len(sizes)
    assert tiny.error(decoded(model, (1, 2, 4, 8), True), expected) < 1e-5
    assert len(sizes) == count <= 12 and max(sizes) > 15


def test_fused_layers_are_not_compiled():
    assert not compiling.prepare(runtime_of(adopt(tiny.model("qwen3"))))


@pytest.mark.exhaustive
def test_the_real_compiler_takes_our_options_and_changes_no_result():
    model = adopt(zoo.model("gemma2").float())
    compiling.prepare(runtime_of(model))
    assert 0 < tiny.error(decoded(model, [1], True), decoded(model, [1], False)) < 1e-5
