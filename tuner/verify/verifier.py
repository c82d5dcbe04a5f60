"""Checks a program against the reference, and finds where a wrong answer begins."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.operators import is_random
from trivium.partitioner.plan import Subgraph
from trivium.runtime.compiler import Compiler, piece_of
from trivium.runtime.frame import StepFailure
from trivium.runtime.plans import unpriced
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel, needed_for
from trivium.tuner import policy
from trivium.tuner.report import TuningReport
from trivium.tuner.samples import Feed, UnfitSamples, rearranged
from trivium.tuner.segments import split
from trivium.tuner.verify import accuracy
from trivium.tuner.verify.faults import SEARCH_SECONDS, is_over, part_of
from trivium.tuner.verify.reference import Reference
from trivium.tuner.verify.verdict import Goal, Verdict
from trivium.tuner.workload import Constraints

logger = logging.getLogger(__name__)

_NEAR = 0.25
_ENOUGH_FEEDS, _ENOUGH_QUANTISED_FEEDS = 4, 6
"""A flipped quantisation step shows on few inputs, so finding one takes more of them."""
_STARTS = 16


@dataclass(frozen=True)
class Difference:
    """The worst error of a run, and the tensor that has it."""

    error: float = 0.0
    tensor: str = ""
    failure: str = ""
    """What the device said, if it gave no answer at all."""

    def __str__(self) -> str:
        if self.failure:
            return f"it failed on inputs that the reference takes: {self.failure}"
        return f"{self.tensor!r} {accuracy.describe(self.error)}"


@dataclass(frozen=True)
class Culprit:
    subgraph: Subgraph
    difference: Difference


class Verifier:
    """`StepFailure` passes through: a lost device has not given a wrong answer."""

    def __init__(
        self, source: Model, feeds: Sequence[Feed], tolerance: float, reference: Reference, compiler: Compiler
    ) -> None:
        self.feeds, self.tolerance = feeds, tolerance
        self.made_up = False
        """Whether the feeds are noise, in whose place a first call's inputs could stand."""
        self.is_repeatable = True
        """Whether two runs of the model agree."""
        self.quantises = accuracy.quantises(source)
        self._expected: list[Feed] = []
        self._probed = False
        self._source, self._reference, self._compiler = source, reference, compiler

    @property
    def is_prepared(self) -> bool:
        return bool(self._expected)

    @property
    def is_finite(self) -> bool:
        """Whether the first feed and its answers are free of NaNs and infinities."""
        self.prepare()
        arrays = (value for value in self._expected[0].values() if isinstance(value, np.ndarray))
        return all(np.isfinite(array).all() for array in arrays if accuracy.is_float(array.dtype))

    def prepare(self) -> None:
        """Run the reference on the model as it was loaded, so that folding and rewriting are checked too."""
        if self._expected:
            return
        source = self._source
        # With random operators, whether two runs agree depends on the inputs.
        repeats = 3 if any(is_random(operation, source) for operation in source.operations) else 1
        try:
            answers = self._reference.evaluate(needed_for(source, source.outputs), [*self.feeds] * repeats)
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
        self.prepare()
        if self.is_repeatable:
            difference = _compare(program, self._matching(specialised, self._expected))
            elsewhere = any(map(_is_elsewhere, program.plan.subgraphs))
            may_be_luck = _NEAR * self.tolerance < difference.error or (self.quantises and elsewhere)
            count = len(self._expected)
            if probe and may_be_luck and difference.error <= self.tolerance and self._add_probes():
                return _worst(
                    [difference, _compare(program, self._matching(specialised, self._expected[count:]))]
                )
            return difference
        # Compare all but the random operations, each subgraph fed with the reference's own random draws.
        pieces = self._pieces(specialised, program)
        known = self._known(specialised, pieces)
        return _worst([self._test(specialised, piece, known) for piece in pieces])

    def blame(
        self, specialised: SpecialisedModel, program: Program, seconds: float = SEARCH_SECONDS
    ) -> list[Culprit]:
        """The smallest regions that are wrong even when given right inputs, in running order.

        Where errors only add up, that is the region with the largest or, if the model quantises, each
        that has any. It is empty if all runs on the reference.
        """
        pieces = self._pieces(specialised, program)
        pieces = list(filter(_is_elsewhere, pieces))
        if not pieces:
            return []
        deadline = time.monotonic() + seconds
        known = self._known(specialised, pieces)
        suspects = [Culprit(piece, self._test(specialised, piece, known)) for piece in pieces]
        guilty = [each for each in suspects if each.difference.error > self.tolerance]
        if not guilty:
            inexact = [each for each in suspects if each.difference.error > 0] if self.quantises else []
            return inexact or [max(suspects, key=lambda each: each.difference.error)]
        return [culprit for each in guilty for culprit in self._narrow(specialised, each, known, deadline)]

    def describe(self, report: TuningReport, specialised: SpecialisedModel, error: float) -> None:
        """Say in the report how its plan was checked, and what that leaves open."""
        count, notes = sum(specialised.takes(feed) for feed in self.feeds), []
        report.error = error
        report.verification = f"checked against the reference on {count} input{'s' * (count != 1)}"
        if not self.is_repeatable:
            report.verification += ", subgraph by subgraph, leaving out the random operations"
        if unchecked := sorted(self._reference.unchecked):
            notes.append(f"No reference runs {', '.join(unchecked)}, so nothing checked the result.")
        if self.quantises and error > 0:
            notes.append(
                "The model quantises what it computes. This plan rounds a little differently from the "
                "reference, so on some inputs a value may land on the next step, and the error exceed the "
                "tolerance."
            )
        elif Goal(self.tolerance).judge(error) is Verdict.MARGINAL:
            notes.append(
                f"The error, {error:.1e}, is near the tolerance, and other inputs may exceed it. "
                "More samples= would show that."
            )
        report.notes = list(dict.fromkeys([*report.notes, *notes]))

    def _add_probes(self) -> bool:
        """An error near the tolerance may be luck. From now on, check on rearranged samples too."""
        enough = _ENOUGH_QUANTISED_FEEDS if self.quantises else _ENOUGH_FEEDS
        if self._probed or len(self.feeds) >= enough:
            return False
        self._probed = True
        probes = rearranged(self._source, self.feeds[0], enough - len(self.feeds))
        try:
            answers = self._reference.evaluate(needed_for(self._source, self._source.outputs), probes)
        except DataError as error:
            logger.info("the model does not take rearranged samples: %s", error)
            return False
        self._expected += answers
        self.feeds = [*self.feeds, *probes]
        return bool(probes)

    def _narrow(
        self, specialised: SpecialisedModel, culprit: Culprit, known: Sequence[Feed], deadline: float
    ) -> Iterator[Culprit]:
        if culprit.difference.error < policy.ROUNDING * self.tolerance and (
            sensitive := self._sensitive_start(specialised, culprit, known, deadline)
        ):
            yield sensitive
            return
        subgraph, guilty = culprit.subgraph, []
        names = subgraph.operations
        halves = [] if is_over(deadline) else split(specialised, names, 2)
        if len(halves) > 1:
            # A fault that needs operations on both sides of the cut, such as a bad fusion, is in the middle.
            middle = [name for quarter in split(specialised, names, 4)[1:-1] for name in quarter]
            for group in (halves, [middle] if middle else []):
                parts = [part_of(specialised, subgraph, operations) for operations in group]
                inner = self._extend(specialised, names, parts, known)
                suspects = [Culprit(part, self._test(specialised, part, inner)) for part in parts]
                if guilty := [(each, inner) for each in suspects if each.difference.error > self.tolerance]:
                    break
        if not guilty:
            yield culprit
        for each, inner in guilty:
            yield from self._narrow(specialised, each, inner, deadline)

    def _sensitive_start(
        self, specialised: SpecialisedModel, culprit: Culprit, known: Sequence[Feed], deadline: float
    ) -> Culprit | None:
        """The shortest beginning of a long subgraph without which the rest is well within the tolerance.

        A near miss is mostly rounding in early operations that later ones amplify. No part of the subgraph
        is then wrong by itself, so halving would find nothing.
        """
        subgraph = culprit.subgraph
        if len(subgraph.operations) < 4 * _STARTS:
            return None
        pieces = split(specialised, subgraph.operations, _STARTS)
        starts = list(itertools.accumulate(map(len, pieces[:-1])))
        rests = [part_of(specialised, subgraph, subgraph.operations[start:]) for start in starts]
        inner = self._extend(specialised, subgraph.operations, rests, known)
        low, high = 0, len(rests)
        while low < high and not is_over(deadline):
            # The end of a model is the likeliest part to be sound, and the quickest to compile.
            middle = (low + high) // 2 if high < len(rests) else (low + 3 * high) // 4
            if self._test(specialised, rests[middle], inner).error <= _NEAR * self.tolerance:
                high = middle
            else:
                low = middle + 1
        if high == len(rests):
            return None
        return Culprit(
            part_of(specialised, subgraph, subgraph.operations[: starts[high]]), culprit.difference
        )

    def _pieces(self, specialised: SpecialisedModel, program: Program) -> list[Subgraph]:
        model, pieces = specialised.model, []
        for subgraph in program.plan.subgraphs:
            steady = [name for name in subgraph.operations if not is_random(model.by_name[name], model)]
            if len(steady) == len(subgraph.operations):
                pieces.append(subgraph)
            elif steady:
                pieces.append(part_of(specialised, subgraph, steady))
        return pieces

    def _known(self, specialised: SpecialisedModel, pieces: Sequence[Subgraph]) -> list[Feed]:
        return self._extend(
            specialised, list(specialised.model.by_name), pieces, self._matching(specialised, self.feeds)
        )

    def _extend(
        self,
        specialised: SpecialisedModel,
        among: Sequence[str],
        pieces: Sequence[Subgraph],
        feeds: Sequence[Feed],
    ) -> list[Feed]:
        """The feeds with the reference's values at the pieces' edges."""
        edges = (name for piece in pieces for name in (*piece.inputs, *piece.outputs))
        if not (wanted := [name for name in edges if name not in feeds[0]]):
            return list(feeds)
        return self._reference.evaluate(needed_for(specialised.model, wanted, among), feeds)

    def _test(self, specialised: SpecialisedModel, subgraph: Subgraph, known: Sequence[Feed]) -> Difference:
        """Run one subgraph alone on the reference's values."""
        piece = piece_of(specialised.model, subgraph)
        alone = SpecialisedModel(piece, piece, {})
        try:
            executable = self._compiler.executable(specialised.model, subgraph, 0.0)
        except UnsupportedError as error:
            return Difference(math.inf, failure=str(error))
        plan = unpriced(alone, [(subgraph.device, subgraph.settings, subgraph.operations)])
        plan = dataclasses.replace(plan, subgraphs=(subgraph,))
        return _compare(self._compiler.link(alone, plan, [executable]), known)

    def _matching(self, specialised: SpecialisedModel, feeds: Sequence[Feed]) -> list[Feed]:
        """The feeds that this form of the model takes."""
        return [feed for feed in feeds if specialised.takes(feed)]


def verifier_for(
    constraints: Constraints, source: Model, feeds: Sequence[Feed], compiler: Compiler
) -> Verifier:
    reference = Reference(constraints.inventory, compiler, constraints.settings)
    return Verifier(source, feeds, constraints.tolerance, reference, compiler)


def _is_elsewhere(subgraph: Subgraph) -> bool:
    """Whether it may compute otherwise than the reference does."""
    return subgraph.device.role == "engine" or bool(subgraph.settings.options)


def _compare(program: Program, known: Sequence[Feed]) -> Difference:
    model, differences = program.model, []
    for values in known:
        try:
            outputs = program.run([values[name] for name in model.inputs])
        except (DataError, UnsupportedError) as error:
            return Difference(math.inf, failure=str(error))
        differences += [
            Difference(accuracy.error(output, values[name]), name)
            for name, output in zip(model.outputs, outputs, strict=True)
        ]
    return _worst(differences)


def _worst(differences: Sequence[Difference]) -> Difference:
    return max(differences, key=lambda difference: difference.error, default=Difference())
