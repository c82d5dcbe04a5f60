"""Operators that rearrange elements without computing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from trivium.webnn.call import MAX_OPERANDS, Call, Recorder, T, stretches
from trivium.webnn.descriptors import MAX_SIZE, Descriptor, Shape
from trivium.webnn.emitter import Emitter, Value, integers, resized
from trivium.webnn.limits import LIMITS

_PAD_MODES = {"constant": "constant", "edge": "edge", "reflection": "reflect"}


class Movement(Recorder[T]):
    def concat(self, inputs: Sequence[T], axis: int, *, label: str = "") -> T:
        """Join operands along `axis`. They must agree in every other size."""
        call = Call(self, "concat", label)
        inputs = call.sequence("inputs", inputs)
        call.integer("the number of inputs", len(inputs), 1, MAX_OPERANDS)
        limit = replace(LIMITS["concat"]["inputs"], like="inputs[0]")
        for index, operand in enumerate(inputs):
            call.operand(f"inputs[{index}]", operand, limit)
        first = inputs[0]
        axis = call.axis(axis, len(first.shape))
        for index, operand in enumerate(inputs):
            if len(operand.shape) != len(first.shape) or first.shape != resized(
                operand.shape, axis, first.shape[axis]
            ):
                call.fail(
                    f"inputs[{index}] has shape {list(operand.shape)} and inputs[0] has "
                    f"{list(first.shape)}; they may differ only along axis {axis}"
                )
        shape = resized(first.shape, axis, sum(operand.shape[axis] for operand in inputs))
        return call.result(shape, first.data_type, _concat, axis=axis)

    def expand(self, input: T, new_shape: Sequence[int], *, label: str = "") -> T:
        """Broadcast to `new_shape`."""
        call = Call(self, "expand", label, input=input)
        shape = call.integers("new_shape", new_shape, low=1)
        if not stretches(input.shape, shape):
            call.fail(f"input {list(input.shape)} does not broadcast to {list(shape)}")
        return call.result(shape, input.data_type, Emitter.expand, shape=shape)

    def pad(
        self,
        input: T,
        beginning_padding: Sequence[int],
        ending_padding: Sequence[int],
        *,
        mode: Literal["constant", "edge", "reflection"] = "constant",
        value: float = 0,
        label: str = "",
    ) -> T:
        """Extend each axis at both ends: with `value`, with the edge element, or with a mirror image."""
        call = Call(self, "pad", label, input=input)
        before = call.integers("beginning_padding", beginning_padding, len(input.shape))
        after = call.integers("ending_padding", ending_padding, len(input.shape))
        call.choice("mode", mode, _PAD_MODES)
        fill = call.number("value", value, input.data_type)
        sizes = list(zip(before, input.shape, after, strict=True))
        if mode == "reflection" and any(max(start, end) >= size for start, size, end in sizes):
            call.fail(f"reflected padding must be smaller than the input, {list(input.shape)}, on each axis")
        return call.result(
            [sum(parts) for parts in sizes],
            input.data_type,
            Emitter.pad,
            before=before,
            after=after,
            fill=fill if mode == "constant" else None,
            mode=_PAD_MODES[mode],
        )

    def reshape(self, input: T, new_shape: Sequence[int], *, label: str = "") -> T:
        """The same elements in the same order under `new_shape`, which must state every size."""
        call = Call(self, "reshape", label, input=input)
        shape = call.integers("new_shape", new_shape, low=1)
        if math.prod(shape) != math.prod(input.shape):
            call.fail(
                f"input {list(input.shape)} has {math.prod(input.shape)} elements, "
                f"but new_shape {list(shape)} has {math.prod(shape)}"
            )
        return call.result(shape, input.data_type, Emitter.reshape, shape=shape)

    def reverse(self, input: T, *, axes: Sequence[int] | None = None, label: str = "") -> T:
        """Flip `axes`, by default all of them."""
        call = Call(self, "reverse", label, input=input)
        rank = len(input.shape)
        axes = range(rank) if axes is None else sorted(call.axes(axes, rank))
        ranges = {axis: range(input.shape[axis])[::-1] for axis in axes}
        return call.result(input.shape, input.data_type, Emitter.slice, ranges=ranges)

    def slice(
        self,
        input: T,
        starts: Sequence[int],
        sizes: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        label: str = "",
    ) -> T:
        """`input[start : start + size : stride]` on every axis."""
        call = Call(self, "slice", label, input=input)
        rank = len(input.shape)
        starts, sizes = call.integers("starts", starts, rank), call.integers("sizes", sizes, rank, low=1)
        strides = (1,) * rank if strides is None else call.integers("strides", strides, rank, low=1)
        ranges = {
            axis: range(starts[axis], starts[axis] + sizes[axis], min(strides[axis], sizes[axis]))
            for axis in range(rank)
        }
        for axis, taken in ranges.items():
            if taken.stop > input.shape[axis]:
                call.fail(f"the slice ends at {taken.stop} on axis {axis}, whose size is {input.shape[axis]}")
        return call.result(
            [len(taken) for taken in ranges.values()], input.data_type, Emitter.slice, ranges=ranges
        )

    def split(self, input: T, splits: int | Sequence[int], *, axis: int = 0, label: str = "") -> list[T]:
        """Cut `axis` into that many equal parts, or into parts of the listed sizes."""
        call = Call(self, "split", label, input=input)
        axis = call.axis(axis, len(input.shape))
        size = input.shape[axis]
        if isinstance(splits, int | np.integer):
            count = call.integer("splits", splits, 1, MAX_OPERANDS)
            if size % count:
                call.fail(f"axis {axis} has size {size}, which does not divide into {count} equal parts")
            sizes = (size // count,) * count
        else:
            sizes = call.integers("splits", splits, low=1)
            call.integer("the number of splits", len(sizes), 1, MAX_OPERANDS)
            if sum(sizes) != size:
                call.fail(f"splits add up to {sum(sizes)}, but axis {axis} has size {size}")
        outputs = [Descriptor(resized(input.shape, axis, part), input.data_type) for part in sizes]
        return call.results(outputs, _split, axis=axis, sizes=sizes)

    def tile(self, input: T, repetitions: Sequence[int], *, label: str = "") -> T:
        """Repeat the whole input that many times along each axis."""
        call = Call(self, "tile", label, input=input)
        counts = call.integers("repetitions", repetitions, len(input.shape), low=1)
        shape = tuple(size * count for size, count in zip(input.shape, counts, strict=True))
        return call.result(shape, input.data_type, _tile, counts=counts, shape=shape)

    def transpose(self, input: T, *, permutation: Sequence[int] | None = None, label: str = "") -> T:
        """Reorder the axes: axis `i` of the result is `permutation[i]` of the input. The default reverses."""
        call = Call(self, "transpose", label, input=input)
        rank = len(input.shape)
        order = call.axes(
            range(rank)[::-1] if permutation is None else permutation, rank, rank, "permutation"
        )
        shape = [input.shape[axis] for axis in order]
        return call.result(shape, input.data_type, Emitter.transpose, permutation=order)

    def triangular(self, input: T, *, upper: bool = True, diagonal: int = 0, label: str = "") -> T:
        """Zero each matrix below (if `upper`) or above a diagonal, counted upward from the main one."""
        call = Call(self, "triangular", label, input=input)
        diagonal = call.integer("diagonal", diagonal, -MAX_SIZE - 1, MAX_SIZE)
        diagonal = min(max(diagonal, -input.shape[-2]), input.shape[-1])
        return call.result(input.shape, input.data_type, _triangle, upper=bool(upper), diagonal=diagonal)


def _concat(emit: Emitter, *values: Value, axis: int) -> Value:
    sources = [source for value in values if (source := value.transposed_from())]
    if len(sources) == len(values) and len({order for _, order in sources}) == 1:
        order = sources[0][1]
        return emit.transpose(emit.concat([value for value, _ in sources], order[axis]), order)
    return emit.concat(values, axis)


def _split(emit: Emitter, x: Value, axis: int, sizes: Shape) -> list[Value]:
    outputs = [(resized(x.shape, axis, size), x.dtype) for size in sizes]
    return emit.several("Split", [x, integers(sizes)], outputs, {"axis": axis})


def _tile(emit: Emitter, x: Value, counts: Shape, shape: Shape) -> Value:
    return x if shape == x.shape else emit.node("Tile", x, integers(counts), shape=shape)


def _triangle(emit: Emitter, x: Value, upper: bool, diagonal: int) -> Value:
    # onnxruntime has no kernel for narrow or unsigned integers; the casts keep every bit.
    carried = x if x.dtype.kind == "f" else emit.cast(x, f"i{max(x.dtype.itemsize, 4)}")
    return emit.cast(emit.node("Trilu", carried, integers(diagonal), upper=int(upper)), x.dtype)
