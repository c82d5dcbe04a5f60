"""The layers that take a network's time, written in the forms that the tuned kernels recognise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trivium.providers.wgpu.ir.node import FLOAT32, Value, all_of, apply, where
from trivium.providers.wgpu.ir.sizes import broadcast_shapes
from trivium.providers.wgpu.ir.tensor import (
    Computed,
    Indices,
    Tensor,
    broadcast_load,
    cast,
    elementwise,
    reduce,
    reduce_axes,
    reshape,
)


def widen(tensor: Tensor) -> Tensor:
    """Sums of float16 are taken in float32."""
    return cast(tensor, FLOAT32) if tensor.dtype == np.float16 else tensor


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """numpy's `matmul`. float16 gives float32, so that a bias can be added before rounding."""
    a = widen(left if left.rank > 1 else reshape(left, (1, *left.shape)))
    b = widen(right if right.rank > 1 else reshape(right, (*right.shape, 1)))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def term(i: Indices, k: Indices) -> Value:
        return broadcast_load(a, (*i[:-1], *k)) * broadcast_load(b, (*i[:-2], *k, i[-1]))

    product = reduce((*batch, a.shape[-2], b.shape[-1]), a.shape[-1:], "add", 0, term)
    return reshape(product, (*batch, *left.shape[-2:-1], *(right.shape[-1:] if right.rank > 1 else ())))


def convolve(
    image: Tensor,
    weights: Tensor,
    sizes: Sequence[int],
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """ONNX's `Conv` without its bias, in any number of dimensions. float16 gives float32.

    `sizes` are the output's spatial sizes, and `pads` the padding before each spatial axis.
    """
    image, weights = widen(image), widen(weights)
    filters, channels = weights.shape[0] // groups, weights.shape[1]

    def term(i: Indices, r: Indices) -> Value:
        batch, group, feature, *position = i
        *tap, channel = r
        steps = zip(position, strides, tap, dilations, pads, strict=True)
        place = [at * stride + offset * dilation - pad for at, stride, offset, dilation, pad in steps]
        inside = all_of(at.within(size) for at, size in zip(place, image.shape[2:], strict=True))
        pixel = where(inside, image[(batch, group * channels + channel, *place)], 0)
        return pixel * weights[(group * filters + feature, channel, *tap)]

    # Channels run innermost, so that the test for padding is made once a tap.
    result = reduce((image.shape[0], groups, filters, *sizes), (*weights.shape[2:], channels), "add", 0, term)
    return reshape(result, (image.shape[0], weights.shape[0], *sizes))


def softmax(scores: Tensor, axis: int) -> Tensor:
    """Between two matmuls, this may become an attention kernel. float16 gives float32."""
    scores = widen(scores)
    peak = reduce_axes(scores, [axis], "max", -np.inf)
    powers = elementwise(lambda x, top: apply("exp", x - top), scores, peak)
    scale = elementwise(lambda total: 1 / total, reduce_axes(powers, [axis], "add", 0))
    result = elementwise(lambda power, factor: power * factor, powers, scale)
    assert isinstance(result, Computed)
    result.softmax_of = (scores, axis % scores.rank)
    return result


def mean(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean over axes, which stay with size 1. float16 gives float32."""
    count = math.prod(tensor.shape[axis] for axis in axes)
    return elementwise(lambda total: total / count, reduce_axes(widen(tensor), axes, "add", 0))


def standardize(tensor: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`(x - mean) / deviation` over axes, the mean, and `1 / deviation`. float16 gives float32."""
    tensor = widen(tensor)
    centre = mean(tensor, axes)
    centred = elementwise(lambda x, middle: x - middle, tensor, centre)
    variance = mean(elementwise(lambda x: x * x, centred), axes)
    scale = elementwise(lambda spread: 1 / apply("sqrt", spread + epsilon), variance)
    return elementwise(lambda x, factor: x * factor, centred, scale), centre, scale
