"""Picks each row's width: how many of its drafted tokens the next pass verifies."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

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
        sizes = range(rows, rows + len(tokens))
        count = self._pick(sizes, tokens, lambda best: min(len(slots), rows + 2 * best))
        return Counter(row for _, row in slots[:count])

    def pick_block(
        self, chances: Mapping[int, Sequence[float]], rows: int, blocks: Sequence[int]
    ) -> int:
        """The length that all rows are padded to: one of `blocks`, which rise from 1."""
        by_slot = map(sum, itertools.zip_longest(*chances.values(), fillvalue=0.0))
        expected = list(itertools.accumulate(by_slot, initial=float(rows)))
        blocks = blocks[: bisect.bisect_left(blocks, len(expected)) + 1]
        if len(blocks) == 1:
            return 1
        tokens = [expected[min(block, len(expected)) - 1] for block in blocks]
        sizes = [rows * block for block in blocks]
        return blocks[self._pick(sizes, tokens, lambda best: min(len(blocks) - 1, best + 1))]

    def _pick(
        self, sizes: Sequence[int], tokens: Sequence[float], widen: Callable[[int], int]
    ) -> int:
        """An index into passes of `sizes`, which should write `tokens`. The first has no drafts."""
        plain = self.costs.relative(sizes[0])
        times = [self.costs.relative(size) / plain for size in sizes]
        speeds = [expected / time for expected, time in zip(tokens, times, strict=True)]
        best = speeds.index(max(speeds)) if max(speeds) > MARGIN * sizes[0] else 0

        self._allowance = min(self._allowance + TRIAL_SHARE * times[best], 2.0)
        wider = widen(best)
        trial = wider if wider > best and (self._tries_wider or not best) else 0
        loss = max(times[trial] - tokens[trial] / speeds[best], 0.1)
        if trial != best and loss <= self._allowance:
            self._allowance -= loss
            best, self._tries_wider = trial, not trial
        return best
