"""Takes a model to the intermediate form, and says which operations a device cannot run."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.providers.wgpu import custom, operators, storage
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import fuse
from trivium.providers.wgpu.generation import Generator
from trivium.providers.wgpu.ir.node import UINT32, Refusal, building, ravel
from trivium.providers.wgpu.ir.tensor import (
    Computed,
    Constant,
    Source,
    Tensor,
    cast,
    compute,
    concatenate,
    reduce_axes,
    reshape,
)
from trivium.providers.wgpu.kernels import attention
from trivium.providers.wgpu.kernels.elements import Elements
from trivium.providers.wgpu.operators.call import Target

_LARGEST_KEYED_CONSTANT = 1024


@dataclass(frozen=True)
class Network:
    """A model's boundary in the intermediate form. Each output is a distinct tensor that a kernel writes."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    errors: tuple[str, ...] = ()
    """If there are any, a last, further output has a flag for each, set where the run must raise it."""


def lower(model: Model, capabilities: Capabilities) -> Network:
    tensors: dict[str, Tensor] = {}
    target = Target(capabilities)
    for name in model.inputs:
        type = model.types[name]
        if not type.is_static:
            raise UnsupportedError(f"input {name!r} is {type}; wgpu needs fixed sizes. Give samples=.")
        tensors[name] = Source(type.sizes, type.dtype)
    for operation in model.operations:
        try:
            _lower_operation(operation, model, tensors, target)
        except Refusal as refusal:
            raise UnsupportedError(
                f"wgpu cannot run {operation.name} ({operation.op_type}): {refusal}. Allow another device."
            ) from None
    outputs = _distinct([_tensor(name, model, tensors) for name in model.outputs])
    errors = tuple(message for _, message in target.checks.values())
    return Network(tuple(tensors[name] for name in model.inputs), (*outputs, *_flags(target)), errors)


def _flags(target: Target) -> tuple[Tensor, ...]:
    """The tensor that says which of the checks have failed, if there are any checks."""
    failed = [
        reshape(reduce_axes(cast(wrong, UINT32), range(wrong.rank), "max", 0), (1,))
        for wrong, _ in target.checks.values()
    ]
    return (concatenate(failed, 0),) if failed else ()


def refusals(model: Model, capabilities: Capabilities) -> dict[str, str]:
    """Each operation is compiled alone, as far as WGSL. Operations that are alike share the verdict."""
    verdicts: dict[Hashable, str | None] = {}
    reasons = {}
    for operation in model.operations:
        key = _signature(operation, model)
        if key not in verdicts:
            with building:
                verdicts[key] = _refusal(operation, model, capabilities)
        if reason := verdicts[key]:
            reasons[operation.name] = reason
    return reasons


def _refusal(operation: Operation, model: Model, capabilities: Capabilities) -> str | None:
    types = {name: model.types[name] for name in operation.reads if name not in model.constants}
    tensors: dict[str, Tensor] = {
        name: Source(type.sizes, type.dtype) for name, type in types.items() if type.is_static
    }
    try:
        _lower_operation(operation, model, tensors, target := Target(capabilities))
        outputs = _distinct([tensors[name] for name in operation.writes if name in tensors])
        generator = Generator(fuse((*outputs, *_flags(target)), capabilities.bindings), capabilities)
        for pattern in generator.patterns:
            # If the general kernel fits the limits then some variant does, and it is the quickest to write.
            if attention.find(pattern.stage) is None:
                pattern.variants = [Elements()]
        generator.kernels()
    except (Refusal, UnsupportedError) as refusal:
        return str(refusal)
    except OverflowError as error:
        return f"a number is too large for a shader: {error}"
    return None


def _signature(operation: Operation, model: Model) -> Hashable:
    def describe(name: str) -> Hashable:
        array = model.constants.get(name)
        if array is None or array.dtype == object:
            return model.types.get(name)
        small = array.size <= _LARGEST_KEYED_CONSTANT
        return model.types[name], array.tobytes() if small else array.dtype.kind == "f" or name

    attributes = tuple(proto.SerializeToString() for proto in operation.attribute_protos)
    values = (tuple(map(describe, names)) for names in (operation.inputs, operation.outputs))
    return operation.domain, operation.op_type, attributes, *values


def _tensor(name: str, model: Model, tensors: dict[str, Tensor]) -> Tensor:
    if name not in tensors:
        tensors[name] = Constant(model.constants[name])
    return tensors[name]


def _lower_operation(operation: Operation, model: Model, tensors: dict[str, Tensor], target: Target) -> None:
    capabilities = target.capabilities
    for name in operation.reads:
        _check_type(model.types[name], capabilities, divisible=name in model.constants)
    inputs = [_tensor(name, model, tensors) if name else None for name in operation.inputs]
    first = Tensor((), bool).serial
    if (operation.domain, operation.op_type) in model.custom_operators:
        results = custom.lower(operation, model, inputs)
    else:
        results = operators.lower(target, operation, model, inputs)
    for name, result in zip(operation.outputs, (*results, *[None] * len(operation.outputs)), strict=False):
        if not name:
            continue
        type = model.types[name]
        _check_type(type, capabilities)
        if result is None:
            raise Refusal(f"its output {list(operation.outputs).index(name)} has no kernel")
        if (result.shape, result.dtype) != (type.shape, type.dtype):
            raise Refusal(f"it gives {ValueType(result.dtype, result.shape)} where the model says {type}")
        tensors[name] = result
        _label(result, first, operation.name)


def _check_type(type: ValueType, capabilities: Capabilities, *, divisible: bool = False) -> None:
    """Weights are divisible: they are spread over several bindings, as far as shaders can count."""
    if type.container is not None:
        raise Refusal(f"a GPU buffer cannot hold a value of type {type}")
    if type.dtype is None or not type.is_static:
        raise Refusal(f"the shape of a {type} tensor is not known before running")
    if not storage.is_storable(type.dtype):
        raise Refusal(f"WGSL has no type for {type}")
    if type.nbytes > capabilities.binding_bytes and not (divisible and math.prod(type.sizes) < 2**31):
        raise Refusal(
            f"a {type} tensor exceeds the device's binding size, {capabilities.binding_bytes} bytes"
        )


def _label(result: Tensor, first: int, name: str) -> None:
    pending = [result]
    while pending:
        tensor = pending.pop()
        if tensor.serial > first and not tensor.operation:
            tensor.operation = name
            pending += tensor.reads()


def _distinct(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """For each result, a tensor of its own with the same bytes: what it merely reshapes, or else a copy."""
    outputs: dict[Tensor, None] = {}
    for result in results:
        tensor = _reshaped(result)
        if tensor in outputs or isinstance(tensor, Source | Constant) or getattr(tensor, "is_view", False):
            tensor = compute(result.shape, result.__getitem__)
            tensor.operation = result.operation
        outputs[tensor] = None
    return tuple(outputs)


def _reshaped(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Computed) and tensor.is_view and tensor.value.operator == "load":
        base = tensor.value.detail
        same = ravel(tensor.value.arguments, base.shape) is ravel(tensor.axes, tensor.shape)
        if same and base.size == tensor.size:
            return base
    return tensor
