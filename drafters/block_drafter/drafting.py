"""A trained network as a source of drafts, on the linear kernels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from drafters.base import Draft, Request
from drafters.block_drafter.choosing import method_drafts
from drafters.block_drafter.live import LiveBlocks
from drafters.block_drafter.network import FastNetwork, RowState


class BlockSource(FastNetwork):
    """Makes a drafter for each batch. They all share its weights."""

    def __call__(self) -> "BlockDrafter":
        return BlockDrafter(self)


class BlockDrafter:
    def __init__(self, source: BlockSource) -> None:
        self._source, self.layer_ids = source, source.network_shape.layer_ids
        self._rows: defaultdict[int, RowState] = defaultdict(RowState)

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Only keeps `features` `[tokens, aux_layers, hidden]`, since no draft may be asked for."""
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
