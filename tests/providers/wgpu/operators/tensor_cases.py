"""Random cases of the operators on plain tensors. Each public function draws one."""

import math

import numpy as np
import onnx.helper

from tests.providers.wgpu.operators.drawing import Case, Fixed, fixed


def unary(draw):
    names = "Abs Neg Ceil Floor Round Sqrt Reciprocal Exp Log Erf Sin Cos Atan Asinh IsNaN IsInf"
    x = draw.array(draw.shape(0, empty=True), draw.dtype("float32 float32 float16"), extreme=True)
    return Case(draw.pick(*names.split()), x)


def activation(draw):
    name, attributes = draw.pick(
        *(
            (name, {})
            for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish", "Gelu", "Mish")
        ),
        *(
            (name, {"alpha": 0.7})
            for name in ("LeakyRelu", "Elu", "Celu", "Selu", "ThresholdedRelu", "HardSigmoid")
        ),
        ("Gelu", {"approximate": "tanh"}),
    )
    return Case(name, draw.array([draw.integer(20, 70)], extreme=True), **attributes)


def binary(draw):
    shape, dtype = (
        draw.shape(0, empty=True),
        draw.dtype("float32 float16 int8 uint8 int32 uint32 int64 uint64"),
    )
    a, b = (draw.array(draw.broadcast(shape), dtype, extreme=True) for _ in "ab")
    name = draw.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Less", "GreaterOrEqual", "Equal")
    if dtype.kind != "f" and name in ("Div", "Mod"):
        b = np.where((b == 0) | (b + 1 == 0), 3, b).astype(dtype)
    return Case(name, a, draw.weight(b), fmod=1 if name == "Mod" and dtype.kind == "f" else None)


def power(draw):
    base = draw.array(draw.shape(), draw.dtype("float32 float32 int32 int64"), extreme=False)
    if base.dtype.kind == "i":
        return Case("Pow", base, draw.weight(np.abs(draw.array(base.shape[-1:], draw.dtype("int32 int64")))))
    exponent = draw.pick(
        fixed(draw.pick(2, 3, 0.5, -1, 0, 7), np.float32), draw.array(base.shape, extreme=True)
    )
    return Case("Pow", draw.array(base.shape, extreme=True), exponent)


def clip(draw):
    dtype = draw.dtype("float32 float16 int8 int32 int64")
    bounds = [draw.maybe(draw.weight(draw.array((), dtype))) for _ in "ab"]
    if dtype == np.float32 and draw.flag():
        return Case("Clip", draw.array(draw.shape()), opset=10, min=draw.maybe(-0.5), max=draw.maybe(0.25))
    return Case("Clip", draw.array(draw.shape(), dtype, extreme=dtype.kind == "i"), *bounds)


def cast(draw):
    source, target = (
        draw.dtype("float32 float16 bool int8 uint8 int16 int32 uint32 int64 uint64") for _ in "ab"
    )
    x = draw.array(draw.shape(empty=True), source, extreme=source.kind != "f" or target.kind in "fb")
    x = np.abs(x * 30) if source.kind == "f" and target.kind in "iu" else x
    return Case("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(target))


def where(draw):
    shape, dtype = draw.shape(empty=True), draw.dtype("float32 float16 uint8 int32 int64 float64")
    values = (draw.array(draw.broadcast(shape), dtype, extreme=True) for _ in "ab")
    return Case("Where", draw.array(draw.broadcast(shape), bool), *values)


def many_inputs(draw):
    shape = draw.shape()
    inputs = [draw.array(draw.broadcast(shape)) for _ in range(draw.pick(1, 3, 20))]
    return Case(draw.pick("Sum", "Mean", "Max"), *inputs)


def reduce(draw):
    name = draw.pick("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    dtype = draw.dtype("float32 float16" + " int32 int64" * (name in ("Sum", "Mean", "Max", "Min", "L1")))
    shape = draw.pick(draw.shape(empty=name != "Mean"), [3, 20011] if name in ("Max", "Min") else [2, 67])
    x, axes, keep = draw.array(shape, dtype), draw.maybe(draw.axes(shape)), draw.flag()
    if draw.flag():
        return Case(f"Reduce{name}", x, opset=11, axes=axes, keepdims=keep)
    return Case(f"Reduce{name}", x, axes and fixed(axes), keepdims=keep, noop_with_empty_axes=draw.flag())


def arg_extreme(draw):
    shape = draw.pick(draw.shape(), draw.shape(), [2, 20011])
    x = draw.array(shape, np.int32).astype(draw.dtype("float32 float16 int8 int32 int64"))
    attributes = {"axis": draw.axis(shape), "keepdims": draw.flag(), "select_last_index": draw.flag()}
    return Case(draw.pick("ArgMax", "ArgMin"), x, **attributes)


def top_k(draw):
    shape = draw.pick(draw.shape(), draw.shape(), [2, 1500])
    axis = draw.axis(shape)
    x = draw.array(shape, np.int32).astype(draw.dtype("float32 int32 int64"))
    return Case(
        "TopK", x, fixed([draw.integer(1, min(shape[axis], 5))]), outputs=2, axis=axis, largest=draw.flag()
    )


def cumulative_sum(draw):
    shape = draw.pick(draw.shape(empty=True), [2, 1301, 3])
    x = draw.array(shape, np.int32).astype(draw.dtype("float32 int32 int64"))
    return Case("CumSum", x, fixed(draw.axis(shape)), exclusive=draw.flag(), reverse=draw.flag())


def softmax(draw):
    shape = draw.shape(2, empty=True)
    x = draw.array(shape) * draw.pick(1, 1000)
    return Case(
        draw.pick("Softmax", "LogSoftmax", "Hardmax"),
        x,
        opset=draw.pick(11, 13),
        axis=draw.maybe(draw.axis(shape)),
    )


def slice_(draw):
    shape = draw.shape(empty=True)
    axes = draw.axes(shape)
    starts, ends = ([draw.pick(draw.integer(-10, 10), -(2**63), 2**40) for _ in axes] for _ in "ab")
    x = draw.array(shape, draw.dtype())
    if draw.integer(0, 3) == 0:
        return Case(
            "Slice",
            x,
            opset=9,
            starts=[0] * len(axes),
            ends=draw.integers(0, 9, len(axes)),
            axes=[axis % x.ndim for axis in axes],
        )
    steps = [draw.pick(1, 2, -1, -3, 100) for _ in axes]
    return Case("Slice", x, *map(fixed, (starts, ends, axes, steps)))


def pad(draw):
    shape, mode = [size + 2 for size in draw.shape(1, 3)], draw.pick("constant", "edge", "reflect", "wrap")
    pads = draw.integers(0 if mode == "reflect" else -1, 2, 2 * len(shape))
    x = draw.array(shape, draw.dtype("float32 uint8 int32 int64 float64"))
    if mode != "wrap" and x.dtype == np.float32 and draw.flag():
        return Case("Pad", x, opset=10, pads=pads, mode=mode, value=1.5)
    return Case("Pad", x, fixed(pads), draw.maybe(draw.weight(draw.array((), x.dtype))), mode=mode)


def concat(draw):
    shape, dtype = draw.shape(empty=True), draw.dtype()
    axis = draw.axis(shape) % len(shape)
    sizes = draw.integers(0, 3, draw.pick(1, 2, 3, 10))
    return Case(
        "Concat", *(draw.array([*shape[:axis], n, *shape[axis + 1 :]], dtype) for n in sizes), axis=axis
    )


def split(draw):
    shape, parts = draw.shape(), draw.integers(0, 4, 3)
    axis = draw.axis(shape)
    shape[axis] = sum(parts)
    x = draw.array(shape, draw.dtype())
    if draw.flag():
        return Case("Split", x, opset=11, outputs=3, axis=axis, split=parts)
    return Case("Split", x, fixed(parts), outputs=3, axis=axis)


def rearrange(draw):
    shape = draw.shape(2, 5, empty=True)
    x = draw.array(shape, draw.dtype("float32 float16 bool uint8 int32 int64 float64"), extreme=True)
    return draw.pick(
        lambda: Case("Transpose", x, perm=draw.maybe(draw.random.permutation(x.ndim).tolist())),
        lambda: Case("Tile", x, fixed(draw.integers(0, 3, x.ndim))),
        lambda: Case("Expand", x, fixed([2, *(3 if size == 1 else 1 for size in shape)])),
        lambda: Case("Reshape", x, fixed(shape[::-1]), allowzero=1),
        lambda: Case("Flatten", x, axis=draw.axis(shape)),
        lambda: Case("Unsqueeze", x, opset=11, axes=[0, -1]),
    )()


def triangle(draw):
    x = draw.array(draw.shape(2, empty=True), draw.dtype("float32 int64 bool"))
    return Case("Trilu", x, draw.maybe(draw.weight(draw.array((), np.int64))), upper=draw.flag())


def gather(draw):
    shape = draw.shape()
    x, axis = draw.array(shape, draw.dtype(), extreme=True), draw.axis(shape)
    kind = draw.dtype("int32 int64")
    if draw.flag():
        return Case(
            "Gather", x, draw.weight(draw.indices(draw.shape(0, 2, empty=True), shape[axis], kind)), axis=axis
        )
    return Case(
        "GatherElements", x, draw.indices([draw.integer(1, n) for n in shape], shape[axis], kind), axis=axis
    )


def gather_nd(draw):
    shape = draw.shape(2)
    batch = draw.flag()
    depth = draw.integer(1, len(shape) - batch)
    indices = draw.indices([*shape[:batch], *draw.shape(0, 2), depth], shape[batch : batch + depth])
    return Case("GatherND", draw.array(shape, draw.dtype()), indices, batch_dims=batch)


def scatter_elements(draw):
    shape, reduction = draw.shape(), draw.pick("none", "add", "mul", "max", "min")
    axis, dtype = draw.axis(shape), draw.dtype("float32 int8 int32 int64")
    indices = draw.indices([draw.integer(1, size) for size in shape], shape[axis])
    if reduction == "none":
        indices = draw.random.random(indices.shape).argsort(axis) - shape[axis] * draw.flag()
    updates = draw.array(indices.shape, dtype)
    return Case("ScatterElements", draw.array(shape, dtype), indices, updates, axis=axis, reduction=reduction)


def scatter_nd(draw):
    shape, reduction = draw.shape(), draw.pick("none", "add", "max")
    depth, dtype = draw.integer(1, len(shape)), draw.dtype("float32 uint8 int32 int64")
    flat = draw.random.choice(
        math.prod(shape[:depth]), draw.integer(0, shape[0]), replace=reduction != "none"
    )
    indices = np.stack(np.unravel_index(flat, shape[:depth]), -1)
    updates = draw.array([len(flat), *shape[depth:]], dtype)
    return Case("ScatterND", draw.array(shape, dtype), indices, updates, reduction=reduction)


def one_hot(draw):
    indices = draw.array(draw.shape(1, 2), np.int64)
    return Case("OneHot", indices, fixed(6), draw.array([2]), axis=draw.pick(0, 1, -1))


def matmul(draw):
    batch, (rows, depth, columns) = draw.shape(0, 2), draw.shape(3, 3, empty=True)
    dtype = draw.dtype("float32 float16 int32 int64")
    a = draw.array(draw.pick([*batch, rows, depth], [depth]), dtype)
    b = draw.array(draw.pick([*draw.broadcast(batch), depth, columns], [depth]), dtype)
    return Case("MatMul", a, draw.weight(b))


def gemm(draw):
    (rows, depth, columns), left, right = draw.shape(3, 3), draw.flag(), draw.flag()
    a, b = draw.array([rows, depth][:: 1 - 2 * left]), draw.array([depth, columns][:: 1 - 2 * right])
    c = draw.maybe(draw.array(draw.broadcast([rows, columns])))
    return Case(
        "Gemm", a, draw.weight(b), c, transA=left, transB=right, alpha=draw.maybe(0.5), beta=draw.maybe(-2.0)
    )


def einsum(draw):
    equation = draw.pick(
        "bij,bjk->bik", "ij,jk,kl->li", "ii->i", "...ij,...kj", "i,j", "ij->", "bhid,bhjd->bhij", "ji"
    )
    sizes = {label: draw.integer(1, 6) for label in "bhijkld"}
    terms = equation.partition("->")[0].replace("...", "bh").split(",")
    return Case(
        "Einsum", *(draw.array([sizes[label] for label in term]) for term in terms), equation=equation
    )


def quantize(draw):
    shape, dtype = draw.shape(2), draw.dtype("int8 uint8 int16 uint16")
    axis, block = draw.axis(shape), draw.pick(0, 0, 2)
    blocks = [-(-size // 2) if at == axis % len(shape) else size for at, size in enumerate(shape)]
    parameters = blocks if block else draw.pick([], [shape[axis]])
    scale = np.asarray(draw.random.choice([0.1, 0.003, 1 / 3, 0.25], parameters), np.float32)
    zero = draw.array(parameters, dtype, extreme=True)
    if draw.flag():
        return Case(
            "DequantizeLinear",
            draw.array(shape, dtype, extreme=True),
            scale,
            zero,
            axis=axis,
            block_size=block,
        )
    halves = draw.array(shape, np.int8, extreme=True) * np.float32(0.5) * scale.flat[0]
    return Case("QuantizeLinear", halves, Fixed(scale), Fixed(zero), axis=axis, block_size=block)


def dynamic_quantize(draw):
    x = draw.array(draw.shape())
    return Case("DynamicQuantizeLinear", draw.pick(x, np.abs(x), 0 * x), outputs=3)
