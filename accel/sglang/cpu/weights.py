"""SGLang's linear layers and embeddings on our kernel.

The model is float32, but these weights are created in the checkpoint's dtype and then tiled. A
layer has a `.weight` only while it is being loaded or exported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from accel.sglang.packed_method import Packed
from quant.weights import Weight

_LAYERS = (ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding)


class Tiled(Packed):
    """An unquantized layer, packed into tiles. Its weight can still be updated and exported."""

    def __init__(self, layer: Any) -> None:
        self._parameter = layer.weight
        sizes = layer.output_partition_sizes if isinstance(layer, ColumnParallelLinear) else ()
        # The kernel takes up to three projections at once, and Qwen3.5 joins four.
        self._sizes = list(sizes) if 0 < len(sizes) <= 3 else [len(layer.weight)]
        super().__init__([Weight(part) for part in layer.weight.data.split(self._sizes)])
        self.attach_bias(layer, self._sizes)
        self._drop_dense(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        if not hasattr(layer, "weight"):
            self._parameter.data = torch.cat([part.dense() for part in self.parts])
            layer.weight = self._parameter

    def refresh(self, layer: Any) -> None:
        """Update in place, since the fused layers hold the tiles' addresses."""
        if hasattr(layer, "weight"):
            for part, values in zip(self.parts, layer.weight.data.split(self._sizes), strict=True):
                part.assign(values)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "weight"):
            self.refresh(layer)
            self._drop_dense(layer)

    def _drop_dense(self, layer: Any) -> None:
        del layer.weight
        self._parameter.data = self._parameter.new_empty(0)


def create_narrow(dtype: str, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]] | None:
    """Before `create_weights`: allocate the weight in `dtype` instead of the model's float32."""
    if isinstance(kwargs.get("layer") or args[1], _LAYERS):
        return args, kwargs | {"params_dtype": getattr(torch, dtype)}
    return None


def tile(model: Any) -> None:
    plain = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    for layer in model.modules():
        is_plain = isinstance(layer, _LAYERS) and isinstance(layer.quant_method, plain)
        # Recurrent layers keep a convolution's taps in a linear layer, and read them themselves.
        if is_plain and layer.weight.ndim == 2:
            layer.quant_method = Tiled(layer)


def refresh(model: Any) -> None:
    """Copy the weights of an unfinished update into the tiles."""
    for layer in _tiled_layers(model):
        layer.quant_method.refresh(layer)


@contextmanager
def dense(model: Any) -> Iterator[None]:
    """Temporarily restore every layer's `.weight`, and keep what is written to it."""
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
