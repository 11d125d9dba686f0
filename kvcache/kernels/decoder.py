"""One decode step of a Llama or Qwen layer, as one call.

Weights stream through the CPU's caches and evict the interpreter, so that the Python between
eight separate calls would take a fifth of a small model's step.
"""

import ctypes
import functools
from dataclasses import dataclass

import torch

from kvcache import descriptors
from kvcache.kernels import forms
from kvcache.kernels.step import write_and_attend
from kvcache.layer import Batch, Layer, Mode
from quant import native
from quant.kernels import RMSNorm, gated_linear, linear, linears, rope_
from quant.kernels.linear import GATE_IDS
from quant.kernels.norm import Norm
from quant.weights import Matrix, Weight

_NORMS = ("attention_norm", "query_norm", "key_norm", "mlp_norm")
_MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


class _Descriptor(ctypes.Structure):
    _fields_ = (
        *((name, Norm) for name in _NORMS),
        *((name, ctypes.POINTER(Matrix)) for name in _MATRICES),
        ("activation", ctypes.c_int64),
        ("scale", ctypes.c_float),
    )


_native_decode_layer = native.function(
    "accel_decode_layer",
    ctypes.c_int64,
    ctypes.POINTER(_Descriptor),
    ctypes.POINTER(descriptors.Layer),
    ctypes.POINTER(descriptors.Batch),
    *[native.Span] * 4,
)


@dataclass(frozen=True)
class Decoder(native.HasDescriptor):
    """A layer's weights. Their values may change in place. `scale` is the logits' factor."""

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
    def descriptor(self) -> _Descriptor:
        norms = [getattr(self, name) for name in _NORMS]
        descriptor = _Descriptor(
            *(norm.descriptor() if norm else Norm() for norm in norms),
            *(getattr(self, name).descriptor for name in _MATRICES),
            GATE_IDS[self.activation],
            self.scale,
        )
        # A parameter can be given new storage, which must not free the one named here.
        descriptor.storages = [norm.weight.untyped_storage() for norm in norms if norm]
        return descriptor


def decode_layer(
    decoder: Decoder,
    layer: Layer,
    batch: Batch,
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
) -> torch.Tensor:
    """Writes the batch's new tokens to `layer`, and returns the layer's output, shaped as `x`.

    Args:
        x: `[..., hidden]`, the new tokens end to end.
        cos: `[tokens, dim]`.
        sin: `[tokens, dim]`.
    """
    form = forms.form_on(x.device)
    if form not in native.NATIVE_FORMS or not decoder.query.tiled:
        return run_layer(decoder, layer, batch, "decode", x, cos, sin)
    x = x.contiguous()
    out = torch.empty_like(x)
    _native_decode_layer(
        native.FORM_IDS[form],
        decoder.descriptor,
        layer.descriptor,
        batch.descriptor,
        native.span(x),
        native.span(cos),
        native.span(sin),
        native.span(out),
    )
    return out


def run_layer(
    d: Decoder,
    layer: Layer,
    batch: Batch,
    mode: Mode,
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
) -> torch.Tensor:
    """As `decode_layer`, in either mode and operator by operator. It is also the reference."""
    joined = linears(x, (d.query, d.key, d.value), d.attention_norm)
    queries, keys, values = (part.view(len(cos), -1, layer.spec.dim) for part in joined)
    rope_(queries, cos, sin, d.query_norm)
    rope_(keys, cos, sin, d.key_norm)
    attended = write_and_attend(layer, batch, mode, queries, keys, values, d.scale)
    hidden = linear(attended.view_as(joined[0]), d.output, x)
    return linear(gated_linear(hidden, d.gate, d.up, d.activation, d.mlp_norm), d.down, hidden)
