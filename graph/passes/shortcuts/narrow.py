"""Computes only the rows that are read, such as the one token that a transformer's classifier takes."""

from __future__ import annotations

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.passes.shortcuts.axes import Band, Slicer, input_axes
from trivium.graph.passes.shortcuts.sketch import Sketch, sizes_of


def rewrite(model: Model) -> Model:
    narrowed = _narrowed(model)
    if not any(model.producers[name].op_type == "MatMul" for name in narrowed):
        return model
    sketch = Sketch(model)
    slicer = Slicer(sketch, narrowed.__contains__)

    def replacement(operation: Operation) -> str | None:
        band = _selection(model, operation)
        if band is None or operation.inputs[0] not in narrowed:
            return None
        return sketch.add("Reshape", slicer.band(operation.inputs[0], band), _result(model, operation))

    return sketch.rewrite(replacement)


def _narrowed(model: Model) -> set[str]:
    """The values of which all readers need the same band, and whose producers can compute just that."""
    demands: dict[str, Band | None] = dict.fromkeys(model.outputs)
    narrowed = set()
    for operation in reversed(model.operations):
        needs: list[Band | None] = [_selection(model, operation)]
        band = demands.get(operation.outputs[0]) if operation.outputs else None
        if band is not None and (axes := input_axes(model, operation, band.axis)) is not None:
            narrowed.add(operation.outputs[0])
            needs = [None if axis is None else band._replace(axis=axis) for axis in axes]
        for position, name in enumerate((*operation.inputs, *operation.captures)):
            need = needs[position] if position < len(needs) else None
            demands[name] = need if demands.get(name, need) == need else None
    return narrowed


def _selection(model: Model, operation: Operation) -> Band | None:
    """The band of its first input that an operation returns, if that is all it does."""
    if operation.domain or operation.op_type not in ("Gather", "Slice"):
        return None
    data, *operands = operation.inputs
    sizes, result = sizes_of(model, data), _result(model, operation)
    if not sizes or not result or not all(name in model.constants for name in operands if name):
        return None
    if operation.op_type == "Gather":
        axis, indices = operation.attributes.get("axis", 0) % len(sizes), model.constants[operands[0]]
        if indices.size != 1 or not -sizes[axis] <= indices.item() < sizes[axis]:
            return None
        return Band(axis, indices.item() % sizes[axis], indices.item() % sizes[axis] + 1)
    starts, _, axes, steps = (model.constants.get(name) for name in (*operands, "", "")[:4])
    shortened = [axis for axis, size in enumerate(sizes) if result[axis] < size]
    if starts is None or len(shortened) != 1 or (steps is not None and (steps != 1).any()):
        return None
    axis = shortened[0]
    listed = np.arange(starts.size) if axes is None else axes % len(sizes)
    start = slice(starts[listed == axis].item(), None).indices(sizes[axis])[0]
    return Band(axis, start, start + result[axis])


def _result(model: Model, operation: Operation) -> tuple[int, ...]:
    return sizes_of(model, operation.outputs[0]) or ()
