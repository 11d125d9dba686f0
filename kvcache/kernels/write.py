"""The page write."""

import ctypes

import torch

from kvcache import descriptors
from kvcache.codecs import PAGE_TOKENS
from kvcache.layer import Batch, Layer
from quant import native
from quant.kernels import forms

_native_write = native.function(
    "accel_write",
    ctypes.c_int64,
    ctypes.POINTER(descriptors.Layer),
    ctypes.POINTER(descriptors.Batch),
    native.Span,
    native.Span,
)


def write(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Centres, transforms and packs new tokens into their pages, and copies them to the ring.

    Where a ring or a sliding window's pages go round, the latest tokens win. The batch's lengths
    are left as they are.

    Args:
        keys: `[tokens, heads, dim]`, after RoPE, contiguous.
        values: `[tokens, heads, dim]`, contiguous.
    """
    row = (layer.spec.heads, layer.spec.dim)
    if keys.shape[1:] != row or values.shape != keys.shape:
        raise ValueError(
            f"keys {tuple(keys.shape)} and values {tuple(values.shape)} must end in {row}"
        )
    form = forms.form_on(keys.device)
    if form == native.REFERENCE:
        _reference(layer, batch, keys, values)
        return
    if form == forms.TRITON:
        from kvcache.kernels.gpu import operators

        operators.write(layer, batch, keys, values)
        return
    _native_write(
        native.FORM_IDS[form],
        layer.descriptor,
        batch.descriptor,
        native.span(keys),
        native.span(values),
    )


def _reference(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    form, transform = layer.spec.format, layer.spec.transform
    sides = (
        (keys, transform.keys, layer.keys, layer.ring_keys),
        (values, transform.values, layer.values, layer.ring_values),
    )
    for sequence, head, length, tokens in batch.runs():
        end = length + tokens.stop - tokens.start
        positions = torch.arange(length, end, device=keys.device)
        to_pool = positions >= end - batch.table.shape[-1] * PAGE_TOKENS
        to_ring = (positions < form.sinks) | (positions >= end - form.ring_capacity)
        for rows, basis, pool, ring in sides:
            stored = basis.store(rows[tokens, head].float(), head)
            pool.put(*batch.pool_places(sequence, head, positions[to_pool]), stored[to_pool])
            if form.ring_pages:
                places = layer.ring_places(int(batch.rings[sequence]), head, positions[to_ring])
                ring.put(*places, stored[to_ring])
