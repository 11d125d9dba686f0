"""A trained network as a source of drafts, on the linear kernels."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from drafters.dflash.choosing import Chooser, ContextTokens
from drafters.dflash.network import Network, attend
from drafters.dflash.shape import Sight, Tables
from drafters.dflash.weights import FastMLP, fast_linear, fast_norm
from drafters.interface import Draft, Request
from quant.kernels import RMSNorm, linear, linears, rope_
from quant.weights import Weight

# Even a layer without a window keeps only this many tokens. Drafters are trained on fewer.
MAX_CONTEXT = 4096


class _Layer(NamedTuple):
    sight: Sight
    norm: RMSNorm
    projections: list[Weight]
    query_norm: RMSNorm
    key_norm: RMSNorm
    output: Weight
    mlp: FastMLP


class BlockSource:
    """The weights, which all batches share. They are stored in `dtype`, on the tables' device."""

    def __init__(self, network: Network, tables: Tables, dtype: torch.dtype) -> None:
        self.network_shape, self.tables = network.shape, tables
        self.device = tables.head.data.device
        self.dtype = torch.float32 if self.device.type == "cpu" else dtype
        place = (self.device, dtype)
        self.fuse = fast_linear(network.fc, *place)
        self.context_norm = fast_norm(network.hidden_norm, *place)
        self.final_norm = fast_norm(network.norm, *place)
        self.layers = [_fast_layer(layer, *place) for layer in network.layers]
        self.chooser = Chooser(network, tables, *place)
        self.reach = max(min(s.window or MAX_CONTEXT, MAX_CONTEXT) for s in network.shape.sights)

    def __call__(self) -> "BlockDrafter":
        return BlockDrafter(self)


def _fast_layer(layer: Any, *place: Any) -> _Layer:
    own = layer.self_attn
    return _Layer(
        own.sight,
        fast_norm(layer.input_layernorm, *place),
        [fast_linear(part, *place) for part in (own.q_proj, own.k_proj, own.v_proj)],
        fast_norm(own.q_norm, *place),
        fast_norm(own.k_norm, *place),
        fast_linear(own.o_proj, *place),
        FastMLP.of(layer.mlp, layer.post_attention_layernorm, *place),
    )


class _Row:
    """The drafter has the context before `end`. The last `waiting` of it are still features.

    Only verified tokens come here, so nothing is ever rolled back.
    """

    def __init__(self) -> None:
        self.end = self.waiting = 0
        self.features: list[torch.Tensor] = []
        self.caches: dict[int, list[torch.Tensor]] = {}
        self.tokens = ContextTokens()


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
        source, shape, rows = (
            self._source,
            self._source.network_shape,
            [self._rows[k] for k in keys],
        )
        features = torch.cat([part for row in rows for part in row.features]).flatten(1)
        context = _normed(linear(features.to(source.dtype), source.fuse), source.context_norm)
        tokens = [
            t for anchor in anchors for t in (anchor, *[shape.mask_token] * (shape.block - 1))
        ]
        x = source.chooser.embed(tokens)
        # As in the network, all contexts come first and then all blocks.
        positions = [at for row in rows for at in range(row.end - row.waiting, row.end)]
        positions += [row.end + slot for row in rows for slot in range(shape.block)]
        cos, sin = shape.angles(torch.tensor(positions, device=source.device), source.dtype)
        sizes = [row.waiting for row in rows] + [shape.block] * len(rows)

        for index, layer in enumerate(source.layers):
            both = torch.cat((context, _normed(x, layer.norm)))
            q, k, v = (p.view(len(both), -1, shape.dim) for p in linears(both, layer.projections))
            rope_(q, cos, sin, layer.query_norm)
            rope_(k, cos, sin, layer.key_norm)
            queries, *sides = (part.split(sizes) for part in (q, k, v))
            outs = []
            for own, row in enumerate(rows):
                block, kept = len(rows) + own, row.caches.get(index, [k[:0], v[:0]])
                seen = min(layer.sight.window or source.reach, source.reach) - 1 + shape.block
                joined = [
                    torch.cat((old, side[own], side[block]))[-seen:]
                    for old, side in zip(kept, sides, strict=True)
                ]
                row.caches[index] = [side[: -shape.block] for side in joined]
                mask = _mask(layer.sight, shape.block, seen, source.device)[:, -len(joined[0]) :]
                outs.append(attend(queries[block], *joined, mask=mask))
            x = linear(torch.cat(outs) if len(outs) > 1 else outs[0], layer.output, x)
            x = layer.mlp.add_to(x, x)
        for row in rows:
            row.features, row.waiting = [], 0
        return _normed(x, source.final_norm).view(len(rows), shape.block, -1)[:, -shape.drafts :]


def _normed(x: torch.Tensor, norm: RMSNorm) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


@functools.cache
def _mask(sight: Sight, block: int, keys: int, device: torch.device) -> torch.Tensor:
    """`[block, keys]`, where the block's own keys are the last."""
    positions = torch.arange(keys, device=device)
    return sight.allows(positions[-block:, None] - positions)
