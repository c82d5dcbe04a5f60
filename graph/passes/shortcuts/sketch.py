"""A model in the middle of being rewritten."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.names import Names
from trivium.graph.onnx.types import UNKNOWN

Operand = str | np.ndarray | Sequence[int]
"""A value's name, or a constant. A sequence is int64."""

_MOST_GROWTH = 256 << 20
"""Bytes that one shortcut may add to a model's constants. Engines hold those two or three times."""


class Sketch:
    """Takes new operations at any point. Those that nothing reads in the end are dropped."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.types, self.constants = dict(model.types), dict(model.constants)
        self._operations: list[Operation] = []
        self._names = Names((*model.types, *model.by_name))
        self._stem = ""
        self._shared: dict[Hashable, str] = {}
        self._growth = 0

    def rewrite(self, replacement: Callable[[Operation], str | None]) -> Model:
        """Visit the operations in order. `replacement` adds others, and returns the value that is to stand
        for the operation's one output, or `None` to keep the operation."""
        changed = False
        for operation in self.model.operations:
            self._stem = operation.name
            plain = not operation.domain and len(operation.outputs) == 1
            result = replacement(operation) if plain else None
            if result is None:
                self._operations.append(operation)
            else:
                name = self._names.fresh(f"{operation.name}/result")
                self._operations.append(Operation(name, "Identity", (result,), operation.outputs))
                changed = True
        return self._live() if changed else self.model

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_like(Operation.make("", op_type, (), (), **attributes), inputs)

    def add_like(self, operation: Operation, inputs: Sequence[Operand], type: ValueType = UNKNOWN) -> str:
        """The same operator and attributes on other inputs."""
        name = self._names.fresh(f"{self._stem}/{operation.op_type}")
        names = tuple(each if isinstance(each, str) else self.constant(each) for each in inputs)
        self._operations.append(dataclasses.replace(operation, name=name, inputs=names, outputs=(name,)))
        self.types[name] = type
        return name

    def constant(self, value: np.ndarray | Sequence[int]) -> str:
        array = value.view() if isinstance(value, np.ndarray) else np.array(value, np.int64)
        array.setflags(write=False)
        name = self._names.fresh(f"{self._stem}/constant")
        self.constants[name], self.types[name] = array, ValueType.of(array)
        return name

    def shared(self, key: Hashable, make: Callable[[], np.ndarray]) -> str:
        """One constant for all that ask with this key, so that tied weights stay tied."""
        if key not in self._shared:
            self._shared[key] = self.constant(make())
        return self._shared[key]

    def reserve(self, nbytes: int, key: Hashable = None) -> bool:
        """Whether the constants may grow by so much. One that is already shared under `key` is free."""
        if key in self._shared:
            return True
        if self._growth + nbytes > _MOST_GROWTH:
            return False
        self._growth += nbytes
        return True

    def _live(self) -> Model:
        needed, live = set(self.model.outputs), []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(operation.writes):
                needed.update(operation.reads, operation.writes)
                live.append(operation)
        needed.update(self.model.inputs)
        return dataclasses.replace(
            self.model,
            operations=tuple(reversed(live)),
            types={name: type for name, type in self.types.items() if name in needed},
            constants={name: array for name, array in self.constants.items() if name in needed},
        )


def is_float32(model: Model, name: str) -> bool:
    return model.types[name].dtype == np.float32


def sizes_of(model: Model, name: str) -> tuple[int, ...] | None:
    """The shape of a value, if it is static and not empty."""
    type = model.types[name]
    return type.sizes if type.is_static and 0 not in type.sizes else None
