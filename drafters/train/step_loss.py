"""One step's loss, for the backbone alone or for a method."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from drafters.dflash.blocks import Blocks
from drafters.methods.assembly import method_of
from drafters.methods.base import Method
from drafters.train.blocks import AnchorSet
from drafters.train.losses import decay, loss_of, weighted_mean
from drafters.train.scoring import DraftScorer, Scores
from quant.transfers import upload

# Random tokens that each step also scores. Untrained, they would be drafted by a full-head engine.
NEGATIVES = 128


class Objective(nn.Module):
    """If the method sets `FREEZES_AT`, `frozen` is a copy that tracks the network until then."""

    def __init__(self, scorer: DraftScorer, loss: str, seed: int) -> None:
        super().__init__()
        self.scorer, self.kind, self.seed = scorer, loss, seed
        self.frozen = None
        if (method := method_of(scorer.network)) and method.FREEZES_AT:
            network = copy.deepcopy(scorer.network).requires_grad_(False)
            self.frozen = DraftScorer(network, scorer.tables, scorer.scales)

    def forward(self, pieces: Sequence[AnchorSet], step: int, progress: float) -> torch.Tensor:
        method = method_of(self.scorer.network)
        if self.frozen and method and progress < (method.FREEZES_AT or 0):
            self.frozen.load_state_dict(self.scorer.state_dict())
        inputs = StepLossInputs(self, pieces, step, progress)
        if method:
            return method.loss(inputs.blocks, inputs)
        return inputs.loss(self.scorer.forced_logits(inputs.blocks, inputs.truth))


class StepLossInputs:
    """See `drafters.methods.base.LossInputs`."""

    def __init__(
        self, objective: Objective, pieces: Sequence[AnchorSet], step: int, progress: float
    ) -> None:
        self._objective, self.step, self.progress = objective, step, progress
        self._generator = torch.Generator().manual_seed(objective.seed + step)
        vocabulary = objective.scorer.network.shape.vocabulary
        negatives = torch.randint(vocabulary, (NEGATIVES,), generator=self._generator)
        self._blocks_of = partial(DraftScorer.blocks, pieces=pieces, negatives=negatives)
        self.blocks, self.truth = self._blocks_of(objective.scorer)
        self.tokens, self.labels = self.truth.tokens, self.truth.labels

    def loss(self, logits: torch.Tensor, among: torch.Tensor | None = None) -> torch.Tensor:
        labels, teacher_columns = self.labels, self.truth.teacher_columns
        if among is not None:
            labels = _index_in(among, labels[..., None])[..., 0]
            teacher_columns = _index_in(among, teacher_columns)
        scores = Scores(logits, labels, teacher_columns, *self.truth[3:])
        return loss_of(scores, self._objective.kind, self.progress)

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        return weighted_mean(losses, decay(self.labels) * (self.labels >= 0))

    def uniform(self, *size: int) -> torch.Tensor:
        return upload(torch.rand(size, generator=self._generator), self.tokens.device)

    def normal(self, *size: int) -> torch.Tensor:
        seed, device = int(torch.randint(2**62, (), generator=self._generator)), self.tokens.device
        return torch.randn(size, generator=torch.Generator(device).manual_seed(seed), device=device)

    def frozen(self) -> tuple[Method, Blocks]:
        scorer = self._objective.frozen
        method = method_of(scorer.network) if scorer else None
        assert scorer and method
        return method, self._blocks_of(scorer)[0]


def _index_in(among: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The index of each of `columns` `[..., m]` in `among` `[..., k]`, or -1."""
    is_found, indices = (columns[..., None] == among[..., None, :]).max(-1)
    return indices.where(is_found, -1)
