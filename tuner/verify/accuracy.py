"""How far one answer is from another, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trivium.graph.model import Model
from trivium.providers import registry
from trivium.tuner import policy
from trivium.tuner.options import CompileOptions, ContextOptions


def tolerance_for(model: Model, context: ContextOptions, options: CompileOptions) -> float:
    if options.tolerance is not None:
        return float(options.tolerance)
    if options.plan is not None and options.plan.tolerance is not None:
        return options.plan.tolerance
    planned = [subgraph.device for subgraph in options.plan.subgraphs] if options.plan else []
    asked = (*(context.devices or ()), context.prefer or "", *options.pin.values(), *planned)
    wants_npu = any(map(registry.names_npu, asked))
    dtypes = {type.dtype for type in model.types.values() if type.dtype is not None}
    is_half = any(dtype.name in ("float16", "bfloat16") for dtype in dtypes)
    low_power = context.power_preference == "low-power"
    return policy.HALF_TOLERANCE if wants_npu or is_half or low_power else policy.FULL_TOLERANCE


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def error(actual: Any, expected: Any) -> float:
    """The largest difference over the largest reference value.

    It is infinite where a type, a shape, a value that is not a float, or the place of a NaN or an
    infinity differs.
    """
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.inf
        return error(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return math.inf
        return max(map(error, actual, expected), default=0.0)
    if expected is None or actual is None:
        return 0.0 if actual is expected else math.inf
    if not isinstance(actual, np.ndarray) or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    if not is_float(expected.dtype):
        return 0.0 if np.array_equal(actual, expected) else math.inf
    return _float_error(actual, expected)


def _float_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.itemsize < 4:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    with np.errstate(over="ignore"):
        difference = float(np.abs(actual - expected).max(initial=0))
    if not math.isfinite(difference):
        return math.inf
    return difference / (float(np.abs(expected).max(initial=0)) or 1.0)


def describe(amount: float) -> str:
    """An error as the end of a sentence that begins with what differs."""
    if math.isfinite(amount):
        return f"differs from the reference by {amount:.1e}"
    return "differs from the reference in a shape, an exact value, a NaN or an infinity"
