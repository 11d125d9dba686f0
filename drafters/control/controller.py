"""Decides how many drafted tokens each row verifies, down to none.

It weighs the measured cost of a wider forward pass against the drafts' acceptance rates.
Its choices affect only the speed: see `drafters.verify`.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from drafters.base import Draft, Reader, Request, Source
from drafters.control.accounts import FIRST_CREDIT, Account
from drafters.control.costs import CostCurve
from drafters.control.estimates import Estimates
from drafters.control.stats import DraftStats

# A hit rate averages over about this many recent outcomes per row.
MEMORY = 48
# Later sources skip a row whose draft is already expected to yield this many tokens.
ENOUGH_TOKENS = 4.0


class Controller:
    """Runs one batch's rounds: `plan`, then the host verifies, then `learn`.

    If there is a `reader`, the host sends it the aux hidden states of every committed token.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        estimates: Estimates,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.stats = DraftStats()
        self._drafters = {name: source() for name, source in sources.items()}
        self.reader = next((d for d in self._drafters.values() if isinstance(d, Reader)), None)
        self._accounts: dict[str, dict[int, Account]] = {name: {} for name in sources}
        self._experience, self._clock = estimates, clock
        self._drafts: dict[str, Mapping[int, Draft]] = {}
        self._chosen: dict[int, tuple[str, list[float]]] = {}
        self._displaced: dict[int, list[float]] = {}
        self._widths: dict[int, int] = {}
        self._lengths: dict[int, int] = {}
        self._started = 0.0
        self._previous: tuple[CostCurve, int, float] | None = None

    def plan(self, requests: Mapping[int, Request]) -> dict[int, Sequence[int]]:
        """The drafted tokens to verify in each row of the next pass. A `limit` may be 0 here."""
        draft_started = self._clock()
        self._propose({row: r for row, r in requests.items() if r.limit}, len(requests))
        self._chosen, self._displaced = {}, {}
        self._lengths = {row: len(request.context) for row, request in requests.items()}
        for name, drafts in self._drafts.items():
            for row, draft in drafts.items():
                estimates = self._experience.chances(name, draft, self._other_draft(name, row))
                chances = list(estimates)[: requests[row].limit]
                if row not in self._chosen or sum(chances) > sum(self._chosen[row][1]):
                    self._displaced[row] = self._chosen.get(row, ("", []))[1]
                    self._chosen[row] = (name, chances)

        by_row = {row: chances for row, (_, chances) in self._chosen.items()}
        if self._experience.ignores_cost:
            widths = Counter({row: len(chances) for row, chances in by_row.items()})
        else:
            widths = self._experience.picker(len(requests)).pick(by_row, len(requests))
        self._widths = {row: widths[row] for row in requests}
        self._started = self._clock()
        self.stats.draft_seconds += self._started - draft_started
        return {
            row: self._drafts[self._chosen[row][0]][row].tokens[:width] if width else ()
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
        self._score_drafts(written)
        self.stats.verify_seconds += seconds
        for row, width in self._widths.items():
            if written[row]:
                source = self._chosen[row][0] if width else ""
                self.stats.count(self._lengths[row], source, width, len(written[row]))

    def forget(self, row: int) -> None:
        """Drops a finished row's state, for continuous batching."""
        for drafter in self._drafters.values():
            drafter.forget(row)

    def swap(self, name: str, source: Source) -> Reader:
        """Between rounds, adds or replaces a block drafter. It starts with no context."""
        drafter = source()
        assert isinstance(drafter, Reader)
        self._drafters[name], self._accounts[name], self.reader = drafter, {}, drafter
        return drafter

    def _score_drafts(self, written: Mapping[int, Sequence[int]]) -> None:
        """Updates the hit rates. Unverified drafts count too, so rates move even at width 0."""
        memory = MEMORY * len(written)
        for name, drafts in self._drafts.items():
            for row, draft in drafts.items():
                rates = self._experience.rates(name, draft, self._other_draft(name, row))
                for token, drafted, rate in zip(written[row], draft.tokens, rates, strict=False):
                    rate.add(token == drafted, memory)
                    if token != drafted:
                        break

    def _other_draft(self, source: str, row: int) -> Sequence[int]:
        others = (d[row].tokens for name, d in self._drafts.items() if name != source and row in d)
        return next(others, ())

    def _pay_sources(self, seconds: float, plain_seconds: float) -> None:
        """Credits the expected saving, so that one unlucky round does not switch a source off.

        What an earlier source's draft would have saved does not count.
        """
        rows, earned = len(self._widths), dict.fromkeys(self._drafters, 0.0)
        worth = plain_seconds / rows
        cost = (seconds - plain_seconds) / max(1, sum(self._widths.values()))
        for row, (name, chances) in self._chosen.items():
            saved = sum(chance * worth - cost for chance in chances[: self._widths[row]])
            anyway = sum(max(0.0, chance * worth - cost) for chance in self._displaced[row])
            earned[name] += max(0.0, saved - anyway)
        for name, saving in earned.items():
            self._account(name, rows).earn(saving, plain_seconds)

    def _account(self, source: str, rows: int) -> Account:
        """Batch sizes within a factor of two share an account: a source may pay only at some."""
        accounts = self._accounts[source]
        # Only the first gets free credit, or a shrinking batch would run a trial at every size.
        return accounts.setdefault(rows.bit_length(), Account(0 if accounts else FIRST_CREDIT))

    def _propose(self, requests: Mapping[int, Request], rows: int) -> None:
        self._drafts = {}
        for name, drafter in self._drafters.items():
            requests = {row: r for row, r in requests.items() if not self._has_enough(row)}
            account = self._account(name, rows)
            if requests and (account.can_pay or self._experience.ignores_cost):
                started = self._clock()
                self._drafts[name] = drafter.propose(requests)
                account.charge(self._clock() - started)

    def _has_enough(self, row: int) -> bool:
        proposals = ((name, drafts[row]) for name, drafts in self._drafts.items() if row in drafts)
        return any(sum(self._experience.chances(*pair)) >= ENOUGH_TOKENS for pair in proposals)
