"""The checks on tensors and their contents that come before any work starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trivium.graph.errors import DataError
from trivium.graph.model import Model, ValueType
from trivium.webnn.descriptors import Descriptor, describe
from trivium.webnn.storage import Storage, memory_of
from trivium.webnn.tensor import Owner, storage_of

_BYTES = bytes | bytearray | memoryview


def tensor_descriptor(shape: Sequence[int], data_type: Any) -> Descriptor:
    """A tensor may also be bool, which WebNN lacks and ONNX models take masks in."""
    if data_type in ("bool", bool, np.bool_):
        return describe("a tensor", shape, "uint8")._replace(data_type="bool")
    return describe("a tensor", shape, data_type)


def as_contents(data: Any, type: ValueType) -> np.ndarray:
    """Python numbers take the tensor's type if they fit it. An array's type is never changed unasked."""
    if isinstance(data, _BYTES):
        return _from_bytes("data", memoryview(data).tobytes(), type)
    try:
        speaks_numpy = hasattr(data, "__array__") or not hasattr(data, "__dlpack__")
        array = np.asarray(data) if speaks_numpy else np.from_dlpack(data)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise DataError(f"data cannot be read as an array of {type}: {error}") from error
    untyped = isinstance(data, list | tuple | int | float) and not isinstance(data, np.generic)
    if untyped and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(type.dtype)
        if converted.dtype.kind != "f" and not np.array_equal(converted, array):
            raise DataError(f"data holds values that do not fit the tensor's {type.dtype}.")
        array = converted
    _require("data", array, type)
    return array


def as_destination(out: Any, type: ValueType) -> np.ndarray:
    array = _from_bytes("out", out, type) if isinstance(out, _BYTES) else out
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise DataError(f"out must be a writable array of {type}, or a bytearray of its size.")
    _require("out", array, type)
    return array


def _from_bytes(what: str, data: Any, type: ValueType) -> np.ndarray:
    view = memoryview(data)
    if view.nbytes != type.nbytes or not view.c_contiguous:
        raise DataError(f"{what} has {view.nbytes} bytes; a {type} tensor takes {type.nbytes} in one piece.")
    return np.frombuffer(view, type.dtype).reshape(type.sizes)


def _require(what: str, array: np.ndarray, type: ValueType) -> None:
    if (found := ValueType.of(array)) != type:
        advice = "Reshape it" if found.dtype == type.dtype else f"Use x.astype('{type.dtype}')"
        raise DataError(f"{what} is {found}; the tensor is {type}. {advice}.")


def storages(context: Owner, role: str, given: Any, types: Mapping[str, ValueType]) -> dict[str, Storage]:
    """The storage for each of a graph's inputs or outputs, in the graph's order."""
    if not isinstance(given, Mapping):
        raise DataError(
            f"the {role}s are a {type(given).__name__}; expected a dict of tensors for {list(types)}."
        )
    if given.keys() != types.keys():
        raise DataError(
            f"the {role}s are {list(given)}; the graph has {list(types)}. Give a tensor for each."
        )
    found = {}
    for name, expected in types.items():
        storage = found[name] = storage_of(context, given[name], f"{role} {name!r}")
        if storage.constant:
            raise DataError(
                f"{role} {name!r} is a constant tensor, which is for builder.constant. Use create_tensor."
            )
        if not _fits(storage.descriptor, expected):
            raise DataError(f"{role} {name!r} is a {storage.type} tensor; the graph has {expected} there.")
    return found


def _fits(descriptor: Descriptor, expected: ValueType) -> bool:
    shape, wanted = descriptor.shape, expected.shape
    if expected.container is not None or (
        expected.dtype is not None and expected.dtype != descriptor.data_type
    ):
        return False
    if wanted is None or shape == wanted:
        return True
    sizes = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(
        size == each or not isinstance(each, int) for size, each in sizes
    )


def named_sizes_agree(model: Model, inputs: Mapping[str, Storage], outputs: Mapping[str, Storage]) -> bool:
    """Whether the names of open dimensions vouch for the outputs' shapes, which spares inferring them."""
    sizes: dict[Any, int] = {}
    for name, storage in inputs.items():
        for dimension, size in zip(model.types[name].shape or (), storage.descriptor.shape, strict=False):
            if isinstance(dimension, str) and sizes.setdefault(dimension, size) != size:
                return False
    return all(
        (shape := model.types[name].shape) is not None
        and storage.descriptor.shape == tuple(sizes.get(dimension, dimension) for dimension in shape)
        for name, storage in outputs.items()
    )


def distinct(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """Inputs may repeat, but what is written cannot also be read, or be written twice."""
    seen = {id(each): f"input {name!r}" for name, each in inputs.items()}
    for name, each in outputs.items():
        if id(each) in seen:
            raise DataError(
                f"output {name!r} and {seen[id(each)]} share their memory. Give the output its own."
            )
        seen[id(each)] = f"output {name!r}"


def buffers(inputs: Mapping[str, Storage], outputs: Mapping[str, Storage]) -> None:
    """The caller may have destroyed, mapped or wrapped twice a buffer that it can reach."""
    handles: list[dict[str, Any]] = [{}, {}]
    for found, given in zip(handles, (inputs, outputs), strict=True):
        for name, storage in given.items():
            if storage.shared and storage.home is not None:
                memory: Any = memory_of(storage.home)
                found[name] = storage.data.gpu_buffer
                try:
                    memory.wrap(found[name], storage.type)
                except DataError as error:
                    raise DataError(f"{name!r}: {error}") from error
    distinct(*handles)
