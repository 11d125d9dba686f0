"""Blocks on a CPU: each row has a KV cache of its own length, and a layer is one native call."""

import functools
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from drafters.block_drafter.live import LiveBlocks
from drafters.block_drafter.network import FastNetwork
from drafters.block_drafter.rows import RowState
from drafters.dflash.blocks import TokenTable
from drafters.dflash.network import attend
from drafters.kernels.block_layer import Row, block_layer, block_mask
from quant.kernels import linear

# Spare tokens that a row's KV cache gets at each reallocation.
SLACK = 128


class RowBlocks(LiveBlocks):
    """Consumes the rows' pending features. Every layer must then run, to cache their K and V."""

    def __init__(
        self, source: FastNetwork, rows: Sequence[RowState], anchors: Sequence[int]
    ) -> None:
        super().__init__(source, torch.tensor(anchors))
        self._rows, self._not_run = rows, set(range(len(source.layers)))
        # As in the network, all contexts come first and then all blocks.
        positions = [at for row in rows for at in range(row.end - row.pending, row.end)]
        positions += [row.end + slot for row in rows for slot in range(self.shape.block)]
        self._angles = self.shape.angles(torch.tensor(positions), source.dtype)
        self._fresh = [row.pending for row in rows]
        self._caches = [self._reserve(row) for row in rows]
        features = torch.cat([part for row in rows for part in row.take()]).to(source.dtype)
        self._context = linear(features.flatten(1), source.fuse) if source.fuse else None
        if source.reader:
            assert source.tables.target_kv
            self._target_kv = source.tables.target_kv(features).to(source.dtype)

    def layer(self, index: int, x: torch.Tensor) -> torch.Tensor:
        rows, layer, is_first = x.flatten(0, 1), self._source.layers[index], index in self._not_run
        self._not_run.discard(index)
        if self._source.reader:
            rows = self._read_cache(index, rows, is_first)
        kv = [cache[2 * index : 2 * index + 2] for cache in self._caches]
        if self._context is None:
            kv = [[part[-layer.block :] for part in pair] for pair in kv]
        if is_first and self._context is not None:
            context, fresh, angles = self._context, self._fresh, self._angles
        else:
            context, fresh = rows[:0], [0] * len(kv)
            angles = tuple(part[-len(rows) :] for part in self._angles)
        caches = [Row(keys, values, n) for (keys, values), n in zip(kv, fresh, strict=True)]
        return block_layer(layer, caches, context, rows.contiguous(), angles).view(x.shape)

    def _read_cache(self, index: int, x: torch.Tensor, is_first: bool) -> torch.Tensor:
        assert self._source.reader
        cross, layer = self._source.reader.before(index), self._source.layers[index]
        first = 2 * (index - len(self._source.layers))
        kept = [[cache[first + part][: -layer.block] for cache in self._caches] for part in (0, 1)]
        if is_first:
            new_kv = cross.kv(self._target_kv, self._angles)
            for caches, rows in zip(kept, new_kv, strict=True):
                for cache, part in zip(caches, rows.split(self._fresh), strict=True):
                    cache[-len(part) :] = part
        queries = cross.queries(x, self._angles)
        seen = layer.window - 1
        mask = block_mask(layer.window, layer.is_causal, layer.block, x.device)[:, :seen]
        outs = [
            attend(q, keys[-seen:], values[-seen:], mask=mask[:, -len(keys) :])
            for q, keys, values in zip(queries.split(layer.block), *kept, strict=True)
        ]
        return cross.add(x, torch.cat(outs))

    def _reserve(self, row: RowState) -> Sequence[torch.Tensor]:
        """Each layer's K and then V, ending in slots for the pending tokens and one block."""
        source, shape = self._source, self.shape
        if row.stored + row.pending + shape.block > row.kv.shape[1]:
            kept = min(row.stored, source.max_window)
            capacity = kept + row.pending + shape.block + SLACK
            size = (2 * source.kv_layers, capacity, shape.kv_heads, shape.dim)
            moved = torch.empty(size, dtype=source.dtype)
            if kept:
                moved[:, :kept] = row.kv[:, row.stored - kept : row.stored]
            row.stored, row.kv = kept, moved
        return row.kv[:, : row.stored + row.pending + shape.block].unbind()

    @functools.cached_property
    def _extra_ids(self) -> torch.Tensor | None:
        return _padded([row.tokens.tensor for row in self._rows], -1)

    def _extra_rows(self, ids: torch.Tensor, head: TokenTable | None) -> torch.Tensor:
        kept = None if head else _padded([row.tokens.rows for row in self._rows], 0)
        return super()._extra_rows(ids, head) if kept is None else kept


def _padded(parts: Sequence[torch.Tensor | None], value: int) -> torch.Tensor | None:
    """Stacks `parts` `[any, ...]`, unless all are None."""
    if (some := next((part for part in parts if part is not None), None)) is None:
        return None
    if len(parts) == 1:
        return some[None]
    return pad_sequence([some[:0] if part is None else part for part in parts], True, value)
