"""One block for each running row, on the fast kernels and the drafter's own cache."""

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
    """Takes the rows' waiting features. Every layer must then run, to store its view of them."""

    def __init__(
        self, source: FastNetwork, rows: Sequence[RowState], anchors: Sequence[int]
    ) -> None:
        self._source, self._rows, self.shape = source, rows, source.network_shape
        self.anchors = torch.tensor(anchors, device=source.device)
        self.fixed_columns = len(source.chooser.ids)
        self._heads: dict[TokenTable | None, torch.Tensor] = {}
        self._unread = set(range(len(source.layers)))
        features = torch.cat([part for row in rows for part in row.features]).to(source.dtype)
        self._context = linear(features.flatten(1), source.fuse) if source.fuse else None
        if source.reader:
            assert source.tables.cached
            self._cached = source.tables.cached(features).to(source.dtype)
        # As in the network, all contexts come first and then all blocks.
        positions = [at for row in rows for at in range(row.end - row.waiting, row.end)]
        positions += [row.end + slot for row in rows for slot in range(self.shape.block)]
        places = torch.tensor(positions, device=source.device)
        self._angles = self.shape.angles(places, source.dtype)
        self._fresh = [row.waiting for row in rows]
        self._rooms = [row.take_room(source) for row in rows]

    @functools.cached_property
    def ids(self) -> torch.Tensor:
        ids = self._source.chooser.ids.expand(len(self._rows), -1)
        if self._extra_ids is not None:
            ids = torch.cat((ids, self._extra_ids.clamp(min=0)), 1)
        return ids[:, None].expand(-1, self.shape.drafts, -1)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._source.chooser.embed(tokens)

    def blend(self, weights: torch.Tensor) -> torch.Tensor:
        return linear(weights.to(self._source.dtype), self._source.blending)

    def layer(self, index: int, x: torch.Tensor) -> torch.Tensor:
        rows, layer, is_first = x.flatten(0, 1), self._source.layers[index], index in self._unread
        self._unread.discard(index)
        if self._source.reader:
            rows = self._read_cache(index, rows, is_first)
        kv = [room[2 * index : 2 * index + 2] for room in self._rooms]
        if self._context is None:
            kv = [[part[-layer.block :] for part in own] for own in kv]
        if is_first and self._context is not None:
            context, fresh, angles = self._context, self._fresh, self._angles
        else:
            context, fresh = rows[:0], [0] * len(kv)
            angles = tuple(part[-len(rows) :] for part in self._angles)
        own = [Row(keys, values, n) for (keys, values), n in zip(kv, fresh, strict=True)]
        return block_layer(layer, own, context, rows.contiguous(), angles).view(x.shape)

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        norm = self._source.final_norm
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def logits(self, states: torch.Tensor, head: TokenTable | None = None) -> torch.Tensor:
        weight = self._source.chooser.head if head is None else self._source.cut(head)
        # A server pads its head with rows that are no tokens.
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
        """`[n, most]`, each row's tokens outside the draft vocabulary, padded with -1."""
        own = [row.tokens.tensor for row in self._rows]
        if all(ids is None for ids in own):
            return None
        return pad_sequence([self.anchors[:0] if ids is None else ids for ids in own], True, -1)

    def _read_cache(self, index: int, x: torch.Tensor, is_first: bool) -> torch.Tensor:
        assert self._source.reader
        cross, layer = self._source.reader.before(index), self._source.layers[index]
        first = 2 * (index - len(self._source.layers))
        kept = [[room[first + part][: -layer.block] for room in self._rooms] for part in (0, 1)]
        if is_first:
            made = cross.kv(self._cached, self._angles)
            for rooms, rows in zip(kept, made, strict=True):
                for room, part in zip(rooms, rows.split(self._fresh), strict=True):
                    room[-len(part) :] = part
        queries = cross.queries(x, self._angles)
        seen = layer.window - 1
        mask = block_mask(layer.window, layer.is_causal, layer.block, x.device)[:, :seen]
        outs = [
            attend(own, keys[-seen:], values[-seen:], mask=mask[:, -len(keys) :])
            for own, keys, values in zip(queries.split(layer.block), *kept, strict=True)
        ]
        return cross.add(x, torch.cat(outs))
