"""The scan over rows that stay in pages, as packed ones and a server's do."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from kvcache import kernels
from kvcache.layer import Batch, Layer
from kvcache.quantization.basis import Basis
from kvcache.sparse.index import KeyIndex


def attend_scanning(
    layer: Layer,
    batch: Batch,
    lengths: Sequence[int],
    counts: Sequence[int],
    indexes: Sequence[KeyIndex | None],
    queries: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """As `kernels.attend`. The sequences without an index, and early tokens, attend to all."""
    out, firsts = torch.empty_like(queries), [0, *itertools.accumulate(counts)]
    for sequence, (length, count, index) in enumerate(zip(lengths, counts, indexes, strict=True)):
        dense = min(count, max(0, index.scan.start - 1 - length)) if index else count
        own, first = batch.only(sequence, dense), firsts[sequence]
        if dense:
            early = slice(first, first + dense)
            out[early] = kernels.attend(layer, own, queries[early], scale)
        if index:
            for at, position in enumerate(range(length + dense, length + count), first + dense):
                out[at] = _attend_one(layer, own, index, queries[at], position, scale)
    return out


def keys_at(layer: Layer, batch: Batch, positions: torch.Tensor) -> torch.Tensor:
    """A `KeyReader` for the one sequence of `batch`."""
    rows = kernels.read(layer, batch, positions.repeat(layer.spec.heads, 1))
    return _restored(rows[:, :, 0].transpose(0, 1), layer.spec.transform.keys).transpose(0, 1)


def _attend_one(
    layer: Layer, batch: Batch, index: KeyIndex, query: torch.Tensor, position: int, scale: float
) -> torch.Tensor:
    spec, queries = layer.spec, query.float().unflatten(0, (layer.spec.heads, -1))
    chosen = index.choose(queries, position, partial(keys_at, layer, batch))
    rows = kernels.read(layer, batch, chosen.flatten(1), position + 1 - spec.format.recent)
    places = torch.arange(len(rows), dtype=torch.int32, device=query.device).repeat(spec.heads)
    if (decode := spec.transform.keys.decode) is not None:
        queries = queries @ decode
    out = kernels.attend_chosen(rows, queries, places.view_as(chosen), scale)
    return _restored(out, spec.transform.values).flatten(0, 1)


def _restored(rows: torch.Tensor, basis: Basis) -> torch.Tensor:
    """Stored `rows` `[heads, n, dim]` in the model's basis."""
    rows = rows if basis.decode is None else rows @ basis.decode.mT
    return rows if basis.mean is None else rows + basis.mean[:, None]
