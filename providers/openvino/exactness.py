"""Gives OpenVINO an exact form of the operations that it would compute loosely."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.passes import exact, forms, rewrite
from trivium.graph.passes.sensitivity import ahead_of_layers, constant_size, decisive, magnified
from trivium.providers.openvino import engine

# OpenVINO turns (x - c) * k into x * k - c * k, and merges two additions. That is out by a rounding of c.
_LARGE_OFFSET = 64.0
_ABSORBS_OFFSETS = frozenset({"Add", "Sub", "Mul", "Div", "Conv", "MatMul", "Gemm", "BatchNormalization"})
# Those of GELU and hard swish.
_FUSED_CONSTANTS = (2**0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 1 / 6)
_MATCHED_WITHIN = 1.1e-3


def with_exact_forms(model: Model) -> Model:
    # Ranks come first, since such an operation may need another form as well.
    raising = {each.name: exact.equal_ranks for each in model.operations if exact.raises_rank(model, each)}
    model = rewrite.with_rules(model, raising)
    return rewrite.with_rules(model, _rules(model))


def without_exact_form(model: Model) -> dict[str, str]:
    """Refusals of the operations that need an exact form, where their opset or types allow none."""
    return {
        name: f"OpenVINO's {model.by_name[name].op_type} is inexact here, and it has no exact form"
        for name, rule in _rules(model).items()
        if rewrite.write_form(model, model.by_name[name], rule.__name__, rule) is None
    }


def _rules(model: Model) -> dict[str, forms.Rule]:
    small, deciding, quotients = magnified(model), decisive(model), _exact_quotients(model)
    raw = ahead_of_layers(model) if any(each.op_type == "Gelu" for each in model.operations) else ()
    rules: dict[str, forms.Rule] = {}
    for operation in model.operations:
        result = operation.writes[0] if operation.writes else ""
        if operation.domain or getattr(model.types.get(result), "dtype", None) not in ("float32", "float16"):
            continue
        readers = {reader.op_type for reader in model.readers.get(result, ())}
        match operation.op_type:
            # As part of Mish it is fused into a kernel that is accurate.
            case "Softplus" if not _is_in_mish(model, operation):
                rules[operation.name] = forms.softplus
            case "Elu" | "Celu" | "Selu" if result in small:
                rules[operation.name] = exact.exponential_unit
            case "Erf" if result in small:
                rules[operation.name] = exact.series_near_zero
            case "LpNormalization":
                rules[operation.name] = exact.lp_normalization
            # What is subtracted ahead of a softmax may be any large number.
            case "ReduceMax" | "ReduceMin" if readers != {"Sub"} or result in model.outputs:
                rules[operation.name] = exact.extreme
            # Its own multiplies by a mask, which turns an infinity into a NaN.
            case "Shrink" | "ThresholdedRelu":
                rules[operation.name] = forms.function_body
            # With AVX-512, infinity gives NaN. Behind a layer an infinity is lost anyway, and fusing matters.
            case "Gelu" if operation.inputs[0] in raw:
                rules[operation.name] = exact.levelled_gate
            case "Pow" if _may_invert_root_of_minus_zero(model, operation):
                rules[operation.name] = exact.inverse_power
            # Fused into the layer before it, a division swaps its operands.
            case "Div" if operation.inputs[0] in model.constants and operation.inputs[1] in model.producers:
                rules[operation.name] = exact.hidden_dividend
            case "Add" | "Mul" | "Div" if _invites_loose_fusion(model, operation, readers):
                rules[operation.name] = exact.shielded_both_ways
            case "Div" if result in quotients and _has_rounded_reciprocal(model, operation):
                rules[operation.name] = exact.true_quotient
            case "Add" | "Sub" if readers & _ABSORBS_OFFSETS:
                size = constant_size(model, operation)
                if size >= _LARGE_OFFSET or (size and result in deciding):
                    rules[operation.name] = exact.shielded
            case "Mul" if result in deciding and "Mul" in readers and constant_size(model, operation):
                rules[operation.name] = exact.shielded
    return rules


def _invites_loose_fusion(model: Model, operation: Operation, readers: set[str]) -> bool:
    """Whether it would become part of OpenVINO's own Softplus, or of an activation that it only resembles."""
    arrays = [model.constants[name] for name in operation.reads if name in model.constants]
    if len(arrays) != 1 or arrays[0].size != 1 or arrays[0].dtype != np.float32:
        return False
    value = arrays[0].item()
    if operation.op_type == "Add":
        sources = {model.producers[name].op_type for name in operation.reads if name in model.producers}
        return "Log" in readers and "Exp" in sources and abs(value - 1) < _MATCHED_WITHIN
    return any(1e-5 * constant < abs(value - constant) < _MATCHED_WITHIN for constant in _FUSED_CONSTANTS)


def _may_invert_root_of_minus_zero(model: Model, power: Operation) -> bool:
    """A normalisation adds its epsilon first, so it stays as the engine's fusions expect it."""
    base, exponent = model.producers.get(power.inputs[0]), model.constants.get(power.inputs[1], 0)
    has_epsilon = base is not None and base.op_type == "Add" and constant_size(model, base) > 0
    return bool(np.all(exponent == -0.5)) and not has_epsilon


def _exact_quotients(model: Model) -> set[str]:
    """The results of Div that something is decided by, here or perhaps in the next subgraph."""
    deciding = decisive(model, also=model.outputs)
    return {
        operation.outputs[0]
        for operation in model.operations
        if operation.op_type == "Div"
        and operation.outputs[0] in deciding
        # A root is rounded already, and OpenVINO misreads a normalisation whose division is left as it is.
        and getattr(model.producers.get(operation.inputs[1]), "op_type", "") != "Sqrt"
    }


def _has_rounded_reciprocal(model: Model, division: Operation) -> bool:
    divisor = model.constants.get(division.inputs[1])
    return divisor is not None and bool(np.any(np.abs(np.frexp(divisor)[0]) != 0.5))


def _is_in_mish(model: Model, softplus: Operation) -> bool:
    value = softplus.outputs[0]
    for op_type in ("Tanh", "Mul"):
        readers = model.readers.get(value, ())
        if value in model.outputs or [reader.op_type for reader in readers] != [op_type]:
            return False
        value = readers[0].outputs[0]
    return softplus.inputs[0] in model.producers[value].inputs


def mend_converted(model: Model, converted: Any) -> None:
    """What can be said only to the engine's own `Model`."""
    if quotients := _exact_quotients(model):
        for node in converted.get_ops():
            if node.get_type_name() == "Divide" and not quotients.isdisjoint(node.output(0).get_names()):
                # Otherwise it multiplies by the reciprocal, and 41 / 41 is just under 1.
                node.get_rt_info()["nonconvertable_divide_0"] = True
    for result in converted.get_results():
        source = result.input_value(0)
        if source.get_node().get_type_name() == "Parameter":
            # An output that is an input is never written to a tensor that the caller gives.
            result.input(0).replace_source_output(engine.load().opset16.identity(source).output(0))
