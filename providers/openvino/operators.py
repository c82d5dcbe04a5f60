"""The operators that OpenVINO is trusted with, and the cases in which it gets them wrong.

The front end ignores attributes that it does not know, and a bad kernel can end the process, so an operator
is refused until it has been compared with the reference.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.operators import may_skip_first_elements
from trivium.graph.passes import exact
from trivium.providers.handover import too_new


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ON_NPU = _names("""
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos
    DepthToSpace DequantizeLinear Div Elu Equal Erf Exp Expand Flatten Floor Gather Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNormalization GRU HardSigmoid HardSwish
    Identity InstanceNormalization IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LSTM
    MatMul Max MaxPool Min Mish Mul Neg Not Or Pad Pow PRelu QuantizeLinear Reciprocal ReduceL2 ReduceMax
    ReduceMean ReduceMin ReduceSum Relu Reshape Resize RMSNormalization Sigmoid Sin Slice Softmax Softplus
    SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tanh Tile Transpose Unsqueeze Where
""")
TRUSTED = {
    "": ON_NPU
    | _names("""
        Acos Acosh AffineGrid Asin Asinh Atan Atanh Attention BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
        CastLike Celu CenterCropPad Col2Im Compress ConstantOfShape ConvInteger Cosh CumSum DeformConv Dropout
        Einsum EyeLike GatherElements GatherND GlobalLpPool GridSample IsInf LpNormalization LpPool
        LRN MatMulInteger Mean MeanVarianceNormalization Mod NonZero OneHot QLinearConv QLinearMatMul
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range ReduceL1 ReduceLogSum
        ReduceLogSumExp ReduceProd ReduceSumSquare ReverseSequence RNN RoiAlign RotaryEmbedding Round Scatter
        ScatterElements ScatterND Selu Shape Shrink Sign Sinh Size Softsign STFT Tan ThresholdedRelu TopK
        Trilu Upsample Xor
    """),
    "com.microsoft": _names(
        "BiasGelu FastGelu FusedMatMul Gelu MatMulNBits QuickGelu SkipLayerNormalization"
    ),
}
_CHECKED_OPSETS = {"": 29}
_WRONG = {
    "BitShift": "OpenVINO's shifts saturate, and lose the sign",
    "DFT": "OpenVINO ignores the axis input of DFT",
    "DynamicQuantizeLinear": "OpenVINO rounds it differently, and gives an all-zero input a scale of zero",
    "HammingWindow": "OpenVINO uses other coefficients",
    "Hardmax": "among equal values, OpenVINO may mark another than the first",
    "NonMaxSuppression": "OpenVINO also suppresses a box whose overlap equals the threshold",
    "Unique": "OpenVINO returns the values in another order",
    **dict.fromkeys(
        ("If", "Loop", "Scan"), "what OpenVINO computes inside a body cannot be checked or guarded"
    ),
}
_DTYPES = _names("float32 float16 bool int8 uint8 int32 int64")
_WEIGHT_DTYPES = _DTYPES | _names("int4 uint4")
_SATURATES = _names("Abs Add CumSum Div Einsum MatMul Mod Mul Neg Pow PRelu Sub Sum")
_ATTENTION_ATTRIBUTES = _names(
    "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
)
_LOSES_NAN = _names("Clip Exp HardSigmoid Max MaxPool GlobalMaxPool Min ReduceMax ReduceMin Relu")
# A test for NaN behind one of these is a safeguard of that layer, not a question about what came before.
_MIXES = _names("Attention Conv ConvTranspose Gemm MatMul Softmax")


def refusal(model: Model, operation: Operation, fed: Collection[str]) -> str | None:
    """`fed` holds the values that depend on the contents of the inputs, and not just on their shapes."""
    op_type = operation.op_type
    if (operation.domain, op_type) in model.custom_operators:
        return "it is a custom operator"
    if op_type not in TRUSTED.get(operation.domain, ()):
        return _WRONG.get(op_type, f"OpenVINO has no {op_type} that is known to be right")
    for name in (*operation.reads, *operation.writes):
        value = model.types[name]
        if value.dtype is None:
            return f"OpenVINO takes only tensors of known type, and {name!r} is {value}"
        if value.dtype == np.float64:
            return "OpenVINO would compute float64 as float32"
        if value.dtype.name not in (_WEIGHT_DTYPES if name in model.constants else _DTYPES):
            return f"OpenVINO is not exact with {str(value).partition('[')[0]}"
    result = model.types[operation.writes[0]].dtype if operation.writes else None
    if result in (np.int8, np.uint8) and (op_type in _SATURATES or op_type in ("ReduceSum", "ReduceProd")):
        return "OpenVINO's 8-bit arithmetic saturates, where ONNX's wraps"
    return (
        too_new(operation, model.opsets, _CHECKED_OPSETS)
        or fatal_fault(model, operation)
        or _known_fault(model, operation, fed)
    )


def fatal_fault(model: Model, operation: Operation) -> str | None:
    """The ways in which an operation is known to end the process."""
    if any(0 in (model.types[name].shape or ()) for name in operation.writes):
        return "OpenVINO can divide by zero when it compiles an operation whose result is empty"
    if operation.op_type == "Slice" and any(x and x not in model.constants for x in operation.inputs[3:4]):
        return "OpenVINO can crash on a Slice whose axes are not constant"
    if operation.op_type == "Pad":
        pads = (
            model.constants.get(operation.inputs[1], 0)
            if operation.inputs[1:]
            else operation.attributes.get("pads", 0)
        )
        if np.any(np.less(pads, 0)):
            return "negative pads can corrupt OpenVINO's memory"
    return None


def hiding_nan(model: Model) -> dict[str, str]:
    """Operations that OpenVINO makes turn a NaN or infinity into a number, ahead of a test for one."""
    tested: set[str] = set()
    refused: dict[str, str] = {}
    for operation in reversed(model.operations):
        compares_with_itself = operation.op_type == "Equal" and len(operation.reads) == 1
        if operation.op_type in ("IsNaN", "IsInf") or compares_with_itself:
            tested.update(operation.reads)
        elif not tested.isdisjoint(operation.writes) and operation.op_type not in _MIXES:
            tested.update(x for x in operation.reads if getattr(model.types[x].dtype, "kind", "") == "f")
            if operation.op_type in _LOSES_NAN:
                refused[operation.name] = (
                    f"OpenVINO's {operation.op_type} loses NaN, which the model tests for"
                )
    return refused


def _known_fault(model: Model, operation: Operation, fed: Collection[str]) -> str | None:
    def given(position: int) -> str:
        return operation.inputs[position] if position < len(operation.inputs) else ""

    def is_needed(position: int) -> bool:
        name = operation.outputs[position] if position < len(operation.outputs) else ""
        return name in model.readers or name in model.outputs

    get = operation.attributes.get
    match operation.op_type:
        case _ if may_skip_first_elements(model, operation):
            return (
                "with auto_pad and so long a stride, OpenVINO starts its windows elsewhere than the reference"
            )
        case "MaxPool" if (
            is_needed(1) and get("auto_pad", "").startswith("SAME") and not model.types[given(0)].is_static
        ):
            return "with indices and open sizes, OpenVINO leaves out the padding that auto_pad puts first"
        case "Attention":
            if not _ATTENTION_ATTRIBUTES.issuperset(operation.attributes):
                return "OpenVINO ignores attention windows"
            if get("is_causal") and given(4):
                return "OpenVINO misaligns the causal mask after past keys"
        case "AveragePool" if get("ceil_mode") and get("count_include_pad"):
            return "OpenVINO miscounts the padding with ceil_mode"
        case "AveragePool" | "MaxPool" if get("ceil_mode") and _may_start_outside(operation):
            return "with ceil_mode OpenVINO can keep a last window that starts outside the input"
        case "LpPool" if get("ceil_mode"):
            return "OpenVINO miscounts a partial window of LpPool"
        case "AveragePool" | "LpPool" | "MaxPool" if max(get("dilations", [1])) > 1:
            if get("ceil_mode") or get("auto_pad", "").startswith("SAME") or is_needed(1):
                return "OpenVINO misplaces dilated windows with ceil_mode or auto_pad"
        case "MaxPool" if is_needed(1) and model.types[given(0)].dtype in (np.int8, np.uint8):
            return "OpenVINO gives a wrong index where a whole window holds the lowest integer"
        case "MaxPool" if get("storage_order") and is_needed(1):
            return "OpenVINO numbers column-major indices differently"
        case "ConvTranspose" if get("output_shape"):
            return "OpenVINO puts an odd output_shape's extra padding on the other side"
        case "ConvTranspose" if (
            get("auto_pad", "").startswith("SAME") and not model.types[given(0)].is_static
        ):
            return "OpenVINO can give the result another size with auto_pad and open sizes"
        case "Range" if exact.has_rounded_step(model, operation):
            return (
                "OpenVINO counts the steps differently where the last one is within a rounding of the limit"
            )
        case "QuantizeLinear" if np.any(model.constants.get(given(1), np.ones(1)) < 0):
            return "OpenVINO saturates every value if a scale is negative"
        case "QuantizeLinear" if _rounds_ties_wrongly(model, operation):
            return (
                "OpenVINO multiplies and adds the zero point before rounding, which sends ties the wrong way"
            )
        case "QLinearConv" if given(5) not in model.constants:
            return "OpenVINO can lose the weights' zero point if it is not constant"
        case "Mod" if getattr(model.types[given(0)].dtype, "kind", "") == "f":
            return "OpenVINO takes a remainder of floats from their rounded quotient"
        case "Pad" if given(2) and given(2) not in model.constants:
            return "OpenVINO pads with zeros if the value is not constant"
        case "Slice" if given(2) in model.constants and given(4) in model.constants:
            if np.any((model.constants[given(2)] >= 2**31 - 1) & (model.constants[given(4)] < 0)):
                return "OpenVINO reads a backward slice to the largest integer differently from the reference"
        case "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceSumSquare" if get(
            "noop_with_empty_axes"
        ):
            return "OpenVINO skips the whole operation where it should skip only the sum"
        case "Cast" if _is_rounding(model, operation):
            return "OpenVINO drops a cast to float16 and back"
        case "Dropout" if given(2) and np.any(model.constants.get(given(2), True)):
            return "OpenVINO has no training mode"
        case "LSTM" | "GRU" | "RNN" if given(7) or get("input_forget"):
            return "OpenVINO ignores peepholes and coupled gates"
        case "LSTM" | "GRU" | "RNN" if given(4) and not model.types[given(0)].is_static:
            return "with open sizes, OpenVINO ignores sequence lengths"
        case "Pad" if given(1) in fed:
            return "negative pads can corrupt OpenVINO's memory, and these may be negative"
        case "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" if (
            get("seed") is not None
        ):
            return "OpenVINO draws other numbers from a seed than the reference does"
        case "Resize":
            if (
                get("antialias")
                or get("exclude_outside")
                or get("keep_aspect_ratio_policy", "stretch") != "stretch"
            ):
                return "OpenVINO ignores antialias, exclude_outside and keep_aspect_ratio_policy"
            if _may_pick_another_pixel(model, operation):
                return "OpenVINO can pick another pixel than the reference where a position is a tie"
        case "RoiAlign" if get("mode") == "max":
            return "OpenVINO takes the maximum after interpolating, not before"
        case "SpaceToDepth" if get("mode", "DCR") != "DCR":
            return "OpenVINO ignores the mode of SpaceToDepth"
        case "Tile" if given(1) not in model.constants:
            return "OpenVINO can leave the result unwritten unless the repeats are constant"
        case "Tile" if _is_open_with_one_channel(model.types[given(0)]):
            return "with open sizes and one channel, OpenVINO's Tile mistakes the order of the elements"
        case "TopK" if is_needed(1):
            return "OpenVINO orders equal values differently"
        case name if name.startswith("Reduce") and 0 in (model.types[given(0)].shape or ()):
            return "OpenVINO reduces an empty tensor to other values"
    return None


def _rounds_ties_wrongly(model: Model, quantize: Operation) -> bool:
    """Between a pair of Quantize and Dequantize, a rare tie is no worse than any engine's own rounding."""
    zero_point = quantize.inputs[2] if quantize.inputs[2:] else ""
    readers = model.readers.get(quantize.outputs[0], ())
    if readers and all(reader.op_type == "DequantizeLinear" for reader in readers):
        return False
    scale = model.constants.get(quantize.inputs[1])
    if scale is None or np.any(np.frexp(scale)[0] != 0.5):
        return True
    if not zero_point:
        return False
    return zero_point not in model.constants or bool(np.any(model.constants[zero_point]))


def _may_pick_another_pixel(model: Model, resize: Operation) -> bool:
    get = resize.attributes.get
    if get("mode", "nearest") != "nearest" or len(resize.inputs) < 3:
        return False
    scales = model.constants.get(resize.inputs[2], np.empty(0))
    # The reference copies an image whose size such a scale leaves as it was.
    if np.any((scales > 1) & (scales < 1.5)):
        return True
    transform = get("coordinate_transformation_mode", "half_pixel")
    if (transform, get("nearest_mode")) == ("asymmetric", "floor"):
        return False
    before, after = model.types[resize.inputs[0]], model.types[resize.outputs[0]]
    if not scales.size and before.is_static and after.is_static and 0 not in before.sizes:
        scales = np.divide(after.sizes, before.sizes)
    is_even = scales.size and np.all((scales % 1 == 0) | (np.frexp(scales)[0] == 0.5))
    return transform == "align_corners" or not is_even


def _is_open_with_one_channel(type: ValueType) -> bool:
    """Then OpenVINO takes a layout with the channels last for the same as the plain one."""
    shape = type.shape
    return shape is None or (not type.is_static and len(shape) in (4, 5) and shape[1] in (1, None))


def _may_start_outside(pool: Operation) -> bool:
    kernel = np.array(pool.attributes["kernel_shape"])
    ends = pool.attributes.get("pads", [0] * 2 * len(kernel))[len(kernel) :]
    return bool(np.any(np.add(pool.attributes.get("strides", 1), ends) > kernel))


def _is_rounding(model: Model, cast: Operation) -> bool:
    source, result = cast.inputs[0], cast.outputs[0]
    return (
        (model.types[source].dtype, model.types[result].dtype) == (np.float32, np.float16)
        and result in model.readers
        and all(reader.op_type == "Cast" for reader in model.readers[result])
    )
