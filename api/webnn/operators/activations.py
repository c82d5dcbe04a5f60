"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.emitter import Emitter, Value
from trivium.webnn.operators.arithmetic import unary


class Activations(Recorder[T]):
    """Coefficients are rounded to the input's data type."""

    def clamp(
        self, input: T, *, min_value: float | None = None, max_value: float | None = None, label: str = ""
    ) -> T:
        """Keep each element between the bounds. A bound that is left out does not apply."""
        call = Call(self, "clamp", label, input=input)

        def bound(name: str, value: float | None, default: float) -> np.ndarray:
            number = call.number(name, default if value is None else value, input.data_type)
            return np.array(default, number.dtype) if np.isnan(number) else number

        # Both are always given, since ONNX's default bounds would turn infinities into finite numbers.
        low, high = bound("min_value", min_value, -math.inf), bound("max_value", max_value, math.inf)
        if low > high:
            call.fail(f"min_value, {min_value}, is above max_value, {max_value}")
        return call.elementwise(input.data_type, _clamp, low=low, high=high)

    def elu(self, input: T, *, alpha: float = 1.0, label: str = "") -> T:
        """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
        return unary(self, "elu", "Elu", input, label, alpha=alpha)

    def gelu(self, input: T, *, label: str = "") -> T:
        """`x` times the standard normal distribution function of `x`, without the tanh approximation."""
        return unary(self, "gelu", "Gelu", input, label)

    def hard_sigmoid(self, input: T, *, alpha: float = 0.2, beta: float = 0.5, label: str = "") -> T:
        """`alpha * x + beta`, kept between 0 and 1."""
        return unary(self, "hard_sigmoid", "HardSigmoid", input, label, alpha=alpha, beta=beta)

    def hard_swish(self, input: T, *, label: str = "") -> T:
        """`x * clamp(x + 3, 0, 6) / 6`."""
        return unary(self, "hard_swish", "HardSwish", input, label)

    def leaky_relu(self, input: T, *, alpha: float = 0.01, label: str = "") -> T:
        """`x` where it is positive, else `alpha * x`."""
        return unary(self, "leaky_relu", "LeakyRelu", input, label, alpha=alpha)

    def sigmoid(self, input: T, *, label: str = "") -> T:
        """The logistic function, `1 / (1 + exp(-x))`."""
        return Call(self, "sigmoid", label, input=input).elementwise(input.data_type, _sigmoid)

    def softplus(self, input: T, *, label: str = "") -> T:
        """`log(1 + exp(x))`."""
        return unary(self, "softplus", "Softplus", input, label)

    def softsign(self, input: T, *, label: str = "") -> T:
        """`x / (1 + abs(x))`."""
        return unary(self, "softsign", "Softsign", input, label)

    def tanh(self, input: T, *, label: str = "") -> T:
        """The hyperbolic tangent."""
        return unary(self, "tanh", "Tanh", input, label)

    def linear(self, input: T, *, alpha: float = 1.0, beta: float = 0.0, label: str = "") -> T:
        """`alpha * x + beta`."""
        call = Call(self, "linear", label, input=input)
        alpha, beta = call.finite("alpha", alpha, input.data_type), call.finite("beta", beta, input.data_type)
        return call.elementwise(input.data_type, _linear, alpha=alpha, beta=beta)

    def prelu(self, input: T, slope: T, *, label: str = "") -> T:
        """`x` where it is positive, else `slope * x`. The two broadcast together."""
        return Call(self, "prelu", label, input=input, slope=slope).elementwise(input.data_type, _prelu)

    def relu(self, input: T, *, label: str = "") -> T:
        """`max(x, 0)`."""
        return Call(self, "relu", label, input=input).elementwise(input.data_type, _relu)

    def softmax(self, input: T, axis: int, *, label: str = "") -> T:
        """`exp(x)`, scaled to sum to 1 along `axis`."""
        call = Call(self, "softmax", label, input=input)
        return call.result(input.shape, input.data_type, _softmax, axis=call.axis(axis, len(input.shape)))


def _clamp(emit: Emitter, x: Value, low: np.ndarray, high: np.ndarray) -> Value:
    return emit.node("Clip", x, low, high)


def _linear(emit: Emitter, x: Value, alpha: float, beta: float) -> Value:
    if beta == 0:
        return emit.node("Mul", x, alpha)
    if alpha == 1:
        return emit.node("Add", x, beta)
    # A product rounded to float16 would lose what the sum then cancels down to.
    wide = emit.cast(x, np.float32)
    return emit.cast(emit.node("Add", emit.node("Mul", wide, alpha), beta), x.dtype)


def _prelu(emit: Emitter, x: Value, slope: Value) -> Value:
    if x.dtype.kind == "f":
        return emit.node("PRelu", emit.expand(x, np.broadcast_shapes(x.shape, slope.shape)), slope)
    return emit.where(emit.node("Less", x, 0, dtype=bool), emit.broadcast("Mul", x, slope), x)


def _relu(emit: Emitter, x: Value) -> Value:
    return emit.node("Max", x, 0) if x.dtype == np.int64 else emit.node("Relu", x)


def _sigmoid(emit: Emitter, x: Value) -> Value:
    if x.dtype == np.float16:
        return emit.node("Sigmoid", x)
    # onnxruntime's Sigmoid is right to about 1e-7, which leaves small float32 results with too few digits.
    y = emit.node("Reciprocal", emit.node("Add", emit.node("Exp", emit.node("Neg", x)), 1))
    emit.sigmoids[y] = x
    return y


def _softmax(emit: Emitter, x: Value, axis: int) -> Value:
    return emit.node("Softmax", x, axis=axis)
