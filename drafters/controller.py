"""Decides how many drafted tokens each row verifies, down to none.

It weighs what a wider pass costs on this machine against how often such drafts have been right.
Its choices change the speed alone: see `drafters.acceptance`.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from drafters.costs import CostCurve
from drafters.interface import Draft, Request, Source
from drafters.widths import TRIAL_SHARE, WidthPicker

# A hit rate follows about this many outcomes for each row. A source's own guess counts as a few.
MEMORY, GUESS_WEIGHT = 48, 2
NEGLIGIBLE_CHANCE = 0.08
# A source starts with, and can save up, the time of this many passes.
CREDIT_PASSES = 2


@dataclass
class HitRate:
    rate: float
    weight: int = GUESS_WEIGHT

    def add(self, hit: bool, memory: int) -> None:
        self.weight = min(self.weight + 1, memory)
        self.rate += (hit - self.rate) / self.weight


@dataclass
class Experience:
    """What is learnt about one model and machine, and kept from one batch to the next."""

    pickers: dict[int, WidthPicker] = field(default_factory=dict)
    hit_rates: dict[tuple[str, int], HitRate] = field(default_factory=dict)

    def picker(self, rows: int) -> WidthPicker:
        """Batch sizes within a factor of two share one."""
        if (size := rows.bit_length()) not in self.pickers:
            self.pickers[size] = WidthPicker()
        return self.pickers[size]

    def hit_rate(self, source: str, confidence: float) -> HitRate:
        # Grades are finer near certainty, where a small difference decides a long draft.
        grade = int(-2.5 * math.log2(max(1 - confidence, 0.03)))
        if (source, grade) not in self.hit_rates:
            self.hit_rates[source, grade] = HitRate(confidence)
        return self.hit_rates[source, grade]

    def chances(self, source: str, draft: Draft) -> Iterator[float]:
        """The chance that the draft is right up to each slot, while that is worth knowing."""
        chance = 1.0
        for confidence in draft.confidences:
            if (chance := chance * self.hit_rate(source, confidence).rate) < NEGLIGIBLE_CHANCE:
                return
            yield chance


@dataclass
class _Account:
    """A source is asked only while the time that it saves covers the time that it takes.

    One that saves nothing still earns a small share of the time, to show that it has improved.
    """

    credit: float = 0.0
    last_seconds: float = 0.0

    def charge(self, seconds: float) -> None:
        # A cost counts once it repeats: reading the prompt, or a pause, says nothing of the next.
        self.credit -= min(seconds, self.last_seconds)
        self.last_seconds = seconds


class Controller:
    """Runs one batch's rounds: `plan`, then the host verifies, then `learn`."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        experience: Experience,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafted = self.accepted = 0
        self._drafters = {name: source() for name, source in sources.items()}
        self._accounts = {name: _Account() for name in sources}
        self._experience, self._clock = experience, clock
        self._offers: dict[str, Mapping[int, Draft]] = {}
        self._chosen: dict[int, tuple[str, list[float]]] = {}
        self._widths: dict[int, int] = {}
        self._started = 0.0
        self._previous: tuple[CostCurve, int, float] | None = None

    def plan(self, requests: Mapping[int, Request]) -> dict[int, Sequence[int]]:
        """The drafted tokens to verify in each row of the next pass. A `limit` may be 0 here."""
        self._ask({row: request for row, request in requests.items() if request.limit})
        self._chosen = {}
        for name, drafts in self._offers.items():
            for row, draft in drafts.items():
                own = list(self._experience.chances(name, draft))[: requests[row].limit]
                if row not in self._chosen or sum(own) > sum(self._chosen[row][1]):
                    self._chosen[row] = (name, own)

        chances = {row: own for row, (_, own) in self._chosen.items()}
        widths = self._experience.picker(len(requests)).pick(chances, len(requests))
        self._widths = {row: widths[row] for row in requests}
        self._started = self._clock()
        return {
            row: self._offers[self._chosen[row][0]][row].tokens[:width] if width else ()
            for row, width in self._widths.items()
        }

    def learn(self, written: Mapping[int, Sequence[int]], pass_ended: float) -> None:
        """Takes each row's new tokens, and the clock's reading when the logits were ready."""
        seconds, rows = max(pass_ended - self._started, 1e-9), len(self._widths)
        tokens = rows + sum(self._widths.values())
        curve = self._experience.picker(rows).costs
        if self._previous and self._previous[0] is curve and self._previous[1] != tokens:
            curve.learn(tokens, self._previous[1], seconds / self._previous[2])
        self._pay_sources(seconds, seconds * curve.relative(rows) / curve.relative(tokens))
        self._previous = (curve, tokens, seconds)
        self._score_offers(written)
        self.drafted += tokens - rows
        self.accepted += sum(map(len, written.values())) - rows

    def forget(self, row: int) -> None:
        """For a batch that sequences join and leave, as in a server."""
        for drafter in self._drafters.values():
            drafter.forget(row)

    def _score_offers(self, written: Mapping[int, Sequence[int]]) -> None:
        """Drafts that were not verified are scored too, so a width of zero still teaches."""
        memory = MEMORY * len(written)
        for name, drafts in self._offers.items():
            for row, draft in drafts.items():
                for token, drafted, confidence in zip(written[row], *draft, strict=False):
                    self._experience.hit_rate(name, confidence).add(token == drafted, memory)
                    if token != drafted:
                        break

    def _pay_sources(self, seconds: float, plain_seconds: float) -> None:
        """Credits the expected saving, so that one unlucky round does not silence a source."""
        drafted = sum(self._widths.values())
        for row, (name, chances) in self._chosen.items():
            if width := self._widths[row]:
                saved = sum(chances[:width]) * plain_seconds / len(self._widths)
                spent = (seconds - plain_seconds) * width / drafted
                self._accounts[name].credit += max(0.0, saved - spent)
        income = (TRIAL_SHARE if self._previous else CREDIT_PASSES) * plain_seconds
        for account in self._accounts.values():
            account.credit = min(account.credit + income, CREDIT_PASSES * plain_seconds)

    def _ask(self, requests: Mapping[int, Request]) -> None:
        self._offers = {}
        for name, drafter in self._drafters.items():
            if requests and self._accounts[name].credit >= 0:
                started = self._clock()
                self._offers[name] = drafter.propose(requests)
                self._accounts[name].charge(self._clock() - started)
