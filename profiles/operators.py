"""Counts the work in each operation from its shapes, whatever device will run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple
from weakref import WeakKeyDictionary

from trivium.graph.model import Model, Operation
from trivium.profiles.profile import OperatorClass
from trivium.profiles.shapes import Shape, guess_shapes

if TYPE_CHECKING:
    import onnx

_OPEN_TRIPS = 16
"""Assumed for a loop whose trip count is not a constant."""
_MOST_TRIPS = 100_000
"""A larger trip count only means "until the condition fails"."""


class Work(NamedTuple):
    operator_class: OperatorClass | Literal["free"]
    """`free` is for operations that touch no element, such as reshapes."""
    arithmetic: int
    """Multiplications and additions, counted apart. For the classes bound by memory, the elements written."""
    nbytes: int
    """Read and written, weights included."""
    weight_bytes: int = 0
    steps: int = 1
    """How many operations it stands for: more than 1 for control flow and recurrent layers."""


def _table(**groups: str) -> dict[str, OperatorClass | Literal["free"]]:
    return {op_type: name for name, group in groups.items() for op_type in group.split()}  # pyright: ignore[reportReturnType]


_CLASSES = _table(
    free="""Reshape Flatten Squeeze Unsqueeze Identity Dropout Shape Size Optional OptionalGetElement
        OptionalHasElement SequenceEmpty SequenceLength""",
    elementwise="""Abs Add And BatchNormalization BiasAdd BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
        Cast CastLike Ceil Clip DequantizeLinear Div Equal Floor Greater GreaterOrEqual HardSigmoid HardSwish
        IsInf IsNaN LeakyRelu Less LessOrEqual Max Mean Min Mul Neg Not Or PRelu QLinearAdd QLinearMul
        QuantizeLinear Reciprocal Relu Round Shrink Sign Softsign Sqrt Sub Sum ThresholdedRelu Where Xor""",
    transcendental="""Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Cosh Elu Erf Exp FastGelu Gelu Log
        Mish Mod Pow QuickGelu RotaryEmbedding Selu Sigmoid Sin Sinh Softplus Swish Tan Tanh""",
    normalization="""DynamicQuantizeLinear GroupNorm GroupNormalization Hardmax InstanceNormalization LRN
        LayerNormalization LogSoftmax LpNormalization MeanVarianceNormalization RMSNormalization Softmax
        SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    reduction="""ArgMax ArgMin AveragePool CumSum GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
    movement="""Concat ConstantOfShape DepthToSpace Expand Gather GatherBlockQuantized GatherElements GatherND
        Pad Range Resize ScatterElements ScatterND Slice SpaceToDepth Split Tile Transpose Trilu Upsample""",
)
_SELECTING = frozenset({"Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Slice"})
"""They read no more than they write, however large their input."""
_QUANTIZED = frozenset(
    {"ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"}
    | {"QGemm", "QLinearConv", "QLinearMatMul"}
)
_SECOND_OPERAND = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3}

_counted: WeakKeyDictionary[Model, Mapping[str, Work]] = WeakKeyDictionary()


def work(model: Model, operation: Operation) -> Work:
    """The work in one of the model's operations. Open sizes are guessed."""
    return all_work(model)[operation.name]


def all_work(model: Model) -> Mapping[str, Work]:
    """The work in each operation. It is counted once for a model, and serves every device."""
    counted = _counted.get(model)
    if counted is None:
        shapes = guess_shapes(model)
        nbytes = {
            name: math.prod(shapes.get(name, ())) * (4 if type.dtype is None else type.dtype.itemsize)
            for name, type in model.types.items()
        }
        counted = {each.name: _count(model, each, shapes, nbytes) for each in model.operations}
        _counted[model] = counted
    return counted


def _count(
    model: Model, operation: Operation, shapes: Mapping[str, Shape], nbytes: Mapping[str, int]
) -> Work:
    op_type = operation.op_type
    operator_class = _CLASSES.get(op_type)
    if operator_class == "free":
        return Work("free", 0, 0)
    read = weights = written = 0
    for name in operation.reads:
        read += nbytes[name]
        if name in model.constants:
            weights += nbytes[name]
    for name in operation.writes:
        written += nbytes[name]
    output = shapes[operation.writes[0]] if operation.writes else ()
    if op_type in _SELECTING:
        return Work("movement", math.prod(output), 2 * written)
    if operator_class is not None:
        return Work(operator_class, math.prod(output), read + written, weights)
    if any(proto.HasField("g") for proto in operation.attribute_protos):
        arithmetic, steps = _control_flow(model, operation, shapes)
        # Each step of a body moves about as much as the operation gives out, or one slice of that.
        return Work("matmul", arithmetic, read + written * min(steps, _OPEN_TRIPS), weights, steps)
    if op_type in _PRODUCTS and len(operation.inputs) > _SECOND_OPERAND.get(op_type, 1):
        first, second = (shapes[operation.inputs[at]] for at in (0, _SECOND_OPERAND.get(op_type, 1)))
        operator_class, products = _PRODUCTS[op_type](operation, first, second, output, shapes)
        steps = max(first[0], 1) if op_type in ("RNN", "GRU", "LSTM") and first else 1
        if op_type in _QUANTIZED:
            operator_class = "quantized"
        return Work(operator_class, 2 * products, read + written, weights, steps)
    # Nothing is known of it. Rare operators are seldom vectorised, so take the slowest pass over its data.
    return Work("normalization", math.prod(output), read + written, weights)


_Product = tuple[OperatorClass, int]
_Shapes = Mapping[str, Shape]


def _convolution(operation: Operation, image: Shape, weight: Shape, output: Shape, _: _Shapes) -> _Product:
    positions = math.prod(image if operation.op_type == "ConvTranspose" else output)
    depthwise = len(weight) > 2 and len(image) > 2 and weight[1] == 1 and image[1] > 1
    return "depthwise" if depthwise else "convolution", positions * math.prod(weight[1:])


def _matmul(operation: Operation, left: Shape, right: Shape, output: Shape, _: _Shapes) -> _Product:
    # A weight's shape is known where the other's may be a guess; but some operators pack or transpose it.
    plain = len(right) == 2 and not operation.attribute_protos
    return "matmul", math.prod(output) * (right[0] if plain else math.prod(left[-1:]))


def _gemm(_: Operation, left: Shape, right: Shape, output: Shape, __: _Shapes) -> _Product:
    return "matmul", math.prod(left) * math.prod(output[-1:])


def _einsum(operation: Operation, first: Shape, second: Shape, output: Shape, shapes: _Shapes) -> _Product:
    terms = str(operation.attributes.get("equation", "")).replace(" ", "").split("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, name in zip(terms, operation.inputs, strict=False):
        shape = shapes[name]
        before, _, after = term.partition("...")
        middle = shape[len(before) : len(shape) - len(after)]
        letters = [*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)]
        for letter, size in (*letters, ("...", math.prod(middle))):
            sizes[letter] = max(sizes.get(letter, 0), size)
    return "matmul", math.prod(sizes.values())


def _recurrent(operation: Operation, sequence: Shape, weight: Shape, _: Shape, shapes: _Shapes) -> _Product:
    weights = sum(math.prod(shapes[name]) for name in operation.inputs[1:3])
    return "matmul", math.prod(sequence[:2]) * weights


def _attention(operation: Operation, query: Shape, key: Shape, output: Shape, _: _Shapes) -> _Product:
    if len(key) > 2:
        return "matmul", 2 * math.prod(query) * key[-2]
    # The second input is then a packed projection, or absent.
    projection = math.prod(query[:-1]) * math.prod(key)
    return "matmul", projection + 2 * math.prod(output) * math.prod(query[-2:-1])


_PRODUCTS: dict[str, Callable[[Operation, Shape, Shape, Shape, _Shapes], _Product]] = {
    op_type: count
    for count, group in (
        (_convolution, "Conv ConvInteger ConvTranspose DeformConv FusedConv QLinearConv"),
        (_matmul, "MatMul MatMulInteger MatMulIntegerToFloat MatMulNBits MatMulBnb4 FusedMatMul"),
        (_matmul, "DynamicQuantizeMatMul QLinearMatMul"),
        (_gemm, "Gemm FusedGemm QGemm"),
        (_einsum, "Einsum"),
        (_recurrent, "RNN GRU LSTM"),
        (_attention, "Attention GroupQueryAttention MultiHeadAttention"),
    )
    for op_type in group.split()
}


def _control_flow(model: Model, operation: Operation, shapes: _Shapes) -> tuple[int, int]:
    """The arithmetic and steps of `If`, `Loop` or `Scan`. Bodies carry few shapes, so this is rough."""
    trips = 1
    if operation.op_type == "Loop":
        limit = model.constants.get(operation.inputs[0]) if operation.inputs else None
        known = limit is not None and limit.size == 1 and limit.dtype.kind == "i"
        trips = int(limit.item()) if limit is not None and known else _OPEN_TRIPS
    elif operation.op_type != "If" and operation.inputs:
        trips = math.prod(shapes[operation.inputs[-1]][:1])
    trips = max(trips, 1) if trips <= _MOST_TRIPS else _OPEN_TRIPS
    output = max((shapes[name] for name in operation.writes), key=math.prod, default=())
    rows = max(math.prod(output[:-1]) // trips, 1)
    # Only one branch of an `If` runs; take the dearer.
    arithmetic = steps = 0
    for body in (proto.g for proto in operation.attribute_protos if proto.HasField("g")):
        graphs = list(_nested(body))
        inner = {tensor.name: tuple(tensor.dims) for graph in graphs for tensor in graph.initializer}
        nodes = [node for graph in graphs for node in graph.node]
        operands = (node.input[1] for node in nodes if node.op_type in _PRODUCTS and len(node.input) > 1)
        products = rows * sum(math.prod(inner.get(name) or shapes.get(name, ())) for name in operands)
        arithmetic, steps = max(arithmetic, 2 * products), max(steps, len(nodes))
    return arithmetic * trips, 1 + steps * trips


def _nested(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    pending = [graph]
    while pending:
        yield (graph := pending.pop())
        pending += [proto.g for node in graph.node for proto in node.attribute if proto.HasField("g")]
