"""Hands a model to an engine with the weights beside the protobuf, which saves copies and its 2 GB limit."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnx.defs
import onnx.numpy_helper

from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.tensors import PACKED_BITS
from trivium.graph.onnx.types import element_type
from trivium.graph.operators import bodies, find_schema, operators_used
from trivium.graph.weights import contiguous

# Shape inference reads small constants, and cannot read external ones.
_INLINE_BYTES = 1024
# Opset 29 gave these more types and modes, and left the meaning of the older ones alone.
_ONLY_WIDENED = {(name, 29) for name in ("Gemm", "GatherND", "ScatterND", "ScatterElements")}


def is_weight(array: np.ndarray) -> bool:
    return array.nbytes > _INLINE_BYTES and array.dtype != object


def stored_bytes(array: np.ndarray) -> np.ndarray:
    """An array's bytes as ONNX lays them out; a view where the layouts agree."""
    if element_type(array.dtype) in PACKED_BITS:
        return np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, np.uint8)
    # Engines copy the bytes, so their alignment does not matter.
    return (array if array.flags.c_contiguous else contiguous(array)).reshape(-1).view(np.uint8)


def serialize(
    model: Model, locate: Callable[[np.ndarray], tuple[str, int]], opset_limits: Mapping[str, int]
) -> bytes:
    """The model's protobuf. `locate` takes each weight's bytes and says at what location and offset the
    engine will find them."""
    model = _without_transposed_views(model)
    weights = {name: array for name, array in model.constants.items() if is_weight(array)}
    proto = to_proto(
        dataclasses.replace(
            model,
            constants={name: array for name, array in model.constants.items() if name not in weights},
            opsets={name: min(value, opset_limits.get(name, value)) for name, value in model.opsets.items()},
        )
    )
    _trim_inputs(proto.graph, model.opsets.get("", 0))
    for name, array in weights.items():
        data = stored_bytes(array)
        location, offset = locate(data)
        tensor = proto.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=element_type(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in (("location", location), ("offset", offset), ("length", data.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
    return proto.SerializeToString()


def _trim_inputs(graph: onnx.GraphProto, opset: int) -> None:
    """Leaves out trailing inputs with empty names. Such a bias of LayerNormalization crashes onnxruntime."""
    for node in graph.node:
        if node.input and not node.input[-1] and (schema := find_schema(node.op_type, node.domain, opset)):
            while len(node.input) > schema.min_input and not node.input[-1]:
                node.input.pop()
        for body in bodies(node.attribute):
            _trim_inputs(body, opset)


def _without_transposed_views(model: Model) -> Model:
    """Turns a weight that is a transposed view back into a Transpose, which engines fold or fuse themselves.

    That saves a copy now, and lets a language model's tied embedding stay one tensor.
    """
    views = [name for name, x in model.constants.items() if is_weight(x) and not x.flags.c_contiguous]
    if not views:
        return model
    constants, types = dict(model.constants), dict(model.types)
    stored = {
        (x.ctypes.data, x.shape, x.dtype): name for name, x in constants.items() if x.flags.c_contiguous
    }
    transposes: list[Operation] = []
    for name in views:
        order = np.argsort(np.negative(constants[name].strides), kind="stable")
        base = constants[name].transpose(order)
        if base.flags.c_contiguous and base.dtype in (np.float32, np.float16):
            source = stored.setdefault((base.ctypes.data, base.shape, base.dtype), f"{name}/trivium.stored")
            constants[source], types[source] = base, ValueType.of(base)
            del constants[name]
            permutation = np.argsort(order).tolist()
            transposes.append(
                Operation.make(f"{name}/trivium.view", "Transpose", [source], [name], perm=permutation)
            )
    return dataclasses.replace(
        model, operations=(*transposes, *model.operations), constants=constants, types=types
    )


def without_weights(model: Model) -> Model:
    """The model with its weights as inputs, for asking an engine about it cheaply."""
    weights = tuple(name for name, array in model.constants.items() if is_weight(array))
    return dataclasses.replace(
        model,
        inputs=(*model.inputs, *weights),
        constants={name: array for name, array in model.constants.items() if not is_weight(array)},
    )


def too_new(operation: Operation, opsets: Mapping[str, int], opset_limits: Mapping[str, int]) -> str | None:
    """Why an operation would change its meaning if the model declared only the opsets an engine knows."""
    for domain, op_type in sorted(operators_used([operation])):
        version = opsets.get(domain, 1)
        limit = opset_limits.get(domain, version)
        while version > limit and onnx.defs.has(op_type, version, domain):
            version = onnx.defs.get_schema(op_type, version, domain).since_version
            if version > limit and (op_type, version) not in _ONLY_WIDENED:
                return f"{op_type} of opset {version} is newer than the engine, which knows opset {limit}"
            version -= 1
    return None
