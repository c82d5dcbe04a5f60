"""Linear quantisation, by tensor, by axis or in blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import Shape
from trivium.webnn.emitter import Emitter, Value


class Quantization(Recorder[T]):
    def dequantize_linear(self, input: T, scale: T, zero_point: T, *, label: str = "") -> T:
        """`(input - zero_point) * scale`, in the scale's type.

        `scale` and `zero_point` have the input's rank, and each of their values covers one equal block.
        """
        call = Call(self, "dequantize_linear", label, input=input, scale=scale, zero_point=zero_point)
        _check_blocks(call, input.shape, scale.shape)
        return call.result(input.shape, scale.data_type, _dequantize)

    def quantize_linear(self, input: T, scale: T, zero_point: T, *, label: str = "") -> T:
        """`round_even(input / scale) + zero_point`, saturated to the zero point's type.

        `scale` and `zero_point` have the input's rank, and each of their values covers one equal block.
        """
        call = Call(self, "quantize_linear", label, input=input, scale=scale, zero_point=zero_point)
        _check_blocks(call, input.shape, scale.shape)
        return call.result(input.shape, zero_point.data_type, _quantize)


def _check_blocks(call: Call[Any], input: Shape, scale: Shape) -> None:
    if len(scale) != len(input):
        call.fail(f"scale {list(scale)} must have the rank of input {list(input)}. Add axes of size 1")
    if any(size % count for size, count in zip(input, scale, strict=True)):
        call.fail(f"each size of scale {list(scale)} must divide that of input {list(input)}")
    call.shapes(zero_point=scale)


def _native(emit: Emitter, op_type: str, x: Value, scale: Value, zero: Value, dtype: Any) -> Value | None:
    """ONNX's own operator, which engines fuse into integer kernels, where it can express the blocks."""
    if zero.dtype.itemsize > 1:
        return None
    varying = [axis for axis, count in enumerate(scale.shape) if count > 1]
    blocked = [axis for axis in range(x.rank) if scale.shape[axis] != x.shape[axis]]
    attributes: dict[str, Any]
    if not varying:
        shape, attributes = (), {}
    elif len(varying) == 1 and varying[0] not in blocked:
        shape, attributes = (x.shape[varying[0]],), {"axis": varying[0]}
    elif len(blocked) == 1:
        (axis,) = blocked
        shape, attributes = scale.shape, {"axis": axis, "block_size": x.shape[axis] // scale.shape[axis]}
    else:
        return None
    return emit.node(
        op_type, x, emit.reshape(scale, shape), emit.reshape(zero, shape), dtype=dtype, **attributes
    )


def _in_blocks(emit: Emitter, x: Value, scale: Value, zero: Value) -> tuple[Value, Value, Value]:
    """Give each block axes of its own, so that plain broadcasting spreads the parameters."""
    data: list[int] = []
    parameters: list[int] = []
    for size, count in zip(x.shape, scale.shape, strict=True):
        split = 1 < count < size
        data += [count, size // count] if split else [size]
        parameters += [count, 1] if split else [count]
    return emit.reshape(x, data), emit.reshape(scale, parameters), emit.reshape(zero, parameters)


def _dequantize(emit: Emitter, x: Value, scale: Value, zero: Value) -> Value:
    if y := _native(emit, "DequantizeLinear", x, scale, zero, scale.dtype):
        return y
    y, factor, zero = _in_blocks(emit, x, scale, zero)
    exact = np.float32 if x.dtype.itemsize == 1 else np.int64
    y = emit.node("Sub", emit.cast(y, exact), emit.cast(zero, exact))
    y = emit.node("Mul", emit.cast(y, np.float32), emit.cast(factor, np.float32))
    return emit.reshape(emit.cast(y, scale.dtype), x.shape)


def _quantize(emit: Emitter, x: Value, scale: Value, zero: Value) -> Value:
    if y := _native(emit, "QuantizeLinear", x, scale, zero, zero.dtype):
        return y
    y, scale, zero = _in_blocks(emit, x, scale, zero)
    y = emit.node("Round", emit.node("Div", emit.cast(y, np.float32), emit.cast(scale, np.float32)))
    if zero.dtype.itemsize > 1:  # float32 holds neither a 32-bit zero point nor the bounds exactly.
        y = emit.cast(emit.node("Clip", y, -(2.0**33), 2.0**33), np.int64)
    bounds = np.iinfo(zero.dtype)
    y = emit.node("Clip", emit.node("Add", y, emit.cast(zero, y.dtype)), bounds.min, bounds.max)
    return emit.reshape(emit.cast(y, zero.dtype), x.shape)
