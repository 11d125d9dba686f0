"""Picks a round's width: how many drafted tokens the next pass verifies."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from drafters.control.costs import CostCurve

# Drafting must beat a plain pass by this factor, since both estimates are noisy.
MARGIN = 1.03
# The share of the time spent on trying other widths, and the initial allowance in passes.
TRIAL_SHARE, FIRST_ALLOWANCE = 0.01, 0.5
MAX_ALLOWANCE = 2.0
# A token that is less likely than this is not worth a trial.
HOPELESS_CHANCE = 0.08
# The weight of one round in the speed that was reached.
PACE_WEIGHT = 0.03


class WidthPicker:
    """Picks widths for one batch size.

    A fixed width would never be compared with another. So whenever an allowance covers the
    expected loss, one pass runs without drafts or at twice the best width.
    """

    def __init__(self, is_gpu: bool = False) -> None:
        self.costs = CostCurve(is_gpu)
        self._allowance, self._tries_wider = FIRST_ALLOWANCE, False
        self._tokens = self._time = 1.0

    @property
    def speed_up(self) -> float:
        """Of recent rounds over plain decoding. The faster they are, the less a token saves."""
        return max(1.0, self._tokens / self._time)

    def note(self, tokens: float, time: float) -> None:
        """A round wrote so many `tokens` for each row, in the `time` of so many plain passes."""
        self._tokens += PACE_WEIGHT * (tokens - self._tokens)
        self._time += PACE_WEIGHT * (time - self._time)

    def pick(self, chances: Iterable[float], rows: int, overhead: float = 0.0) -> int:
        """How many drafted tokens to verify, of those with these falling chances.

        It reads no further than they pay, and a trial may ask for more than there are. `overhead`
        is the time that a round takes besides its pass, in plain passes.
        """
        tokens, relative, has_more = [float(rows)], self.costs.relative, False
        spent = overhead * relative(rows)
        for size, chance in enumerate(chances, rows):
            time = relative(size)
            # A token may cost much only because it is the first past a padded size.
            price = min(relative(size + 1) - time, (relative(2 * size) - time) / size)
            has_more = chance < price * tokens[-1] / (spent + time)
            tokens.append(tokens[-1] + chance)
            if has_more:
                break
        known = len(tokens) - 1
        if not known or (has_more and tokens[-1] < rows + HOPELESS_CHANCE):
            # An allowance that grew now would all be spent on the few rounds that have drafts.
            return 0
        most = rows + 2 * known if has_more else known
        sizes = range(rows, rows + most + 1)
        return self._pick(sizes, tokens, lambda best: min(most, rows + 2 * best), overhead)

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
        self,
        sizes: Sequence[int],
        tokens: Sequence[float],
        widen: Callable[[int], int],
        overhead: float = 0.0,
    ) -> int:
        """An index into passes of `sizes`. The first has no drafts.

        They should write `tokens`. Past its end, a token is taken to be half as likely as the last.
        """
        plain = self.costs.relative(sizes[0])

        def time(index: int) -> float:
            return overhead + self.costs.relative(sizes[index]) / plain

        speeds = [expected / time(index) for index, expected in enumerate(tokens)]
        best = speeds.index(max(speeds)) if max(speeds) > MARGIN * speeds[0] else 0

        self._allowance = min(self._allowance + TRIAL_SHARE * time(best), MAX_ALLOWANCE)
        wider = widen(best)
        trial = wider if wider > best and (self._tries_wider or not best) else 0
        unknown = max(0, trial + 1 - len(tokens))
        expected = tokens[trial - unknown] + unknown * (tokens[-1] - tokens[-2]) / 2
        loss = min(max(time(trial) - expected / speeds[best], 0.1), MAX_ALLOWANCE)
        if trial != best and loss <= self._allowance:
            self._allowance -= loss
            best, self._tries_wider = trial, not trial
        return best
