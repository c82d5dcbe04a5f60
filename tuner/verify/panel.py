"""Judges plans by the accuracy goal, on the samples that did not calibrate them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import policy
from trivium.tuner.goal import AccuracyGoal, Observation
from trivium.tuner.samples import Feed, UnfitSamples
from trivium.tuner.verify.difference import Difference, answers_of, between, without_unused_room, worst
from trivium.tuner.verify.reference import Reference

_FIRST_LOOK, _HOPELESS_SHARE = 8, 2.5
"""A plan that takes this share of the allowed error on so many samples is spared the rest."""


class Panel:
    def __init__(
        self,
        goal: AccuracyGoal,
        model: Model,
        feeds: Sequence[Feed],
        tolerance: float,
        reference: Reference,
        counterexamples: Sequence[Feed],
    ) -> None:
        """`tolerance` holds for the outputs that the goal says nothing of.

        `counterexamples` are those of the feeds that an earlier plan got wrong. Each must pass by itself.
        """
        self._refuting = {at for at, feed in enumerate(feeds) if any(feed is x for x in counterexamples)}
        self.goal, self.feeds, self.reference = goal, feeds, reference
        self._model, self._tolerance = model, tolerance

    @cached_property
    def expected(self) -> list[Feed]:
        """Each feed with the reference's outputs added."""
        try:
            return self.reference.evaluate(self._model, self.feeds)
        except DataError as error:
            raise UnfitSamples(str(error)) from error

    def can_judge(self, specialised: SpecialisedModel) -> bool:
        return sum(map(specialised.takes, self.feeds)) >= policy.LEAST_SAMPLES

    def calibrating(self, specialised: SpecialisedModel) -> list[Feed]:
        return [self.feeds[at] for at in self._divide(specialised)[0]]

    def check(self, specialised: SpecialisedModel, program: Program, *, roughly: bool = False) -> Difference:
        """`roughly` is for choosing among regions, on a few of the calibrating samples.

        With too few samples to show that the goal is met, a plan passes unless they show that it is missed.
        """
        calibrating, judging = self._divide(specialised)
        is_enough = self.can_judge(specialised)
        places = calibrating[:_FIRST_LOOK] if roughly else judging if is_enough else [*calibrating, *judging]
        seen, overall, score = list[Observation](), Difference(), None
        for at in places:
            answers = answers_of(program, [self.feeds[at]])
            if isinstance(answers, Difference):
                return answers
            overall = worst([overall, between(answers[0], self.expected[at])])
            miss = self.miss(answers[0], self.expected[at], seen, alone=not is_enough)
            if miss := miss or (at in self._refuting and self.goal.refutation(seen[-1:])):
                return Difference(overall.error, overall.tensor, miss=miss)
            if len(seen) in (_FIRST_LOOK, len(places)) and is_enough:
                score = self.goal.score(seen, self.expected)
                if score and score.share > _HOPELESS_SHARE:
                    break
        miss = "" if score is None or score.is_met else f"it has {score}"
        return Difference(overall.error, overall.tensor, score=score, miss=miss)

    def miss(self, answer: Feed, expected: Feed, seen: list[Observation], *, alone: bool) -> str | None:
        """Add an answer to those `seen`, and say why that rules the plan out, if it does.

        Unless the answers stand `alone`, with no score to follow, only an output without a goal can.
        """
        miss = observed(self.goal, self._model, self._tolerance, answer, expected, seen)
        return miss or (self.goal.refutation(seen) if alone else None)

    def _divide(self, specialised: SpecialisedModel) -> tuple[list[int], list[int]]:
        """The places of the samples that calibrate, and of those that judge. Both span the list."""
        taken = [at for at, feed in enumerate(self.feeds) if specialised.takes(feed)]
        calibrating = calibrating_among([at for at in taken if at not in self._refuting])
        return calibrating, sorted(set(taken) - set(calibrating))


def calibrating_among(places: Sequence[int]) -> list[int]:
    return list(places[:: max(2, -(-len(places) // policy.MOST_CALIBRATING))])


def observed(
    goal: AccuracyGoal, model: Model, tolerance: float, answer: Feed, expected: Feed, seen: list[Observation]
) -> str | None:
    """Add an answer to those `seen`, and name any output without a goal that misses the tolerance."""
    answer = without_unused_room(model, answer, expected)
    seen.append(goal.observe(answer, expected))
    judged = {output for output, _ in seen[-1].losses}
    rest = between({name: value for name, value in answer.items() if name not in judged}, expected)
    return f"{rest}, and the accuracy goal does not cover that output" if rest.error > tolerance else None
