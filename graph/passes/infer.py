"""Check one operation against its schema, and infer the types of its outputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx.checker
import onnx.numpy_helper
import onnx.shape_inference

from trivium.graph import limits
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import ModelError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.names import Names
from trivium.graph.onnx.nodes import read_body
from trivium.graph.onnx.types import (
    DTYPES,
    UNKNOWN,
    clear_shapes,
    element_type,
    merge,
    shapeless,
    type_proto,
    value_type,
)
from trivium.graph.operators import STANDARD_DOMAINS, bodies, find_schema, nested_graphs
from trivium.graph.passes import contrib

logger = logging.getLogger(__name__)

# onnx's C++ exceptions arrive as its own two classes or, from the standard library, as built-in ones.
_ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
    IndexError,
    OverflowError,
    MemoryError,
)
# Common operators whose shapes depend on no operand's values. Leaving the values out lets answers be reused.
_SHAPED_BY_SHAPES = frozenset(
    {"Add", "Div", "Equal", "Mul", "Pow", "Sub", "Where", "Cast", "Identity"}
    | {"Concat", "Conv", "Gather", "Gemm", "MatMul", "Shape", "Transpose"}
)
_FORESTS = frozenset({"TreeEnsembleClassifier", "TreeEnsembleRegressor"})
# Operators on which engines fail whenever inference does, unless a tensor is empty. On others they may take
# more than ONNX allows, and published models rely on it: a signal with no channel axis in STFT, for one.
_STRICT = _SHAPED_BY_SHAPES | {
    "And",
    "Expand",
    "Flatten",
    "Greater",
    "Less",
    "Or",
    "Reshape",
    "Split",
    "Squeeze",
    "TopK",
}
_DISPUTED = frozenset({"AveragePool", "LpPool", "MaxPool", "Resize", "Slice", "Upsample"})
_REMEMBERED_BYTES = 1 * limits.KIB
_DTYPES_BY_NAME = {
    f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": dtype for code, dtype in DTYPES.items()
}
_Data = tuple[np.dtype[Any], tuple[int, ...], bytes]


class Contradiction(Exception):
    """An operation cannot take the types, values or attributes that it is given."""


def infer_types(model: Model, hint: Callable[[str], ValueType] | None = None) -> Model:
    """The model with every output typed. `hint` is asked about values whose dtype cannot be inferred."""
    types = dict(model.types)
    for operation in model.operations:
        try:
            inferred = infer_outputs(operation, model, types, model.constants)
        except Contradiction as error:
            raise ModelError(f"{error}. The model is not valid ONNX: export it again.") from error
        for name, type in zip(operation.outputs, inferred, strict=True):
            if not name:
                continue
            if hint and type.dtype is None and type.container is None:
                type = merge(type, hint(name))
            types[name] = merge(type, types.get(name, UNKNOWN))
    return replace(model, types=types)


def infer_outputs(
    operation: Operation, model: Model, types: Mapping[str, ValueType], constants: Mapping[str, np.ndarray]
) -> Sequence[ValueType]:
    """A type for each output position, given `types` and `constants` in place of the model's own."""
    op_type, domain = operation.op_type, operation.domain
    inputs = tuple([types[name] if name else None for name in operation.inputs])
    version = model.opsets.get(domain, 1)
    schema = find_schema(op_type, domain, version)
    try:
        if custom := model.custom_operators.get((domain, op_type)):
            return _infer_custom(operation, custom, [type for type in inputs if type is not None])
        if schema is None or (schema.deprecated and contrib.is_legacy(domain, op_type)):
            _require_known(operation.name, op_type, domain, version)
            return contrib.infer_outputs(operation, inputs, constants)
        if operation.attribute_protos and bodies(operation.attribute_protos):
            results = _infer_control_flow(operation, schema, types, model.opsets)
            return _refine_loop(operation, model, types, constants, results) if op_type == "Loop" else results
        _check_axes(operation)
        protos = (
            map(_abridged, operation.attribute_protos) if op_type in _FORESTS else operation.attribute_protos
        )
        attributes = tuple([attribute.SerializeToString() for attribute in protos])
        data = ()
        if op_type not in _SHAPED_BY_SHAPES:
            arrays = [constants.get(name) for name in operation.inputs]
            for position, array in tidied_operands(operation, constants).items():
                arrays[position] = array
                inputs = (*inputs[:position], ValueType.of(array), *inputs[position + 1 :])
            data = tuple(map(_data, arrays))
        is_small = sum(map(len, attributes)) <= _REMEMBERED_BYTES
        infer = _infer_standard if is_small else _infer_standard.__wrapped__
        used = tuple(map(bool, operation.outputs))
        try:
            results = infer(op_type, domain, version, attributes, inputs, data, used)
        except onnx.shape_inference.InferenceError as error:
            if op_type in _STRICT and not any(type and 0 in (type.shape or ()) for type in inputs):
                raise
            logger.debug("the shapes of %s are left for the engines to judge: %s", operation.name, error)
            inputs = tuple(type and shapeless(type) for type in inputs)
            return infer(op_type, domain, version, attributes, inputs, (), used)
        if not schema.has_type_and_shape_inference_function:
            return list(map(merge, results, contrib.infer_outputs(operation, inputs, constants)))
        if op_type == "Attention" and not all(type.is_static for type in inputs if type):
            # onnx reads an open length as 0 when it adds up the cache, or divides a width among the heads.
            return [
                replace(type, shape=type.shape and tuple(size or None for size in type.shape))
                for type in results
            ]
        if op_type in _DISPUTED and not domain:
            return _open_disputed_sizes(operation, types, constants, version, results)
        return results
    except _ONNX_ERRORS as error:
        given = ", ".join(str(type) for type in inputs if type is not None) or "no inputs"
        cause = " ".join(str(error).split("==>")[0].split()).rstrip(".")
        raise Contradiction(f"node {operation.name!r} ({op_type}) cannot take {given}: {cause}") from error


def _check_axes(operation: Operation) -> None:
    """onnx leaves some axes unchecked, and engines then count up to them."""
    for attribute in operation.attribute_protos:
        if attribute.name in ("axis", "axes") and max(map(abs, (attribute.i, *attribute.ints))) > limits.RANK:
            raise ValueError(f"its {attribute.name} is out of range")


def tidied_operands(operation: Operation, constants: Mapping[str, np.ndarray]) -> dict[int, np.ndarray]:
    """Replacements, by position, for constants that engines accept at run time but onnx's inference rejects.

    The inference sees them only once they are constants, so folding would otherwise break a working model.
    """
    if operation.domain or operation.op_type not in ("Pad", "Range"):
        return {}
    known = {position: constants[name] for position, name in enumerate(operation.inputs) if name in constants}
    if operation.op_type == "Range":
        return {position: array.reshape(()) for position, array in known.items() if array.shape == (1,)}
    return {3: known[3].astype(np.int64)} if 3 in known and known[3].dtype == np.int32 else {}


def check_bodies(model: Model) -> None:
    """Check the operators, arities and attributes inside bodies, whose types only the engines work out."""
    for operation in model.operations:
        for body in nested_graphs(operation.attribute_protos) if operation.attribute_protos else ():
            for node in body.node:
                version = model.opsets[node.domain]
                if find_schema(node.op_type, node.domain, version) is None:
                    _require_known(node.name, node.op_type, node.domain, version)
                elif not bodies(node.attribute) and not contrib.is_legacy(node.domain, node.op_type):
                    try:
                        _check_node(node, version)
                    except _ONNX_ERRORS as error:
                        cause = str(error).splitlines()[0].rstrip(".")
                        raise ModelError(
                            f"node {node.name!r} inside {operation.name!r} is not valid: {cause}. "
                            "Export the model again."
                        ) from error


def _open_disputed_sizes(
    operation: Operation,
    types: Mapping[str, ValueType],
    constants: Mapping[str, np.ndarray],
    version: int,
    results: Sequence[ValueType],
) -> Sequence[ValueType]:
    """Forget the sizes on which onnx's inference and onnxruntime differ, so that nothing is built on them."""
    op_type, source, inferred = operation.op_type, types[operation.inputs[0]], results[0].shape
    if inferred is None or source.shape is None:
        return results
    actual = list(inferred)
    if op_type == "Slice":
        # Stepping backwards, onnxruntime takes the largest integer to mean the far end.
        ends, steps = (constants.get(name) for name in (*operation.inputs, "", "", "", "")[2:5:2])
        if ends is not None and steps is not None and (steps < 0).any():
            backwards = ends.reshape(-1)[steps.reshape(-1) < 0].tolist()
            actual = [None] * len(actual) if {2**31 - 1, 2**63 - 1} & set(backwards) else actual
    elif op_type in ("Resize", "Upsample"):
        # onnxruntime multiplies by the scales in float32, and onnx in float64.
        name = (*operation.inputs, "", "")[1 if version < 11 else 2]
        scales = constants[name].reshape(-1) if name in constants else operation.attributes.get("scales", ())
        for axis, scale in zip(operation.attributes.get("axes", range(len(actual))), scales, strict=False):
            if isinstance(size := source.shape[axis], int):
                with np.errstate(over="ignore"):
                    actual[axis] = int(np.float32(size) * np.float32(scale))
    elif version < 22 and operation.attributes.get("ceil_mode"):
        # onnxruntime drops a window that starts in the padding, which ONNX came to in opset 22.
        attributes = tuple(attribute.SerializeToString() for attribute in operation.attribute_protos)
        actual = _infer_standard(op_type, "", 22, attributes, (source,), (), (True,))[0].shape or actual
    agreed = tuple(ours if ours == theirs else None for ours, theirs in zip(inferred, actual, strict=True))
    return results if agreed == inferred else [ValueType(type.dtype, agreed) for type in results]


def _require_known(name: str, op_type: str, domain: str, version: int) -> None:
    if op_type and (domain not in STANDARD_DOMAINS or contrib.is_legacy(domain, op_type)):
        return
    remedy = "Export the model again, or give the operator its own domain and a CustomOperator."
    if onnx.defs.has(op_type, domain):
        remedy = "It came in a later opset: export the model with that one."
    raise ModelError(
        f"node {name!r} has the unknown operator {op_type!r}, which is not in opset {version} of "
        f"{domain or 'ai.onnx'}. {remedy}"
    )


def _abridged(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    """A forest's tables have millions of rows, on which no type depends."""
    if not attribute.name.startswith(("nodes_", "class_", "target_")) or attribute.HasField("t"):
        return attribute
    rows = {"ints": attribute.ints[:1], "floats": attribute.floats[:1], "strings": attribute.strings[:1]}
    return onnx.AttributeProto(name=attribute.name, type=attribute.type, **rows)


def _data(array: np.ndarray | None) -> _Data | None:
    """A constant in hashable form, if it is small enough to be a shape, a list of axes or of scales."""
    if array is None or array.dtype == object or array.size > (1024 if array.dtype.kind == "i" else 16):
        return None
    return array.dtype, array.shape, array.tobytes()


@lru_cache(maxsize=8192)
def _infer_standard(
    op_type: str,
    domain: str,
    version: int,
    attributes: tuple[bytes, ...],
    inputs: tuple[ValueType | None, ...],
    data: tuple[_Data | None, ...],
    outputs: tuple[bool, ...],
) -> tuple[ValueType, ...]:
    """Takes no names, so that the layers of a network, and its specialisations, share answers."""
    schema = find_schema(op_type, domain, version)
    assert schema is not None
    input_names = ["" if type is None else f"input{index}" for index, type in enumerate(inputs)]
    output_names = [f"output{index}" if used else "" for index, used in enumerate(outputs)]
    node = onnx.NodeProto(op_type=op_type, domain=domain, input=input_names, output=output_names)
    for attribute in attributes:
        node.attribute.add().MergeFromString(attribute)
    found: Mapping[str, bytes] = {}
    if any(type is not None and type.dtype is None and type.container is None for type in inputs):
        _check_node(node, version)
    else:
        types = {name: _serialise(type) for name, type in zip(input_names, inputs, strict=True) if type}
        tensors = {
            name: onnx.numpy_helper.from_array(np.ndarray(each[1], each[0], each[2])).SerializeToString()
            for name, each in zip(input_names, data, strict=False)
            if each is not None
        }
        # The public wrapper would serialise and parse every type again on each call.
        found = schema._infer_node_outputs(node.SerializeToString(), types, tensors, {}, {domain: version})  # pyright: ignore
    results = []
    for index, name in enumerate(output_names):
        type = _parse(found.get(name, b""))
        if name and type.dtype is None and type.container is None:
            type = ValueType(_constrained_dtype(schema, node, inputs, index), type.shape)
        results.append(type)
    return tuple(results)


@lru_cache(maxsize=4096)
def _serialise(type: ValueType) -> bytes:
    return type_proto(type).SerializeToString()


@lru_cache(maxsize=4096)
def _parse(serialised: bytes) -> ValueType:
    proto = onnx.TypeProto.FromString(serialised)
    if any(dimension.dim_value < 0 for dimension in proto.tensor_type.shape.dim):
        # onnxruntime aborts on such a size if a Slice reads it.
        raise ValueError("its result would have a negative size")
    type = value_type(proto)
    if len(type.shape or ()) > limits.RANK:
        raise ValueError(f"its result would have more than {limits.RANK} dimensions")
    return type


def _check_node(node: onnx.NodeProto, version: int) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {node.domain: version}
    onnx.checker.check_node(node, context)


def _constrained_dtype(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[ValueType | None], index: int
) -> np.dtype[Any] | None:
    """The dtype of an output, as far as the schema's type constraints alone decide it."""
    if node.op_type == "Cast":
        return next((DTYPES.get(attribute.i) for attribute in node.attribute if attribute.name == "to"), None)
    formal = schema.outputs[min(index, len(schema.outputs) - 1)]
    if len(formal.types) == 1:
        return _DTYPES_BY_NAME.get(next(iter(formal.types)))
    for position, type in enumerate(inputs):
        parameter = schema.inputs[min(position, len(schema.inputs) - 1)]
        if (
            type
            and type.dtype is not None
            and parameter.is_homogeneous
            and parameter.type_str == formal.type_str
        ):
            return type.dtype
    return None


def _infer_control_flow(
    operation: Operation,
    schema: onnx.defs.OpSchema,
    types: Mapping[str, ValueType],
    opsets: Mapping[str, int],
) -> list[ValueType]:
    node = operation.to_proto()
    if any(each.name == "num_scan_inputs" and not 0 < each.i <= len(node.input) for each in node.attribute):
        raise ValueError("its num_scan_inputs is out of range")
    for body in nested_graphs(node.attribute):
        for value in (*body.input, *body.output, *body.value_info):
            clear_shapes(value.type)
    scope = {name: _serialise(types[name]) for name in operation.reads}
    found: Mapping[str, bytes] = {}
    try:
        if all(scope.values()):
            found = schema._infer_node_outputs(node.SerializeToString(), scope, {}, {}, dict(opsets))  # pyright: ignore
    except onnx.shape_inference.InferenceError as error:
        # A branch that these shapes never take need not make sense for them.
        logger.debug("the bodies of %s keep their declared types: %s", operation.name, error)
    declared = [value_type(value.type) for value in bodies(node.attribute)[0].output]
    # A Loop's body puts its condition first. A SequenceMap's gives elements, not sequences.
    declared = {"If": declared, "Scan": declared, "Loop": declared[1:]}.get(operation.op_type)
    if declared is None:
        declared = [UNKNOWN] * len(operation.outputs)
    if len(declared) < len(operation.outputs) or (
        operation.op_type == "If"
        and any(len(body.output) != len(operation.outputs) or body.input for body in bodies(node.attribute))
    ):
        raise ValueError("its bodies do not have the inputs and outputs that it needs")
    return [
        merge(_parse(found.get(name, b"")), fallback)
        for name, fallback in zip(operation.outputs, declared, strict=False)
    ]


def _refine_loop(
    operation: Operation,
    model: Model,
    types: Mapping[str, ValueType],
    constants: Mapping[str, np.ndarray],
    results: list[ValueType],
) -> list[ValueType]:
    """Keep the shapes of carried values, which onnx forgets, if one pass through the body preserves them."""
    body = operation.attributes["body"]
    initial = [types.get(name, UNKNOWN) for name in operation.inputs[2:]]
    if len(body.input) != len(initial) + 2 or len(body.output) <= len(initial):
        raise ValueError("its body does not have the inputs and outputs that it needs")
    carried = [type if type.is_static else shapeless(type) for type in initial]
    operations, known = read_body(body, operation.name, Names())
    known.update((name, constants[name]) for name in operation.captures if name in constants)
    scope = {name: types[name] for name in operation.captures}
    scope.update((name, ValueType.of(array)) for name, array in known.items())
    counters = [ValueType(np.dtype("int64")), ValueType(np.dtype("bool"))]
    scope.update(zip((value.name for value in body.input), (*counters, *carried), strict=True))
    try:
        for inner in operations:
            scope.update(zip(inner.outputs, infer_outputs(inner, model, scope, known), strict=True))
    except Contradiction as error:
        logger.debug("%s may never run with these shapes: %s", operation.name, error)
        return results
    final = [scope[value.name] for value in body.output[1:]]
    if any(before.is_static and before != after for before, after in zip(carried, final, strict=False)):
        return results
    return [*map(merge, results, carried), *results[len(carried) :]]


def _infer_custom(
    operation: Operation, custom: CustomOperator, inputs: Sequence[ValueType]
) -> list[ValueType]:
    count = len(operation.outputs)
    if custom.infer is None:
        return [inputs[0] if inputs else UNKNOWN] * count
    if any(type.dtype is None or type.shape is None for type in inputs):
        return [UNKNOWN] * count
    is_static = all(type.is_static for type in inputs)
    # The caller's function is promised numbers, so for open shapes it is asked for the dtypes only.
    arguments = [
        (tuple(size if isinstance(size, int) else 1 for size in type.shape or ()), type.dtype)
        for type in inputs
    ]
    try:
        results = [
            ValueType(DTYPES[element_type(np.dtype(dtype))], tuple(_size(size) for size in shape))
            for shape, dtype in custom.infer(*arguments, **operation.attributes)
        ]
        if len(results) != count:
            raise ValueError(f"it describes {len(results)} outputs, and the node has {count}")
    except Exception as error:
        if not is_static:
            logger.debug("%s stays untyped until its shapes are known: %r", operation.name, error)
            return [UNKNOWN] * count
        raise ValueError(f"the custom operator's infer function failed with {error!r}") from error
    return results if is_static else [ValueType(type.dtype) for type in results]


def _size(size: Any) -> int | None:
    return None if size is None or size < 0 else int(size)
