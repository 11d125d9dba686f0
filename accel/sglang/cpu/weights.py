"""SGLang's linear layers and embeddings on our kernel.

The model is float32, but these weights are created in the checkpoint's dtype and then tiled. A
layer has a `.weight` only while it is being loaded or exported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from quant import kernels
from quant.weights import Weight

_LAYERS = (ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding)


class Tiled(QuantizeMethodBase):
    """One layer's weight. `parts` has a matrix for each projection that SGLang has joined in it."""

    def __init__(self, layer: Any) -> None:
        self._parameter = layer.weight
        is_joined = isinstance(layer, ColumnParallelLinear)
        self._sizes = layer.output_partition_sizes if is_joined else [len(layer.weight)]
        self.parts = [Weight(part) for part in layer.weight.data.split(self._sizes)]
        # A sum over ranks must hold the bias once. These are views, so they follow updates.
        holds_bias = is_joined or get_parallel().tp_rank == 0
        if holds_bias and getattr(layer, "bias", None) is not None:
            for part, bias in zip(self.parts, layer.bias.data.split(self._sizes), strict=True):
                part.bias = bias
        self._put_away(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is `[tokens, inputs]`. The parts hold the bias already."""
        outs = kernels.linears(x, self.parts)
        return torch.cat(outs, -1) if len(outs) > 1 else outs[0]

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        """`ids` is `[tokens]`."""
        return self.parts[0].rows(ids)

    def restore_weights_before_loading(self, layer: Any) -> None:
        if not hasattr(layer, "weight"):
            self._parameter.data = torch.cat([part.dense() for part in self.parts])
            layer.weight = self._parameter

    def refresh(self, layer: Any) -> None:
        """In place, since the fused layers hold the tiles' addresses."""
        if hasattr(layer, "weight"):
            for part, values in zip(self.parts, layer.weight.data.split(self._sizes), strict=True):
                part.assign(values)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "weight"):
            self.refresh(layer)
            self._put_away(layer)

    def _put_away(self, layer: Any) -> None:
        del layer.weight
        self._parameter.data = self._parameter.new_empty(0)


def create_narrow(dtype: str, *given: Any, **named: Any) -> tuple[Any, dict[str, Any]] | None:
    """Changes the arguments of a quantization method's `create_weights`."""
    if isinstance(named.get("layer") or given[1], _LAYERS):
        return given, named | {"params_dtype": getattr(torch, dtype)}
    return None


def tile(model: Any) -> None:
    plain = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    for layer in model.modules():
        if isinstance(layer, _LAYERS) and isinstance(layer.quant_method, plain):
            layer.quant_method = Tiled(layer)


def refresh(model: Any) -> None:
    """Takes in the weights of an update that has not ended yet."""
    for layer in _tiled_layers(model):
        layer.quant_method.refresh(layer)


@contextmanager
def dense(model: Any) -> Iterator[None]:
    """Gives every layer its `.weight` for a while, and keeps what is written to it."""
    closed = [layer for layer in _tiled_layers(model) if not hasattr(layer, "weight")]
    for layer in closed:
        layer.quant_method.restore_weights_before_loading(layer)
    try:
        yield
    finally:
        for layer in closed:
            layer.quant_method.process_weights_after_loading(layer)


def _tiled_layers(model: Any) -> list[Any]:
    return [m for m in model.modules() if isinstance(getattr(m, "quant_method", None), Tiled)]
