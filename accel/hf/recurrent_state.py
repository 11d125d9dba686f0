"""Each sequence's state in a hybrid's linear-attention, Mamba or convolution layers."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.probe.anatomy import STATE_FIELDS, states_of

# Runs a recurrent layer again on a number of a block's first tokens, from a state.
Replay = Callable[[Any, int], Any]


@dataclass(frozen=True)
class SequenceState:
    """Immutable, so beams share it, and a pass that fails changes nothing.

    Attributes:
        layers: transformers' cache layers with a batch of one, by the recurrent module's name.
        before, replays: the state before the last block, and that block, for a rollback.
    """

    length: int = 0
    layers: Mapping[str, Any] = field(default_factory=dict)
    before: "SequenceState | None" = None
    replays: Mapping[str, Replay] = field(default_factory=dict)

    def can_truncate(self, length: int) -> bool:
        return length in (0, self.length) or (
            self.before is not None and length >= self.before.length
        )

    def truncated(self, length: int) -> "SequenceState":
        """A state cannot forget a token, so the block's first tokens run again."""
        if length in (0, self.length):
            return self if length else SequenceState()
        assert self.before
        if not (kept := length - self.before.length):
            return self.before
        layers = {
            name: run(self.before.layers.get(name), kept) for name, run in self.replays.items()
        }
        return SequenceState(length, layers, self.before, self.replays)


class RecurrentStates:
    """A forward pass is `begin`, a `put` for each layer and sequence that ran, and `commit`."""

    def __init__(self) -> None:
        self.sequences: list[SequenceState] = []
        self._pending: dict[int, tuple[dict[str, Any], dict[str, Replay]]] = {}

    @property
    def nbytes(self) -> int:
        held = (x for state in self.sequences for x in (state, state.before) if x)
        tensors = (x for state in held for layer in state.layers.values() for x in states_of(layer))
        return sum({(s := x.untyped_storage()).data_ptr(): s.nbytes() for x in tensors}.values())

    def begin(self, sequences: int) -> None:
        self.sequences, self._pending = self.sequences or [SequenceState()] * sequences, {}

    def put(self, sequence: int, name: str, layer: Any, replay: Replay | None) -> None:
        layers, replays = self._pending.setdefault(sequence, ({}, {}))
        layers[name] = layer
        if replay:
            replays[name] = replay

    def commit(self, lengths: Sequence[int]) -> None:
        for sequence, (layers, replays) in self._pending.items():
            old = self.sequences[sequence]
            before = SequenceState(old.length, old.layers) if replays else None
            self.sequences[sequence] = SequenceState(lengths[sequence], layers, before, replays)
        self._pending = {}

    def forget_blocks(self) -> None:
        """Frees what a rollback would need."""
        self.sequences = [SequenceState(state.length, state.layers) for state in self.sequences]


def joined(layers: Sequence[Any]) -> Any:
    """A copy of these cache layers as one batch, which a stock module may update in place."""
    batch = copy.copy(layers[0])
    for name, value in vars(layers[0]).items():
        if name in STATE_FIELDS:
            value = _mapped(lambda *rows: torch.cat(rows), *(vars(layer)[name] for layer in layers))
        elif isinstance(value, torch.Tensor | dict):
            value = value.clone() if isinstance(value, torch.Tensor) else dict(value)
        vars(batch)[name] = value
    return batch


def row_of(batch: Any, row: int) -> Any:
    layer = copy.copy(batch)
    for name in STATE_FIELDS:
        vars(layer)[name] = _mapped(lambda state: state[row : row + 1], vars(batch)[name])
    return layer


def with_states(layer: Any, states: Iterator[torch.Tensor]) -> Any:
    """A copy of a cache layer with these in place of its `states_of`."""
    layer = copy.copy(layer)
    for name in STATE_FIELDS:
        vars(layer)[name] = _mapped(lambda _: next(states), vars(layer)[name])
    return layer


def _mapped(change: Callable[..., torch.Tensor], *held: dict[int, Any]) -> dict[int, Any]:
    states = ((key, [layer[key] for layer in held]) for key in held[0])
    return {key: None if rows[0] is None else change(*rows) for key, rows in states}
