"""Says which operations onnxruntime cannot run, by loading one operation of each kind."""

from __future__ import annotations

from functools import cache

from trivium.graph.model import Model, Operation
from trivium.providers import handover
from trivium.providers.interface import Device
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.faults import known_fault
from trivium.providers.onnxruntime.options import session_options
from trivium.providers.onnxruntime.session import PROBE, open_session, opset_limits
from trivium.providers.probing import Prober

_CPU = Device(engine.CPU, "cpu", "onnxruntime")


def known_refusals(model: Model) -> dict[str, str]:
    """Those that take no session to find out."""
    limits = opset_limits(model)
    too_new = any(model.opsets.get(domain, 0) > limit for domain, limit in limits.items())
    refused: dict[str, str] = {}
    for operation in model.operations:
        reason = known_fault(model, operation)
        if (operation.domain, operation.op_type) in model.custom_operators:
            reason = "it is a custom operator"
        elif too_new:
            reason = reason or handover.too_new(operation, model.opsets, limits)
        if reason is not None:
            refused[operation.name] = reason
    return refused


def refusals(device: Device, model: Model) -> dict[str, str]:
    refused = known_refusals(model)
    typed: list[Operation] = []
    for operation in model.operations:
        if operation.name in refused:
            continue
        if _is_typed(model, operation):
            typed.append(operation)
        elif device.id != engine.CPU:
            refused[operation.name] = "the type of an input is unknown"
        elif (operation.domain, operation.op_type) not in _operators():
            refused[operation.name] = f"onnxruntime has no operator {operation.op_type}"
    if device.id == engine.CPU:
        return refused | _prober().refusals(model, typed)
    from trivium.providers.onnxruntime.accelerators import placement

    if placement.is_here(device):
        return refused | placement.declined(device, model, typed)
    return refused | _prober().refusals(model, typed) | placement.unlikely(device, model, typed)


def _is_typed(model: Model, operation: Operation) -> bool:
    """Whether the operation can be loaded alone: a graph's inputs must have types."""
    types = model.types
    return all(types[name].dtype is not None or types[name].container for name in operation.reads)


@cache
def _operators() -> frozenset[tuple[str, str]]:
    state = engine.load().capi.onnxruntime_pybind11_state
    return frozenset((schema.domain, schema.name) for schema in state.get_all_operator_schema())


@cache
def _prober() -> Prober:
    def attempt(model: Model) -> str | None:
        try:
            open_session(handover.without_weights(model), session_options(_CPU, PROBE))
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
