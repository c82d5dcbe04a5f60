"""Read an ONNX model as it comes into a checked, inlined, sorted, named and typed `Model`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import onnx

from trivium.graph import limits
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError, ModelError
from trivium.graph.model import Metadata, Model, ValueType
from trivium.graph.names import Names, defined_names
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.functions import Inliner
from trivium.graph.onnx.nodes import NodeReader, require_text, sort_operations, text
from trivium.graph.onnx.sources import Opened, Source, open_source
from trivium.graph.onnx.tensors import TensorReader
from trivium.graph.onnx.types import UNKNOWN, shapeless, value_type
from trivium.graph.operators import nested_graphs
from trivium.graph.opsets import OLDEST, align_broadcasts, complete_opsets, loadable_opsets, read_opsets
from trivium.graph.passes.infer import check_bodies, infer_types
from trivium.graph.weights import release_pages

logger = logging.getLogger(__name__)


def load(source: Source | Opened, custom_operators: Iterable[CustomOperator] = ()) -> Model:
    """Read a path, an `hf://` address, bytes or a `ModelProto`. Raises `ModelError` for anything invalid."""
    custom = {(operator.domain, operator.op_type): operator for operator in custom_operators}
    model = _read(open_source(source), custom)
    model = replace(model, opsets=loadable_opsets(model.opsets, model.operations, model.types))
    if model.opsets[""] < OLDEST:
        model = upgraded(model)
    release_pages(model)
    return model


def with_any_shape(model: Model, names: Iterable[str]) -> Model:
    """The loaded model with nothing assumed about the shapes of these inputs."""
    kept = {*model.constants, *model.inputs}.difference(names)
    types = {name: type if name in kept else shapeless(type) for name, type in model.types.items()}
    return infer_types(replace(model, types=types))


def promote(model: Model, names: Iterable[str]) -> Model:
    """Make overridable constants of a model that has not been folded into its last inputs."""
    names = tuple(dict.fromkeys(names))
    for name in names:
        if name not in model.overridable:
            raise DataError(
                f"{name!r} is not an initialiser that the model lets callers override. "
                f"Choose from {list(model.overridable)}."
            )
    # Shapes downstream may have followed from the values that these had.
    types = {**model.types, **{name: shapeless(model.types[name]) for name in model.producers}}
    for name in names:
        declared = model.declared[name]
        types[name] = ValueType(model.constants[name].dtype, declared.shape)
    promoted = replace(
        model,
        inputs=(*model.inputs, *names),
        types=types,
        constants={name: array for name, array in model.constants.items() if name not in names},
        overridable=tuple(name for name in model.overridable if name not in names),
    )
    return infer_types(promoted)


def _read(opened: Opened, custom: Mapping[tuple[str, str], CustomOperator]) -> Model:
    proto, graph = opened.proto, opened.proto.graph
    opsets = read_opsets(proto.opset_import)
    if not opsets and proto.ir_version in (1, 2):
        opsets[""] = 1
    nodes = _inlined_nodes(proto, opsets, custom)
    listed = [value.name for value in graph.input]
    outputs = tuple(value.name for value in graph.output)
    require_text(*listed, *outputs, *(tensor.name for tensor in graph.initializer))
    if not outputs:
        raise ModelError("the model has no outputs. Export it again.")

    def outer_names() -> Iterable[str]:
        yield from defined_names(graph)
        yield from (name for node in nodes for name in node.output)

    reader = NodeReader(TensorReader(opened), outer_names())
    constants = reader.initializers(graph)
    require_text(*constants)
    inputs = tuple(name for name in listed if name not in constants)
    # Before IR version 4, every initialiser had to be listed as an input.
    overridable = tuple(name for name in listed if name in constants) if proto.ir_version >= 4 else ()
    operations = reader.operations(nodes, constants)
    constants.update(reader.hoisted)
    operations = tuple(sort_operations(operations, (*inputs, *constants)))

    declared = {value.name: value_type(value.type) for value in (*graph.output, *graph.input)}
    for (name, axis), size in opened.input_sizes.items():
        shape = declared[name].shape or ()
        if axis < len(shape):
            declared[name] = replace(declared[name], shape=(*shape[:axis], size, *shape[axis + 1 :]))
    types = {name: _input_type(name, declared[name]) for name in inputs}
    types.update((name, ValueType.of(array)) for name, array in constants.items())
    model = Model(
        operations,
        inputs,
        outputs,
        types,
        constants,
        complete_opsets(opsets, operations),
        custom,
        overridable,
        {name: declared[name] for name in (*inputs, *overridable, *outputs)},
        _metadata(proto),
        session_options=opened.session_options,
    )
    for name in outputs:
        if name not in types and name not in model.producers:
            raise ModelError(
                f"the model's output {name!r} is undefined: no input, initialiser or node provides it. "
                "Export the model again."
            )
    check_bodies(model)
    annotations = {value.name: value for value in (*graph.value_info, *graph.output)}

    def hint(name: str) -> ValueType:
        # Declared shapes go stale when a model is edited, and onnxruntime does not hold a model to them.
        return shapeless(value_type(annotations[name].type)) if name in annotations else UNKNOWN

    return infer_types(model, hint)


def _inlined_nodes(
    proto: onnx.ModelProto, opsets: dict[str, int], custom: Mapping[tuple[str, str], CustomOperator]
) -> Sequence[onnx.NodeProto]:
    graph = proto.graph
    nodes = graph.node[:]
    if not proto.functions:
        return nodes
    for owner in (graph, *proto.functions):
        for outer in owner.node:
            for node in (outer, *(inner for body in nested_graphs(outer.attribute) for inner in body.node)):
                require_text(node.name, node.op_type, node.domain, *node.input, *node.output)
                require_text(*(attribute.name for attribute in node.attribute))
    for function in proto.functions:
        require_text(function.name, function.domain)
    graphs = [graph, *(body for node in nodes for body in nested_graphs(node.attribute))]
    names = Names(name for each in graphs for name in defined_names(each))
    return Inliner(proto.functions, opsets, custom.keys(), names).inline(nodes)


def _input_type(name: str, type: ValueType) -> ValueType:
    if not name or (type.dtype is None and type.container is None):
        raise ModelError(f"the model's input {name!r} has no name or no known type. Export the model again.")
    if len(type.shape or ()) > limits.RANK:
        raise ModelError(f"the model's input {name!r} has more than {limits.RANK} dimensions. Merge some.")
    return type


def _metadata(proto: onnx.ModelProto) -> Metadata:
    return Metadata(
        producer_name=text(proto.producer_name),
        producer_version=text(proto.producer_version),
        graph_name=text(proto.graph.name),
        graph_description=text(proto.graph.doc_string),
        domain=text(proto.domain),
        description=text(proto.doc_string),
        version=proto.model_version,
        custom={text(entry.key): text(entry.value) for entry in proto.metadata_props},
    )


def upgraded(model: Model, opset: int = OLDEST) -> Model:
    """The model in a later opset, by default onnxruntime's oldest, or as it is if onnx cannot convert it."""
    import onnx.version_converter

    # The converter needs the weights' types only, so they pass through it as inputs.
    weights = {name: array for name, array in model.constants.items() if array.nbytes >= limits.KIB}
    small = {name: array for name, array in model.constants.items() if name not in weights}
    hollow = to_proto(replace(align_broadcasts(model), inputs=(*model.inputs, *weights), constants=small))
    try:
        converted = _read(
            Opened(onnx.version_converter.convert_version(hollow, opset)), model.custom_operators
        )
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
        ModelError,
    ) as error:
        logger.debug("the model stays at opset %d: %s", model.opsets[""], error)
        return model
    return replace(
        model,
        operations=converted.operations,
        types=converted.types,
        constants={**converted.constants, **weights},
        opsets=converted.opsets,
        overridable=tuple(name for name in model.overridable if name in converted.types),
    )
