"""Decides how many drafted tokens each row verifies, down to none.

It weighs the measured cost of a wider forward pass against the drafts' acceptance rates.
Its choices affect only the speed: see `drafters.verify`.
"""

import functools
import itertools
import operator
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch

from drafters.base import DeviceDrafts, Draft, Reader, Request, Source
from drafters.control.accounts import FIRST_CREDIT, Account
from drafters.control.clock import Instant, now
from drafters.control.costs import CostCurve
from drafters.control.estimates import ROW_WEIGHT, Estimates, Forecast
from drafters.control.stats import DraftStats

# A hit rate averages over about this many recent outcomes per row.
MEMORY = 48
# Later sources skip a row whose draft is already expected to yield this many tokens.
ENOUGH_TOKENS = 4.0
# On a GPU, a source may load kernels and capture graphs in several calls in a row.
GPU_ONE_OFFS = 3


class Controller:
    """Runs one batch's rounds: `plan`, then the host verifies, then `learn`.

    If there is a `reader`, the host sends it the aux hidden states of every committed token.

    Attributes:
        clock: its readings are subtracted only in `learn`, so they may be a GPU's events.
        unread: this round's drafts that are still on the GPU, after `run_ahead_of`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        estimates: Estimates,
        clock: Callable[[], Instant] = time.perf_counter,
        is_gpu: bool = False,
    ) -> None:
        self.stats, self.clock = DraftStats(), clock
        self.unread: DeviceDrafts | None = None
        self._drafters = {name: source() for name, source in sources.items()}
        self.reader = next((d for d in self._drafters.values() if isinstance(d, Reader)), None)
        self._accounts: dict[str, dict[int, Account]] = {name: {} for name in sources}
        self._experience, self._is_gpu, self._takes_futures = estimates, is_gpu, False
        self._forecasts: dict[int, Forecast] = {}
        self._calls: list[tuple[Account, Instant, Instant]] = []
        self._drafts: dict[str, Mapping[int, Draft]] = {}
        self._chosen: dict[int, tuple[str, list[float]]] = {}
        self._displaced: dict[int, list[float]] = {}
        self._widths: dict[int, int] = {}
        self._lengths: dict[int, int] = {}
        self._draft_started: Instant = 0.0
        self._started: Instant = 0.0
        self._previous: tuple[CostCurve, int, float] | None = None

    def run_ahead_of(self, gpu: torch.device) -> None:
        """From now on `plan` never waits for the GPU, and the host must verify `unread` drafts.

        Their widths come from the rows' earlier drafts.
        """
        self.clock, self._is_gpu, self._takes_futures = functools.partial(now, gpu), True, True

    def plan(self, requests: Mapping[int, Request]) -> dict[int, Sequence[int]]:
        """The drafted tokens to verify in each row of the next pass. A `limit` may be 0 here.

        Negative ones are the `futures` of `unread`.
        """
        self._draft_started = self.clock()
        self._propose({row: r for row, r in requests.items() if r.limit}, len(requests))
        self._chosen, self._displaced = {}, {}
        self._lengths = {row: len(request.context) for row, request in requests.items()}
        for name, drafts in self._drafts.items():
            for row in drafts:
                chances = self._chances(name, row, self._other_draft(name, row))
                chances = chances[: requests[row].limit]
                if row not in self._chosen or sum(chances) > sum(self._chosen[row][1]):
                    self._displaced[row] = self._chosen.get(row, ("", []))[1]
                    self._chosen[row] = (name, chances)

        by_row = {row: chances for row, (_, chances) in self._chosen.items()}
        if self._experience.ignores_cost:
            widths = Counter({row: len(chances) for row, chances in by_row.items()})
        else:
            picker = self._experience.picker(len(requests), self._is_gpu)
            widths = picker.pick(by_row, len(requests))
        self._widths = {row: widths[row] for row in requests}
        planned: dict[int, Sequence[int]] = dict.fromkeys(requests, ())
        futures = self.unread.futures() if self.unread else {}
        for row, (name, _) in self._chosen.items():
            drafts = self._drafts[name]
            tokens = futures[row] if drafts is self.unread else drafts[row].tokens
            planned[row] = tokens[: widths[row]]
        self._started = self.clock()
        return planned

    def learn(self, written: Mapping[int, Sequence[int]], pass_ended: Instant) -> None:
        """Takes each row's new tokens, and the clock's reading when the logits were ready."""
        seconds, rows = max(pass_ended - self._started, 1e-9), len(self._widths)
        tokens = rows + sum(self._widths.values())
        curve = self._experience.picker(rows, self._is_gpu).costs
        if curve.confirm(tokens, seconds):
            if self._previous and self._previous[0] is curve and self._previous[1] != tokens:
                curve.learn(tokens, self._previous[1], seconds / self._previous[2])
            for account, started, ended in self._calls:
                account.charge(ended - started)
            self._pay_sources(seconds, seconds * curve.relative(rows) / curve.relative(tokens))
            self._previous = (curve, tokens, seconds)
        self._score_drafts(written)
        self.stats.draft_seconds += self._started - self._draft_started
        self.stats.verify_seconds += seconds
        for row, width in self._widths.items():
            if written[row]:
                source = self._chosen[row][0] if width else ""
                self.stats.count(self._lengths[row], source, width, len(written[row]))

    def forget(self, row: int) -> None:
        """Drops a finished row's state, for continuous batching."""
        self._forecasts.pop(row, None)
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
                if drafts is self.unread:
                    self._update_forecasts(name, row, draft)
                rates = self._experience.rates(name, draft, self._other_draft(name, row))
                for token, drafted, rate in zip(written[row], draft.tokens, rates, strict=False):
                    rate.add(token == drafted, memory)
                    if token != drafted:
                        break

    def _update_forecasts(self, source: str, row: int, draft: Draft) -> None:
        rates = (hit_rate.rate for hit_rate in self._experience.rates(source, draft, ()))
        chances = list(itertools.accumulate(rates, operator.mul))
        self._forecast(source, row).add(chances)
        self._experience.forecast(source).add(chances)

    def _forecast(self, source: str, row: int) -> Forecast:
        if row not in self._forecasts:
            self._forecasts[row] = Forecast(
                ROW_WEIGHT, [*self._experience.forecast(source).chances]
            )
        return self._forecasts[row]

    def _chances(self, source: str, row: int, other: Sequence[int] = ()) -> list[float]:
        if self.unread and self._drafts[source] is self.unread:
            return self._forecast(source, row).up_to(self.unread.lengths[row])
        return list(self._experience.chances(source, self._drafts[source][row], other))

    def _other_draft(self, source: str, row: int) -> Sequence[int]:
        # The rates are learnt by what is known when they are used.
        if self.unread:
            return ()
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
        new = Account(0 if accounts else FIRST_CREDIT, GPU_ONE_OFFS if self._is_gpu else 1)
        return accounts.setdefault(rows.bit_length(), new)

    def _propose(self, requests: Mapping[int, Request], rows: int) -> None:
        self._drafts, self._calls, self.unread = {}, [], None
        for name, drafter in self._drafters.items():
            requests = {row: r for row, r in requests.items() if not self._has_enough(row)}
            account = self._account(name, rows)
            if requests and (account.can_pay or self._experience.ignores_cost):
                started, drafts = self.clock(), drafter.propose(requests)
                if isinstance(drafts, DeviceDrafts) and self._takes_futures and not self.unread:
                    self._drafts[name] = self.unread = drafts
                else:
                    self._drafts[name] = dict(drafts)
                self._calls.append((account, started, self.clock()))

    def _has_enough(self, row: int) -> bool:
        names = (name for name, drafts in self._drafts.items() if row in drafts)
        return any(sum(self._chances(name, row)) >= ENOUGH_TOKENS for name in names)
