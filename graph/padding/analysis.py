"""Follows one open size through a model, to prove that padding it changes no real result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from trivium.graph.model import Operation
from trivium.graph.padding import computation, movement
from trivium.graph.padding.intervals import ANY, ONE, ZERO, Interval
from trivium.graph.padding.step import Facts, Spoilt, Step, Track
from trivium.graph.symbolic.expressions import Inexpressible, Symbol, depends_on, grows_with, of, quotient
from trivium.graph.symbolic.sizes import Obstacle, Sizes

Rules = Mapping[str, Callable[[Step], Facts]]

_RULES = movement.RULES | computation.RULES
# The operands through which a size may reach a rule, which then judges the use. Any other use is as a number.
_TAKE_SIZES: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Tile"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (3,),
    "Slice": (1, 2),
}
_MOST_MASKS = 4


@dataclass(frozen=True)
class OpenAxis:
    """What may be done with one open size. Padding goes at the end of each input axis that has it."""

    obstacle: Obstacle | None
    """Why it cannot be padded."""
    coupling: Obstacle | None
    """Why its rows are not independent."""
    mask: str | None = None
    """The input whose padding must be zeros. It hides the rest only if each of its rows starts with a 1."""


def analyse(sizes: Sizes, symbol: Symbol) -> OpenAxis:
    plain = _Pass(sizes, symbol, None)
    if plain.obstacle is None:
        return OpenAxis(None, plain.coupling)
    coupling, furthest = plain.coupling or plain.obstacle, plain
    for mask in _possible_masks(sizes, symbol):
        masked = _Pass(sizes, symbol, mask)
        if masked.obstacle is None:
            return OpenAxis(None, coupling, mask)
        furthest = max(furthest, masked, key=lambda each: each.progress)
    return OpenAxis(furthest.obstacle, coupling)


def coupling(sizes: Sizes, symbol: Symbol, rules: Rules) -> Obstacle | None:
    """Why places along this size are not independent, with the caller's `rules` for some operators."""
    followed = _Pass(sizes, symbol, None, {**_RULES, **rules})
    return followed.obstacle or followed.coupling


def _possible_masks(sizes: Sizes, symbol: Symbol) -> list[str]:
    """A name only decides which input is tried first."""
    names = [
        name
        for name in sizes.model.inputs
        if sum(depends_on(size, symbol) for size in sizes.shapes.get(name, ())) == 1
        and getattr(sizes.model.types[name].dtype, "kind", "O") in "biuf"
    ]
    return sorted(names, key=lambda name: ("mask" not in name.lower(), len(sizes.shapes[name])))[:_MOST_MASKS]


class _Pass:
    """An operator without a rule stops it, so only what a rule allows is ever padded."""

    def __init__(self, sizes: Sizes, symbol: Symbol, mask: str | None, rules: Rules = _RULES) -> None:
        self._sizes, self._symbol, self._mask, self._rules = sizes, symbol, mask, rules
        self._facts: dict[str, Facts] = {}
        self._counting = {
            name
            for name, value in sizes.values.items()
            if any(depends_on(each, symbol) for each in value.flat)
        }
        self.progress = 0
        self.coupling: Obstacle | None = None
        self.obstacle = self._run()

    def _run(self) -> Obstacle | None:
        model = self._sizes.model
        for name in model.inputs:
            track = Track(1, ZERO, ONE) if name == self._mask else Track()
            self._facts[name] = Facts(dict.fromkeys(self._growing(name), track))
            if obstacle := self._check_boundary("input", name):
                return obstacle
        for self.progress, operation in enumerate(model.operations):
            if obstacle := self._visit(operation):
                return obstacle
        self.progress += 1
        for name in model.outputs:
            if obstacle := self._check_boundary("output", name):
                return obstacle
        return None

    def _growing(self, name: str) -> list[int]:
        shape = self._sizes.shapes.get(name, ())
        return [axis for axis, size in enumerate(shape) if depends_on(size, self._symbol)]

    def _known(self, name: str) -> Facts:
        if name not in self._facts:
            array = self._sizes.model.constants.get(name, self._sizes.values.get(name))
            self._facts[name] = Facts(real=ANY if array is None else Interval.of(array))
        return self._facts[name]

    def _check_boundary(self, role: str, name: str) -> Obstacle | None:
        facts, subject = self._known(name), f"{role} {name!r}"
        if name in self._counting:
            return Obstacle(subject, "is computed from that size itself")
        if any(track.runs != 1 for track in facts.tracks.values()):
            return Obstacle(subject, "has that axis folded into another")
        if not all(grows_with(self._sizes.shapes[name][axis], self._symbol) for axis in facts.tracks):
            return Obstacle(subject, "may shrink as that size grows")
        if len(facts.tracks) > 1 or not self._has_whole_rows(name):
            self.coupling = self.coupling or Obstacle(
                subject, "does not have one row for each of the others'"
            )
        self.coupling = self.coupling or facts.positional
        return None

    def _has_whole_rows(self, name: str) -> bool:
        for axis, track in self._facts[name].tracks.items():
            each = quotient(self._sizes.shapes[name][axis], track.runs * of(self._symbol))
            if each is None or depends_on(each, self._symbol):
                return False
        return True

    def _visit(self, operation: Operation) -> Obstacle | None:
        sizes, model = self._sizes, self._sizes.model
        if all(name in sizes.values for name in operation.writes):
            return None
        is_affected = any(name in self._counting or self._known(name).tracks for name in operation.reads)
        for output, name in enumerate(operation.outputs):
            if name not in model.readers and name not in model.outputs:
                continue
            step = Step(model, operation, sizes.shapes, sizes.values, self._symbol, self._known, output)
            try:
                self._facts[name] = self._apply(step, name)
            except (Spoilt, Inexpressible) as error:
                # An operation that the padding does not reach is followed only for the bounds on its results.
                if is_affected:
                    return sizes.unknown.get(name) or Obstacle.at(operation, str(error))
                continue
            if step.mixes or not self._has_whole_rows(name):
                cause = step.mixes or "regroups the elements along that axis"
                self.coupling = self.coupling or Obstacle.at(operation, cause)
        return None

    def _apply(self, step: Step, name: str) -> Facts:
        rule, operation = self._rules.get(step.kind), step.operation
        if rule is None or not all(each in step.shapes for each in (name, *operation.reads)):
            raise Spoilt("is not known to leave padding aside")
        allowed = _TAKE_SIZES.get(step.kind, ())
        if any(each in self._counting and at not in allowed for at, each in enumerate(operation.inputs)):
            raise Spoilt("uses that size as a number")
        with np.errstate(over="ignore"):
            facts = rule(step)
        growing = self._growing(name)
        if sorted(facts.tracks) != growing or not all(
            grows_with(step.result[at], self._symbol) for at in growing
        ):
            raise Spoilt("lays out the elements in a way that depends on that size")
        return facts
