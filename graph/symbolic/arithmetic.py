"""Follows shape arithmetic: the small tensors that a model computes from sizes alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from trivium.graph import limits
from trivium.graph.model import ValueType
from trivium.graph.passes.evaluate import evaluate
from trivium.graph.symbolic.assumptions import Assumptions
from trivium.graph.symbolic.expressions import (
    Expression,
    Size,
    call,
    is_nonnegative,
    maximum,
    minimum,
    product,
)
from trivium.graph.symbolic.node import FAR, Node
from trivium.graph.symbolic.sizes import Shape

_MOVES = frozenset(
    "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()  # noqa: SIM905
)
_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))
_FLOAT_FUNCTIONS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Sqrt": "sqrt",
    "Floor": "floor",
    "Ceil": "ceil",
}


def follow(node: Node, results: list[Shape], assume: Assumptions) -> list[np.ndarray] | None:
    """The outputs as arrays of expressions, or `None` if this operation is no shape arithmetic."""
    kind, types = node.kind, node.model.types
    if kind == "Shape":
        return [np.array(node.shape(0)[node.attribute("start") : node.attribute("end")], object)]
    if kind == "Size":
        return [np.array(product(node.shape(0)), object)]
    dtypes = [types[name].dtype for name in (*node.operation.reads, *node.operation.writes)]
    if not _DTYPES.issuperset(dtypes) or not all(node.operation.outputs) or not all(map(_is_small, results)):
        return None
    operands = [node.known(position) for position in node.given]
    if any(each is None or each.size > limits.RANK for each in operands):
        return None
    arrays = [each.astype(object) for each in operands if each is not None]
    if kind in _MOVES:
        return _move(node, arrays, results)
    source, target = types[node.operation.inputs[0]].dtype, dtypes[-1]
    assert source is not None and target is not None
    if kind == "ReduceProd" and source.kind == "i" and product(results[0]) == 1:
        return [np.full(results[0], product(arrays[0].flat), object)]  # pyright: ignore
    function = _elementwise(kind, source, target, assume)
    if function is None or "axis" in node.operation.attributes:
        return None
    return [np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)]


def _is_small(shape: Shape) -> bool:
    count = product(shape)
    return all(isinstance(size, int) for size in shape) and isinstance(count, int) and count <= limits.RANK


def _move(node: Node, arrays: list[np.ndarray], results: list[Shape]) -> list[np.ndarray] | None:
    inputs: list[np.ndarray | None] = [None] * len(node.operation.inputs)
    for position, array in zip(node.given, arrays, strict=True):
        is_data = position == 0 or node.kind == "Concat"
        if not is_data and any(isinstance(each, Expression) for each in array.flat):
            return None
        inputs[position] = array if is_data else array.astype(np.int64)
    types = [ValueType(np.dtype(object), shape) for shape in results]  # pyright: ignore[reportArgumentType]
    return evaluate(node.operation, inputs, types, node.opset)


def _elementwise(
    kind: str, source: np.dtype[Any], target: np.dtype[Any], assume: Assumptions
) -> Callable[..., Any] | None:
    def rounded(number: Any) -> Any:
        return call("float32", number) if target == np.float32 else number

    def fitted(size: Size) -> Size:
        """Engines wrap around where Python's integers grow."""
        if target == np.int32 or isinstance(size, int):
            bound = FAR if target == np.int32 else 2**63 - 1
            assume.at_least(bound, size)
            assume.at_least(size, -bound - 1)
        return size

    def divide(dividend: Size, divisor: Size) -> Size:
        # Div truncates, which is the floor only from zero up.
        assume.at_least(divisor, 1)
        if is_nonnegative(-dividend):
            return -(-dividend // divisor)
        assume.at_least(dividend, 0)
        return dividend // divisor

    def modulo(dividend: Size, divisor: Size) -> Size:
        assume.at_least(dividend, 0)
        return dividend - divide(dividend, divisor) * divisor

    def equal(first: Size, second: Size) -> Size:
        # PyTorch lowers `expand` to a comparison of each size with -1.
        for size, other in ((first, second), (second, first)):
            if isinstance(size, Expression) and other == -1:
                assume.at_least(size, 0)
                return 0
        return 1 if first == second else call("equal", first, second)

    if kind == "Where":
        return lambda test, a, b: (
            call("where", test, a, b) if isinstance(test, Expression) else a if test else b
        )
    if kind == "Cast":
        if target.kind == "b":
            return lambda number: 1 - call("equal", number, 0)
        if target.kind == "f":
            return rounded
        return lambda number: fitted(call("trunc", number) if source.kind == "f" else number + 0)
    if source.kind == "f":
        function = _FLOAT_FUNCTIONS.get(kind)
        return None if function is None else lambda *numbers: rounded(call(function, *numbers))
    return {
        "Add": lambda a, b: fitted(a + b),
        "Sub": lambda a, b: fitted(a - b),
        "Mul": lambda a, b: fitted(a * b),
        "Div": divide,
        "Mod": modulo,
        "Neg": lambda a: -a,
        "Abs": lambda a: maximum(a, -a),
        "Min": lambda *sizes: functools.reduce(minimum, sizes),
        "Max": lambda *sizes: functools.reduce(maximum, sizes),
        "Equal": equal,
        "Less": _less,
        "Greater": lambda a, b: _less(b, a),
        "LessOrEqual": lambda a, b: 1 - _less(b, a),
        "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
        "Not": lambda a: 1 - a,
        "And": lambda a, b: a * b,
        "Or": lambda a, b: a + b - a * b,
    }.get(kind)


def _less(first: Size, second: Size) -> Size:
    if is_nonnegative(first - second):
        return 0
    return 1 if is_nonnegative(second - first - 1) else call("less", first, second)
