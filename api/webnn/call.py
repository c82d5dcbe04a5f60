"""One call of an operator: its checks, and the recipe that is recorded once they pass."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import numpy as np

from trivium.webnn.descriptors import DataType, Descriptor, Shape, as_data_type, cast_number, shape_fault
from trivium.webnn.emitter import Value
from trivium.webnn.limits import LIMITS, Limit

MAX_OPTION = 2**32 - 1
MAX_OPERANDS = 8192


class Described(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def data_type(self) -> DataType: ...


T = TypeVar("T", bound=Described)
"""An operand in a builder, and a tensor in eager use."""

Lower = Callable[..., Value | Sequence[Value]]
"""Takes an emitter, a value or `None` for each operand, and the options as keywords."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """A valid call without its operands."""

    operator: str
    label: str
    outputs: tuple[Descriptor, ...]
    lower: Lower
    options: Mapping[str, Any]
    elementwise: bool = False
    """Whether permuting the axes of the operands permutes those of the result in the same way."""


class Recorder(Generic[T]):
    """What the operators need from a builder."""

    def _admit(self, call: Call[T], name: str, operand: Any) -> None:
        """Raise unless this is an operand that belongs here."""
        raise NotImplementedError

    def _record(self, recipe: Recipe, operands: Sequence[T | None]) -> list[T]:
        """Note the operation, and return its results."""
        raise NotImplementedError


class Call(Generic[T]):
    """Checks the operands against `LIMITS` when made. Every failure is a `TypeError` with the label."""

    def __init__(self, recorder: Recorder[T], operator: str, label: str, /, **operands: T | None) -> None:
        self._recorder = recorder
        self._operator = operator
        self._label = label
        self._operands: dict[str, T | None] = {}
        if not isinstance(label, str):
            raise TypeError(f"{operator}: label is {label!r}; it must be a string.")
        for name, operand in operands.items():
            self.operand(name, operand, LIMITS[operator][name])

    def __str__(self) -> str:
        if not self._label:
            return self._operator
        # Control characters in a label could disguise the rest of the message.
        shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in self._label)
        return f"[{shown}] {self._operator}"

    def fail(self, message: str) -> NoReturn:
        raise TypeError(f"{self}: {message}.")

    def operand(self, name: str, operand: T | None, limit: Limit) -> None:
        self._operands[name] = operand
        if operand is None:
            if not limit.optional:
                self.fail(f"{name} is None; it is required")
            return
        self._recorder._admit(self, name, operand)
        data_type, rank = operand.data_type, len(operand.shape)
        if limit.like and (other := self._operands[limit.like]) and data_type != other.data_type:
            self.fail(f"{name} is {data_type} but {limit.like} is {other.data_type}. Cast one of them")
        if data_type not in limit.data_types:
            self.fail(f"{name} is {data_type}; it must be {' or '.join(limit.data_types)}. Cast it")
        if not limit.min_rank <= rank <= limit.max_rank:
            ranks = " to ".join(map(str, sorted({limit.min_rank, limit.max_rank})))
            self.fail(f"{name} has shape {list(operand.shape)}; its rank must be {ranks}")

    def shapes(self, **expected: Sequence[int]) -> None:
        """Require these shapes of the operands that were given."""
        for name, shape in expected.items():
            operand = self._operands[name]
            if operand is not None and operand.shape != tuple(shape):
                self.fail(f"{name} has shape {list(operand.shape)}; it must have shape {list(shape)}")

    def broadcast(self, **shapes: Shape) -> Shape:
        rank = max(map(len, shapes.values()))
        padded = [(1,) * (rank - len(shape)) + shape for shape in shapes.values()]
        result = tuple(map(max, zip(*padded, strict=True)))
        if not all(stretches(shape, result) for shape in padded):
            listed = " and ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            self.fail(f"{listed} do not broadcast together")
        return result

    def integer(self, name: str, value: Any, low: int = 0, high: int = MAX_OPTION) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            self.fail(f"{name} is {value!r}; it must be a whole number")
        if not low <= number <= high:
            self.fail(f"{name} is {number}; it must be from {low} to {high}")
        return number

    def sequence(self, name: str, values: Any, count: int | None = None) -> list[Any]:
        listed = isinstance(values, Sequence) or (isinstance(values, np.ndarray) and values.ndim == 1)
        if not listed or isinstance(values, str):
            self.fail(f"{name} is {values!r}; it must be a sequence")
        if count is not None and len(values) != count:
            self.fail(f"{name} has {len(values)} items; it must have {count}")
        return list(values)

    def integers(self, name: str, values: Any, count: int | None = None, low: int = 0) -> Shape:
        items = self.sequence(name, values, count)
        return tuple(self.integer(f"{name}[{index}]", item, low) for index, item in enumerate(items))

    def axis(self, axis: Any, rank: int, name: str = "axis") -> int:
        return self.integer(name, axis, 0, rank - 1)

    def axes(self, axes: Any, rank: int, count: int | None = None, name: str = "axes") -> Shape:
        result = self.integers(name, axes, count)
        if any(axis >= rank for axis in result):
            self.fail(f"{name} is {list(result)}; each must be below the rank, {rank}")
        if len(set(result)) < len(result):
            self.fail(f"{name} is {list(result)}; no axis may repeat")
        return result

    def choice(self, name: str, value: Any, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            self.fail(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
        return value

    def data_type(self, name: str, value: Any) -> DataType:
        """A data type that the operator's result may have."""
        allowed = LIMITS[self._operator]["output"].data_types
        try:
            value = as_data_type(value)
        except TypeError:
            value = str(value)
        return as_data_type(self.choice(name, value, allowed))

    def number(self, name: str, value: Any, data_type: DataType) -> np.ndarray:
        """Any number, as a scalar of the data type."""
        if not isinstance(value, numbers.Real):
            self.fail(f"{name} is {value!r}; it must be a number")
        return cast_number(value, data_type)  # pyright: ignore[reportArgumentType]

    def finite(self, name: str, value: Any, data_type: DataType) -> float:
        """A finite number, rounded to the data type."""
        rounded = self.number(name, value, data_type)
        if not math.isfinite(value):
            self.fail(f"{name} is {value}; it must be finite")
        return float(rounded)

    def results(
        self, outputs: Sequence[Descriptor], lower: Lower, elementwise: bool = False, /, **options: Any
    ) -> list[T]:
        for shape, _ in outputs:
            if fault := shape_fault(shape):
                self.fail(f"the result would have shape {list(shape)}, which {fault}")
        recipe = Recipe(self._operator, self._label, tuple(outputs), lower, options, elementwise)
        return self._recorder._record(recipe, tuple(self._operands.values()))

    def result(self, shape: Sequence[int], data_type: DataType, lower: Lower, /, **options: Any) -> T:
        return self.results([Descriptor(tuple(shape), data_type)], lower, **options)[0]

    def elementwise(self, data_type: DataType, lower: Lower, /, **options: Any) -> T:
        """The result of an operator whose operands broadcast together."""
        shape = self.broadcast(**{name: each.shape for name, each in self._operands.items() if each})
        return self.results([Descriptor(shape, data_type)], lower, True, **options)[0]


def stretches(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to exactly `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
