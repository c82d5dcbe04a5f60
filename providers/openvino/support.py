"""Says which operations an OpenVINO device cannot run exactly."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from trivium.graph.model import Model, Operation
from trivium.providers.handover import without_weights
from trivium.providers.interface import HOST, Device
from trivium.providers.isolation import ask
from trivium.providers.openvino import engine, operators
from trivium.providers.openvino.compiler import convert, disagreement
from trivium.providers.openvino.exactness import without_exact_form
from trivium.providers.openvino.integers import IntegerBounds
from trivium.providers.probing import Prober, isolate

# These are converted only if their weights are constants.
_NEEDS_WEIGHTS = ("MatMulNBits",)
_MOST_ROUNDS = 8


def refusals(device: Device, model: Model) -> dict[str, str]:
    bounds = IntegerBounds(model, device.precisions[0])
    refused = bounds.refusals() | operators.hiding_nan(model) | without_exact_form(model)
    for operation in model.operations:
        reason = operators.refusal(model, operation, bounds.fed)
        if reason is None and device.space != HOST:
            reason = _accelerator_refusal(device, model, operation)
        if reason is not None:
            refused[operation.name] = reason
    # Each round cuts out what failed, which may leave its readers with less known about their inputs.
    for _ in range(_MOST_ROUNDS):
        failed = _conversion_failures(model, _remaining(model, refused))
        if not failed:
            break
        refused |= failed
    if (
        device.space != HOST
        and not device.emulated
        and engine.target(device) in engine.core().available_devices
    ):
        # The plug-in answers with the driver's compiler, which can abort.
        refused |= ask(_plugin_refusals, device, isolate(model, _remaining(model, refused)))
    return refused


def _plugin_refusals(device: Device, model: Model) -> dict[str, str]:
    return _plugin_prober(engine.target(device)).refusals(model, model.operations)


def _remaining(model: Model, refused: dict[str, str]) -> list[Operation]:
    return [operation for operation in model.operations if operation.name not in refused]


def _accelerator_refusal(device: Device, model: Model, operation: Operation) -> str | None:
    if device.kind == "npu" and operation.op_type not in operators.ON_NPU:
        return f"the NPU does not run {operation.op_type}"
    for name in (*operation.reads, *operation.writes):
        if not model.types[name].is_static:
            return f"the {device.kind.upper()} needs static shapes, and {name!r} is {model.types[name]}"
    if any(0 in model.types[name].sizes for name in operation.reads if name not in model.constants):
        return f"the {device.kind.upper()} does not take empty tensors"
    return None


def _light(model: Model) -> Model:
    return model if any(x.op_type in _NEEDS_WEIGHTS for x in model.operations) else without_weights(model)


def _conversion_failures(model: Model, operations: Sequence[Operation]) -> dict[str, str]:
    """Converts the operations together, since OpenVINO often knows ranks that ONNX's inference does not."""
    if not operations:
        return {}
    try:
        converted = convert(_light(isolate(model, operations)))
    except RuntimeError:
        # One bad operation fails the whole conversion. A new prober forgets kinds that passed elsewhere.
        return Prober(_try_converting).refusals(model, operations) or _first_failure(model, operations)
    problems: dict[str, str] = {}
    for node in converted.get_ops():
        for port in node.outputs():
            for name in port.get_names():
                if name in model.types and (problem := disagreement(model.types[name], port)):
                    problems[name] = problem
    failed: dict[str, str] = {}
    for operation in operations:
        problem = next((problems[name] for name in operation.writes if name in problems), None)
        inherited = [name for name in operation.reads if name in problems]
        # What only inherits a problem is judged again once ONNX's types stand in for its inputs.
        if any(model.types[name].shape is None for name in inherited):
            failed[operation.name] = "OpenVINO needs to know the rank of its inputs"
            problems.update(dict.fromkeys(operation.writes, failed[operation.name]))
        elif problem and not inherited:
            failed[operation.name] = problem
    return failed


def _first_failure(model: Model, operations: Sequence[Operation]) -> dict[str, str]:
    """The operation that ends the shortest prefix that fails, for a failure that needs its context."""
    good, bad = 0, len(operations)
    complaint = "OpenVINO cannot convert it"
    while bad - good > 1:
        middle = (good + bad) // 2
        if problem := _try_converting(isolate(model, operations[:middle])):
            bad, complaint = middle, problem
        else:
            good = middle
    return {operations[bad - 1].name: complaint}


def _try_converting(model: Model) -> str | None:
    try:
        convert(_light(model))
    except RuntimeError as error:
        return f"OpenVINO cannot convert it: {engine.complaint(error)}"
    return None


@cache
def _plugin_prober(target: str) -> Prober:
    def attempt(model: Model) -> str | None:
        try:
            converted = convert(_light(model))
            taken = engine.core().query_model(converted, target)
        except RuntimeError as error:
            return f"the {target} plug-in rejects it: {engine.complaint(error)}"
        left = (node.get_type_name() for node in converted.get_ops() if node.get_friendly_name() not in taken)
        return next((f"the {target} plug-in lacks {name}" for name in left if name != "Constant"), None)

    return Prober(attempt)
