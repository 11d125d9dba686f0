"""The method, and its training."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from drafters.base import Source
from drafters.self_drafting.adamtp.drafting import HeadsSource
from drafters.self_drafting.adamtp.heads import Heads
from drafters.self_drafting.base import Objective, SelfDrafter, Sizes
from drafters.self_drafting.lora import Lora, LoraLayers, Texts, widths_of
from drafters.self_drafting.target import Target
from drafters.train.blocks import AnchorSet, Columns
from drafters.train.examples import Example
from drafters.train.loop import from_first_rank
from drafters.train.losses import SEGMENTS, loss_of
from drafters.train.scoring import Scores, Truth
from drafters.train.segments import jump_for
from drafters.train.trainer import feature_scales, start_heads
from quant.transfers import upload

# With a LoRA, the heads first learn alone for this share of the run. Then the loss is the model's
# own, and this weight of theirs. The LoRA learns at 1e-5 where they learn at 1e-3, as in the paper.
JOINT_START, HEADS_WEIGHT, LORA_RATE = 0.5, 0.1, 0.01
# A joint step runs the whole model, on only this share of its pieces.
JOINT_SHARE = 1 / 8


class AdaMTP(SelfDrafter):
    _SHARED: ClassVar[dict[str, Any]] = {"loss": "distill+segments", "drafts": 4, "layers": 2}
    ON_CPU = _SHARED | {"batch": 16, "learning_rate": 2e-3}
    ON_GPU = _SHARED | {"batch": 64, "learning_rate": 1e-3}

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.mtp = Heads(sizes)

    def objective(self, target: Target) -> Objective:
        return _Objective(self, target)

    def source(self, target: Target) -> Source:
        return HeadsSource(self.mtp, self.sizes, target.tables)


class _Objective(Objective):
    def __init__(self, drafter: AdaMTP, target: Target) -> None:
        super().__init__(target, drafter.sizes.drafts)
        self.drafter, self._target = drafter, target
        self._scales = torch.ones((), device=self.device)

    @torch.no_grad()
    def begin(self, examples: Sequence[Example], loss: str, lora_rank: int) -> None:
        heads, self._loss = self.drafter.mtp, loss
        self._scales = feature_scales(examples).to(self.device)
        if SEGMENTS in loss:
            self.jump = from_first_rank(jump_for(examples, self.drafts + 1))
        start_heads(heads.norm, heads.markov_head, self.tables)
        rows = self.tables.embedding.rows(upload(examples[0].tokens, self.device))
        for part in heads.trunk:
            part.mlp.down_proj.weight.zero_()
            part.norm.weight[self.drafter.sizes.hidden :] = rows.float().square().mean().rsqrt()
        if lora_rank and (layers := self._target.layers):
            self._layers, self._head = LoraLayers(layers, True), self.tables.head.dense().float()
            self.lora = nn.ModuleList(Lora(widths_of(d), lora_rank) for d in layers.decoders)
            self.rates = {name: LORA_RATE for name, _ in self.lora.named_parameters("lora")}

    def forward(self, pieces: Sequence[AnchorSet], step: int, progress: float) -> torch.Tensor:
        if self.lora and progress >= JOINT_START:
            pieces = pieces[: max(1, round(JOINT_SHARE * len(pieces)))]
            features, final = self._adapted(pieces)
            return self._own_loss(pieces, final) + HEADS_WEIGHT * self._heads_loss(
                pieces, features, progress
            )
        loss = self._heads_loss(pieces, self._stored(pieces), progress)
        # DDP and the optimizer expect a gradient for every parameter.
        return loss + 0 * sum(x.sum() for x in self.lora.parameters()) if self.lora else loss

    def guesses(self, piece: AnchorSet) -> tuple[list[torch.Tensor], Truth]:
        columns, truth = self.truth([piece], is_blind=True)
        features = self._adapted([piece])[0] if self.lora else self._stored([piece])
        return [columns.ids[self._logits([piece], features, columns, truth).argmax(2)]], truth

    def trained(self) -> SelfDrafter:
        drafter = copy.deepcopy(self.drafter).requires_grad_(False)
        drafter.mtp.fc.weight.mul_(self._scales)
        return drafter

    def _own_loss(self, pieces: Sequence[AnchorSet], final: torch.Tensor) -> torch.Tensor:
        """The model's next-token loss, for the anchors and for the tokens after them."""
        labels = [p.example.tokens[p.anchors + step] for step in (0, 1) for p in pieces]
        return F.cross_entropy(
            (final @ self._head.T).float(), upload(torch.cat(labels), self.device)
        )

    def _heads_loss(
        self, pieces: Sequence[AnchorSet], features: torch.Tensor, progress: float
    ) -> torch.Tensor:
        columns, truth = self.truth(pieces)
        logits = self._logits(pieces, features, columns, truth)
        return loss_of(Scores(logits, *truth[1:]), self._loss, progress)

    def _logits(
        self, pieces: Sequence[AnchorSet], features: torch.Tensor, columns: Columns, truth: Truth
    ) -> torch.Tensor:
        """Teacher-forced, `[anchors, drafts, columns]`."""
        anchors = upload(torch.cat([p.example.tokens[p.anchors] for p in pieces]), self.device)
        previous = self.tables.embedding.rows(
            torch.cat((anchors[:, None], truth.tokens[:, :-1]), 1)
        )
        states = self.drafter.mtp(features.flatten(1).float() * self._scales, previous.float())
        logits: torch.Tensor = states @ columns.rows.T
        is_masked = columns.is_masked
        return logits if is_masked is None else logits.masked_fill(is_masked, -torch.inf)

    def _stored(self, pieces: Sequence[AnchorSet]) -> torch.Tensor:
        """`[anchors, aux_layers, hidden]`, of the token before each anchor."""
        return upload(torch.cat([p.example.features[p.anchors - 1] for p in pieces]), self.device)

    def _adapted(self, pieces: Sequence[AnchorSet]) -> tuple[torch.Tensor, torch.Tensor]:
        """As `_stored` under the LoRA, and `_own_loss`'s final states `[2 * anchors, hidden]`."""
        assert self.lora
        layers, texts = self._layers, Texts.of(pieces, self.device)
        x, features = self.tables.embedding.rows(texts.tokens).float(), []
        for index, angles in enumerate(layers.layers.angles(texts.positions)):
            attention = layers.causal(index, texts.sizes)
            x = layers.run(index, x, angles, attention, self.lora[index].factors())
            if index in self.drafter.sizes.layer_ids:
                features.append(x[texts.anchors - 1])
        final = x[torch.cat((texts.anchors - 1, texts.anchors))]
        return torch.stack(features, 1), layers.layers.norm.reference(final)
