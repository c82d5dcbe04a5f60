"""Convert between ONNX's type descriptions and `ValueType`."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx.helper

from trivium.graph.errors import ModelError
from trivium.graph.model import Dimension, ValueType

UNKNOWN = ValueType()
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in onnx.helper.get_all_tensor_dtypes()
}
"""The numpy dtype of each ONNX element type."""
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def element_type(dtype: np.dtype[Any]) -> int:
    """ONNX's code for a numpy dtype."""
    code = onnx.TensorProto.STRING if dtype.kind in "US" else _CODES.get(dtype)
    if code is None:
        raise ModelError(f"ONNX has no element type for numpy's {dtype}. Convert the array with astype().")
    return code


def type_proto(type: ValueType) -> onnx.TypeProto:
    """The ONNX form of a type. It is empty if not even the dtype is known."""
    if type.container is not None:
        return onnx.TypeProto.FromString(type.container)
    proto = onnx.TypeProto()
    if type.dtype is None:
        return proto
    proto.tensor_type.elem_type = element_type(type.dtype)
    if type.shape is not None:
        shape = proto.tensor_type.shape
        shape.SetInParent()
        for size in type.shape:
            dimension = shape.dim.add()
            if isinstance(size, str):
                dimension.dim_param = size
            elif size is not None:
                dimension.dim_value = size
    return proto


def value_type(proto: onnx.TypeProto) -> ValueType:
    """The `ValueType` of an ONNX type. Negative sizes, which exporters write for open ones, are open."""
    kind = proto.WhichOneof("value")
    if kind is None:
        return UNKNOWN
    if kind != "tensor_type":
        return ValueType(container=proto.SerializeToString())
    tensor = proto.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueType(DTYPES.get(tensor.elem_type), shape)


def clear_shapes(proto: onnx.TypeProto) -> None:
    """Remove every shape from a type, in place."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            proto.tensor_type.ClearField("shape")
        case "sequence_type":
            clear_shapes(proto.sequence_type.elem_type)
        case "optional_type":
            clear_shapes(proto.optional_type.elem_type)
        case "map_type":
            clear_shapes(proto.map_type.value_type)


def shapeless(type: ValueType) -> ValueType:
    """A type with all that it says about shapes forgotten."""
    if type.container is None:
        return ValueType(type.dtype)
    proto = type_proto(type)
    clear_shapes(proto)
    return value_type(proto)


def merge(new: ValueType, old: ValueType) -> ValueType:
    """All that two accounts of one value say. Where they differ, `new` holds."""
    if new is old or old is UNKNOWN or new.container is not None:
        return new
    if new.dtype is None and old.container is not None:
        return old
    shape = new.shape
    if shape is None:
        shape = old.shape
    elif old.shape is not None and shape != old.shape and len(shape) == len(old.shape):
        shape = tuple(
            theirs if ours is None or (isinstance(ours, str) and isinstance(theirs, int)) else ours
            for ours, theirs in zip(shape, old.shape, strict=True)
        )
    if new.dtype is None:
        return ValueType(old.dtype, shape)
    return new if shape is new.shape else ValueType(new.dtype, shape)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    name = dimension.dim_param
    # Protobuf hands back bytes for text that is not UTF-8.
    return name if name and isinstance(name, str) else None
