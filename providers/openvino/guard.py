"""Refuses, one request at a time, the values that OpenVINO would get wrong without an error."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.providers.interface import Precision
from trivium.providers.openvino.integers import IntegerBounds
from trivium.providers.refusal import RefusedValuesError


class _Lookup(NamedTuple):
    """A Gather, for which OpenVINO answers an index out of range with zeros."""

    operation: Operation
    indices: str
    size: int | str
    """The length of the axis, or the name of the value that holds the data's shape."""


class Guard:
    """Checks integer inputs before a run, and after it a few inner values that are made extra outputs."""

    def __init__(self, model: Model, device: str, precision: Precision) -> None:
        self._device = device
        # The guard lives as long as the executable, and should not keep the weights alive with it.
        light = dataclasses.replace(
            model,
            constants={
                name: x for name, x in model.constants.items() if x.dtype.kind == "i" and x.itemsize >= 4
            },
        )
        self._bounds = IntegerBounds(light, precision)
        self._takes_extremes = self._bounds.takes_extremes
        self._verdict = lru_cache(256)(_Verdicts(self._bounds))
        if problem := self._verdict((0,) * len(self._bounds.sources)):
            raise UnsupportedError(f"{device} cannot run {problem}. Allow another device.")
        self._constant_extremes: dict[str, tuple[float, float]] = {}
        self._shapes: dict[str, Operation] = {}
        lookups = [x for operation in model.operations if (x := self._lookup(model, operation))]
        self._lookups = list({(x.indices, x.size, _axis(x.operation)): x for x in lookups}.values())

        # A cast's result has already wrapped, so it is the floats that are watched.
        self._sources = [
            name if name in model.inputs else model.producers[name].inputs[0] for name in self._bounds.sources
        ]
        watched = dict.fromkeys((*self._sources, *(x.indices for x in self._lookups)))
        self._inputs = [(index, name) for index, name in enumerate(model.inputs) if name in watched]
        inner = [name for name in watched if name in model.producers]
        self.outputs = tuple(dict.fromkeys((*model.outputs, *inner, *self._shapes)))
        """The model's outputs, and then what else `after` needs."""
        self._inner = [(self.outputs.index(name), name) for name in inner]
        self._shape_positions = {name: self.outputs.index(name) for name in self._shapes}
        self.checks_inputs = bool(self._inputs)
        self.checks_outputs = bool(self._inner or self._shapes)

    def instrument(self, model: Model) -> Model:
        shapes = {name: ValueType(np.dtype(np.int64), (None,)) for name in self._shapes}
        return dataclasses.replace(
            model,
            operations=(*model.operations, *self._shapes.values()),
            outputs=self.outputs,
            types={**model.types, **shapes},
        )

    def before(self, inputs: Sequence[np.ndarray]) -> dict[str, tuple[float, float]]:
        """Raises `RefusedValuesError`, or returns what `after` needs to know of the inputs."""
        seen = {name: _extremes(inputs[index]) for index, name in self._inputs}
        self._check(seen, ())
        return seen

    def after(self, seen: dict[str, tuple[float, float]], outputs: Sequence[np.ndarray]) -> None:
        inner = {name: _extremes(outputs[index]) for index, name in self._inner}
        self._check(seen | inner | self._constant_extremes, outputs)

    def _check(self, seen: dict[str, tuple[float, float]], outputs: Sequence[np.ndarray]) -> None:
        bits = tuple(_bits(*seen[name]) if name in seen else 0 for name in self._sources)
        if problem := self._verdict(bits):
            raise RefusedValuesError(
                f"with these values {self._device} cannot run {problem}. Allow onnxruntime too."
            )
        if self._takes_extremes and any(low > high for low, high in seen.values()):
            raise RefusedValuesError(
                f"{self._device} has another maximum and minimum of no integers. Allow onnxruntime too."
            )
        for operation, indices, size in self._lookups:
            if indices not in seen or (isinstance(size, str) and not outputs):
                continue
            length = (
                size if isinstance(size, int) else int(outputs[self._shape_positions[size]][_axis(operation)])
            )
            low, high = seen[indices]
            if low < -length or high >= length:
                raise RefusedValuesError(
                    f"index {int(high if high >= length else low)} of Gather {operation.name!r} is outside "
                    f"an axis of {length}, which {self._device} would answer with zeros. Check the inputs."
                )

    def _lookup(self, model: Model, operation: Operation) -> _Lookup | None:
        if operation.op_type != "Gather":
            return None
        data, indices = operation.inputs
        shape = model.types[data].shape
        size = shape[_axis(operation)] if shape else None
        if indices in model.constants:
            low, high = _extremes(model.constants[indices])
            if isinstance(size, int):
                if low < -size or high >= size:
                    raise UnsupportedError(
                        f"Gather {operation.name!r} has an index outside its axis of {size}."
                    )
                return None
            # The first or last element, or an entry of a shape, is missing only from a degenerate input.
            if (low >= -1 and high <= 0) or getattr(model.producers.get(data), "op_type", "") == "Shape":
                return None
            self._constant_extremes[indices] = (low, high)
        if not isinstance(size, int):
            size = f"{data}/trivium.shape"
            self._shapes[size] = Operation(size, "Shape", (data,), (size,))
        return _Lookup(operation, indices, size)


class _Verdicts:
    """Judges sources by their number of bits, so that a few verdicts serve every request."""

    def __init__(self, bounds: IntegerBounds) -> None:
        self._bounds = bounds

    def __call__(self, bits: tuple[int, ...]) -> str | None:
        magnitudes = {name: 2**count - 1 for name, count in zip(self._bounds.sources, bits, strict=True)}
        problems = self._bounds.inexact(magnitudes)
        return next((f"{name!r} exactly: {reason}" for name, reason in problems.items()), None)


def _axis(operation: Operation) -> int:
    return operation.attributes.get("axis", 0)


def _extremes(array: np.ndarray) -> tuple[float, float]:
    return (float(array.min()), float(array.max())) if array.size else (0.0, -1.0)


def _bits(low: float, high: float) -> int:
    magnitude = max(high, -low)
    return min(int(magnitude).bit_length(), 64) if math.isfinite(magnitude) else 64
