"""Guesses a size for every open dimension, so that any model can be given a cost."""

from __future__ import annotations

import math

from trivium.graph.model import Dimension, Model, Operation

Shape = tuple[int, ...]

OPEN_SIZE = 128
"""Assumed for a size that nothing else decides, except the first of several, which is a batch of 1."""
_LARGEST = 2**28
"""Elements. A guess beyond it has fed on other guesses."""
_GROWING = frozenset({"Conv", "ConvTranspose", "Gather", "MatMul", "MatMulInteger"})
"""Their weights say how much larger than their input their output is."""


def guess_shapes(model: Model) -> dict[str, Shape]:
    """The shape of each value. Open sizes follow those of the inputs, through strides and reshapes."""
    shapes: dict[str, Shape] = {"": ()}
    open_values: set[str] = set()
    for name, type in model.types.items():
        if type.shape is not None and all(isinstance(size, int) for size in type.shape):
            shapes[name] = type.shape  # pyright: ignore[reportArgumentType]
        else:
            open_values.add(name)
    named: dict[str, int] = {}
    for name in open_values.intersection(model.inputs):
        shapes[name] = _fill(model, name, None, {})
    for name in model.inputs:
        _remember(model, name, shapes[name], named)
    for operation in model.operations if open_values else ():
        for name in operation.writes:
            if name in open_values:
                shape = _fill(model, name, _follow(model, operation, name, shapes), named)
                shapes[name] = _shrink(shape, model.types[name].shape, _limit(model, operation, shapes))
                _remember(model, name, shapes[name], named)
    return shapes


def _limit(model: Model, operation: Operation, shapes: dict[str, Shape]) -> int:
    """The most elements that a guessed output may have. Wrong guesses would multiply at each broadcast."""
    if operation.op_type in _GROWING and any(model.types[name].is_static for name in operation.reads):
        return _LARGEST
    return max([OPEN_SIZE**2, *(math.prod(shapes[name]) for name in operation.reads)])


def _shrink(shape: Shape, declared: tuple[Dimension, ...] | None, limit: int) -> Shape:
    """Cut the guessed sizes, from the front, until the shape is within the limit."""
    excess = math.prod(shape) / limit
    if excess <= 1:
        return shape
    sizes = list(shape)
    for axis, size in enumerate(shape):
        if excess > 1 and (declared is None or not isinstance(declared[axis], int)):
            sizes[axis] = max(int(size / excess), 1)
            excess *= sizes[axis] / size
    return tuple(sizes)


def _remember(model: Model, name: str, shape: Shape, named: dict[str, int]) -> None:
    for dimension, size in zip(model.types[name].shape or (), shape, strict=False):
        if isinstance(dimension, str):
            named.setdefault(dimension, size)


def _fill(model: Model, name: str, guess: Shape | None, named: dict[str, int]) -> Shape:
    declared = model.types[name].shape
    if declared is None:
        return (OPEN_SIZE,) if guess is None else guess
    if guess is None or len(guess) != len(declared):
        guess = (1, *[OPEN_SIZE] * (len(declared) - 1)) if len(declared) > 1 else (OPEN_SIZE,)
    return tuple(
        size if isinstance(size, int) else named.get(size or "", guessed)
        for size, guessed in zip(declared, guess, strict=False)
    )


def _follow(model: Model, operation: Operation, output: str, shapes: dict[str, Shape]) -> Shape | None:
    """The output's shape as the inputs suggest it. `_fill` then overrides the sizes that are declared."""
    inputs = [shapes[name] for name in operation.inputs if name]
    if not inputs:
        return None
    first, op_type, declared = inputs[0], operation.op_type, model.types[output].shape
    if op_type in ("Conv", "ConvTranspose", "MaxPool", "AveragePool") and len(first) > 2:
        strides = _integers(operation, "strides", len(first) - 2) or [1] * (len(first) - 2)
        weight = inputs[1] if len(inputs) > 1 and len(inputs[1]) > 2 else (first[1], first[1])
        pairs = [(size, max(stride, 1)) for size, stride in zip(first[2:], strides, strict=True)]
        if op_type == "Conv" and 0 < first[1] < weight[1]:
            # Too few channels: an earlier guess put them in the last axis.
            pairs[-1] = (first[-1] * first[1] // weight[1], pairs[-1][1])
        if op_type == "ConvTranspose":
            return (first[0], weight[1], *(size * stride for size, stride in pairs))
        return (first[0], weight[0], *(max(size // stride, 1) for size, stride in pairs))
    if op_type in ("MatMul", "MatMulInteger") and len(inputs) > 1:
        if len(inputs[1]) == 2 and first[-1:] != inputs[1][:1]:
            return (max(math.prod(first) // max(inputs[1][0], 1), 1), inputs[1][1])
        return (*first[:-1], *inputs[1][-1:])
    if op_type == "Gather" and len(inputs) > 1:
        axis = next((proto.i for proto in operation.attribute_protos if proto.name == "axis"), 0)
        axis %= max(len(first), 1)
        return (*first[:axis], *inputs[1], *first[axis + 1 :])
    if op_type == "Slice" and operation.inputs[0] in model.constants:
        return tuple(min(size, OPEN_SIZE) for size in first)  # a table of positions, cut to the length
    if op_type == "Transpose":
        order = _integers(operation, "perm", len(first))
        return tuple(first[axis % len(first)] for axis in order) if order else first[::-1]
    if op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        target = [size if isinstance(size, int) else None for size in declared or ()]
        return _reshape(first, target) if target else first
    if op_type in ("Shape", "Size", "ConstantOfShape", "Expand", "Range", "NonZero"):
        return None
    rank = max(map(len, inputs))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in inputs), strict=True)))


def _reshape(source: Shape, target: list[int | None]) -> Shape:
    """Keep the leading sizes, and give the last open dimension the elements that are left."""
    last = max(axis for axis, size in enumerate(target) if size is None)
    kept = [*source, *[1] * len(target)]
    sizes = [1 if axis == last else kept[axis] if size is None else size for axis, size in enumerate(target)]
    if math.prod(sizes) > math.prod(source):
        sizes = [1 if size is None else size for size in target]
    sizes[last] = max(math.prod(source) // max(math.prod(sizes), 1), 1)
    return tuple(sizes)


def _integers(operation: Operation, attribute: str, count: int) -> list[int] | None:
    protos = (proto for proto in operation.attribute_protos if proto.name == attribute)
    return next((list(proto.ints) for proto in protos if len(proto.ints) == count), None)
