"""The interface of a drafting method: its training loss, and how it drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import nn

from drafters.base import largest
from drafters.dflash.blocks import Blocks, DraftColumns
from drafters.dflash.shape import Shape, Tables


class Guess(NamedTuple):
    """One pass's `tokens` `[n, drafts]`, chosen at `columns` of `logits` `[n, drafts, any]`.

    `ids`, shaped as `logits`, are the columns' tokens.
    """

    tokens: torch.Tensor
    logits: torch.Tensor
    columns: torch.Tensor
    ids: torch.Tensor

    def confidences(self) -> torch.Tensor:
        """`[n, drafts]`."""
        return self.logits.softmax(2).gather(2, self.columns[..., None])[..., 0].nan_to_num()


# Takes logits and their token ids, both `[n, slots, any]`, and the first slot's index. Returns the
# chosen columns `[n, slots]`. When it samples, it uses the target's noise for each position, which
# `drafters.verify` allows in any pass and any number of times.
Choose = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]


def greedy(logits: torch.Tensor, ids: torch.Tensor, first: int) -> torch.Tensor:
    """The greedy `Choose`."""
    return largest(logits)


def guess(blocks: DraftColumns, logits: torch.Tensor, choose: Choose = greedy) -> Guess:
    """Chooses all the slots at once, by `logits` `[n, drafts, columns]`."""
    columns = choose(logits, blocks.ids, 0)
    return Guess(blocks.ids.gather(2, columns[..., None])[..., 0], logits, columns, blocks.ids)


def has_settled(tokens: torch.Tensor, before: torch.Tensor) -> bool:
    """Whether to stop early, for `[n, slots]`. A GPU runs every pass rather than wait to know."""
    return tokens.is_cpu and torch.equal(tokens, before)


class LossInputs(Protocol):
    """The targets and helpers that a method's loss needs in one training step.

    Attributes:
        tokens: `[n, drafts]`, the true tokens after each anchor.
        labels: `[n, drafts]`, their columns, or -1 past the answer's end.
        progress: the share of the training that is done.
    """

    tokens: torch.Tensor
    labels: torch.Tensor
    step: int
    progress: float

    def loss(self, logits: torch.Tensor, among: torch.Tensor | None = None) -> torch.Tensor:
        """The run's loss of `logits` `[n, drafts, columns]`, or of only the columns `among`."""

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """The mean of `losses` `[n, drafts]`, with later slots weighted less."""

    def uniform(self, *size: int) -> torch.Tensor:
        """Uniform random numbers that depend only on the seed and the step."""

    def normal(self, *size: int) -> torch.Tensor:
        """As `uniform`, from a standard normal."""

    def frozen(self) -> tuple["Method", Blocks]:
        """The drafter as it was at its method's `FREEZES_AT`, on the same blocks."""


class Method(nn.Module, ABC):
    """Every method uses the fill-in layout: slot k drafts its own token, not the next.

    Attributes:
        PREFIX: the prefix of its tensor names.
        IS_CAUSAL: whether attention in a block must be causal or bidirectional. None allows both.
        PASSES, MAX_PASSES: the default of `--passes` and its limit, which is 0 if it is fixed.
    """

    PREFIX: ClassVar[str]
    IS_CAUSAL: ClassVar[bool | None] = None
    PASSES: ClassVar[int] = 1
    MAX_PASSES: ClassVar[int] = 0
    FREEZES_AT: ClassVar[float | None] = None

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        assert shape.method
        self.settings = shape.method

    def begin_training(self, tables: Tables, is_fresh: bool) -> None:
        """`is_fresh` is false if its weights were loaded from an earlier training run."""

    def end_training(self) -> None:
        """Drops the tensors that are not saved."""

    @abstractmethod
    def loss(self, blocks: Blocks, inputs: LossInputs) -> torch.Tensor: ...

    @abstractmethod
    def draft(self, blocks: Blocks, choose: Choose) -> list[Guess]:
        """The guess of each pass. The last is verified.

        On a GPU it runs in a CUDA graph, so it must neither read a value nor copy from the host,
        except in `blocks.once`.
        """
