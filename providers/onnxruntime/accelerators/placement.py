"""Says which operations an execution provider declines, and which may stay on the CPU inside its subgraph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache

from trivium.graph.model import Model, Operation
from trivium.graph.operators import bodies
from trivium.providers import handover, registry
from trivium.providers.interface import HOST, Device
from trivium.providers.isolation import ask
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators.opening import assignment, open_job
from trivium.providers.onnxruntime.accelerators.vendors import WEBGPU, Job, name_of, vendor_of
from trivium.providers.onnxruntime.accelerators.webgpu_faults import webgpu_faults
from trivium.providers.onnxruntime.session import PROBE
from trivium.providers.onnxruntime.turns import turn_for
from trivium.providers.probing import Prober, isolate

_INDEX_TYPES = ("int32", "int64", "bool")
_MOST_ELEMENTS = 64
"""A constant of another type counts as a scalar or a list of scales up to this size."""
_NEVER_LIGHT = frozenset(("MatMul", "Gemm", "Einsum", "Conv", "TopK", "Unique"))
_INSERTED = frozenset(
    (
        "Cast",
        "Concat",
        "Gather",
        "Identity",
        "Reshape",
        "Shape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    )
)
"""What onnxruntime's own rewrites may add around a provider's nodes. None of it is arithmetic."""


def is_here(device: Device) -> bool:
    """Whether this machine has the device, which may come from another's profile."""
    found = registry.discover(device.emulated, (device.provider,))
    return any(each.id == device.id for each in (*found.devices, *found.on_request))


def declined(device: Device, model: Model, operations: Sequence[Operation]) -> dict[str, str]:
    """The provider is asked in a child process, since it compiles in order to answer."""
    refused = {x.name: reason for x in operations if (reason := _unfit(device, model, x))}
    if name_of(device) == WEBGPU:
        refused |= webgpu_faults(model)
    if fit := [operation for operation in operations if operation.name not in refused]:
        refused |= ask(_left_to_cpu, _answering(device), isolate(model, fit))
    return refused


def unlikely(device: Device, model: Model, operations: Sequence[Operation]) -> dict[str, str]:
    """A cautious answer for an execution provider on another machine."""
    light = bookkeeping(model)
    return {
        operation.name: "the execution provider is not here to ask, so it gets plain float operations only"
        for operation in operations
        if operation.domain
        or bodies(operation.attribute_protos)
        or _unfit(device, model, operation)
        or not (
            operation.name in light
            or all(str(model.types[name].dtype) in ("float32", "float16") for name in operation.writes)
        )
    }


def bookkeeping(model: Model) -> set[str]:
    """The operations that compute only with shapes, indices and masks.

    onnxruntime keeps these on the CPU on purpose, and to cut a subgraph at each would cost far more.
    """
    from_shapes: set[str] = set()
    names: set[str] = set()

    def is_settled(name: str) -> bool:
        constant = model.constants.get(name)
        return name in from_shapes or (constant is not None and constant.size <= _MOST_ELEMENTS)

    for operation in model.operations:
        if operation.op_type in _NEVER_LIGHT or operation.domain or bodies(operation.attribute_protos):
            continue
        if operation.op_type in ("Shape", "Size") or all(map(is_settled, operation.reads)):
            from_shapes.update(operation.writes)
            names.add(operation.name)
        elif all(is_settled(x) or str(model.types[x].dtype) in _INDEX_TYPES for x in operation.reads):
            names.add(operation.name)
    return names


def strays(model: Model, on_cpu: Mapping[str, str]) -> list[str]:
    """The nodes of an optimised session that would do real work on the CPU, unknown to any report."""
    light = bookkeeping(model)
    light_operators = {model.by_name[name].op_type for name in light}
    return [
        f"{name} ({operator})"
        for name, operator in on_cpu.items()
        if name not in light and (name in model.by_name or operator not in _INSERTED | light_operators)
    ]


def _unfit(device: Device, model: Model, operation: Operation) -> str | None:
    for name in (*operation.reads, *operation.writes):
        type = model.types[name]
        if not device.takes_open_shapes and not type.is_static:
            return f"{device.id} needs static shapes, and {name!r} is {type}"
        if device.space != HOST and (type.container or type.dtype == object):
            return f"{device.id} cannot hold {name!r}, which is {type}"
    return None


def _answering(device: Device) -> Device:
    """TensorRT takes minutes to answer, and together with CUDA it runs at least what CUDA does."""
    name = vendor_of(name_of(device)).backed_by or name_of(device)
    capabilities = dict(device.capabilities) | {"execution_provider": name}
    return dataclasses.replace(device, capabilities=tuple(capabilities.items()))


def _left_to_cpu(device: Device, model: Model) -> dict[str, str]:
    """That depends on an operation's neighbours, so the provider is asked about the whole graph."""
    operations = model.operations
    try:
        with turn_for(device):
            on_cpu, taken = assignment(open_job(Job(device, model, PROBE)))
    except Exception as error:
        rejected = _prober(device).refusals(model, operations)
        if not rejected:
            return {x.name: f"onnxruntime rejects the graph: {engine.complaint(error)}" for x in operations}
        rest = [operation for operation in operations if operation.name not in rejected]
        return rejected | (_left_to_cpu(device, isolate(model, rest)) if rest else {})
    light = bookkeeping(model) if model.by_name.keys() - on_cpu.keys() else set()
    refused = {
        x.name: f"{device.id} leaves this {x.op_type} to the CPU"
        for x in operations
        if x.name in on_cpu and x.name not in light
    }
    if on_cpu.keys() - model.by_name.keys():
        # Inlined functions and the bodies of control flow come back under other names.
        unclear = [
            x
            for x in operations
            if x.name not in on_cpu and (x.name not in taken or bodies(x.attribute_protos))
        ]
        for name in _prober(device, whole=True).refusals(model, unclear):
            refused[name] = f"{device.id} leaves part of this {model.by_name[name].op_type} to the CPU"
    return refused


@cache
def _prober(device: Device, whole: bool = False) -> Prober:
    """Finds what fails to load or, with `whole`, what loads only with the CPU's help."""

    def attempt(model: Model) -> str | None:
        # Compilers take a convolution only if its weights are constant.
        asked = model if vendor_of(name_of(device)).caches else handover.without_weights(model)
        try:
            with turn_for(device):
                on_cpu, _ = assignment(open_job(Job(device, asked, PROBE)))
        except Exception as error:
            return f"{device.id} rejects it: {engine.complaint(error)}"
        return "it needs the CPU" if whole and strays(model, on_cpu) else None

    return Prober(attempt)
