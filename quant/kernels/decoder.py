"""The weights of a Llama or Qwen layer, for the operators that run all of it in one call."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from quant import native
from quant.kernels.linear import GATE_IDS, gated_linear, linear
from quant.kernels.norm import Norm, RMSNorm
from quant.weights import Matrix, Weight

_NORMS = ("attention_norm", "query_norm", "key_norm", "mlp_norm")
_MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


class DecoderDescriptor(ctypes.Structure):
    _fields_ = (
        *((name, Norm) for name in _NORMS),
        *((name, ctypes.POINTER(Matrix)) for name in _MATRICES),
        ("activation", ctypes.c_int64),
        ("scale", ctypes.c_float),
    )


@dataclass(frozen=True)
class Decoder(native.HasDescriptor):
    """A layer's weights. Their values may change in place. `scale` is the attention scale."""

    attention_norm: RMSNorm
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    mlp_norm: RMSNorm
    query: Weight
    key: Weight
    value: Weight
    output: Weight
    gate: Weight
    up: Weight
    down: Weight
    activation: str
    scale: float

    @functools.cached_property
    def descriptor(self) -> DecoderDescriptor:
        norms = [getattr(self, name) for name in _NORMS]
        descriptor = DecoderDescriptor(
            *(norm.descriptor() if norm else Norm() for norm in norms),
            *(getattr(self, name).descriptor for name in _MATRICES),
            GATE_IDS[self.activation],
            self.scale,
        )
        # A parameter can be given new storage, so keep alive the one that this points to.
        descriptor.storages = [norm.weight.untyped_storage() for norm in norms if norm]
        return descriptor


def finish_layer(d: Decoder, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
    """The layer's output, from its input `[..., hidden]` and attention `[..., heads * dim]`."""
    hidden = linear(attended, d.output, x)
    return linear(gated_linear(hidden, d.gate, d.up, d.activation, d.mlp_norm), d.down, hidden)
