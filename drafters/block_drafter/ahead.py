"""A block drafter for a host that launches a round before it knows what the last one accepted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from drafters.base import Draft, Request
from drafters.block_drafter.drafting import BlockSource, Workspace, describe, padded, run_eagerly
from drafters.block_drafter.ring import Rings
from drafters.block_drafter.rows import ContextTokens
from quant.transfers import upload

# Without drafts, features wait until there are about this many tokens, and are projected together.
PENDING_TOKENS = 1024


@dataclass
class _Row:
    """`end` is where a prompt's next chunk starts. `stored` is at least the tokens in the ring."""

    ring: int
    end: int | None = None
    stored: int = 0
    tokens: ContextTokens = field(default_factory=ContextTokens)


class _Pass(NamedTuple):
    """The blocks of the rows with `rings`. The tensors' shapes are those of `observe_blocks`."""

    rings: list[int]
    features: torch.Tensor
    positions: torch.Tensor
    accepted: torch.Tensor


class AheadDrafter:
    """The rows' lengths and anchors stay on the device. Only the first `rings` rows get drafts."""

    def __init__(self, source: BlockSource, rings: int) -> None:
        self._source, self.layer_ids = source, source.network_shape.layer_ids
        runner = source.new_runner() if source.new_runner else run_eagerly
        self._workspace, self._most_rings = Workspace(Rings(source), runner), rings
        self._rows: dict[int, _Row] = {}
        self._free = list(range(rings))
        # The position of each ring's first token.
        self._firsts = torch.zeros(rings, dtype=torch.long, device=source.device)
        self._pending: list[_Pass] = []
        self._batch: dict[int, int] = {}
        self._latest = self._lengths = self._firsts

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Stores `features` `[tokens, aux_layers, hidden]` at once, so none is kept."""
        if row in self._rows and self._rows[row].end != start:
            self.forget(row)
        if row not in self._rows and not self._free:
            return
        # A ring's last owner may still have tokens on their way to it.
        self._flush()
        end, features = start + len(features), features[-self._source.max_window :]
        if (state := self._rows.get(row)) is None:
            state = self._rows[row] = _Row(self._free.pop())
        slots, rings = np.arange(len(features)), self.reserve()
        counted = (state.stored + slots) % rings.capacity
        table = np.stack((state.ring * rings.capacity + counted, end - len(features) + slots))
        rings.write(self._source, features, *upload(table, self._source.device))
        state.end, state.stored = end, state.stored + len(features)
        self._firsts[state.ring].fill_(end - state.stored)

    def begin_round(self, rows: Sequence[int], latest: torch.Tensor, lengths: torch.Tensor) -> None:
        """Takes each row's uncached token and its position, both `[rows]`, before `propose`."""
        self._batch = {row: at for at, row in enumerate(rows)}
        self._latest, self._lengths = latest, lengths
        # A row that found no ring for its prompt goes on from what it writes next.
        if new := [row for row in rows if row not in self._rows][: len(self._free)]:
            self._flush()
            self._rows |= {row: _Row(self._free.pop()) for row in new}
            table = [[self._rows[row].ring for row in new], [self._batch[row] for row in new]]
            rings, places = upload(table, lengths.device)
            self._firsts.index_copy_(0, rings, lengths[places])

    def observe_blocks(
        self, features: torch.Tensor, positions: torch.Tensor, accepted: torch.Tensor
    ) -> None:
        """Takes the pass that followed `begin_round`, and keeps no view of its `features`.

        Args:
            features: `[rows, width, aux_layers, hidden]`.
            positions: `[rows, width]`.
            accepted: `[rows]`, how many of each block's tokens are committed.
        """
        width = positions.shape[1]
        states = {at: self._rows[row] for row, at in self._batch.items() if row in self._rows}
        if not states:
            return
        if len(states) == len(self._batch):
            parts = [features.clone(), positions, accepted]
        else:
            places = upload(list(states), features.device)
            parts = [x.index_select(0, places) for x in (features, positions, accepted)]
        for state in states.values():
            state.end, state.stored = None, state.stored + width
        # Two tokens of one write must not share a cell.
        if width + sum(p.positions.shape[1] for p in self._pending) > self.reserve().capacity:
            self._flush()
        self._pending.append(_Pass([state.ring for state in states.values()], *parts))
        if sum(p.positions.numel() for p in self._pending) >= PENDING_TOKENS:
            self._flush()

    def forget(self, row: int) -> None:
        if state := self._rows.pop(row, None):
            self._free.append(state.ring)

    @torch.inference_mode()
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        """The contexts may lack their latest tokens."""
        ready = {
            row: request
            for row, request in requests.items()
            if row in self._rows and self._rows[row].stored
        }
        if not ready:
            return {}
        self._flush()
        for row, request in ready.items():
            self._source.chooser.catch_up(self._rows[row].tokens, request.context)
        rows = padded(list(ready))
        states = [self._rows[row] for row in rows]
        heads = [[self._batch[row], 0, self._rows[row].ring, 0] for row in rows]
        sent = describe(self._source, heads, [state.tokens for state in states])
        places, rings = sent[:, 0], sent[:, 2]
        lengths = self._lengths[places]
        known = (self._latest[places], lengths, rings, lengths - self._firsts[rings])
        described = torch.cat((torch.stack(known, 1), sent[:, 4:]), 1)
        longest = max(state.stored for state in states)
        return self._workspace.draft(self._source, ready, described, longest)

    def reserve(self) -> Rings:
        """The rings are made at first use, so that a drafter which this one replaces can go."""
        if not len(rings := self._workspace.rings):
            with torch.inference_mode(False):
                rings.grow(self._most_rings)
        return rings

    def _flush(self) -> None:
        if not self._pending:
            return
        rings, passes, self._pending = self.reserve(), self._pending, []
        widths = np.array([p.positions.shape[1] for p in passes for _ in p.rings])
        blocks = np.arange(len(widths)).repeat(widths)
        slots = np.arange(len(blocks)) - (widths.cumsum() - widths)[blocks]
        owners = np.array([ring for p in passes for ring in p.rings])[blocks]
        block, slot, ring = upload(np.stack((blocks, slots, owners)), self._source.device)
        features = _joined([p.features.flatten(0, 1) for p in passes])
        positions = _joined([p.positions.flatten() for p in passes])
        cells = ring * rings.capacity + (positions - self._firsts[ring]) % rings.capacity
        is_rejected = slot >= _joined([p.accepted for p in passes])[block]
        cells.masked_fill_(is_rejected, rings.kv.shape[1] - 1)
        rings.write(self._source, features, cells, positions)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
