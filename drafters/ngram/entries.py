"""An entry says what follows one context. Stored tables have this layout, so it must not change.

It is 32 bytes, little-endian: 48 bits of the context's hash above a 16-bit count, and six cells.
A cell is a token above a 10-bit probability. The likeliest comes first, and an empty one is zero.
"""

import numpy as np

# A context is the latest tokens, oldest first, and is padded with `NO_TOKEN` at its start.
CONTEXT_TOKENS, NO_TOKEN = 6, -1
CELLS, CHANCE_BITS, COUNT_BITS = 6, 10, 16
CERTAIN, MAX_COUNT = (1 << CHANCE_BITS) - 1, (1 << COUNT_BITS) - 1
ENTRY = np.dtype([("head", "<u8"), ("cells", "<i4", CELLS)])
# Any odd number whose bits look random spreads a token over the hash's high bits.
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def keys_of(contexts: np.ndarray, pattern: int, is_text: bool = False) -> np.ndarray:
    """The 48-bit hashes `[n]` of `contexts` `[n, 6]`.

    Bit k of `pattern` says whether the token k places before the last one counts.
    """
    hashes = np.full(len(contexts), 2 * pattern + is_text + 1, np.uint64) * _FACTOR
    for lag in (lag for lag in range(CONTEXT_TOKENS) if pattern >> lag & 1):
        hashes = (hashes + contexts[:, -1 - lag].astype(np.uint32)) * _FACTOR
        hashes ^= hashes >> np.uint64(29)
    return hashes >> np.uint64(COUNT_BITS)


def contexts_in(tokens: np.ndarray) -> np.ndarray:
    """Int32 `[n, 6]`: the context that ends with each of `tokens` `[n]`."""
    padded = np.concatenate(([NO_TOKEN] * (CONTEXT_TOKENS - 1), tokens)).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT_TOKENS).copy()
