"""Sizes as polynomials of the inputs' open sizes, in a normal form, so that equal sizes compare equal."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

_LONGEST_TEXT = 2000
"""A few operations can square an expression again and again. Real models stay far below this."""


class Inexpressible(Exception):
    """A size is no expression of the inputs' sizes. The message continues "the operation …"."""


@dataclass(frozen=True)
class Symbol:
    """The size of one axis of one input. Names in the file play no part: equal names prove nothing."""

    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}.shape[{self.axis}]"


@dataclass(frozen=True)
class Call:
    """What a polynomial cannot say: one of `_FUNCTIONS`, applied to numbers or expressions."""

    function: str
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Atom = Symbol | Call
_Product = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Expression:
    """A sum of products of atoms. It is never a constant: arithmetic that cancels gives an `int`."""

    terms: Mapping[_Product, int]
    """The coefficient of each product, whose atoms are sorted. The empty product is the constant term."""
    text: str

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(atom for atom in self.atoms if isinstance(atom, Symbol))

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        """Those inside calls too."""
        outer = {atom for product in self.terms for atom in product}
        inner = [each for atom in outer if isinstance(atom, Call) for each in atom.arguments]
        return frozenset(outer).union(*(each.atoms for each in inner if isinstance(each, Expression)))

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _sum(
            (tuple(sorted(first + second, key=str)), a * b)
            for first, a in self.terms.items()
            for second, b in terms(other).items()
        )

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.text == other.text and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


Size = int | Expression


def of(atom: Atom) -> Size:
    return _sum([((atom,), 1)])


def terms(size: Size) -> Mapping[_Product, int]:
    return size.terms if isinstance(size, Expression) else {(): size} if size else {}


def depends_on(size: Any, symbol: Symbol) -> bool:
    return isinstance(size, Expression) and symbol in size.symbols


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if dividing the polynomials leaves no remainder."""
    if divisor == 0:
        return None

    def leading(size: Size) -> tuple[_Product, int]:
        return max(
            terms(size).items(), key=lambda term: (len(term[0]), [str(atom) for atom in term[0]][::-1])
        )

    factors, scale = leading(divisor)
    result: Size = 0
    while dividend != 0:
        atoms, coefficient = leading(dividend)
        rest = list(atoms)
        for factor in factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        if coefficient % scale:
            return None
        step = _sum([(tuple(rest), coefficient // scale)])
        result, dividend = result + step, dividend - step * divisor
    return result


def minimum(first: Size, second: Size) -> Size:
    if is_nonnegative(second - first):
        return first
    return second if is_nonnegative(first - second) else of(Call("min", _sorted(first, second)))


def maximum(first: Size, second: Size) -> Size:
    if is_nonnegative(second - first):
        return second
    return first if is_nonnegative(first - second) else of(Call("max", _sorted(first, second)))


def call(function: str, *arguments: Any) -> Any:
    """One of `_FUNCTIONS`, worked out as far as its arguments allow."""
    if not any(isinstance(each, Expression) for each in arguments):
        return _FUNCTIONS[function](*arguments)
    simplify = {"floordiv": _floor_divide, "min": minimum, "max": maximum}.get(function)
    return simplify(*arguments) if simplify else of(Call(function, arguments))


def is_nonnegative(size: Size) -> bool:
    """Whether that is certain for all sizes of the inputs."""
    return all(
        coefficient >= 0 and all(map(_is_nonnegative_atom, atoms))
        for atoms, coefficient in terms(size).items()
    )


def grows_with(size: Size, symbol: Symbol) -> bool:
    """Whether the size is certain not to shrink when the symbol grows."""
    for atoms, coefficient in terms(size).items():
        moving = [atom for atom in atoms if depends_on(of(atom), symbol)]
        if moving and (coefficient < 0 or (len(atoms) > 1 and not all(map(_is_nonnegative_atom, atoms)))):
            return False
        for atom in moving:
            if isinstance(atom, Call):
                is_scaled = atom.function == "floordiv" and isinstance(atom.arguments[1], int)
                if not is_scaled and atom.function not in ("min", "max"):
                    return False
                if not all(grows_with(each, symbol) for each in atom.arguments):
                    return False
    return True


def substitute(size: Any, replacements: Mapping[Atom, Size]) -> Any:
    if not isinstance(size, Expression) or size.atoms.isdisjoint(replacements):
        return size

    def replaced(atom: Atom) -> Any:
        if atom in replacements or isinstance(atom, Symbol):
            return replacements[atom] if atom in replacements else of(atom)
        return call(atom.function, *(substitute(each, replacements) for each in atom.arguments))

    return sum(coefficient * product(map(replaced, atoms)) for atoms, coefficient in size.terms.items())


def evaluate(size: Any, lengths: Mapping[Symbol, int]) -> Any:
    """The number for these sizes of the inputs. Raises `ArithmeticError` or `ValueError` if there is none."""
    if not isinstance(size, Expression):
        return size
    total = 0
    for atoms, term in size.terms.items():
        for atom in atoms:
            if isinstance(atom, Symbol):
                term *= lengths[atom]
            else:
                term *= _FUNCTIONS[atom.function](*[evaluate(each, lengths) for each in atom.arguments])
        total += term
    return total


def _sum(parts: Iterable[tuple[_Product, int]]) -> Size:
    total: dict[_Product, int] = {}
    for atoms, coefficient in parts:
        total[atoms] = total.get(atoms, 0) + coefficient
    total = {atoms: coefficient for atoms, coefficient in total.items() if coefficient}
    if not any(total):
        return total.get((), 0)
    words = sorted(
        "*".join(map(str, atoms if coefficient == 1 else (coefficient, *atoms)))
        for atoms, coefficient in total.items()
        if atoms
    )
    text = " + ".join([*words, str(total[()])] if () in total else words).replace("+ -", "- ")
    if len(text) > _LONGEST_TEXT:
        raise Inexpressible("gives a size whose formula is too long to follow")
    return Expression(total, text)


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (exact := quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Expression) or divisor == 0:
        return of(Call("floordiv", (dividend, divisor)))
    if divisor < 0:
        return _floor_divide(-dividend, -divisor)
    parts = terms(dividend).items()
    whole = _sum((atoms, each // divisor) for atoms, each in parts if not atoms or each % divisor == 0)
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(each for atoms, each in rest.terms.items() if atoms))
    rest, divisor = _sum((atoms, each // common) for atoms, each in rest.terms.items()), divisor // common
    # Strided layers nest their divisions, and (a // b + c) // d is (a + b*c) // (b*d).
    for atoms, coefficient in terms(rest).items():
        match atoms:
            case (Call("floordiv", (inner, int(scale))) as atom,) if coefficient == 1 and scale > 0:
                return whole + _floor_divide(inner + scale * (rest - of(atom)), scale * divisor)
    return whole + of(Call("floordiv", (rest, divisor)))


def _is_nonnegative_atom(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    combine = {"floordiv": all, "min": all, "max": any}.get(atom.function)
    return combine is not None and combine(map(is_nonnegative, atom.arguments))


def _sorted(*sizes: Size) -> tuple[Size, ...]:
    return tuple(sorted(sizes, key=str))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "equal": lambda first, second: int(first == second),
    "less": lambda first, second: int(first < second),
    "where": lambda condition, first, second: first if condition else second,
    # Exporters scale sizes in floating point. These work in float64, and "float32" rounds a result.
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "sqrt": math.sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "float32": lambda number: float(np.float32(number)),
}
