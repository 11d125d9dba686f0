"""Picks each row's width: how many of its drafted tokens the next pass verifies."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from drafters.control.costs import CostCurve

# Drafting must beat a plain pass by this factor, since both estimates are noisy.
MARGIN = 1.03
# The share of the time spent on trying other widths, and the initial allowance in passes.
TRIAL_SHARE, FIRST_ALLOWANCE = 0.01, 0.5


class WidthPicker:
    """Picks widths for one batch size.

    A fixed width would never be compared with another. So whenever an allowance covers the
    expected loss, one pass runs without drafts or at twice the best width.
    """

    def __init__(self, is_gpu: bool = False) -> None:
        self.costs = CostCurve(is_gpu)
        self._allowance, self._tries_wider = FIRST_ALLOWANCE, False

    def pick(self, chances: Mapping[int, Sequence[float]], rows: int) -> Counter[int]:
        """Each row's width, from the falling chances that its draft is right up to each slot."""
        slots = sorted(((c, row) for row in chances for c in chances[row]), reverse=True)
        if not slots:
            # An allowance that grew now would all be spent on the few rounds that have drafts.
            return Counter()
        tokens = list(itertools.accumulate((chance for chance, _ in slots), initial=float(rows)))
        plain = self.costs.relative(rows)
        times = [self.costs.relative(rows + count) / plain for count in range(len(tokens))]
        speeds = [expected / time for expected, time in zip(tokens, times, strict=True)]
        count = speeds.index(max(speeds)) if max(speeds) > MARGIN * rows else 0

        self._allowance = min(self._allowance + TRIAL_SHARE * times[count], 2.0)
        wider = min(len(slots), rows + 2 * count)
        trial = wider if wider > count and (self._tries_wider or not count) else 0
        loss = max(times[trial] - tokens[trial] / speeds[count], 0.1)
        if trial != count and loss <= self._allowance:
            self._allowance -= loss
            count, self._tries_wider = trial, not trial
        return Counter(row for _, row in slots[:count])
