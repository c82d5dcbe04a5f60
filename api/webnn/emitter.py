"""Writes the ONNX nodes that WebNN operations lower to, keeping the type of every value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx.helper

from trivium.webnn.descriptors import Shape

if TYPE_CHECKING:
    from trivium.graph.custom import CustomOperator

OPSET = 21
"""The first with blocked quantisation, and old enough for every engine."""


@dataclass(eq=False, slots=True)
class Value:
    """A graph input, a constant or a node's result. It gets its name once the graph is complete."""

    shape: Shape
    dtype: np.dtype[Any]
    array: np.ndarray | None = None
    node: Node | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    def transposed_from(self) -> tuple[Value, Shape] | None:
        """The source and the permutation, if a transpose made this value."""
        node = self.node
        if node is None or node.custom or node.op_type != "Transpose" or node.inputs[0] is None:
            return None
        return node.inputs[0], tuple(node.attributes["perm"])


@dataclass(eq=False, slots=True)
class Node:
    op_type: str
    inputs: list[Value | None]
    attributes: Mapping[str, Any]
    custom: CustomOperator | None = None
    outputs: list[Value] = field(default_factory=list)


Argument = Value | np.ndarray | float | None
"""An array is a constant. A number is a constant of the first value's type. `None` is an omitted input."""


def integers(values: Any) -> np.ndarray:
    """Sizes, axes or indices as ONNX wants them."""
    return np.array(values, np.int64)


def inverse(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


class Emitter:
    """Collects nodes in an order in which they can run. Nodes that end up unread are dropped later."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sigmoids: dict[Value, Value] = {}
        """The argument of each sigmoid that was written out."""

    def constant(self, array: np.ndarray) -> Value:
        array.flags.writeable = False
        return Value(array.shape, array.dtype, array)

    def several(
        self,
        op_type: str,
        inputs: Sequence[Argument],
        outputs: Sequence[tuple[Shape, Any]],
        attributes: Mapping[str, Any],
        custom: CustomOperator | None = None,
    ) -> list[Value]:
        """A node with these output shapes and dtypes."""
        dtype = next((value.dtype for value in inputs if isinstance(value, Value)), None)
        values = [self._value(argument, dtype) for argument in inputs]
        while values and values[-1] is None:
            values.pop()
        node = Node(op_type, values, attributes, custom)
        node.outputs = [Value(tuple(shape), np.dtype(kind), node=node) for shape, kind in outputs]
        self.nodes.append(node)
        return node.outputs

    def node(
        self,
        op_type: str,
        first: Value,
        *rest: Argument,
        shape: Shape | None = None,
        dtype: Any = None,
        **attributes: Any,
    ) -> Value:
        """A node with one output, which is like the first input unless stated."""
        output = (first.shape if shape is None else shape, first.dtype if dtype is None else dtype)
        return self.several(op_type, (first, *rest), [output], attributes)[0]

    def broadcast(self, op_type: str, first: Value, *rest: Argument, dtype: Any = None) -> Value:
        """A node whose inputs broadcast together."""
        shapes = [value.shape for value in rest if isinstance(value, Value | np.ndarray)]
        return self.node(op_type, first, *rest, shape=np.broadcast_shapes(first.shape, *shapes), dtype=dtype)

    def where(self, condition: Value, true: Value, false: Value | float) -> Value:
        if not isinstance(false, Value):
            false = self.constant(np.array(false, true.dtype))
        if true.dtype == np.uint64:  # onnxruntime has no kernel; the casts keep every bit.
            signed = self.where(condition, self.cast(true, np.int64), self.cast(false, np.int64))
            return self.cast(signed, np.uint64)
        return self.broadcast("Where", condition, true, false, dtype=true.dtype)

    def cast(self, value: Value, dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        if value.dtype == dtype:
            return value
        node = value.node
        if node and not node.custom and node.op_type == "Cast":
            source = node.inputs[0]
            if source and source.dtype == dtype == np.bool_:  # A comparison that feeds a condition.
                return source
        return self.node("Cast", value, dtype=dtype, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        return self.node("Reshape", value, integers(shape), shape=tuple(shape))

    def expand(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.node("Expand", value, integers(shape), shape=shape)

    def transpose(self, value: Value, permutation: Sequence[int]) -> Value:
        """Transposes in a row merge, so a channels-last network changes layout only at its ends."""
        if earlier := value.transposed_from():
            value, first = earlier
            permutation = [first[axis] for axis in permutation]
        if list(permutation) == list(range(value.rank)):
            return value
        shape = tuple(value.shape[axis] for axis in permutation)
        return self.node("Transpose", value, shape=shape, perm=list(permutation))

    def slice(self, value: Value, ranges: Mapping[int, range]) -> Value:
        """The elements at these positions, by axis."""
        ranges = {axis: taken for axis, taken in ranges.items() if taken != range(value.shape[axis])}
        if not ranges:
            return value
        starts = [taken.start for taken in ranges.values()]
        # ONNX counts a negative end from the back, so "past the front" is one more than the size.
        ends = [taken.stop if taken.stop >= 0 else -value.shape[axis] - 1 for axis, taken in ranges.items()]
        steps = [taken.step for taken in ranges.values()]
        shape = tuple(len(ranges.get(axis, range(size))) for axis, size in enumerate(value.shape))
        return self.node("Slice", value, *map(integers, (starts, ends, list(ranges), steps)), shape=shape)

    def take(self, value: Value, positions: Any, axis: int) -> Value:
        shape = resized(value.shape, axis, len(positions))
        return self.node("Gather", value, integers(positions), shape=shape, axis=axis)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        if len(values) == 1:
            return values[0]
        shape = resized(values[0].shape, axis, sum(value.shape[axis] for value in values))
        return self.node("Concat", *values, shape=shape, axis=axis)

    def pad(
        self, value: Value, before: Sequence[int], after: Sequence[int], fill: Argument = None, **mode: str
    ) -> Value:
        if not any(before) and not any(after):
            return value
        shape = tuple(map(sum, zip(before, value.shape, after, strict=True)))
        return self.node("Pad", value, integers([*before, *after]), fill, shape=shape, **mode)

    def _value(self, argument: Argument, dtype: Any) -> Value | None:
        if argument is None or isinstance(argument, Value):
            return argument
        return self.constant(argument if isinstance(argument, np.ndarray) else np.array(argument, dtype))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
