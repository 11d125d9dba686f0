"""Decides which drafted tokens each row verifies, down to none.

It weighs the measured cost of a wider forward pass against the drafts' acceptance rates.
Its choices affect only the speed: see `drafters.verify`.
"""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from drafters.base import (
    DeviceDrafts,
    Draft,
    Filler,
    Leader,
    Prices,
    Reader,
    Recycler,
    Request,
    Source,
    Stepper,
)
from drafters.control.accounts import FIRST_CREDIT, Account
from drafters.control.clock import Instant, now
from drafters.control.costs import CostCurve
from drafters.control.estimates import ROW_WEIGHT, Estimates, Forecast
from drafters.control.forest import Forest, Node, depth_first, whole_chain
from drafters.control.round import Round
from drafters.control.stats import DraftStats
from drafters.verify import Tree

# Later sources skip a row whose draft is already expected to yield this many tokens.
ENOUGH_TOKENS = 4.0
# A longer time in the sources, in plain passes, is a one-off such as reading the prompt.
MAX_OVERHEAD = 1.0
# A leader takes only the rounds in which the other sources' first tokens are less likely than this.
LEADING_CHANCE = 0.5


class Controller:
    """Runs one batch's rounds: `plan`, then the host verifies, then `learn`.

    If there is a `reader`, the host sends it the aux hidden states of every committed token.

    Attributes:
        clock: its readings are subtracted only in `learn`, so they may be a GPU's events.
        round: the latest plan. A host that plans again before it learns keeps this for `learn`.
    """

    round: Round

    def __init__(
        self,
        sources: Mapping[str, Source],
        estimates: Estimates,
        clock: Callable[[], Instant] = time.perf_counter,
        is_gpu: bool = False,
    ) -> None:
        self.stats, self.clock = DraftStats(), clock
        self.drafters = {name: source() for name, source in sources.items()}
        self.reader = next((d for d in self.drafters.values() if isinstance(d, Reader)), None)
        self._recycler = next((d for d in self.drafters.values() if isinstance(d, Recycler)), None)
        self._stepper = next((d for d in self.drafters.values() if isinstance(d, Stepper)), None)
        self._leader = _named(self.drafters, Leader)
        self._filler = _named(self.drafters, Filler)
        self._experience, self._is_gpu, self._takes_futures = estimates, is_gpu, False
        # The rows that each source is up to date with, and the rounds that each row has run.
        self._known_rows: dict[str, set[int]] = {name: set() for name in sources}
        self._ages: Counter[int] = Counter()
        self._forecasts: dict[int, Forecast] = {}
        self._previous: tuple[CostCurve, int, float] | None = None
        self._overhead, self._prices = 0.0, Prices()

    @property
    def unread(self) -> DeviceDrafts | None:
        """This round's drafts that are still on the GPU, after `run_ahead_of`."""
        return self.round.unread

    @property
    def is_trusting(self) -> bool:
        """Whether greedy rows take a source's chains unverified."""
        return bool(self._filler and self._filler[1].is_trusted)

    def run_ahead_of(self, gpu: torch.device) -> None:
        """From now on `plan` never waits for the GPU, and the host must verify `unread` drafts.

        Their chances come from the rows' earlier drafts.
        """
        self.clock, self._is_gpu, self._takes_futures = functools.partial(now, gpu), True, True

    def plan(
        self, requests: Mapping[int, Request], branches: bool = True, greedy: Collection[int] = ()
    ) -> dict[int, Tree]:
        """The drafted tokens to verify in each row of the next pass. A `limit` may be 0 here.

        Negative ones are the `futures` of `unread`. Without `branches`, each tree is a chain. A
        `Filler` that is trusted writes for the rows that are `greedy`.
        """
        round = self._begin(requests, {})
        round.trusted = filled = self._fill(round, greedy if self.is_trusting else ())
        self._ask(round)
        whole = self._lead(round) or filled
        self.stats.model_passes = self._filler[1].passes if self._filler else 0
        round.asked = self.clock()
        limits = {row: r.limit * (row not in whole) for row, r in round.requests.items()}
        nodes, count = round.forest.best_first(limits, branches), None
        if not self._experience.ignores_cost:
            nodes, seen = itertools.tee(nodes)
            picker = self._experience.picker(len(limits), self._is_gpu)
            count = picker.pick((node.chance for node in seen), len(limits), self._overhead)
        chosen: dict[int, list[Node]] = {row: whole.get(row, []) for row in limits}
        for node in itertools.islice(nodes, count):
            chosen[node.row].append(node)
        for row, own in chosen.items():
            round.nodes[row], round.trees[row] = depth_first(own) if own else ([], Tree())
            round.widths[row] = len(own)
        round.started = self.clock()
        return round.trees

    def plan_blocks(
        self, requests: Mapping[int, Request], blocks: Sequence[int], unseen: Mapping[int, int]
    ) -> dict[int, Sequence[int]]:
        """As `plan`, for a host that takes chains and pads them all to one of `blocks`, from 1 up.

        A chain is either `futures`, or the host's. That starts with a guess of the `unseen` tokens,
        and is longer by as many. Contexts must catch up before `learn`.
        """
        self._ask(round := self._begin(requests, unseen))
        requests, started = round.requests, self.clock()
        chains = {
            row: round.forest.best_chain(row, request.limit, unseen.get(row, 0))
            for row, request in requests.items()
        }
        chances = {row: [node.chance for node in chain] for row, chain in chains.items() if chain}
        picker = self._experience.picker(len(requests), self._is_gpu)
        is_whole = self._experience.ignores_cost
        round.block = blocks[-1] if is_whole else picker.pick_block(chances, len(requests), blocks)
        planned: dict[int, Sequence[int]] = {}
        for row, chain in chains.items():
            round.nodes[row] = nodes = chain[: round.block - 1]
            planned[row] = nodes[-1].path if nodes else ()
            # Padding costs what a drafted token does, so the device fills it with what it has.
            has_draft = chain or (round.unread and row in round.unread)
            round.widths[row] = min(round.block - 1, requests[row].limit) if has_draft else 0
        round.asked = round.started = self.clock()
        if round.calls and not round.unread:
            round.calls.append((round.calls[-1][0], started, round.asked))
        return planned

    def learn(
        self, written: Mapping[int, Sequence[int]], pass_ended: Instant, round: Round | None = None
    ) -> None:
        """Takes each row's new tokens, and the clock's reading when the logits were ready."""
        round = round or self.round
        paths = {row: round.path(row, written[row]) for row in round.widths}
        seconds = pass_ended - round.asked + (round.lead.seconds if round.lead else 0.0)
        self._learn_times(round, paths, max(seconds, 1e-9))
        self.stats.draft_seconds += round.started - round.draft_started
        self.stats.verify_seconds += pass_ended - round.started
        for row in round.widths:
            if written[row]:
                self._calibrate(round, row, written[row])
                self.stats.count(round.lengths[row], round.drafted(row), paths[row])

    def forget(self, row: int) -> None:
        """Drops a finished row's state, for continuous batching."""
        self._forecasts.pop(row, None)
        del self._ages[row]
        for name, drafter in self.drafters.items():
            self._known_rows[name].discard(row)
            drafter.forget(row)

    def swap(self, name: str, source: Source) -> Reader:
        """Between rounds, adds or replaces a block drafter. It starts with no context."""
        drafter = source()
        assert isinstance(drafter, Reader)
        self.drafters[name], self._known_rows[name], self.reader = drafter, set(), drafter
        self._experience.accounts.pop(name, None)
        return drafter

    def _begin(self, requests: Mapping[int, Request], unseen: Mapping[int, int]) -> Round:
        if (most := self._experience.most_drafts) is not None:
            requests = {row: r._replace(limit=min(r.limit, most)) for row, r in requests.items()}
        lengths = {row: len(request.context) for row, request in requests.items()}
        forest = Forest(self._experience.calibrations[any(r.pick for r in requests.values())])
        self.round = Round(requests, unseen, lengths, forest, self.clock())
        return self.round

    def _ask(self, round: Round) -> None:
        """Adds the offers of each source that pays to the round's forest."""
        requests, unseen, forest = round.requests, round.unseen, round.forest
        ignores_cost = self._experience.ignores_cost
        if self._stepper:
            self._stepper.prices = None if ignores_cost else self._prices
        for name, drafter in self.drafters.items():
            if self._leader and name == self._leader[0]:
                continue
            account, known = self._account(name, len(requests)), self._known_rows[name]
            if not (account.can_pay or ignores_cost):
                # Catching up after a pause may cost as much as a prompt.
                known.clear()
                continue
            is_recycler = drafter is self._recycler
            asked = {
                row: r._replace(limit=r.limit + n) if (n := unseen.get(row)) else r
                for row, r in requests.items()
                if r.limit
                and row not in round.trusted
                and (row in known or account.can_start(self._ages[row]) or ignores_cost)
                and (is_recycler or not forest.promises(row, ENOUGH_TOKENS))
            }
            if not asked:
                continue
            if not known.issuperset(asked):
                round.starting.add(account)
                known.update(asked)
            if unseen and drafter is self.reader:
                asked = {row: requests[row] for row in asked}
            started, drafts = self.clock(), drafter.propose(asked)
            if isinstance(drafts, DeviceDrafts) and self._takes_futures and not round.unread:
                round.unread, round.unread_source = drafts, name
                forest.add_futures(name, self._forecast_drafts(name, drafts))
            else:
                forest.add(name, drafts)
            round.calls.append((account, started, self.clock()))
            round.recycler = self._recycler if is_recycler else round.recycler
        self._ages.update(requests.keys())

    def _lead(self, round: Round) -> dict[int, list[Node]]:
        """Every row's chain, if a leader takes the round."""
        if not self._leader:
            return {}
        (name, leader), rows = self._leader, len(round.requests)
        account = self._account(name, rows)
        if not self._experience.ignores_cost:
            if not account.can_pay:
                return {}
            round.forgone = sum(map(round.forest.first_chance, round.requests))
            if round.forgone > LEADING_CHANCE * rows:
                return {}
        started, round.lead = self.clock(), leader.lead(round.requests)
        if not round.lead:
            return {}
        round.calls.append((account, started, self.clock()))
        return {row: whole_chain(row, draft, name) for row, draft in round.lead.drafts.items()}

    def _fill(self, round: Round, rows: Collection[int]) -> dict[int, list[Node]]:
        """The chains to trust, for any of these rows."""
        asked = {row: r for row, r in round.requests.items() if row in rows and r.limit}
        if not (self._filler and asked):
            return {}
        name, filler = self._filler
        return {row: whole_chain(row, draft, name) for row, draft in filler.fill(asked).items()}

    def _forecast_drafts(self, source: str, unread: DeviceDrafts) -> dict[int, Draft]:
        ranks = unread.ranked.shape[2]
        return {
            row: Draft.of_ranks(futures, self._forecast(source, row).rates(len(futures), ranks))
            for row, futures in unread.futures().items()
        }

    def _forecast(self, source: str, row: int) -> Forecast:
        if row not in self._forecasts:
            chances = dict(self._experience.forecast(source).chances)
            self._forecasts[row] = Forecast(ROW_WEIGHT, chances)
        return self._forecasts[row]

    def _calibrate(self, round: Round, row: int, written: Sequence[int]) -> None:
        """Unverified offers count too, so the rates move even at width 0."""
        calibration, rows = round.forest.calibration, len(round.widths)
        known = round.requests[row].context[round.lengths[row] :] if round.unseen.get(row) else ()
        tokens = (*known, *written)
        for depth, token in enumerate(tokens):
            if not (offers := round.forest.offers.get((row, tokens[:depth]))):
                break
            calibration.learn(offers, token, rows)
        if not round.unread or row not in round.unread:
            return
        draft, source, chances = round.unread[row], round.unread_source, [[1.0]]
        for slot in range(len(draft.tokens)):
            path = tuple(draft.tokens[:slot])
            offers = calibration.merged([(source, draft.children(path))])
            chances.append([chances[-1][0] * offer.share for offer in offers])
            if slot < len(written) and path == tuple(written[:slot]):
                calibration.learn(offers, written[slot], rows)
        for forecast in (self._forecast(source, row), self._experience.forecast(source)):
            forecast.add(chances[1:])

    def _learn_times(
        self, round: Round, paths: Mapping[int, Sequence[int]], seconds: float
    ) -> None:
        """The pass took `seconds`."""
        rows, tokens = len(round.widths), round.tokens
        picker = self._experience.picker(rows, self._is_gpu)
        curve = picker.costs
        if not curve.confirm(tokens, seconds):
            return
        if self._previous and self._previous[0] is curve and self._previous[1] != tokens:
            curve.learn(tokens, self._previous[1], seconds / self._previous[2])
        self._previous = (curve, tokens, seconds)
        spent: dict[Account, float] = {}
        for account, started, ended in round.calls:
            spent[account] = spent.get(account, 0.0) + (ended - started)
        if round.lead:
            # A leader's call is the last. It pays for the drafts that it has kept out.
            spent[round.calls[-1][0]] += round.forgone * self._prices.saved - round.lead.seconds
        plain, wider = (
            seconds * curve.relative(size) / curve.relative(tokens)
            for size in (rows, tokens + rows)
        )
        # These run the target's own layers. On a GPU even they first compile kernels.
        warm = [self._account(own[0], rows) for own in (self._leader, self._filler) if own]
        for account, cost in spent.items():
            if account in warm and not self._is_gpu:
                account.charge_in_full(cost, plain)
            else:
                account.charge(cost, account in round.starting)
        self._prices = Prices(plain / rows / picker.speed_up, (wider - seconds) / rows)
        self._pay_sources(round, paths, seconds, plain)
        self._overhead = min(MAX_OVERHEAD, sum(spent.values()) / plain)
        picker.note(sum(map(len, paths.values())) / rows, seconds / plain + self._overhead)

    def _pay_sources(
        self, round: Round, paths: Mapping[int, Sequence[int]], seconds: float, plain_seconds: float
    ) -> None:
        """Half of a credit is the expected saving, so that bad luck does not switch a source off.

        A token that earlier sources would have given by themselves counts for them.
        """
        rows, earned = len(round.widths), dict.fromkeys(self.drafters, 0.0)
        worth = self._prices.saved
        cost = (seconds - plain_seconds) / max(1, sum(round.widths.values()))
        for row, nodes in round.nodes.items():
            for slot, node in enumerate(nodes, 1):
                earned[node.needs] += (node.chance + (slot in paths[row])) / 2 * worth - cost
        for name, saving in earned.items():
            self._account(name, rows).earn(max(0.0, saving), plain_seconds)

    def _account(self, source: str, rows: int) -> Account:
        accounts = self._experience.accounts[source]
        if (size := rows.bit_length()) not in accounts:
            # No free credit in mid-batch, or a shrinking batch would run a trial at every size.
            grant = 0 if accounts and self._ages else FIRST_CREDIT
            accounts[size] = Account(grant, self._is_gpu)
        return accounts[size]


def _named(drafters: Mapping[str, Any], kind: Any) -> tuple[str, Any] | None:
    """The first drafter that follows this protocol."""
    return next((pair for pair in drafters.items() if isinstance(pair[1], kind)), None)
