"""Collects what a model's operations ask of the open sizes, and simplifies later sizes with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trivium.graph.symbolic.expressions import (
    Atom,
    Call,
    Expression,
    Size,
    is_nonnegative,
    of,
    product,
    substitute,
    terms,
)
from trivium.graph.symbolic.sizes import Condition, Shape


class Assumptions:
    """Two sizes become one only where an operation joins them, and then a condition records it."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self.operation = ""
        """The name that new conditions carry."""
        self.conditions: dict[tuple[Size, bool], Condition] = {}
        self._order = {name: position for position, name in enumerate(inputs)}
        self._replacements: dict[Atom, Size] = {}
        self._simplified: dict[Expression, Any] = {}

    def simplified(self, size: Any) -> Any:
        if not isinstance(size, Expression):
            return size
        if size not in self._simplified:
            self._simplified[size] = substitute(size, self._replacements)
        return self._simplified[size]

    def at_least(self, size: Size, least: Size) -> None:
        size, least = self.simplified(size), self.simplified(least)
        if is_nonnegative(size - least):
            return
        # Each layer of a network bounds the same few sizes again, so only the tightest bound is kept.
        varying, bound = _as_bound(size - least)
        known = self.conditions.get((varying, False))
        if not is_nonnegative(varying - bound) and (known is None or not is_nonnegative(known.right - bound)):
            self.conditions[varying, False] = Condition(varying, bound, False, self.operation)

    def equal(self, first: Size, second: Size) -> Size:
        """Returns the size that both now are."""
        first, second = self.simplified(first), self.simplified(second)
        if first == second:
            return first
        common = _common_factor(first, second)
        left, right = first // common, second // common
        self.conditions.setdefault((left - right, True), Condition(left, right, True, self.operation))
        if solutions := _solutions(left - right):
            atom = max(solutions, key=self._readiness)
            solved = {atom: solutions[atom]}
            self._replacements = {key: substitute(size, solved) for key, size in self._replacements.items()}
            self._replacements.update(solved)
            self._simplified.clear()
        return min(self.simplified(first), self.simplified(second), key=_complexity)

    def broadcast(self, *shapes: Shape) -> Shape:
        """An open size is taken to match the other, though it might be 1."""
        result = []
        for axis in range(-max(map(len, shapes)), 0):
            size: Size = 1
            for shape in shapes:
                if len(shape) >= -axis and shape[axis] != 1:
                    size = shape[axis] if size == 1 else self.equal(size, shape[axis])
            result.append(size)
        return tuple(result)

    def _readiness(self, atom: Atom) -> tuple[int, int, int]:
        """Calls are replaced before symbols, and the sizes of later inputs before those of earlier ones."""
        return (1, len(str(atom)), 0) if isinstance(atom, Call) else (0, self._order[atom.input], atom.axis)


def _common_factor(first: Size, second: Size) -> Size:
    """From batch * length == rows * length, it is batch == rows that is worth assuming."""
    if 0 in (first, second):
        return 1
    every = [*terms(first).items(), *terms(second).items()]
    atoms = set(every[0][0]).intersection(*(atoms for atoms, _ in every))
    return math.gcd(*(coefficient for _, coefficient in every)) * product(map(of, atoms))


def _as_bound(nonnegative: Size) -> tuple[Size, int]:
    """An expression with no constant term, and the least that it may be."""
    constant = terms(nonnegative).get((), 0)
    match list(terms(nonnegative - constant).items()):
        case [((Call("floordiv", (inner, int(divisor))),), 1)] if divisor > 0:
            return _as_bound(inner + constant * divisor)
    return nonnegative - constant, -constant


def _solutions(zero: Size) -> dict[Atom, Size]:
    """The atoms that this equation can be solved for, without a subtraction that hides their sign."""
    found = {}
    for atoms, coefficient in terms(zero).items():
        if len(atoms) == 1 and abs(coefficient) == 1:
            solution = of(atoms[0]) - zero * coefficient
            if is_nonnegative(solution) and (isinstance(solution, int) or atoms[0] not in solution.atoms):
                found[atoms[0]] = solution
    return found


def _complexity(size: Size) -> int:
    return 0 if isinstance(size, int) else len(size.atoms)
