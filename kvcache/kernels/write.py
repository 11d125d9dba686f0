"""The page write."""

import ctypes

import torch

from kvcache import descriptors
from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import PAGE_TOKENS
from quant import native
from quant.kernels import backends

_native_write = native.function(
    "accel_write",
    ctypes.c_int64,
    ctypes.POINTER(descriptors.Layer),
    ctypes.POINTER(descriptors.Batch),
    native.Span,
    native.Span,
)


def write(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Centres, transforms and quantizes new tokens into their pages and the residual window.

    Where a residual window or a sliding window's pages go round, the latest tokens win. The batch's
    lengths are left as they are.

    Args:
        keys: `[tokens, heads, dim]`, after RoPE, contiguous.
        values: `[tokens, heads, dim]`, contiguous.
    """
    row = (layer.spec.heads, layer.spec.dim)
    if keys.shape[1:] != row or values.shape != keys.shape:
        raise ValueError(
            f"keys {tuple(keys.shape)} and values {tuple(values.shape)} must end in {row}"
        )
    backend = backends.backend_on(keys.device)
    if backend == native.REFERENCE:
        _reference(layer, batch, keys, values)
        return
    if backend == backends.TRITON:
        from kvcache.kernels.gpu import operators

        operators.write(layer, batch, keys, values)
        return
    _native_write(
        native.BACKEND_IDS[backend],
        layer.descriptor,
        batch.descriptor,
        native.span(keys),
        native.span(values),
    )


def _reference(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    fmt, transform = layer.spec.format, layer.spec.transform
    kv = (
        (keys, transform.keys, layer.keys, layer.residual_keys),
        (values, transform.values, layer.values, layer.residual_values),
    )
    for sequence, head, length, tokens in batch.runs():
        end = length + tokens.stop - tokens.start
        positions = torch.arange(length, end, device=keys.device)
        to_pool = positions >= end - batch.table.shape[-1] * PAGE_TOKENS
        to_residual = (positions < fmt.sinks) | (positions >= end - fmt.residual_capacity)
        for rows, basis, pool, residual in kv:
            stored = basis.store(rows[tokens, head].float(), head)
            pool.put(*batch.pool_places(sequence, head, positions[to_pool]), stored[to_pool])
            if fmt.residual_pages:
                places = layer.residual_places(
                    int(batch.residuals[sequence]), head, positions[to_residual]
                )
                residual.put(*places, stored[to_residual])
