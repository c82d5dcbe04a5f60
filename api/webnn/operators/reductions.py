"""Reductions and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import DataType, Shape
from trivium.webnn.emitter import Emitter, Value, integers, resized


class Reductions(Recorder[T]):
    """`axes` defaults to every axis; with an empty list, each element is reduced on its own.

    `keep_dimensions` leaves the reduced axes in the result, with size 1.
    """

    def reduce_l1(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The sum of magnitudes over `axes`, by default all of them."""
        return self._reduce("reduce_l1", "ReduceL1", input, axes, keep_dimensions, label)

    def reduce_l2(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The Euclidean length over `axes`, by default all of them."""
        return self._reduce("reduce_l2", "ReduceL2", input, axes, keep_dimensions, label)

    def reduce_log_sum(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """`log(sum(x))` over `axes`, by default all of them."""
        return self._reduce("reduce_log_sum", "ReduceLogSum", input, axes, keep_dimensions, label)

    def reduce_log_sum_exp(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """`log(sum(exp(x)))` over `axes`, by default all of them."""
        return self._reduce("reduce_log_sum_exp", "ReduceLogSumExp", input, axes, keep_dimensions, label)

    def reduce_max(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The largest element over `axes`, by default all of them."""
        return self._reduce("reduce_max", "ReduceMax", input, axes, keep_dimensions, label)

    def reduce_mean(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The mean over `axes`, by default all of them."""
        return self._reduce("reduce_mean", "ReduceMean", input, axes, keep_dimensions, label)

    def reduce_min(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The smallest element over `axes`, by default all of them."""
        return self._reduce("reduce_min", "ReduceMin", input, axes, keep_dimensions, label)

    def reduce_product(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The product over `axes`, by default all of them."""
        return self._reduce("reduce_product", "ReduceProd", input, axes, keep_dimensions, label)

    def reduce_sum(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The sum over `axes`, by default all of them."""
        return self._reduce("reduce_sum", "ReduceSum", input, axes, keep_dimensions, label)

    def reduce_sum_square(
        self, input: T, *, axes: Sequence[int] | None = None, keep_dimensions: bool = False, label: str = ""
    ) -> T:
        """The sum of squares over `axes`, by default all of them."""
        return self._reduce("reduce_sum_square", "ReduceSumSquare", input, axes, keep_dimensions, label)

    def arg_max(
        self,
        input: T,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: DataType = "int32",
        label: str = "",
    ) -> T:
        """The position of the largest element along `axis`, as int32 or int64. The first wins a tie."""
        return self._locate("arg_max", "ArgMax", input, axis, keep_dimensions, output_data_type, label)

    def arg_min(
        self,
        input: T,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: DataType = "int32",
        label: str = "",
    ) -> T:
        """The position of the smallest element along `axis`, as int32 or int64. The first wins a tie."""
        return self._locate("arg_min", "ArgMin", input, axis, keep_dimensions, output_data_type, label)

    def cumulative_sum(
        self, input: T, axis: int, *, exclusive: bool = False, reversed: bool = False, label: str = ""
    ) -> T:
        """Running totals along `axis`. `exclusive` omits each element; `reversed` starts at the end."""
        call = Call(self, "cumulative_sum", label, input=input)
        options = {"exclusive": int(bool(exclusive)), "reverse": int(bool(reversed))}
        axis = call.axis(axis, len(input.shape))
        return call.result(input.shape, input.data_type, _running_sum, axis=axis, **options)

    def _reduce(
        self, operator: str, op_type: str, input: T, axes: Sequence[int] | None, keep: bool, label: str
    ) -> T:
        call = Call(self, operator, label, input=input)
        rank = len(input.shape)
        axes = tuple(range(rank) if axes is None else sorted(call.axes(axes, rank)))
        shape = _reduced(input.shape, axes, keep)
        return call.result(shape, input.data_type, reduce, op_type=op_type, axes=axes, keep=bool(keep))

    def _locate(
        self, operator: str, op_type: str, input: T, axis: int, keep: bool, data_type: DataType, label: str
    ) -> T:
        call = Call(self, operator, label, input=input)
        axis = call.axis(axis, len(input.shape))
        data_type = call.data_type("output_data_type", data_type)
        shape = _reduced(input.shape, (axis,), keep)
        return call.result(
            shape, data_type, _position, op_type=op_type, axis=axis, keep=bool(keep), dtype=data_type
        )


def _reduced(shape: Shape, axes: Shape, keep: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes)


def reduce(emit: Emitter, x: Value, op_type: str, axes: Shape, keep: bool) -> Value:
    if not axes:  # Engines disagree on what ONNX's empty list of axes means.
        return reduce(emit, emit.reshape(x, (*x.shape, 1)), op_type, (x.rank,), False)
    shape = _reduced(x.shape, axes, keep)

    def native(value: Value) -> Value:
        return emit.node(op_type, value, integers(axes), shape=shape, keepdims=int(keep))

    if x.dtype.kind == "f":
        return native(x)
    if op_type in ("ReduceMax", "ReduceMin"):
        return _from_ordered(emit, native(_ordered(emit, x)), x.dtype)
    if x.dtype.itemsize == 4:
        return emit.cast(native(x if x.dtype.kind == "i" else emit.cast(x, np.int64)), x.dtype)
    # onnxruntime adds and multiplies integers in float64, which drops the low bits of 64-bit results.
    if op_type == "ReduceSumSquare":
        x = emit.node("Mul", x, x)
    elif op_type == "ReduceL1" and x.dtype.kind == "i":
        x = emit.node("Abs", x)
    for axis in axes:
        if op_type == "ReduceProd":
            x = _product_by_halves(emit, x, axis)
        else:
            x = emit.take(_running_sum(emit, x, axis), [x.shape[axis] - 1], axis)
    return emit.reshape(x, shape)


def _product_by_halves(emit: Emitter, x: Value, axis: int) -> Value:
    while (size := x.shape[axis]) > 1:
        if size % 2:
            x = emit.concat([x, emit.constant(np.ones(resized(x.shape, axis, 1), x.dtype))], axis)
        halves = (emit.slice(x, {axis: range(start, x.shape[axis], 2)}) for start in (0, 1))
        x = emit.node("Mul", *halves)
    return x


def _ordered(emit: Emitter, x: Value) -> Value:
    """Signed values in the same order, since onnxruntime has no uint32 or uint64 kernels that compare."""
    if x.dtype.kind != "u" or x.dtype.itemsize == 1:
        return x
    return emit.cast(emit.node("BitwiseXor", x, _top_bit(x.dtype)), f"i{x.dtype.itemsize}")


def _from_ordered(emit: Emitter, x: Value, dtype: np.dtype[Any]) -> Value:
    return x if x.dtype == dtype else emit.node("BitwiseXor", emit.cast(x, dtype), _top_bit(dtype))


def _top_bit(dtype: np.dtype[Any]) -> int:
    return 1 << (8 * dtype.itemsize - 1)


def _position(emit: Emitter, x: Value, op_type: str, axis: int, keep: bool, dtype: DataType) -> Value:
    shape = _reduced(x.shape, (axis,), keep)
    found = emit.node(op_type, _ordered(emit, x), shape=shape, dtype=np.int64, axis=axis, keepdims=int(keep))
    return emit.cast(found, dtype)


def _running_sum(emit: Emitter, x: Value, axis: int, **options: Any) -> Value:
    # Signed and unsigned sums have the same bits.
    signed = emit.cast(x, f"i{x.dtype.itemsize}") if x.dtype.kind == "u" else x
    return emit.cast(emit.node("CumSum", signed, integers(axis), **options), x.dtype)
