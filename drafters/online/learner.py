"""Trains a copy of the live drafter, and reports when the copy outperforms it."""

import copy
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from drafters.dflash.network import Network
from drafters.dflash.shape import Shape, Tables
from drafters.online.replay import Replay
from drafters.train.examples import Example
from drafters.train.losses import DISTILL
from drafters.train.scoring import DraftScorer
from drafters.train.trainer import Trainer, frequent_tokens

# The features' scales are fixed by the first examples, so there must be several.
MIN_EXAMPLES, MIN_HELD_OUT = 16, 4
WARM_UP_STEPS, EVALUATION_STEPS = 20, 64
# A method's curriculum assumes a run of finite length, so online it restarts at this interval.
CYCLE_STEPS = 1000
# The learning rate never decays. A moving average of the weights removes the resulting noise.
MEAN_STEPS, MEAN_SHARE = 4, 0.15
MIN_GAIN = 0.01


class Drafter(NamedTuple):
    """`ids` `[n]` is the draft vocabulary, as in `Tables`."""

    network: Network
    ids: torch.Tensor | None


class Evaluation(NamedTuple):
    """`live` and `new` are tokens per pass on the held-out traffic."""

    candidate: Drafter
    live: float
    new: float
    is_better: bool


def wins(live: Sequence[int], new: Sequence[int]) -> bool:
    """Compares the rounds that each answer takes. The saving must exceed its standard error."""
    saved = [before - after for before, after in zip(live, new, strict=True)]
    noise = statistics.stdev(saved) * len(saved) ** 0.5
    return sum(saved) > max(noise, MIN_GAIN * sum(live))


class Learner:
    """`live` is the drafter that serves, if any. The caller sets it when a candidate goes live.

    Args:
        vocabulary: the size of the draft vocabulary, which follows the traffic. With 0 it stays
            that of `tables`.
    """

    def __init__(
        self,
        shape: Shape,
        tables: Tables,
        start: Network | None,
        replay: Replay,
        vocabulary: int,
        rate: float,
        pieces: int,
    ) -> None:
        self._shape, self._tables, self._replay = shape, tables, replay
        self._vocabulary, self._rate, self._pieces = vocabulary, rate, pieces
        device = tables.head.data.device
        self.live = Drafter(start.to(device).float(), tables.ids) if start else None
        self._trainer: Trainer | None = None
        self._mean: Network | None = None
        self.steps, self.next_evaluation = 0, EVALUATION_STEPS

    @property
    def can_step(self) -> bool:
        has_begun = self._trainer or len(self._replay.training) >= MIN_EXAMPLES
        return bool(has_begun) and self._replay.credit > 0

    def step(self) -> Evaluation | None:
        """Runs one training step, and periodically compares the result with the live drafter."""
        trainer = self._trainer = self._trainer or self._begin()
        if self.steps % EVALUATION_STEPS == 0 and self._vocabulary:
            sizes = (self._vocabulary, self._shape.vocabulary)
            ids = frequent_tokens(self._replay.training, *sizes, trainer.scorer.tables.ids)
            trainer.use_vocabulary(ids)
        self.steps += 1
        trainer.step(self.steps % CYCLE_STEPS / CYCLE_STEPS, min(1, self.steps / WARM_UP_STEPS))
        if self.steps % MEAN_STEPS:
            return None
        latest = trainer.trained()
        self._mean = self._mean or latest
        for mean, weight in zip(self._mean.parameters(), latest.parameters(), strict=True):
            mean.lerp_(weight, MEAN_SHARE)
        # One that is overdue comes as soon as enough answers are held out.
        if self.steps < self.next_evaluation or len(self._replay.held_out) < MIN_HELD_OUT:
            return None
        self.next_evaluation = self.steps + EVALUATION_STEPS
        # Evaluate it in the precision that it will be saved in.
        rounded = copy.deepcopy(self._mean).bfloat16().float()
        return self._evaluate(Drafter(rounded, trainer.scorer.tables.ids))

    def _begin(self) -> Trainer:
        settings = (DISTILL, self._rate, self._pieces, 0, self.live and self.live.network)
        order = self._replay.pieces(seed=0)
        return Trainer(self._shape, self._tables, self._replay.training, *settings, order)

    def _evaluate(self, candidate: Drafter) -> Evaluation:
        examples = self._replay.held_out
        live, new = (self._rounds(drafter, examples) for drafter in (self.live, candidate))
        tokens = sum(len(example.anchors) for example in examples)
        return Evaluation(candidate, tokens / sum(live), tokens / sum(new), wins(live, new))

    def _rounds(self, drafter: Drafter | None, examples: Sequence[Example]) -> list[int]:
        if drafter is None:
            return [len(example.anchors) for example in examples]
        scorer = DraftScorer(drafter.network, self._tables._replace(ids=drafter.ids))
        return [len(scorer.accepted(example)) for example in examples]
