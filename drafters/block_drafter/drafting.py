"""The draft source that runs a trained block drafter."""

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
        """Only buffers `features` `[tokens, aux_layers, hidden]`: the row may never be drafted."""
        state, window = self._rows[row], self._source.max_window
        if start != state.end:
            state = self._rows[row] = RowState()
        state.end = start + len(features)
        state.features.append(features[-window:].clone() if len(features) > window else features)
        state.pending += len(state.features[-1])
        while state.pending - len(state.features[0]) >= window:
            state.pending -= len(state.features.pop(0))

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)

    @torch.inference_mode()
    def propose(self, requests: Mapping[int, Request]) -> dict[int, Draft]:
        ready = {
            row: request
            for row, request in requests.items()
            if self._rows[row].pending and self._rows[row].end == len(request.context) - 1
        }
        if not ready:
            return {}
        source, batch = self._source, list(ready.values())
        rows, anchors = [self._rows[row] for row in ready], [r.context[-1] for r in batch]
        extras = [row.tokens for row in rows]
        if source.method:
            source.chooser.catch_up(batch, extras)
            drafts = method_drafts(source.method, LiveBlocks(source, rows, anchors), batch)
        else:
            drafts = source.chooser.choose(self.final_states(list(ready), anchors), batch, extras)
        return dict(zip(ready, drafts, strict=True))

    def final_states(self, keys: Sequence[int], anchors: Sequence[int]) -> torch.Tensor:
        """The final hidden states `[rows, drafts, hidden]` of one block for each row in `keys`."""
        blocks = LiveBlocks(self._source, [self._rows[key] for key in keys], anchors)
        return blocks.states(blocks.masked())[:, -blocks.shape.drafts :]
