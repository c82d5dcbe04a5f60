"""The Open Inference Protocol's request and response bodies, with the binary tensor extension."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np

from trivium.graph import limits
from trivium.graph.errors import DataError

HEADER_LENGTH = "Inference-Header-Content-Length"

DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{
        f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

_Size = Annotated[int, msgspec.Meta(ge=0)]
_LENGTH_BYTES = 4
"""In binary data, each string follows its length."""
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""JSON has no such numbers. These strings stand for them in Protocol Buffers' JSON, and numpy reads them."""
_SPELLINGS = {repr(value): text for text, value in _NOT_FINITE.items()}


class _InputParameters(msgspec.Struct):
    binary_data_size: _Size | None = None
    shared_memory_region: Any = None


class _OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    shared_memory_region: Any = None
    classification: Any = None


class _Parameters(msgspec.Struct):
    binary_data_output: bool = False
    timeout: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    """In microseconds, as Triton's clients send it. 0 means none."""


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=limits.RANK)]
    datatype: str
    data: Any = None
    parameters: _InputParameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _OutputParameters | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class Inference:
    id: str | None
    inputs: dict[str, np.ndarray]
    outputs: dict[str, bool]
    """Those that are wanted, and whether each is wanted as binary data."""
    timeout: float | None = None
    """Seconds that the client will wait."""


def decode(body: bytes, header_length: str | None, outputs: Collection[str]) -> Inference:
    """Raises `DataError`, naming the field at fault."""
    length = len(body)
    if header_length is not None:
        if not (header_length.isascii() and header_length.isdecimal() and len(header_length) < 20):
            raise DataError(f"the header {HEADER_LENGTH} is {header_length!r}; expected a number of bytes.")
        if (length := int(header_length)) > len(body):
            raise DataError(f"the header {HEADER_LENGTH} is {length}, but the body has {len(body)} bytes.")
    try:
        # Clients write NaN and Infinity, which the standard library reads and msgspec does not.
        request = msgspec.convert(json.loads(body[:length]), _Request)
    except msgspec.ValidationError as error:
        raise DataError(f"the body is not an inference request: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"the body is not JSON: {error}. With binary data, send {HEADER_LENGTH}.") from error

    inputs, rest = {}, memoryview(body)[length:]
    for given in request.inputs:
        if given.name in inputs:
            raise DataError(f"input {given.name!r} is given twice.")
        inputs[given.name], rest = _tensor(given, rest)
    if rest:
        raise DataError(f"{len(rest)} bytes follow the last input. Check each input's binary_data_size.")
    timeout = request.parameters and request.parameters.timeout
    return Inference(request.id, inputs, _wanted(request, outputs), timeout / 1e6 if timeout else None)


def encode(model: str, inference: Inference, values: Mapping[str, np.ndarray]) -> tuple[bytes, int | None]:
    """The response's body, and the length of its JSON if binary data follows."""
    outputs, tails = [], []
    for name, binary in inference.outputs.items():
        array = values[name]
        output: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if binary:
            tails.append(_to_bytes(array))
            output["parameters"] = {"binary_data_size": len(tails[-1])}
        elif array.dtype.kind == "O":
            output["data"] = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
        else:
            output["data"] = _numbers(array.ravel())
        outputs.append(output)
    response: dict[str, Any] = {"model_name": model, "model_version": "1", "outputs": outputs}
    if inference.id is not None:
        response["id"] = msgspec.Raw(json.dumps(inference.id))  # It may hold half of a surrogate pair.
    header = msgspec.json.encode(response)
    return b"".join((header, *tails)), len(header) if tails else None


def _numbers(flat: np.ndarray) -> list[Any]:
    items = flat.tolist()
    for position in np.flatnonzero(~np.isfinite(flat)).tolist():
        items[position] = _SPELLINGS[repr(items[position])]
    return items


def _wanted(request: _Request, known: Collection[str]) -> dict[str, bool]:
    usual = request.parameters is not None and request.parameters.binary_data_output
    wanted = {}
    for output in request.outputs or map(_Output, known):
        parameters = output.parameters or _OutputParameters()
        if output.name not in known:
            raise DataError(f"{output.name!r} is not an output. The model has {list(known)}.")
        if parameters.classification or parameters.shared_memory_region:
            extension = "classification" if parameters.classification else "shared memory"
            raise DataError(f"output {output.name!r} asks for {extension}, which this server does not offer.")
        wanted[output.name] = usual if parameters.binary_data is None else parameters.binary_data
    return wanted


def _tensor(given: _Input, rest: memoryview) -> tuple[np.ndarray, memoryview]:
    """The input's array, and the binary data that is left."""
    subject, parameters = f"input {given.name!r}", given.parameters or _InputParameters()
    if given.datatype not in DTYPES:
        raise DataError(f"{subject} has datatype {given.datatype!r}; expected one of {', '.join(DTYPES)}.")
    if parameters.shared_memory_region:
        raise DataError(f"{subject} is in shared memory, which this server does not offer.")
    size, count = parameters.binary_data_size, math.prod(given.shape)
    if (size is None) == (given.data is None):
        raise DataError(f"{subject} needs either 'data' or the parameter 'binary_data_size', and not both.")
    if size is None:
        flat = _from_json(subject, given.data, given.datatype)
    elif size > len(rest):
        raise DataError(f"{subject} has binary_data_size {size}, but only {len(rest)} bytes are left for it.")
    else:
        flat, rest = _from_bytes(subject, rest[:size], DTYPES[given.datatype]), rest[size:]
    if flat.size != count:
        raise DataError(f"{subject} has {flat.size} elements, which does not match its shape {given.shape}.")
    try:
        return flat.reshape(given.shape), rest
    except ValueError as error:
        raise DataError(f"{subject} cannot have shape {given.shape}: {error}.") from error


def _from_json(subject: str, data: Any, datatype: str) -> np.ndarray:
    dtype, items = DTYPES[datatype], data if isinstance(data, list) else [data]
    while items and all(type(item) is list for item in items):
        items = [inner for item in items for inner in item]
    allowed = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}.get(dtype.kind, {int, float})
    if float in allowed and str in map(type, items):
        items = list(map(_unspelled, items))
    if not allowed.issuperset(map(type, items)):
        wrong = json.dumps(next(item for item in items if type(item) not in allowed))
        raise DataError(f"{subject} holds {wrong[:40]}, which is not a value of {datatype}.")
    try:
        if dtype.kind == "O":
            return _strings([item.encode() for item in items])
        if float not in allowed:
            return np.array(items, dtype)
        exact = np.array(items, np.float64)
        with np.errstate(over="ignore"):
            rounded = exact.astype(dtype)
        if (np.isfinite(exact) != np.isfinite(rounded)).any():
            raise OverflowError("it is too large")
        return rounded
    except (OverflowError, UnicodeError) as error:
        raise DataError(f"{subject} holds a value that does not fit {datatype}: {error}.") from error


def _unspelled(item: Any) -> Any:
    return _NOT_FINITE.get(item, item) if type(item) is str else item


def _from_bytes(subject: str, data: memoryview, dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind != "O":
        if len(data) % dtype.itemsize:
            raise DataError(f"{subject} has {len(data)} bytes, but each element takes {dtype.itemsize}.")
        # The view may be unaligned. The graph makes the one copy that is needed.
        return np.frombuffer(data, np.uint8) != 0 if dtype == np.bool_ else np.frombuffer(data, dtype)
    items, start = [], 0
    while start < len(data):
        end = start + _LENGTH_BYTES + int.from_bytes(data[start : start + _LENGTH_BYTES], "little")
        if end > len(data):
            raise DataError(f"string {len(items)} of {subject} runs past the end of its binary data.")
        items.append(data[start + _LENGTH_BYTES : end].tobytes())
        start = end
    try:
        return _strings(items)
    except UnicodeError as error:
        raise DataError(f"{subject} holds a string that is not UTF-8, as ONNX requires: {error}.") from error


def _strings(items: list[bytes]) -> np.ndarray:
    return np.array([item.decode() for item in items], object)


def _to_bytes(array: np.ndarray) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    items = (item if isinstance(item, bytes) else item.encode() for item in array.flat)
    return b"".join(len(item).to_bytes(_LENGTH_BYTES, "little") + item for item in items)
