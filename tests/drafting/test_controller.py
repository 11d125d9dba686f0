"""The controller on simulated machines, whose clocks are the tests' own."""

import itertools
import math
import random
from statistics import harmonic_mean, median

import pytest
import torch

from drafters.base import DeviceDrafts, Draft, Request
from drafters.control.accounts import Account
from drafters.control.calibration import Calibration
from drafters.control.controller import Controller
from drafters.control.costs import CostCurve
from drafters.control.estimates import Estimates
from drafters.verify import accept

MACHINES = {
    "two cores": lambda tokens: max(1, tokens / 5) + 0.03 * tokens,
    "many cores": lambda tokens: 1 + tokens / 300,
    "gpu": lambda tokens: max(1, 2 ** math.ceil(math.log2(tokens)) / 150) + tokens / 2000,
    "no spare arithmetic": lambda tokens: tokens,
}
RIGHT, WRONG = 0, 1


class World:
    """The right token is always `RIGHT`. Times vary by about 15%."""

    def __init__(self, machine, rows=1):
        self.cost, self.rows, self.now, self.random = MACHINES[machine], rows, 0, random.Random(0)
        self.is_gpu = machine == "gpu"

    def source(self, hit_rate, seconds=0.0):
        world = self

        class Drafter:
            def propose(self, requests):
                world.now += seconds
                weights = (hit_rate(world), 1 - hit_rate(world))
                return {
                    row: Draft(world.random.choices((RIGHT, WRONG), weights, k=31), [0.9] * 31)
                    for row in requests
                }

        return Drafter

    def speed(self, sources, rounds=300, estimates=None):
        """Tokens per time, over those of plain decoding."""
        self.controller = Controller(
            sources, estimates or Estimates(), lambda: self.now, self.is_gpu
        )
        return self.go_on(rounds)

    def go_on(self, rounds):
        started, tokens = self.now, 0
        for self.round in range(rounds):
            drafts = self.controller.plan(dict.fromkeys(range(self.rows), Request([], 31, None)))
            self.width = sum(len(tree.tokens) for tree in drafts.values()) / self.rows
            self.now += self.cost(self.rows * (1 + self.width)) * self.random.uniform(0.75, 1.25)
            written = {row: list(accept(draft, lambda _: RIGHT)) for row, draft in drafts.items()}
            self.controller.learn(written, self.now)
            tokens += sum(map(len, written.values()))
        return tokens / (self.now - started) / (self.rows / self.cost(self.rows))

    def best_speed(self, hit_rate):
        return max(
            sum(hit_rate**n for n in range(size))
            * self.cost(self.rows)
            / self.cost(self.rows * size)
            for size in range(1, 33)
        )


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("hit_rate", [0, 0.3, 0.6, 0.9, 0.99])
@pytest.mark.slow
def test_it_nears_the_best_fixed_width_and_never_loses(machine, rows, hit_rate):
    world, estimates = World(machine, rows), Estimates()
    sources = {"a": world.source(lambda _: hit_rate)}
    world.speed(sources, 100, estimates)
    assert world.speed(sources, 300, estimates) > max(0.95, 0.8 * world.best_speed(hit_rate))


@pytest.mark.parametrize("rows", [1, 8, 32])
def test_an_always_wrong_drafter_soon_has_width_zero(rows):
    world = World("two cores", rows)
    assert world.speed({"a": world.source(lambda _: 0)}, 128) > 0.95
    assert world.width == 0


def test_a_sure_and_wrong_drafter_is_found_out_within_one_short_answer():
    world = World("two cores")

    class Drafter:
        def propose(self, requests):
            world.now += 0.15
            return {0: Draft([WRONG] * 5, [world.random.uniform(0.3, 1) for _ in range(5)])}

    assert sum(world.speed({"a": Drafter}, 100) for _ in range(8)) / 8 > 0.92


def test_a_source_that_costs_more_than_it_saves_is_seldom_asked():
    world = World("two cores")
    assert world.speed({"a": world.source(lambda _: 0.1, seconds=0.5)}) > 0.95


def test_a_costly_source_that_only_matches_a_free_one_is_seldom_asked():
    world = World("two cores")
    free = {"free": world.source(lambda _: 0.7)}
    alone = world.speed(free, 600)
    assert world.speed(free | {"costly": world.source(lambda _: 0.7, 0.4)}, 600) > 0.92 * alone


def test_a_source_whose_time_varies_is_charged_all_of_it():
    """A draft model takes one to six passes. Here they cost more than its drafts save."""
    world = World("two cores")

    class Uneven(world.source(lambda _: 0.5)):
        def propose(self, requests):
            world.now += world.random.choice((0.3, 1.8))
            return super().propose(requests)

    assert world.speed({"a": Uneven}, 600) > 0.97


@pytest.mark.parametrize("passes", [(4,), (0, 0, 0.7)], ids=["costly", "uneven"])
def test_a_source_on_the_targets_layers_gets_no_call_for_free(passes):
    """It reads no prompt, and an early exit takes no time whenever it drafts nothing."""
    world, times = World("two cores"), itertools.cycle(passes)

    class OwnLayers(world.source(lambda _: 0.0)):
        passes, is_trusted, fill = 0, False, dict

        def propose(self, requests):
            world.now += next(times)
            return super().propose(requests)

    assert world.speed({"a": OwnLayers}, 128) > 0.93


def test_a_source_that_beats_plain_decoding_but_not_a_free_source_is_seldom_asked():
    world = World("many cores")
    free = {"free": world.source(lambda _: 0.7)}
    alone = world.speed(free, 1000)
    costly = {"costly": world.source(lambda _: 0.7, 1.0)}
    assert world.speed(costly, 1000) > 1.3
    assert world.speed(free | costly, 1000) > 0.92 * alone


def reading(world, source, passes):
    """`source`, but it takes so many `passes` to read a row that it missed in the last round."""

    class Reading(source):
        asked = -2

        def propose(self, requests):
            world.now += passes * (world.round != self.asked + 1)
            self.asked = world.round
            world.asks.append(world.round)
            return super().propose(requests)

        def forget(self, row):
            self.asked = -2

    world.asks = []
    return {"a": Reading}


def answers(world, sources, lengths, estimates=None):
    """The speed of a server whose one row writes answers of so many rounds each."""
    world.speed(sources, lengths[0], estimates)
    started, tokens = world.now, 0
    for rounds in lengths[1:]:
        world.controller.forget(0)
        before = world.now
        tokens += world.go_on(rounds) * (world.now - before)
    return tokens / (world.now - started)


def test_a_useless_source_gets_no_new_trial_with_each_answer():
    world, estimates = World("two cores"), Estimates()
    sources = reading(world, world.source(lambda _: 0.05, 0.3), 8)
    assert harmonic_mean([world.speed(sources, 20, estimates) for _ in range(200)]) > 0.96


@pytest.mark.parametrize(("rounds", "least"), [(4, 0.9), (40, 1.35)])
def test_a_source_reads_prompts_only_if_the_answers_pay_for_that(rounds, least):
    world = World("many cores")
    sources = reading(world, world.source(lambda _: 0.5, 0.1), 8)
    assert answers(world, sources, [rounds] * 200) > least


def test_long_answers_among_short_ones_still_gain():
    """Reading every prompt would make this load slower than plain decoding."""
    world = World("many cores")
    sources = reading(world, world.source(lambda _: 0.7, 0.1), 17)
    assert answers(world, sources, [60, 1, 1, 1, 1, 1, 1, 1] * 12) > 1.5


@pytest.mark.parametrize("machine", ["many cores", "gpu"])
def test_slow_prompts_in_a_row_do_not_silence_a_source(machine):
    world = World(machine)
    sources = reading(world, world.source(lambda _: 0.7, 0.1), 1000)
    answers(world, sources, [1] * 8)
    world.controller.forget(0)
    world.asks.clear()
    world.go_on(50)
    assert world.asks == list(range(0 if world.is_gpu else 16, 50))


@pytest.mark.parametrize("is_prompt", [False, True])
def test_a_slow_call_stops_a_source_unless_it_read_a_prompt(is_prompt):
    account = Account(grant=2)
    account.earn(0, 1)
    for seconds, has_new_rows in [(0.5, False), (0.5, False), (3, is_prompt)]:
        account.charge(seconds, has_new_rows)
    assert account.can_pay == is_prompt


def test_a_source_that_was_long_useless_costs_little_and_comes_back():
    world, estimates = World("many cores"), Estimates()
    sources = reading(world, world.source(lambda world: world.hit_rate, 0.3), 8)
    world.hit_rate = 0
    assert world.speed(sources, 6000, estimates) > 0.97
    world.hit_rate = 0.8
    answers(world, sources, [100] * 12, estimates)
    assert answers(world, sources, [100] * 4, estimates) > 2


def test_a_stepping_source_is_told_what_a_token_saves_and_costs():
    world, seen = World("two cores"), []
    world.cost = lambda tokens: 0.8 + 0.2 * tokens

    class Stepping(world.source(lambda _: 0.8)):
        prices = None

        def propose(self, requests):
            seen.append(self.prices)
            return super().propose(requests)

    speed = world.speed({"a": Stepping}, 600)
    saved, verified = map(median, zip(*seen[100:], strict=True))
    assert speed > 1.5 and (saved, verified) == pytest.approx((1 / speed, 0.2), rel=0.2)


def test_drafting_comes_back_when_drafts_improve():
    world = World("two cores")
    world.speed({"a": world.source(lambda world: float(world.round > 200))}, 260)
    assert world.width >= 3


def test_each_source_is_judged_by_its_own_record():
    world = World("many cores")
    sources = {"poor": world.source(lambda _: 0.1), "good": world.source(lambda _: 0.9)}
    assert world.speed(sources) > 0.8 * world.best_speed(0.9)


@pytest.mark.parametrize("machine", MACHINES)
def test_costs_are_learnt_through_noise_and_drift(machine):
    cost, curve, noise, before = MACHINES[machine], CostCurve(), random.Random(0), (1, 1.0)
    for step in range(400):
        tokens = noise.choice([1, 2, 4, 8, 16, 32])
        seconds = cost(tokens) * (1 + step / 100) * noise.uniform(0.85, 1.15)
        curve.learn(tokens, before[0], seconds / before[1])
        before = (tokens, seconds)
    for tokens in (4, 8, 32):
        assert curve.relative(tokens) == pytest.approx(cost(tokens) / cost(1), rel=0.2)


def marginal_source(world, wasted=lambda _: False):
    """It saves more than it costs, all of it in one round of six. A cold ask costs double."""

    class Drafter:
        asked = -2
        layer_ids = ()

        def propose(self, requests):
            world.now += 0.2 * len(requests) * (1 if world.round == self.asked + 1 else 2)
            self.asked = world.round
            world.asks.append(world.round)
            is_sure = not wasted(world) and world.random.random() < 1 / 6
            return dict.fromkeys(requests, Draft([RIGHT] * 2, [0.99] * 2)) if is_sure else {}

        def observe(self, row, start, features): ...

        def forget(self, row): ...

    world.asks = []
    return Drafter


def test_a_source_that_pays_on_average_is_asked_through_its_bad_stretches():
    world = World("many cores")
    world.speed({"a": marginal_source(world)}, 2000)
    assert len(world.asks) > 1600


def test_a_silenced_source_is_tried_in_runs_and_comes_back():
    world = World("many cores")
    world.speed({"a": marginal_source(world, lambda world: world.round < 500)}, 2000)
    trials = {number for number in world.asks if 50 < number < 500}
    assert 0 < len(trials) < 30
    assert all({number - 1, number + 1} & set(world.asks) for number in trials)
    assert sum(number >= 1000 for number in world.asks) > 800


def test_a_large_batch_leaves_no_debt_to_a_small_one():
    world = World("many cores", 32)
    world.speed({"a": marginal_source(world, lambda _: True)}, 10)
    world.rows, world.asks = 1, []
    world.go_on(2)
    assert world.asks == [0, 1]


def test_a_swapped_drafter_starts_with_credit():
    world = World("many cores")
    world.speed({"a": marginal_source(world, lambda _: True)}, 50)
    world.controller.swap("a", marginal_source(world, lambda _: True))
    world.go_on(8)
    assert world.asks == list(range(8))


def test_a_gpu_verifies_whole_drafts_from_the_first_round():
    world = World("gpu", 4)
    world.speed({"a": world.source(lambda _: 0.9)}, 1)
    assert world.width >= 15


def test_passes_and_calls_that_compile_mislead_nobody():
    def after_a_short_answer(stall, seed):
        world, seen, estimates = World("gpu", 2), set(), Estimates()
        world.random.seed(seed)
        steady, source = world.cost, world.source(lambda _: 0.7, seconds=0.1)

        def cost(tokens):
            size = math.ceil(math.log2(tokens))
            extra, _ = stall * (size not in seen), seen.add(size)
            return steady(tokens) + extra

        class Slow(source):
            def propose(self, requests):
                world.now += stall * (world.round in (0, 1, 2, 10, 11))
                asks.append(world.round)
                return super().propose(requests)

        world.cost, asks = cost, []
        world.speed({"a": Slow}, 40, estimates)
        assert asks == list(range(40))
        return estimates.picker(2).costs.relative(32)

    # So few passes differ in size that one run's curve is mostly their noise.
    cost, steady_cost = (median(after_a_short_answer(x, n) for n in range(9)) for x in (500, 0))
    assert cost == pytest.approx(steady_cost, rel=0.2)


def test_two_unsure_sources_make_one_tree_that_beats_each():
    alone = World("gpu")
    both = World("gpu")
    sources = {name: both.source(lambda _: 0.5) for name in "ab"}
    assert both.speed(sources, 1000) > 1.2 * alone.speed({"a": alone.source(lambda _: 0.5)}, 1000)


@pytest.mark.parametrize("machine", ["two cores", "gpu"])
def test_a_tree_grows_only_as_far_as_it_pays(machine):
    """Each token is the first, second or third choice by a half, a quarter and an eighth."""
    world, asked = World(machine), []

    class Drafter:
        def propose(self, requests):
            return {0: self}

        def children(self, path):
            asked.append(path)
            right = world.random.choices(range(4), (4, 2, 1, 1))[0]
            return [(RIGHT if k == right else 1 + k, 2 ** -(k + 1)) for k in range(3)]

    speed = world.speed({"a": Drafter}, 600)
    verified = world.controller.stats.verified.total()
    assert len(asked) <= verified + 3 * 600
    # The best chains give 1.73 and 1.98.
    assert speed > (1.8 if machine == "two cores" else 2.5)
    assert 3 < verified / 600 < 6 if machine == "two cores" else verified / 600 > 20


def test_confidences_become_the_rates_at_which_tokens_are_accepted():
    calibration, rng = Calibration(), random.Random(0)
    offered = [("bold", [(1, 0.95)]), ("shy", [(2, 0.1), (1, 0.02)])]
    shares = []
    for _ in range(2000):
        shares.append(offers := calibration.merged(offered))
        calibration.learn(offers, rng.choices((1, 2, 3), (0.3, 0.5, 0.2))[0], 1)
    rates = [sum(o.share for own in shares[-1000:] for o in own if o.token == t) for t in (1, 2)]
    assert rates == pytest.approx([300, 500], abs=40)


def test_unread_drafts_get_widths_by_each_rows_earlier_ones():
    world, tokens = World("gpu", 2), torch.tensor([[RIGHT] * 6, [WRONG] * 6])
    world.cost = lambda tokens: 1 + tokens / 8

    class Drafter:
        def propose(self, requests):
            confidences = torch.tensor([[0.95], [0.1]]).expand(2, 6)
            return DeviceDrafts(dict.fromkeys(requests, 6), tokens, confidences)

    controller = Controller({"a": Drafter}, Estimates())
    controller.run_ahead_of(torch.device("cpu"))
    controller.clock, widths = lambda: world.now, []
    for _ in range(100):
        planned = controller.plan(dict.fromkeys((0, 1), Request([], 31, None)))
        assert controller.unread._drafts is None
        controller.unread.read()
        trees = {row: controller.unread.resolved(tree) for row, tree in planned.items()}
        drafts = {row: tree.tokens for row, tree in trees.items()}
        assert set(drafts[0]) <= {RIGHT} and set(drafts[1]) <= {WRONG}
        widths.append([len(drafts[0]), len(drafts[1])])
        world.now += world.cost(2 + sum(widths[-1]))
        controller.learn({row: [*accept(trees[row], lambda _: RIGHT)] for row in drafts}, world.now)
    sure, unsure = torch.tensor(widths[50:]).median(0).values
    assert (sure, unsure) == (6, 0)
