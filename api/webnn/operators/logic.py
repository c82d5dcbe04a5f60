"""Comparisons, logic and selection."""

from __future__ import annotations

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.emitter import Emitter, Value


class Logic(Recorder[T]):
    """Truth is uint8: results are 0 or 1, and any operand other than 0 counts as true."""

    def equal(self, a: T, b: T, *, label: str = "") -> T:
        """1 where `a == b`."""
        return Call(self, "equal", label, a=a, b=b).elementwise("uint8", _test, op_type="Equal")

    def not_equal(self, a: T, b: T, *, label: str = "") -> T:
        """1 where `a != b`, which holds wherever either is NaN."""
        return Call(self, "not_equal", label, a=a, b=b).elementwise("uint8", _differ)

    def greater(self, a: T, b: T, *, label: str = "") -> T:
        """1 where `a > b`."""
        return Call(self, "greater", label, a=a, b=b).elementwise("uint8", _test, op_type="Greater")

    def greater_or_equal(self, a: T, b: T, *, label: str = "") -> T:
        """1 where `a >= b`."""
        return Call(self, "greater_or_equal", label, a=a, b=b).elementwise(
            "uint8", _test, op_type="GreaterOrEqual"
        )

    def lesser(self, a: T, b: T, *, label: str = "") -> T:
        """1 where `a < b`."""
        return Call(self, "lesser", label, a=a, b=b).elementwise("uint8", _test, op_type="Less")

    def lesser_or_equal(self, a: T, b: T, *, label: str = "") -> T:
        """1 where `a <= b`."""
        return Call(self, "lesser_or_equal", label, a=a, b=b).elementwise(
            "uint8", _test, op_type="LessOrEqual"
        )

    def logical_and(self, a: T, b: T, *, label: str = "") -> T:
        """1 where both are true."""
        return Call(self, "logical_and", label, a=a, b=b).elementwise("uint8", _connect, op_type="And")

    def logical_or(self, a: T, b: T, *, label: str = "") -> T:
        """1 where at least one is true."""
        return Call(self, "logical_or", label, a=a, b=b).elementwise("uint8", _connect, op_type="Or")

    def logical_xor(self, a: T, b: T, *, label: str = "") -> T:
        """1 where exactly one is true."""
        return Call(self, "logical_xor", label, a=a, b=b).elementwise("uint8", _connect, op_type="Xor")

    def logical_not(self, a: T, *, label: str = "") -> T:
        """1 where `a` is 0."""
        return Call(self, "logical_not", label, a=a).elementwise("uint8", _connect, op_type="Not")

    def is_nan(self, a: T, *, label: str = "") -> T:
        """1 where `a` is NaN."""
        return Call(self, "is_nan", label, a=a).elementwise("uint8", _test, op_type="IsNaN")

    def is_infinite(self, a: T, *, label: str = "") -> T:
        """1 where `a` is an infinity of either sign."""
        return Call(self, "is_infinite", label, a=a).elementwise("uint8", _test, op_type="IsInf")

    def where(self, condition: T, true_value: T, false_value: T, *, label: str = "") -> T:
        """`true_value` where `condition` is true, else `false_value`. All three broadcast together."""
        call = Call(self, "where", label, condition=condition, true_value=true_value, false_value=false_value)
        return call.elementwise(true_value.data_type, _select)


def _test(emit: Emitter, *operands: Value, op_type: str) -> Value:
    return emit.cast(emit.broadcast(op_type, *operands, dtype=bool), np.uint8)


def _differ(emit: Emitter, a: Value, b: Value) -> Value:
    return _test(emit, emit.broadcast("Equal", a, b, dtype=bool), op_type="Not")


def _connect(emit: Emitter, *operands: Value, op_type: str) -> Value:
    return _test(emit, *(emit.cast(operand, bool) for operand in operands), op_type=op_type)


def _select(emit: Emitter, condition: Value, true: Value, false: Value) -> Value:
    return emit.where(emit.cast(condition, bool), true, false)
