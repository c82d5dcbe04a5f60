"""Finds the values in which an error of one rounding becomes a large one further on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from trivium.graph.model import Model, Operation


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVES = _names("""
    Abs Cast Clip Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Max Min
    Neg Pad ReduceMax ReduceMin Relu Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where
""")
_SCALES = _names("Mul Div")
_ARITHMETIC = _SCALES | _names("Add Sub Sum Sqrt Pow Reciprocal ReduceSum ReduceMean")
_MAGNIFIES = _names("Log LpNormalization Pow Reciprocal ReduceLogSum Sqrt")
_DECIDES = _names("Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod Round Sign")
_SWAMPING = 1e-2
"""Beside a constant this large, an error of 1e-7 in a small term is within any tolerance."""


def magnified(model: Model) -> set[str]:
    """Values whose smallest elements count: they are returned, or reach a logarithm, a root or a divisor."""

    def carries(operation: Operation) -> bool:
        if operation.op_type in ("Add", "Sub", "Sum"):
            return constant_size(model, operation) < _SWAMPING
        return operation.op_type in _MOVES or operation.op_type in _ARITHMETIC

    def rescales(operation: Operation) -> bool:
        is_scaling = operation.op_type in _SCALES and any(x in model.constants for x in operation.inputs)
        return is_scaling or operation.op_type in _MOVES

    sinks = (
        operation.inputs[operation.op_type == "Div"]
        for operation in model.operations
        if operation.op_type == "Div" or operation.op_type in _MAGNIFIES
    )
    return _upstream(model, sinks, carries) | _upstream(model, model.outputs, rescales)


def decisive(model: Model, also: Sequence[str] = ()) -> set[str]:
    """Values that reach a rounding or a comparison, or one of `also`, through plain arithmetic alone."""

    def decides(operation: Operation) -> bool:
        if operation.op_type in ("Cast", "CastLike"):
            return getattr(model.types[operation.outputs[0]].dtype, "kind", "") in ("i", "u", "b")
        return operation.op_type in _DECIDES

    sinks = (name for operation in model.operations if decides(operation) for name in operation.reads)
    carriers = _MOVES | _ARITHMETIC
    return _upstream(model, (*sinks, *also), lambda operation: operation.op_type in carriers)


def constant_size(model: Model, operation: Operation) -> float:
    """The greatest magnitude among the operation's constant operands."""
    arrays = (model.constants[name] for name in operation.reads if name in model.constants)
    return max((float(np.abs(x).max(initial=0)) for x in arrays if x.dtype.kind == "f"), default=0.0)


def _upstream(model: Model, names: Iterable[str], carries: Callable[[Operation], bool]) -> set[str]:
    found = set(names)
    for operation in reversed(model.operations):
        if not found.isdisjoint(operation.writes) and carries(operation):
            found.update(operation.reads)
    return found
