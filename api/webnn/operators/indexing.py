"""Gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import Shape
from trivium.webnn.emitter import Emitter, Value, resized


class Indexing(Recorder[T]):
    """A negative index counts from the end. One that is out of range is clamped, and is never an error."""

    def gather(self, input: T, indices: T, *, axis: int = 0, label: str = "") -> T:
        """Whole slices along `axis`, like `numpy.take`. Indices out of range are clamped."""
        call = Call(self, "gather", label, input=input, indices=indices)
        axis = call.axis(axis, len(input.shape))
        shape = (*input.shape[:axis], *indices.shape, *input.shape[axis + 1 :])
        return call.result(shape, input.data_type, _along_axis, op_type="Gather", axis=axis, shape=shape)

    def gather_elements(self, input: T, indices: T, *, axis: int = 0, label: str = "") -> T:
        """One element for each index, like `numpy.take_along_axis`. Indices out of range are clamped."""
        call = Call(self, "gather_elements", label, input=input, indices=indices)
        axis, shape = _element_axis(call, input.shape, indices.shape, axis), indices.shape
        return call.result(
            shape, input.data_type, _along_axis, op_type="GatherElements", axis=axis, shape=shape
        )

    def gather_nd(self, input: T, indices: T, *, label: str = "") -> T:
        """The slices whose leading coordinates are in the last axis of `indices`, clamped to the input."""
        call = Call(self, "gather_nd", label, input=input, indices=indices)
        shape = _slices_shape(call, input.shape, indices.shape)
        return call.result(shape, input.data_type, _at_coordinates, op_type="GatherND", shape=shape)

    def scatter_elements(self, input: T, indices: T, updates: T, *, axis: int = 0, label: str = "") -> T:
        """A copy of `input` with `updates` where `gather_elements` would read."""
        call = Call(self, "scatter_elements", label, input=input, indices=indices, updates=updates)
        axis, shape = _element_axis(call, input.shape, indices.shape, axis), input.shape
        call.shapes(updates=indices.shape)
        return call.result(
            shape, input.data_type, _along_axis, op_type="ScatterElements", axis=axis, shape=shape
        )

    def scatter_nd(self, input: T, indices: T, updates: T, *, label: str = "") -> T:
        """A copy of `input` with `updates` where `gather_nd` would read."""
        call = Call(self, "scatter_nd", label, input=input, indices=indices, updates=updates)
        call.shapes(updates=_slices_shape(call, input.shape, indices.shape))
        return call.result(
            input.shape, input.data_type, _at_coordinates, op_type="ScatterND", shape=input.shape
        )


def _element_axis(call: Call[Any], input: Shape, indices: Shape, axis: int) -> int:
    axis = call.axis(axis, len(input))
    if len(indices) != len(input) or resized(indices, axis, input[axis]) != input:
        call.fail(f"indices {list(indices)} and input {list(input)} may differ only along axis {axis}")
    return axis


def _slices_shape(call: Call[Any], input: Shape, indices: Shape) -> Shape:
    if indices[-1] > len(input):
        call.fail(
            f"indices holds {indices[-1]} coordinates in its last axis, but input has rank {len(input)}"
        )
    return (*indices[:-1], *input[indices[-1] :])


def _clamped(emit: Emitter, indices: Value, sizes: Any, dtype: Any) -> Value:
    """Indices from `-size` to `size - 1`. `sizes` is one size, or one for each of the last axis."""
    sizes = np.asarray(sizes, np.int64)
    if indices.array is not None:
        return emit.constant(np.asarray(np.clip(indices.array, -sizes, sizes - 1) % sizes, dtype))
    highest = np.asarray(sizes - 1, indices.dtype)
    if indices.dtype.kind == "u":
        indices = emit.node("Min", indices, highest)
    elif sizes.ndim:
        indices = emit.node("Max", emit.node("Min", indices, highest), np.asarray(-sizes, indices.dtype))
    else:
        indices = emit.node("Clip", indices, int(-sizes), highest)
    return emit.cast(indices, dtype)


def _along_axis(
    emit: Emitter, x: Value, indices: Value, *updates: Value, op_type: str, axis: int, shape: Shape
) -> Value:
    indices = _clamped(emit, indices, x.shape[axis], f"i{indices.dtype.itemsize}")
    return emit.node(op_type, x, indices, *updates, shape=shape, axis=axis)


def _at_coordinates(
    emit: Emitter, x: Value, indices: Value, *updates: Value, op_type: str, shape: Shape
) -> Value:
    indices = _clamped(emit, indices, x.shape[: indices.shape[-1]], np.int64)
    return emit.node(op_type, x, indices, *updates, shape=shape)
