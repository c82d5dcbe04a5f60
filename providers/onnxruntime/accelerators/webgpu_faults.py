"""What onnxruntime's WebGPU provider takes, and then gets wrong or crashes on, with no exact form to help."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.passes import exact
from trivium.graph.symbolic.expressions import evaluate
from trivium.graph.symbolic.inference import infer_sizes
from trivium.providers.refusal import RefusedValuesError

_COMPOUND_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
_EMPTY_SUM = "a MatMul or Softmax along an empty axis ends the process"


def webgpu_faults(model: Model) -> dict[str, str]:
    return {each.name: reason for each in model.operations if (reason := _fault(model, each))}


def _fault(model: Model, operation: Operation) -> str | None:
    get = operation.attributes.get
    match operation.op_type:
        case "Gemm" if any(name and model.types[name].shape == () for name in operation.inputs[2:]):
            return "a scalar bias can end the process"
        case "GroupNormalization":
            return "it takes the variance as a difference of squares, which a large mean swamps"
        case "GroupQueryAttention" if get("softcap"):
            return "it leaves out the softcap"
        case "MatMul" | "Softmax" if _summed_size(model, operation) == 0:
            return _EMPTY_SUM
        case "Pad" if get("mode") == "wrap" and np.any(model.constants.get(operation.inputs[1], -1) < 0):
            return "with negative pads, it wraps around to elements that were cut off"
        case "Pow":
            return _power_fault(model, operation)
        case "Range" if exact.has_rounded_step(model, operation):
            return "it counts the steps differently where the last one is within a rounding of the limit"
        case "ReduceLogSumExp":
            return "its exponentials overflow"
        case name if name in _COMPOUND_REDUCTIONS and get("noop_with_empty_axes"):
            return "it skips the whole operation where it should skip only the sum"
        case "Resize" if get("coordinate_transformation_mode") == "half_pixel_symmetric":
            if get("mode", "nearest") == "nearest":
                return "at a tie, it takes another neighbour than the reference does"
    return None


def _power_fault(model: Model, power: Operation) -> str | None:
    exponent = model.constants.get(power.inputs[1])
    if exponent is None:
        return "its Pow can give a negative base's power the wrong sign"
    if model.types[power.inputs[0]].dtype in (np.int32, np.int64):
        return "it takes the power of an integer in floats, and can miss by one"
    if np.any(exponent < 0) and not np.all(exponent < 0):
        return "its negative powers of zero are zero"
    return None


def _summed_axis(operation: Operation) -> int:
    return operation.attributes.get("axis", -1)


def _summed_size(model: Model, operation: Operation) -> int | str | None:
    shape = model.types[operation.inputs[0]].shape
    return shape[_summed_axis(operation)] if shape else None


class EmptySumGuard:
    """Refuses a request whose sizes would have a MatMul or Softmax sum along an empty axis."""

    def __init__(self, model: Model) -> None:
        exposed = [
            each
            for each in model.operations
            if each.op_type in ("MatMul", "Softmax") and not isinstance(_summed_size(model, each), int)
        ]
        self._inputs, self._sizes = model.inputs, infer_sizes(model) if exposed else None
        shapes = self._sizes.shapes if self._sizes else {}
        known = [each for each in exposed if each.inputs[0] in shapes]
        self._summed = {shapes[each.inputs[0]][_summed_axis(each)] for each in known}
        self._knows_all = len(known) == len(exposed)

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        """`shapes` are those of the inputs. Where the sizes do not follow, any empty input is refused."""
        if self._sizes is None:
            return
        lengths = self._sizes.lengths(dict(zip(self._inputs, shapes, strict=True)))
        is_empty = lengths is not None and any(evaluate(size, lengths) == 0 for size in self._summed)
        is_in_doubt = lengths is None or not self._knows_all
        if is_empty or (is_in_doubt and any(0 in shape for shape in shapes)):
            raise RefusedValuesError(f"on WebGPU, {_EMPTY_SUM}.")
