"""Acceptance rates and pass costs for one model and machine, kept across batches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from drafters.base import Draft
from drafters.control.widths import WidthPicker

# A source's own confidence counts as this many outcomes.
GUESS_WEIGHT = 2
# A source starts as if it had predicted and made this many hits.
FIRST_TRUST = 1.0
NEGLIGIBLE_CHANCE = 0.08
# The prior factor on a token's odds when another source has no draft, agrees, or disagrees.
FIRST_ODDS = {None: 1.0, True: 4.0, False: 0.4}
# The hit rate that is expected of a source on a device, until it has drafted.
FIRST_FORECAST = 0.6
# The weight of one draft in the forecast of its row, and in that of its source.
ROW_WEIGHT, SOURCE_WEIGHT = 0.15, 0.03


@dataclass
class Trust:
    """A source's actual and predicted hits, over all confidence buckets.

    An overconfident source is thus discounted once, and not in each bucket separately.
    """

    hits: float = FIRST_TRUST
    predicted: float = FIRST_TRUST

    @property
    def share(self) -> float:
        return min(1.0, self.hits / self.predicted)


@dataclass
class HitRate:
    """A running mean of outcomes. Its prior is the source's `guess`, scaled by `trust`."""

    guess: float
    trust: Trust
    _weight: int = GUESS_WEIGHT
    _guess_share: float = 1.0
    _hit_share: float = 0.0

    @property
    def rate(self) -> float:
        return self._hit_share + self._guess_share * self.guess * self.trust.share

    def add(self, hit: bool, memory: int) -> None:
        self._weight = min(self._weight + 1, memory)
        self._hit_share += (hit - self._hit_share) / self._weight
        self._guess_share -= self._guess_share / self._weight
        self.trust.hits += hit
        self.trust.predicted += self.guess


@dataclass
class Forecast:
    """A running mean of the chances that drafts are right up to each slot.

    It stands in for a draft that is verified before the host has seen its confidences.
    """

    weight: float
    chances: list[float] = field(default_factory=list)

    def up_to(self, slots: int) -> list[float]:
        while len(self.chances) < slots:
            self.chances.append(FIRST_FORECAST * (self.chances[-1] if self.chances else 1.0))
        return self.chances[:slots]

    def add(self, chances: Sequence[float]) -> None:
        for slot, (mean, chance) in enumerate(zip(self.up_to(len(chances)), chances, strict=True)):
            self.chances[slot] = mean + self.weight * (chance - mean)


@dataclass
class Estimates:
    """`ignores_cost` is for benchmarks: it verifies every token whose chance is not negligible."""

    ignores_cost: bool = False
    _pickers: dict[int, WidthPicker] = field(default_factory=dict)
    _hit_rates: dict[tuple[str, int, bool | None], HitRate] = field(default_factory=dict)
    _trust: defaultdict[str, Trust] = field(default_factory=lambda: defaultdict(Trust))
    _forecasts: dict[str, Forecast] = field(default_factory=dict)

    def picker(self, rows: int, is_gpu: bool = False) -> WidthPicker:
        """Batch sizes within a factor of two share a picker."""
        if (size := rows.bit_length()) not in self._pickers:
            self._pickers[size] = WidthPicker(is_gpu)
        return self._pickers[size]

    def forecast(self, source: str) -> Forecast:
        """The mean over all rows, from which each new row starts."""
        return self._forecasts.setdefault(source, Forecast(SOURCE_WEIGHT))

    def hit_rate(self, source: str, confidence: float, agrees: bool | None = None) -> HitRate:
        # Buckets are finer near certainty, where a small difference decides a long draft.
        key = (source, int(-2.5 * math.log2(max(1 - confidence, 0.03))), agrees)
        if key not in self._hit_rates:
            weight = confidence * FIRST_ODDS[agrees]
            self._hit_rates[key] = HitRate(weight / (weight + 1 - confidence), self._trust[source])
        return self._hit_rates[key]

    def rates(self, source: str, draft: Draft, other: Sequence[int]) -> Iterator[HitRate]:
        """Each slot's hit rate. Another source's draft, `other`, counts until the two diverge."""
        votes = iter(other)
        for token, confidence in zip(*draft, strict=True):
            vote = next(votes, None)
            yield self.hit_rate(source, confidence, None if vote is None else vote == token)
            votes = votes if vote == token else iter(())

    def chances(self, source: str, draft: Draft, other: Sequence[int] = ()) -> Iterator[float]:
        """The chance that the draft is right up to each slot, until it is negligible."""
        chance = 1.0
        for hit_rate in self.rates(source, draft, other):
            if (chance := chance * hit_rate.rate) < NEGLIGIBLE_CHANCE:
                return
            yield chance
