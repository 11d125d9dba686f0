"""A trained network as a source of drafts, on the linear kernels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from drafters.dflash.choosing import Chooser, ContextTokens
from drafters.dflash.network import Network
from drafters.dflash.shape import Shape, Tables
from drafters.dflash.weights import FastMLP, fast_linear, fast_norm
from drafters.interface import Draft, Request
from drafters.kernels.block_layer import BlockLayer, Row, block_layer
from quant.kernels import RMSNorm, linear
from quant.kernels.decoder import Decoder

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
        place = (self.device, dtype)
        self.fuse = fast_linear(network.fc, *place)
        self.final_norm = fast_norm(network.norm, *place)
        self.chooser = Chooser(network, tables, *place)
        norm = fast_norm(network.hidden_norm, *place)
        self.layers = [_fast_layer(own, norm, network.shape, *place) for own in network.layers]
        self.reach = max(layer.window for layer in self.layers)

    def __call__(self) -> "BlockDrafter":
        return BlockDrafter(self)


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


class _Row:
    """The drafter has the context before `end`. The last `waiting` of it are still features.

    Only verified tokens come here, so nothing is ever rolled back.
    """

    def __init__(self) -> None:
        self.end = self.waiting = 0
        self.features: list[torch.Tensor] = []
        self.tokens = ContextTokens()
        self._stored, self._sides = 0, torch.empty(0, 0)

    def take_room(self, source: BlockSource) -> Sequence[torch.Tensor]:
        """Each layer's keys and values in turn, up to the end of the waiting tokens and a block."""
        shape = source.network_shape
        if self._stored + self.waiting + shape.block > self._sides.shape[1]:
            kept = min(self._stored, source.reach)
            room = kept + self.waiting + shape.block + SLACK
            size = (2 * len(source.layers), room, shape.kv_heads, shape.dim)
            moved = torch.empty(size, dtype=source.dtype, device=source.device)
            if kept:
                moved[:, :kept] = self._sides[:, self._stored - kept : self._stored]
            self._stored, self._sides = kept, moved
        self._stored += self.waiting
        return self._sides[:, : self._stored + shape.block].unbind()


class BlockDrafter:
    def __init__(self, source: BlockSource) -> None:
        self._source, self.layer_ids = source, source.network_shape.layer_ids
        self._rows: defaultdict[int, _Row] = defaultdict(_Row)

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Only keeps `features` `[tokens, taps, hidden]`, since no draft may be asked for."""
        state, reach = self._rows[row], self._source.reach
        if start != state.end:
            state = self._rows[row] = _Row()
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
        rows = [self._rows[row] for row in ready]
        states = self.final_states(list(ready), [request.context[-1] for request in ready.values()])
        drafts = self._source.chooser.choose(states, [*ready.values()], [r.tokens for r in rows])
        return dict(zip(ready, drafts, strict=True))

    def final_states(self, keys: Sequence[int], anchors: Sequence[int]) -> torch.Tensor:
        """`Network.forward` for one block of each of these rows: `[rows, drafts, hidden]`."""
        source, rows = self._source, [self._rows[key] for key in keys]
        shape, norm = source.network_shape, source.final_norm
        features = torch.cat([part for row in rows for part in row.features]).flatten(1)
        context = linear(features.to(source.dtype), source.fuse)
        masks = [shape.mask_token] * (shape.block - 1)
        x = source.chooser.embed([token for anchor in anchors for token in (anchor, *masks)])
        # As in the network, all contexts come first and then all blocks.
        positions = [at for row in rows for at in range(row.end - row.waiting, row.end)]
        positions += [row.end + slot for row in rows for slot in range(shape.block)]
        cos, sin = shape.angles(torch.tensor(positions, device=source.device), source.dtype)
        rooms = [(row.take_room(source), row.waiting) for row in rows]
        for index, layer in enumerate(source.layers):
            own = [Row(sides[2 * index], sides[2 * index + 1], fresh) for sides, fresh in rooms]
            x = block_layer(layer, own, context, x, cos, sin)
        for row in rows:
            row.features, row.waiting = [], 0
        x = F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return x.view(len(rows), shape.block, -1)[:, -shape.drafts :]
