"""Attention for a prefill: its own tokens exactly, and its history straight from the pages."""

from dataclasses import replace

import torch

from kvcache.codecs import PAGE_TOKENS
from kvcache.kernels.attend import attend_partly, merge_
from kvcache.kernels.write import write
from kvcache.layer import Batch, Layer, LayerSpec


def attend_prefill(
    layer: Layer,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Attention for any number of new tokens that have not been written yet.

    Extra memory grows with the new tokens and not with the history.

    Args:
        queries: `[tokens, query_heads, dim]`.
        keys: `[tokens, heads, dim]`.
        values: `[tokens, heads, dim]`.
    """
    own_layer, own_batch = _exact_pages(layer.spec, batch)
    write(own_layer, own_batch, keys, values)
    out, log_sums = attend_partly(own_layer, own_batch, queries, scale, written=True)
    if batch.lengths.any():
        merge_(out, log_sums, *attend_partly(layer, batch, queries, scale, written=False))
    return out


def _exact_pages(spec: LayerSpec, batch: Batch) -> tuple[Layer, Batch]:
    """Empty float32 pages with room for the batch's new tokens alone."""
    device = batch.table.device
    pages = (batch.offsets.diff() + PAGE_TOKENS - 1) // PAGE_TOKENS
    total = int(pages.sum())
    table = (
        (pages.cumsum(0) - pages)[:, None, None]
        + total * torch.arange(spec.heads, device=device)[:, None]
        + torch.arange(max(1, int(pages.max())), device=device)
    )
    layer = Layer(LayerSpec(spec.heads, spec.dim, window=spec.window), device)
    layer.grow(total * spec.heads, len(pages))
    return layer, replace(batch, table=table.int(), lengths=torch.zeros_like(batch.lengths))
