"""Write a `Model` as ONNX."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import onnx.helper
import onnx.numpy_helper

from trivium.graph import limits
from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.graph.onnx.tensors import PACKED_BITS, stored_bytes
from trivium.graph.onnx.types import element_type, type_proto
from trivium.graph.weights import contiguous

__all__ = ["EXTERNAL_LOCATION", "to_proto", "type_proto"]

EXTERNAL_LOCATION = "weights.bin"
"""The file that external-data stubs name. Their offsets lay the arrays out in order, 64-byte aligned."""

_OLDEST_IR, _NEWEST_IR = 8, 14
_PROTOBUF_BYTES = 2 * limits.GIB - 1


def to_proto(model: Model, external: Callable[[str, np.ndarray], bool] | None = None) -> onnx.ModelProto:
    """The model as ONNX. Constants that `external` picks, other than strings, become stubs with no data."""
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opsets.items()]
    needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    proto = onnx.ModelProto(
        ir_version=min(max(needed, _OLDEST_IR), _NEWEST_IR), producer_name="trivium", opset_import=imports
    )
    graph = proto.graph
    graph.name = model.metadata.graph_name or "graph"
    for operation in model.operations:
        graph.node.add(
            name=operation.name,
            op_type=operation.op_type,
            domain=operation.domain,
            input=operation.inputs,
            output=operation.outputs,
            attribute=operation.attribute_protos,
        )
        # Nothing else would tell a reader the types of values from operators that onnx does not define.
        if operation.domain:
            for name in operation.writes:
                if name not in model.outputs and model.types[name].dtype is not None:
                    graph.value_info.append(_value_info(name, model.types[name]))
    graph.input.extend(_value_info(name, model.types[name]) for name in model.inputs)
    graph.output.extend(_value_info(name, model.types[name]) for name in model.outputs)

    stubs = {
        name
        for name, array in model.constants.items()
        if external and array.dtype != object and external(name, array)
    }
    size = sum(array.nbytes for name, array in model.constants.items() if name not in stubs)
    if size > _PROTOBUF_BYTES:
        raise UnsupportedError(
            f"the model has {size / limits.GIB:.1f} GiB of weights, and one ONNX message holds 2 GiB. "
            "Keep the weights as external data."
        )
    offset = 0
    for name, array in model.constants.items():
        data_type = element_type(array.dtype)
        if name in stubs:
            length = stored_bytes(data_type, array.size)
            tensor = graph.initializer.add(name=name, data_type=data_type, dims=array.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", EXTERNAL_LOCATION), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
            offset += length + -length % 64
        elif data_type == onnx.TensorProto.STRING or data_type in PACKED_BITS:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            data = (array if array.flags.c_contiguous else contiguous(array)).tobytes()
            graph.initializer.add(name=name, data_type=data_type, dims=array.shape, raw_data=data)
    return proto


def _value_info(name: str, type: ValueType) -> onnx.ValueInfoProto:
    if type.dtype is None and type.container is None:
        return onnx.ValueInfoProto(name=name)
    return onnx.ValueInfoProto(name=name, type=type_proto(type))
