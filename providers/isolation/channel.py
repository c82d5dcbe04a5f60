"""The messages between a parent and its child process, and the values in them. Nothing is pickled."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import msgspec
import numpy as np

from trivium.graph.custom import CustomOperator
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.onnx.types import DTYPES, element_type
from trivium.graph.serialize import pack, unpack
from trivium.graph.weights import contiguous, release_pages
from trivium.providers.interface import Device, Effort, Settings

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64

Payloads = tuple[int, Iterable[Any]]
"""How many there are, and the bytes of each, which may be made one at a time."""


Notice = tuple[str, dict[str, Any]]
"""A verb and its arguments, for a call that gets no reply."""


class Message(msgspec.Struct, array_like=True):
    number: int
    """The call that this message makes, or belongs to."""
    verb: str
    arguments: dict[str, Any]
    ahead: list[Notice] = []
    """These are carried out first, before any later message is read."""
    is_alone: bool = False
    """Whether no other call is likely to come before this one is answered."""
    payloads: list[Any] = []
    """Bytes too large to encode. They follow the message, and meanwhile `count` stands for them."""
    count: int = 0


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


def send(stream: IO[bytes], message: Message, payloads: Payloads | None = None) -> None:
    """The stream is unbuffered: a buffer's lock, held at a fork, would stay held in the new process."""
    message.count, items = payloads or (0, ())
    header = _encode(message)
    _write(stream, _LENGTH.pack(len(header)) + header)
    for item in items:
        _write(stream, _LENGTH.pack(len(item)))
        _write(stream, item)


def receive(stream: IO[bytes]) -> Message:
    """Raises `EOFError` once the other side has gone."""
    message = _decode(_read_block(stream))
    message.payloads = [_read_block(stream) for _ in range(message.count)]
    return message


def _write(stream: IO[bytes], data: Any) -> None:
    view = memoryview(data)
    while view:
        view = view[stream.write(view) :]


def _read_block(stream: IO[bytes]) -> bytearray:
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return _read(stream, length)


def _read(stream: Any, length: int) -> bytearray:
    data = bytearray(length)
    view = memoryview(data)
    while view:
        if not (count := stream.readinto(view)):
            raise EOFError
        view = view[count:]
    return data


def room_for(value: Any) -> int:
    """The shared memory that `Parcel.put` would use."""
    if isinstance(value, list | tuple):
        return sum(map(room_for, value))
    return -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT if isinstance(value, np.ndarray) else 0


class Parcel:
    """One call's tensors, in shared memory where they fit, and otherwise in the message itself."""

    def __init__(self, memory: memoryview, used: int = 0) -> None:
        self._memory, self.used = memory, used

    def put(self, value: Any) -> Any:
        """Copy a tensor, sequence, map or absent optional in, and return what stands for it in a message."""
        if isinstance(value, list | tuple):
            return "sequence", [self.put(each) for each in value]
        if not isinstance(value, np.ndarray):
            return "plain", value
        if value.dtype == object:
            return "strings", value.shape, value.ravel().tolist()
        room = room_for(value)
        if not room or self.used + room > len(self._memory):
            return "inline", value.shape, element_type(value.dtype), value.tobytes()
        offset, self.used = self.used, self.used + room
        np.ndarray(value.shape, value.dtype, self._memory, offset)[...] = value
        return "shared", value.shape, element_type(value.dtype), offset

    def get(self, token: Any, *, copy: bool) -> Any:
        """Without `copy`, arrays are views that hold until the call ends."""
        match token:
            case "sequence", items:
                return [self.get(each, copy=copy) for each in items]
            case "strings", shape, items:
                return np.array(items, object).reshape(shape)
            case "inline", shape, element, data:
                return np.frombuffer(data, DTYPES[element]).reshape(shape).copy()
            case "shared", shape, element, offset:
                array = np.ndarray(shape, DTYPES[element], self._memory, offset)
                return array.copy() if copy else array
            case _:
                return token[1]


def describe_type(type: ValueType) -> Any:
    return None if type.dtype is None else element_type(type.dtype), type.shape, type.container


def restore_type(token: Any) -> ValueType:
    element, shape, container = token
    dtype = None if element is None else DTYPES[element]
    return ValueType(dtype, None if shape is None else tuple(shape), container)


def describe_compile(
    device: Device, model: Model, settings: Settings, effort: Effort
) -> tuple[dict[str, Any], Payloads]:
    description, payloads = describe_model(model)
    wishes = float(effort.tuning_seconds), effort.store is not None, effort.key
    return {"device": device, "model": description, "settings": settings, "effort": wishes}, payloads


def describe_model(model: Model) -> tuple[dict[str, Any], Payloads]:
    """The part of a model that goes in a message's arguments, and the rest."""
    structure, arrays = pack(model)
    shaders = {
        operation.name: _resolve_shader(model, operation, custom)
        for operation in model.operations
        if (custom := model.custom_operators.get((operation.domain, operation.op_type)))
    }

    def weights() -> Iterator[Any]:
        for array in arrays.values():
            yield contiguous(array).reshape(-1).view(np.uint8).data
            release_pages(array)

    return {"structure": structure, "arrays": list(arrays), "shaders": shaders}, (len(arrays), weights())


def restore_model(description: dict[str, Any], payloads: list[Any]) -> Model:
    weights = (np.frombuffer(memoryview(data).toreadonly(), np.uint8) for data in payloads)
    model = unpack(description["structure"], dict(zip(description["arrays"], weights, strict=True)))
    operations: list[Operation] = []
    custom: dict[tuple[str, str], CustomOperator] = {}
    for operation in model.operations:
        if shader := description["shaders"].get(operation.name):
            # Each use has its own shader text, so each becomes an operator of its own.
            operation = dataclasses.replace(operation, op_type=f"{operation.op_type}_{len(custom)}")
            custom[operation.domain, operation.op_type] = _fixed_operator(operation, model.types, *shader)
        operations.append(operation)
    return dataclasses.replace(model, operations=tuple(operations), custom_operators=custom)


def _resolve_shader(model: Model, operation: Operation, custom: CustomOperator) -> tuple[Any, Any]:
    """Functions cannot cross to another process, so the text and dispatch size that they give do."""
    arguments = [(model.types[name].shape, model.types[name].dtype) for name in operation.inputs if name]
    text = custom.wgsl(*arguments, **operation.attributes) if callable(custom.wgsl) else custom.wgsl
    size = custom.workgroups and [int(x) for x in custom.workgroups(*arguments, **operation.attributes)]
    return text, size


def _fixed_operator(
    operation: Operation, types: Mapping[str, ValueType], text: str, size: list[int] | None
) -> CustomOperator:
    outputs = [(types[name].sizes, types[name].dtype) for name in operation.writes]
    return CustomOperator(
        operation.op_type,
        domain=operation.domain,
        wgsl=text,
        infer=lambda *_, **__: outputs,
        workgroups=None if size is None else lambda *_, **__: size,
    )
