"""Which slices of an operation's inputs are enough to compute one slice of its output."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from trivium.graph.builder import Operand
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.passes.shortcuts.sketch import Sketch, sizes_of

ELEMENTWISE = frozenset(
    {
        *("Abs", "Cast", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
        *("HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal"),
        *("Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Swish", "Tanh"),
        *("Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Pow", "PRelu", "Sub"),
        *("Sum", "Where"),
    }
)
_REDUCTIONS = frozenset({"ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"})


class Band(NamedTuple):
    """A range of indices along one axis."""

    axis: int
    start: int
    stop: int


def input_axes(model: Model, operation: Operation, axis: int) -> list[int | None] | None:
    """For each input, the axis that runs along this axis of the output, or `None` if all of it is needed.

    The answer itself is `None` unless each index along the axis is computed apart from the others.
    """
    if operation.domain or len(operation.outputs) != 1 or operation.captures:
        return None
    result = sizes_of(model, operation.outputs[0])
    shapes = [sizes_of(model, name) if name else () for name in operation.inputs]
    known = [shape for shape in shapes if shape is not None]
    if result is None or not known or len(known) < len(shapes) or result[axis] == 1:
        return None
    op_type, rank = operation.op_type, len(result)
    broadcast = [at if (at := axis - rank + len(shape)) >= 0 and shape[at] > 1 else None for shape in known]
    whole = [None] * (len(known) - 1)
    if op_type in ELEMENTWISE:
        return broadcast
    if op_type == "MatMul" and min(map(len, known)) >= 2:
        left, right = broadcast
        return [None if axis == rank - 1 else left, None if axis == rank - 2 else right]
    if op_type == "Transpose":
        return [operation.attributes.get("perm", range(rank)[::-1])[axis]]
    if op_type == "Reshape":
        before, source = math.prod(result[:axis]), known[0]
        same = (
            at for at, size in enumerate(source) if (size, math.prod(source[:at])) == (result[axis], before)
        )
        return next(([at, None] for at in same), None)
    if op_type == "LayerNormalization":
        return broadcast if axis < operation.attributes.get("axis", -1) % rank else None
    if op_type in ("Softmax", "LogSoftmax"):
        if model.opsets[""] < 13:  # It then takes every axis from the given one on.
            return [axis] if axis < operation.attributes.get("axis", 1) % rank else None
        return [axis] if axis != operation.attributes.get("axis", -1) % rank else None
    if op_type in _REDUCTIONS and operation.attributes.get("keepdims", 1):
        return [axis, *whole]  # An axis that it reduces has size 1.
    return None


class Slicer:
    """Writes the operations that give a band of a value."""

    def __init__(self, sketch: Sketch, is_recomputed: Callable[[str], bool]) -> None:
        """A value that `is_recomputed` comes from bands of its producer's inputs, for which `input_axes`
        must have an answer. Any other is sliced."""
        self._sketch, self._is_recomputed = sketch, is_recomputed
        self._made: dict[tuple[str, Band], str] = {}

    def band(self, name: str, band: Band) -> str:
        pending = [(name, band)]
        while pending:
            sources = [] if pending[-1] in self._made else self._sources(*pending[-1])
            if missing := [(n, b) for n, b in sources if b is not None and (n, b) not in self._made]:
                pending += missing
            elif (key := pending.pop()) not in self._made:
                self._made[key] = self._write(
                    *key, [n if b is None else self._made[n, b] for n, b in sources]
                )
        return self._made[name, band]

    def _sources(self, name: str, band: Band) -> list[tuple[str, Band | None]]:
        if not self._is_recomputed(name):
            return []
        producer = self._sketch.model.producers[name]
        axes = input_axes(self._sketch.model, producer, band.axis)
        assert axes is not None
        bands = (None if axis is None else band._replace(axis=axis) for axis in axes)
        return list(zip(producer.inputs, bands, strict=True))

    def _write(self, name: str, band: Band, sources: list[Operand]) -> str:
        sketch, (axis, start, stop) = self._sketch, band
        whole = sketch.types[name]
        sizes = (*whole.sizes[:axis], stop - start, *whole.sizes[axis + 1 :])
        type = ValueType(whole.dtype, sizes)
        if sources:
            producer = sketch.model.producers[name]
            return sketch.add_like(
                producer, [sources[0], sizes] if producer.op_type == "Reshape" else sources, type
            )
        if name in sketch.constants:
            index = (slice(None),) * axis + (slice(start, stop),)
            return sketch.shared((name, band), lambda: sketch.constants[name][index])
        return sketch.add_like(Operation.make("", "Slice", (), ()), [name, [start], [stop], [axis]], type)
