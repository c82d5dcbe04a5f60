"""Arithmetic, one element at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import DataType
from trivium.webnn.emitter import Emitter, Value


class Arithmetic(Recorder[T]):
    """Operators of two operands broadcast them together, as numpy does."""

    def add(self, a: T, b: T, *, label: str = "") -> T:
        """`a + b`."""
        return self._binary("add", "Add", a, b, label)

    def sub(self, a: T, b: T, *, label: str = "") -> T:
        """`a - b`."""
        return self._binary("sub", "Sub", a, b, label)

    def mul(self, a: T, b: T, *, label: str = "") -> T:
        """`a * b`."""
        return Call(self, "mul", label, a=a, b=b).elementwise(a.data_type, _multiply)

    def div(self, a: T, b: T, *, label: str = "") -> T:
        """`a / b`. An integer quotient is rounded toward zero."""
        return self._binary("div", "Div", a, b, label)

    def max(self, a: T, b: T, *, label: str = "") -> T:
        """The larger of `a` and `b` at each position."""
        return self._binary("max", "Max", a, b, label)

    def min(self, a: T, b: T, *, label: str = "") -> T:
        """The smaller of `a` and `b` at each position."""
        return self._binary("min", "Min", a, b, label)

    def pow(self, a: T, b: T, *, label: str = "") -> T:
        """`a` to the power `b`."""
        return Call(self, "pow", label, a=a, b=b).elementwise(a.data_type, _power)

    def abs(self, input: T, *, label: str = "") -> T:
        """The magnitude of each element."""
        return unary(self, "abs", "Abs", input, label)

    def ceil(self, input: T, *, label: str = "") -> T:
        """Round up to a whole number."""
        return unary(self, "ceil", "Ceil", input, label)

    def cos(self, input: T, *, label: str = "") -> T:
        """The cosine of angles in radians."""
        return unary(self, "cos", "Cos", input, label)

    def erf(self, input: T, *, label: str = "") -> T:
        """The Gauss error function."""
        return unary(self, "erf", "Erf", input, label)

    def exp(self, input: T, *, label: str = "") -> T:
        """e to the power of each element."""
        return unary(self, "exp", "Exp", input, label)

    def floor(self, input: T, *, label: str = "") -> T:
        """Round down to a whole number."""
        return unary(self, "floor", "Floor", input, label)

    def identity(self, input: T, *, label: str = "") -> T:
        """The same values. Use it to make an input or a constant an output."""
        return unary(self, "identity", "Identity", input, label)

    def log(self, input: T, *, label: str = "") -> T:
        """The logarithm to base e."""
        return unary(self, "log", "Log", input, label)

    def neg(self, input: T, *, label: str = "") -> T:
        """`-input`."""
        return unary(self, "neg", "Neg", input, label)

    def reciprocal(self, input: T, *, label: str = "") -> T:
        """`1 / input`."""
        return unary(self, "reciprocal", "Reciprocal", input, label)

    def round_even(self, input: T, *, label: str = "") -> T:
        """Round to the nearest whole number, and a half to the even one."""
        return unary(self, "round_even", "Round", input, label)

    def sign(self, input: T, *, label: str = "") -> T:
        """-1 for a negative element, 1 for a positive one, else 0."""
        return unary(self, "sign", "Sign", input, label)

    def sin(self, input: T, *, label: str = "") -> T:
        """The sine of angles in radians."""
        return unary(self, "sin", "Sin", input, label)

    def sqrt(self, input: T, *, label: str = "") -> T:
        """The square root."""
        return unary(self, "sqrt", "Sqrt", input, label)

    def tan(self, input: T, *, label: str = "") -> T:
        """The tangent of angles in radians."""
        return unary(self, "tan", "Tan", input, label)

    def cast(self, input: T, data_type: DataType, *, label: str = "") -> T:
        """Convert to another type. Floats lose their fraction; integers that do not fit wrap around."""
        call = Call(self, "cast", label, input=input)
        target = call.data_type("data_type", data_type)
        return call.elementwise(target, Emitter.cast, dtype=target)

    def _binary(self, operator: str, op_type: str, a: T, b: T, label: str) -> T:
        return Call(self, operator, label, a=a, b=b).elementwise(a.data_type, _broadcast, op_type=op_type)


def unary(
    recorder: Recorder[T], operator: str, op_type: str, input: T, label: str, **coefficients: float
) -> T:
    """An operator that is one ONNX node with numbers as attributes."""
    call = Call(recorder, operator, label, input=input)
    attributes = {name: call.finite(name, value, input.data_type) for name, value in coefficients.items()}
    return call.elementwise(input.data_type, _single, op_type=op_type, **attributes)


def _single(emit: Emitter, x: Value, op_type: str, **attributes: Any) -> Value:
    return emit.node(op_type, x, **attributes)


def _broadcast(emit: Emitter, a: Value, b: Value, op_type: str) -> Value:
    return emit.broadcast(op_type, a, b)


def _multiply(emit: Emitter, a: Value, b: Value) -> Value:
    for x, gate in ((a, b), (b, a)):
        if emit.sigmoids.get(gate) is x:  # SiLU, which engines fuse only in this spelling.
            return emit.node("Mul", x, emit.node("Sigmoid", x))
    return emit.broadcast("Mul", a, b)


def _power(emit: Emitter, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f" or a.dtype == np.int32:
        return emit.broadcast("Pow", a, b)
    wide = np.int32 if a.dtype.itemsize == 1 else np.int64
    base, exponent = emit.cast(a, wide), emit.cast(b, wide)
    power = emit.broadcast("Pow", base, exponent)
    if a.dtype.itemsize < 8:
        return emit.cast(power, a.dtype)
    # Engines raise integers in float64, which holds the square root of any 64-bit result exactly.
    half = emit.node("Div", b, 2)
    root = emit.cast(emit.broadcast("Pow", base, emit.cast(half, wide)), a.dtype)
    odd = emit.node("Greater", b, emit.node("Mul", half, 2), dtype=bool)
    exact = emit.broadcast("Mul", emit.node("Mul", root, root), emit.where(odd, a, 1))
    return exact if a.dtype.kind == "u" else emit.where(emit.node("Less", b, 0, dtype=bool), power, exact)
