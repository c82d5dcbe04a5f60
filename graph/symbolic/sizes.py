"""What is known of a model's sizes before a request comes, and their numbers once it has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.symbolic.expressions import Size, Symbol, evaluate

Shape = tuple[Size, ...]
Lengths = Mapping[Symbol, int]
"""A number for each open size."""

_MOST_KNOWN = 2048


@dataclass(frozen=True)
class Obstacle:
    """The place in a model that stops an analysis."""

    subject: str
    """Such as "operation 'pool' (ReduceMean)" or "input 'x'"."""
    cause: str
    operation: str | None = None

    @classmethod
    def at(cls, operation: Operation, cause: str) -> Obstacle:
        return cls(f"operation {operation.name!r} ({operation.op_type})", cause, operation.name)

    def __str__(self) -> str:
        return f"{self.subject} {self.cause}"


@dataclass(frozen=True)
class Condition:
    """Something that the analysis took to be so, and that each request is checked for."""

    left: Size
    right: Size
    is_equation: bool
    """Otherwise `left` is at least `right`."""
    operation: str

    def holds(self, lengths: Lengths) -> bool:
        try:
            left, right = evaluate(self.left, lengths), evaluate(self.right, lengths)
        except (ArithmeticError, ValueError):
            return False
        return left == right if self.is_equation else left >= right

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.is_equation else '>='} {self.right} at {self.operation!r}"


@dataclass(frozen=True, eq=False)
class Sizes:
    """All of this is true of a request for which `lengths` gives numbers.

    Any other request is invalid or unusual, as when an open size of 1 is broadcast. It needs a plan that
    assumes nothing: one on the host, or one folded for its exact shapes.
    """

    model: Model
    shapes: Mapping[str, Shape]
    """Has every value that is not in `unknown`."""
    unknown: Mapping[str, Obstacle]
    """Why a value's shape does not follow from the inputs' shapes."""
    values: Mapping[str, np.ndarray]
    """The results of shape arithmetic, as object arrays of numbers and expressions."""
    conditions: tuple[Condition, ...]
    symbols: tuple[Symbol, ...]
    """The open sizes that all others follow from, in the order of the inputs."""
    _known: dict[object, dict[Symbol, int]] = field(default_factory=dict, init=False, repr=False)
    """Answers of `lengths`, which is asked several times for each request that is padded."""

    @property
    def arithmetic(self) -> frozenset[str]:
        """The names of the operations that write `values`. No engine needs to run them."""
        return frozenset(self.model.producers[name].name for name in self.values)

    def lengths(self, shapes: Mapping[str, Sequence[int]]) -> dict[Symbol, int] | None:
        """The open sizes for these input shapes, which suit the model, or `None` if a condition fails."""
        key = tuple([(name, *shape) for name, shape in shapes.items()])
        if (lengths := self._known.get(key)) is None:
            every = self._every_length(shapes)
            if not all(condition.holds(every) for condition in self.conditions):
                return None
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            lengths = self._known[key] = {symbol: every[symbol] for symbol in self.symbols}
        return dict(lengths)

    def broken(self, shapes: Mapping[str, Sequence[int]]) -> Condition | None:
        """The first condition that these input shapes fail."""
        every = self._every_length(shapes)
        return next((condition for condition in self.conditions if not condition.holds(every)), None)

    def shape(self, name: str, lengths: Lengths) -> tuple[int, ...]:
        return tuple([evaluate(size, lengths) for size in self.shapes[name]])

    def input_shapes(self, lengths: Lengths) -> dict[str, tuple[int, ...]]:
        return {name: self.shape(name, lengths) for name in self.model.inputs if name in self.shapes}

    def value(self, name: str, lengths: Lengths) -> np.ndarray:
        known = self.values[name]
        numbers = [evaluate(each, lengths) for each in known.flat]
        return np.array(numbers, self.model.types[name].dtype).reshape(known.shape)

    def _every_length(self, shapes: Mapping[str, Sequence[int]]) -> dict[Symbol, int]:
        return {Symbol(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
