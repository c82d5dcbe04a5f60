"""The nodes of the intermediate form, and the typed scalar values that kernels compute.

Nodes are interned, so equal expressions are one object and share their code in a shader.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trivium.providers.wgpu.ir.sizes import example, is_open

if TYPE_CHECKING:
    from trivium.providers.wgpu.ir.indices import Index

BOOL, INT32, UINT32, FLOAT32 = (np.dtype(name) for name in ("bool", "int32", "uint32", "float32"))

building = threading.RLock()
"""Held while nodes are built: two threads interning the same node at once would make two."""

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
serials = itertools.count()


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
    def intern(cls, operator: str, arguments: tuple[Any, ...], detail: Any, **fields: Any) -> Self:
        key = (operator, arguments, detail, *fields.values())
        node = _interned.get(key)
        if node is None:
            node = cls()
            node.operator, node.arguments, node.detail = operator, arguments, detail
            node.serial = next(serials)
            node.variables = frozenset().union(*(argument.variables for argument in arguments))
            if operator == "reduce":
                node.variables -= frozenset(detail[1])
            for name, value in fields.items():
                setattr(node, name, value)
            _interned[key] = node
        return node

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value at compile time; use where(), & or |")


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
            return Value.intern("size", (), number, dtype=FLOAT32).cast(dtype)
        if -(2**31) <= number < 2**31:
            return Value.intern("size", (), number, dtype=INT32).cast(dtype)
        number = int(number)
    # Keyed by its bytes, so that NaN equals itself and -0.0 differs from 0.0.
    with np.errstate(over="ignore"):
        return Value.intern("constant", (), np.array(number, dtype).tobytes(), dtype=np.dtype(dtype))


def apply(operator: str, *arguments: ValueLike, dtype: Any = None) -> Value:
    """A scalar operator of `scalars.apply`. The result has the first value's dtype unless one is given."""
    like = next(each.dtype for each in arguments if isinstance(each, Value))
    values = tuple(each if isinstance(each, Value) else constant(each, like) for each in arguments)
    if operator == "where" and values[0].operator == "constant":
        return values[1] if values[0].number else values[2]
    if operator in ("div", "div_exact") and like.kind == "f":
        # A driver may fold a division by a literal zero to anything, and one of a literal zero to zero.
        if _is_zero(values[1]):
            return values[0] * np.copysign(np.inf, values[1].number)
        if _is_zero(values[0]):
            return where(apply("abs", values[1]) > 0, values[0], np.nan)
    if operator in ("and", "or") and like == BOOL:
        for known, other in (values, values[::-1]):
            if known.operator == "constant":
                return other if bool(known.number) == (operator == "and") else known
    return Value.intern(operator, values, None, dtype=like if dtype is None else np.dtype(dtype))


def _is_zero(value: Value) -> bool:
    return value.operator == "constant" and value.number == 0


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
    return Value.intern("load", tuple(indices), tensor, dtype=tensor.dtype)


def reduction(operator: str, axes: Sequence[Index], term: Value, identity: Value) -> Value:
    """`term` over all values of the variables `axes`, joined by an associative and commutative operator."""
    return Value.intern("reduce", (term, identity), (operator, tuple(axes)), dtype=term.dtype)


def named(name: str, dtype: Any) -> Value:
    """A value that a shader has already computed. The name must not be assigned again while this is used."""
    return Value.intern("named", (), name, dtype=np.dtype(dtype))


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
