"""Calls a custom operator's Python function, and checks what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError
from trivium.graph.model import ValueType


def call_function(
    operator: CustomOperator,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    outputs: Sequence[ValueType],
) -> list[np.ndarray]:
    assert operator.function is not None
    subject = f"the function of custom operator {operator.op_type!r}"
    try:
        result = operator.function(*inputs, **attributes)
    except MemoryError:
        raise
    except Exception as error:
        raise DataError(
            f"{subject} raised {type(error).__name__}: {error}. Check it and its inputs."
        ) from error
    results = list(result) if isinstance(result, tuple | list) else [result]
    if len(results) != len(outputs):
        raise DataError(
            f"{subject} returned {len(results)} values; the node has {len(outputs)} outputs. "
            "Return one array for each."
        )
    return [
        _checked(f"output {position} of {subject}", value, expected)
        for position, (value, expected) in enumerate(zip(results, outputs, strict=True))
    ]


def _checked(subject: str, value: Any, expected: ValueType) -> np.ndarray:
    if not isinstance(value, np.ndarray | np.generic):
        raise DataError(f"{subject} is a {type(value).__name__}. Return a numpy array.")
    array = np.asarray(value)
    fits = expected.shape is None or (
        len(expected.shape) == array.ndim
        and all(
            not isinstance(size, int) or size == actual
            for size, actual in zip(expected.shape, array.shape, strict=True)
        )
    )
    # numpy widens float32 and int32 so readily that a wider type of the same kind is taken as meant.
    if not fits or (expected.dtype is not None and not np.can_cast(array.dtype, expected.dtype, "same_kind")):
        raise DataError(
            f"{subject} is {ValueType.of(array)}; the model expects {expected}. "
            "Return that, or describe the outputs with infer=."
        )
    return array
