"""Merges what the sources offer after one node, and learns how far to believe each.

An offer's odds are its confidence over what its source leaves to all other tokens, times a learnt
factor. A token's probability is the sum of its odds, over one plus the sum of all odds. So sources
that agree strengthen each other, and a sure source silences an unsure one.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from drafters.base import Children

# No source is believed to be surer than this.
LEAST_DOUBT = 0.01
# A later source has seen the same text, so an earlier one's odds add little to its own.
FIRST_EARLIER_FACTOR = 0.4
# The Fisher information that a factor starts with, and the most that it gathers for one row. A
# source's factor moves fast, so that a wrong one is found out within a few rounds.
SOURCE_INFORMATION, LEVEL_INFORMATION = (0.5, 12.0), (5.0, 60.0)
MAX_LOG_FACTOR = 10.0


class Factor:
    """A factor on odds, fitted by Newton steps on each outcome's likelihood."""

    __slots__ = ("_information", "_log", "_most", "value")

    def __init__(self, value: float, information: tuple[float, float]) -> None:
        self.value, self._log = value, math.log(value)
        self._information, self._most = information

    def add(self, hits: float, expected: float, rows: int) -> None:
        self._information = min(self._information + expected * (1 - expected), self._most * rows)
        log = self._log + (hits - expected) / self._information
        self._log = max(-MAX_LOG_FACTOR, min(log, MAX_LOG_FACTOR))
        self.value = math.exp(self._log)


class Offer(NamedTuple):
    """`share` is this source's part of the token's probability."""

    token: int
    share: float
    source: str
    level: Factor


class Calibration:
    """Each source has a factor, and one for each level of confidence, before others and not."""

    def __init__(self) -> None:
        self._sources: dict[str, Factor] = {}
        self._levels: dict[tuple[str, int, bool], Factor] = {}

    def merged(self, offered: Sequence[tuple[str, Children]]) -> list[Offer]:
        """`offered` has the sources that offer anything."""
        found, total = [], 1.0
        for source, children in offered:
            is_earlier = source != offered[-1][0]
            if source not in self._sources:
                self._sources[source] = Factor(1.0, SOURCE_INFORMATION)
            doubt = max(LEAST_DOUBT, 1 - sum([confidence for _, confidence in children]))
            scale = self._sources[source].value / doubt
            for token, confidence in children:
                # The levels double in odds.
                key = (source, math.frexp((confidence + 0.03) / (1.03 - confidence))[1], is_earlier)
                if not (level := self._levels.get(key)):
                    first = FIRST_EARLIER_FACTOR if is_earlier else 1.0
                    level = self._levels[key] = Factor(first, LEVEL_INFORMATION)
                total += (odds := confidence * scale * level.value)
                found.append((token, odds, source, level))
        return [Offer(token, odds / total, source, level) for token, odds, source, level in found]

    def learn(self, offers: Sequence[Offer], token: int, rows: int) -> None:
        """`token` followed. A batch of more `rows` remembers more outcomes."""
        right = sum([offer.share for offer in offers if offer.token == token])
        totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for offered, share, source, level in offers:
            hit = share / right if offered == token and right else 0.0
            level.add(hit, share, rows)
            totals[source][0] += hit
            totals[source][1] += share
        for source, (hits, expected) in totals.items():
            self._sources[source].add(hits, expected, rows)
