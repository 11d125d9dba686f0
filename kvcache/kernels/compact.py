"""Closes the gaps that evicted tokens leave in a sequence's pages."""

import torch

from kvcache.descriptors import accel_compact
from kvcache.layer import Batch, Layer
from kvcache.quantization.layout import Pages
from quant.kernels import backends
from quant.native import REFERENCE, span

Places = tuple[torch.Tensor, torch.Tensor]


def compact(
    layer: Layer,
    batch: Batch,
    order: torch.Tensor,
    kept: torch.Tensor,
    tail: int,
    moves_tail: bool = True,
) -> None:
    """Moves rows in place, byte for byte. The batch is one sequence; `lengths` is not updated.

    Each head's tokens end with the candidates and then `tail` others. The survivors take the
    candidates' first places. The tail follows them, and its copies in the residual window move to
    match.

    Args:
        order: `[heads, candidates]`, from `select`.
        kept: `[heads]`, from `select`.
        moves_tail: false if the caller instead removes whole pages before the tail from the table.
    """
    if len(batch.table) != 1 or layer.spec.window or layer.spec.transform.drift:
        raise ValueError("compaction takes one sequence, with no sliding window or drift")
    backend = backends.backend_on(order.device)
    if backend == REFERENCE:
        _reference(layer, batch, order, kept, tail, moves_tail)
    elif backend == backends.TRITON:
        from kvcache.kernels.gpu import operators

        operators.compact(layer, batch, order, kept, tail, moves_tail)
    else:
        spans = (span(part, torch.int32) for part in (order, kept))
        accel_compact(layer.descriptor, batch.descriptor, *spans, tail, moves_tail)


def _reference(
    layer: Layer, batch: Batch, order: torch.Tensor, kept: torch.Tensor, tail: int, moves_tail: bool
) -> None:
    fmt, candidates = layer.spec.format, order.shape[1]
    lengths = batch.lengths[0].tolist()
    for head, (length, count) in enumerate(zip(lengths, kept.tolist(), strict=True)):
        start = length - tail - candidates
        last = torch.arange(length - tail, length, device=order.device)
        sources = torch.cat((start + order[head, :count], last[: tail * moves_tail]))
        targets = start + torch.arange(len(sources), device=order.device)
        for pool in layer.pools:
            _move(pool, batch.pool_places(0, head, sources), batch.pool_places(0, head, targets))
        if fmt.residual_pages:
            residual, last = int(batch.residuals[0]), last[-fmt.residual_capacity :]
            before = layer.residual_places(residual, head, last)
            after = layer.residual_places(residual, head, last - candidates + count)
            for pages in layer.residuals:
                _move(pages, before, after)


def _move(pages: Pages, sources: Places, targets: Places) -> None:
    parts = zip(pages.token_parts(*sources), pages.token_parts(*targets), strict=True)
    for (view, source), (_, target) in parts:
        view[target] = view[source]
