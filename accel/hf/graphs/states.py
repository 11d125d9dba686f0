"""Carries a hybrid's recurrent states into a graph and out of it."""

from collections.abc import Iterable
from typing import Any

import torch

from accel.hf.recurrent_state import RecurrentStates, SequenceState, joined, with_states
from accel.probe.anatomy import states_of


class FixedStates(RecurrentStates):
    """States at fixed addresses, for `sequences` that each get one token."""

    def __init__(self, like: SequenceState, sequences: int) -> None:
        super().__init__()
        for _ in range(sequences):
            layers = {name: joined([layer]) for name, layer in like.layers.items()}
            self.sequences.append(SequenceState(1, layers))

    def read_from(self, states: RecurrentStates) -> None:
        names, real = list(self.sequences[0].layers), states.sequences
        targets, sources = (
            _tensors(state.layers[name] for state in rows for name in names)
            for rows in (self.sequences[: len(real)], real)
        )
        # One launch takes tensors of one dtype.
        for dtype in {x.dtype for x in targets}:
            own, given = ([x for x in xs if x.dtype is dtype] for xs in (targets, sources))
            torch._foreach_copy_(own, given)

    def write_to(self, states: RecurrentStates) -> None:
        """Gives each sequence copies of its new states, which the next replay leaves alone."""
        for sequence, old in enumerate(states.sequences):
            for name, new in self._pending[sequence][0].items():
                copies = (x.clone() for x in states_of(new))
                states.put(sequence, name, with_states(old.layers[name], copies), None)


def _tensors(layers: Iterable[Any]) -> list[torch.Tensor]:
    return [state for layer in layers for state in states_of(layer)]
