"""Find the weights in a serialised model without copying them, by walking protobuf's wire format."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

from trivium.graph import limits

OWN_FILE = "\0"
"""The external-data location that stands for the serialised model itself. No real file has this name."""

_SMALLEST = 4 * limits.KIB
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _DATA_LOCATION = 2, 4, 9, 14
_DEEPEST = 100
# The fields, by number, through which each kind of message leads to tensors.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# The fields that hold lists. A message with one has no weight to find, and may have millions of fields, as a
# forest of decision trees does, so it is not walked further.
_LISTS = {"attribute": {7, 8, 9}, "tensor": {5, 6, 7, 10, 11}}


def without_weights(data: memoryview) -> bytes:
    """The same model, with each large tensor turned into a reference to its place in `data`."""
    return _strip(data, 0, len(data), "model", 0)


def _strip(data: memoryview, start: int, stop: int, kind: str, depth: int) -> bytes:
    if kind == "tensor":
        return _strip_tensor(data, start, stop)
    if depth > _DEEPEST:
        raise DecodeError("messages are nested too deeply")
    routes, lists = _ROUTES[kind], _LISTS.get(kind, ())
    pieces: list[bytes | memoryview] = []
    kept = start
    for number, head, body, end in _fields(data, start, stop):
        if number in lists:
            break
        if end - body >= _SMALLEST and number in routes:
            inner = _strip(data, body, end, routes[number], depth + 1)
            pieces += (data[kept:head], _encode(number << 3 | _DELIMITED), _encode(len(inner)), inner)
            kept = end
    pieces.append(data[kept:stop])
    return b"".join(pieces)


def _strip_tensor(data: memoryview, start: int, stop: int) -> bytes:
    payloads = []
    is_float = False
    for number, head, body, end in _fields(data, start, stop):
        if number in (_RAW_DATA, _FLOAT_DATA):
            payloads.append((number, head, body, end))
        elif number == _DATA_TYPE:
            is_float = data[body:end] == bytes([onnx.TensorProto.FLOAT])
        is_external = number == _DATA_LOCATION and data[body:end] != b"\0"
        if len(payloads) > 1 or is_external or number in _LISTS["tensor"]:
            return bytes(data[start:stop])
    # Packed floats are laid out exactly as raw data is.
    if not payloads or (payloads[0][0] == _FLOAT_DATA and not is_float):
        return bytes(data[start:stop])
    _, head, body, end = payloads[0]
    reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", OWN_FILE), ("offset", body), ("length", end - body)):
        reference.external_data.add(key=key, value=str(value))
    return b"".join((data[start:head], data[end:stop], reference.SerializeToString()))


def _fields(data: memoryview, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the offsets of its tag, its payload and its end."""
    while position < stop:
        head = position
        tag, body = _decode(data, position, stop)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, body = _decode(data, body, stop)
            position = body + length
        elif wire_type == _VARINT:
            _, position = _decode(data, body, stop)
        elif wire_type in (_FIXED32, _FIXED64):
            position = body + (4 if wire_type == _FIXED32 else 8)
        else:
            raise DecodeError(f"byte {head} starts no field")
        if tag < 8 or position > stop:
            raise DecodeError(f"the field at byte {head} is cut short or damaged")
        yield tag >> 3, head, body, position


def _decode(data: memoryview, position: int, stop: int) -> tuple[int, int]:
    value = shift = 0
    while position < stop and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError(f"the number before byte {position} is cut short or damaged")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
