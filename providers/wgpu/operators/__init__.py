"""Lowers ONNX operations to the intermediate form. `table.py` lists the operators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence

import onnx.defs

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, Operation
from trivium.providers.wgpu import storage
from trivium.providers.wgpu.ir.node import Refusal
from trivium.providers.wgpu.ir.tensor import Tensor
from trivium.providers.wgpu.operators.call import Call, Lowering
from trivium.providers.wgpu.operators.table import MOVING, NEWEST_OPSET, OPERATORS

_ROUNDING = {
    "Floor",
    "Ceil",
    "Round",
    "Cast",
    "Mod",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
}

_signature = functools.cache(inspect.signature)


def lower(operation: Operation, model: Model, inputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The operation's outputs by position, with the model's types. Raises `Refusal` with the reason."""
    readers = (reader for name in operation.writes for reader in model.readers.get(name, ()))
    is_rounded = any(reader.op_type in _ROUNDING for reader in readers)
    try:
        outputs = _lower(operation, model.opsets, inputs, is_rounded)
    except UnsupportedError as error:
        raise Refusal(str(error)) from error
    for name, tensor in zip(operation.outputs, outputs, strict=True):
        declared = model.types.get(name)
        if (
            tensor
            and declared
            and declared.is_static
            and (declared.dtype, declared.shape) != (tensor.dtype, tensor.shape)
        ):
            raise Refusal(
                f"the model declares {declared} for {name!r}, but it gives {tensor.dtype}{list(tensor.shape)}"
            )
    return outputs


def _lower(
    operation: Operation, opsets: Mapping[str, int], inputs: Sequence[Tensor | None], is_rounded: bool = False
) -> list[Tensor | None]:
    key = f"{operation.domain}.{operation.op_type}".removeprefix(".")
    if key not in OPERATORS:
        raise Refusal(f"there is no WGSL kernel for {key}")
    opset = opsets.get(operation.domain, 1)
    if (
        opset > NEWEST_OPSET
        and onnx.defs.has(key)
        and onnx.defs.get_schema(key, opset).since_version > NEWEST_OPSET
    ):
        raise Refusal(f"{key} has changed since opset {NEWEST_OPSET}, the newest that the kernels follow")
    if "double" in [storage.family(each.dtype) for each in inputs if each] and key not in MOVING:
        raise Refusal("WGSL has no float64 arithmetic")
    result = _invoke(
        OPERATORS[key], Call(operation.op_type, opset, operation.outputs, is_rounded), inputs, operation
    )
    outputs = [result] if isinstance(result, Tensor) else list(result)
    outputs += [None] * (len(operation.outputs) - len(outputs))
    if missing := [
        name for name, tensor in zip(operation.outputs, outputs, strict=False) if name and not tensor
    ]:
        raise Refusal(f"its output {missing[0]!r} is not implemented")
    return [tensor if name else None for name, tensor in zip(operation.outputs, outputs, strict=False)]


def _invoke(
    lowering: Lowering, call: Call, inputs: Sequence[Tensor | None], operation: Operation
) -> Tensor | Sequence[Tensor | None]:
    signature, given = _signature(lowering), list(inputs)
    while given and given[-1] is None:
        given.pop()
    try:
        bound = signature.bind(call, *given, **operation.attributes)
    except TypeError as error:
        raise Refusal(f"this form of {call.op_type} is not implemented: {error}") from error
    for name in [name for name, value in bound.arguments.items() if value is None]:
        if signature.parameters[name].default is inspect.Parameter.empty:
            raise Refusal(f"its input {name!r} is missing")
        bound.arguments[name] = signature.parameters[name].default
    return lowering(*bound.args, **bound.kwargs)
