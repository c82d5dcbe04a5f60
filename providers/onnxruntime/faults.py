"""Operations that onnxruntime loads, and then fails on or computes against the specification."""

from __future__ import annotations

import math

import numpy as np

from trivium.graph.model import Model, Operation


def known_fault(model: Model, operation: Operation) -> str | None:
    def shape(position: int) -> tuple[int | str | None, ...]:
        name = operation.inputs[position] if position < len(operation.inputs) else ""
        return (model.types[name].shape if name else None) or ()

    match operation.op_type if not operation.domain else "":
        case "ScatterElements" | "ScatterND" if operation.attributes.get("reduction") == "mean":
            return "onnxruntime ignores reduction='mean'"
        case "AveragePool" | "MaxPool" | "LpPool" | "Conv" | "ConvInteger" | "QLinearConv" if _is_dilated(
            operation
        ):
            attributes = operation.attributes
            if attributes.get("auto_pad", "").startswith("SAME"):
                return "onnxruntime's auto_pad does not allow for dilations"
            if attributes.get("ceil_mode") and attributes.get("count_include_pad"):
                return "onnxruntime miscounts the padding of a dilated window with ceil_mode"
        case "ConvInteger" if math.prod(x for x in shape(3) if isinstance(x, int)) > 1:
            return "onnxruntime's ConvInteger takes one zero point for all channels"
        case "MaxUnpool" if len(shape(0)) > 5:
            return "onnxruntime unpools in at most three dimensions"
        case "ReduceMax" | "ReduceMin" if (
            0 in shape(0) and model.types[operation.inputs[0]].dtype == np.bool_
        ):
            return "onnxruntime does not reduce an empty tensor of booleans"
        case "CausalConvWithState" if shape(1) and shape(3):
            kernel, state = shape(1)[-1], shape(3)[-1]
            if isinstance(kernel, int) and isinstance(state, int) and state != kernel - 1:
                return "its past state is not one shorter than its kernel, on which onnxruntime may abort"
        case "Attention" if (
            operation.attributes.get("is_causal")
            and operation.attributes.get("qk_matmul_output_mode") == 2
            and any(operation.outputs[3:])
        ):
            return "onnxruntime reports masked scores as the lowest number, not as minus infinity"
        case "Attention" if shape(3) and shape(1) and not shape(4):
            mask, keys = shape(3)[-1], shape(1)[-2]
            if isinstance(mask, int) and isinstance(keys, int) and mask < keys:
                return "onnxruntime does not pad an attention mask that is shorter than the keys"
    return None


def _is_dilated(operation: Operation) -> bool:
    return any(step > 1 for step in operation.attributes.get("dilations", ()))
