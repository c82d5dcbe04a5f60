"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.node import Refusal, Value, apply, where
from trivium.providers.wgpu.ir.tensor import Constant, Indices, Tensor, cast, elementwise, reduce, reshape
from trivium.providers.wgpu.operators import reductions
from trivium.providers.wgpu.operators.call import (
    Call,
    along,
    axes_of,
    axis_of,
    choose,
    dtype_of,
    real,
    replace,
)
from trivium.providers.wgpu.operators.movement import flatten
from trivium.providers.wgpu.operators.products import biased


def softmax(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
    rows, axis = real(x), axis_of((-1 if call.opset >= 13 else 1) if axis is None else axis, x.rank)
    if call.opset < 13 and axis != x.rank - 1:
        rows, axis = flatten(call, rows, axis=axis), 1
    if call.op_type == "Softmax":
        result = layers.softmax(rows, axis)
    else:
        shifted = elementwise(lambda value, top: value - top, rows, reductions.largest(rows, [axis]))
        powers = elementwise(lambda value: apply("exp", value), shifted)
        logs = reductions.log_of_powers(reductions.total(powers, [axis]))
        result = elementwise(lambda value, log: value - log, shifted, logs)
    return cast(reshape(result, x.shape), x.dtype)


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return biased(elementwise(lambda value, factor: value * factor, x, real(scale)), bias)


def _stash(code: int) -> np.dtype:
    if dtype_of(code) == np.float64:
        raise Refusal("its stash_type asks for float64 arithmetic, which WGSL lacks")
    return dtype_of(code)


def layer_normalization(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    standard, centre, factor = layers.standardize(real(x), range(axis_of(axis, x.rank), x.rank), epsilon)
    stash = _stash(stash_type)
    return cast(affine(standard, scale, bias), x.dtype), cast(centre, stash), cast(factor, stash)


def rms_normalization(
    call: Call, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide = real(x)
    power = layers.mean(elementwise(lambda value: value * value, wide), range(axis_of(axis, x.rank), x.rank))
    factor = elementwise(lambda value: 1 / apply("sqrt", value + epsilon), power)
    return cast(affine(affine(wide, factor, None), scale, None), scale.dtype), cast(
        factor, _stash(stash_type)
    )


def instance_normalization(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    standard = layers.standardize(real(x), range(2, x.rank), epsilon)[0]
    return cast(affine(standard, along(scale, 1, x.rank), along(bias, 1, x.rank)), x.dtype)


def group_normalization(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    _stash(stash_type)
    groups = reshape(real(x), replace(x.shape, 1, num_groups, x.shape[1] // num_groups))
    standard = layers.standardize(groups, range(2, groups.rank), epsilon)[0]
    # Before opset 21 there is a scale for each group, and since then one for each channel.
    shape = (num_groups, scale.size // num_groups, *[1] * (x.rank - 2))
    return cast(reshape(affine(standard, reshape(scale, shape), reshape(bias, shape)), x.shape), x.dtype)


def batch_normalization(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> Sequence[Tensor]:
    if not spatial or (call.opset < 7 and not is_test) or (call.opset < 14 and call.wants(1)):
        raise Refusal("this form of it, from before opset 14, is not implemented")
    wide, running = real(x), []
    centre, spread = real(mean), real(variance)
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centre = layers.mean(wide, axes)
        spread = layers.mean(
            elementwise(lambda value, middle: (value - middle) * (value - middle), wide, centre), axes
        )
        running = [
            cast(
                elementwise(
                    lambda a, b: a * momentum + b * (1 - momentum), real(old), reshape(new, old.shape)
                ),
                old.dtype,
            )
            for old, new in ((mean, centre), (variance, spread))
        ]
    if isinstance(scale, Constant) and isinstance(variance, Constant) and not training_mode:
        with np.errstate(all="ignore"):
            factors = scale.array.astype(np.float64) / np.sqrt(variance.array.astype(np.float64) + epsilon)
            factor = Constant(factors.astype(np.float32))
    else:
        factor = elementwise(
            lambda a, b: a / apply("sqrt", b + epsilon), real(scale), reshape(spread, scale.shape)
        )
    channel = min(1, x.rank - 1)
    centred = elementwise(lambda value, middle: value - middle, wide, along(centre, channel, x.rank))
    result = affine(centred, along(factor, channel, x.rank), along(bias, channel, x.rank))
    return [cast(result, x.dtype), *running]


def mean_variance_normalization(
    call: Call, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide, axes = real(x), axes_of(axes, x.rank) or range(x.rank)
    centred = elementwise(lambda value, middle: value - middle, wide, layers.mean(wide, axes))
    spread = layers.mean(elementwise(lambda value: value * value, centred), axes)
    return cast(elementwise(lambda a, b: a / (apply("sqrt", b) + epsilon), centred, spread), x.dtype)


def lp_normalization(call: Call, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = real(x)
    norms = choose({1: reductions.l1_norm, 2: reductions.l2_norm}, p, "p")(wide, [axis_of(axis, x.rank)])
    return cast(elementwise(lambda value, norm: where(norm.equals(0), 0, value / norm), wide, norms), x.dtype)


def local_response_normalization(
    call: Call, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = real(x)

    def square(i: Indices, r: Indices) -> Value:
        channel = i[1] + r[0] - (size - 1) // 2
        value = where(channel.within(x.shape[1]), wide[replace(i, 1, channel)], 0)
        return value * value

    powers = reduce(x.shape, [size], "add", 0, square)
    return cast(
        elementwise(lambda a, b: a * apply("pow", bias + alpha / size * b, -beta), wide, powers), x.dtype
    )
