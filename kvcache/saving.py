"""A store as named tensors, in no kernel's layout. docs/documents.md lists them."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from kvcache.quantization.codecs import PAGE_TOKENS
from kvcache.quantization.layout import Pages
from kvcache.sparse.store import ScanningStore
from kvcache.store import KVStore
from quant.transfers import upload

_SIDES, _SUFFIXES = ("keys", "values"), ("", ".scales")


def to_tensors(store: KVStore) -> dict[str, torch.Tensor]:
    """On the CPU, with the codes and scales as they are held. The store is not changed."""
    tensors = {name: x.cpu() for name, x in store.bookkeeping().items()}
    for name, pages, slots in _in_pages(store):
        for suffix, rows in zip(_SUFFIXES, pages.rows(), strict=False):
            tensors[name + suffix] = rows.index_select(0, slots).cpu()
    for name, parts in _in_host_memory(store):
        tensors[name] = torch.cat([part.flatten(0, 1) for part in parts])
    return tensors


def from_tensors(store: KVStore, tensors: Mapping[str, torch.Tensor]) -> None:
    """Fills an empty store that is like the saved one."""

    def checked(name: str, count: int, like: torch.Tensor) -> torch.Tensor:
        if (x := tensors[name]).shape != (count, like.shape[-1]) or x.dtype != like.dtype:
            raise ValueError(f"{name} does not fit the model's cache")
        return x.to(like.device)

    store.allocate(dict(tensors))
    for name, pages, slots in _in_pages(store):
        parts = []
        for suffix, like in zip(_SUFFIXES, pages.rows(slice(0)), strict=False):
            rows = like.new_zeros(len(pages.data) * PAGE_TOKENS, like.shape[1])
            parts.append(rows.index_copy_(0, slots, checked(name + suffix, len(slots), like)))
        pages.set_rows(*parts)
    for name, parts in _in_host_memory(store):
        sizes = [part.shape[0] * part.shape[1] for part in parts]
        for part, rows in zip(parts, checked(name, sum(sizes), parts[0]).split(sizes), strict=True):
            part.copy_(rows.view(part.shape))


def _is_offloaded(store: KVStore, index: int) -> bool:
    return (
        isinstance(store, ScanningStore) and bool(store.offloaded) and not store.specs[index].window
    )


def _in_pages(store: KVStore) -> Iterator[tuple[str, Pages, torch.Tensor]]:
    """Each pool and residual window, with its rows' slots `[n]`: by sequence, head and token."""
    known: tuple[object, ...] = ()
    for index, layer in enumerate(store.layers):
        if _is_offloaded(store, index):
            continue
        table, *numbers = store.holding(index)
        fmt, device = layer.spec.format, table.device
        if known != (known := (id(table), fmt.sinks, fmt.recent)):
            firsts, ends, starts = (np.broadcast_to(x, table.shape[:2]).ravel() for x in numbers)
            heads, at = _runs(np.arange(len(ends)), firsts, ends, device)
            page_ids = table.flatten(0, 1)[heads, at // PAGE_TOKENS % table.shape[2]]
            slots = [page_ids.long() * PAGE_TOKENS + at % PAGE_TOKENS]
            if fmt.residual_pages:
                sinks = np.minimum(fmt.sinks, ends)
                edges = (
                    np.stack(x, 1).ravel()
                    for x in ((0 * ends, starts.clip(sinks, ends)), (sinks, ends))
                )
                heads, at = _runs(np.arange(len(ends)).repeat(2), next(edges), next(edges), device)
                page_ids, places = layer.residual_places(0, heads, at)
                slots.append(page_ids * PAGE_TOKENS + places)
        for kind, both, own in zip(
            ("", "residual_"), (layer.pools, layer.residuals), slots, strict=False
        ):
            for side, pages in zip(_SIDES, both, strict=False):
                yield f"layers.{index}.{kind}{side}", pages, own


def _runs(
    heads: np.ndarray, starts: np.ndarray, ends: np.ndarray, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The head `[n]` and the position `[n]` of each token in these runs."""
    counts = ends - starts
    positions = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
    return upload(np.repeat(heads, counts), device), upload(positions, device)


def _in_host_memory(store: KVStore) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """Views of each sequence's keys or values, `[heads, tokens, dim]`."""
    for index in range(len(store.specs)):
        if isinstance(store, ScanningStore) and _is_offloaded(store, index):
            held = [x.rows(index, n) for x, n in zip(store.offloaded, store.lengths, strict=True)]
            for place, side in enumerate(_SIDES):
                yield f"layers.{index}.{side}", [x[:, :, place].transpose(0, 1) for x in held]
