"""Elementwise operators: arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from trivium.providers.wgpu import scalars, storage
from trivium.providers.wgpu.ir.node import BOOL, UINT32, Refusal, Value, apply, constant, where
from trivium.providers.wgpu.ir.tensor import Constant, Tensor, cast, elementwise, full, reshape
from trivium.providers.wgpu.operators.call import (
    Call,
    Lowering,
    choose,
    dtype_of,
    extreme,
    is_float,
    known,
    pointwise,
    real,
    stored,
    widen,
)

_DECIDING = {
    "Floor",
    "Ceil",
    "Round",
    "Cast",
    "Mod",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
}
"""Operators whose result can turn on the last bit of a quotient, which GPUs do not round correctly."""


def scalar(function: str) -> Lowering:
    """The lowering of an operator that is one scalar function."""

    def lowering(call: Call, *tensors: Tensor) -> Tensor:
        dtype = scalars.result_type(function, [tensors[0].dtype])
        wide = scalars.result_type(function, [widen(tensors[0]).dtype])
        result = elementwise(lambda *x: apply(function, *x, dtype=wide), *map(widen, tensors))
        return cast(result, dtype)

    return lowering


def variadic(function: str) -> Lowering:
    return lambda call, *tensors: cast(_join(function, tensors), tensors[0].dtype)


def _join(function: str, tensors: tuple[Tensor, ...]) -> Tensor:
    # In pairs, so that fusion can cut a long sum where the bindings run out.
    return functools.reduce(
        functools.partial(elementwise, functools.partial(apply, function)), map(widen, tensors)
    )


def mean(call: Call, *tensors: Tensor) -> Tensor:
    return cast(elementwise(lambda total: total / len(tensors), _join("add", tensors)), tensors[0].dtype)


def binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    """A function that loops is kept out of other kernels' loops, whose steps some drivers count."""
    result = pointwise(functools.partial(apply, function), a, b)
    return stored(result) if scalars.loops(function, a.dtype) else result


def divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    readers = call.model.readers.get(call.operation.outputs[0], ())
    exact = is_float(a) and any(reader.op_type in _DECIDING for reader in readers)
    return binary("div_exact" if exact else "div", a, b)


def modulo(call: Call, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return binary("fmod" if fmod else "mod", a, b)


def shift(call: Call, a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    function = choose({"LEFT": "shift_left", "RIGHT": "shift_right"}, direction, "direction")
    return elementwise(functools.partial(apply, function), a, b)


def power(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, Constant) and exponent.size == 1:
        number = float(exponent.array.ravel()[0])
        if number in (1, 2, 3, 4):
            return pointwise(lambda x, _: math.prod([x] * (int(number) - 1), start=x), base, exponent)
        if number.is_integer() and abs(number) < 2**31 and not is_float(base):
            exponent = full(exponent.shape, int(number), np.int64)
    if is_float(base):
        return pointwise(lambda x, y: apply("pow", x, y.cast(x.dtype)), base, exponent)
    if is_float(exponent):
        raise Refusal(f"a float power of {base.dtype.name} would have to round through float32")
    wide = base.dtype if base.dtype == exponent.dtype else np.int64
    return cast(binary("pow", cast(base, wide), cast(exponent, wide)), base.dtype)


def clip(
    call: Call, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    wide = widen(x).dtype

    def bound(given: Tensor | float | None, highest: bool) -> Tensor:
        if isinstance(given, Tensor):
            return reshape(given, ())
        if given is None and is_float(x):
            # An absent bound is the type's largest finite number, so it clips an infinity too.
            largest = float(
                ml_dtypes.finfo(x.dtype).max if x.dtype.itemsize < 4 else np.finfo(np.float32).max
            )
            given = largest if highest else -largest
        return full((), extreme(wide, highest) if given is None else given, wide)

    return pointwise(functools.partial(apply, "clip"), x, bound(min, False), bound(max, True))


def select(call: Call, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return elementwise(where, condition, chosen, otherwise)


def is_infinite(call: Call, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def test(x: Value) -> Value:
        wanted = where(x < 0, constant(detect_negative, BOOL), constant(detect_positive, BOOL))
        return apply("is_inf", x, dtype=BOOL) & wanted

    return elementwise(test, real(x))


def _clamped(x: Value) -> Value:
    return apply("clip", x, 0, 1)


ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, Any]]] = {
    "Relu": (lambda x: apply("relu", x), {}),
    "Sigmoid": (lambda x: apply("sigmoid", x), {}),
    "Tanh": (lambda x: apply("tanh", x), {}),
    "Softplus": (lambda x: apply("softplus", x), {}),
    "Softsign": (lambda x: x / (1 + apply("abs", x)), {}),
    "Mish": (lambda x: x * apply("tanh", apply("softplus", x)), {}),
    "HardSwish": (lambda x: x * _clamped((x + 3) * (1 / 6)), {}),
    "HardSigmoid": (lambda x, alpha, beta: _clamped(alpha * x + beta), {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": (lambda x, alpha: where(x < 0, x * alpha, x), {"alpha": 0.01}),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1.0}),
    "Elu": (lambda x, alpha: where(x < 0, alpha * apply("expm1", x), x), {"alpha": 1.0}),
    "Celu": (lambda x, alpha: where(x < 0, alpha * apply("expm1", x / alpha), x), {"alpha": 1.0}),
    "Selu": (
        lambda x, alpha, gamma: gamma * where(x < 0, alpha * apply("expm1", x), x),
        {"alpha": 1.6732632, "gamma": 1.050701},
    ),
    "Swish": (lambda x, alpha: x * apply("sigmoid", x * alpha), {"alpha": 1.0}),
    "Gelu": (
        lambda x, approximate: apply(
            choose({"none": "gelu", "tanh": "gelu_tanh"}, approximate, "approximate"), x
        ),
        {"approximate": "none"},
    ),
    "Shrink": (
        lambda x, bias, lambd: where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)),
        {"bias": 0.0, "lambd": 0.5},
    ),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "ScaledTanh": (lambda x, alpha, beta: alpha * apply("tanh", beta * x), {"alpha": 1.0, "beta": 1.0}),
}
"""Each formula, and its parameters in order with their defaults."""


def activation(call: Call, x: Tensor, **attributes: Any) -> Tensor:
    formula, defaults = ACTIVATIONS[call.op_type]
    if unknown := sorted(attributes.keys() - defaults.keys()):
        raise Refusal(f"its attribute {unknown[0]!r} is not implemented")
    source = x if call.op_type == "Relu" else real(x)
    return cast(pointwise(functools.partial(formula, **defaults | attributes), source), x.dtype)


def parametric_relu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    if call.opset < 7 and slope.size > 1:
        raise Refusal("before opset 7 its slope does not broadcast as in numpy")
    return pointwise(lambda x, slope: where(x < 0, x * slope, x), x, slope)


def dropout(
    call: Call, x: Tensor, ratio: Tensor | float = 0.5, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    training = call.opset < 7 or (training_mode is not None and known(training_mode, "training_mode").any())
    if training and known(ratio, "ratio").any():
        raise Refusal("in training mode it draws random numbers")
    return x, full(x.shape, 1, BOOL if call.opset >= 10 else x.dtype)


def convert(x: Value, dtype: np.dtype[Any], saturate: bool) -> Value:
    """`Cast` of one value. Only 8-bit floats can saturate."""
    if saturate and dtype.name.startswith("float8") and x.dtype != dtype:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = apply("clip", x.cast(np.float32), -largest, largest)
    return x.cast(dtype)


def cast_to(call: Call, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast_like(call, x, Tensor((), dtype_of(to)), saturate=saturate)


def cast_like(call: Call, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.dtype == like.dtype:
        return x
    if np.float64 in (x.dtype, like.dtype):
        raise Refusal("WGSL has no float64 arithmetic")
    return elementwise(lambda value: convert(value, like.dtype, bool(saturate)), x)


def bit_cast(call: Call, x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if storage.register(dtype) == storage.register(x.dtype) == "vec2<u32>":
        return elementwise(lambda value: apply("decode", value, constant(0, dtype), dtype=dtype), x)
    return elementwise(
        lambda value: apply("decode", apply("encode", value, dtype=UINT32), constant(0, dtype), dtype=dtype),
        x,
    )
