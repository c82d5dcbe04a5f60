"""Operators that are defined by a graph of other operators: ONNX's functions, and `Scan`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx.defs

from trivium.graph.errors import ModelError
from trivium.graph.model import Model, ValueType
from trivium.graph.names import Names
from trivium.graph.onnx.export import type_proto
from trivium.graph.onnx.functions import instantiate
from trivium.graph.onnx.nodes import NodeReader, read_body
from trivium.graph.onnx.tensors import TensorReader
from trivium.graph.opsets import read_opsets
from trivium.graph.passes.fold import fold
from trivium.providers.wgpu.ir.node import Refusal
from trivium.providers.wgpu.ir.tensor import Constant, Tensor, compute, concatenate, reshape
from trivium.providers.wgpu.operators.call import Call, axis_of, replace

_MOST_STEPS = 32
"""Each step of a `Scan` becomes kernels of its own."""


def function(call: Call, *inputs: Tensor | None, **_: Any) -> list[Tensor | None]:
    """Lower the body that ONNX gives for the operator."""
    operation = call.operation
    # onnx's stubs leave out the members that give function bodies.
    schema: Any = onnx.defs.get_schema(operation.op_type, call.opset, operation.domain)
    node = operation.to_proto()
    for name, attribute in schema.attributes.items():
        if name not in operation.attributes and attribute.default_value.name:
            node.attribute.append(attribute.default_value)
    dependent = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    )
    if not versions:
        raise Refusal(f"ONNX does not define it by other operators in opset {call.opset}")
    version = max((each for each in versions if each <= call.opset), default=min(versions))
    if dependent:
        types = [type_proto(_fixed_type(each)) if each else onnx.TypeProto() for each in inputs]
        types += [onnx.TypeProto()] * (len(node.input) - len(types))
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise Refusal("ONNX does not define this form of it by other operators")
    definition = onnx.FunctionProto.FromString(text)
    outer = [*operation.reads, *operation.writes]
    reader, constants = NodeReader(TensorReader(), outer), {}
    operations = reader.operations(instantiate(definition, node, operation.name, Names(outer)), constants)
    given = {name: tensor for name, tensor in zip(operation.inputs, inputs, strict=False) if tensor}
    opsets = {**call.model.opsets, **read_opsets(definition.opset_import)}
    body = Model(tuple(operations), (), operation.writes, {}, constants | reader.hoisted, opsets)
    results = iter(_run(call, body, given))
    return [next(results) if name else None for name in operation.outputs]


def scan(
    call: Call,
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if call.opset < 9:
        raise Refusal("its batched form, of opset 8, is not implemented")
    states, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = [
        axis_of(scan_input_axes[at] if scan_input_axes else 0, each.rank) for at, each in enumerate(scanned)
    ]
    count = scanned[0].shape[axes[0]]
    if not 0 < count <= _MOST_STEPS:
        raise Refusal(f"it has {count} steps, and only 1 to {_MOST_STEPS} are unrolled")

    def element(at: int, step: int) -> Tensor:
        step = count - 1 - step if scan_input_directions and scan_input_directions[at] else step
        x, axis = scanned[at], axes[at]
        return compute(replace(x.shape, axis), lambda i: x[(*i[:axis], step, *i[axis:])])

    operations, constants = read_body(body, call.operation.name, Names())
    outputs = tuple(value.name for value in body.output)
    graph, steps = Model(tuple(operations), (), outputs, {}, constants, call.model.opsets), []
    for step in range(count):
        given = [*states, *(element(at, step) for at in range(num_scan_inputs))]
        named = {value.name: tensor for value, tensor in zip(body.input, given, strict=True)}
        results = _run(call, graph, named)
        states, emitted = results[: len(states)], results[len(states) :]
        steps.append(emitted)
    for at, parts in enumerate(zip(*steps, strict=True)):
        axis = axis_of(scan_output_axes[at] if scan_output_axes else 0, parts[0].rank + 1)
        ordered = parts[::-1] if scan_output_directions and scan_output_directions[at] else parts
        states.append(concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in ordered], axis))
    return states


def _fixed_type(tensor: Tensor) -> ValueType:
    """A body is folded for exact shapes."""
    return ValueType(tensor.dtype, tuple(map(int, tensor.shape)))


def _run(call: Call, body: Model, given: Mapping[str, Tensor]) -> list[Tensor]:
    """Lower an untyped graph on these tensors, after folding the shape arithmetic that they decide."""
    given = {**call.captured, **given}
    constants = {name: tensor.array.view() for name, tensor in given.items() if isinstance(tensor, Constant)}
    constants |= body.constants
    types = {name: ValueType() for operation in body.operations for name in operation.writes}
    types |= {name: ValueType.of(array) for name, array in constants.items()}
    types |= {name: _fixed_type(tensor) for name, tensor in given.items()}
    if not types.keys() >= {*body.outputs, *(name for each in body.operations for name in each.reads)}:
        raise Refusal("its body reads a computed value of the enclosing graph")
    inputs = tuple(name for name in given if name not in constants)
    try:
        model = fold(dataclasses.replace(body, inputs=inputs, types=types, constants=constants))
    except ModelError as error:
        raise Refusal(f"its body does not fit its inputs: {error}") from error
    tensors: dict[str, Tensor] = {
        **given,
        **{name: Constant(array) for name, array in model.constants.items()},
    }
    for operation in model.operations:
        captured = {name: tensors[name] for name in operation.captures}
        try:
            results = call.lower(operation, model, [tensors.get(name) for name in operation.inputs], captured)
        except Refusal as refusal:
            raise Refusal(f"its body holds a {operation.op_type}: {refusal}") from refusal
        tensors.update((name, each) for name, each in zip(operation.outputs, results, strict=True) if each)
    return [tensors[name] for name in body.outputs]
