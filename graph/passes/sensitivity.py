"""Finds the values in which an error of one rounding becomes a large one further on."""

from __future__ import annotations

import re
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
_KEEPS_SMALL = _names("Asin Asinh Atan Atanh Celu Elu Erf LeakyRelu PRelu Selu Sin Sinh Softsign Tan Tanh")
"""Near zero, their result is in proportion to their input."""
_CHOOSES = _names("ArgMax ArgMin Hardmax NonZero Shrink ThresholdedRelu TopK")
_KEEPS_WHOLE = _MOVES | _names("Add CastLike CumSum Mul ReduceSum ScatterND Sub Sum Trilu")
_LAYER = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")
_MOST_COUNTS = 4096
_SWAMPING = 1e-2
"""Beside a constant this large, an error of 1e-7 in a small term is within any tolerance."""


def magnified(model: Model) -> set[str]:
    """Values whose smallest elements count.

    They are returned, or reach a logarithm, a root, a divisor or a step at zero.
    """

    keeping = _MOVES | _KEEPS_SMALL

    def carries(operation: Operation) -> bool:
        if operation.op_type in ("Add", "Sub", "Sum"):
            return constant_size(model, operation) < _SWAMPING
        return operation.op_type in keeping or operation.op_type in _ARITHMETIC

    def rescales(operation: Operation) -> bool:
        is_scaling = operation.op_type in _SCALES and any(x in model.constants for x in operation.inputs)
        return is_scaling or operation.op_type in keeping

    sinks = [
        operation.inputs[operation.op_type == "Div"]
        for operation in model.operations
        if operation.op_type == "Div" or operation.op_type in _MAGNIFIES
    ]
    sinks += (name for each in model.operations if _steps_at_zero(model, each) for name in each.reads)
    return _upstream(model, sinks, carries) | _upstream(model, model.outputs, rescales)


def decisive(model: Model, also: Sequence[str] = ()) -> set[str]:
    """Values that reach a rounding or a comparison, or one of `also`, through plain arithmetic alone."""
    sinks = (name for each in model.operations if _decides(model, each) for name in each.reads)
    carriers = _MOVES | _ARITHMETIC
    return _upstream(model, (*sinks, *also), lambda operation: operation.op_type in carriers)


def is_step(model: Model, operation: Operation) -> bool:
    """Whether the least change in an operand can make the result jump."""
    return _decides(model, operation) or operation.op_type in _CHOOSES


def ahead_of_steps(
    model: Model, counts: Callable[[Operation], bool] = lambda _: True
) -> dict[str, Operation]:
    """By name, the operations that need all 32 bits for a step to fall on the right side, with that step.

    They are the steps that `counts`, and all that leads to them from the inputs. Two kinds are left out.
    Whole numbers, as in a mask, compare exactly. And behind a layer in 16 bits, the bits are lost already.
    """
    fractional, whole = _unrounded(model)
    unrounded, needed, found = fractional | whole, dict[str, Operation](), dict[str, Operation]()
    for operation in reversed(model.operations):
        step = next((needed[name] for name in operation.writes if name in needed), None)
        if step is None and is_step(model, operation) and counts(operation):
            at_risk = unrounded if operation.op_type == "Mod" else fractional
            step = None if at_risk.isdisjoint(operation.reads) else operation
        if step is not None:
            found[operation.name] = step
            needed.update(dict.fromkeys(unrounded.intersection(operation.reads), step))
    return found


def ahead_of_layers(model: Model) -> set[str]:
    """The floats that follow from the inputs with no layer between, and so may be as extreme as they are."""
    return _unrounded(model)[0]


def _unrounded(model: Model) -> tuple[set[str], set[str]]:
    """The floats that follow from the inputs' contents with no layer between: any, and whole numbers."""

    def has_fractions(name: str) -> bool:
        array = model.constants.get(name)
        if array is None or array.dtype.kind != "f":
            return name in fractional
        return array.size > _MOST_COUNTS or bool(np.any(array != np.floor(array)))

    def wide(names: Iterable[str]) -> set[str]:
        return {name for name in names if model.types[name].dtype in (np.float32, np.float64)}

    fed, fractional, whole = set(model.inputs), wide(model.inputs), set[str]()
    rounded = {name for name in model.inputs if model.types[name].dtype == np.float16}
    for operation in model.operations:
        op_type, reads = operation.op_type, operation.reads
        if fed.isdisjoint(reads) or op_type in ("Shape", "Size"):
            continue
        fed.update(operation.writes)
        rounded.update(name for name in operation.writes if model.types[name].dtype == np.float16)
        if _LAYER.search(op_type):
            rounded.update(operation.writes)
        elif not rounded.isdisjoint(reads) and (op_type not in _MOVES or fractional.isdisjoint(reads)):
            rounded.update(wide(operation.writes))
        elif op_type in _KEEPS_WHOLE and not any(map(has_fractions, reads)):
            whole.update(wide(operation.writes))
        else:
            fractional.update(wide(operation.writes))
    return fractional, whole


def constant_size(model: Model, operation: Operation) -> float:
    """The greatest magnitude among the operation's constant operands."""
    arrays = (model.constants[name] for name in operation.reads if name in model.constants)
    return max((float(np.abs(x).max(initial=0)) for x in arrays if x.dtype.kind == "f"), default=0.0)


def _decides(model: Model, operation: Operation) -> bool:
    if operation.op_type in ("Cast", "CastLike"):
        return getattr(model.types[operation.outputs[0]].dtype, "kind", "") in ("i", "u", "b")
    return operation.op_type in _DECIDES


def _steps_at_zero(model: Model, operation: Operation) -> bool:
    if operation.op_type in ("Cast", "CastLike"):
        return model.types[operation.outputs[0]].dtype == np.bool_
    is_deciding = operation.op_type in _DECIDES and operation.op_type != "Round"
    return is_deciding and constant_size(model, operation) < _SWAMPING


def _upstream(model: Model, names: Iterable[str], carries: Callable[[Operation], bool]) -> set[str]:
    found = set(names)
    for operation in reversed(model.operations):
        if not found.isdisjoint(operation.writes) and carries(operation):
            found.update(operation.reads)
    return found
