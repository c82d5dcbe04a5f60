"""Checks a caller's inputs and puts them in the form that engines take."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx

from trivium.graph.errors import DataError
from trivium.graph.model import ValueType
from trivium.graph.onnx.types import value_type

_STRING = np.dtype(object)


class Inputs:
    """A model's inputs, in order."""

    def __init__(self, types: Mapping[str, ValueType]) -> None:
        self.types = types
        # An array of objects may hold anything, so it never passes on its dtype alone.
        self._expected = [
            (name, None if type.dtype == _STRING else type.dtype, type.shape, type)
            for name, type in types.items()
        ]

    def check(self, given: Mapping[str, Any]) -> list[Any]:
        """The values by position. An array that engines can take as it is is not copied."""
        if type(given) is not dict and not isinstance(given, Mapping):
            example = "{" + ", ".join(f"{name!r}: …" for name in self.types) + "}"
            raise DataError(f"the inputs are a {type(given).__name__}; expected a dict: {example}.")
        values = []
        for name, dtype, shape, expected in self._expected:
            value = given.get(name)
            if type(value) is np.ndarray and value.dtype is dtype and value.flags.carray:
                if value.shape != shape:
                    _check_shape(name, value.shape, expected)
            else:
                if name not in given:
                    self._check_names(given)
                value = _convert(name, value, expected)
            values.append(value)
        if len(given) != len(values):
            self._check_names(given)
        return values

    def _check_names(self, given: Mapping[str, Any]) -> None:
        missing = [name for name, type in self.types.items() if name not in given and not _is_optional(type)]
        extra = [name for name in given if name not in self.types]
        faults = [f"input {name!r} is missing" for name in missing]
        faults += [f"{name!r} is not an input" for name in extra]
        if faults:
            expected = ", ".join(f"{name!r} ({type})" for name, type in self.types.items()) or "no inputs"
            raise DataError(f"{'; '.join(faults)}. Got {list(given)}; the model expects {expected}.")


def _is_optional(type: ValueType) -> bool:
    return type.container is not None and onnx.TypeProto.FromString(type.container).HasField("optional_type")


def _convert(name: str, value: Any, expected: ValueType) -> Any:
    if expected.container is None:
        array = _array(name, value, expected)
        _check_shape(name, array.shape, expected)
        return array
    proto = onnx.TypeProto.FromString(expected.container)
    if proto.HasField("optional_type"):
        return None if value is None else _convert(name, value, value_type(proto.optional_type.elem_type))
    if proto.HasField("sequence_type") and isinstance(value, list | tuple):
        # Exporters often declare the shape of just one element, and engines do not hold the others to it.
        element = value_type(proto.sequence_type.elem_type)
        element = ValueType(element.dtype, container=element.container)
        return [_convert(f"{name}[{index}]", item, element) for index, item in enumerate(value)]
    if proto.HasField("map_type") and isinstance(value, Mapping):
        return dict(value)
    raise DataError(f"input {name!r} is a {type(value).__name__}; the model expects a {expected}.")


def _array(name: str, value: Any, expected: ValueType) -> np.ndarray:
    dtype = expected.dtype
    untyped = isinstance(value, list | tuple | range | bool | int | float | complex) and not isinstance(
        value, np.generic
    )
    if value is None or isinstance(value, np.ma.MaskedArray):
        what = "None" if value is None else "a masked array, whose mask would be ignored"
        raise DataError(f"input {name!r} is {what}; the model expects an array of {expected}.")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = _from_dlpack(value)
        elif type(value).__name__ == "OrtValue":
            array = cast(Any, value).numpy()  # Those of onnxruntime 1.24 have no DLPack.
        elif dtype == _STRING and isinstance(value, list | tuple | str | bytes):
            array = np.array(value, _STRING)  # numpy's own strings drop trailing NULs.
        else:
            array = np.asarray(value)
        if untyped and dtype is not None and dtype.kind in "iu" and array.dtype.kind in "fO":
            array = _integers(name, value, dtype)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise DataError(
            f"input {name!r} ({type(value).__name__}) cannot be read as an array of {expected}: {error}"
        ) from error
    if dtype is not None and array.dtype != dtype:
        array = _retype(name, array, dtype, untyped=untyped)
    if dtype == _STRING:
        return _strings(name, array)
    return np.require(array, requirements=["C", "A"])


def _integers(name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Numbers that numpy would read as floats, and so round."""
    exact = np.array(value, object)
    with contextlib.suppress(OverflowError, ValueError, TypeError):
        if np.array_equal(converted := exact.astype(dtype), exact):
            return converted
    raise DataError(f"input {name!r} holds values that do not fit the model's {dtype}.")


def _strings(name: str, array: np.ndarray) -> np.ndarray:
    """ONNX's strings are UTF-8. Engines would take bytes for the text of their `repr`."""
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise DataError(f"input {name!r} holds objects that are not strings; the model expects strings.")
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise DataError(f"input {name!r} holds bytes that are not UTF-8: {error}. Decode them.") from error
    return np.array(items, _STRING).reshape(array.shape)


def _from_dlpack(value: Any) -> np.ndarray:
    # Types that DLPack lacks, and device memory, can still come through `__array__`.
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        if not hasattr(value, "__array__"):
            raise
    return np.asarray(value)


def _retype(name: str, array: np.ndarray, dtype: np.dtype[Any], *, untyped: bool) -> np.ndarray:
    """Python numbers take the model's type if they fit it. An array's own type is never changed unasked."""
    swapped = not array.dtype.isnative and array.dtype.newbyteorder() == dtype
    if swapped or (dtype == _STRING and array.dtype.kind in "UST"):
        return array.astype(dtype)
    if untyped and (array.size == 0 or (array.dtype.kind in "biufc" and dtype != _STRING)):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype) if array.dtype.kind != "c" or dtype.kind == "c" else None
        if converted is not None:
            exact = dtype.kind in "biu" or "int" in dtype.name
            kept = (
                np.array_equal(converted, array)
                if exact
                else np.array_equal(np.isfinite(converted), np.isfinite(array))
            )
            if kept:
                return converted
        raise DataError(f"input {name!r} holds {array.dtype} values that do not fit the model's {dtype}.")
    if dtype == _STRING:
        raise DataError(f"input {name!r} has type {array.dtype}; the model expects strings.")
    raise DataError(
        f"input {name!r} has type {array.dtype}; the model expects {dtype}. Use x.astype('{dtype}')."
    )


def _check_shape(name: str, shape: tuple[int, ...], expected: ValueType) -> None:
    wanted = expected.shape
    if wanted is None or _fits(shape, wanted):
        return
    advice = ""
    if _fits((1, *shape), wanted):
        advice = " Add a batch axis with x[None]."
    elif len(shape) == 4 and _fits((shape[0], shape[3], shape[1], shape[2]), wanted):
        advice = " Move the channels first with x.transpose(0, 3, 1, 2)."
    sizes = ", ".join("?" if size is None else str(size) for size in wanted) + "," * (len(wanted) == 1)
    raise DataError(f"input {name!r} has shape {shape}; the model expects ({sizes}).{advice}")


def _fits(shape: Sequence[int], wanted: Sequence[object]) -> bool:
    if len(shape) != len(wanted):
        return False
    return all(size == each or type(each) is not int for size, each in zip(shape, wanted, strict=True))
