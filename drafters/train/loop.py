"""The training loop. Each step depends only on the seed, the examples and the steps before it."""

import itertools
import math
import random
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from drafters.train.blocks import AnchorSet
from drafters.train.examples import Example
from drafters.train.optimizer import Soap
from drafters.train.scoring import Scorer

PIECE_ANCHORS = 48
WARM_UP = 0.02

T = TypeVar("T")
# Each piece's example and anchors.
Order = Iterator[tuple[Example, Any]]


def from_first_rank(value: T) -> T:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


def check_examples(examples: Sequence[Example]) -> None:
    if not any(example.anchors for example in examples):
        raise ValueError("there is nothing to learn from: every answer ended at once")


class Loop:
    """With a process group, each rank gives its own `order`.

    Args:
        objective: gives the loss for a step's pieces, its number and the training's progress.
        parameters: those that are trained.
        pieces: how many sequences a step takes its anchors from.
        rates: factors on the learning rate, by a parameter's name.
    """

    def __init__(
        self,
        objective: nn.Module,
        scorer: Scorer,
        parameters: Mapping[str, nn.Parameter],
        rate: float,
        pieces: int,
        order: Order,
        rates: Mapping[str, float] | None = None,
    ) -> None:
        self.steps, self.scorer = 0, scorer
        self._rate, self._pieces, self._order, self._parameters = rate, pieces, order, parameters
        self._model = self._unwrapped = objective
        if dist.is_initialized():
            self._model = nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False)
        self._optimizer = Soap(parameters, rates)

    def step(self, progress: float, pace: float | None = None) -> float:
        """Returns the loss.

        Args:
            progress: the share of the budget that is spent.
            pace: the learning rate's factor. By default it warms up and decays with `progress`.
        """
        self.steps += 1
        pieces = [
            AnchorSet(example, torch.tensor(anchors))
            for example, anchors in itertools.islice(self._order, self._pieces)
        ]
        device = self.scorer.device
        autocast = partial(torch.autocast, device.type, torch.bfloat16, multiplies_bfloat16(device))
        with autocast():
            loss = self._model(pieces, self.steps, progress)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
        # The step's one wait for a GPU. The update then runs while the host prepares the next step.
        value, size = torch.stack((loss.detach().float(), norm)).tolist()
        if not math.isfinite(size):
            raise ValueError(f"step {self.steps} gave no finite gradient; lower the learning rate")
        if pace is None:
            pace = min(1, max(progress / WARM_UP, self.steps / 1000)) * (1 - progress)
        with autocast(cache_enabled=False):
            self._optimizer.step(self.steps, self._rate * pace)
        return float(value)

    def close(self) -> None:
        """Frees DDP, which must not outlive the process group.

        As the group's last owner, it would hold the GIL while it waits for Gloo's threads,
        which need the GIL to free their tensors.
        """
        self._model = self._unwrapped

    def state(self) -> dict[str, torch.Tensor]:
        return {name: x.data for name, x in self._parameters.items()} | self._optimizer.state

    def resume(self, state: dict[str, torch.Tensor], steps: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.steps = steps
        self._order = itertools.islice(self._order, steps * self._pieces, None)


def multiplies_bfloat16(device: torch.device) -> bool:
    """Other CPUs only emulate it, more slowly than they multiply float32."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def endless_pieces(examples: Sequence[Example], seed: int) -> Order:
    """Every anchor comes once in each epoch."""
    rng = random.Random(seed)
    while True:
        pieces = []
        for example in examples:
            # In a list, each anchor of the epoch would take ten times the memory.
            anchors = array("i", rng.sample(example.anchors, len(example.anchors)))
            count = -(-len(anchors) // PIECE_ANCHORS)
            pieces += [(example, anchors[first::count]) for first in range(count)]
        rng.shuffle(pieces)
        yield from ((example, list(anchors)) for example, anchors in pieces)
