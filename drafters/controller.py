"""Decides how many drafted tokens each row verifies, down to none.

It weighs what a wider pass costs on this machine against how often such drafts have been right.
Its choices change the speed alone: see `drafters.acceptance`.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from drafters.costs import CostCurve
from drafters.experience import Experience
from drafters.interface import Draft, Reader, Request, Source
from drafters.record import Record
from drafters.widths import TRIAL_SHARE

# A hit rate follows about this many outcomes for each row.
MEMORY = 48
# A source starts with, and can save up, the time of this many passes.
CREDIT_PASSES = 2
# Later sources are not asked for a row whose draft already promises this many tokens.
ENOUGH_TOKENS = 4.0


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
    """Runs one batch's rounds: `plan`, then the host verifies, then `learn`.

    If there is a `reader`, the host shows it the features of every token that is committed.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        experience: Experience,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.record = Record()
        self._drafters = {name: source() for name, source in sources.items()}
        self.reader = next((d for d in self._drafters.values() if isinstance(d, Reader)), None)
        self._accounts = {name: _Account() for name in sources}
        self._experience, self._clock = experience, clock
        self._offers: dict[str, Mapping[int, Draft]] = {}
        self._chosen: dict[int, tuple[str, list[float]]] = {}
        self._displaced: dict[int, list[float]] = {}
        self._widths: dict[int, int] = {}
        self._lengths: dict[int, int] = {}
        self._started = 0.0
        self._previous: tuple[CostCurve, int, float] | None = None

    def plan(self, requests: Mapping[int, Request]) -> dict[int, Sequence[int]]:
        """The drafted tokens to verify in each row of the next pass. A `limit` may be 0 here."""
        asked = self._clock()
        self._ask({row: request for row, request in requests.items() if request.limit})
        self._chosen, self._displaced = {}, {}
        self._lengths = {row: len(request.context) for row, request in requests.items()}
        for name, drafts in self._offers.items():
            for row, draft in drafts.items():
                every = self._experience.chances(name, draft, self._rival(name, row))
                own = list(every)[: requests[row].limit]
                if row not in self._chosen or sum(own) > sum(self._chosen[row][1]):
                    self._displaced[row] = self._chosen.get(row, ("", []))[1]
                    self._chosen[row] = (name, own)

        chances = {row: own for row, (_, own) in self._chosen.items()}
        if self._experience.ignores_cost:
            widths = Counter({row: len(own) for row, own in chances.items()})
        else:
            widths = self._experience.picker(len(requests)).pick(chances, len(requests))
        self._widths = {row: widths[row] for row in requests}
        self._started = self._clock()
        self.record.draft_seconds += self._started - asked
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
        self.record.verify_seconds += seconds
        for row, width in self._widths.items():
            if written[row]:
                source = self._chosen[row][0] if width else ""
                self.record.count(self._lengths[row], source, width, len(written[row]))

    def forget(self, row: int) -> None:
        """For a batch that sequences join and leave, as in a server."""
        for drafter in self._drafters.values():
            drafter.forget(row)

    def swap(self, name: str, source: Source) -> Reader:
        """Between rounds, puts in a block drafter or replaces it. It has observed nothing yet."""
        drafter = source()
        assert isinstance(drafter, Reader)
        self._drafters[name], self._accounts[name], self.reader = drafter, _Account(), drafter
        return drafter

    def _score_offers(self, written: Mapping[int, Sequence[int]]) -> None:
        """Drafts that were not verified are scored too, so a width of zero still teaches."""
        memory = MEMORY * len(written)
        for name, drafts in self._offers.items():
            for row, draft in drafts.items():
                rates = self._experience.rates(name, draft, self._rival(name, row))
                for token, drafted, rate in zip(written[row], draft.tokens, rates, strict=False):
                    rate.add(token == drafted, memory)
                    if token != drafted:
                        break

    def _rival(self, source: str, row: int) -> Sequence[int]:
        others = (d[row].tokens for name, d in self._offers.items() if name != source and row in d)
        return next(others, ())

    def _pay_sources(self, seconds: float, plain_seconds: float) -> None:
        """Credits the expected saving, so that one unlucky round does not silence a source.

        What an earlier source's draft would have saved does not count.
        """
        worth = plain_seconds / len(self._widths)
        cost = (seconds - plain_seconds) / max(1, sum(self._widths.values()))
        for row, (name, chances) in self._chosen.items():
            saved = sum(chance * worth - cost for chance in chances[: self._widths[row]])
            anyway = sum(max(0.0, chance * worth - cost) for chance in self._displaced[row])
            self._accounts[name].credit += max(0.0, saved - anyway)
        income = (TRIAL_SHARE if self._previous else CREDIT_PASSES) * plain_seconds
        for account in self._accounts.values():
            account.credit = min(account.credit + income, CREDIT_PASSES * plain_seconds)

    def _ask(self, requests: Mapping[int, Request]) -> None:
        self._offers = {}
        for name, drafter in self._drafters.items():
            requests = {row: own for row, own in requests.items() if not self._has_enough(row)}
            if requests and (self._accounts[name].credit >= 0 or self._experience.ignores_cost):
                started = self._clock()
                self._offers[name] = drafter.propose(requests)
                self._accounts[name].charge(self._clock() - started)

    def _has_enough(self, row: int) -> bool:
        offers = ((name, drafts[row]) for name, drafts in self._offers.items() if row in drafts)
        return any(sum(self._experience.chances(*offer)) >= ENOUGH_TOKENS for offer in offers)
