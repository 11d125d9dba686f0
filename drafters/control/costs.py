"""What a pass costs on this machine, by its number of tokens."""

import math

import numpy as np

# How much of each doubling of the tokens (1 to 2, 2 to 4, ...) shows in the time, before anything
# is measured. Roughly SmolLM2's on two Zen 3 cores: bound by memory, then by arithmetic.
FIRST_SLOPES = (0.15, 0.3, 0.6, 0.8, 0.9, *[0.95] * 11)
STEEPEST = 1.2
_DOUBLINGS = np.arange(len(FIRST_SLOPES))
# Another machine's slopes differ from those by about 0.3, and neighbouring ones alike.
FIRST_COVARIANCE = 0.3**2 * 0.7 ** abs(_DOUBLINGS - _DOUBLINGS[:, None])
# The share of that doubt that each measurement brings back, since a longer context bends the curve.
DRIFT = 0.002
# The spread of the ratio of two equal passes' times, in doublings.
NOISE = 0.25


class CostCurve:
    """The logarithm of a pass's time, piecewise linear in the logarithm of its tokens.

    Only the shape is kept. A Kalman filter learns it from neighbouring passes, whose ratio depends
    little on the context's length or on what else the machine is doing.
    """

    def __init__(self) -> None:
        self._covariance = FIRST_COVARIANCE
        self._set_slopes(np.array(FIRST_SLOPES))

    def relative(self, tokens: int) -> float:
        """The time of a pass, where that of a single token is 1."""
        doublings = math.log2(tokens)
        start, slope = self._pieces[whole := min(int(doublings), len(self._pieces) - 1)]
        return float(2 ** (start + (doublings - whole) * slope))

    def learn(self, tokens: int, other_tokens: int, time_ratio: float) -> None:
        """Takes in that a pass of `tokens` took `time_ratio` times as long as the other one."""
        own, other = ((math.log2(n) - _DOUBLINGS).clip(0, 1) for n in (tokens, other_tokens))
        shares = own - other
        reach = self._covariance @ shares
        variance = shares @ reach + NOISE**2
        # A pass that is further off than this was disturbed, and counts as only this far.
        limit = 2.5 * math.sqrt(variance)
        surprise = max(-limit, min(math.log2(time_ratio) - shares @ self._slopes, limit))
        self._set_slopes((self._slopes + reach * surprise / variance).clip(0, STEEPEST))
        narrowed = self._covariance - np.outer(reach, reach) / variance
        self._covariance = narrowed + DRIFT * (FIRST_COVARIANCE - narrowed)

    def _set_slopes(self, slopes: np.ndarray) -> None:
        self._slopes = slopes
        self._pieces = list(zip((slopes.cumsum() - slopes).tolist(), slopes.tolist(), strict=True))
