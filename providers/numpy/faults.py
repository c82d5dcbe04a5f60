"""Operations that onnx's reference evaluator runs, and computes against the specification."""

from __future__ import annotations

from trivium.graph.model import Model, Operation
from trivium.graph.operators import least_auto_padding

_SYMMETRIC = "half_pixel_symmetric"


def known_fault(model: Model, operation: Operation) -> str | None:
    def given(position: int) -> bool:
        return any(operation.inputs[position : position + 1])

    get = operation.attributes.get
    match operation.op_type if not operation.domain else "":
        case "Conv" | "ConvInteger" | "QLinearConv" if least_auto_padding(model, operation) >= -1:
            return None
        case _ if least_auto_padding(model, operation) < 0:
            return "onnx's evaluator misplaces windows that auto_pad leaves gaps between"
        case "RNN" | "GRU" | "LSTM" if given(4) and _may_be_ragged(model, operation):
            return "onnx's evaluator ignores sequence lengths"
        case "RNN" | "GRU" | "LSTM" if get("clip") is not None or get("input_forget"):
            return "onnx's evaluator ignores clip and input_forget"
        case "GRU" | "LSTM" if get("activations"):
            return "onnx's evaluator ignores other activations"
        case "ConvTranspose" if get("group", 1) > 1 and given(2):
            return "onnx's evaluator adds the first group's bias to every group"
        case "MaxPool" if get("ceil_mode") and (
            any(get("pads", ())) or get("auto_pad", "NOTSET") != "NOTSET"
        ):
            return "onnx's evaluator miscounts padded windows with ceil_mode"
        case "MaxPool" if get("auto_pad") == "SAME_LOWER" and max(get("strides", [1])) > 1:
            return "onnx's evaluator drops the last window with SAME_LOWER and strides"
        case "MaxPool" if {*get("strides", ()), *get("dilations", ())} <= {1}:
            if any(operation.outputs[1:]) or len(set(get("pads", ()))) > 1:
                return "where every stride is 1, onnx's evaluator gives wrong indices and mixes up the pads"
        case "AveragePool" if get("ceil_mode") and get("count_include_pad"):
            # Of a dilated window with no pads, onnx's own node test asks for just that.
            if any(get("pads", ())) or max(get("dilations", [1])) == 1:
                return "onnx's evaluator counts what a last window has beyond the padding"
        case "LpPool" if get("ceil_mode"):
            return "onnx's evaluator shifts the windows with ceil_mode"
        case "Resize" if get("exclude_outside") and get("coordinate_transformation_mode") == _SYMMETRIC:
            return "onnx's evaluator can lose every weight of a symmetric position"
        case "BatchNormalization" if model.opsets[""] < 14:
            return "onnx's evaluator updates the statistics as in training before opset 14"
        case "GridSample" if "cubic" in get("mode", "") and get("padding_mode", "zeros") != "zeros":
            return "onnx's evaluator moves the point inside the image, and not each of its neighbours"
    return None


def _may_be_ragged(model: Model, operation: Operation) -> bool:
    lengths, shape = model.constants.get(operation.inputs[4]), model.types[operation.inputs[0]].shape
    return (
        lengths is None or not shape or bool((lengths != shape[operation.attributes.get("layout", 0)]).any())
    )
