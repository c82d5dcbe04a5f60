"""Bounds on a tensor's elements, which show that a mask or causal order hides the padding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.graph.symbolic.expressions import Expression, is_nonnegative

_SCANNED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Interval:
    """Each end is a number or, for positions, an expression of the request's own sizes."""

    low: Any = -math.inf
    high: Any = math.inf

    @classmethod
    def of(cls, array: np.ndarray) -> Interval:
        if array.size == 1 and isinstance(only := array.item(), Expression | int):
            return cls(only + 0, only + 0)
        if array.dtype.kind not in "biuf" or not 0 < array.size <= _SCANNED_ELEMENTS or np.isnan(array).any():
            return ANY
        return cls(array.min().item() + 0, array.max().item() + 0)

    @property
    def numeric(self) -> Interval:
        """The interval without its expressions."""
        low = self.low
        if isinstance(low, Expression):
            low = 0 if is_nonnegative(low) else -math.inf
        return Interval(low, math.inf if isinstance(self.high, Expression) else self.high)


ANY, ZERO, ONE, UNIT = Interval(), Interval(0, 0), Interval(1, 1), Interval(0, 1)
SCORES = Interval(-1000.0, 1000.0)
"""What a matrix product is taken to stay within. A mask of -10,000 hides nothing in any engine otherwise."""


def at_most(first: Any, second: Any) -> bool:
    """Whether that is certain."""
    if first == -math.inf or second == math.inf:
        return True
    if isinstance(first, Expression) or isinstance(second, Expression):
        return (
            not isinstance(first, float) and not isinstance(second, float) and is_nonnegative(second - first)
        )
    return first <= second


def hull(*intervals: Interval) -> Interval:
    if all(each == intervals[0] for each in intervals):
        return intervals[0]
    return Interval(min(each.numeric.low for each in intervals), max(each.numeric.high for each in intervals))


def add(first: Interval, second: Interval) -> Interval:
    def end(a: Any, b: Any, unbounded: float) -> Any:
        if isinstance(a, Expression) or isinstance(b, Expression):
            return unbounded if isinstance(a, float) or isinstance(b, float) else a + b
        return unbounded if math.isnan(a + b) else a + b

    # A score that nothing bounds is still finite.
    if Interval(-math.inf, -math.inf) in (first, second):
        return Interval(-math.inf, -math.inf)
    return Interval(end(first.low, second.low, -math.inf), end(first.high, second.high, math.inf))


def cast(interval: Interval, source: np.dtype[Any], target: np.dtype[Any]) -> Interval:
    if target.kind == "b":
        return _negation(_equal(interval, ZERO))
    if source.kind != "f" and target.kind == "i" and target.itemsize >= 4:
        return interval
    if interval in (ZERO, ONE, UNIT) or (target.kind == "f" and target.itemsize >= source.itemsize):
        return interval.numeric
    return ANY if target.kind != "f" else Interval(*(float(target.type(end)) for end in _ends(interval)))


def _ends(interval: Interval) -> tuple[Any, Any]:
    return interval.numeric.low, interval.numeric.high


def _negative(interval: Interval) -> Interval:
    return Interval(-interval.high, -interval.low)


def _multiply(first: Interval, second: Interval) -> Interval:
    if ONE in (first, second):
        return second if first == ONE else first
    corners = [a * b if a and b else 0 for a in _ends(first) for b in _ends(second)]
    return Interval(min(corners), max(corners))


def _divide(first: Interval, second: Interval) -> Interval:
    low, high = _ends(second)
    if isinstance(low, float) and low > 0:
        return _multiply(first, Interval(1 / high, 1 / low))
    return ANY


def _less(first: Interval, second: Interval) -> Interval:
    def below(a: Any, b: Any) -> bool:
        if isinstance(a, Expression) or isinstance(b, Expression):
            return not isinstance(a, float) and not isinstance(b, float) and at_most(a + 1, b)
        return a < b

    # The bounds on scores are taken on trust, so only those on integers and single numbers decide anything.
    for each in (first, second):
        if each.low != each.high and any(
            isinstance(end, float) and math.isfinite(end) for end in _ends(each)
        ):
            return UNIT
    if below(first.high, second.low):
        return ONE
    return ZERO if at_most(second.high, first.low) else UNIT


def _equal(first: Interval, second: Interval) -> Interval:
    if first == second and first.low == first.high:
        return ONE
    return ZERO if ONE in (_less(first, second), _less(second, first)) else UNIT


def _truth(interval: Interval) -> Interval:
    return interval if interval in (ZERO, ONE) else UNIT


def _negation(interval: Interval) -> Interval:
    return add(ONE, _negative(_truth(interval)))


def _extreme(choose: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *each: Interval(*map(choose, zip(*map(_ends, each), strict=True)))


RULES: dict[str, Callable[..., Interval]] = {
    "Identity": lambda only: only,
    "Dropout": lambda first, *settings: first,
    "Add": add,
    "Sum": lambda *each: functools.reduce(add, each),
    "Sub": lambda first, second: add(first, _negative(second)),
    "Neg": _negative,
    "Mul": _multiply,
    "Div": _divide,
    "Min": _extreme(min),
    "Max": _extreme(max),
    "Tanh": lambda only: Interval(-1.0, 1.0),
    "DequantizeLinear": lambda *each: SCORES,
    "Less": _less,
    "Greater": lambda first, second: _less(second, first),
    "LessOrEqual": lambda first, second: _negation(_less(second, first)),
    "GreaterOrEqual": lambda first, second: _negation(_less(first, second)),
    "Equal": _equal,
    "Not": _negation,
    "And": lambda first, second: _multiply(_truth(first), _truth(second)),
    "Or": lambda first, second: _extreme(max)(_truth(first), _truth(second)),
    "Where": lambda test, first, second: (
        first if test == ONE else second if test == ZERO else hull(first, second)
    ),
}
"""The bounds on an elementwise operator's result, given those on its operands."""
