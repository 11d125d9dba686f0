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
from dataclasses import dataclass, field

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


@dataclass
class Round:
    """What `plan` has done for one pass.

    Attributes:
        unseen: for each row, the most tokens that earlier passes may have written past its context.
        lengths: of the contexts, as the sources saw them.
        chosen: each row's source, and the chances that its draft is right up to each slot.
        displaced: the chances of the earlier source's draft that it has beaten.
        widths: how many drafted tokens each row verifies.
        block: the tokens that each row is padded to, if rows are padded.
    """

    requests: Mapping[int, Request]
    unseen: Mapping[int, int]
    lengths: dict[int, int]
    draft_started: Instant
    started: Instant = 0.0
    calls: list[tuple[Account, Instant, Instant]] = field(default_factory=list)
    drafts: dict[str, Mapping[int, Draft]] = field(default_factory=dict)
    unread: DeviceDrafts | None = None
    chosen: dict[int, tuple[str, list[float]]] = field(default_factory=dict)
    displaced: dict[int, list[float]] = field(default_factory=dict)
    widths: dict[int, int] = field(default_factory=dict)
    block: int | None = None

    @property
    def tokens(self) -> int:
        rows = len(self.widths)
        return rows * self.block if self.block else rows + sum(self.widths.values())

    def other_draft(self, source: str, row: int) -> Sequence[int]:
        # The rates are learnt by what is known when they are used.
        if self.unread:
            return ()
        others = (d[row].tokens for name, d in self.drafts.items() if name != source and row in d)
        return next(others, ())


class Controller:
    """Runs one batch's rounds: `plan`, then the host verifies, then `learn`.

    If there is a `reader`, the host sends it the aux hidden states of every committed token.

    Attributes:
        clock: its readings are subtracted only in `learn`, so they may be a GPU's events.
        round: the latest plan. A host that plans again before it learns keeps this for `learn`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        estimates: Estimates,
        clock: Callable[[], Instant] = time.perf_counter,
        is_gpu: bool = False,
    ) -> None:
        self.stats, self.clock = DraftStats(), clock
        self.round = Round({}, {}, {}, 0.0)
        self._drafters = {name: source() for name, source in sources.items()}
        self.reader = next((d for d in self._drafters.values() if isinstance(d, Reader)), None)
        self._accounts: dict[str, dict[int, Account]] = {name: {} for name in sources}
        self._experience, self._is_gpu, self._takes_futures = estimates, is_gpu, False
        self._forecasts: dict[int, Forecast] = {}
        self._previous: tuple[CostCurve, int, float] | None = None

    @property
    def unread(self) -> DeviceDrafts | None:
        """This round's drafts that are still on the GPU, after `run_ahead_of`."""
        return self.round.unread

    def run_ahead_of(self, gpu: torch.device) -> None:
        """From now on `plan` never waits for the GPU, and the host must verify `unread` drafts.

        Their widths come from the rows' earlier drafts.
        """
        self.clock, self._is_gpu, self._takes_futures = functools.partial(now, gpu), True, True

    def plan(
        self,
        requests: Mapping[int, Request],
        blocks: Sequence[int] = (),
        unseen: Mapping[int, int] | None = None,
    ) -> dict[int, Sequence[int]]:
        """The drafted tokens to verify in each row of the next pass. A `limit` may be 0 here.

        Negative ones are the `futures` of `unread`.

        Args:
            blocks: if the host pads all rows to one length, the lengths that it can run, from 1 up.
            unseen: as in `Round`. A draft from the host then starts with a guess of those tokens,
                and is longer by as many. Contexts must catch up before `learn`.
        """
        lengths = {row: len(request.context) for row, request in requests.items()}
        self.round = round = Round(requests, unseen or {}, lengths, self.clock())
        self._propose(round)
        for name, drafts in round.drafts.items():
            for row in drafts:
                chances = self._chances(round, name, row, round.other_draft(name, row))
                chances = chances[: requests[row].limit]
                if row not in round.chosen or sum(chances) > sum(round.chosen[row][1]):
                    round.displaced[row] = round.chosen.get(row, ("", []))[1]
                    round.chosen[row] = (name, chances)

        self._choose_widths(round, blocks)
        planned: dict[int, Sequence[int]] = dict.fromkeys(requests, ())
        futures = round.unread.futures() if round.unread else {}
        for row, (name, _) in round.chosen.items():
            if not (width := round.widths[row]):
                continue
            if (drafts := round.drafts[name]) is round.unread:
                planned[row] = futures[row][:width]
            else:
                planned[row] = drafts[row].tokens[: round.unseen.get(row, 0) + width]
        round.started = self.clock()
        return planned

    def learn(
        self, written: Mapping[int, Sequence[int]], pass_ended: Instant, round: Round | None = None
    ) -> None:
        """Takes each row's new tokens, and the clock's reading when the logits were ready."""
        round = round or self.round
        seconds, rows = max(pass_ended - round.started, 1e-9), len(round.widths)
        curve, tokens = self._experience.picker(rows, self._is_gpu).costs, round.tokens
        if curve.confirm(tokens, seconds):
            if self._previous and self._previous[0] is curve and self._previous[1] != tokens:
                curve.learn(tokens, self._previous[1], seconds / self._previous[2])
            for account, started, ended in round.calls:
                account.charge(ended - started)
            plain_seconds = seconds * curve.relative(rows) / curve.relative(tokens)
            self._pay_sources(round, seconds, plain_seconds)
            self._previous = (curve, tokens, seconds)
        self._score_drafts(round, written)
        self.stats.draft_seconds += round.started - round.draft_started
        self.stats.verify_seconds += seconds
        for row, width in round.widths.items():
            if written[row]:
                source = round.chosen[row][0] if width else ""
                self.stats.count(round.lengths[row], source, width, len(written[row]))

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

    def _choose_widths(self, round: Round, blocks: Sequence[int]) -> None:
        by_row = {row: chances for row, (_, chances) in round.chosen.items()}
        rows, ignores_cost = len(round.requests), self._experience.ignores_cost
        picker = self._experience.picker(rows, self._is_gpu)
        if blocks:
            round.block = blocks[-1] if ignores_cost else picker.pick_block(by_row, rows, blocks)
            # Padding costs what a drafted token does, however unlikely that is.
            most = round.block - 1
            widths = Counter({row: min(most, round.requests[row].limit) for row in by_row})
        elif ignores_cost:
            widths = Counter({row: len(chances) for row, chances in by_row.items()})
        else:
            widths = picker.pick(by_row, rows)
        round.widths = {row: widths[row] for row in round.requests}

    def _score_drafts(self, round: Round, written: Mapping[int, Sequence[int]]) -> None:
        """Updates the hit rates. Unverified drafts count too, so rates move even at width 0."""
        memory = MEMORY * len(written)
        for name, drafts in round.drafts.items():
            for row, draft in drafts.items():
                tokens = written[row]
                if drafts is round.unread:
                    self._update_forecasts(name, row, draft)
                elif round.unseen.get(row):
                    tokens = [*round.requests[row].context[round.lengths[row] :], *tokens]
                rates = self._experience.rates(name, draft, round.other_draft(name, row))
                for token, drafted, rate in zip(tokens, draft.tokens, rates, strict=False):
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

    def _chances(
        self, round: Round, source: str, row: int, other: Sequence[int] = ()
    ) -> list[float]:
        if round.unread and round.drafts[source] is round.unread:
            return self._forecast(source, row).up_to(round.unread.lengths[row])
        chances = self._experience.chances(source, round.drafts[source][row], other)
        return list(chances)[round.unseen.get(row, 0) :]

    def _pay_sources(self, round: Round, seconds: float, plain_seconds: float) -> None:
        """Credits the expected saving, so that one unlucky round does not switch a source off.

        What an earlier source's draft would have saved does not count.
        """
        rows, earned = len(round.widths), dict.fromkeys(self._drafters, 0.0)
        worth = plain_seconds / rows
        cost = (seconds - plain_seconds) / max(1, sum(round.widths.values()))
        for row, (name, chances) in round.chosen.items():
            if width := round.widths[row]:
                saved = sum(chance * worth - cost for chance in chances[:width])
                anyway = sum(max(0.0, chance * worth - cost) for chance in round.displaced[row])
                earned[name] += max(0.0, saved - anyway)
        for name, saving in earned.items():
            self._account(name, rows).earn(saving, plain_seconds)

    def _account(self, source: str, rows: int) -> Account:
        """Batch sizes within a factor of two share an account: a source may pay only at some."""
        accounts = self._accounts[source]
        # Only the first gets free credit, or a shrinking batch would run a trial at every size.
        new = Account(0 if accounts else FIRST_CREDIT, GPU_ONE_OFFS if self._is_gpu else 1)
        return accounts.setdefault(rows.bit_length(), new)

    def _propose(self, round: Round) -> None:
        requests = {row: r for row, r in round.requests.items() if r.limit}
        for name, drafter in self._drafters.items():
            account = self._account(name, len(round.requests))
            if not (account.can_pay or self._experience.ignores_cost):
                continue
            if round.drafts:
                requests = {
                    row: r for row, r in requests.items() if not self._has_enough(round, row)
                }
            if not (asked := requests):
                break
            if round.unseen and drafter is not self.reader:
                asked = {
                    row: Request(context, limit + round.unseen[row], pick)
                    for row, (context, limit, pick) in requests.items()
                }
            started, drafts = self.clock(), drafter.propose(asked)
            if isinstance(drafts, DeviceDrafts) and self._takes_futures and not round.unread:
                round.drafts[name] = round.unread = drafts
            else:
                round.drafts[name] = dict(drafts)
            round.calls.append((account, started, self.clock()))

    def _has_enough(self, round: Round, row: int) -> bool:
        names = (name for name, drafts in round.drafts.items() if row in drafts)
        return any(sum(self._chances(round, name, row)) >= ENOUGH_TOKENS for name in names)
