"""A model's values and metadata, as onnxruntime describes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from trivium.graph.model import Dimension, Model, ValueType
from trivium.graph.onnx.types import type_proto, value_type


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[Dimension]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe_values(model: Model, names: Sequence[str]) -> list[NodeArg]:
    types = [_merged(model.declared.get(name, ValueType()), model.types[name]) for name in names]
    return [
        NodeArg(name, _type_name(proto), _shape(proto))
        for name, proto in zip(names, map(type_proto, types), strict=True)
    ]


def describe_model(model: Model) -> ModelMetadata:
    metadata = model.metadata
    return ModelMetadata(
        metadata.producer_name,
        metadata.graph_name,
        metadata.graph_description,
        metadata.domain,
        metadata.description,
        metadata.version,
        dict(metadata.custom),
    )


def _merged(declared: ValueType, inferred: ValueType) -> ValueType:
    """The file's own description, with the sizes that inference adds."""
    if declared.container is not None or inferred.shape is None:
        return declared if declared != ValueType() else inferred
    if declared.shape is None or len(declared.shape) != len(inferred.shape):
        return inferred
    pairs = zip(declared.shape, inferred.shape, strict=True)
    return ValueType(
        inferred.dtype, tuple(new if isinstance(new, int) or old is None else old for old, new in pairs)
    )


def _shape(proto: onnx.TypeProto) -> list[Dimension]:
    tensor = proto.optional_type.elem_type if proto.HasField("optional_type") else proto
    return list(value_type(tensor).shape or ())


def _type_name(proto: onnx.TypeProto) -> str:
    element = onnx.TensorProto.DataType.Name
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(proto.map_type.key_type).lower()},{_type_name(proto.map_type.value_type)})"
        case _:
            return f"tensor({element(proto.tensor_type.elem_type).lower()})"
