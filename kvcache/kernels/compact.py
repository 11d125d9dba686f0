"""Closes the gaps that evicted tokens leave in a sequence's pages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvcache.descriptors import accel_compact
from kvcache.layer import Batch, Layer
from quant.kernels import backends
from quant.native import REFERENCE, span


class Cut(NamedTuple):
    """A sequence ends with `candidates`, of which each head keeps `kept`, and `tail` more."""

    candidates: int
    kept: int
    tail: int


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
    if len(batch.table) != 1 or not _can_move(layer):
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


def compact_together(
    layers: Sequence[Layer], batch: Batch, order: torch.Tensor, cuts: Sequence[Cut]
) -> None:
    """As `compact` without `moves_tail`, for all sequences, in layers that share the batch.

    In Triton the number of launches depends only on how many formats the layers have.

    Args:
        order: int32 `[sequences, layers, heads, n]`. A sequence's first `candidates` are read.
    """
    shape = (len(cuts), len(layers), batch.table.shape[1])
    if order.shape[:3] != shape or len(batch.table) != len(cuts):
        raise ValueError(f"the order is {tuple(order.shape)} where the batch needs {shape}")
    if not all(0 <= cut.kept <= cut.candidates <= order.shape[3] for cut in cuts):
        raise ValueError("a count is out of range")
    if not all(map(_can_move, layers)):
        raise ValueError("compaction takes no sliding window or drift")
    if backends.backend_on(order.device) == backends.TRITON:
        from kvcache.kernels.gpu import operators

        operators.compact_together(layers, batch, order, cuts)
        return
    for sequence, cut in enumerate(cuts):
        own, kept = batch.only(sequence), order.new_full(shape[2:], cut.kept)
        orders = order[sequence, :, :, : cut.candidates].contiguous()
        for layer, chosen in zip(layers, orders, strict=True):
            compact(layer, own, chosen, kept, cut.tail, moves_tail=False)


def _can_move(layer: Layer) -> bool:
    return not (layer.spec.window or layer.spec.transform.drift)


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
            pool.move(batch.pool_places(0, head, sources), batch.pool_places(0, head, targets))
        if fmt.residual_pages:
            residual, last = int(batch.residuals[0]), last[-fmt.residual_capacity :]
            before = layer.residual_places(residual, head, last)
            after = layer.residual_places(residual, head, last - candidates + count)
            for pages in layer.residuals:
                pages.move(before, after)
