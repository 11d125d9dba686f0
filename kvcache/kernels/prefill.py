"""Prefill attention: new tokens are read unquantized, and the history straight from the pages."""

from dataclasses import replace

import torch

from kvcache.kernels.attend import attend_partly, merge_
from kvcache.kernels.write import write
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.quantization.codecs import PAGE_TOKENS, exact_format, pages_for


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
        keys, values: `[tokens, heads, dim]`.
    """
    out, log_sums = attend_to_own(layer.spec, batch, queries, keys, values, scale)
    # On a GPU, the sync to check the lengths would cost more than attending to an empty history.
    if not queries.is_cpu or batch.lengths.any():
        merge_(out, log_sums, *attend_partly(layer, batch, queries, scale, written=False))
    return out


def attend_to_own(
    spec: LayerSpec,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new tokens' attention to each other, as `attend_partly` gives it."""
    own_layer, own_batch = exact_pages(spec, batch, keys)
    write(own_layer, own_batch, keys, values)
    return attend_partly(own_layer, own_batch, queries, scale, written=True)


def exact_pages(spec: LayerSpec, batch: Batch, keys: torch.Tensor) -> tuple[Layer, Batch]:
    """Empty pages that hold `keys` `[tokens, heads, dim]` exactly, sized without reading tables."""
    device = batch.table.device
    pages = (batch.offsets.diff() + PAGE_TOKENS - 1) // PAGE_TOKENS
    total = len(keys) // PAGE_TOKENS + len(pages)
    table = (
        (pages.cumsum(0) - pages)[:, None, None]
        + total * torch.arange(spec.heads, device=device)[:, None]
        + torch.arange(max(1, pages_for(batch.max_tokens)), device=device)
    )
    exact = LayerSpec(spec.heads, spec.dim, exact_format(keys.dtype), window=spec.window)
    layer = Layer(exact, device)
    layer.grow(total * spec.heads, len(pages))
    return layer, replace(batch, table=table.int(), lengths=torch.zeros_like(batch.lengths))
