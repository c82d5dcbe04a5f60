"""Works out symbolic sizes in one pass over a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.passes.infer import Contradiction, infer_outputs
from trivium.graph.symbolic import arithmetic
from trivium.graph.symbolic.assumptions import Assumptions
from trivium.graph.symbolic.expressions import Expression, Inexpressible, Symbol, of
from trivium.graph.symbolic.node import Node
from trivium.graph.symbolic.rules import RULES
from trivium.graph.symbolic.sizes import Obstacle, Shape, Sizes


def infer_sizes(model: Model) -> Sizes:
    """The sizes of a folded model. Where a shape does not follow, the result says why; nothing is raised."""
    inference = _Inference(model)
    for operation in model.operations:
        inference.visit(operation)
    return inference.result()


class _Simplified(Mapping[str, Any]):
    """Shapes or values by name, each in the light of what has been assumed since it was worked out."""

    def __init__(self, assume: Assumptions) -> None:
        self.stored: dict[str, Any] = {}
        self._simplify = assume.simplified

    def __getitem__(self, name: str) -> Any:
        found = self.stored[name]
        if isinstance(found, tuple):
            return tuple(map(self._simplify, found))
        return np.array([self._simplify(each) for each in found.flat], object).reshape(found.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


class _Inference:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.assume = Assumptions(model.inputs)
        self.shapes, self.values = _Simplified(self.assume), _Simplified(self.assume)
        self.unknown: dict[str, Obstacle] = {}
        self.unfollowed: dict[str, Obstacle] = {}
        """Values computed from one of unknown shape, so that later obstacles name the first cause."""
        self.open: list[Symbol] = []
        self.shapes.stored.update((name, array.shape) for name, array in model.constants.items())
        for name in model.inputs:
            declared = model.types[name].shape
            if declared is None:
                self.unknown[name] = Obstacle(f"input {name!r}", "is no tensor with a declared rank")
                continue
            opened = {
                axis: Symbol(name, axis) for axis, size in enumerate(declared) if not isinstance(size, int)
            }
            self.open += opened.values()
            self.shapes.stored[name] = tuple(
                of(opened[axis]) if axis in opened else size for axis, size in enumerate(declared)
            )

    def visit(self, operation: Operation) -> None:
        obstacle = next((self.unknown[name] for name in operation.reads if name in self.unknown), None)
        inherited = next((self.unfollowed[name] for name in operation.reads if name in self.unfollowed), None)
        if obstacle is None:
            try:
                self._infer(operation)
            except Inexpressible as error:
                obstacle = inherited or Obstacle.at(operation, str(error))
            except (ArithmeticError, Contradiction, IndexError, ValueError) as error:
                # Ranks that only shape arithmetic reveals may not suit the operation. Engines will refuse it.
                obstacle = Obstacle.at(operation, f"does not suit the shapes of its operands ({error})")
        for name in operation.writes:
            if cause := obstacle or inherited:
                self.unfollowed[name] = cause
            if name in self.shapes:
                continue
            if self.model.types[name].is_static:
                self.shapes.stored[name] = self.model.types[name].sizes
            else:
                self.unknown[name] = obstacle or Obstacle.at(operation, "has no rule for its open sizes")

    def result(self) -> Sizes:
        free = tuple(symbol for symbol in self.open if self.assume.simplified(of(symbol)) == of(symbol))
        conditions = tuple(self.assume.conditions.values())
        return Sizes(self.model, dict(self.shapes), self.unknown, dict(self.values), conditions, free)

    def _infer(self, operation: Operation) -> None:
        self.assume.operation = operation.name
        node = Node(self.model, operation, self.shapes, self.values)
        rule = RULES.get(node.kind)
        results = self._by_labels(node) if rule is None else rule(node, self.assume)
        known = {
            name: tuple(map(self.assume.simplified, shape))
            for name, shape in zip(operation.outputs, results, strict=False)
            if name and shape is not None
        }
        self.shapes.stored.update(known)
        follows = node.kind in ("Shape", "Size") or any(name in self.values for name in operation.reads)
        if follows and len(known) == len(operation.outputs):
            values = arithmetic.follow(node, list(known.values()), self.assume)
            self.values.stored.update(zip(known, values or (), strict=False))

    def _by_labels(self, node: Node) -> list[Shape | None]:
        """Asks the ordinary inference, with a label in the place of each expression."""
        model, operation = self.model, node.operation
        labels: dict[Expression, str] = {}
        types, constants = {}, {}
        for name in operation.reads:
            shape = tuple(
                size if isinstance(size, int) else labels.setdefault(size, str(len(labels)))
                for size in self.shapes[name]
            )
            types[name] = ValueType(model.types[name].dtype, shape)
            if name in model.constants:
                constants[name] = model.constants[name]
            elif name in self.values and not any(
                isinstance(each, Expression) for each in self.values[name].flat
            ):
                constants[name] = self.values[name].astype(types[name].dtype)
        if node.kind == "custom" and labels:
            return []
        sizes = {label: size for size, label in labels.items()}
        results: list[Shape | None] = []
        for type in infer_outputs(operation, model, types, constants):
            shape = [sizes.get(size) if isinstance(size, str) else size for size in type.shape or ()]
            results.append(None if type.shape is None or None in shape else tuple(shape))  # pyright: ignore
        return results
