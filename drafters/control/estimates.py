"""Acceptance rates, pass costs and accounts for one model and machine, kept across batches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from drafters.control.accounts import Account
from drafters.control.calibration import Calibration
from drafters.control.widths import WidthPicker

# The hit rate that is expected of a source on a device, until it has drafted, and the share of
# that which is left for each further rank.
FIRST_FORECAST, FIRST_RANK_SHARE = 0.6, 0.25
# The weight of one draft in the forecast of its row, and in that of its source.
ROW_WEIGHT, SOURCE_WEIGHT = 0.15, 0.03


@dataclass
class Forecast:
    """By slot and rank, a running mean of the chance that a draft's chain leads to that token.

    It stands in for a draft that is verified before the host has seen its confidences.
    """

    weight: float
    chances: dict[tuple[int, int], float] = field(default_factory=dict)

    def chance(self, slot: int, rank: int) -> float:
        if (slot, rank) not in self.chances:
            before = self.chance(slot - 1, 0) if slot else 1.0
            self.chances[slot, rank] = before * FIRST_FORECAST * FIRST_RANK_SHARE**rank
        return self.chances[slot, rank]

    def rates(self, slots: int, ranks: int) -> list[list[float]]:
        """The same, given that the earlier slots are right."""
        before = [1.0, *(max(1e-9, self.chance(slot, 0)) for slot in range(slots))]
        return [[min(1, self.chance(s, r) / before[s]) for r in range(ranks)] for s in range(slots)]

    def add(self, chances: Sequence[Sequence[float]]) -> None:
        for slot, ranks in enumerate(chances):
            for rank, chance in enumerate(ranks):
                mean = self.chance(slot, rank)
                self.chances[slot, rank] = mean + self.weight * (chance - mean)


@dataclass
class Estimates:
    """The first two are for benchmarks.

    Attributes:
        ignores_cost: whether every token is verified whose chance is not negligible.
        most_drafts: a limit on each row's drafted tokens.
        calibrations: by whether the target samples.
        accounts: by source, and by the bit length of the batch size: one may pay only at some.
    """

    ignores_cost: bool = False
    most_drafts: int | None = None
    calibrations: defaultdict[bool, Calibration] = field(
        default_factory=lambda: defaultdict(Calibration)
    )
    accounts: defaultdict[str, dict[int, Account]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    _pickers: dict[int, WidthPicker] = field(default_factory=dict)
    _forecasts: dict[str, Forecast] = field(default_factory=dict)

    def picker(self, rows: int, is_gpu: bool = False) -> WidthPicker:
        """Batch sizes within a factor of two share a picker."""
        if (size := rows.bit_length()) not in self._pickers:
            self._pickers[size] = WidthPicker(is_gpu)
        return self._pickers[size]

    def forecast(self, source: str) -> Forecast:
        """The mean over all rows, from which each new row starts."""
        return self._forecasts.setdefault(source, Forecast(SOURCE_WEIGHT))
