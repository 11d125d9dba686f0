"""The cost of a forward pass on this machine, as a function of its token count."""

import math

import numpy as np

# How much of each doubling of the tokens (1 to 2, 2 to 4, ...) shows in the time, before anything
# is measured. Roughly SmolLM2's on two Zen 3 cores: bound by memory, then by arithmetic.
FIRST_SLOPES = (0.05, 0.4, 0.75, 0.85, 0.9, *[0.95] * 11)
# An estimate for a GPU, where reading 16-bit weights takes as long as 100 to 300 tokens' products.
FIRST_GPU_SLOPES = (0.02, 0.02, 0.02, 0.03, 0.04, 0.06, 0.12, 0.4, 0.8, *[0.95] * 7)
MAX_SLOPE = 1.2
_DOUBLINGS = np.arange(len(FIRST_SLOPES))
# Another machine's slopes differ from those by about 0.3, and neighbouring ones are correlated.
FIRST_COVARIANCE = 0.3**2 * 0.7 ** abs(_DOUBLINGS - _DOUBLINGS[:, None])
# The share of that covariance restored at each update, since the curve shifts as the context grows.
DRIFT = 0.002
# The standard deviation of the log2 time ratio of two equal passes.
NOISE = 0.25
# On a GPU a pass counts only within this factor of the last one of its size.
STEADY_RATIO = 2.0


def graph_size(count: int) -> int:
    """What a CUDA graph pads tokens to. That is nearly free while memory bounds a pass."""
    return 1 << (count - 1).bit_length() if count <= 128 else count + -count % 64


class CostCurve:
    """The logarithm of a pass's time, piecewise linear in the logarithm of its tokens.

    Only the shape is kept. A Kalman filter learns it from neighbouring passes, whose ratio depends
    little on the context's length or on what else the machine is doing. On a GPU a pass is
    padded to the size of a CUDA graph.
    """

    def __init__(self, is_gpu: bool = False) -> None:
        self._is_gpu, self._covariance = is_gpu, FIRST_COVARIANCE
        self._last_seconds: dict[float, float] = {}
        self._set_slopes(np.array(FIRST_GPU_SLOPES if is_gpu else FIRST_SLOPES))

    def relative(self, tokens: int) -> float:
        """The time of a pass, relative to a pass of one token."""
        doublings = self._doublings(tokens)
        start, slope = self._pieces[whole := min(int(doublings), len(self._pieces) - 1)]
        return float(2 ** (start + (doublings - whole) * slope))

    def confirm(self, tokens: int, seconds: float) -> bool:
        """Notes a pass's time, and says whether it is typical.

        A GPU's first pass of a size may compile or capture, and take a thousand times as long.
        """
        if not self._is_gpu:
            return True
        size = self._doublings(tokens)
        last, self._last_seconds[size] = self._last_seconds.get(size, 0.0), seconds
        return last / STEADY_RATIO < seconds < last * STEADY_RATIO

    def learn(self, tokens: int, other_tokens: int, time_ratio: float) -> None:
        """Records that a pass of `tokens` took `time_ratio` times as long as the other pass."""
        current, other = (
            (self._doublings(n) - _DOUBLINGS).clip(0, 1) for n in (tokens, other_tokens)
        )
        shares = current - other
        cross = self._covariance @ shares
        variance = shares @ cross + NOISE**2
        # Clip outliers: something else disturbed those passes.
        limit = 2.5 * math.sqrt(variance)
        residual = max(-limit, min(math.log2(time_ratio) - shares @ self._slopes, limit))
        self._set_slopes((self._slopes + cross * residual / variance).clip(0, MAX_SLOPE))
        narrowed = self._covariance - np.outer(cross, cross) / variance
        self._covariance = narrowed + DRIFT * (FIRST_COVARIANCE - narrowed)

    def _doublings(self, tokens: int) -> float:
        return math.log2(graph_size(tokens) if self._is_gpu else tokens)

    def _set_slopes(self, slopes: np.ndarray) -> None:
        self._slopes = slopes
        self._pieces = list(zip((slopes.cumsum() - slopes).tolist(), slopes.tolist(), strict=True))
