"""Drafts that copy what followed an earlier occurrence of the latest tokens.

This is prompt lookup (Saxena, 2023), with an index in place of a search, so that a round costs the
same at any context length.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from drafters.base import Draft, Request

# The lengths of the suffixes that are indexed, longest first. A match grows while it holds.
SUFFIX_LENGTHS = (8, 5, 3, 2, 1)
# The length of a match that is about as likely to continue as to end.
EVEN_MATCH = 2.5


class Lookup:
    def __init__(self) -> None:
        self._indexes: defaultdict[int, _Index] = defaultdict(_Index)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Draft]:
        drafts = {}
        for row, (context, limit, _) in requests.items():
            index = self._indexes[row]
            index.catch_up(context)
            if index.matched:
                # A copy that reaches the end repeats its own tokens, as a repeating list does.
                run = list(context[index.source : index.source + limit])
                tokens = (run * -(-limit // len(run)))[:limit]
                lengths = range(index.matched, index.matched + limit)
                drafts[row] = Draft(tokens, [n / (n + EVEN_MATCH) for n in lengths])
        return drafts

    def forget(self, row: int) -> None:
        self._indexes.pop(row, None)


class _Index:
    """The context's last `matched` tokens also occur just before position `source`."""

    def __init__(self) -> None:
        self.source = self.matched = self._seen = 0
        self._latest_ends: dict[tuple[int, ...], int] = {}

    def catch_up(self, context: Sequence[int]) -> None:
        for end in range(self._seen + 1, len(context) + 1):
            if self.matched and context[self.source] == context[end - 1]:
                self.source, self.matched = self.source + 1, self.matched + 1
            else:
                self.matched = 0
            for length in SUFFIX_LENGTHS:
                if length <= end:
                    suffix = tuple(context[end - length : end])
                    if length > self.matched and suffix in self._latest_ends:
                        self.source, self.matched = self._latest_ends[suffix], length
                    self._latest_ends[suffix] = end
        self._seen = len(context)
