"""Runs the parts of a plan alone on the reference's values: to verify them, and to find one that is wrong."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.graph.operators import is_random
from trivium.partitioner.plan import Plan, Subgraph
from trivium.runtime.compiler import Compiler, piece_of
from trivium.runtime.plans import unpriced
from trivium.runtime.specialised import SpecialisedModel, needed_for
from trivium.tuner import policy
from trivium.tuner.samples import Feed
from trivium.tuner.segments import split
from trivium.tuner.verify import rounding
from trivium.tuner.verify.difference import Culprit, Difference, compare, worst
from trivium.tuner.verify.faults import is_over, part_of
from trivium.tuner.verify.ranges import computes_narrowly
from trivium.tuner.verify.reference import Reference

_STARTS = 16
_MOST_DEPTH = 4
"""How often a region that amplifies rounding by itself is cut in four again."""


class Regions:
    """The parts of one specialised model, on some inputs."""

    def __init__(
        self,
        specialised: SpecialisedModel,
        feeds: Sequence[Feed],
        tolerance: float,
        reference: Reference,
        compiler: Compiler,
    ) -> None:
        self.specialised, self.feeds, self.tolerance = specialised, feeds, tolerance
        self._reference, self._compiler = reference, compiler
        self._known = list(feeds)
        self._verified: dict[object, Difference] = {}

    def steady(self, plan: Plan) -> list[Subgraph]:
        """The plan's subgraphs, less their random operations."""
        model, pieces = self.specialised.model, []
        for subgraph in plan.subgraphs:
            steady = [name for name in subgraph.operations if not is_random(model.by_name[name], model)]
            if len(steady) == len(subgraph.operations):
                pieces.append(subgraph)
            elif steady:
                pieces.append(part_of(self.specialised, subgraph, steady))
        return pieces

    def verify_whole(self, pieces: Sequence[Subgraph]) -> Difference:
        """Each piece as it is, and in parts only if it amplifies rounding."""
        return self._verify(pieces, self._edges(pieces), _MOST_DEPTH)

    def verify_in_parts(self, pieces: Sequence[Subgraph]) -> Difference:
        """Each piece in parts that are short enough for rounding to stay small in them."""
        region_of = {name: at for at, names in enumerate(self._partition()) for name in names}
        parts = [
            part_of(self.specialised, piece, list(names))
            for piece in pieces
            for _, names in itertools.groupby(piece.operations, region_of.get)
        ]
        parts = [part for part in parts if part.outputs]
        return self._verify(parts, self._edges(parts), _MOST_DEPTH)

    def culprits(self, pieces: Sequence[Subgraph]) -> list[Culprit]:
        """Each piece with its error on right inputs."""
        known = self._edges(pieces)
        return [Culprit(piece, self._test(piece, known)) for piece in pieces]

    def narrow(self, culprits: Sequence[Culprit], seconds: float) -> list[Culprit]:
        """The smallest parts of these that are still wrong, in running order."""
        deadline, known = time.monotonic() + seconds, self._edges([each.subgraph for each in culprits])
        return [part for each in culprits for part in self._narrow(each, known, deadline)]

    def _partition(self) -> list[tuple[str, ...]]:
        """A quantiser starts a region, so that it sees the same bits as the reference's does."""
        model = self.specialised.model
        names = tuple(model.by_name)
        starts = [model.positions[each.name] for each in rounding.quantisers(model)]
        if not starts or self.specialised.uncuttable:
            return split(self.specialised, names, policy.REGIONS)
        return [names[start:end] for start, end in itertools.pairwise([0, *starts, len(names)])]

    def _verify(self, parts: Sequence[Subgraph], known: Sequence[Feed], depth: int) -> Difference:
        differences = []
        for part in parts:
            key = part.device, part.settings, part.operations, part.outputs
            if key not in self._verified:
                self._verified[key] = self._verify_part(part, known, depth)
            differences.append(self._verified[key])
            if differences[-1].error > self.tolerance:
                break
        overall = max((each.overall for each in differences if each.overall), default=None)
        return dataclasses.replace(worst(differences), overall=overall)

    def _verify_part(self, part: Subgraph, known: Sequence[Feed], depth: int) -> Difference:
        difference = self._test(part, known)
        if difference.error <= self.tolerance or difference.failure or computes_narrowly(part):
            return difference
        piece = piece_of(self.specialised.model, part)
        drift = rounding.drift(self._reference, piece, known)
        if not is_explained(difference.error, drift, quantises=bool(rounding.quantisers(piece))):
            return difference
        quarters = split(self.specialised, part.operations, 4) if depth else []
        if len(quarters) < 2:
            # No engine could do better here than the reference itself does.
            return Difference(overall=difference.error)
        smaller = [each for x in quarters if (each := part_of(self.specialised, part, x)).outputs]
        found = self._verify(smaller, self._extend(part.operations, smaller, known), depth - 1)
        return dataclasses.replace(found, overall=difference.error)

    def _narrow(self, culprit: Culprit, known: Sequence[Feed], deadline: float) -> Iterator[Culprit]:
        if culprit.difference.error < policy.ROUNDING * self.tolerance and (
            sensitive := self._sensitive_start(culprit, known, deadline)
        ):
            yield sensitive
            return
        specialised, subgraph, guilty = self.specialised, culprit.subgraph, []
        names = subgraph.operations
        halves = [] if is_over(deadline) else split(specialised, names, 2)
        if len(halves) > 1:
            # A fault that needs operations on both sides of the cut, such as a bad fusion, is in the middle.
            middle = [name for quarter in split(specialised, names, 4)[1:-1] for name in quarter]
            for group in (halves, [middle] if middle else []):
                parts = [part_of(specialised, subgraph, operations) for operations in group]
                inner = self._extend(names, parts, known)
                suspects = [Culprit(part, self._test(part, inner)) for part in parts]
                if guilty := [(each, inner) for each in suspects if each.difference.error > self.tolerance]:
                    break
        if not guilty:
            yield culprit
        for each, inner in guilty:
            yield from self._narrow(each, inner, deadline)

    def _sensitive_start(self, culprit: Culprit, known: Sequence[Feed], deadline: float) -> Culprit | None:
        """The shortest beginning of a long subgraph without which the rest is well within the tolerance.

        A near miss is mostly rounding in early operations that later ones amplify. No part of the subgraph
        is then wrong by itself, so halving would find nothing.
        """
        specialised, subgraph = self.specialised, culprit.subgraph
        if len(subgraph.operations) < 4 * _STARTS:
            return None
        pieces = split(specialised, subgraph.operations, _STARTS)
        starts = list(itertools.accumulate(map(len, pieces[:-1])))
        rests = [part_of(specialised, subgraph, subgraph.operations[start:]) for start in starts]
        inner = self._extend(subgraph.operations, rests, known)
        low, high = 0, len(rests)
        while low < high and not is_over(deadline):
            # The end of a model is the likeliest part to be sound, and the quickest to compile.
            middle = (low + high) // 2 if high < len(rests) else (low + 3 * high) // 4
            if self._test(rests[middle], inner).error <= policy.SAFE_TAIL_ERROR * self.tolerance:
                high = middle
            else:
                low = middle + 1
        if high == len(rests):
            return None
        start = subgraph.operations[: starts[high]]
        return Culprit(part_of(specialised, subgraph, start), culprit.difference)

    def _edges(self, pieces: Sequence[Subgraph]) -> list[Feed]:
        """The reference's values at the pieces' edges, all from one run, since random draws differ."""
        wanted = {name for piece in pieces for name in (*piece.inputs, *piece.outputs)}
        if not wanted <= self._known[0].keys():
            self._known = self._extend(list(self.specialised.model.by_name), pieces, self.feeds)
        return self._known

    def _extend(self, among: Sequence[str], pieces: Sequence[Subgraph], feeds: Sequence[Feed]) -> list[Feed]:
        edges = (name for piece in pieces for name in (*piece.inputs, *piece.outputs))
        if not (wanted := [name for name in edges if name not in feeds[0]]):
            return list(feeds)
        return self._reference.evaluate(needed_for(self.specialised.model, wanted, among), feeds)

    def _test(self, subgraph: Subgraph, known: Sequence[Feed]) -> Difference:
        """Run one subgraph alone on the reference's values."""
        model = self.specialised.model
        piece = piece_of(model, subgraph)
        alone = SpecialisedModel(piece, piece, {})
        # The whole has had its trial. A part's, at made-up sizes, would compile kernels that never run.
        is_open = not all(piece.types[name].is_static for name in piece.inputs)
        try:
            executable = self._compiler.executable(model, subgraph, 0.0, tried=is_open)
        except UnsupportedError as error:
            return Difference(math.inf, failure=str(error))
        plan = unpriced(alone, [(subgraph.device, subgraph.settings, subgraph.operations)])
        plan = dataclasses.replace(plan, subgraphs=(subgraph,))
        return compare(self._compiler.link(alone, plan, [executable]), known)


def is_explained(error: float, drift: float, *, quantises: bool) -> bool:
    """Whether amplified rounding could be all of an error."""
    # One flipped step is about the tolerance of 16 bits, and a nudge need not flip the same ones.
    bound = policy.ROUNDING * max(drift, policy.HALF_TOLERANCE * quantises)
    # With an error as large as the values, the outputs are unrelated, and any may differ in any way.
    return error <= bound or policy.ROUNDING * drift >= 1
