"""Facts about operators: their schemas, their bodies, their padding, and whether they are random."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np
import onnx
import onnx.defs

from trivium.graph.model import Model, Operation

STANDARD_DOMAINS = frozenset({"", "ai.onnx.ml"})
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# The position of each dropout operator's `training_mode` input.
_DROPOUTS = {"Dropout": 2, "BitmaskDropout": 2, "BiasDropout": 4, "BitmaskBiasDropout": 4}
_MAY_BE_RANDOM = _RANDOM | _DROPOUTS.keys() | {"Sampling"}
# The position of the input whose shape gives the window, where no attribute does.
_WINDOWED = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool", "QLinearAveragePool"), 0),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "FusedConv"), 1),
    "QLinearConv": 3,
}


@lru_cache(maxsize=4096)
def find_schema(op_type: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    """ONNX's definition of an operator at an opset version, if it has one."""
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def bodies(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    """The graphs among a node's attributes."""
    found = []
    for attribute in attributes:
        if attribute.type == onnx.AttributeProto.GRAPH:
            found.append(attribute.g)
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            found.extend(attribute.graphs)
    return found


def nested_graphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    """The graphs among a node's attributes, and all graphs inside those."""
    for body in bodies(attributes):
        yield body
        for node in body.node:
            yield from nested_graphs(node.attribute)


def operators_used(operations: Iterable[Operation]) -> set[tuple[str, str]]:
    """The domain and type of every operator, also inside bodies."""
    used = set()
    for operation in operations:
        used.add((operation.domain, operation.op_type))
        if operation.attribute_protos:
            for body in nested_graphs(operation.attribute_protos):
                used.update((node.domain, node.op_type) for node in body.node)
    return used


def least_auto_padding(model: Model, operation: Operation) -> int:
    """The least padding that `auto_pad=SAME_*` may ask of an axis, or 0 if none is negative.

    It is negative where a stride is longer than the window. ONNX does not say where such windows start:
    from -2 down, onnxruntime skips the first elements, and other engines do not.
    """
    get = operation.attributes.get
    if operation.op_type not in _WINDOWED or not get("auto_pad", "").startswith("SAME"):
        return 0
    strides = get("strides", ())
    unknown = (None,) * len(strides)

    def spatial(position: int) -> tuple[int | str | None, ...]:
        return (model.types[operation.inputs[position]].shape or ())[2:] or unknown

    sizes = unknown if operation.op_type == "ConvTranspose" else spatial(0)
    kernel = get("kernel_shape") or spatial(_WINDOWED[operation.op_type])
    dilations = get("dilations") or [1] * len(strides)
    least = 0
    for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=False):
        reach = (taps - 1) * dilation + 1 if isinstance(taps, int) else 1
        left_for_last = (size - 1) % stride + 1 if isinstance(size, int) and stride > 0 else stride
        least = min(least, reach - left_for_last)
    return least


def may_skip_first_elements(model: Model, operation: Operation) -> bool:
    """Whether onnxruntime may start this operation's windows inside the input."""
    return operation.op_type != "ConvTranspose" and least_auto_padding(model, operation) < -1


def is_random(operation: Operation, model: Model) -> bool:
    """Whether two runs on the same inputs may differ. A dropout counts unless training is known to be off."""
    if _draws(operation.domain, operation.op_type, operation.inputs, model.constants):
        return True
    graphs = list(nested_graphs(operation.attribute_protos))
    suspects = [node for body in graphs for node in body.node if node.op_type in _MAY_BE_RANDOM]
    if not suspects:
        return False
    flags = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for body in graphs
        for tensor in body.initializer
        if tensor.data_type == onnx.TensorProto.BOOL
    }
    constants = {**model.constants, **flags}
    return any(_draws(node.domain, node.op_type, tuple(node.input), constants) for node in suspects)


def _draws(domain: str, op_type: str, inputs: tuple[str, ...], constants: Mapping[str, np.ndarray]) -> bool:
    if op_type not in _MAY_BE_RANDOM or domain not in ("", "com.microsoft"):
        return False
    if op_type not in _DROPOUTS:
        return True
    position = _DROPOUTS[op_type]
    training = inputs[position] if position < len(inputs) else ""
    return bool(training) and (training not in constants or bool(constants[training].any()))
