"""What is learnt about one model and machine, and kept from one batch to the next."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from drafters.interface import Draft
from drafters.widths import WidthPicker

# A source's own guess counts as this many outcomes.
GUESS_WEIGHT = 2
NEGLIGIBLE_CHANCE = 0.08
# The first guess at how another source's view of a token changes its odds: none, for, against.
FIRST_ODDS = {None: 1.0, True: 4.0, False: 0.4}


@dataclass
class HitRate:
    rate: float
    weight: int = GUESS_WEIGHT

    def add(self, hit: bool, memory: int) -> None:
        self.weight = min(self.weight + 1, memory)
        self.rate += (hit - self.rate) / self.weight


@dataclass
class Experience:
    """With `ignores_cost`, every draft is verified as far as it has a chance, for measuring."""

    pickers: dict[int, WidthPicker] = field(default_factory=dict)
    hit_rates: dict[tuple[str, int, bool | None], HitRate] = field(default_factory=dict)
    ignores_cost: bool = False

    def picker(self, rows: int) -> WidthPicker:
        """Batch sizes within a factor of two share one."""
        if (size := rows.bit_length()) not in self.pickers:
            self.pickers[size] = WidthPicker()
        return self.pickers[size]

    def hit_rate(self, source: str, confidence: float, is_seconded: bool | None = None) -> HitRate:
        # Grades are finer near certainty, where a small difference decides a long draft.
        key = (source, int(-2.5 * math.log2(max(1 - confidence, 0.03))), is_seconded)
        if key not in self.hit_rates:
            weight = confidence * FIRST_ODDS[is_seconded]
            self.hit_rates[key] = HitRate(weight / (weight + 1 - confidence))
        return self.hit_rates[key]

    def rates(self, source: str, draft: Draft, rival: Sequence[int]) -> Iterator[HitRate]:
        """Each slot's. Another source's draft, `rival`, has a say until the two part."""
        votes = iter(rival)
        for token, confidence in zip(*draft, strict=True):
            vote = next(votes, None)
            yield self.hit_rate(source, confidence, None if vote is None else vote == token)
            votes = votes if vote == token else iter(())

    def chances(self, source: str, draft: Draft, rival: Sequence[int] = ()) -> Iterator[float]:
        """The chance that the draft is right up to each slot, while that is worth knowing."""
        chance = 1.0
        for hit_rate in self.rates(source, draft, rival):
            if (chance := chance * hit_rate.rate) < NEGLIGIBLE_CHANCE:
                return
            yield chance
