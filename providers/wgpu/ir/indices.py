"""The algebra of integer indices.

An index knows its range and simplifies as it is built, which folds reshapes and transposes into addressing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trivium.providers.wgpu.ir.node import BOOL, INT32, Node, Value, constant, serials
from trivium.providers.wgpu.ir.sizes import at_most, common_factor, divides, example, is_open, same, whole


class Index(Node):
    """An integer from `low` to `high`: a `sum` of multiples of atoms, or one atom.

    The atoms, which are never negative, are `variable`, `divide`, `modulo`, `clamp` and `data`.
    """

    __slots__ = ("high", "low")
    low: int
    high: int

    @property
    def terms(self) -> Mapping[Index, int]:
        """The coefficient of each atom."""
        return dict(zip(self.arguments, self.detail[0], strict=True)) if self.operator == "sum" else {self: 1}

    @property
    def offset(self) -> int:
        return self.detail[1] if self.operator == "sum" else 0

    @property
    def extent(self) -> int:
        """How many values a variable takes."""
        return self.high + 1

    def __add__(self, other: IndexLike) -> Index:
        return combine([(self, 1), (other, 1)])

    __radd__ = __add__

    def __sub__(self, other: IndexLike) -> Index:
        return combine([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> Index:
        return combine([(other, 1), (self, -1)])

    def __mul__(self, factor: int) -> Index:
        return combine([(self, whole(factor))])

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __floordiv__(self, divisor: int) -> Index:
        divisor = whole(divisor)
        multiple, rest = self._split(divisor)
        shift = _whole_turns(rest.low, divisor)
        shifted = rest - shift * divisor
        if shifted.is_below(divisor):
            return multiple + shift
        if factored := rest._factor(divisor):
            return multiple + factored[1] // (divisor // factored[0])
        if rest.operator == "divide":
            return multiple + rest.arguments[0] // (rest.detail * divisor)
        if rest.operator == "modulo" and divides(divisor, rest.detail):
            return multiple + rest.arguments[0] // divisor % (rest.detail // divisor)
        high = shifted.high // divisor
        return multiple + shift + Index.intern("divide", (shifted,), divisor, low=0, high=high)

    def __mod__(self, divisor: int) -> Index:
        divisor = whole(divisor)
        rest = self._split(divisor)[1]
        rest -= _whole_turns(rest.low, divisor) * divisor
        if rest.is_below(divisor):
            return rest
        if factored := rest._factor(divisor):
            factor, coarse, fine = factored
            return coarse % (divisor // factor) * factor + fine
        if rest.operator == "modulo" and divides(divisor, rest.detail):
            return rest.arguments[0] % divisor
        return Index.intern("modulo", (rest,), divisor, low=0, high=divisor - 1)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`multiple` and `rest` such that this is `multiple * divisor + rest`."""
        terms = self.terms.items()
        multiple = {atom: factor // divisor for atom, factor in terms if divides(divisor, factor)}
        rest = {atom: factor for atom, factor in terms if atom not in multiple}
        is_plain = not is_open(self.offset) and not is_open(divisor)
        turns = self.offset // divisor if is_plain or divides(divisor, self.offset) else 0
        return _sum(multiple, turns), _sum(rest, self.offset - turns * divisor)

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor of the divisor, and parts such that this is `coarse * factor + fine`, `fine < factor`."""
        factors = dict.fromkeys(common_factor(divisor, each) for each in self.terms.values())
        for factor in sorted(factors, key=example, reverse=True):
            if not same(factor, 1):
                coarse, fine = self._split(factor)
                if fine.is_below(factor):
                    return factor, coarse, fine
        return None

    def is_below(self, extent: int) -> bool:
        """Whether its range proves that `0 <= self < extent`."""
        return at_most(0, self.low) and at_most(self.high + 1, extent)

    def clamp(self, low: int, high: int) -> Index:
        if at_most(low, self.low) and at_most(self.high, high):
            return self
        if at_most(self.high, low) or same(low, high) or at_most(high, self.low):
            return index(low if at_most(self.high, low) else high)
        if not any(map(is_open, (low, high, self.low, self.high))):
            low, high = max(low, self.low), min(high, self.high)
        return Index.intern("clamp", (self - low,), high - low, low=0, high=high - low) + low

    def within(self, extent: int) -> Value:
        """Whether `0 <= self < extent`."""
        if self.is_below(extent):
            return constant(True, BOOL)
        if at_most(self.high, -1) or at_most(extent, self.low) or at_most(extent, 0):
            return constant(False, BOOL)
        if not at_most(0, extent) and extent < 0:  # Shaders compare without a sign.
            return constant(False, BOOL)
        return Value.intern("within", (self,), whole(extent), dtype=BOOL)

    def __lt__(self, other: IndexLike) -> Value:
        difference = self - other
        if is_open(difference.low) and not at_most(difference.low, 0):
            return difference.value() < 0
        return (difference - difference.low).within(-difference.low)

    def __le__(self, other: IndexLike) -> Value:
        return self < other + 1

    def __gt__(self, other: IndexLike) -> Value:
        return index(other) < self

    def __ge__(self, other: IndexLike) -> Value:
        return index(other) <= self

    def equals(self, other: IndexLike) -> Value:
        return (self - other).within(1)

    def value(self, dtype: Any = INT32) -> Value:
        """This index as a number to compute with."""
        if same(self.low, self.high):
            return constant(self.low, dtype)
        return Value.intern("position", (self,), None, dtype=INT32).cast(dtype)


IndexLike = Index | int


def index(number: IndexLike) -> Index:
    return number if isinstance(number, Index) else _sum({}, whole(number))


def as_index(number: Value, extent: int) -> Index:
    """An int32 as an index, clamped to `range(extent)`."""
    if at_most(extent, 1) or not extent:
        return index(0)
    if number.operator == "constant":
        return index(int(number.number)).clamp(0, extent - 1)
    return Index.intern("data", (number.cast(INT32),), None, low=0, high=whole(extent) - 1)


def _whole_turns(low: int, divisor: int) -> int:
    """A multiple of the divisor that can be taken off a number from `low` up, and leaves it not negative."""
    return 0 if (is_open(low) or is_open(divisor)) and at_most(0, low) else low // divisor


def variable(extent: int) -> Index:
    """A new variable that runs over `range(extent)`. With one value it is the constant 0."""
    if at_most(extent, 1):
        return index(0)
    node: Any = Index()
    node.operator, node.arguments, node.detail, node.serial = "variable", (), None, next(serials)
    node.low, node.high, node.variables = 0, whole(extent) - 1, frozenset((node,))
    return node


def combine(parts: Iterable[tuple[IndexLike, int]]) -> Index:
    """The sum of multiples of indices, with the digits of one number joined together again."""
    terms: dict[Index, int] = {}
    offset = 0
    for part, scale in parts:
        if isinstance(part, Index):
            offset += part.offset * scale
            for atom, factor in part.terms.items():
                terms[atom] = terms.get(atom, 0) + factor * scale
        else:
            offset += whole(part) * scale
    for digit, factor in terms.items():
        if digit.operator != "modulo" or same(factor, 0):
            continue
        number, base = digit.arguments[0], digit.detail
        for other in terms:
            if not same(terms[other], factor * base) or not other.variables <= number.variables:
                continue
            if other is number // base:
                joined = number
            elif other.operator == "modulo" and other.arguments[0] is number // base:
                joined = number % (base * other.detail)
            else:
                continue
            rest = [(atom, each) for atom, each in terms.items() if atom is not digit and atom is not other]
            return combine([*rest, (joined, factor), (offset, 1)])
    return _sum(terms, offset)


def _sum(terms: Mapping[Index, int], offset: int) -> Index:
    atoms = [atom for atom in terms if not same(terms[atom], 0)]
    atoms.sort(key=lambda atom: (-example(terms[atom]), atom.serial))
    factors = tuple(terms[atom] for atom in atoms)
    if len(atoms) == 1 and same(factors[0], 1) and same(offset, 0):
        return atoms[0]
    low = offset + sum(atom.high * terms[atom] for atom in atoms if terms[atom] < 0)
    high = offset + sum(atom.high * terms[atom] for atom in atoms if terms[atom] >= 0)
    return Index.intern("sum", tuple(atoms), (factors, offset), low=low, high=high)


def ravel(indices: Sequence[IndexLike], shape: Sequence[int]) -> Index:
    """The position of an element in C order."""
    return combine((each, math.prod(shape[axis + 1 :])) for axis, each in enumerate(indices))


def unravel(position: IndexLike, shape: Sequence[int]) -> tuple[Index, ...]:
    """The indices of the element at a position in C order. A position out of range gives any indices."""
    indices, rest = [], index(position)
    first = next((axis for axis, size in enumerate(shape) if not at_most(size, 1)), None)
    for axis in reversed(range(len(shape))):
        size = max(shape[axis], 1)
        indices.append(rest if axis == first else rest % size)
        rest //= size
    return tuple(reversed(indices))
