"""Writes new tokens' K and V to the pages."""

import torch

from kvcache.descriptors import accel_write
from kvcache.layer import Batch, Layer
from kvcache.quantization.codecs import PAGE_TOKENS
from quant.kernels import backends
from quant.native import BACKEND_IDS, REFERENCE, span


def write(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Centres, transforms and quantizes new tokens into their pages and the residual window.

    Where a residual window or a sliding window's pages wrap around, the latest tokens win. The
    batch's lengths are not updated.

    Args:
        keys: `[tokens, heads, dim]`, after RoPE, contiguous.
        values: `[tokens, heads, value_dim]`, contiguous. For a latent, the keys again.
    """
    layer.spec.check_rows(keys, values)
    backend = backends.backend_on(keys.device)
    if backend == REFERENCE:
        _reference(layer, batch, keys, values)
    elif backend == backends.TRITON:
        from kvcache.kernels.gpu import operators

        operators.prepare(layer, batch, operators.NewRows(None, keys, values))
    else:
        accel_write(
            BACKEND_IDS[backend], layer.descriptor, batch.descriptor, span(keys), span(values)
        )


def _reference(layer: Layer, batch: Batch, keys: torch.Tensor, values: torch.Tensor) -> None:
    fmt, transform = layer.spec.format, layer.spec.transform
    kv = (
        (keys, transform.keys, layer.keys, layer.residual_keys),
        (values, transform.values, layer.values, layer.residual_values),
    )[: len(layer.pools)]
    for sequence, head, length, tokens in batch.runs():
        end, row = length + tokens.stop - tokens.start, int(batch.residuals[sequence])
        positions = torch.arange(length, end, device=keys.device)
        to_pool = positions >= end - batch.table.shape[-1] * PAGE_TOKENS
        to_residual = (positions < fmt.sinks) | (positions >= end - fmt.residual_capacity)
        for rows, basis, pool, residual in kv:
            stored = basis.store(rows[tokens, head].float(), head)
            if pool.holds_keys and transform.drift:
                first = length + batch.origin(sequence)
                stored = stored - transform.drift.at(head, first + batch.depths(tokens))
            pool.put(*batch.pool_places(sequence, head, positions[to_pool]), stored[to_pool])
            if fmt.residual_pages:
                places = layer.residual_places(row, head, positions[to_residual])
                residual.put(*places, stored[to_residual])
