"""The draft source that runs a trained block drafter."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from drafters.base import RANKS, DeviceDrafts, Noise, Proposal, Request
from drafters.block_drafter.batch_blocks import BatchBlocks
from drafters.block_drafter.choosing import ranked_tokens
from drafters.block_drafter.live import LiveBlocks
from drafters.block_drafter.network import FastNetwork
from drafters.block_drafter.ring import Rings
from drafters.block_drafter.row_blocks import RowBlocks
from drafters.block_drafter.rows import ContextTokens, RowState, copy_borrowed
from drafters.kernels.markov import MarkovTree
from drafters.methods.base import greedy
from quant import native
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

    def draft(
        self,
        source: FastNetwork,
        requests: Mapping[int, Request],
        described: torch.Tensor,
        longest: int,
        noise: Noise | None = None,
        ranks: int = 1,
    ) -> DeviceDrafts:
        """`described` is the `rows` of `BatchBlocks`. None has stored over `longest` tokens."""
        rings = self.rings
        keys = min(_bucket(longest + source.network_shape.block, MIN_KEYS), rings.capacity)

        def draft(rows: torch.Tensor, draws: torch.Tensor | None = None) -> Tensors:
            own = noise._replace(draws=draws) if noise and draws is not None else None
            return _ranked_drafts(source, BatchBlocks(source, rings, rows, keys), own, ranks)

        inputs = [described, *([noise.draws] if noise else [])]
        outputs = self.run((keys, ranks, noise and noise.temperature), draft, inputs)
        return DeviceDrafts(_limits(requests), *(part[: len(requests)] for part in outputs))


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
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
        ready = {
            row: request
            for row, request in requests.items()
            if self._rows[row].pending and self._rows[row].end == len(request.context) - 1
        }
        for row, request in ready.items():
            self._source.chooser.catch_up(self._rows[row].tokens, request.context)
        return self._draft(ready) if ready else {}

    @abstractmethod
    def _draft(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]: ...


class RowDrafter(BlockDrafter):
    """For a CPU, where padding costs time and stopping early saves it."""

    def blocks(self, keys: Sequence[int], anchors: Sequence[int]) -> RowBlocks:
        return RowBlocks(self._source, [self._rows[key] for key in keys], anchors)

    def _draft(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
        source, batch = self._source, list(requests.values())
        blocks = self.blocks(list(requests), [request.context[-1] for request in batch])
        if source.method or not (markov := source.chooser.markov) or native.wants_reference():
            noise = Noise.of(batch, blocks.shape.drafts, source.device)
            return DeviceDrafts(_limits(requests), *_ranked_drafts(source, blocks, noise, RANKS))
        trees = {}
        for (row, request), states in zip(requests.items(), blocks.final_states(), strict=True):
            extra = self._rows[row].tokens
            trees[row] = MarkovTree(markov, states, request, extra.tensor, extra.rows)
        return trees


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
                        "so the others draft without it"
                    )
                return
            taken = set(self._rings.values())
            self._rings[row] = next(ring for ring in itertools.count() if ring not in taken)
        super().observe(row, start, features)

    def forget(self, row: int) -> None:
        self._rings.pop(row, None)
        super().forget(row)

    def _draft(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
        source, shape, rings = self._source, self._source.network_shape, self._workspace.rings
        if (needed := max(self._rings.values()) + 1) > len(rings):
            # The old graphs hold the old buffer's address.
            self._workspace.run = source.new_runner() if source.new_runner else run_eagerly
            rings.grow(min(_bucket(needed), self._most_rows))
        rings.store(source, {self._rings[row]: self._rows[row] for row in requests})
        rows = padded(list(requests))
        states = [self._rows[row] for row in rows]
        heads = [
            [requests[row].context[-1], state.end, self._rings[row], state.stored]
            for row, state in zip(rows, states, strict=True)
        ]
        described = describe(source, heads, [state.tokens for state in states])
        noise = Noise.of([requests[row] for row in rows], shape.drafts, source.device)
        longest = max(state.stored for state in states)
        return self._workspace.draft(source, requests, described, longest, noise, RANKS)


def _ranked_drafts(
    source: FastNetwork, blocks: LiveBlocks, noise: Noise | None, ranks: int
) -> list[torch.Tensor]:
    """Tokens and confidences `[rows, drafts, ranks]`."""
    if not source.method:
        return source.chooser.chain(blocks, blocks.final_states(), noise, ranks)
    last = source.method.draft(blocks, noise.choose if noise else greedy)[-1]
    return ranked_tokens(last, noise, ranks)


def padded(rows: list[int]) -> list[int]:
    """Padding repeats a row, and so writes what that row writes."""
    return rows + rows[:1] * (_bucket(len(rows)) - len(rows))


def describe(
    source: FastNetwork, heads: Sequence[Sequence[int]], extras: Sequence[ContextTokens]
) -> torch.Tensor:
    """The `rows` of `BatchBlocks`, from each row's first four numbers and its context tokens."""
    most = max(len(extra.ids) for extra in extras)
    columns = _bucket(most, MIN_CONTEXT_TOKENS) if source.chooser.grows else 0
    table = np.full((len(heads), 4 + columns), -1, np.int64)
    for line, head, extra in zip(table, heads, extras, strict=True):
        line[: 4 + len(extra.ids)] = [*head, *extra.ids]
    return upload(table, source.device)


def _limits(requests: Mapping[int, Request]) -> dict[int, int]:
    return {row: request.limit for row, request in requests.items()}


def _bucket(count: int, least: int = 1) -> int:
    return 1 << (max(count, least) - 1).bit_length()


def _budget(device: torch.device) -> int:
    if device.type != "cuda":
        return MAX_SPARE_BYTES
    return int(MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)
