"""One sequence's unquantized K and V in host memory, and attention over them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from kvcache import kernels
from kvcache.kernels.attend import merge_
from kvcache.kernels.gather import gather_rows
from kvcache.kernels.prefill import attend_to_own, exact_pages
from kvcache.layer import Batch, LayerSpec, full_attention_layers
from kvcache.sparse.index import KeyIndex, Scan
from kvcache.trees import path_to

# A prefill brings this many tokens of its history to the device at a time.
HISTORY_TOKENS = 4096


class OffloadedKV:
    """Each layer's rows are `[tokens, heads, 2, dim]`, so one fetch gets a key and its value."""

    def __init__(self, scan: Scan, specs: Sequence[LayerSpec]) -> None:
        self._specs = {index: specs[index] for index in full_attention_layers(specs)}
        self.token_bytes = token_bytes(specs[0])
        regions = scan.memory.reserve(len(self._specs), scan.capacity * self.token_bytes)
        self._regions = dict(zip(self._specs, regions, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self._regions.values())

    def rows(self, layer: int, length: int) -> torch.Tensor:
        """The layer's first `length` rows. The region grows to hold them."""
        spec, region, size = self._specs[layer], self._regions[layer], length * self.token_bytes
        region.grow(size)
        return region.data[:size].view(spec.format.keys.dtype).view(length, spec.heads, 2, spec.dim)

    def append(
        self, layer: int, length: int, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Writes new tokens `[tokens, heads, dim]` at `length`, and returns all the rows."""
        rows = self.rows(layer, length + len(keys))
        # A copy from the GPU could not span two pinned ranges.
        rows[length:] = torch.stack((keys, values), 2).cpu()
        return rows

    def keep_path(self, length: int, path: Sequence[int]) -> None:
        """As `kernels.keep_paths`, for a tree that was written at `length`."""
        for layer in self._specs if path else ():
            rows = self.rows(layer, length + path[-1] + 1)[length:]
            rows[: len(path)] = rows[list(path)]


def token_bytes(spec: LayerSpec) -> int:
    return spec.heads * 2 * spec.format.keys.row_bytes(spec.dim)


def keys_at(rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """A `KeyReader` for these rows."""
    return _fetched(rows, positions)[:, :, 0].float()


def attend_decoding(
    rows: torch.Tensor,
    index: KeyIndex | None,
    queries: torch.Tensor,
    ancestors: Sequence[int],
    scale: float,
) -> torch.Tensor:
    """Decode attention for the last tokens of `rows`. `queries` is `[tokens, query_heads, dim]`."""
    outs, length = [], len(rows) - len(queries)
    for token, query in enumerate(queries.float()):
        slots = [length + k for k in path_to(ancestors, token)]
        grouped, position = query.unflatten(0, (rows.shape[1], -1)), length + len(slots) - 1
        if index and position + 1 >= index.scan.start:
            chosen = index.choose(grouped, position, partial(keys_at, rows), slots)
        else:
            every = torch.arange(position + 1, dtype=torch.int32, device=query.device)
            every[length:] = every.new_tensor(slots)
            chosen = every.repeat(*grouped.shape[:2], 1)
        outs.append(kernels.attend_chosen(rows, grouped, chosen, scale))
    return torch.stack(outs).view_as(queries).to(queries.dtype)


def attend_prefilling(
    spec: LayerSpec,
    history: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Dense attention to the rows `history` and the new tokens, shaped as in `attend_prefill`."""
    device = queries.device
    batch = _single_batch(spec.heads, len(queries), device)
    out, log_sums = attend_to_own(spec, batch, queries, keys, values, scale)
    for start in range(0, len(history), HISTORY_TOKENS):
        positions = torch.arange(start, min(len(history), start + HISTORY_TOKENS), device=device)
        kv = _fetched(history, positions.int()).to(keys.dtype).permute(2, 0, 1, 3).contiguous()
        layer, part = exact_pages(spec, _single_batch(spec.heads, len(positions), device), kv[0])
        kernels.write(layer, part, kv[0], kv[1])
        past = replace(batch, table=part.table, lengths=part.lengths + len(positions))
        merge_(out, log_sums, *kernels.attend_partly(layer, past, queries, scale, written=False))
    return out


def _fetched(rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`rows[positions]`, on the device of `positions` `[n]`."""
    if positions.is_cpu:
        return rows.index_select(0, positions)
    return gather_rows(rows, positions.expand(rows.shape[1], -1)).transpose(0, 1)


def _single_batch(heads: int, count: int, device: torch.device) -> Batch:
    zeros = torch.zeros(1, heads, dtype=torch.int32, device=device)
    return Batch(zeros[..., None], zeros, zeros.new_tensor([0, count]), zeros, zeros[0, :1], count)
