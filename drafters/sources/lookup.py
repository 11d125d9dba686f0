"""Drafts that copy what followed an earlier occurrence of the latest tokens.

This is prompt lookup (Saxena, 2023), with an index in place of a search, so that a round costs the
same at any context length.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from drafters.base import Draft, Request
from drafters.sources.suffixes import SUFFIX_LENGTHS, SuffixTable

# The length of a match that is about as likely to continue as to end.
EVEN_MATCH = 2.5
# Work counts a token in one pass of NumPy, about 10 ns. A token that Python follows costs this.
FOLLOW_WORK = 512
# What a call spends on long prompts, but for its last step. A row has no draft until it is done.
CALL_WORK = 1 << 18
# A new table beats following the new tokens once they are this many, and this share of the text.
MIN_TABLE_TOKENS, MIN_TABLE_SHARE = 64, 1 / 256
# The least work of a step, since a call to NumPy has a cost of its own.
STEP_WORK = 2048
# A match is compared this many tokens at a time while it holds.
STRIDE = 256


class Lookup:
    def __init__(self) -> None:
        self._indexes: defaultdict[int, _Index] = defaultdict(_Index)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Draft]:
        drafts, work = {}, CALL_WORK
        for row, (context, limit, _) in requests.items():
            index = self._indexes[row]
            work = index.catch_up(context, work)
            if index.matched and index.seen == len(context):
                # A copy that reaches the end repeats its own tokens, as a repeating list does.
                run = list(context[index.source : index.source + limit])
                tokens = (run * -(-limit // len(run)))[:limit]
                lengths = range(index.matched, index.matched + limit)
                drafts[row] = Draft(tokens, [n / (n + EVEN_MATCH) for n in lengths])
        return drafts

    def forget(self, row: int) -> None:
        self._indexes.pop(row, None)


class _Index:
    """The last `matched` of the context's first `seen` tokens also occur just before `source`.

    A match grows while it holds. A long stretch of text is indexed in a table, and the tokens after
    it in a dict.
    """

    def __init__(self) -> None:
        self.source = self.matched = self.seen = 0
        self._table: SuffixTable | None = None
        self._latest_ends: dict[tuple[int, ...], int] = {}
        self._steps: Iterator[int] | None = None

    def catch_up(self, context: Sequence[int], work: int) -> int:
        """Returns the work that is left."""
        fresh = len(context) - self.seen
        if not self._steps and fresh > max(MIN_TABLE_TOKENS, MIN_TABLE_SHARE * len(context)):
            self._steps = self._read_in_steps(context)
        while self._steps and work > 0:
            if (cost := next(self._steps, None)) is None:
                self._steps = None
            work -= max(cost or 0, STEP_WORK)
        if not self._steps:
            for end in range(self.seen + 1, len(context) + 1):
                self._follow(context, end)
                for length in SUFFIX_LENGTHS:
                    if length <= end:
                        self._latest_ends[tuple(context[end - length : end])] = end
        return work

    def _read_in_steps(self, context: Sequence[int]) -> Iterator[int]:
        """Indexes the whole context anew, and yields each step's work."""
        self._table, self._latest_ends = (table := SuffixTable(context)), {}
        yield from table.build()
        # No match outlasts three tokens that are new together, so nothing before them matters.
        if (start := table.last_new_triple() - 2) > self.seen:
            self.seen, self.matched = start, 0
        while (at := self.seen) < table.length:
            count = min(STRIDE, table.length - at)
            if self.matched >= SUFFIX_LENGTHS[-1] and (
                context[at : at + count] == context[self.source : self.source + count]
            ):
                self.source += count
                self.matched += count
                self.seen += count
                yield FOLLOW_WORK
                continue
            for end in range(at + 1, at + count + 1):
                self._follow(context, end)
            yield count * FOLLOW_WORK

    def _follow(self, context: Sequence[int], end: int) -> None:
        """Moves on by one token: the match grows, or the longest indexed suffix replaces it."""
        holds = self.matched and context[self.source] == context[end - 1]
        self.source, self.matched = (self.source + 1, self.matched + 1) if holds else (0, 0)
        self.seen = end
        for length in SUFFIX_LENGTHS:
            if self.matched < length < end:
                suffix = tuple(context[end - length : end])
                found = self._latest_ends.get(suffix)
                if not found and self._table:
                    found = self._table.find(suffix, end)
                if not found:
                    break
                self.source, self.matched = found, length
