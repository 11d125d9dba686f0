"""What a method adds to the backbone: how it learns, and how it drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import nn

from drafters.dflash.blocks import Blocks
from drafters.dflash.shape import Shape, Tables


class Guess(NamedTuple):
    """`tokens` `[n, drafts]`, and the `logits` `[n, drafts, any]` that they were chosen by."""

    tokens: torch.Tensor
    logits: torch.Tensor
    places: torch.Tensor

    def confidences(self) -> torch.Tensor:
        """`[n, drafts]`."""
        return self.logits.softmax(2).gather(2, self.places[..., None])[..., 0].nan_to_num()


# Takes logits and their tokens, both `[n, slots, any]`, and the number of the first slot. It gives
# the chosen places `[n, slots]`. When it samples, it uses the target's noise for each position,
# which `drafters.verify` allows in any pass and any number of times.
Choose = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]


def likeliest(logits: torch.Tensor, ids: torch.Tensor, first: int) -> torch.Tensor:
    """The greedy `Choose`."""
    # On a CPU, NumPy's argmax is nine times as fast as torch's.
    is_plain = logits.is_cpu and logits.dtype is torch.float32
    return torch.from_numpy(logits.detach().numpy().argmax(2)) if is_plain else logits.argmax(2)


def guess(blocks: Blocks, logits: torch.Tensor, choose: Choose = likeliest) -> Guess:
    """Chooses all the slots at once, by `logits` `[n, drafts, columns]`."""
    places = choose(logits, blocks.ids, 0)
    return Guess(blocks.ids.gather(2, places[..., None])[..., 0], logits, places)


class LossInputs(Protocol):
    """The truth about some blocks, in one step of training.

    Attributes:
        tokens: `[n, drafts]`, those after each anchor.
        labels: `[n, drafts]`, their columns, or -1 past the answer's end.
        progress: the share of the training that is done.
    """

    tokens: torch.Tensor
    labels: torch.Tensor
    step: int
    progress: float

    def loss(self, logits: torch.Tensor, among: torch.Tensor | None = None) -> torch.Tensor:
        """The run's loss of `logits` `[n, drafts, columns]`, or of the columns `among` alone."""

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Weighs `losses` `[n, drafts]` by their slots."""

    def uniform(self, *size: int) -> torch.Tensor:
        """Draws that depend on the seed and the step alone."""

    def normal(self, *size: int) -> torch.Tensor:
        """As `uniform`."""

    def frozen(self) -> tuple["Method", Blocks]:
        """The drafter as it was at its method's `FREEZES_AT`, on the same blocks."""


class Method(nn.Module, ABC):
    """All methods have the fill-in layout.

    Attributes:
        PREFIX: how its tensors' names begin.
        IS_CAUSAL: whether a slot must not see later ones, must see them, or None for either.
        PASSES, MAX_PASSES: the default of `--passes` and its limit, which is 0 if it has no choice.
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
        """Unless it is fresh, its tensors hold those of an earlier training."""

    def end_training(self) -> None:
        """Leaves only the tensors that are stored."""

    @abstractmethod
    def loss(self, blocks: Blocks, inputs: LossInputs) -> torch.Tensor: ...

    @abstractmethod
    def draft(self, blocks: Blocks, choose: Choose) -> list[Guess]:
        """The guess of each pass. The last is verified."""
