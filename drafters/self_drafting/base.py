"""The interface of a way of drafting that is trained into a few weights beside the model's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from drafters.base import Source
from drafters.self_drafting.target import Target
from drafters.train.blocks import AnchorSet
from drafters.train.examples import Example
from drafters.train.scoring import Scorer


@dataclass(frozen=True)
class Sizes:
    """A method ignores those that it has no use for.

    Attributes:
        depth: the model's number of layers.
        layer_ids: the layers whose outputs it reads.
        layers, inner: the number and the width of its own MLPs.
        rank: of its Markov head or its LoRA.
        widths: the inputs and outputs of each product in one of the model's layers.
    """

    hidden: int
    vocabulary: int
    depth: int
    drafts: int
    layer_ids: tuple[int, ...] = ()
    layers: int = 0
    inner: int = 0
    rank: int = 0
    passes: int = 1
    widths: tuple[tuple[int, int], ...] = ()


class Objective(Scorer):
    """Trains and judges one `SelfDrafter`.

    Attributes:
        rates: factors on the learning rate, by a parameter's name.
        lora: a `Lora` for each of the model's layers, if the training changes the model.
    """

    def __init__(self, target: Target, drafts: int) -> None:
        super().__init__(target.tables, drafts)
        self.rates: dict[str, float] = {}
        self.lora: Any = None

    @abstractmethod
    def begin(self, examples: Sequence[Example], loss: str, lora_rank: int) -> None:
        """Sets the first weights. Without a call, the drafter is only judged."""

    @abstractmethod
    def forward(self, pieces: Sequence[AnchorSet], step: int, progress: float) -> torch.Tensor:
        """The loss."""

    @abstractmethod
    def trained(self) -> "SelfDrafter":
        """The drafter to store."""


class SelfDrafter(nn.Module, ABC):
    """Its state dict is what is stored.

    Attributes:
        ON_CPU, ON_GPU: its defaults for the options of `train-drafter`.
        NEEDS_LAYERS: whether it runs the model's layers on the model's cache.
    """

    ON_CPU: ClassVar[dict[str, Any]]
    ON_GPU: ClassVar[dict[str, Any]]
    NEEDS_LAYERS: ClassVar[bool] = False

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    @abstractmethod
    def objective(self, target: Target) -> Objective: ...

    @abstractmethod
    def source(self, target: Target) -> Source: ...
