"""The paired timer and its statistics, on made-up times. No test here reads a clock."""

import itertools
import math
import random

import pytest

from trivium.tuner.budget import Budget
from trivium.tuner.timing import Timing, paired


class Bench:
    """Contenders that take given times, on a clock that only they advance."""

    def __init__(self, *times):
        self.now, self.order = 0.0, []
        self.times = [each if hasattr(each, "__next__") else itertools.repeat(each) for each in times]

    def turn(self, index):
        self.order.append(index)
        self.now += (seconds := next(self.times[index]))
        return seconds

    def steps(self, seconds=math.inf, **options):
        turns = [lambda index=index: self.turn(index) for index in range(len(self.times))]
        return paired(turns, seconds, "timing", pause=0, clock=lambda: self.now, **options)

    def run(self, seconds=math.inf, **options):
        return Budget(seconds).spend(self.steps(seconds, **options))


def noisy(draw, seconds, noise, rounds):
    return Timing(tuple(seconds * draw.lognormvariate(0, noise) for _ in range(rounds)))


def test_the_median_and_the_spread_ignore_an_outlier():
    timing = Timing((1.0, 1.1, 0.9, 1.0, 50.0))
    assert timing.median == 1.0 and timing.spread == pytest.approx(0.1)


@pytest.mark.parametrize("rounds", [(1.0,), (1.0, 1.0)])
def test_one_or_two_rounds_have_no_spread(rounds):
    assert Timing(rounds).spread is None


def test_drift_that_hits_both_alike_cancels():
    drift = [1, 3, 2, 5, 1.5, 4, 2.5]
    faster, slower = Timing(tuple(0.9 * each for each in drift)), Timing(tuple(drift))
    assert faster.against(slower).ratio == pytest.approx(0.9)
    assert faster.beats(slower) and not slower.beats(faster)


def test_few_rounds_prove_only_a_large_gain():
    assert not Timing((0.95,)).beats(Timing((1.0,)))
    assert not Timing((0.97,) * 3).beats(Timing((1.0,) * 3))
    assert Timing((0.5,)).beats(Timing((1.0,)))
    assert Timing((0.97,) * 20).beats(Timing((1.0,) * 20))


def test_a_clear_lead_counts_however_much_it_varies():
    assert Timing((0.6, 0.1)).beats(Timing((1.0, 1.0)))


def test_a_gain_too_small_to_matter_never_counts():
    assert not Timing((0.995,) * 1000).beats(Timing((1.0,) * 1000))


@pytest.mark.parametrize("rounds", [3, 7, 30])
@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_equal_contenders_seldom_seem_to_differ(rounds, noise):
    draw = random.Random(0)
    wins = sum(noisy(draw, 1, noise, rounds).beats(noisy(draw, 1, noise, rounds)) for _ in range(500))
    assert wins <= 0.06 * 500


def test_a_real_gain_is_found_through_the_noise():
    draw = random.Random(0)
    assert sum(noisy(draw, 0.9, 0.05, 15).beats(noisy(draw, 1, 0.05, 15)) for _ in range(200)) >= 190


def test_contenders_take_turns_to_go_first():
    bench = Bench(1.0, 1.0)
    bench.run(most_rounds=4)
    assert bench.order == [1, 0, 0, 1, 1, 0, 0, 1]


def test_a_clear_loser_drops_out_and_a_close_race_goes_on():
    timings = Bench(1.0, 1.005, 3.0).run(most_rounds=12)
    assert [len(each.rounds) for each in timings] == [12, 12, 2]


def test_nobody_drops_out_when_the_ratio_itself_is_wanted():
    timings = Bench(1.0, 3.0).run(0, least_rounds=5, drop_losers=False)
    assert [len(each.rounds) for each in timings] == [5, 5]


def test_no_round_starts_that_would_overrun_but_there_is_always_one():
    assert len(Bench(1.0, 1.0).run(7)[0].rounds) == 3
    assert len(Bench(1.0, 1.0).run(0)[0].rounds) == 1


def test_each_round_is_a_timed_step_and_waiting_between_them_costs_nothing():
    bench, steps = Bench(1.0, 1.0), []
    for step in bench.steps(7):
        steps.append(step)
        bench.now += 1000
    assert [(step.timed, step.seconds) for step in steps] == [(True, 0), (True, 2), (True, 2), (False, 0)]
