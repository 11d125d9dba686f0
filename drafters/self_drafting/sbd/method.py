"""The method, and its training."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from drafters.self_drafting.base import Objective, SelfDrafter, Sizes
from drafters.self_drafting.lora import Attention, Lora, LoraLayers, Texts
from drafters.self_drafting.sbd.drafting import BlockFillers
from drafters.self_drafting.target import Target
from drafters.train.blocks import AnchorSet
from drafters.train.examples import Example
from drafters.train.loop import from_first_rank
from drafters.train.losses import SEGMENTS, loss_of
from drafters.train.scoring import Scores, Truth
from drafters.train.segments import jump_for
from quant.transfers import upload

# Every block starts as masks alone, and at its full length. This share of the training is like
# that, and the rest has any length and any rate of masks.
FIRST_PASS_SHARE = 0.5


class SetBlockDecoding(SelfDrafter):
    NEEDS_LAYERS = True
    _SHARED: ClassVar[dict[str, Any]] = {"layers": None, "vocabulary": None, "lora_rank": 32}
    ON_CPU = _SHARED | {"drafts": 5, "batch": 2, "learning_rate": 1e-3}
    ON_GPU = _SHARED | {"drafts": 8, "batch": 8, "learning_rate": 5e-4}

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.mask = nn.Parameter(torch.zeros(sizes.hidden))
        self.layers = nn.ModuleList(Lora(sizes.widths, sizes.rank) for _ in range(sizes.depth))

    def objective(self, target: Target) -> Objective:
        return _Objective(self, target)

    def source(self, target: Target) -> BlockFillers:
        assert target.layers
        dtype = torch.float32 if target.device.type == "cpu" else target.tables.head.dtype
        own: Any = copy.deepcopy(self).to(target.device, dtype).requires_grad_(False)
        factors = [lora.factors() for lora in own.layers]
        layers = LoraLayers(target.layers, has_gradients=False)
        return BlockFillers(self.sizes, target.tables, layers, own.mask.data, factors)


class _Objective(Objective):
    """The text runs through the untouched model, and each anchor's block attends to it."""

    def __init__(self, drafter: SetBlockDecoding, target: Target) -> None:
        super().__init__(target, drafter.sizes.drafts)
        assert target.layers
        self.drafter: Any = drafter
        self._layers = LoraLayers(target.layers, has_gradients=True)

    @torch.no_grad()
    def begin(self, examples: Sequence[Example], loss: str, lora_rank: int) -> None:
        self._loss, self._seed = loss, torch.initial_seed()
        if SEGMENTS in loss:
            self.jump = from_first_rank(jump_for(examples, self.drafts + 1))
        rows = self.tables.embedding.rows(upload(examples[0].tokens, self.device))
        self.drafter.mask.copy_(rows.float().mean(0))

    def forward(self, pieces: Sequence[AnchorSet], step: int, progress: float) -> torch.Tensor:
        columns, truth = self.truth(pieces)
        generator, n = torch.Generator().manual_seed(self._seed + step), len(truth.tokens)
        rows, draws = self.drafts - 1, torch.rand(n, self.drafts + 1, generator=generator)
        if torch.rand((), generator=generator) > FIRST_PASS_SHARE:
            rows = int(torch.randint(1, self.drafts, (), generator=generator))
        rates = (draws[:, :1] / (1 - FIRST_PASS_SHARE)).clamp(max=1)
        # The first row is a mask, or it would be causal. The token after the last is unknown.
        is_masked = F.pad(draws[:, 2 : rows + 1] <= rates, (1, 1), value=True)
        is_masked = upload(is_masked, self.device)
        states = self._states(pieces, truth.tokens[:, :rows], is_masked[:, :-1])
        labels, ids, logits, segments = (x if x is None else x[:, 1 : rows + 1] for x in truth[1:])
        assert labels is not None and ids is not None and logits is not None
        scores = Scores(
            states @ columns.rows.T, labels.where(is_masked[:, 1:], -1), ids, logits, segments
        )
        return loss_of(scores, self._loss, progress)

    def guesses(self, piece: AnchorSet) -> tuple[list[torch.Tensor], Truth]:
        columns, truth = self.truth([piece])
        tokens = truth.tokens[:, :-1]
        states = self._states([piece], tokens, torch.ones_like(tokens, dtype=torch.bool))
        # The anchor's own row is the model's, whose best token is stored.
        best = torch.cat((truth.teacher_columns[:, :1, 0], (states @ columns.rows.T).argmax(2)), 1)
        return [columns.ids[best]], truth

    def trained(self) -> SelfDrafter:
        drafter: SelfDrafter = self.drafter
        return drafter

    def _states(
        self, pieces: Sequence[AnchorSet], tokens: torch.Tensor, is_masked: torch.Tensor
    ) -> torch.Tensor:
        """`[anchors, rows, hidden]`, for the blocks' `tokens` and `is_masked` `[anchors, rows]`."""
        layers, rows, texts = self._layers, tokens.shape[1], Texts.of(pieces, self.device)
        embed, counts = self.tables.embedding.rows, [rows * len(p.anchors) for p in pieces]
        clean = embed(texts.tokens).float()
        x = embed(tokens).float().where(~is_masked[..., None], self.drafter.mask).flatten(0, 1)
        starts = texts.positions[texts.anchors].repeat_interleave(rows)
        positions = starts + torch.arange(len(x), device=self.device) % rows + 1
        masks = [
            torch.cat((texts.positions[:size] <= own[:, None], own == own[:, None]), 1)
            for own, size in zip(starts.split(counts), texts.sizes, strict=True)
        ]
        cached: list[torch.Tensor] = []

        def keeping(attention: Attention) -> Attention:
            def attend(*parts: torch.Tensor) -> torch.Tensor:
                cached[:] = parts[1:]
                return attention(*parts)

            return attend

        def in_blocks(*parts: torch.Tensor) -> torch.Tensor:
            split = [*(y.split(counts) for y in parts), *(y.split(texts.sizes) for y in cached)]
            return torch.cat([
                layers.attend(index, q, torch.cat((keys, k)), torch.cat((values, v)), mask=mask)
                for mask, q, k, v, keys, values in zip(masks, *split, strict=True)
            ])  # fmt: skip

        both = zip(*map(layers.layers.angles, (texts.positions, positions)), strict=True)
        for index, (of_texts, of_blocks) in enumerate(both):
            with torch.no_grad():
                clean = layers.run(
                    index, clean, of_texts, keeping(layers.causal(index, texts.sizes))
                )
            x = layers.run(index, x, of_blocks, in_blocks, self.drafter.layers[index].factors())
        return layers.layers.norm.reference(x).unflatten(0, (-1, rows))
