"""One decode step of a Llama or Qwen layer, as one call.

Weights stream through the CPU's caches and evict the interpreter's code, so the Python between
eight separate calls would take a fifth of a small model's step.
"""

from collections.abc import Callable
from typing import Any

import torch

from kvcache.descriptors import accel_decode_layer
from kvcache.kernels.rotary import Rotary
from kvcache.kernels.step import write_and_attend
from kvcache.kernels.write import write
from kvcache.layer import Batch, Layer, Mode
from quant.kernels import backends, linears, rope_
from quant.kernels.decoder import Decoder, finish_layer
from quant.native import BACKEND_IDS, NATIVE_BACKENDS, span


def decode_layer(
    decoder: Decoder,
    layer: Layer,
    batch: Batch,
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    inputs: torch.Tensor | None = None,
) -> torch.Tensor:
    """Writes the batch's new tokens to `layer`, and returns the layer's output, shaped as `x`.

    Args:
        x: `[..., hidden]`, the new tokens, concatenated.
        cos, sin: `[tokens, dim]`.
        inputs: `[tokens, hidden + (query_heads + 2 * heads) * dim]`. If given, it gets each token's
            normalised input, queries, keys and values, for an eviction policy.
    """

    def record(*parts: Any) -> None:
        torch.cat([part.flatten(1) for part in parts[:4]], 1, out=inputs)

    backend = backends.backend_on(x.device)
    if backend not in NATIVE_BACKENDS or not decoder.query.tiled:
        recorder = None if inputs is None else record
        return run_layer(decoder, layer, batch, "decode", x, cos, sin, recorder)
    x = x.contiguous()
    out = torch.empty_like(x)
    accel_decode_layer(
        BACKEND_IDS[backend],
        decoder.descriptor,
        layer.descriptor,
        batch.descriptor,
        span(x),
        span(cos),
        span(sin),
        span(out),
        span(inputs),
    )
    return out


def fill_layer(
    d: Decoder, layer: Layer, batch: Batch, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> None:
    """Writes the K and V that `decode_layer` would, and computes nothing else."""
    joined = linears(x, (d.key, d.value), d.attention_norm)
    keys, values = (part.view(len(cos), -1, layer.spec.dim).contiguous() for part in joined)
    rope_(keys, cos, sin, d.key_norm)
    write(layer, batch, keys, values)


def run_layer(
    d: Decoder,
    layer: Layer,
    batch: Batch,
    mode: Mode,
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    record: Callable[..., None] | None = None,
) -> torch.Tensor:
    """As `decode_layer`, in either mode and operator by operator. It is also the reference.

    `record` is called with the normalised input, the queries, keys and values, and the scale.
    """
    joined = linears(x, (d.query, d.key, d.value), d.attention_norm)
    queries, keys, values = (part.view(len(cos), -1, layer.spec.dim) for part in joined)
    rope = Rotary(cos, sin, d.query_norm, d.key_norm)
    attended = write_and_attend(layer, batch, mode, queries, keys, values, d.scale, rope=rope)
    if record:
        record(d.attention_norm.reference(x).view(len(cos), -1), queries, keys, values, d.scale)
    return finish_layer(d, x, attended.view_as(joined[0]))
