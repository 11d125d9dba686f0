"""The interface of a learned policy, and the frozen model that it learns from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch

from kvcache.calibration.observed import AttentionInputs, ObservedModel, Progress, Sequences
from kvcache.eviction.policy import Policy, Tokens
from kvcache.eviction.rule import EVICT_EVERY, Rule

SHORTEST_CONTEXT = 8 * EVICT_EVERY
# Examples are spooled to disk in 16 bits, and subsampled to stay within this many bytes.
MAX_EXAMPLE_BYTES = 4 << 30
QUANTILES = 201


class RecallText(Protocol):
    """Token ids of text with planted facts."""

    def repeated(self, length: int) -> list[tuple[list[int], range, range]]:
        """Chats that repeat a text of about this length, with the positions of both copies."""

    def with_questions(self, length: int) -> list[list[int]]:
        """Documents of up to this length, which end by asking for their facts."""


@dataclass(frozen=True)
class Teacher:
    """`sequences` is ordinary text, and `recall` is made from it."""

    model: ObservedModel
    sequences: Sequences
    recall: RecallText
    progress: Progress

    @property
    def layers(self) -> list[int]:
        """The indices of the layers that evict."""
        return [index for index, layer in enumerate(self.model.layers) if layer.window is None]

    def collect(
        self,
        ids: Sequence[int],
        measure: Callable[[int, AttentionInputs], Sequence[torch.Tensor]],
        start: int = 0,
    ) -> tuple[torch.Tensor, ...]:
        """Runs `ids` from the position `start`, and stacks each layer's `measure` on the CPU."""
        results = []

        def observer(layer: int, inputs: AttentionInputs) -> None:
            if self.model.layers[layer].window is None:
                results.append([part.cpu() for part in measure(layer, inputs)])

        self.model.observe(ids, observer, start)
        return tuple(map(torch.stack, zip(*results, strict=True)))


class LearnedPolicy(Policy):
    """A policy whose weights `accel.compress` trains and a bundle stores."""

    @classmethod
    def check_trainable(cls, rule: Rule, context: int) -> None:
        """Raises a `ValueError` if `train` would fail. It runs before the model is loaded."""
        if context < SHORTEST_CONTEXT:
            raise ValueError(f"a scorer needs a context of {SHORTEST_CONTEXT} tokens to train in")

    @classmethod
    def train(cls, teacher: Teacher, rule: Rule) -> Self:
        raise NotImplementedError(f"{cls.__name__} has no training")

    def with_quantiles(self, teacher: Teacher, sequences: Sequences) -> Self:
        """Measures the distribution of its scores, from which a threshold is taken."""
        placed, layers, scores = self.to(teacher.model.device), teacher.layers, []

        def score(layer: int, x: AttentionInputs) -> tuple[torch.Tensor]:
            tokens = Tokens(*(part[None].float() for part in (x.hidden, x.keys, x.values)))
            return (placed.features(tokens, slice(place := layers.index(layer), place + 1)),)

        for ids in sequences:
            scores.append(teacher.collect(ids, score)[0].flatten())
            teacher.progress("Measuring scores", len(scores), len(sequences))
        ranked = torch.cat(scores).sort().values
        places = torch.linspace(0, len(ranked) - 1, QUANTILES, dtype=torch.float64).long()
        return replace(self, quantiles=ranked[places])
