"""Padding rules for operators that compute: elementwise ones, reductions, products and layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from trivium.graph.operators import is_random
from trivium.graph.padding import intervals
from trivium.graph.padding.intervals import SCORES, UNIT, ZERO, at_most
from trivium.graph.padding.step import Facts, Routes, Spoilt, Step, Track
from trivium.graph.symbolic.node import BROADCASTING, table
from trivium.graph.symbolic.rules import einsum_labels, resize_scales

_UNDERFLOW = 200
"""This far below another score, a score's exponential is zero in float32 and negligible in float64."""
_LOWEST_SCORE = -1e6
"""Beyond this, rounding could close that gap."""
_COMBINES = "combines the elements along that axis"
_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Floor "
    "Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round "
    "Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu ms.BiasGelu "
    "ms.FastGelu ms.Gelu ms.QLinearAdd ms.QLinearLeakyRelu ms.QLinearMul ms.QLinearSigmoid ms.QuickGelu"
)


def _elementwise(step: Step) -> Facts:
    if is_random(step.operation, step.model):
        raise Spoilt("draws random numbers")
    if step.kind in ("Div", "Mod") and any(
        track.padding == ZERO for track in step.operand(1).tracks.values()
    ):
        raise Spoilt("would divide by the padding's zeros")
    dtype = step.model.types[step.operation.outputs[0]].dtype
    may_wrap = dtype is None or dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4)
    routes = {position: step.aligned(position) for position in step.given}
    return step.carry(routes, None if may_wrap else intervals.RULES.get(step.kind))


def _cast(step: Step) -> Facts:
    source, target = (
        step.model.types[names[0]].dtype for names in (step.operation.inputs, step.operation.outputs)
    )
    assert source is not None and target is not None
    settled = [(1, axis) for axis in step.operand(1).tracks] if step.has(1) else []
    return step.carry(
        {0: step.kept(0)}, lambda bounds: intervals.cast(bounds, source, target), settled=settled
    )


def _first_operand(step: Step) -> Facts:
    """Elementwise, with parameters that are no part of the request."""
    if step.attribute("training_mode") or len(step.operation.writes) > 1:
        raise Spoilt("takes statistics over its whole input")
    return step.carry({0: step.kept(0)}, intervals.RULES.get(step.kind))


def _dynamic_quantisation(step: Step) -> Facts:
    raise Spoilt("takes its scale from the whole tensor, so that every element affects every other")


def _only_track(step: Step, position: int, axes: Sequence[int]) -> tuple[int, Track] | None:
    found = [(axis, track) for axis, track in step.operand(position).tracks.items() if axis in axes]
    return found[0] if len(found) == 1 else None


def _softmax(step: Step) -> Facts:
    axes = [step.axis(-1)] if step.opset >= 13 else range(step.axis(1), len(step.result))
    found = _only_track(step, 0, axes)
    cause = "normalises along that axis, and no mask hides the padding"
    if found is None or step.kind != "Softmax":
        return step.carry({0: step.kept(0, *axes)}, cause=cause)
    axis, track = found
    # If a row could be masked from end to end, its weights would be spread over the padding too.
    highest, first = track.padding.numeric.high, track.first.numeric.low
    if highest != -math.inf and (first < _LOWEST_SCORE or first - highest < _UNDERFLOW):
        raise Spoilt(cause)
    step.mixes = "normalises along that axis"
    facts = step.carry({0: step.kept(0)}, lambda scores: UNIT)
    return replace(facts, tracks={**facts.tracks, axis: Track(track.runs, ZERO, UNIT)})


def _reduction(step: Step) -> Facts:
    rank = len(step.shape(0))
    axes = [step.axis()] if step.kind.startswith("Arg") else step.axes(1, rank)
    if not axes and not step.attribute("noop_with_empty_axes"):
        axes = range(rank)
    remaining = [axis for axis in range(rank) if axis not in axes or step.attribute("keepdims", 1)]
    route = [None if axis in axes else remaining.index(axis) for axis in range(rank)]
    settled = []
    if found := _only_track(step, 0, axes):
        axis, track = found
        is_neutral = {
            **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"), track.padding == ZERO),
            "ReduceMax": at_most(track.padding.high, track.first.low),
            "ReduceMin": at_most(track.first.high, track.padding.low),
        }
        if is_neutral.get(step.kind):
            step.mixes, settled = _COMBINES, [(0, axis)]
    return step.carry({0: route}, settled=settled)


def _contract(step: Step, routes: Routes) -> Facts:
    """A product may sum over the padding where one factor is zero there."""
    summed = [
        (position, axis, track)
        for position, route in routes.items()
        for axis, track in step.operand(position).tracks.items()
        if route[axis] is None
    ]
    settled = []
    if step.kind in ("Einsum", "Gemm", "MatMul") and len(summed) == 2 and summed[0][0] != summed[1][0]:
        first, second = summed[0][2], summed[1][2]
        if first.runs == second.runs and ZERO in (first.padding, second.padding):
            step.mixes, settled = _COMBINES, [(position, axis) for position, axis, _ in summed]
    return step.carry(routes, lambda *factors: SCORES, cause="sums along that axis", settled=settled)


def _matmul(step: Step) -> Facts:
    other = 3 if step.kind == "QLinearMatMul" else 1
    left, right = len(step.shape(0)), len(step.shape(other))
    stacked = max(left, right, 2) - 2
    first = [*range(stacked - (left - 2), stacked + 1), None] if left > 1 else [None]
    second = [*range(stacked - (right - 2), stacked), None, len(step.result) - 1] if right > 1 else [None]
    return _contract(step, {0: first, other: second})


def _gemm(step: Step) -> Facts:
    routes: dict[int, Sequence[int | None]] = {
        0: (None, 0) if step.attribute("transA") else (0, None),
        1: (1, None) if step.attribute("transB") else (None, 1),
    }
    return _contract(step, routes | ({2: step.aligned(2)} if step.has(2) else {}))


def _einsum(step: Step) -> Facts:
    operands, result = einsum_labels(step)
    summed = {
        labels[axis] for at, labels in enumerate(operands) for axis in step.operand(at).tracks
    }.difference(result)
    if len(summed) > 1:
        raise Spoilt("sums along that axis")
    routes = [[result.index(label) if label in result else None for label in labels] for labels in operands]
    return _contract(step, dict(enumerate(routes)))


def _along_axis(default: int) -> Callable[[Step], Facts]:
    return lambda step: step.carry({0: step.kept(0, step.axis(default))})


def _layer_normalisation(step: Step) -> Facts:
    mixed = range(step.axis(-1), len(step.shape(0)))
    routes = {0: step.kept(0, *mixed)}
    if step.kind.startswith("ms.Skip") and len(step.shape(1)) == len(step.shape(0)):
        routes[1] = routes[0]
    return step.carry(routes, cause="normalises along that axis")


def _cumulative_sum(step: Step) -> Facts:
    (axis,) = step.axes(1, len(step.result))
    if track := step.operand(0).tracks.get(axis):
        if step.attribute("reverse") or track.runs != 1:
            raise Spoilt(_COMBINES)
        step.mixes = _COMBINES
    return step.carry({0: step.kept(0)})


def _sliding(step: Step) -> Facts:
    is_pool = step.kind.endswith("Pool")
    if step.output:
        raise Spoilt("gives indices that depend on that size")
    for axis, window in enumerate(step.windows(), 2):
        track = step.operand(0).tracks.get(axis)
        if track is None or (window.extent, window.stride, window.before, window.after) == (1, 1, 0, 0):
            continue
        is_like_edge = step.kind == "Conv" and track.padding == ZERO and len(step.operand(0).tracks) == 1
        overhangs = window.after > 0 and not is_like_edge
        if overhangs or step.pads_to_same or step.attribute("ceil_mode") or track.runs != 1:
            raise Spoilt("reads past the edge of that axis, where the padding would be")
        step.mixes = _COMBINES
    return step.carry({0: step.kept(0) if is_pool else step.kept(0, 1)}, lambda source: SCORES, resized=True)


def _resize(step: Step) -> Facts:
    if step.attribute("coordinate_transformation_mode", "").startswith("tf_"):
        raise Spoilt("resamples every axis")
    scaled = [axis for axis, scale in resize_scales(step).items() if scale != 1]
    return step.carry({0: step.kept(0, *scaled)}, cause="resamples that axis")


def _recurrence(step: Step) -> Facts:
    if step.attribute("layout"):
        raise Spoilt("has its batch first, for which there is no rule")
    batch, time = (1, None) if step.output else (2, 0)
    if track := step.operand(0).tracks.get(0):
        step.mixes = _COMBINES
        if step.attribute("direction", "forward") != "forward" or step.has(4) or track.runs != 1:
            time = None
    routes = {0: (time, batch, None), 4: (batch,), 5: (None, batch, None), 6: (None, batch, None)}
    return step.carry({position: route for position, route in routes.items() if step.has(position)})


def _by_rows(*positions: int) -> Callable[[Step], Facts]:
    """For a layer that treats each item of its batch alone, with these operands."""

    def rule(step: Step) -> Facts:
        given = [position for position in positions if step.has(position)]
        return step.carry({at: step.kept(at, *range(1, len(step.shape(at)))) for at in given})

    return rule


RULES: dict[str, Callable[[Step], Facts]] = table(
    {
        f"{BROADCASTING} {_UNARY}": _elementwise,
        "Cast CastLike": _cast,
        "BatchNormalization DequantizeLinear QuantizeLinear": _first_operand,
        "ms.DequantizeLinear ms.QuantizeLinear": _first_operand,
        "DynamicQuantizeLinear ms.DynamicQuantizeLSTM ms.DynamicQuantizeMatMul": _dynamic_quantisation,
        "Hardmax LogSoftmax Softmax": _softmax,
        "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax": _reduction,
        "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare": _reduction,
        "MatMul MatMulInteger QLinearMatMul": _matmul,
        "Gemm": _gemm,
        "Einsum": _einsum,
        "LpNormalization TopK ms.MatMulNBits": _along_axis(-1),
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_normalisation,
        "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization": _layer_normalisation,
        "CumSum": _cumulative_sum,
        "AveragePool Conv ConvInteger LpPool MaxPool QLinearConv ms.FusedConv": _sliding,
        "Resize Upsample": _resize,
        "GRU LSTM RNN": _recurrence,
        "ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool": _by_rows(0),
        "GroupNormalization InstanceNormalization LRN SpaceToDepth": _by_rows(0),
        "ms.QLinearGlobalAveragePool ai.onnx.ml.Normalizer ai.onnx.ml.Scaler": _by_rows(0),
        "GridSample": _by_rows(0, 1),
        "ms.EmbedLayerNormalization": _by_rows(0, 1, 7, 8),
        "ms.Attention": _by_rows(0, 3, 5),
        "ms.MultiHeadAttention": _by_rows(0, 1, 2, 4, 5, 6, 7),
    }
)
