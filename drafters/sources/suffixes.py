"""Finds where a few tokens occur in a long text, by sorted hashes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

# The lengths of the suffixes that are indexed.
SUFFIX_LENGTHS = (1, 2, 3, 5, 8)
# Any odd number whose bits look random spreads a token over the hash's high bits.
_FACTOR, _MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1
# A list's tokens are converted this many at a time.
_CHUNK = 1 << 16


class SuffixTable:
    """Indexes the context's present `length` tokens, in 40 bytes each.

    A key is the high bits of a suffix's hash, and then the position at which the suffix ends.
    """

    def __init__(self, context: Sequence[int]) -> None:
        self._context, self.length = context, len(context)
        self._ends = (1 << self.length.bit_length()) - 1
        self._keys: dict[int, memoryview] = {}

    def build(self) -> Iterator[int]:
        """Works in steps, and yields the number of tokens that each has passed over."""
        tokens = np.empty(self.length, np.int64)
        for start in range(0, self.length, _CHUNK):
            end = min(start + _CHUNK, self.length)
            tokens[start:end] = self._context[start:end]
            yield end - start
        hashes = np.zeros(self.length + 1, np.uint64)
        for length in range(1, SUFFIX_LENGTHS[-1] + 1):
            hashes = hashes[:-1]
            hashes += tokens[length - 1 :].view(np.uint64)
            hashes *= np.uint64(_FACTOR)
            if length in SUFFIX_LENGTHS:
                keys = hashes & np.uint64(_MASK ^ self._ends)
                keys |= np.arange(length, self.length + 1, dtype=np.uint64)
                keys.sort()
                # Bisecting a view takes a third of the time of a call to NumPy.
                self._keys[length] = keys.data
                yield self.length

    def find(self, suffix: tuple[int, ...], before: int) -> int:
        """The suffix's latest end that is less than `before`, or 0."""
        hashed, keys = 0, self._keys[len(suffix)]
        for token in suffix:
            hashed = (hashed + token) * _FACTOR & _MASK
        first = hashed & ~self._ends
        at = bisect_left(keys, first + min(before, self.length + 1))
        while (at := at - 1) >= 0 and (end := keys[at] - first) >= 0:
            # Two suffixes may share a hash.
            if tuple(self._context[end - len(suffix) : end]) == suffix:
                return end
        return 0

    def last_new_triple(self) -> int:
        """The end of three tokens that occur there for the first time, as late as is known."""
        keys, ends = np.asarray(self._keys[3]), np.uint64(self._ends)
        firsts = keys[1:][(keys[1:] ^ keys[:-1]) > ends]
        return int((firsts & ends).max(initial=0))
