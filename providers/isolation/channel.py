"""The messages between the parent and its worker: a JSON header, then raw bytes. Nothing is pickled."""

from __future__ import annotations

import dataclasses
import json
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from trivium.graph.custom import CustomOperator
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.serialize import pack, unpack
from trivium.graph.weights import contiguous, release_pages
from trivium.providers.interface import Device, Settings

_LENGTH = struct.Struct("<Q")


def send(stream: IO[bytes], header: dict[str, Any], *payloads: Any) -> None:
    send_bytes(stream, json.dumps(header).encode())
    for payload in payloads:
        send_bytes(stream, payload)
    stream.flush()


def send_bytes(stream: IO[bytes], data: Any) -> None:
    stream.write(_LENGTH.pack(len(data)))
    stream.write(data)


def receive(stream: IO[bytes]) -> dict[str, Any]:
    return json.loads(receive_bytes(stream))


def receive_bytes(stream: IO[bytes]) -> bytes:
    """Raises `EOFError` once the other side has gone."""
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return _read(stream, length)


def _read(stream: IO[bytes], length: int) -> bytes:
    data = stream.read(length)
    if len(data) != length:
        raise EOFError
    return data


def restore_device(fields: dict[str, Any]) -> Device:
    return Device(**{name: _tuples(value) for name, value in fields.items()})


def restore_settings(fields: dict[str, Any]) -> Settings:
    return Settings(**{name: _tuples(value) for name, value in fields.items()})


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def describe_model(model: Model) -> dict[str, Any]:
    """The part of a model that goes in the header. `model_payloads` gives the rest."""
    return {
        "arrays": [name for name, array in model.constants.items() if array.dtype != object],
        "shaders": {
            operation.name: _resolve_shader(model, operation, custom)
            for operation in model.operations
            if (custom := model.custom_operators.get((operation.domain, operation.op_type)))
        },
    }


def model_payloads(model: Model) -> Iterator[Any]:
    structure, arrays = pack(model)
    yield structure
    for array in arrays.values():
        yield contiguous(array).reshape(-1).view(np.uint8).data
        release_pages(array)


def receive_model(stream: IO[bytes], description: dict[str, Any]) -> Model:
    structure = receive_bytes(stream)
    model = unpack(
        structure, {name: np.frombuffer(receive_bytes(stream), np.uint8) for name in description["arrays"]}
    )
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
