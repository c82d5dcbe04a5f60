"""A model in the middle of being rewritten."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Model, Operation

_MOST_GROWTH = 256 << 20
"""Bytes that one shortcut may add to a model's constants. Engines hold those two or three times."""


class Sketch(ModelBuilder):
    """Takes new operations at any point. Those that nothing reads in the end are dropped."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.model = model
        self._shared: dict[Hashable, str] = {}
        self._growth = 0

    def rewrite(self, replacement: Callable[[Operation], str | None]) -> Model:
        """Visit the operations in order. `replacement` adds others, and returns the value that is to stand
        for the operation's one output, or `None` to keep the operation."""
        changed = False
        for operation in self.model.operations:
            self.prefix = f"{operation.name}/"
            plain = not operation.domain and len(operation.outputs) == 1
            result = replacement(operation) if plain else None
            if result is None:
                self.append(operation)
            else:
                self.append(Operation(self.fresh("result"), "Identity", (result,), operation.outputs))
                changed = True
        return self.build(*self.model.outputs, infer=False) if changed else self.model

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


def is_float32(model: Model, name: str) -> bool:
    return model.types[name].dtype == np.float32


def sizes_of(model: Model, name: str) -> tuple[int, ...] | None:
    """The shape of a value, if it is static and not empty."""
    type = model.types[name]
    return type.sizes if type.is_static and 0 not in type.sizes else None
