"""`Blocks` for training: many blocks of stored answers at once, with gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from drafters.dflash.blocks import Blocks, TokenTable
from drafters.dflash.network import Network, attend
from drafters.dflash.shape import KV_CONTEXT, Tables
from drafters.methods.assembly import reader_of
from drafters.train.examples import Example
from quant.transfers import upload


class AnchorSet(NamedTuple):
    """Some of an example's anchors, `[n]`."""

    example: Example
    anchors: torch.Tensor


class Columns(NamedTuple):
    """The tokens `[columns]` that are scored, and the head's `rows` `[columns, hidden]` for them.

    Attributes:
        fixed: the size of the draft vocabulary, which comes first.
        is_masked: `[anchors, 1, columns]`, the columns that a block may not draft.
    """

    ids: torch.Tensor
    rows: torch.Tensor
    fixed: int
    is_masked: torch.Tensor | None = None


class StoredBlocks(Blocks):
    """`scales` `[aux_layers * hidden]` multiply the features, if they are given.

    `pieces` are on the host, which knows their sizes without waiting for a GPU.
    """

    def __init__(
        self,
        network: Network,
        tables: Tables,
        scales: torch.Tensor | None,
        pieces: Sequence[AnchorSet],
        columns: Columns,
    ) -> None:
        self._network, self._tables, self._columns = network, tables, columns
        self.shape, self.fixed_columns = network.shape, columns.fixed
        device, counts = columns.ids.device, [len(piece.anchors) for piece in pieces]
        self.anchors = upload(torch.cat([p.example.tokens[p.anchors] for p in pieces]), device)
        self._heads: dict[tuple[TokenTable, bool], torch.Tensor] = {}
        features = [piece.example.features[: piece.anchors.max()] for piece in pieces]
        joined = torch.cat([upload(own, device) for own in features]).float()
        starts = upload(torch.cat([piece.anchors for piece in pieces]), device).split(counts)
        self._layout = self._kv_layout = network.layout([*map(len, features)], starts, joined.dtype)
        self._reader = reader_of(network)
        if self._reader:
            assert tables.target_kv
            self._target_kv = tables.target_kv(joined).float()
        if self.shape.context == KV_CONTEXT:
            self._layout = network.layout([0] * len(pieces), starts, joined.dtype)
            self._context = joined.new_empty(0, self.shape.hidden)
        else:
            joined = joined.flatten(1)
            self._context = network.context(joined if scales is None else joined * scales)

    @property
    def ids(self) -> torch.Tensor:
        return self._columns.ids.expand(len(self.anchors), self.shape.drafts, -1)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._tables.embedding.rows(tokens).float() * self.shape.embedding_scale

    def blend(self, weights: torch.Tensor) -> torch.Tensor:
        return (weights @ self._rows_of(self.embed)[: self.fixed_columns]).float()

    def layer(self, index: int, x: torch.Tensor) -> torch.Tensor:
        rows = self._read_cache(index, x.flatten(0, 1)) if self._reader else x.flatten(0, 1)
        return self._network.layers[index](rows, self._context, self._layout).view(x.shape)

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        return self._network.norm(x)

    def logits(self, states: torch.Tensor, head: TokenTable | None = None) -> torch.Tensor:
        logits = states @ (self._columns.rows if head is None else self._rows_of(head)).T
        is_masked = self._columns.is_masked
        return logits if is_masked is None else logits.masked_fill(is_masked, -torch.inf)

    def head_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._tables.head.rows(tokens).float()

    def _rows_of(self, table: TokenTable) -> torch.Tensor:
        if (key := (table, torch.is_grad_enabled())) not in self._heads:
            self._heads[key] = table(self._columns.ids)
        return self._heads[key]

    def _read_cache(self, index: int, x: torch.Tensor) -> torch.Tensor:
        assert self._reader
        cross, layout = self._reader.before(index), self._kv_layout
        kv = cross.kv(self._target_kv, layout.angles)
        masks = layout.masks[self.shape.layer_masks[index]]
        keys, values = (part.split(layout.context_sizes) for part in kv)
        queries = cross.queries(x, layout.angles).split(layout.row_sizes)
        per_sequence = zip(queries, keys, values, masks, strict=True)
        outs = [attend(q, k, v, mask=mask[:, : len(k)]) for q, k, v, mask in per_sequence]
        return cross.add(x, torch.cat(outs))
