"""Quantising, dequantising, and products of quantised tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.node import FLOAT32, INT32, Refusal, Value, apply, where
from trivium.providers.wgpu.ir.sizes import broadcast_shapes
from trivium.providers.wgpu.ir.tensor import (
    Computed,
    Indices,
    Tensor,
    cast,
    compute,
    elementwise,
    full,
    reduce_axes,
    reshape,
    transpose,
)
from trivium.providers.wgpu.operators import reductions
from trivium.providers.wgpu.operators.arithmetic import convert
from trivium.providers.wgpu.operators.call import (
    Call,
    along,
    axis_of,
    dtype_of,
    extreme,
    is_float,
    real,
    replace,
)
from trivium.providers.wgpu.operators.products import biased
from trivium.providers.wgpu.operators.windows import convolution, convolution_windows
from trivium.providers.wgpu.operators.words import packed_convolution, packed_matmul

_EXACT_TERMS = 2**24 // 255**2
"""So many products of 8-bit differences add up exactly in float32, where the tiled kernels can take them."""
_MOST_PARTIAL_SUMS = 2**24


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, for the tensor, an axis or blocks, made to broadcast against `x`."""
    if parameter.size == 1:
        return reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        return along(parameter, axis, x.rank)
    return compute(x.shape, lambda i: parameter[replace(i, axis, i[axis] // block_size)])


def _saturate(steps: Value, zero: Value) -> Value:
    shifted = apply("round", steps) + zero.cast(FLOAT32)
    return apply("clip", shifted, extreme(zero.dtype, False), extreme(zero.dtype, True)).cast(zero.dtype)


def quantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    zero = zero or full((), 0, dtype_of(output_dtype) if output_dtype else np.uint8)
    working = dtype_of(precision) if precision else FLOAT32
    if working == np.float64 or zero.dtype.itemsize > 2:
        raise Refusal("it needs more precision than float32 has")

    def element(value: Value, step: Value, origin: Value) -> Value:
        value, step = (each.cast(working).cast(FLOAT32) for each in (value, step))
        steps = apply("div_exact", value, step).cast(working).cast(FLOAT32)
        if is_float(origin):
            return convert(steps + origin.cast(FLOAT32), origin.dtype, bool(saturate))
        return _saturate(steps, origin)

    return elementwise(element, x, *(_spread(each, x, axis, block_size) for each in (scale, zero)))


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """`x - zero` in float32."""
    wide = FLOAT32 if is_float(x) else INT32
    difference = x if zero is None else elementwise(lambda a, b: a.cast(wide) - b.cast(wide), x, zero)
    return cast(difference, FLOAT32)


def _is_bytes(x: Tensor) -> bool:
    return x.dtype in (np.int8, np.uint8)


def _restored(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Computed:
    result = elementwise(lambda a, b: a * b, centred(codes, zero), scale)
    assert isinstance(result, Computed)
    return result


class Dequantized(Computed):
    """`(codes - zero) * scale` in float32, which keeps its bytes for a product to read in its place."""

    def __init__(self, codes: Tensor, scale: Tensor, zero: Tensor | None) -> None:
        result = _restored(codes, scale, zero)
        super().__init__(result.shape, result.axes, result.value)
        self.codes, self.scale, self.zero = codes, scale, zero


def dequantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    step, origin = real(_spread(scale, x, axis, block_size)), zero and _spread(zero, x, axis, block_size)
    result = Dequantized(x, step, origin) if _is_bytes(x) else _restored(x, step, origin)
    return cast(result, dtype_of(output_dtype) if output_dtype else scale.dtype)


def dynamic_quantize(call: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def step(low: Value, high: Value) -> Value:
        span = apply("max", high, 0) - apply("min", low, 0)
        return where(span.equals(0), 1, apply("div_exact", span, 255))

    def origin(low: Value, scale: Value) -> Value:
        return apply("round", apply("clip", apply("div_exact", -low, scale), 0, 255)).cast(np.uint8)

    low, high = (reshape(end(x, range(x.rank)), ()) for end in (reductions.smallest, reductions.largest))
    scale = elementwise(step, low, high)
    zero = elementwise(origin, low, scale)
    return quantize(call, x, scale, zero), scale, zero


def _by_row(parameter: Tensor) -> Tensor:
    return (
        reshape(parameter, (parameter.size, 1))
        if parameter.rank == 1 and parameter.size > 1
        else _by_column(parameter)
    )


def _by_column(parameter: Tensor) -> Tensor:
    return reshape(parameter, ()) if parameter.size == 1 else parameter


def integer_matmul(
    call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero, b_zero, depth = a_zero and _by_row(a_zero), b_zero and _by_column(b_zero), a.shape[-1]
    length = next((size for size in range(256, 63, -1) if depth % size == 0), 256)
    parts = -(-depth // length)
    if all(_is_bytes(each) and each.rank > 1 and each.size for each in (a, b)):
        results = math.prod(broadcast_shapes(a.shape[:-2], b.shape[:-2])) * a.shape[-2] * b.shape[-1]
        # Software is faster with exact float32 sums, as long as it has room for them.
        if not call.target.capabilities.software or (parts > 1 and parts * results > _MOST_PARTIAL_SUMS):
            return packed_matmul(a, b, a_zero, b_zero)
    left, right = centred(a, a_zero), centred(b, b_zero)
    if depth <= _EXACT_TERMS:
        return cast(layers.matmul(left, right), INT32)
    if min(a.rank, b.rank) < 2:
        return layers.matmul(cast(left, INT32), cast(right, INT32))

    def rows(i: Indices) -> Value:
        at = i[-3] * length + i[-1]
        return where(at.within(depth), left[(*i[:-3], i[-2], at)], 0)

    def columns(i: Indices) -> Value:
        at = i[-3] * length + i[-2]
        return where(at.within(depth), right[(*i[:-3], at, i[-1])], 0)

    partial = layers.matmul(
        compute((*a.shape[:-2], parts, a.shape[-2], length), rows),
        compute((*b.shape[:-2], parts, length, b.shape[-1]), columns),
    )
    return reshape(
        reduce_axes(cast(partial, INT32), [-3], "add", 0), replace(partial.shape, partial.rank - 3)
    )


def integer_convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    x_zero = x_zero and reshape(x_zero, ())
    features, channels, *kernel = weights.shape
    most = min(_EXACT_TERMS // math.prod(kernel), channels)
    depth = next((count for count in range(most, 0, -1) if channels % count == 0), 0)
    # A depthwise convolution has only one byte for each word.
    prefers_floats = call.target.capabilities.software or (channels == 1 and features == group)
    if not (prefers_floats and depth) or (
        depth < channels and x.size // depth * features > _MOST_PARTIAL_SUMS
    ):
        walks = convolution_windows(x, weights, group=group, **attributes)
        return packed_convolution(x, weights, x_zero, weights_zero, walks, group)
    image = centred(x, x_zero)
    filters = centred(weights, weights_zero and along(weights_zero, 0, weights.rank))
    # Each run of channels that is short enough to add up exactly becomes a group of its own.
    parts, each = channels // depth, features // group
    split = transpose(reshape(filters, (group, each, parts, depth * math.prod(kernel))), (0, 2, 1, 3))
    split = reshape(split, (parts * features, depth, *kernel))
    partial = cast(convolution(call, image, split, group=group * parts, **attributes), INT32)
    batch, _, *sizes = partial.shape
    sums = reduce_axes(reshape(partial, (batch, group, parts, each, *sizes)), [2], "add", 0)
    return reshape(sums, (batch, features, *sizes))


def _requantize(sums: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    factor = elementwise(lambda a, b, c: apply("div_exact", a * b, c), *map(real, (a_scale, b_scale, scale)))
    return elementwise(
        lambda total, by, origin: _saturate(total.cast(FLOAT32) * by, origin), sums, factor, zero
    )


def quantized_matmul(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if any(map(is_float, (a, b, zero))):
        raise Refusal("it is not implemented for 8-bit floats")
    sums = integer_matmul(call, a, b, a_zero, b_zero)
    return _requantize(sums, _by_row(a_scale), _by_column(b_scale), _by_row(scale), _by_row(zero))


def quantized_convolution(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = integer_convolution(call, x, weights, x_zero, weights_zero, **attributes)
    parameters = (along(each, 1, x.rank) for each in (x_scale, weights_scale, scale, zero))
    return _requantize(biased(sums, bias and along(bias, 1, x.rank)), *parameters)
