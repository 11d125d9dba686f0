"""The interface of a draft source."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch


class Request(NamedTuple):
    """A request to draft for one row of the batch.

    Attributes:
        context: the row's prompt and output, without padding. Between rounds it only grows.
        limit: the most tokens that may be drafted, at least 1.
        pick: samples a token from a slot index and the drafter's logits `[vocabulary]`, with the
            noise that the target will use at that position. Tokens sampled any other way are
            seldom accepted. None means draft greedily.
    """

    context: Sequence[int]
    limit: int
    pick: Callable[[int, torch.Tensor], int] | None


class Draft(NamedTuple):
    """`confidences` estimates each token's acceptance rate, given that the earlier ones pass.

    The controller calibrates them, so only their order has to be right.
    """

    tokens: Sequence[int]
    confidences: Sequence[float]


class Drafter(Protocol):
    """A draft source's state for one batch. Its drafts never change the model's output."""

    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Draft]:
        """Drafts for any subset of these rows. The controller may skip rounds and rows."""

    def forget(self, row: int) -> None:
        """Drops the state of a finished sequence, so that its row can be reused."""


@runtime_checkable
class Reader(Protocol):
    """A drafter that also reads the aux hidden states of the target's layers `layer_ids`."""

    layer_ids: tuple[int, ...]

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        """Takes `[tokens, aux_layers, hidden]` of the row's committed tokens from `start` on."""


# Makes a new drafter for each batch.
Source = Callable[[], Drafter]
