"""Where a drafter's greedy drafts go wrong, on stored answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from drafters.train.examples import Example
from drafters.train.scoring import Scorer, rounds_of


class DraftMetrics(NamedTuple):
    """All but `tokens_per_pass` count every anchor, whether or not a round would start there.

    Attributes:
        slots: the chance that each slot is right, given that the earlier ones are.
        harmful_edits, helpful_edits: of the later passes that changed a draft, the shares that made
            its correct prefix shorter and longer. They are None if there was no such pass.
        gates: each layer's mean gate on the target's KV cache, in a hybrid drafter.
    """

    tokens_per_pass: float
    slots: list[float]
    harmful_edits: float | None
    helpful_edits: float | None
    gates: list[float]

    @property
    def last_over_first(self) -> float:
        return self.slots[-1] / self.slots[0] if self.slots[0] else 0.0


def draft_metrics(scorer: Scorer, examples: Sequence[Example]) -> DraftMetrics:
    drafts, rounds = scorer.drafts, []
    reached, right = torch.zeros(2, drafts)
    edits = harmful = helpful = 0
    for example in filter(lambda example: example.anchors, examples):
        lengths, has_changed = scorer.accepted_prefixes(example)
        rounds += rounds_of(lengths[:, -1].tolist())
        last, slots = lengths[:, -1:], torch.arange(drafts)
        exists = torch.arange(len(last), 0, -1)[:, None] > slots
        reached += ((last >= slots) & exists).sum(0)
        right += (last > slots).sum(0)
        gains = lengths.diff(dim=1)
        edits += int(has_changed.sum())
        harmful, helpful = harmful + int((gains < 0).sum()), helpful + int((gains > 0).sum())
    return DraftMetrics(
        tokens_per_pass=1 + sum(rounds) / max(1, len(rounds)),
        slots=(right / reached.clamp(min=1)).tolist(),
        harmful_edits=harmful / edits if edits else None,
        helpful_edits=helpful / edits if edits else None,
        gates=scorer.gates(),
    )
