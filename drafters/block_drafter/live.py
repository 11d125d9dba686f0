"""`Blocks` for decoding: one block per running row, on the fast kernels and a KV cache."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from drafters.block_drafter.network import FastNetwork, RowState
from drafters.dflash.blocks import Blocks, T, TokenTable
from drafters.dflash.network import attend
from drafters.kernels.block_layer import Row, block_layer, block_mask
from quant.kernels import linear


class LiveBlocks(Blocks):
    """Consumes the rows' pending features. Every layer must then run, to cache their K and V."""

    def __init__(
        self, source: FastNetwork, rows: Sequence[RowState], anchors: Sequence[int]
    ) -> None:
        self._source, self._rows, self.shape = source, rows, source.network_shape
        self.anchors = torch.tensor(anchors, device=source.device)
        self.fixed_columns = len(source.chooser.ids)
        self._heads: dict[TokenTable | None, torch.Tensor] = {}
        self._not_run = set(range(len(source.layers)))
        features = torch.cat([part for row in rows for part in row.features]).to(source.dtype)
        self._context = linear(features.flatten(1), source.fuse) if source.fuse else None
        if source.reader:
            assert source.tables.target_kv
            self._target_kv = source.tables.target_kv(features).to(source.dtype)
        # As in the network, all contexts come first and then all blocks.
        positions = [at for row in rows for at in range(row.end - row.pending, row.end)]
        positions += [row.end + slot for row in rows for slot in range(self.shape.block)]
        position_ids = torch.tensor(positions, device=source.device)
        self._angles = self.shape.angles(position_ids, source.dtype)
        self._fresh = [row.pending for row in rows]
        self._caches = [row.reserve_kv(source) for row in rows]

    @functools.cached_property
    def ids(self) -> torch.Tensor:
        ids = self._source.chooser.ids.expand(len(self._rows), -1)
        if self._extra_ids is not None:
            ids = torch.cat((ids, self._extra_ids.clamp(min=0)), 1)
        return ids[:, None].expand(-1, self.shape.drafts, -1)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._source.chooser.embed(tokens)

    def blend(self, weights: torch.Tensor) -> torch.Tensor:
        return linear(weights.to(self._source.dtype), self._source.embedding_transposed)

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

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        norm = self._source.final_norm
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def logits(self, states: torch.Tensor, head: TokenTable | None = None) -> torch.Tensor:
        weight = self._source.chooser.head if head is None else self._source.draft_rows(head)
        # SGLang pads the output head beyond the vocabulary.
        logits = linear(states, weight)[..., : self.fixed_columns]
        if (ids := self._extra_ids) is None:
            return logits
        if head not in self._heads:
            rows = (head or self.head_rows)(ids.clamp(min=0))
            self._heads[head] = rows.to(states.dtype).mT
        extra = states @ self._heads[head]
        extra = extra.masked_fill_(ids[:, None] < 0, -torch.inf) if len(ids) > 1 else extra
        return torch.cat((logits, extra), 2)

    def head_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._source.tables.head.rows(tokens)

    def once(self, make: Callable[[], T]) -> T:
        if (key := make.__qualname__) not in self._source.constants:
            self._source.constants[key] = make()
        return cast(T, self._source.constants[key])

    @functools.cached_property
    def _extra_ids(self) -> torch.Tensor | None:
        """`[n, longest]`, each row's tokens outside the draft vocabulary, padded with -1."""
        extras = [row.tokens.tensor for row in self._rows]
        if all(ids is None for ids in extras):
            return None
        empty = self.anchors[:0]
        return pad_sequence([empty if ids is None else ids for ids in extras], True, -1)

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
