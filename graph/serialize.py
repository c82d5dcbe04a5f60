"""Send a `Model` to another process as bytes and arrays, with no pickle and no copy of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from trivium.graph.custom import CustomOperator
from trivium.graph.errors import ModelError
from trivium.graph.model import Dimension, Metadata, Model, Operation, ValueType
from trivium.graph.onnx.types import DTYPES, element_type

_FORMAT = 1
_Type = tuple[int | None, tuple[Dimension, ...] | None, bytes | None]
_Operation = tuple[str, str, tuple[str, ...], tuple[str, ...], tuple[bytes, ...], str, tuple[str, ...]]


class _Version(msgspec.Struct):
    format: int


class _Packed(_Version):
    operations: list[_Operation]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: dict[str, _Type]
    constants: dict[str, list[str] | None]
    """The elements of each tensor of strings, since no buffer holds those."""
    opsets: dict[str, int]
    overridable: tuple[str, ...]
    declared: dict[str, _Type]
    metadata: Metadata
    origins: dict[str, str]
    session_options: tuple[tuple[str, str], ...] = ()


def pack(model: Model) -> tuple[bytes, dict[str, np.ndarray]]:
    """The model's structure, and its own numeric constants. Custom operators are code, and are left out."""
    packed = _Packed(
        _FORMAT,
        [_pack_operation(operation) for operation in model.operations],
        model.inputs,
        model.outputs,
        {name: _pack_type(type) for name, type in model.types.items()},
        {
            name: list(array.flat) if array.dtype == object else None
            for name, array in model.constants.items()
        },
        dict(model.opsets),
        model.overridable,
        {name: _pack_type(type) for name, type in model.declared.items()},
        model.metadata,
        dict(model.origins),
        model.session_options,
    )
    arrays = {name: array for name, array in model.constants.items() if array.dtype != object}
    return msgspec.msgpack.encode(packed), arrays


def unpack(
    data: bytes, arrays: Mapping[str, np.ndarray], custom_operators: Iterable[CustomOperator] = ()
) -> Model:
    """The model that was packed. An array may also come as its bytes in C order, in a `uint8` array."""
    try:
        version = msgspec.msgpack.decode(data, type=_Version).format
        if version != _FORMAT:
            raise ValueError(f"it has format {version}, not {_FORMAT}")
        packed = msgspec.msgpack.decode(data, type=_Packed)
        types = {name: _unpack_type(type) for name, type in packed.types.items()}
        constants = {
            name: _restore(arrays[name] if strings is None else np.array(strings, object), types[name])
            for name, strings in packed.constants.items()
        }
        operations = tuple(map(_unpack_operation, packed.operations))
        declared = {name: _unpack_type(type) for name, type in packed.declared.items()}
    except (msgspec.DecodeError, DecodeError, KeyError, ValueError) as error:
        raise ModelError(
            f"a packed model cannot be read: {error!r}. Use the same version of Trivium on both sides."
        ) from error
    return Model(
        operations,
        packed.inputs,
        packed.outputs,
        types,
        constants,
        packed.opsets,
        {(operator.domain, operator.op_type): operator for operator in custom_operators},
        packed.overridable,
        declared,
        packed.metadata,
        packed.origins,
        packed.session_options,
    )


def _pack_operation(operation: Operation) -> _Operation:
    protos = tuple(attribute.SerializeToString() for attribute in operation.attribute_protos)
    return (
        operation.name,
        operation.op_type,
        operation.inputs,
        operation.outputs,
        protos,
        operation.domain,
        operation.captures,
    )


def _unpack_operation(packed: _Operation) -> Operation:
    name, op_type, inputs, outputs, protos, domain, captures = packed
    attributes = tuple(map(onnx.AttributeProto.FromString, protos))
    return Operation(name, op_type, inputs, outputs, attributes, domain, captures)


def _pack_type(type: ValueType) -> _Type:
    return None if type.dtype is None else element_type(type.dtype), type.shape, type.container


def _unpack_type(packed: _Type) -> ValueType:
    code, shape, container = packed
    return ValueType(None if code is None else DTYPES[code], shape, container)


def _restore(array: np.ndarray, type: ValueType) -> np.ndarray:
    if type.dtype is not None and array.dtype != type.dtype:
        array = array.reshape(-1).view(type.dtype)
    restored = array.reshape(type.sizes)
    restored.setflags(write=False)
    return restored
