"""A network's logits on stored answers, with every earlier slot given its true token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from drafters.dflash.network import MLPHead, Network, TableHead
from drafters.dflash.shape import Tables
from drafters.training.examples import Example

SCORED_ANCHORS = 64


class Piece(NamedTuple):
    """Some of an example's anchors, `[n]`."""

    example: Example
    anchors: torch.Tensor


class Scores(NamedTuple):
    """Tokens are given as columns of the logits, and as -1 if they have none.

    Attributes:
        logits: `[anchors, drafts, columns]`.
        labels: `[anchors, drafts]`, also -1 past the answer's end.
        teacher_columns, teacher_logits: `[anchors, drafts, k]`.
    """

    logits: torch.Tensor
    labels: torch.Tensor
    teacher_columns: torch.Tensor
    teacher_logits: torch.Tensor


class Scorer(nn.Module):
    """`scales` `[taps * hidden]` multiply the features, if they are given."""

    def __init__(
        self, network: Network, tables: Tables, scales: torch.Tensor | None = None
    ) -> None:
        super().__init__()
        self.network, self.tables, self.scales = network, tables, scales
        self.device = tables.head.data.device
        everything = torch.arange(tables.head.outputs, device=self.device)
        self._ids = everything if tables.ids is None else tables.ids
        self._rows = tables.head.rows(everything if tables.is_cut else self._ids).float()

    def forward(self, pieces: Sequence[Piece], rivals: torch.Tensor | None = None) -> Scores:
        """`rivals` `[n]` are scored beside the draft vocabulary and the pieces' own tokens."""
        shape, head = self.network.shape, self.network.markov_head
        pieces = [Piece(p.example.to(self.device), p.anchors.to(self.device)) for p in pieces]
        features = [p.example.features[: p.anchors.max()].flatten(1).float() for p in pieces]
        if self.scales is not None:
            features = [own * self.scales for own in features]
        runs, is_real, teacher_ids, teacher_logits = map(
            torch.cat, zip(*(_ahead(piece, shape.drafts) for piece in pieces), strict=True)
        )
        blocks = runs.new_full((len(runs), shape.block), shape.mask_token)
        blocks[:, 0] = runs[:, 0]
        states = self.network(features, [p.anchors for p in pieces], self._embed(blocks))

        ids, rows = self._ids, self._rows
        if self.tables.ids is not None and not self.tables.is_cut:
            others = [p.example.tokens for p in pieces] + ([] if rivals is None else [rivals])
            extra = torch.cat([part.to(self.device) for part in others]).unique()
            extra = extra[~torch.isin(extra, ids)]
            ids, rows = torch.cat((ids, extra)), torch.cat((rows, self.tables.head.rows(extra)))
        if isinstance(head, MLPHead):
            states = head(states, self._embed(runs[:, :-1]))
        logits = states @ rows.T
        if isinstance(head, TableHead):
            logits = logits + head.markov_w2(head.markov_w1(runs[:, :-1]))
        columns = ids.new_full((shape.vocabulary,), -1)
        columns[ids] = torch.arange(len(ids), device=self.device)
        labels = columns[runs[:, 1:]].where(is_real, -1)
        return Scores(logits.float(), labels, columns[teacher_ids], teacher_logits)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tables.embedding.rows(tokens).float() * self.network.shape.embedding_scale

    @torch.no_grad()
    def accepted(self, example: Example) -> list[int]:
        """How many drafted tokens greedy decoding accepts in each round of the whole answer."""
        lengths: list[int] = []
        anchors = torch.tensor(example.anchors, dtype=torch.long)
        for part in anchors.split(SCORED_ANCHORS) if len(anchors) else ():
            scores = self([Piece(example, part)])
            is_right = scores.logits.argmax(2) == scores.labels
            if self.tables.ids is not None:
                # A token outside the draft vocabulary must have come up before.
                is_right &= (scores.labels < len(self._ids)) | self._is_known(example, part)
            lengths += is_right.cumprod(1).sum(1).tolist()
        rounds, at = [], 0
        while at < len(lengths):
            rounds.append(min(lengths[at], len(lengths) - at - 1))
            at += rounds[-1] + 1
        return rounds

    def tokens_per_pass(self, examples: Sequence[Example]) -> float:
        """Pooled over all rounds, with the target's own token."""
        rounds = [length for example in examples for length in self.accepted(example)]
        return 1 + sum(rounds) / max(1, len(rounds))

    def _is_known(self, example: Example, anchors: torch.Tensor) -> torch.Tensor:
        labels = _ahead(Piece(example, anchors), self.network.shape.drafts)[0][:, 1:]
        is_before = torch.arange(len(example.tokens)) <= anchors[:, None, None]
        return ((labels[:, :, None] == example.tokens) & is_before).any(2).to(self.device)


def _ahead(piece: Piece, drafts: int) -> tuple[torch.Tensor, ...]:
    """Each anchor and the tokens after it, which of those exist, and the teacher's choices."""
    example, last = piece.example, len(piece.example.tokens) - 1
    places = piece.anchors[:, None] + torch.arange(drafts + 1, device=piece.anchors.device)
    in_answer = places[:, 1:].clamp(max=last) - example.prompt_length
    teacher = example.teacher_ids[in_answer].long(), example.teacher_logits[in_answer]
    return example.tokens[places.clamp(max=last)], places[:, 1:] <= last, *teacher
