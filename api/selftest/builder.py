"""Builds a model with seeded weights together with inputs for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trivium.graph.builder import ModelBuilder, Operand
from trivium.graph.model import Model, Operation


class Network(NamedTuple):
    model: Model
    inputs: dict[str, np.ndarray]


class NetworkBuilder(ModelBuilder):
    def __init__(self) -> None:
        super().__init__(opset=21)
        self.random = np.random.default_rng(0)
        self._given: dict[str, np.ndarray] = {}

    def normal(self, *shape: int, deviation: float = 1.0, mean: float = 0.0) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) * np.float32(deviation) + np.float32(mean)

    def given(self, name: str, array: np.ndarray) -> str:
        self._given[name] = array
        return self.input(name, array.shape, array.dtype)

    def microsoft(
        self, op_type: str, inputs: Sequence[Operand], kept: str = "y", **attributes: Any
    ) -> list[str]:
        """One of onnxruntime's own operators. `kept` has a letter for each output, or a dash to omit it."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = ["" if letter == "-" else self.fresh(f"{op_type}.{letter}") for letter in kept]
        operation = Operation.make(self.fresh(op_type), op_type, names, outputs, **attributes)
        self.append(replace(operation, domain="com.microsoft"))
        return [each for each in outputs if each]

    def network(self, *outputs: str) -> Network:
        return Network(self.build(*outputs), self._given)
