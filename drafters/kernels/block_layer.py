"""One layer of a block drafter, for one block of each of several rows.

It is one native call: after the target's pass the interpreter's caches are cold, and a dozen small
calls would take longer than their arithmetic.
"""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from drafters.dflash.network import attend
from drafters.dflash.shape import Angles, LayerMask
from quant import native
from quant.kernels import RMSNorm, linears, rope_
from quant.kernels.decoder import Decoder, DecoderDescriptor, finish_layer
from quant.kernels.norm import Norm

# The widest back end's SIMD lanes. Head sizes that are no multiple of it use the reference.
NATIVE_DIM_STEP = 16


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("weights", ctypes.POINTER(DecoderDescriptor)),
        ("context_norm", Norm),
        *((name, ctypes.c_int64) for name in ("dim", "block", "window", "is_causal")),
    )


class _Row(ctypes.Structure):
    _fields_ = (("keys", native.Span), ("values", native.Span), ("fresh", ctypes.c_int64))


_native_draft_layer = native.function(
    "accel_draft_layer",
    ctypes.c_int64,
    ctypes.POINTER(_Descriptor),
    ctypes.POINTER(_Row),
    ctypes.c_int64,
    *[native.Span] * 5,
)


@dataclass(frozen=True)
class BlockLayer(native.HasDescriptor):
    """A slot sees tokens less than `window` away, and later slots unless it is causal."""

    weights: Decoder
    context_norm: RMSNorm
    dim: int
    block: int
    window: int
    is_causal: bool

    @functools.cached_property
    def descriptor(self) -> _Descriptor:
        sizes = (self.dim, self.block, self.window, self.is_causal)
        weights = ctypes.pointer(self.weights.descriptor)
        return _Descriptor(weights, self.context_norm.descriptor(), *sizes)


class Row(NamedTuple):
    """`keys` and `values` `[tokens, kv_heads, dim]` end in slots for `fresh` tokens and a block."""

    keys: torch.Tensor
    values: torch.Tensor
    fresh: int


def block_layer(
    layer: BlockLayer, rows: Sequence[Row], context: torch.Tensor, x: torch.Tensor, angles: Angles
) -> torch.Tensor:
    """Writes the rows' new K and V, and returns the layer's output, shaped as `x`.

    Args:
        context: `[all fresh tokens, hidden]`, before its norm.
        x: `[rows * block, hidden]`.
        angles: each `[all fresh tokens + rows * block, dim]`, in that order.
    """
    backend = native.backend_for(x)
    if backend == native.REFERENCE or not layer.weights.query.tiled or layer.dim % NATIVE_DIM_STEP:
        return _reference(layer, rows, context, x, angles)
    out = torch.empty_like(x)
    c_rows = [_Row(native.span(row.keys), native.span(row.values), row.fresh) for row in rows]
    _native_draft_layer(
        native.BACKEND_IDS[backend],
        layer.descriptor,
        (_Row * len(c_rows))(*c_rows),
        len(c_rows),
        *map(native.span, (context, x, *angles, out)),
    )
    return out


def _reference(
    layer: BlockLayer, rows: Sequence[Row], context: torch.Tensor, x: torch.Tensor, angles: Angles
) -> torch.Tensor:
    d, (cos, sin) = layer.weights, angles
    both = torch.cat((layer.context_norm.reference(context), d.attention_norm.reference(x)))
    q, k, v = (p.unflatten(1, (-1, layer.dim)) for p in linears(both, (d.query, d.key, d.value)))
    rope_(q, cos, sin, d.query_norm)
    rope_(k, cos, sin, d.key_norm)
    sizes = [row.fresh for row in rows] + [layer.block] * len(rows)
    queries, *kv = (part.split(sizes) for part in (q, k, v))
    mask = block_mask(layer.window, layer.is_causal, layer.block, x.device)
    seen, outs = mask.shape[1], []
    for index, (keys, values, fresh) in enumerate(rows):
        for kept, part in zip((keys, values), kv, strict=True):
            torch.cat((part[index], part[len(rows) + index]), out=kept[-fresh - layer.block :])
        parts = (queries[len(rows) + index], keys[-seen:], values[-seen:])
        outs.append(attend(*parts, mask=mask[:, -len(keys) :]))
    return finish_layer(d, x, torch.cat(outs))


@functools.cache
def block_mask(window: int, is_causal: bool, block: int, device: torch.device) -> torch.Tensor:
    """The attention mask `[block, window - 1 + block]`. The block's own keys come last."""
    positions = torch.arange(window - 1 + block, device=device)
    return LayerMask(window, is_causal).allows(positions[-block:, None] - positions)
