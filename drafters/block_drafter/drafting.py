"""The draft source that runs a trained block drafter."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from drafters.base import DeviceDrafts, Draft, Noise, Request
from drafters.block_drafter.batch_blocks import BatchBlocks
from drafters.block_drafter.network import FastNetwork
from drafters.block_drafter.ring import Rings
from drafters.block_drafter.row_blocks import RowBlocks
from drafters.block_drafter.rows import RowState, copy_borrowed
from drafters.methods.base import greedy
from quant.transfers import upload

# A row that is not drafted copies its features after this many passes, and so frees the others'.
MAX_BORROWED = 16
# The least padded sizes. Larger ones are powers of two.
MIN_KEYS, MIN_CONTEXT_TOKENS = 256, 128
# The share of a GPU's memory that a batch's K and V may take. Further rows get no draft.
MEMORY_SHARE = 1 / 16
# A workspace up to this size is kept for the next batch, with its graphs.
MAX_SPARE_BYTES = 1 << 30

Tensors = Sequence[torch.Tensor]
# Calls a function on tensors, or replays a graph of an earlier call with the same key and shapes.
Runner = Callable[[Hashable, Callable[..., Tensors], Tensors], Tensors]


def run_eagerly(key: Hashable, function: Callable[..., Tensors], inputs: Tensors) -> Tensors:
    return function(*inputs)


@dataclass
class Workspace:
    rings: Rings
    run: Runner = run_eagerly


class BlockSource(FastNetwork):
    """Makes a drafter for each batch. They all share its weights.

    Attributes:
        new_runner: a host that has CUDA graphs sets it.
        warn: how the host tells its user of a slower fallback.
    """

    new_runner: Callable[[], Runner] | None = None
    warn: Callable[[str], None] | None = None
    _spare: Workspace | None = None

    def __call__(self) -> "BlockDrafter":
        if self.device.type == "cpu":
            return RowDrafter(self)
        # In one step, since two threads must not take the same.
        workspace = vars(self).pop("_spare", None) or Workspace(Rings(self))
        drafter = BatchDrafter(self, workspace)
        weakref.finalize(drafter, self._take_back, workspace)
        return drafter

    def _take_back(self, workspace: Workspace) -> None:
        if workspace.rings.kv.nbytes <= MAX_SPARE_BYTES:
            self._spare = workspace


class BlockDrafter(ABC):
    def __init__(self, source: BlockSource) -> None:
        self._source, self.layer_ids = source, source.network_shape.layer_ids
        self._rows: defaultdict[int, RowState] = defaultdict(RowState)

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Only buffers `features` `[tokens, aux_layers, hidden]`: the row may never be drafted."""
        if start != (state := self._rows[row]).end:
            state = self._rows[row] = RowState()
        state.end = start + len(features)
        state.add(features, self._source.max_window)
        if state.borrowed > MAX_BORROWED:
            copy_borrowed(self._rows.values())

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)

    @torch.inference_mode()
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        ready = {
            row: request
            for row, request in requests.items()
            if self._rows[row].pending and self._rows[row].end == len(request.context) - 1
        }
        for row, request in ready.items():
            self._source.chooser.catch_up(self._rows[row].tokens, request.context)
        return self._draft(ready) if ready else {}

    @abstractmethod
    def _draft(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]: ...


class RowDrafter(BlockDrafter):
    """For a CPU, where padding costs time and stopping early saves it."""

    def blocks(self, keys: Sequence[int], anchors: Sequence[int]) -> RowBlocks:
        return RowBlocks(self._source, [self._rows[key] for key in keys], anchors)

    def _draft(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        source, batch = self._source, list(requests.values())
        blocks = self.blocks(list(requests), [request.context[-1] for request in batch])
        noise = Noise.of(batch, blocks.shape.drafts, source.device)
        choose = noise.choose if noise else greedy
        if source.method:
            last = source.method.draft(blocks, choose)[-1]
            return DeviceDrafts(_limits(requests), last.tokens, last.confidences())
        extras = [self._rows[row].tokens for row in requests]
        drafts = source.chooser.drafts(blocks, blocks.final_states(), choose, batch, extras)
        return dict(zip(requests, drafts, strict=True))


class BatchDrafter(BlockDrafter):
    """For a GPU. It never waits for the device, and its launches do not depend on the rows."""

    def __init__(self, source: BlockSource, workspace: Workspace) -> None:
        super().__init__(source)
        self._workspace, self._rings = workspace, dict[int, int]()
        self._most_rows = max(1, _budget(source.device) // workspace.rings.ring_bytes)

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        if row not in self._rings:
            if len(self._rings) == self._most_rows:
                if self._source.warn:
                    self._source.warn(
                        f"the drafter's K and V have room for {self._most_rows} sequences, "
                        "so the others draft by lookup alone"
                    )
                return
            taken = set(self._rings.values())
            self._rings[row] = next(ring for ring in itertools.count() if ring not in taken)
        super().observe(row, start, features)

    def forget(self, row: int) -> None:
        self._rings.pop(row, None)
        super().forget(row)

    def _draft(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        source, shape, rings = self._source, self._source.network_shape, self._workspace.rings
        if (needed := max(self._rings.values()) + 1) > len(rings):
            # The old graphs hold the old buffer's address.
            self._workspace.run = source.new_runner() if source.new_runner else run_eagerly
            rings.grow(min(_bucket(needed), self._most_rows))
        rings.store(source, {self._rings[row]: self._rows[row] for row in requests})
        # Padding repeats a row, and so writes what that row writes.
        rows = [*requests, *[next(iter(requests))] * (_bucket(len(requests)) - len(requests))]
        longest = max(self._rows[row].stored for row in requests) + shape.block
        keys = min(_bucket(longest, MIN_KEYS), rings.capacity)
        noise = Noise.of([requests[row] for row in rows], shape.drafts, source.device)

        def draft(described: torch.Tensor, draws: torch.Tensor | None = None) -> Tensors:
            blocks = BatchBlocks(source, rings, described, keys)
            choose = noise._replace(draws=draws).choose if noise and draws is not None else greedy
            if source.method:
                last = source.method.draft(blocks, choose)[-1]
                return last.tokens, last.confidences()
            slots = source.chooser.chain(blocks, blocks.final_states(), choose)
            return [torch.cat(parts, 1) for parts in zip(*slots, strict=True)]

        inputs = [self._described(rows, requests), *([noise.draws] if noise else [])]
        outputs = self._workspace.run((keys, noise and noise.temperature), draft, inputs)
        return DeviceDrafts(_limits(requests), *(part[: len(requests)] for part in outputs))

    def _described(self, rows: Sequence[int], requests: Mapping[int, Request]) -> torch.Tensor:
        """The `rows` of `BatchBlocks`."""
        extras = max(len(self._rows[row].tokens.ids) for row in rows)
        extras = _bucket(extras, MIN_CONTEXT_TOKENS) if self._source.chooser.grows else 0
        table = np.full((len(rows), 4 + extras), -1, np.int64)
        for line, row in zip(table, rows, strict=True):
            state = self._rows[row]
            own = [requests[row].context[-1], state.end, self._rings[row], state.stored]
            line[: 4 + len(state.tokens.ids)] = own + state.tokens.ids
        return upload(table, self._source.device)


def _limits(requests: Mapping[int, Request]) -> dict[int, int]:
    return {row: request.limit for row, request in requests.items()}


def _bucket(count: int, least: int = 1) -> int:
    return 1 << (max(count, least) - 1).bit_length()


def _budget(device: torch.device) -> int:
    if device.type != "cuda":
        return MAX_SPARE_BYTES
    return int(MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)
