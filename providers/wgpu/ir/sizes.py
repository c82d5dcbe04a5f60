"""Sizes that kernels take at run time, and what a compile assumed about them.

The compiler is written for plain numbers, and an `Open` size passes for an `int`. It is compiled with an
example of each size in hand. Comparing an `Open` answers for the example, and records the answer as an
assumption. Using it as a plain number assumes that it is that number. So any code is right for every request
that meets the assumptions, and a request that does not is compiled again.

Code that only chooses between correct forms must assume nothing, or each request would be compiled again.
It asks `same`, `at_most` and `divides`, which are false unless they hold for all sizes, or takes `example`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trivium.graph.symbolic import Expression, Symbol, evaluate
from trivium.graph.symbolic.expressions import Atom, Call, of, quotient, substitute, terms

_Number = int if TYPE_CHECKING else object


class Open(_Number):
    """Make one with `Assumptions.size`. Equal expressions are one object."""

    __array_ufunc__ = None  # Makes a numpy scalar on the left defer to the reflected operators.
    assumptions: Assumptions
    expression: Expression
    example: Any

    def _arithmetic(self, function: Callable[[Any, Any], Any], other: Any, reflected: bool = False) -> Any:
        if hasattr(other, "variables"):  # A node, which knows how to take a size.
            return NotImplemented
        own: Any = self
        if isinstance(other, Open) or (hasattr(other, "__index__") and not getattr(other, "ndim", 0)):
            first, second = (whole(other), own) if reflected else (own, whole(other))
            return self.assumptions.combine(function, first, second)
        return function(other, int(self)) if reflected else function(int(self), other)

    def __add__(self, other: Any) -> Any:
        return self._arithmetic(operator.add, other)

    def __sub__(self, other: Any) -> Any:
        return self._arithmetic(operator.sub, other)

    def __rsub__(self, other: Any) -> Any:
        return self._arithmetic(operator.sub, other, reflected=True)

    def __mul__(self, other: Any) -> Any:
        return self._arithmetic(operator.mul, other)

    def __floordiv__(self, other: Any) -> Any:
        return self._arithmetic(operator.floordiv, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._arithmetic(operator.floordiv, other, reflected=True)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Any) -> bool:
        return NotImplemented if hasattr(other, "variables") else not _is_nonnegative(self - other)

    def __le__(self, other: Any) -> bool:
        return NotImplemented if hasattr(other, "variables") else _is_nonnegative(other - self)

    def __gt__(self, other: Any) -> bool:
        return NotImplemented if hasattr(other, "variables") else not _is_nonnegative(other - self)

    def __ge__(self, other: Any) -> bool:
        return NotImplemented if hasattr(other, "variables") else _is_nonnegative(self - other)

    def __eq__(self, other: Any) -> bool:
        if self is other or not (hasattr(other, "__index__") or isinstance(other, float)):
            return self is other
        difference = self - other
        return difference.assumptions.is_zero(difference) if isinstance(difference, Open) else not difference

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = object.__hash__

    def __index__(self) -> int:
        return self.assumptions.fix(self)

    def __float__(self) -> float:
        return float(self.assumptions.fix(self))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return int(self) ** other

    def __repr__(self) -> str:
        return self.expression.text


def _is_nonnegative(size: Any) -> bool:
    return size.assumptions.is_nonnegative(size) if isinstance(size, Open) else size >= 0


@dataclass
class _Range:
    low: float = -math.inf
    high: float = math.inf
    excluded: set[int] = field(default_factory=set)


class Assumptions:
    """The open sizes of one compile. Each of the model's symbols is at least 1, or else is the number 0."""

    def __init__(self, lengths: Mapping[Symbol, int]) -> None:
        """`lengths` are the example."""
        self.fixed: list[Open] = []
        """The sizes that had to be plain numbers."""
        self._empty: dict[Atom, Any] = {symbol: 0 for symbol, length in lengths.items() if not length}
        self._examples: dict[Symbol, Any] = dict(lengths)
        self._least = {symbol: 1 for symbol, length in lengths.items() if length}
        # Short names for what is no polynomial keep expressions small, and are worked out once a request.
        self._names: dict[Call, Symbol] = {}
        self._definitions: dict[Symbol, Any] = {}
        self._sizes: dict[Expression, Open] = {}
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._ranges = {
            of(symbol): _Range(1) if length else _Range(0, 0) for symbol, length in lengths.items()
        }

    def size(self, expression: Any) -> Any:
        """A size or a value from `graph.symbolic`, as a number or an `Open`."""
        if not isinstance(expression, Expression):
            return expression
        key = ("size", expression)
        if key not in self._answers:
            parts = expression.terms.items()
            self._answers[key] = sum(scale * math.prod(map(self._atom, atoms)) for atoms, scale in parts)
        return self._answers[key]

    def numbers(self, lengths: Mapping[Symbol, int]) -> Numbers | None:
        """The sizes for a request, or `None` if it breaks an assumption."""
        values: dict[Symbol, Any] = dict(lengths)
        try:
            for name, definition in self._definitions.items():
                values[name] = evaluate(definition, values)
        except (ArithmeticError, ValueError):
            return None
        for expression, allowed in self._ranges.items():
            number = evaluate(expression, values)
            if not allowed.low <= number <= allowed.high or number in allowed.excluded:
                return None
        return Numbers(values)

    def combine(self, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        key = (function, first, second)
        if key not in self._answers:
            if function is operator.floordiv:
                self._answers[key] = self._divide(first, second)
            else:
                self._answers[key] = self._open(function(_expression(first), _expression(second)))
        return self._answers[key]

    def exact_quotient(self, dividend: Any, divisor: Any) -> Any:
        key = (quotient, dividend, divisor)
        if key not in self._answers:
            self._answers[key] = self._open(quotient(_expression(dividend), _expression(divisor)))
        return self._answers[key]

    def is_never_negative(self, size: Open) -> bool:
        """With each name counted from its least value, no term is negative."""
        key = ("never negative", size)
        if key not in self._answers:
            names = size.expression.symbols
            shifts: dict[Atom, Any] = {name: of(name) + self._least.get(name, 0) for name in names}
            shifted = terms(substitute(size.expression, shifts)).values()
            self._answers[key] = names <= self._least.keys() and all(scale >= 0 for scale in shifted)
        return self._answers[key]

    def is_nonnegative(self, size: Open) -> bool:
        answer = size.example >= 0
        if not self.is_never_negative(size if answer else -size - 1):
            allowed, zero = self._range(size)
            allowed.low, allowed.high = (
                (max(allowed.low, zero), allowed.high)
                if answer
                else (allowed.low, min(allowed.high, zero - 1))
            )
        return answer

    def is_zero(self, size: Open) -> bool:
        if size.example == 0:
            allowed, zero = self._range(size)
            allowed.low = allowed.high = zero
        elif not self.is_never_negative((size if size.example > 0 else -size) - 1):
            allowed, zero = self._range(size)
            allowed.excluded.add(zero)
        return size.example == 0

    def fix(self, size: Open) -> Any:
        self.fixed.append(size)
        self._ranges[size.expression] = _Range(size.example, size.example)
        return size.example

    def _range(self, size: Open) -> tuple[_Range, int]:
        """The range of a size without its constant term, and where in that range the size is zero."""
        constant = size.expression.terms.get((), 0)
        return self._ranges.setdefault(size.expression - constant, _Range()), -constant

    def _open(self, expression: Any) -> Any:
        if not isinstance(expression, Expression):
            return expression
        if expression not in self._sizes:
            size = self._sizes[expression] = Open()
            size.assumptions, size.expression = self, expression
            size.example = evaluate(expression, self._examples)
        return self._sizes[expression]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return self._empty.get(atom, self._open(of(atom)))
        arguments = [self.size(each) for each in atom.arguments]
        if atom.function == "floordiv":
            return arguments[0] // arguments[1]
        if atom.function in ("min", "max"):
            return (min if atom.function == "min" else max)(arguments)
        call = Call(atom.function, tuple(map(_expression, arguments)))
        return (
            self._named(call) if any(isinstance(each, Open) for each in arguments) else evaluate(of(call), {})
        )

    def _named(self, call: Call) -> Open:
        if call not in self._names:
            name = self._names[call] = Symbol("", len(self._names))
            self._definitions[name], self._examples[name] = of(call), evaluate(of(call), self._examples)
            if call.function == "floordiv" and all(at_most(0, self._open(each)) for each in call.arguments):
                self._least[name] = 0
        return self._open(of(self._names[call]))

    def _divide(self, dividend: Any, divisor: Any) -> Any:
        if (exact := self.exact_quotient(dividend, divisor)) is not None:
            return exact
        if isinstance(divisor, Open):
            if at_most(1, divisor) and (exact := exact_quotient(dividend + 1, divisor)) is not None:
                return exact - 1
            if example(dividend) < 0 and at_most(1, divisor):
                return -((divisor - 1 - dividend) // divisor)
            return self._named(Call("floordiv", (_expression(dividend), divisor.expression)))
        if divisor > 0 and all(scale < 0 for atoms, scale in dividend.expression.terms.items() if atoms):
            return -((divisor - 1 - dividend) // divisor)  # Rounding up, in terms that are not negative.
        # Spelling out the names lets the graph's normal form merge divisions within them with this one.
        inner: dict[Atom, Any] = {
            name: self._definitions[name] for name in dividend.expression.symbols if name in self._definitions
        }
        result = terms(substitute(dividend.expression, inner) // divisor).items()
        return sum(
            scale * math.prod(self._named(a) if isinstance(a, Call) else self._open(of(a)) for a in atoms)
            for atoms, scale in result
        )


class Numbers:
    """`numbers(size)` is a size's value for one request."""

    def __init__(self, values: Mapping[Symbol, Any] | None = None) -> None:
        self._values = values or {}
        self._known: dict[Open, Any] = {}

    def __call__(self, size: Any) -> Any:
        if not isinstance(size, Open):
            return size
        if size not in self._known:
            self._known[size] = evaluate(size.expression, self._values)
        return self._known[size]


def _expression(size: Any) -> Any:
    return size.expression if isinstance(size, Open) else size


def is_open(size: Any) -> bool:
    return isinstance(size, Open)


def whole(size: Any) -> int:
    """As `int`, but an open size stays open."""
    return size if isinstance(size, Open) else int(size)


def example(size: Any) -> Any:
    """A typical value, for estimates."""
    return size.example if isinstance(size, Open) else size


def assume_near(size: Any, factor: int) -> None:
    """Keep a choice that was made for the example from serving sizes that are far from it."""
    if isinstance(size, Open):
        size.assumptions.is_nonnegative(size - size.example // factor)
        size.assumptions.is_nonnegative(size.example * factor - size)


def same(first: Any, second: Any) -> bool:
    return first is second if isinstance(first, Open) or isinstance(second, Open) else first == second


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def at_most(first: Any, second: Any) -> bool:
    difference = second - first
    return (
        difference.assumptions.is_never_negative(difference)
        if isinstance(difference, Open)
        else difference >= 0
    )


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """The quotient if there is never a remainder, and otherwise `None`."""
    for size in (dividend, divisor):
        if isinstance(size, Open):
            return size.assumptions.exact_quotient(dividend, divisor)
    return None if dividend % divisor else dividend // divisor


def divides(divisor: Any, dividend: Any) -> bool:
    return exact_quotient(dividend, divisor) is not None


def common_factor(first: Any, second: Any) -> Any:
    """A divisor of both: their greatest, if they are plain numbers."""
    if not isinstance(first, Open) and not isinstance(second, Open):
        return math.gcd(first, second)
    scales = [math.gcd(*terms(_expression(each)).values()) for each in (first, second)]
    a, b = first // scales[0], second // scales[1]
    shared = next((x for x, y in ((a, b), (b, a)) if example(x) > 0 and divides(x, y)), 1)
    return math.gcd(*scales) * shared


def broadcast_shapes(*shapes: Iterable[int]) -> tuple[int, ...]:
    """As numpy's. An open size must match the other, and is never a 1 that is broadcast."""
    result: list[int] = []
    for shape in map(list, shapes):
        result = [1] * (len(shape) - len(result)) + result
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif not same(size, 1) and size != result[axis]:
                raise ValueError(f"sizes {size} and {result[axis]} do not broadcast")
    return tuple(result)
