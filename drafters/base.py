"""What a source of drafts is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch


class Request(NamedTuple):
    """One row's need for a draft.

    Attributes:
        context: the row's prompt and output, without padding. Between rounds it only grows.
        limit: the most tokens that may be drafted, at least 1.
        pick: turns a slot and the drafter's logits `[vocabulary]` into a token, with the noise that
            the target will use there. A drafter that samples should draw with it, or it will seldom
            be accepted. It is None where the likeliest token is the best guess.
    """

    context: Sequence[int]
    limit: int
    pick: Callable[[int, torch.Tensor], int] | None


class Draft(NamedTuple):
    """`confidences` guesses each token's chance, given that the earlier ones are right.

    The controller learns what they are worth, so only their order has to be sound.
    """

    tokens: Sequence[int]
    confidences: Sequence[float]


class Drafter(Protocol):
    """A source's state for one batch. Whatever it proposes, the output stays the same."""

    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        """Drafts for any of these rows. It is not asked in every round, nor for every row."""

    def forget(self, row: int) -> None:
        """The row's sequence has ended, and another may take its place."""


@runtime_checkable
class Reader(Protocol):
    """A drafter that also reads the outputs of the target's layers `layer_ids`."""

    layer_ids: tuple[int, ...]

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Takes `[tokens, aux_layers, hidden]` of the row's committed tokens from `start` on."""


# Makes a new drafter for each batch.
Source = Callable[[], Drafter]
