"""Takes a policy's notes on the tokens of one pass."""

from collections.abc import Sequence

import torch

from kvcache.eviction.policy import Policy, Tokens
from kvcache.layer import LayerSpec


def evicting_layers(specs: Sequence[LayerSpec]) -> list[int]:
    """A sliding-window layer is bounded already, and needs its tokens in order."""
    return [index for index, spec in enumerate(specs) if spec.window is None]


class ScoreBuffer:
    """Layers go by their index in the model, and those that evict nothing are ignored.

    Args:
        notes: float32 `[layers, heads, tokens, feature_size]`, to be filled.
        is_deferred: whether all layers are noted together at the end. For a few tokens that takes
            far fewer calls; for many it would take too much memory.
    """

    def __init__(
        self, policy: Policy, specs: Sequence[LayerSpec], notes: torch.Tensor, is_deferred: bool
    ) -> None:
        self._policy, self._notes, self._is_deferred = policy, notes, is_deferred
        self._places = {index: place for place, index in enumerate(evicting_layers(specs))}
        self._row = (specs[0].heads, specs[0].dim)
        self._features: torch.Tensor | None = None

    def width(self, hidden: int) -> int:
        return hidden + 2 * self._row[0] * self._row[1]

    def features(self, index: int, hidden: int) -> torch.Tensor | None:
        """In a deferred pass, the `features` for `kernels.decode_layer` to fill."""
        if index not in self._places:
            return None
        if self._features is None:
            layers, _, tokens, _ = self._notes.shape
            self._features = self._notes.new_empty(layers, tokens, self.width(hidden))
        return self._features[self._places[index]]

    def add(
        self, index: int, hidden: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        """One layer's `Tokens`, without their first axis."""
        if (place := self._places.get(index)) is None:
            return
        if self._is_deferred:
            parts = [part.flatten(1).float() for part in (hidden, keys, values)]
            torch.cat(parts, 1, out=self.features(index, hidden.shape[1]))
        else:
            own = slice(place, place + 1)
            tokens = Tokens(*(part[None].float() for part in (hidden, keys, values)))
            self._notes[own] = self._policy.note(tokens, own)

    def close(self) -> torch.Tensor:
        """The `notes`."""
        if self._features is None:
            return self._notes
        return self._policy.note(Tokens(*self.split(self._features)))

    def split(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The hidden states, keys and values in `features` `[..., width]`."""
        row = self._row[0] * self._row[1]
        hidden, keys, values = features.split((features.shape[-1] - 2 * row, row, row), -1)
        return hidden, keys.unflatten(-1, self._row), values.unflatten(-1, self._row)
