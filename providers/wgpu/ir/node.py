"""The two kinds of node in the intermediate form: integer indices and typed scalar values.

Nodes are interned, so equal expressions are one object and share their code in a shader. Indices know their
range, and simplify as they are built: that is what folds reshapes and transposes into addressing.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from trivium.providers.wgpu.ir.sizes import at_most, common_factor, divides, example, is_open, same, whole

BOOL, INT32, UINT32, FLOAT32 = (np.dtype(name) for name in ("bool", "int32", "uint32", "float32"))

building = threading.RLock()
"""Held while nodes are built: two threads interning the same node at once would make two."""

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Refusal(Exception):
    """Why something cannot be computed exactly on this device. The message is shown to the user."""


class Node:
    """An immutable expression. Compare nodes with `is`."""

    __slots__ = ("__weakref__", "arguments", "detail", "operator", "serial", "variables")
    __array_ufunc__ = None  # Makes a numpy scalar on the left defer to the reflected operators.

    operator: str
    arguments: tuple[Any, ...]
    detail: Any
    serial: int
    variables: frozenset[Index]
    """The variables that are free in it."""

    @classmethod
    def _intern(cls, operator: str, arguments: tuple[Any, ...], detail: Any, **fields: Any) -> Self:
        key = (operator, arguments, detail, *fields.values())
        node = _interned.get(key)
        if node is None:
            node = cls()
            node.operator, node.arguments, node.detail = operator, arguments, detail
            node.serial = next(_serials)
            node.variables = frozenset().union(*(argument.variables for argument in arguments))
            if operator == "reduce":
                node.variables -= frozenset(detail[1])
            for name, value in fields.items():
                setattr(node, name, value)
            _interned[key] = node
        return node

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value at compile time; use where(), & or |")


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
        return multiple + shift + Index._intern("divide", (shifted,), divisor, low=0, high=high)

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
        return Index._intern("modulo", (rest,), divisor, low=0, high=divisor - 1)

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
        return Index._intern("clamp", (self - low,), high - low, low=0, high=high - low) + low

    def within(self, extent: int) -> Value:
        """Whether `0 <= self < extent`."""
        if self.is_below(extent):
            return constant(True, BOOL)
        if at_most(self.high, -1) or at_most(extent, self.low) or at_most(extent, 0):
            return constant(False, BOOL)
        if not at_most(0, extent) and extent < 0:  # Shaders compare without a sign.
            return constant(False, BOOL)
        return Value._intern("within", (self,), whole(extent), dtype=BOOL)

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
        return Value._intern("position", (self,), None, dtype=INT32).cast(dtype)


IndexLike = Index | int


def index(number: IndexLike) -> Index:
    return number if isinstance(number, Index) else _sum({}, whole(number))


def _whole_turns(low: int, divisor: int) -> int:
    """A multiple of the divisor that can be taken off a number from `low` up, and leaves it not negative."""
    return 0 if (is_open(low) or is_open(divisor)) and at_most(0, low) else low // divisor


def variable(extent: int) -> Index:
    """A new variable that runs over `range(extent)`. With one value it is the constant 0."""
    if at_most(extent, 1):
        return index(0)
    node = Index()
    node.operator, node.arguments, node.detail, node.serial = "variable", (), None, next(_serials)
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
    return Index._intern("sum", tuple(atoms), (factors, offset), low=low, high=high)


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


class Value(Node):
    """A scalar of a numpy dtype.

    The structural operators are `constant`, `size`, `load`, `position`, `within`, `reduce` and `named`.
    `dot_bytes` is the int32 dot product of two words of four int8. The others are the functions of `scalars`.
    A Python number or an open size beside a value takes that value's dtype.
    """

    __slots__ = ("dtype",)
    dtype: np.dtype[Any]

    @property
    def number(self) -> Any:
        """A constant's value, as a numpy scalar."""
        return np.frombuffer(self.detail, self.dtype)[0]

    def cast(self, dtype: Any) -> Value:
        return self if self.dtype == dtype else apply("cast", self, dtype=dtype)

    def as_index(self, extent: int) -> Index:
        """This int32 as an index, clamped to `range(extent)`."""
        if at_most(extent, 1) or not extent:
            return index(0)
        if self.operator == "constant":
            return index(int(self.number)).clamp(0, extent - 1)
        return Index._intern("data", (self.cast(INT32),), None, low=0, high=whole(extent) - 1)

    def __add__(self, other: ValueLike) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: ValueLike) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: ValueLike) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: ValueLike) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __lt__(self, other: ValueLike) -> Value:
        return apply("less", self, other, dtype=BOOL)

    def __le__(self, other: ValueLike) -> Value:
        return apply("less_equal", self, other, dtype=BOOL)

    def __gt__(self, other: ValueLike) -> Value:
        return apply("less", other, self, dtype=BOOL)

    def __ge__(self, other: ValueLike) -> Value:
        return apply("less_equal", other, self, dtype=BOOL)

    def equals(self, other: ValueLike) -> Value:
        return apply("equal", self, other, dtype=BOOL)

    def __and__(self, other: ValueLike) -> Value:
        return apply("and", self, other)

    def __or__(self, other: ValueLike) -> Value:
        return apply("or", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)


ValueLike = Value | float


def constant(number: Any, dtype: Any) -> Value:
    if is_open(number):
        if isinstance(example(number), float):
            return Value._intern("size", (), number, dtype=FLOAT32).cast(dtype)
        if -(2**31) <= number < 2**31:
            return Value._intern("size", (), number, dtype=INT32).cast(dtype)
        number = int(number)
    # Keyed by its bytes, so that NaN equals itself and -0.0 differs from 0.0.
    with np.errstate(over="ignore"):
        return Value._intern("constant", (), np.array(number, dtype).tobytes(), dtype=np.dtype(dtype))


def apply(operator: str, *arguments: ValueLike, dtype: Any = None) -> Value:
    """A scalar operator of `scalars.apply`. The result has the first value's dtype unless one is given."""
    like = next(each.dtype for each in arguments if isinstance(each, Value))
    values = tuple(each if isinstance(each, Value) else constant(each, like) for each in arguments)
    if operator == "where" and values[0].operator == "constant":
        return values[1] if values[0].number else values[2]
    if operator in ("and", "or") and like == BOOL:
        for known, other in (values, values[::-1]):
            if known.operator == "constant":
                return other if bool(known.number) == (operator == "and") else known
    return Value._intern(operator, values, None, dtype=like if dtype is None else np.dtype(dtype))


def where(condition: Value, chosen: ValueLike, otherwise: ValueLike) -> Value:
    """Both sides are evaluated. A load out of range is harmless, and gives any value."""
    dtype = next((each.dtype for each in (chosen, otherwise) if isinstance(each, Value)), FLOAT32)
    sides = (each if isinstance(each, Value) else constant(each, dtype) for each in (chosen, otherwise))
    return apply("where", condition, *sides, dtype=dtype)


def all_of(conditions: Iterable[Value]) -> Value:
    result = constant(True, BOOL)
    for condition in conditions:
        result &= condition
    return result


def load(tensor: Any, indices: Sequence[Index]) -> Value:
    return Value._intern("load", tuple(indices), tensor, dtype=tensor.dtype)


def reduction(operator: str, axes: Sequence[Index], term: Value, identity: Value) -> Value:
    """`term` over all values of the variables `axes`, joined by an associative and commutative operator."""
    return Value._intern("reduce", (term, identity), (operator, tuple(axes)), dtype=term.dtype)


def named(name: str, dtype: Any) -> Value:
    """A value that a shader has already computed. The name must not be assigned again while this is used."""
    return Value._intern("named", (), name, dtype=np.dtype(dtype))


def rebuild(node: Any, arguments: Sequence[Any]) -> Any:
    """The same operator on other arguments, simplified afresh."""
    match node.operator:
        case "sum":
            return combine([*zip(arguments, node.detail[0], strict=True), (node.offset, 1)])
        case "load":
            return load(node.detail, arguments)
        case "reduce":
            return reduction(*node.detail, *arguments)
        case "data":
            return arguments[0].as_index(node.extent)
        case "clamp":
            return arguments[0].clamp(0, node.detail)
        case "within":
            return arguments[0].within(node.detail)
        case "position":
            return arguments[0].value()
        case "divide":
            return arguments[0] // node.detail
        case "modulo":
            return arguments[0] % node.detail
    return apply(node.operator, *arguments, dtype=node.dtype)


def substitute(node: Any, replacements: Mapping[Any, Any]) -> Any:
    """The node with variables, or any other nodes, replaced."""
    done = dict(replacements)

    def visit(each: Any) -> Any:
        result = done.get(each)
        if result is None:
            arguments = tuple([visit(argument) for argument in each.arguments])
            result = done[each] = each if arguments == each.arguments else rebuild(each, arguments)
        return result

    return visit(node)


def assign(axes: Sequence[Index], indices: Sequence[IndexLike]) -> dict[Index, Index]:
    """Replacements that give each axis its index. Axes of one element are constants, and are left out."""
    return {axis: index(each) for axis, each in zip(axes, indices, strict=True) if axis.variables}


def walk(*roots: Node) -> list[Any]:
    """Every node under the roots once, arguments first."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for argument in node.arguments:
                visit(argument)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def loads(*roots: Node) -> list[Value]:
    return [node for node in walk(*roots) if node.operator == "load"]
