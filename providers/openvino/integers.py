"""Bounds a model's integers, since OpenVINO holds int64 in 32 bits and computes most integers as floats."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.passes.sensitivity import decisive
from trivium.providers.interface import Precision

_HELD_EXACTLY = 2**31 - 1
_COMPUTED_EXACTLY = 2**24
_COMPUTED_IN_FLOAT16, _LARGEST_FLOAT16 = 2**11, 65504
# Stands for an open size where it meets values that were fed.
_OPEN_SIZE = 4096
# `support` refuses what would be inexact even for values this small; the guard judges the real ones.
_SMALL_VALUE = 32

_MOVES_FIRST = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Cast", "CastLike"),
}
_MOVES = _MOVES_FIRST | {"Concat"}
_SELECTS = {
    *("Abs", "Neg", "Sign", "Relu", "Min", "Max", "Clip", "Where", "Div", "Mod", "Range", "Pad", "Trilu"),
    *("ScatterND", "ScatterElements", "ReduceMin", "ReduceMax", "OneHot", "Compress", "ReverseSequence"),
    *("DepthToSpace", "SpaceToDepth"),
}
_FINDS_POSITIONS = frozenset(["ArgMax", "ArgMin", "NonZero", "TopK", "MaxPool", "NonMaxSuppression"])
_ARITHMETIC = frozenset(["Add", "Sub", "Mul", "Div", "Mod", "ReduceSum", "CumSum"])
_ACCUMULATES = frozenset(("MatMulInteger", "ConvInteger"))


def is_wide(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.kind == "i" and dtype.itemsize >= 4


class IntegerBounds:
    """Carries the greatest magnitude of each int32 and int64 value forward from the sources.

    A source is an integer that the graph does not bound: an input, or a cast of floats that were fed.
    What follows from shapes and constants alone is the same on every call of those shapes, so only the
    constants in it are counted, and verification checks the rest.
    """

    def __init__(self, model: Model, precision: Precision = "f32") -> None:
        self._model, self._is_half = model, precision == "f16"
        self._computed = _COMPUTED_IN_FLOAT16 if self._is_half else _COMPUTED_EXACTLY
        self._deciding = decisive(model) if self._is_half else set()
        self._wide = {name for name, value in model.types.items() if is_wide(value.dtype)}
        self.fed = set(model.inputs)
        """Values that depend on the contents of the inputs, and not just on their shapes."""
        self.sources = [name for name in model.inputs if name in self._wide]
        self._unbounded = set(self.sources)
        self._operations: list[Operation] = []
        for operation in model.operations:
            if operation.op_type in ("Shape", "Size"):
                continue
            fed = not self.fed.isdisjoint(operation.reads) or operation.op_type.startswith("Random")
            if fed:
                self.fed.update(operation.writes)
            if self._wide.isdisjoint((*operation.reads, *operation.writes)):
                continue
            self._operations.append(operation)
            if fed and self._casts_floats(operation):
                self.sources.append(operation.outputs[0])
                self._unbounded.add(operation.outputs[0])
            elif not self._unbounded.isdisjoint(_carried(operation)):
                self._unbounded.update(self._wide.intersection(operation.writes))
        self._slice_bounds = self._find_slice_bounds()
        self._known: dict[str, float] = {
            name: max(int(array.max()), -int(array.min())) if array.size else 0
            for name, array in model.constants.items()
            if name in self._wide
        }
        settled = [x for x in self._operations if self.fed.isdisjoint(x.writes)]
        self._settled_faults = dict(self._walk(settled, self._known))
        self._operations = [x for x in self._operations if not self.fed.isdisjoint(x.writes)]

    @property
    def takes_extremes(self) -> bool:
        """Whether it takes the greatest or least of fed integers. Of none, OpenVINO's is that of int32."""
        return any(
            operation.op_type in ("ReduceMax", "ReduceMin")
            and not self._model.types[operation.inputs[0]].is_static
            for operation in self._operations
        )

    def inexact(self, magnitudes: Mapping[str, float]) -> dict[str, str]:
        """Why operations would be inexact, by name, if the sources reached these magnitudes."""
        return self._settled_faults | dict(self._walk(self._operations, {**self._known, **magnitudes}))

    def refusals(self) -> dict[str, str]:
        """What should not be placed on OpenVINO at all."""
        refused = self.inexact(dict.fromkeys(self.sources, _SMALL_VALUE))
        returned = self._wide.intersection(self._model.outputs)
        for operation in reversed(self._operations):
            if operation.op_type in _ACCUMULATES and not self._only_cast(operation.outputs[0]):
                refused[operation.name] = "OpenVINO would round its int32 sums to float32"
            if operation.op_type in ("Div", "Mod") and operation.inputs[1] in self._unbounded:
                refused[operation.name] = "OpenVINO divides integers as float32, and by zero without an error"
            if not returned.isdisjoint(operation.writes):
                returned.update(self._wide.intersection(_carried(operation)))
                if operation.op_type in _ARITHMETIC and operation.outputs[0] in self._unbounded:
                    refused[operation.name] = (
                        "its integers may be of any size, and OpenVINO wraps them at 32 bits or rounds them "
                        "to float32"
                    )
        return refused

    def _walk(self, operations: Sequence[Operation], known: dict[str, float]) -> Iterator[tuple[str, str]]:
        for operation in operations:
            fed = not self.fed.isdisjoint(operation.writes)
            operands = {
                name: max(known.get(name, 1), _OPEN_SIZE if fed and self._is_size(name) else 0)
                for name in operation.reads
                if name in self._wide and name not in self._slice_bounds
            }
            results = [name for name in operation.writes if name in self._wide]
            if not results:
                result = 0
            elif fed and self._casts_floats(operation):
                result = known.get(results[0], 0)
            else:
                result = self._result(operation, operands, fed)
            limit, largest = self._limit(operation), max((result, *operands.values()))
            if largest > limit:
                reach = "any size" if math.isinf(largest) else f"{largest:.3g}"
                yield operation.name, f"its integers may reach {reach}, and OpenVINO is exact up to {limit}"
            known.update(dict.fromkeys(results, result))

    def _limit(self, operation: Operation) -> int:
        """Only an integer that becomes a float, or is never computed with, survives beyond a mantissa."""
        if operation.op_type not in _MOVES and operation.op_type != "DequantizeLinear":
            return self._computed
        if self._is_half and operation.op_type in ("Cast", "CastLike"):
            if self._casts_floats(operation):
                return _COMPUTED_IN_FLOAT16
            if operation.outputs[0] not in self._wide:
                return _COMPUTED_IN_FLOAT16 if operation.outputs[0] in self._deciding else _LARGEST_FLOAT16
        return _HELD_EXACTLY

    def _result(self, operation: Operation, operands: Mapping[str, float], fed: bool) -> float:
        op_type, types = operation.op_type, self._model.types
        values = [operands[name] for name in _carried(operation) if name in operands]
        if op_type in ("Cast", "CastLike") and not values:
            return 1 if types[operation.inputs[0]].dtype == np.bool_ else 255
        if op_type == "ConstantOfShape":
            return abs(int(operation.attributes["value"].flat[0]))
        if op_type in _FINDS_POSITIONS:
            return max((self._extent(operation.inputs[0]), *values))
        if op_type in _ACCUMULATES:
            return self._computed
        if op_type in ("Add", "Sub", "Sum"):
            return sum(values)
        if op_type == "Mul":
            return 0 if 0 in values else math.prod(values)
        if op_type in ("ReduceSum", "CumSum") and fed:
            return max(values) * self._extent(operation.inputs[0], whole=op_type == "ReduceSum")
        accumulates = operation.attributes.get("reduction", "none") in ("add", "mul")
        if (op_type in _MOVES or op_type in _SELECTS or not fed) and not accumulates:
            return max(values, default=1)
        return math.inf

    def _extent(self, name: str, whole: bool = False) -> int:
        """A value's longest axis, or the number of its elements."""
        shape = self._model.types[name].shape
        if shape is None:
            return _OPEN_SIZE
        sizes = [size for size in shape if isinstance(size, int)]
        sizes += [_OPEN_SIZE] * (len(sizes) < len(shape))
        return math.prod(sizes) if whole else max(sizes, default=1)

    def _is_size(self, name: str) -> bool:
        return name not in self.fed and name not in self._model.constants

    def _casts_floats(self, operation: Operation) -> bool:
        source = self._model.types[operation.inputs[0]].dtype if operation.inputs else None
        return (
            operation.op_type in ("Cast", "CastLike")
            and operation.outputs[0] in self._wide
            and (source is None or source.kind == "f")
        )

    def _only_cast(self, name: str) -> bool:
        return name not in self._model.outputs and all(
            reader.op_type == "Cast" and reader.outputs[0] not in self._wide
            for reader in self._model.readers.get(name, ())
        )

    def _find_slice_bounds(self) -> set[str]:
        """Values that only ever bound a Slice. Exporters write "to the end" as the largest int64, and
        OpenVINO clamps constants, which keeps that meaning."""
        bounds: set[str] = set()
        others = set(self._model.outputs) | self.fed
        for operation in reversed(self._operations):
            passes_on = operation.op_type in _MOVES and all(
                name in bounds and name not in others for name in operation.writes
            )
            for position, name in enumerate(operation.inputs):
                is_bound = operation.op_type == "Slice" and position in (1, 2)
                is_carried = passes_on and (position == 0 or operation.op_type == "Concat")
                (bounds if is_bound or is_carried else others).add(name)
        return bounds - others


def _carried(operation: Operation) -> Sequence[str]:
    """The inputs whose values reach the output, as opposed to indices, shapes and axes."""
    if operation.op_type in _MOVES_FIRST or operation.op_type.startswith(("Reduce", "Cum", "TopK")):
        return operation.inputs[:1]
    if operation.op_type in ("ScatterND", "ScatterElements", "Pad"):
        return operation.inputs[::2]
    if operation.op_type in ("ConstantOfShape", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"):
        return ()
    return operation.inputs
