"""Takes a model to the intermediate form, and says which operations a device cannot run."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.operators import may_skip_first_elements
from trivium.graph.symbolic.expressions import Inexpressible
from trivium.providers.wgpu import custom, operators
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import fuse
from trivium.providers.wgpu.generation import Generator, Pattern
from trivium.providers.wgpu.ir.caches import Past, Present
from trivium.providers.wgpu.ir.indices import ravel
from trivium.providers.wgpu.ir.node import UINT32, Refusal, building
from trivium.providers.wgpu.ir.tensor import (
    Computed,
    Constant,
    Measured,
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
from trivium.providers.wgpu.kernels.variants import Variant
from trivium.providers.wgpu.operators.call import NEEDS_FIXED_SIZES, Target
from trivium.providers.wgpu.values import Values

_LARGEST_KEYED_CONSTANT = 1024


@dataclass(frozen=True)
class Network:
    """A model's boundary in the intermediate form. Each output is a distinct tensor that a kernel writes."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    """As the model has them. An output's tensor has the same bytes, but may have another shape."""
    errors: tuple[str, ...] = ()
    """If there are any, a last, further output has a flag for each, set where the run must raise it."""


def lower(values: Values, capabilities: Capabilities) -> Network:
    model, target = values.model, Target(capabilities)
    try:
        tensors = {name: _given(name, values, capabilities) for name in model.inputs}
    except Refusal as refusal:
        raise UnsupportedError(f"wgpu cannot take an input: {refusal}. Allow another device.") from None
    for cache in values.caches:
        tensors[cache.input] = Past(tensors[cache.input].shape, tensors[cache.input].dtype, cache.axis)
    for operation in model.operations:
        try:
            _lower_operation(operation, values, tensors, target)
        except Refusal as refusal:
            raise UnsupportedError(
                f"wgpu cannot run {operation.name} ({operation.op_type}): {refusal}. Allow another device."
            ) from None
    results = [tensors.get(name) or _given(name, values, capabilities) for name in model.outputs]
    for cache in values.caches:
        at = model.outputs.index(cache.output)
        results[at] = _in_place(tensors[cache.input], results[at])
    return Network(
        tuple(tensors[name] for name in model.inputs),
        (*_distinct(results), *_flags(target)),
        tuple(result.shape for result in results),
        tuple(message for _, message in target.checks.values()),
    )


def _in_place(past: Tensor, result: Tensor) -> Tensor:
    """Folding removes a concatenation with an empty cache, and what is left must still get its layout."""
    assert isinstance(past, Past)
    if isinstance(result, Present):
        return result
    if past.size:
        raise UnsupportedError(
            "wgpu cannot append to a cache in a step of these sizes. Allow another device."
        )
    return past.written(result.shape[past.axis], (result.shape, lambda i: (i, result[i])))


def _flags(target: Target) -> tuple[Tensor, ...]:
    """The tensor that says which of the checks have failed, if there are any checks."""
    failed = [
        reshape(reduce_axes(cast(wrong, UINT32), range(wrong.rank), "max", 0), (1,))
        for wrong, _ in target.checks.values()
    ]
    return (concatenate(failed, 0),) if failed else ()


def refusals(model: Model, capabilities: Capabilities) -> dict[str, str]:
    """Each operation is compiled alone, as far as WGSL. Operations that are alike share the verdict."""
    values, reasons = Values.typical(model), {}
    verdicts: dict[Hashable, str | None] = {}
    fixed = values.assumptions.fixed if values.assumptions else []
    for operation in model.operations:
        key = _signature(operation, values)
        if key not in verdicts:
            fixed.clear()
            with building:
                reason = _refusal(operation, values, capabilities)
            verdicts[key] = reason or (NEEDS_FIXED_SIZES if fixed else None)
        if reason := verdicts[key]:
            reasons[operation.name] = reason
    return reasons


def _refusal(operation: Operation, values: Values, capabilities: Capabilities) -> str | None:
    if may_skip_first_elements(values.model, operation):
        return "with auto_pad and so long a stride, it starts its windows elsewhere than the reference"
    tensors: dict[str, Tensor] = {}
    try:
        _lower_operation(operation, values, tensors, target := Target(capabilities))
        outputs = _distinct([tensors[name] for name in operation.writes if name in tensors])
        generator = Generator(fuse((*outputs, *_flags(target)), capabilities.bindings), capabilities)
        for pattern in generator.patterns:
            pattern.variants = _quickest_to_write(pattern)
        generator.kernels()
    except (Refusal, UnsupportedError) as refusal:
        return str(refusal)
    except Inexpressible as error:
        return f"it {error}"
    except OverflowError as error:
        return f"a number is too large for a shader: {error}"
    return None


def _quickest_to_write(pattern: Pattern) -> list[Variant]:
    """If one of these fits the device's limits, then so does one of the pattern's own variants."""
    if attention.find(pattern.stage) is None:
        return [Elements()]
    return [
        replace(each, queries=1, keys=1) if isinstance(each, attention.StreamedAttention) else each
        for each in pattern.variants
    ]


def _signature(operation: Operation, values: Values) -> Hashable:
    model = values.model

    def describe(name: str) -> Hashable:
        array = model.constants.get(name)
        if array is None or array.dtype == object:
            return values.outline(name)
        small = array.size <= _LARGEST_KEYED_CONSTANT
        return model.types[name], array.tobytes() if small else array.dtype.kind == "f" or name

    attributes = tuple(proto.SerializeToString() for proto in operation.attribute_protos)
    described = (tuple(map(describe, names)) for names in (operation.inputs, operation.outputs))
    return operation.domain, operation.op_type, attributes, *described


def _given(name: str, values: Values, capabilities: Capabilities) -> Tensor:
    """The tensor for a value that no kernel of this network writes."""
    shape = values.shape(name, capabilities)
    return values.known(name) or Source(shape, values.model.types[name].dtype)


def _lower_operation(
    operation: Operation, values: Values, tensors: dict[str, Tensor], target: Target
) -> None:
    model, capabilities = values.model, target.capabilities
    if operation.writes and all(map(values.is_arithmetic, operation.writes)):
        tensors.update((name, _given(name, values, capabilities)) for name in operation.writes)
        return
    for name in operation.reads:
        if name not in tensors:
            tensors[name] = _given(name, values, capabilities)
    inputs = [tensors[name] if name else None for name in operation.inputs]
    first = Tensor((), bool).serial
    if (operation.domain, operation.op_type) in model.custom_operators:
        results = custom.lower(operation, model, inputs)
    else:
        results = operators.lower(target, operation, model, inputs)
    for name, result in zip(operation.outputs, (*results, *[None] * len(operation.outputs)), strict=False):
        if not name:
            continue
        type, shape = model.types[name], values.shape(name, capabilities)
        if result is None:
            raise Refusal(f"its output {list(operation.outputs).index(name)} has no kernel")
        if (result.shape, result.dtype) != (shape, type.dtype):
            raise Refusal(f"it gives {ValueType(result.dtype, result.shape)} where the model says {type}")
        tensors[name] = result
        _label(result, first, operation.name)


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
        tensor = result.stored if isinstance(result, Present) else _reshaped(result)
        if (
            tensor in outputs
            or isinstance(tensor, Source | Constant | Measured)
            or getattr(tensor, "is_view", False)
        ):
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
