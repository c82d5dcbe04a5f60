"""Keeps onnxruntime from the kernels and rewrites that would compute a model loosely."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.passes import exact, forms, rewrite
from trivium.graph.passes.sensitivity import magnified

LAYER_NORM_FUSIONS = ("LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2")
_QUANTISED_FUSIONS = (
    "ClipQuantRewrite",
    "QDQPropagationTransformer",
    "QDQSelectorActionTransformer",
    "ReluQuantRewrite",
)
_BOUNDED = frozenset({"LayerNormalization", "Shape", "Sigmoid", "Size", "Softmax", "Tanh"})
_LEVELS_OFF = {"Sigmoid": exact.sigmoid, **dict.fromkeys(("Elu", "Celu", "Selu"), exact.exponential_unit)}


def with_exact_forms(model: Model, *, on_webgpu: bool = False) -> Model:
    small = magnified(model) if on_webgpu or any(x.op_type in _LEVELS_OFF for x in model.operations) else ()
    rules: dict[str, forms.Rule] = {}
    for operation in model.operations:
        if on_webgpu and (operation.domain, operation.op_type) == ("com.microsoft", "SkipLayerNormalization"):
            # Its kernel takes the variance in one pass.
            rules[operation.name] = forms.rules(operation)["arithmetic"]
        if operation.domain:
            continue
        rule = (_webgpu_rule if on_webgpu else _cpu_rule)(model, operation, small)
        if rule := exact.equal_ranks if exact.raises_rank(model, operation) else rule:
            rules[operation.name] = rule
    return rewrite.with_rules(model, rules)


def _cpu_rule(model: Model, operation: Operation, small: Collection[str]) -> forms.Rule | None:
    match operation.op_type:
        case name if name in _LEVELS_OFF and operation.outputs[0] in small:
            return _LEVELS_OFF[name]
        # Unless the length is a power of two, its angles grow with the length, and so does their rounding.
        case "DFT" | "STFT" if model.types[operation.inputs[0]].dtype == np.float32:
            return exact.in_float64
        case "GroupNormalization":
            return exact.group_normalization
        case "LRN" if model.types[operation.inputs[0]].dtype == np.float32:
            return exact.local_response
        case "QuantizeLinear" if operation.attributes.get("block_size"):
            return exact.saturated_quantize
        case "Range" if exact.has_rounded_step(model, operation):
            return exact.counted_range
        # For these it has no kernel, and falls back on ONNX's body.
        case "ReduceLogSumExp" if (
            model.types[operation.inputs[0]].dtype != np.float32 or model.opsets[""] > 27
        ):
            return exact.log_sum_exp
        case "Softmax" if _is_quantised_unevenly(model, operation):
            return forms.function_body
    return None


def _webgpu_rule(model: Model, operation: Operation, small: Collection[str]) -> forms.Rule | None:
    match operation.op_type:
        case "Erf" | "Tanh" if operation.outputs[0] in small:
            return exact.series_near_zero
        case "InstanceNormalization" | "LayerNormalization":
            return exact.centred
        case "Pow" if np.all(model.constants.get(operation.inputs[1], 0) < 0):
            return exact.inverse_power
        case "Softplus":
            return forms.softplus
    return None


def misfiring_rewrites(model: Model) -> list[str]:
    """The optimisers that would take a part of this model for a pattern that it only resembles."""
    names: set[str] = set()
    # It drops an Expand that shrinks an axis from 1 to 0, as if that changed nothing.
    if any(0 in (type.shape or ()) for type in model.types.values()):
        names.add("ExpandElimination")
    # Its kernel loses accuracy on rows with a large mean.
    if _normalises_unbounded_sums(model):
        names.add("SkipLayerNormFusion")
    for operation in model.operations:
        match operation.op_type:
            case "Pow" if _is_other_moment(model, operation):
                names.update((*LAYER_NORM_FUSIONS, "SimplifiedLayerNormFusion"))
            case "Sub" | "Div" if not operation.domain and _normalises_backwards(model, operation):
                names.update(LAYER_NORM_FUSIONS)
            case "QuantizeLinear" | "DequantizeLinear" if _has_negative_scale(model, operation):
                names.update(_QUANTISED_FUSIONS)
            # As a Gemm with a float bias, it would no longer be computed in integers.
            case "MatMul" if all(_is_dequantised(model, name) for name in operation.inputs):
                names.add("MatMulAddFusion")
            case "Mul" if _scales_integers_oddly(model, operation):
                names.add("MatMulIntegerToFloatFusion")
    return sorted(names)


def _normalises_unbounded_sums(model: Model) -> bool:
    """Whether an input's magnitude reaches a sum that is normalised, with nothing to bound it on the way."""
    unbounded = set(model.inputs)
    for operation in model.operations:
        op_type = operation.op_type
        if unbounded.isdisjoint(operation.inputs[:1] if op_type == "Gather" else operation.reads):
            continue
        sources = [getattr(model.producers.get(name), "op_type", "") for name in operation.inputs]
        if op_type in ("LayerNormalization", "ReduceMean") and sources[0] == "Add":
            return True
        if op_type not in _BOUNDED and (op_type, *sources[1:]) != ("Div", "Sqrt"):
            unbounded.update(operation.writes)
    return False


def _is_other_moment(model: Model, power: Operation) -> bool:
    """Whether it is averaged as a variance is, and may not be a square."""
    is_averaged = any(reader.op_type == "ReduceMean" for reader in model.readers.get(power.outputs[0], ()))
    exponent = model.constants.get(power.inputs[1])
    return is_averaged and (exponent is None or not np.all(exponent == 2))


def _normalises_backwards(model: Model, operation: Operation) -> bool:
    """Whether it is a step of a layer normalisation with its operands swapped, which the fusion overlooks."""
    first, second = (getattr(model.producers.get(name), "op_type", "") for name in operation.inputs)
    if operation.op_type == "Sub":
        return first == "ReduceMean"
    return first == "Sqrt" and second in ("Sub", "Cast")


def _is_dequantised(model: Model, name: str) -> bool:
    return name in model.producers and model.producers[name].op_type == "DequantizeLinear"


def _has_negative_scale(model: Model, operation: Operation) -> bool:
    """Of activations. Weights in blocks often have such scales, and their kernels allow for them."""
    scale = model.constants.get(operation.inputs[1])
    return operation.inputs[0] not in model.constants and scale is not None and bool(np.any(scale < 0))


def _scales_integers_oddly(model: Model, product: Operation) -> bool:
    """Whether the scale adds axes, which the fused kernel loses, or differs by row, so it scales the bias."""
    shapes = [model.types[name].shape or () for name in product.inputs]
    for name, shape, scale in zip(product.inputs, shapes, shapes[::-1], strict=True):
        cast = model.producers.get(name)
        source = model.producers.get(cast.inputs[0]) if cast and cast.op_type == "Cast" else None
        is_odd = 0 < len(shape) < len(scale) or any(size != 1 for size in scale[:-1])
        if is_odd and source and source.op_type == "MatMulInteger":
            return True
    return False


def _is_quantised_unevenly(model: Model, softmax: Operation) -> bool:
    """The fused kernel rounds the number of steps between 0 and 1 down to a whole one."""
    readers = (x for x in model.readers.get(softmax.outputs[0], ()) if x.op_type == "QuantizeLinear")
    scales = (model.constants.get(reader.inputs[1]) for reader in readers)
    steps = (1 / scale.item() for scale in scales if scale is not None and scale.size == 1 and scale.item())
    return any(abs(count - round(count)) > 1e-3 for count in steps)
