"""Batch, instance and layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import Shape
from trivium.webnn.emitter import Emitter, Value, inverse
from trivium.webnn.operators.convolution import LAYOUTS, Layout


class Normalization(Recorder[T]):
    """Each computes `(x - mean) / sqrt(variance + epsilon) * scale + bias`."""

    def batch_normalization(
        self,
        input: T,
        mean: T,
        variance: T,
        *,
        scale: T | None = None,
        bias: T | None = None,
        axis: int = 1,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> T:
        """Normalise with given statistics. They, `scale` and `bias` have one value for each of `axis`."""
        call = Call(
            self,
            "batch_normalization",
            label,
            input=input,
            scale=scale,
            bias=bias,
            mean=mean,
            variance=variance,
        )
        axis = call.axis(axis, len(input.shape))
        size = [input.shape[axis]]
        call.shapes(mean=size, variance=size, scale=size, bias=size)
        epsilon = call.finite("epsilon", epsilon, input.data_type)
        return call.result(input.shape, input.data_type, _by_statistics, axis=axis, epsilon=epsilon)

    def instance_normalization(
        self,
        input: T,
        *,
        scale: T | None = None,
        bias: T | None = None,
        epsilon: float = 1e-5,
        layout: Layout = "nchw",
        label: str = "",
    ) -> T:
        """Normalise each channel of each image on its own. `scale` and `bias` have one value a channel."""
        call = Call(self, "instance_normalization", label, input=input, scale=scale, bias=bias)
        axis = call.choice("layout", layout, LAYOUTS).index("c")
        call.shapes(scale=[input.shape[axis]], bias=[input.shape[axis]])
        epsilon = call.finite("epsilon", epsilon, input.data_type)
        return call.result(
            input.shape,
            input.data_type,
            _by_channel,
            op_type="InstanceNormalization",
            axis=axis,
            epsilon=epsilon,
        )

    def layer_normalization(
        self,
        input: T,
        *,
        scale: T | None = None,
        bias: T | None = None,
        axes: Sequence[int] | None = None,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> T:
        """Normalise over `axes`, by default all but the first. `scale` and `bias` have those axes."""
        call = Call(self, "layer_normalization", label, input=input, scale=scale, bias=bias)
        rank = len(input.shape)
        axes = tuple(range(1, rank)) if axes is None else call.axes(axes, rank)
        sizes = [input.shape[axis] for axis in axes]
        call.shapes(scale=sizes, bias=sizes)
        epsilon = call.finite("epsilon", epsilon, input.data_type)
        return call.result(input.shape, input.data_type, _by_layer, axes=axes, epsilon=epsilon)


def _by_statistics(
    emit: Emitter,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    axis: int,
    epsilon: float,
) -> Value:
    if x.dtype == np.float16:
        return _by_channel(
            emit, x, scale, bias, mean, variance, op_type="BatchNormalization", axis=axis, epsilon=epsilon
        )
    # Engines merge BatchNormalization's mean into its bias, which costs float32 its last digits near the
    # mean. They fold these three steps into a preceding convolution just as well.
    x, order = x.transposed_from() or (x, range(x.rank))
    shape = mean.shape + (1,) * (x.rank - 1 - order[axis])
    deviation = emit.node("Sqrt", emit.node("Add", variance, epsilon))
    factor = emit.node("Div", scale, deviation) if scale else emit.node("Reciprocal", deviation)
    y = emit.node("Add", x, emit.reshape(emit.node("Neg", mean), shape))
    y = emit.node("Mul", y, emit.reshape(factor, shape))
    return emit.transpose(emit.node("Add", y, emit.reshape(bias, shape)) if bias else y, order)


def _by_channel(
    emit: Emitter,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    *statistics: Value,
    op_type: str,
    axis: int,
    epsilon: float,
) -> Value:
    size = x.shape[axis]
    parameters = (scale or np.ones(size, x.dtype), bias or np.zeros(size, x.dtype), *statistics)
    if x.rank == 1:
        y = emit.node(op_type, emit.reshape(x, (1, size)), *parameters, epsilon=epsilon)
        return emit.reshape(y, x.shape)
    order = [other for other in range(x.rank) if other != axis]
    order.insert(1, axis)
    y = emit.node(op_type, emit.transpose(x, order), *parameters, epsilon=epsilon)
    return emit.transpose(y, inverse(order))


def _by_layer(
    emit: Emitter, x: Value, scale: Value | None, bias: Value | None, axes: Shape, epsilon: float
) -> Value:
    if not axes:
        scale, bias = scale and emit.reshape(scale, [1]), bias and emit.reshape(bias, [1])
        y = _by_layer(emit, emit.reshape(x, (*x.shape, 1)), scale, bias, (x.rank,), epsilon)
        return emit.reshape(y, x.shape)
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    first = x.rank - len(axes)
    x = emit.transpose(x, order)
    factor = scale or np.ones(x.shape[first:], x.dtype)
    y = emit.node("LayerNormalization", x, factor, bias, axis=first, epsilon=epsilon)
    return emit.transpose(y, inverse(order))
