"""Follow shape arithmetic in which only some sizes are known.

A partial value is an array of `Dimension` objects. A name in it is a label only: runtimes do not hold two
dimensions of one name to be equal, so nothing is concluded from names.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trivium.graph import limits
from trivium.graph.model import Dimension, Model, Operation, ValueType
from trivium.graph.passes.evaluate import evaluate

_MOVES = frozenset({"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"})
_INT64 = np.dtype("int64")


def _equal(first: Dimension, second: Dimension) -> bool | None:
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    # PyTorch lowers `expand` to a comparison of each size with -1. Only a name is sure to be a size.
    named, other = (first, second) if isinstance(first, str) else (second, first)
    return False if isinstance(named, str) and isinstance(other, int) and other < 0 else None


def _arithmetic(function: Callable[[int, int], int], neutral: int) -> Callable[..., Dimension]:
    def rule(first: Dimension, second: Dimension) -> Dimension:
        if isinstance(first, int) and isinstance(second, int):
            result = function(first, second)
            return result if abs(result) < 2**63 else None
        return first if second == neutral else None

    return rule


_ELEMENTWISE: dict[str, Callable[..., Dimension]] = {
    "Add": _arithmetic(lambda first, second: first + second, 0),
    "Sub": _arithmetic(lambda first, second: first - second, 0),
    "Mul": _arithmetic(lambda first, second: first * second, 1),
    "Equal": _equal,
    "Where": lambda condition, first, second: None if condition is None else first if condition else second,
}


def partial_value(
    operation: Operation,
    result: ValueType,
    types: Mapping[str, ValueType],
    constants: Mapping[str, np.ndarray],
    partials: Mapping[str, np.ndarray],
    opset: int,
) -> np.ndarray | None:
    """What is known of the elements of an operation's only output, whose type is `result`."""
    op_type, inputs = operation.op_type, operation.inputs
    if op_type in ("Shape", "Size"):
        shape = types[inputs[0]].shape
        if shape is None:
            return None
        if op_type == "Size":
            sizes = [size for size in shape if isinstance(size, int)]
            is_known = len(sizes) == len(shape) and math.prod(sizes) < 2**63
            return np.array(math.prod(sizes), object) if is_known else None
        return np.array(shape[operation.attributes.get("start") : operation.attributes.get("end")], object)
    if op_type not in _MOVES and op_type not in _ELEMENTWISE and op_type != "Cast":
        return None
    if result.dtype not in (_INT64, np.bool_) or not result.is_static or result.nbytes > 8 * limits.RANK:
        return None
    if op_type == "Cast":
        return partials.get(inputs[0]) if types[inputs[0]].dtype == result.dtype else None

    count = 1 if op_type in _MOVES and op_type != "Concat" else len(inputs)
    data, parameters = inputs[:count], inputs[count:]
    if not any(name in partials or name in constants for name in data):
        return None
    if any(name and name not in constants for name in parameters):
        return None
    operands = []
    for name in data:
        type = types.get(name, ValueType())
        if type.dtype not in (_INT64, np.bool_) or not type.is_static or type.nbytes > 8 * limits.RANK:
            return None
        known = constants[name].astype(object) if name in constants else partials.get(name)
        operands.append(np.full(type.sizes, None) if known is None else known)
    if op_type in _MOVES:
        moved = evaluate(operation, [*operands, *map(constants.get, parameters)], [result], opset)
        return moved[0] if moved else None
    if operation.attribute_protos:
        return None
    return np.asarray(np.frompyfunc(_ELEMENTWISE[op_type], len(operands), 1)(*operands), object)


def shape_from_partial(
    operation: Operation, types: Mapping[str, ValueType], partials: Mapping[str, np.ndarray]
) -> tuple[Dimension, ...] | None:
    """The output shape of an operation that is told its shape by a partial value."""
    position = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}.get(operation.op_type)
    if position is None or position >= len(operation.inputs) or operation.inputs[position] not in partials:
        return None
    target: Sequence[Dimension] = partials[operation.inputs[position]].reshape(-1).tolist()
    target = [None if isinstance(size, int) and size < 0 else size for size in target]
    source = types[operation.inputs[0]].shape
    if operation.op_type == "Reshape" and not operation.attributes.get("allowzero"):
        copied = [*(source or ()), *[None] * len(target)]
        return tuple(copied[axis] if size == 0 else size for axis, size in enumerate(target))
    if operation.op_type == "Expand":
        return None if source is None else broadcast(source, target)
    if operation.op_type == "Resize":
        attributes = operation.attributes
        if "axes" in attributes or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
    return tuple(target)


def broadcast(first: Sequence[Dimension], second: Sequence[Dimension]) -> tuple[Dimension, ...]:
    """The shape to which two shapes broadcast, if they do."""
    rank = max(len(first), len(second))
    pairs = zip([*[1] * (rank - len(first)), *first], [*[1] * (rank - len(second)), *second], strict=True)
    return tuple(
        b if a in (1, b) else a if b == 1 or isinstance(a, int) else b if isinstance(b, int) else None
        for a, b in pairs
    )


def shape_arithmetic(model: Model) -> frozenset[str]:
    """The names of the operations that compute a few numbers from shapes and constants alone."""
    values: set[str] = set()
    for operation in model.operations:
        computed = [name for name in operation.reads if name not in model.constants]
        types = [model.types[name] for name in operation.writes]
        is_small = all(type.is_static and math.prod(type.sizes) <= limits.RANK for type in types)
        if not operation.domain and (
            operation.op_type in ("Shape", "Size") or (is_small and computed and values.issuperset(computed))
        ):
            values.update(operation.writes)
    return frozenset(model.producers[name].name for name in values)
