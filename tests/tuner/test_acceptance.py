"""Which candidate wins, and which errors pass. No test here reads a clock or touches a device."""

import itertools
import math
import random

import pytest

from trivium.tuner.acceptance import Complexity, Score, choose, shortlist
from trivium.tuner.timing import Timing
from trivium.tuner.verify.verdict import Goal, Verdict

REFERENCE, DEVICE, SETTINGS, SPLIT = (
    Complexity.REFERENCE,
    Complexity.ONE_DEVICE,
    Complexity.SETTINGS,
    Complexity.SPLIT,
)


def score(complexity, seconds, *, pieces=1, marginal=False, rounds=30):
    return Score(marginal, complexity, pieces), Timing((seconds,) * rounds)


def winner(**entrants):
    return choose({name: each[0] for name, each in entrants.items()}, {n: e[1] for n, e in entrants.items()})


@pytest.mark.parametrize(("simpler", "other"), list(itertools.combinations(Complexity, 2)))
def test_a_tie_keeps_the_simpler_plan_and_a_real_gain_does_not(simpler, other):
    assert winner(other=score(other, 0.995), simpler=score(simpler, 1.0)) == "simpler"
    assert winner(simpler=score(simpler, 1.0), other=score(other, 0.95)) == "other"


def test_of_two_splits_that_tie_the_one_with_fewer_subgraphs_wins():
    assert winner(nine=score(SPLIT, 0.99, pieces=9), two=score(SPLIT, 1.0, pieces=2)) == "two"


def test_between_equally_simple_plans_the_faster_wins():
    assert winner(one=score(DEVICE, 1.0), other=score(DEVICE, 0.999)) == "other"


def test_a_split_does_not_win_by_seven_percent_when_times_spread_by_a_quarter():
    rounds = (0.7, 1.3, 1.0, 0.75, 1.25, 0.6, 1.4) * 4
    whole, split = Timing(rounds), Timing(tuple(0.93 * each for each in rounds))
    assert whole.spread == pytest.approx(0.3)
    assert winner(whole=(Score(False, REFERENCE), whole), split=(Score(False, SPLIT, 3), split)) == "whole"


@pytest.mark.parametrize("rounds", [3, 7, 30])
def test_noise_alone_hardly_ever_makes_a_split_win(rounds):
    draw = random.Random(1)

    def noisy(complexity):
        return Score(False, complexity), Timing(tuple(draw.lognormvariate(0, 0.2) for _ in range(rounds)))

    assert sum(winner(whole=noisy(REFERENCE), split=noisy(SPLIT)) == "split" for _ in range(500)) <= 25


@pytest.mark.parametrize("complexity", [DEVICE, SETTINGS, SPLIT])
def test_a_plan_near_the_tolerance_must_win_by_a_fifth(complexity):
    sound = score(SPLIT, 1.0, pieces=5)
    assert winner(sound=sound, near=score(complexity, 0.85, marginal=True)) == "sound"
    assert winner(sound=sound, near=score(complexity, 0.78, marginal=True)) == "near"


def test_where_all_are_near_the_tolerance_the_usual_margins_hold():
    assert winner(a=score(DEVICE, 1.0, marginal=True), b=score(SETTINGS, 0.95, marginal=True)) == "b"


def test_the_winner_does_not_depend_on_the_order_of_entry():
    entrants = {"a": score(REFERENCE, 1.0), "b": score(SETTINGS, 0.9), "c": score(SPLIT, 0.895)}
    assert {winner(**dict(order)) for order in itertools.permutations(entrants.items())} == {"b"}


def test_the_shortlist_keeps_the_fastest_the_simplest_and_whatever_is_in_reach():
    scores = {name: Score(False, SETTINGS) for name in "abcd"} | {"plain": Score(False, REFERENCE)}
    seconds = {"a": 1.0, "b": 1.1, "c": 1.2, "d": 2.0, "plain": 3.0}
    assert shortlist(scores, seconds, "b", 5) == ["a", "b", "plain", "c"]
    assert shortlist(scores, seconds, "b", 2) == ["a", "b"]
    assert "plain" not in shortlist(scores, seconds | {"plain": 9.0}, "a", 5)


@pytest.mark.parametrize(
    ("error", "exact", "lossy", "verdict"),
    [
        (0.0, True, True, Verdict.SOUND),
        (5e-5, False, True, Verdict.SOUND),
        (6e-5, False, False, Verdict.MARGINAL),
        (6e-5, False, True, Verdict.TOO_CLOSE),
        (1e-9, True, False, Verdict.INEXACT),
        (1.1e-4, False, False, Verdict.WRONG),
        (math.inf, True, True, Verdict.WRONG),
        (math.nan, False, False, Verdict.WRONG),
    ],
)
def test_the_verdict(error, exact, lossy, verdict):
    assert Goal(1e-4, exact).judge(error, lossy=lossy) is verdict
    assert verdict.passes == (verdict in (Verdict.SOUND, Verdict.MARGINAL))
