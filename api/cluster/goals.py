"""Shares an accuracy goal out among stages, and judges the whole model's answers by it. It calls no node."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.runtime.specialised import needed_for
from trivium.tuner import policy, record
from trivium.tuner.goal import AccuracyGoal, Observation, Score
from trivium.tuner.samples import Feed
from trivium.tuner.verify.difference import Difference
from trivium.tuner.verify.panel import observed

_MARGIN, _LEAST_TIGHTENING, _MOST_TIGHTENING = 1.2, 1.5, 4.0
"""After a miss, each stage's error is cut by what the whole missed by and a margin, within these bounds."""


def check_samples(samples: Sequence[Feed]) -> None:
    if (count := record.count_different(samples)) < policy.LEAST_SAMPLES:
        raise DataError(
            f"accuracy with stages needs at least {policy.LEAST_SAMPLES} different real samples, and better "
            f"64, to calibrate and judge on; it has {count}. Pass samples=."
        )


def first_goals(
    goal: AccuracyGoal, model: Model, stages: Sequence[Model], known: Sequence[Feed]
) -> list[AccuracyGoal | None]:
    """An equal part for each stage, or `None` where one must be exact. `known` has the stages' inputs.

    An output that the goal does not cover is held to the tolerance, and so is all that it is computed from.
    """
    noise = AccuracyGoal({"": {"snr": goal.decibels}})
    # A function needs all outputs at once, which no stage has.
    own = {name: (noise if goal.function else goal).metrics_for(name, model) for name in model.outputs}
    exact = needed_for(model, [name for name, metrics in own.items() if not metrics]).producers
    goals: list[AccuracyGoal | None] = []
    for stage in stages:
        spec = {
            name: metrics
            for name in stage.outputs
            if name not in exact and (metrics := own.get(name) or noise.metrics_for(name, model))
        }
        samples = [{name: feed[name] for name in stage.inputs} for feed in known]
        is_possible = spec and record.count_different(samples) >= policy.LEAST_SAMPLES
        goals.append(AccuracyGoal(spec).scaled(1 / math.sqrt(len(stages))) if is_possible else None)
    return goals


def tightened(goal: AccuracyGoal, own: Score, whole: Difference) -> AccuracyGoal:
    """The next goal of a stage whose plan scored `own`, where the stages together missed theirs."""
    excess = _MARGIN * whole.score.share if whole.score else math.inf
    return goal.scaled(min(own.share, 1.0) / min(max(excess, _LEAST_TIGHTENING), _MOST_TIGHTENING))


def judge(
    goal: AccuracyGoal, model: Model, tolerance: float, answers: Sequence[Feed], expected: Sequence[Feed]
) -> Difference:
    """`tolerance` holds for the outputs that the goal says nothing of."""
    seen = list[Observation]()
    for answer, wanted in zip(answers, expected, strict=True):
        if miss := observed(goal, model, tolerance, answer, wanted, seen):
            return Difference(miss=miss)
    score = goal.score(seen, expected)
    return Difference(score=score, miss="" if score is None or score.is_met else f"it has {score}")
