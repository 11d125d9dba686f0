"""A drafter's logits and drafts on stored answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from drafters.dflash.network import MLPHead, Network, TableHead
from drafters.dflash.shape import Tables
from drafters.methods.assembly import method_of, reader_of
from drafters.methods.base import greedy
from drafters.train.blocks import AnchorSet, Columns, StoredBlocks
from drafters.train.examples import Example
from drafters.train.segments import in_segment
from quant.transfers import upload

SCORED_ANCHORS = 64


class Scores(NamedTuple):
    """Tokens are given as columns of the logits, and as -1 if they have none.

    Attributes:
        logits: `[anchors, drafts, columns]`.
        labels: `[anchors, drafts]`, also -1 past the answer's end.
        teacher_columns, teacher_logits: `[anchors, drafts, k]`.
        in_segment: `[anchors, drafts]`, if the loss counts only the anchor's segment.
    """

    logits: torch.Tensor
    labels: torch.Tensor
    teacher_columns: torch.Tensor
    teacher_logits: torch.Tensor
    in_segment: torch.Tensor | None = None


class Truth(NamedTuple):
    """`tokens` `[anchors, drafts]` follow the anchors. The others are as in `Scores`."""

    tokens: torch.Tensor
    labels: torch.Tensor
    teacher_columns: torch.Tensor
    teacher_logits: torch.Tensor
    in_segment: torch.Tensor | None = None


class Scorer(nn.Module, ABC):
    """What any kind of drafter is trained and judged on.

    Attributes:
        jump: the rise of entropy that starts a segment, if the loss needs segments.
    """

    jump: float | None = None

    def __init__(self, tables: Tables, drafts: int) -> None:
        super().__init__()
        self.drafts, self.device = drafts, tables.head.data.device
        self.use_tables(tables)

    def use_tables(self, tables: Tables) -> None:
        self.tables = tables
        all_ids = torch.arange(tables.head.outputs, device=self.device)
        self._ids = all_ids if tables.ids is None else tables.ids
        self._host_ids = self._ids.cpu()
        self._rows = tables.head.rows(all_ids if tables.is_head_reduced else self._ids).float()

    @abstractmethod
    def guesses(self, piece: AnchorSet) -> tuple[list[torch.Tensor], Truth]:
        """Each pass's greedy drafts `[anchors, drafts]`. Unneeded passes repeat the one before."""

    def gates(self) -> list[float]:
        """As in `DraftMetrics`."""
        return []

    def truth(
        self,
        pieces: Sequence[AnchorSet],
        negatives: torch.Tensor | None = None,
        is_blind: bool = False,
    ) -> tuple[Columns, Truth]:
        """`negatives` `[n]` are scored beside the draft vocabulary and the pieces' own tokens.

        With `is_blind`, a block may draft its example's tokens only once seen, as in decoding.
        """
        columns, segments = self._columns(pieces, negatives, is_blind), None
        targets = zip(*(_targets(piece, self.drafts) for piece in pieces), strict=True)
        tokens, is_real, teacher_ids, teacher_logits = (
            upload(torch.cat(parts), self.device) for parts in targets
        )
        if self.jump is not None:
            found = [in_segment(*piece, self.drafts, self.jump) for piece in pieces]
            segments = upload(torch.cat(found), self.device)
        column_of = columns.ids.new_full((self.tables.embedding.outputs,), -1)
        column_of[columns.ids] = torch.arange(len(columns.ids), device=self.device)
        labels = column_of[tokens].where(is_real, -1)
        return columns, Truth(tokens, labels, column_of[teacher_ids], teacher_logits, segments)

    @torch.no_grad()
    def accepted_prefixes(self, example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        """How many tokens of each anchor's greedy draft are right, and if a pass changed it.

        Both are `[anchors, passes]`.
        """
        found = []
        for part in torch.tensor(example.anchors, dtype=torch.long).split(SCORED_ANCHORS):
            drafts, truth = self.guesses(AnchorSet(example, part))
            tokens = torch.stack(drafts, 1)
            is_right = (tokens == truth.tokens[:, None]) & (truth.labels[:, None] >= 0)
            has_changed = tokens.diff(dim=1, prepend=tokens[:, :1]).any(2)
            found.append((is_right.cumprod(2).sum(2), has_changed))
        lengths, changes = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return lengths, changes

    def accepted(self, example: Example) -> list[int]:
        """How many drafted tokens greedy decoding accepts in each round of the whole answer."""
        return (
            rounds_of(self.accepted_prefixes(example)[0][:, -1].tolist()) if example.anchors else []
        )

    def tokens_per_pass(self, examples: Sequence[Example]) -> float:
        """Pooled over all rounds, including the bonus token."""
        rounds = [length for example in examples for length in self.accepted(example)]
        return 1 + sum(rounds) / max(1, len(rounds))

    def _columns(
        self, pieces: Sequence[AnchorSet], negatives: torch.Tensor | None, is_blind: bool
    ) -> Columns:
        ids, fixed = self._ids, len(self._ids)
        if self.tables.ids is None or self.tables.is_head_reduced:
            return Columns(ids, self._rows, fixed)
        others = [p.example.tokens for p in pieces] + ([] if negatives is None else [negatives])
        extra = torch.cat(others).unique()
        extra, is_masked = extra[~torch.isin(extra, self._host_ids)], None
        if is_blind:
            seen = [(p.example.tokens[:, None] == extra).cumsum(0)[p.anchors] for p in pieces]
            is_masked = nn.functional.pad(upload(torch.cat(seen) == 0, self.device), (fixed, 0))[
                :, None
            ]
        extra = upload(extra, self.device)
        rows = torch.cat((self._rows, self.tables.head.rows(extra)))
        return Columns(torch.cat((ids, extra)), rows, fixed, is_masked)


class DraftScorer(Scorer):
    """`scales` `[aux_layers * hidden]` multiply the features, if they are given."""

    def __init__(
        self, network: Network, tables: Tables, scales: torch.Tensor | None = None
    ) -> None:
        super().__init__(tables, network.shape.drafts)
        self.network, self.scales = network, scales

    def forward(self, pieces: Sequence[AnchorSet]) -> Scores:
        """The teacher-forced scores of the backbone and its Markov head."""
        blocks, truth = self.blocks(pieces)
        return Scores(self.forced_logits(blocks, truth).float(), *truth[1:])

    def blocks(
        self,
        pieces: Sequence[AnchorSet],
        negatives: torch.Tensor | None = None,
        is_blind: bool = False,
    ) -> tuple[StoredBlocks, Truth]:
        """The arguments are as in `truth`."""
        columns, truth = self.truth(pieces, negatives, is_blind)
        return StoredBlocks(self.network, self.tables, self.scales, pieces, columns), truth

    def forced_logits(self, blocks: StoredBlocks, truth: Truth) -> torch.Tensor:
        """Teacher-forced logits `[anchors, drafts, columns]`."""
        head, previous = self.network.markov_head, blocks.after_anchor(truth.tokens[:, :-1])
        states = blocks.states(blocks.masked())[:, -blocks.shape.drafts :]
        if isinstance(head, MLPHead):
            states = head(states, blocks.embed(previous))
        logits = blocks.logits(states)
        if isinstance(head, TableHead):
            logits = logits + head.markov_w2(head.markov_w1(previous))
        return logits

    def guesses(self, piece: AnchorSet) -> tuple[list[torch.Tensor], Truth]:
        blocks, truth = self.blocks([piece], is_blind=True)
        if method := method_of(self.network):
            drafts = [guess.tokens for guess in method.draft(blocks, greedy)]
            return drafts + drafts[-1:] * (method.settings.passes + 1 - len(drafts)), truth
        best = self.forced_logits(blocks, truth).argmax(2, keepdim=True)
        return [blocks.ids.gather(2, best)[..., 0]], truth

    def gates(self) -> list[float]:
        return reader.gates() if (reader := reader_of(self.network)) else []


def rounds_of(lengths: Sequence[int]) -> list[int]:
    """The drafts accepted in each round, from the correct prefix at each of an answer's anchors."""
    rounds, at = [], 0
    while at < len(lengths):
        rounds.append(min(lengths[at], len(lengths) - at - 1))
        at += rounds[-1] + 1
    return rounds


def _targets(piece: AnchorSet, drafts: int) -> tuple[torch.Tensor, ...]:
    """The tokens after each anchor, which of those exist, and the teacher's top ids and logits."""
    example, last = piece.example, len(piece.example.tokens) - 1
    positions = piece.anchors[:, None] + torch.arange(1, drafts + 1, device=piece.anchors.device)
    in_answer = positions.clamp(max=last) - example.prompt_length
    teacher = example.teacher_ids[in_answer].long(), example.teacher_logits[in_answer]
    return example.tokens[positions.clamp(max=last)], positions <= last, *teacher
