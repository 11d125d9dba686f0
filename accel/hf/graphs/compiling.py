"""Runs stock decoder layers through `torch.compile`, which fuses their norms, RoPE and gates.

Layers share their compiled code, so this costs about as much as compiling one of them. Our
attention stays outside. The breaks that it causes cost nothing once a graph has captured the step.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from accel.hf.batch import current_batch
from accel.hf.layers import FusedLayer
from accel.hf.modules import mix_in
from accel.hf.runtime import Runtime

# Round where the stock layers do, so that a step and a prefill agree.
OPTIONS = {"emulate_precision_casts": True}
# A model may have several kinds of layers, and each is compiled for one token and for several.
_MOST_VARIANTS = 64
_Stock: Any = object


class CompiledLayer(_Stock):
    """Mixed into a decoder layer's class. Only a batch that `is_compiled` sees a difference."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        stock = super().forward
        if current_batch().is_compiled:
            return compiled(stock.__func__)(self, *arguments, **keywords)
        return stock(*arguments, **keywords)


@functools.cache
def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(forward, options=dict(OPTIONS))


def prepare(runtime: Runtime) -> bool:
    """Whether any layer is to be compiled. Our fused ones gain too little for the wait."""
    layers = runtime.blocks() if runtime.anatomy.blocks else ()
    stock = [x for x in layers if not (isinstance(x, FusedLayer) and x.is_intact())]
    for layer in stock:
        if not isinstance(layer, CompiledLayer):
            mix_in(layer, CompiledLayer)
    return bool(stock)


def settings() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)
