"""Checks a program against the model as written, and finds where a wrong answer begins."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trivium.graph.errors import DataError, DeviceError
from trivium.graph.model import Model
from trivium.graph.operators import is_random
from trivium.partitioner.plan import Plan, Subgraph
from trivium.runtime.compiler import Compiler
from trivium.runtime.frame import StepFailure
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel, needed_for
from trivium.tuner import policy
from trivium.tuner.reasons import Caution
from trivium.tuner.report import Trial, TuningReport
from trivium.tuner.samples import Feed, UnfitSamples, rearranged
from trivium.tuner.verify import accuracy, ranges, rounding
from trivium.tuner.verify.difference import (
    Culprit,
    Difference,
    answers_of,
    between,
    without_unused_room,
    worst,
)
from trivium.tuner.verify.faults import SEARCH_SECONDS
from trivium.tuner.verify.panel import Panel
from trivium.tuner.verify.reference import Reference
from trivium.tuner.verify.regions import Regions, is_explained
from trivium.tuner.verify.verdict import Goal, Verdict
from trivium.tuner.workload import Constraints

logger = logging.getLogger(__name__)

_ENOUGH_FEEDS, _ENOUGH_QUANTISED_FEEDS = 4, 6
"""A flipped quantisation step shows on few inputs, so finding one takes more of them."""


class Verifier:
    """`StepFailure` passes through: a lost device has not given a wrong answer."""

    def __init__(
        self, source: Model, feeds: Sequence[Feed], tolerance: float, reference: Reference, compiler: Compiler
    ) -> None:
        self.feeds, self.tolerance = feeds, tolerance
        self.made_up = False
        """Whether the feeds are noise, in whose place a first call's inputs could stand."""
        self.panel: Panel | None = None
        """Under an accuracy goal, it judges the plans that give up bits, or that miss the tolerance."""
        self.is_repeatable = True
        """Whether two runs of the model agree."""
        self.amplification: float | None = None
        """The error that rounding alone causes, once that is found to pass the tolerance."""
        self._expected: list[Feed] = []
        self._usual: list[Feed] = []
        self._exact: dict[int, Feed] = {}
        self._drifts: dict[int, float] = {}
        self._regions: Regions | None = None
        self._probed = False
        self._source, self._reference, self._compiler = source, reference, compiler

    @cached_property
    def quantises(self) -> bool:
        return rounding.quantises(self._source)

    @property
    def is_prepared(self) -> bool:
        return bool(self._expected)

    @property
    def expected(self) -> Sequence[Feed]:
        """Each feed with the reference's outputs added."""
        self.prepare()
        return self._expected

    @property
    def is_finite(self) -> bool:
        """Whether the first feed and its answers are free of NaNs and infinities."""
        arrays = (value for value in self.expected[0].values() if isinstance(value, np.ndarray))
        return all(np.isfinite(array).all() for array in arrays if accuracy.is_float(array.dtype))

    def prepare(self) -> None:
        """Run the reference on the model as it was loaded, so that folding and rewriting are checked too."""
        if self._expected:
            return
        source = self._source
        # With random operators, whether two runs agree depends on the inputs.
        repeats = 3 if any(is_random(operation, source) for operation in source.operations) else 1
        try:
            answers = self._reference.evaluate(self._whole, [*self.feeds] * repeats)
        except DataError as error:
            raise UnfitSamples(str(error)) from error
        except StepFailure as failure:
            # The reference's own failure must not be held against the plan that is being checked.
            raise DeviceError(str(failure)) from failure
        self._expected = answers[: len(self.feeds)]
        self.is_repeatable = all(
            accuracy.error(again[name], first[name]) == 0
            for again, first in zip(answers[len(self.feeds) :], itertools.cycle(self._expected))
            for name in source.outputs
        )

    def check(self, specialised: SpecialisedModel, program: Program, *, probe: bool = True) -> Difference:
        """Without `probe`, only the feeds count: the caller insists on this plan, and gets a note instead."""
        is_narrow = any(map(ranges.computes_narrowly, program.plan.subgraphs))
        if self.panel is None or not is_narrow:
            difference = self._check(specialised, program, probe=probe)
            if self.panel is None or self.made_up or difference.error <= self.tolerance:
                return difference
        if not self.made_up:
            return self.panel.check(specialised, program)
        # Noise says nothing of a plan that is calibrated for real data, beyond that it runs.
        answers = answers_of(program, self._taken(specialised)[:1])
        return answers if isinstance(answers, Difference) else Difference(miss="")

    def share(self, specialised: SpecialisedModel, program: Program) -> float:
        """Roughly, the part that a program takes of the error that a lossy plan may have."""
        if self.panel is None:
            return self._check(specialised, program, probe=False).error / (policy.SAFE_ERROR * self.tolerance)
        difference = self.panel.check(specialised, program, roughly=True)
        return difference.score.share if difference.score else math.inf

    def _check(self, specialised: SpecialisedModel, program: Program, *, probe: bool) -> Difference:
        self.prepare()
        if not self.is_repeatable:
            return self._check_around_random(specialised, program.plan)
        while True:
            places = [at for at, feed in enumerate(self.feeds) if specialised.takes(feed)]
            answers = answers_of(program, [self.feeds[at] for at in places])
            if isinstance(answers, Difference):
                return answers
            given = dict(zip(places, answers, strict=True))
            difference = self.judge(specialised, program.plan, given)
            if not (probe and self._may_be_luck(difference, program.plan) and self._add_probes()):
                break
        if difference.error == 0 and difference.overall is None and places:
            # An answer with the reference's own bits says nothing of what another rounding would do.
            self._amplifies(places[0], program.plan, 0.0)
        return dataclasses.replace(difference, is_usual=self._is_usual(given) if self.quantises else None)

    def judge(self, specialised: SpecialisedModel, plan: Plan, answers: dict[int, Feed]) -> Difference:
        """The error of answers that the plan has given, by their feeds' places.

        Where the model's own rounding could be all of an error beyond the tolerance, the regions decide.
        """
        self.prepare()
        if not self.is_repeatable:
            return self._check_around_random(specialised, plan)
        differences = {at: self._difference(at, answer) for at, answer in answers.items()}
        at = max(differences, key=lambda at: differences[at].error, default=0)
        difference = differences.get(at, Difference())
        if difference.error <= self.tolerance or any(each.settings.precision for each in plan.subgraphs):
            return difference
        if not self._amplifies(at, plan, difference.error):
            return difference
        regions = self._regions_of(specialised, [self.feeds[at]])
        found = regions.verify_in_parts(plan.subgraphs)
        return dataclasses.replace(found, overall=difference.error)

    def blame(
        self, specialised: SpecialisedModel, program: Program, seconds: float = SEARCH_SECONDS
    ) -> list[Culprit]:
        """The smallest regions that are wrong even when given right inputs, in running order.

        Where errors only add up, that is the region with the largest or, if the model quantises, each
        that has any. It is empty if all runs on the reference's engine.
        """
        regions = self._regions_of(specialised, self._taken(specialised))
        pieces = list(filter(_is_elsewhere, regions.steady(program.plan)))
        if not pieces:
            return []
        suspects = regions.culprits(pieces)
        if guilty := [each for each in suspects if each.difference.error > self.tolerance]:
            return regions.narrow(guilty, seconds)
        inexact = [each for each in suspects if each.difference.error > 0] if self.quantises else []
        return inexact or [max(suspects, key=lambda each: each.difference.error)]

    def blames_optimiser(self, specialised: SpecialisedModel, plan: Plan) -> bool:
        """Whether a subgraph on the reference's own engine is wrong, which only its optimiser can cause."""
        regions = self._regions_of(specialised, self._taken(specialised))
        pieces = [each for each in regions.steady(plan) if each.device.role == "reference"]
        return bool(pieces) and regions.verify_whole(pieces).error > self.tolerance

    def describe(
        self, report: TuningReport, specialised: SpecialisedModel, error: float, overall: float | None = None
    ) -> None:
        """Say in the report how its plan was checked, and what that leaves open."""
        feeds, notes = self._taken(specialised), []
        report.error = error if overall is None else min(overall, policy.UNRELATED)
        report.ranges = ranges.joined(map(ranges.ranges_of, feeds))
        report.is_finite = self.is_prepared and self.is_finite
        report.verification = f"checked against the reference on {len(feeds)} input{'s' * (len(feeds) != 1)}"
        if overall is not None:
            report.verification += f", region by region, each to within {error:.1e}"
        if not self.is_repeatable:
            report.verification += ", subgraph by subgraph, leaving out the random operations"
        if unchecked := sorted(self._reference.unchecked):
            notes.append(f"No reference runs {', '.join(unchecked)}, so nothing checked the result.")
        if caution := self.caution(overall):
            report.cautions = {**report.cautions, Caution.AMPLIFIES: caution}
            notes.append(caution)
        if self.quantises and report.error > 0:
            notes.append(
                "The model quantises what it computes. This plan rounds a little differently from the "
                "reference, so on some inputs a value may land on the next step, and the error exceed the "
                "tolerance."
            )
        elif overall is None and Goal(self.tolerance).judge(error) is Verdict.MARGINAL:
            notes.append(
                f"The error, {error:.1e}, is near the tolerance, and other inputs may exceed it. "
                "More samples= would show that."
            )
        report.notes = list(dict.fromkeys([*report.notes, *notes]))

    def describe_goal(self, report: TuningReport, specialised: SpecialisedModel, trial: Trial) -> None:
        """As `describe`, for a plan that the panel has passed."""
        assert self.panel is not None
        feeds = [] if self.made_up else [feed for feed in self.panel.feeds if specialised.takes(feed)]
        report.error, report.score = trial.error if feeds else None, trial.score
        report.ranges = ranges.joined(map(ranges.ranges_of, feeds))
        report.is_finite = self.is_finite if self.is_prepared else True
        if trial.score is not None:
            report.verification = f"{trial.score}, on {trial.score.samples} samples that did not calibrate it"
        else:
            report.verification = "too few real inputs here to measure the goal, so live requests are checked"

    def caution(self, overall: float | None) -> str | None:
        """What the user must know if the model amplifies rounding. `overall` is as in `Difference`."""
        amount = max(self.amplification or 0.0, overall or 0.0)
        if not amount:
            return None
        size = f"by {amount:.1e} of their size" if amount < policy.UNRELATED else "beyond recognition"
        return (
            f"The model amplifies rounding: differences in the last place change its outputs {size}, and the "
            f"tolerance is {self.tolerance:g}. Any two engines can differ as much, so a plan that does is "
            "verified region by region on the reference's own values."
        )

    @cached_property
    def _whole(self) -> Model:
        return needed_for(self._source, self._source.outputs)

    @cached_property
    def _unrounded(self) -> Model | None:
        return rounding.without_permitted_rounding(self._whole)

    def _difference(self, at: int, answer: Feed) -> Difference:
        """If the model permits rounding, an answer may be about as far from exact as the reference's is."""
        expected = self._expected[at]
        answer = without_unused_room(self._source, answer, expected)
        difference = between(answer, expected)
        if difference.error <= self.tolerance or self._unrounded is None:
            return difference
        if at not in self._exact:
            (self._exact[at],) = self._reference.evaluate(self._unrounded, [self.feeds[at]])
        exact, excesses = self._exact[at], []
        for name, value in answer.items():
            error, permitted = (accuracy.error(each, exact[name]) for each in (value, expected[name]))
            if error > self.tolerance and math.isfinite(permitted):
                error = max(0.0, error - policy.PERMITTED_ROUNDING * permitted)
            excesses.append(Difference(error, name))
        return worst(excesses)

    def _taken(self, specialised: SpecialisedModel) -> list[Feed]:
        return [feed for feed in self.feeds if specialised.takes(feed)]

    def _amplifies(self, at: int, plan: Plan, error: float) -> bool:
        """Whether rounding alone takes the model past the tolerance on this feed, and up to this error."""
        if at not in self._drifts:
            self._drifts[at] = rounding.drift(self._reference, self._whole, [self._expected[at]])
        drift, may_flip = self._drifts[at], bool(rounding.quantisers(self._source))
        if drift > self.tolerance:
            self.amplification = max(self.amplification or 0.0, drift)
        if error <= self.tolerance or not is_explained(error, drift, quantises=may_flip):
            return False
        # Sums in another order are out by several roundings. If the reference's own engine misses the
        # tolerance by no more than that, no engine can be held to it.
        is_own = not any(map(_is_elsewhere, plan.subgraphs))
        if is_own or (may_flip and not any(map(ranges.computes_narrowly, plan.subgraphs))):
            self.amplification = max(self.amplification or 0.0, drift, error)
        return self.amplification is not None

    def _check_around_random(self, specialised: SpecialisedModel, plan: Plan) -> Difference:
        """Compare all but the random operations, each subgraph fed with the reference's own random draws."""
        regions = self._regions_of(specialised, self._taken(specialised))
        return regions.verify_whole(regions.steady(plan))

    def _regions_of(self, specialised: SpecialisedModel, feeds: Sequence[Feed]) -> Regions:
        """The latest are kept, since one candidate after another asks about the same values."""
        last = self._regions
        is_same = (
            last
            and (last.specialised, last.tolerance) == (specialised, self.tolerance)
            and [*map(id, last.feeds)] == [*map(id, feeds)]
        )
        if last is None or not is_same:
            last = self._regions = Regions(
                specialised, feeds, self.tolerance, self._reference, self._compiler
            )
        return last

    def _is_usual(self, answers: dict[int, Feed]) -> bool:
        if all(between(answer, self._expected[at]).error == 0 for at, answer in answers.items()):
            return True
        if missing := self.feeds[len(self._usual) :]:
            self._usual += self._reference.optimised().evaluate(self._whole, missing)
        return all(between(answer, self._usual[at]).error == 0 for at, answer in answers.items())

    def _may_be_luck(self, difference: Difference, plan: Plan) -> bool:
        if difference.error > self.tolerance:
            return False
        is_near = difference.overall is None and difference.error > policy.SAFE_TAIL_ERROR * self.tolerance
        return is_near or (self.quantises and any(map(_is_elsewhere, plan.subgraphs)))

    def _add_probes(self) -> bool:
        """An error near the tolerance may be luck. From now on, check on rearranged samples too."""
        enough = _ENOUGH_QUANTISED_FEEDS if self.quantises else _ENOUGH_FEEDS
        if self._probed or len(self.feeds) >= enough:
            return False
        self._probed = True
        probes = rearranged(self._source, self.feeds[0], enough - len(self.feeds))
        try:
            answers = self._reference.evaluate(self._whole, probes)
        except DataError as error:
            logger.info("the model does not take rearranged samples: %s", error)
            return False
        self._expected += answers
        self.feeds = [*self.feeds, *probes]
        return bool(probes)


def verifier_for(
    constraints: Constraints, source: Model, feeds: Sequence[Feed], compiler: Compiler
) -> Verifier:
    """It checks on the feeds, and on the requests that earlier plans got wrong."""
    new = [each for each in constraints.counterexamples if not any(each is feed for feed in feeds)]
    reference = Reference(constraints.inventory, compiler, constraints.settings)
    if constraints.goal is None:
        return Verifier(source, [*feeds, *new], constraints.tolerance, reference, compiler)
    # A goal takes many samples, of which a few show enough about a plan that gives up nothing.
    verifier = Verifier(source, [*feeds[:_ENOUGH_FEEDS], *new], constraints.tolerance, reference, compiler)
    whole = needed_for(source, source.outputs)
    verifier.panel = Panel(
        constraints.goal, whole, [*feeds, *new], constraints.tolerance, reference, constraints.counterexamples
    )
    return verifier


def _is_elsewhere(subgraph: Subgraph) -> bool:
    """Whether it runs on another engine than the reference's, or with shortcuts."""
    options = [name for name, _ in subgraph.settings.options if name != "optimization"]
    return subgraph.device.role == "engine" or bool(options)
