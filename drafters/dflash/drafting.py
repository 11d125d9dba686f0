"""A trained network as a source of drafts, on the linear kernels."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from drafters.dflash.blocks import TokenTable
from drafters.dflash.choosing import Chooser, ContextTokens, method_drafts
from drafters.dflash.live import LiveBlocks
from drafters.dflash.network import Network
from drafters.dflash.shape import HYBRID_CONTEXT, KV_CONTEXT, Shape, Tables
from drafters.dflash.weights import FastMLP, fast_linear, fast_module, fast_norm
from drafters.interface import Draft, Request
from drafters.kernels.block_layer import BlockLayer
from drafters.methods import method_of, reader_of
from quant.kernels import RMSNorm
from quant.kernels.decoder import Decoder
from quant.weights import Weight

# Even a layer without a window keeps only this many tokens. Drafters are trained on fewer.
MAX_CONTEXT = 4096
# A row's keys and values get room for this many more tokens whenever they are moved.
SLACK = 128


class BlockSource:
    """The weights, which all batches share. They are stored in `dtype`, on the tables' device."""

    def __init__(self, network: Network, tables: Tables, dtype: torch.dtype) -> None:
        self.network_shape, self.tables = network.shape, tables
        self.device = tables.head.data.device
        self.dtype = torch.float32 if self.device.type == "cpu" else dtype
        place, self._stored_dtype = (self.device, dtype), dtype
        has_taps = network.shape.context != KV_CONTEXT
        self.fuse = fast_linear(network.fc, *place) if has_taps else None
        self.final_norm = fast_norm(network.norm, *place)
        self.chooser = Chooser(network, tables, *place)
        self.method = (method := method_of(network)) and fast_module(method, *place)
        self.reader = (reader := reader_of(network)) and fast_module(reader, *place)
        self.constants: dict[str, object] = {}
        self._cuts: dict[TokenTable, Weight] = {}
        # Without taps, the layers get no context to normalise.
        norm = fast_norm(network.hidden_norm, *place) if has_taps else self.final_norm
        self.layers = [_fast_layer(own, norm, network.shape, *place) for own in network.layers]
        self.reach = max(layer.window for layer in self.layers)

    def __call__(self) -> "BlockDrafter":
        return BlockDrafter(self)

    def cut(self, table: TokenTable) -> Weight:
        """The table's rows for the draft vocabulary."""
        if table not in self._cuts:
            self._cuts[table] = Weight(table(self.chooser.ids).to(self._stored_dtype))
        return self._cuts[table]

    @functools.cached_property
    def blending(self) -> Weight:
        return Weight(self.chooser.embed(self.chooser.ids).T.to(self._stored_dtype))


def _fast_layer(layer: Any, context_norm: RMSNorm, shape: Shape, *place: Any) -> BlockLayer:
    own, mlp = layer.self_attn, FastMLP.of(layer.mlp, layer.post_attention_layernorm, *place)
    first, query_norm, key_norm = (
        fast_norm(norm, *place) for norm in (layer.input_layernorm, own.q_norm, own.k_norm)
    )
    q, k, v, o = (fast_linear(p, *place) for p in (own.q_proj, own.k_proj, own.v_proj, own.o_proj))
    weights = Decoder(
        first,
        query_norm,
        key_norm,
        mlp.norm,
        q,
        k,
        v,
        o,
        mlp.gate,
        mlp.up,
        mlp.down,
        "silu",
        shape.dim**-0.5,
    )
    window = min(own.sight.window or MAX_CONTEXT, MAX_CONTEXT)
    return BlockLayer(weights, context_norm, shape.dim, shape.block, window, own.sight.is_causal)


class RowState:
    """The drafter has the context before `end`. The last `waiting` of it are still features.

    Only verified tokens come here, so nothing is ever rolled back.
    """

    def __init__(self) -> None:
        self.end = self.waiting = 0
        self.features: list[torch.Tensor] = []
        self.tokens = ContextTokens()
        self._stored, self._sides = 0, torch.empty(0, 0)

    def take_room(self, source: BlockSource) -> Sequence[torch.Tensor]:
        """Each layer's keys and values in turn, up to the end of the waiting tokens and a block.

        A hybrid has as many again, for the target's cache. No token waits afterwards.
        """
        shape = source.network_shape
        if self._stored + self.waiting + shape.block > self._sides.shape[1]:
            kept = min(self._stored, source.reach)
            room = kept + self.waiting + shape.block + SLACK
            sides = (4 if shape.context == HYBRID_CONTEXT else 2) * len(source.layers)
            size = (sides, room, shape.kv_heads, shape.dim)
            moved = torch.empty(size, dtype=source.dtype, device=source.device)
            if kept:
                moved[:, :kept] = self._sides[:, self._stored - kept : self._stored]
            self._stored, self._sides = kept, moved
        self._stored += self.waiting
        self.features, self.waiting = [], 0
        return self._sides[:, : self._stored + shape.block].unbind()


class BlockDrafter:
    def __init__(self, source: BlockSource) -> None:
        self._source, self.layer_ids = source, source.network_shape.layer_ids
        self._rows: defaultdict[int, RowState] = defaultdict(RowState)

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Only keeps `features` `[tokens, taps, hidden]`, since no draft may be asked for."""
        state, reach = self._rows[row], self._source.reach
        if start != state.end:
            state = self._rows[row] = RowState()
        state.end = start + len(features)
        state.features.append(features[-reach:].clone() if len(features) > reach else features)
        state.waiting += len(state.features[-1])
        while state.waiting - len(state.features[0]) >= reach:
            state.waiting -= len(state.features.pop(0))

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)

    @torch.inference_mode()
    def propose(self, requests: Mapping[int, Request]) -> dict[int, Draft]:
        ready = {
            row: request
            for row, request in requests.items()
            if self._rows[row].waiting and self._rows[row].end == len(request.context) - 1
        }
        if not ready:
            return {}
        source, asked = self._source, list(ready.values())
        rows, anchors = [self._rows[row] for row in ready], [r.context[-1] for r in asked]
        extras = [row.tokens for row in rows]
        if source.method:
            source.chooser.catch_up(asked, extras)
            drafts = method_drafts(source.method, LiveBlocks(source, rows, anchors), asked)
        else:
            drafts = source.chooser.choose(self.final_states(list(ready), anchors), asked, extras)
        return dict(zip(ready, drafts, strict=True))

    def final_states(self, keys: Sequence[int], anchors: Sequence[int]) -> torch.Tensor:
        """`Network.forward` for one block of each of these rows: `[rows, drafts, hidden]`."""
        blocks = LiveBlocks(self._source, [self._rows[key] for key in keys], anchors)
        return blocks.states(blocks.masked())[:, -blocks.shape.drafts :]
