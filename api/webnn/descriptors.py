"""WebNN's data types and shapes, and how Python values become them."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

DataType = Literal["float32", "float16", "int32", "uint32", "int64", "uint64", "int8", "uint8"]
DATA_TYPES: tuple[DataType, ...] = get_args(DataType)
Shape = tuple[int, ...]

MAX_RANK = 8
MAX_SIZE = 2**31 - 1
"""The largest dimension, and the largest number of elements."""


class Descriptor(NamedTuple):
    shape: Shape
    data_type: DataType

    def __str__(self) -> str:
        return f"{self.data_type}{list(self.shape)}"


def as_data_type(value: Any) -> DataType:
    """The WebNN name of a data type given by name or as a numpy type."""
    name = value if isinstance(value, str) or value is None else np.dtype(value).name
    if name not in DATA_TYPES:
        raise TypeError(f"{name!r} is not a WebNN data type. Use one of {', '.join(DATA_TYPES)}.")
    return name


def shape_fault(shape: Shape) -> str | None:
    """Why no operand can have this shape, if none can."""
    if len(shape) > MAX_RANK:
        return f"has rank {len(shape)}; the most is {MAX_RANK}"
    if shape and min(shape) < 1:
        return "has a size below 1"
    if math.prod(shape) > MAX_SIZE:
        return f"has more than {MAX_SIZE} elements"
    return None


def describe(what: str, shape: Any, data_type: Any) -> Descriptor:
    """Check a shape and a data type that the caller gave."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{what} has shape {shape!r}. Give a sequence of whole numbers.") from None
    if fault := shape_fault(sizes):
        raise TypeError(f"{what} cannot have shape {list(sizes)}, which {fault}.")
    return Descriptor(sizes, as_data_type(data_type))


def cast_number(number: float, data_type: DataType) -> np.ndarray:
    """The nearest value of the type. Floats overflow to infinity; integers saturate, and NaN becomes 0."""
    dtype = np.dtype(data_type)
    if isinstance(number, np.generic):
        number = number.item()
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(float(number), dtype)
    if number != number:
        return np.zeros((), dtype)
    bounds = np.iinfo(dtype)
    return np.array(round(min(max(number, bounds.min), bounds.max)), dtype)


def frozen_copy(what: str, value: Any, data_type: Any = None) -> np.ndarray:
    """A private, read-only array. Numbers and lists default to float32 or int32; arrays keep their type."""
    if data_type is not None and isinstance(value, int | float | np.number):
        array = cast_number(value, as_data_type(data_type))  # pyright: ignore[reportArgumentType]
    elif data_type is not None:
        array = _converted(what, value, as_data_type(data_type))
    elif isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic):
        default = {"f": "float32", "i": "int32", "b": "uint8"}.get(np.asarray(value).dtype.kind)
        array = _converted(what, value, default)
    else:
        array = _converted(what, value, None)
    if array.dtype.name not in DATA_TYPES:
        raise TypeError(
            f"{what} has type {array.dtype}, which WebNN lacks. "
            f"Convert it, or pass data_type= as one of {', '.join(DATA_TYPES)}."
        )
    describe(what, array.shape, array.dtype)
    array = array.astype(array.dtype.name, copy=False)  # Native byte order.
    array.flags.writeable = False
    return array


def _converted(what: str, value: Any, data_type: str | None) -> np.ndarray:
    try:
        return np.array(np.asarray(value, data_type), order="C")
    except (OverflowError, ValueError) as error:
        raise TypeError(f"{what} cannot be an array of {data_type or 'numbers'}: {error}.") from None
