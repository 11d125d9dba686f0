"""What a host lends to a model that drafts for itself: its weights, and its cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from drafters.dflash.shape import Angles, Tables
from quant.kernels import RMSNorm
from quant.kernels.decoder import Decoder


class Layers(NamedTuple):
    """The layers of a model like Llama, with its final `norm`.

    Attributes:
        dim: the size of a head.
        angles: gives each layer's for positions `[tokens]`.
    """

    decoders: Sequence[Decoder]
    norm: RMSNorm
    dim: int
    angles: Callable[[torch.Tensor], Sequence[Angles]]


class Target(NamedTuple):
    """`layers` is there for a method that needs them."""

    tables: Tables
    layers: Layers | None = None

    @property
    def device(self) -> torch.device:
        return self.tables.head.data.device


class Pages(Protocol):
    """The cache of some rows, for the tokens that follow. Nothing written here is committed.

    Attributes:
        positions: of each row's latest token, which is the first that the cache lacks.
    """

    positions: Sequence[int]

    def part(self, firsts: Sequence[int], counts: Sequence[int]) -> "Pages":
        """For `counts` new tokens in each row, after `firsts` that have been written."""

    def attend(
        self, layer: int, queries: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention to the history alone, for `queries` `[tokens, query_heads, dim]`.

        Also gives the log of each softmax's denominator, `[tokens, query_heads]`.
        """

    def run(self, layer: int, decoder: Decoder, x: torch.Tensor, angles: Angles) -> torch.Tensor:
        """The layer's output for `x` `[tokens, hidden]`. It writes their K and V."""


# Takes rows, in the order of their requests, and the room to write in each, or None to only read.
# Gives one new token for each row, or None if the host cannot lend its cache now.
OpenPages = Callable[[Sequence[int], Sequence[int] | None], Pages | None]


@runtime_checkable
class Borrower(Protocol):
    """A drafter that uses the target's cache. The host sets `open_pages`."""

    open_pages: OpenPages


def no_pages(rows: Sequence[int], room: Sequence[int] | None) -> None:
    """The `OpenPages` that a borrower starts with."""
