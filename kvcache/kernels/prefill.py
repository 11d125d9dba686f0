"""Prefill attention: new tokens are read unquantized, and the history straight from the pages."""

from dataclasses import replace

import torch

from kvcache.kernels import flash
from kvcache.kernels.attend import add_sinks_, attend_partly, merge_
from kvcache.kernels.write import write
from kvcache.layer import Batch, Layer, LayerSpec
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import PAGE_TOKENS, exact_format, pages_for


def attend_prefill(
    layer: Layer,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    sink_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention for any number of new tokens that have not been written yet.

    Extra memory grows with the new tokens and not with the history. With a chunked window, a
    sequence's new tokens must lie in one chunk.

    Args:
        queries: `[tokens, query_heads, dim]`.
        keys, values: `[tokens, heads, dim or value_dim]`.
        sink_logits: as in `add_sinks_`.
    """
    has_history = may_have_history(batch)
    if not has_history and sink_logits is None:
        return attend_causally(layer.spec, batch, queries, keys, values, scale)
    out, log_sums = attend_to_own(layer.spec, batch, queries, keys, values, scale)
    if has_history:
        merge_(out, log_sums, *attend_partly(layer, batch, queries, scale, written=False))
    if sink_logits is not None:
        add_sinks_(out, log_sums, sink_logits)
    return out


def may_have_history(batch: Batch) -> bool:
    """On a GPU, the sync to check would cost more than attending to an empty history."""
    return batch.has_history and (not batch.lengths.is_cpu or bool(batch.lengths.any()))


def attend_causally(
    spec: LayerSpec,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """The output of `attend_to_own`, when nothing will be merged with it."""
    if flash.can_attend(spec, queries) and flash.is_plain(spec, batch, len(queries)):
        return flash.attend_plainly(len(batch.lengths), queries, keys, values, scale)
    return attend_to_own(spec, batch, queries, keys, values, scale)[0]


def attend_to_own(
    spec: LayerSpec,
    batch: Batch,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new tokens' attention to each other, as `attend_partly` gives it."""
    if flash.can_attend(spec, queries):
        return flash.attend(spec, batch, queries, keys, values, scale)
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
    exact = replace(spec, format=exact_format(keys.dtype), transform=Transform())
    layer = Layer(exact, device)
    layer.grow(total * spec.heads, len(pages))
    zeros = batch.lengths.new_zeros(len(pages), spec.heads)
    return layer, replace(
        batch, table=table.int(), lengths=zeros, residual_starts=zeros, addresses=None
    )
