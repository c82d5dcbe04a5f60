"""Says which operations onnxruntime cannot run, by loading one operation of each kind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from trivium.graph.model import Model, Operation
from trivium.graph.operators import bodies
from trivium.providers import handover
from trivium.providers.interface import Device
from trivium.providers.onnxruntime import accelerators, engine
from trivium.providers.onnxruntime.faults import known_fault
from trivium.providers.onnxruntime.options import session_options
from trivium.providers.onnxruntime.session import PROBE, open_session, opset_limits
from trivium.providers.onnxruntime.turns import turn_for
from trivium.providers.probing import Prober, isolate

_CPU = Device(engine.CPU, "cpu", "onnxruntime")


def refusals(device: Device, model: Model) -> dict[str, str]:
    limits = opset_limits(model)
    too_new = any(model.opsets.get(domain, 0) > limit for domain, limit in limits.items())
    refused: dict[str, str] = {}
    typed: list[Operation] = []
    for operation in model.operations:
        reason = known_fault(model, operation)
        if (operation.domain, operation.op_type) in model.custom_operators:
            reason = "it is a custom operator"
        elif too_new:
            reason = reason or handover.too_new(operation, model.opsets, limits)
        if reason is None:
            if _is_typed(model, operation):
                typed.append(operation)
            elif device.id != engine.CPU:
                reason = "the type of an input is unknown"
            elif (operation.domain, operation.op_type) not in _operators():
                reason = f"onnxruntime has no operator {operation.op_type}"
        if reason is not None:
            refused[operation.name] = reason
    if device.id == engine.CPU:
        return refused | _prober(_CPU).refusals(model, typed)
    if accelerators.is_here(device):
        return refused | _left_to_cpu(device, model, typed)
    return refused | _prober(_CPU).refusals(model, typed) | _unlikely(model, typed)


def _is_typed(model: Model, operation: Operation) -> bool:
    """Whether the operation can be loaded alone: a graph's inputs must have types."""
    types = model.types
    return all(types[name].dtype is not None or types[name].container for name in operation.reads)


@cache
def _operators() -> frozenset[tuple[str, str]]:
    state = engine.load().capi._pybind_state
    return frozenset((schema.domain, schema.name) for schema in state.get_all_operator_schema())


@cache
def _prober(device: Device) -> Prober:
    def attempt(model: Model) -> str | None:
        try:
            with turn_for(device):
                open_session(device, handover.without_weights(model), session_options(device, PROBE))
        except Exception as error:
            if len(model.operations) == 1 and type(error).__name__ == "NotImplemented":
                operation = model.operations[0]
                types = ", ".join(
                    dict.fromkeys(str(model.types[x]).partition("[")[0] for x in operation.reads)
                )
                opset = model.opsets.get(operation.domain)
                return f"onnxruntime has no kernel for this {operation.op_type} ({types}; opset {opset})"
            return f"onnxruntime rejects it: {engine.complaint(error)}"
        return None

    return Prober(attempt)


def _left_to_cpu(device: Device, model: Model, operations: Sequence[Operation]) -> dict[str, str]:
    """What an execution provider does not take. That depends on an operation's neighbours, since
    onnxruntime keeps shape arithmetic on the CPU, so it is asked about the whole graph."""
    if not operations:
        return {}
    try:
        with turn_for(device):
            on_cpu, taken = _assignment(device, isolate(model, operations))
    except Exception as error:
        rejected = _prober(device).refusals(model, operations)
        if not rejected:
            return {x.name: f"onnxruntime rejects the graph: {engine.complaint(error)}" for x in operations}
        return rejected | _left_to_cpu(device, model, [x for x in operations if x.name not in rejected])
    refused = {
        x.name: f"{device.id} leaves this {x.op_type} to the CPU" for x in operations if x.name in on_cpu
    }
    if len(on_cpu) > len(refused):
        # Inlined functions and the bodies of control flow come back under other names.
        unclear = [
            operation
            for operation in operations
            if operation.name not in on_cpu
            and (operation.name not in taken or bodies(operation.attribute_protos))
        ]
        for name in _prober(device).refusals(model, unclear):
            refused[name] = f"{device.id} leaves part of this {model.by_name[name].op_type} to the CPU"
    return refused


def _assignment(device: Device, model: Model) -> tuple[set[str], set[str]]:
    """The names of the nodes that stay on the CPU, and of those that the execution provider takes."""
    options = session_options(device, PROBE)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = open_session(device, model, options, cpu_fallback=True)
    on_cpu: set[str] = set()
    taken: set[str] = set()
    for part in session.get_provider_graph_assignment_info():
        (on_cpu if part.ep_name == "CPUExecutionProvider" else taken).update(x.name for x in part.get_nodes())
    return on_cpu, taken


def _unlikely(model: Model, operations: Sequence[Operation]) -> dict[str, str]:
    """A cautious answer for an execution provider on another machine."""
    return {
        operation.name: "the execution provider is not here to ask, so it gets plain float operations only"
        for operation in operations
        if operation.domain
        or bodies(operation.attribute_protos)
        or any(str(model.types[name].dtype) not in ("float32", "float16") for name in operation.writes)
    }
