"""The output shapes of operators that compute or join sizes. Those that only copy them need no rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trivium.graph.symbolic.assumptions import Assumptions
from trivium.graph.symbolic.expressions import (
    Expression,
    Inexpressible,
    Size,
    call,
    depends_on,
    is_nonnegative,
    maximum,
    minimum,
    of,
    product,
)
from trivium.graph.symbolic.node import BROADCASTING, FAR, Node, table
from trivium.graph.symbolic.positions import counted_axes
from trivium.graph.symbolic.sizes import Shape

_Rule = Callable[[Node, Assumptions], list[Shape]]


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _broadcast(node: Node, assume: Assumptions) -> list[Shape]:
    return [assume.broadcast(*map(node.shape, node.given))]


def _matmul(node: Node, assume: Assumptions) -> list[Shape]:
    first, second = node.shape(0), node.shape(3 if node.kind == "QLinearMatMul" else 1)
    assume.equal(first[-1], second[-2:][0])
    columns = second[-1:] if len(second) > 1 else ()
    return [(*assume.broadcast(first[:-2], second[:-2]), *first[-2:-1], *columns)]


def _gemm(node: Node, assume: Assumptions) -> list[Shape]:
    rows, inner = node.shape(0)[:: -1 if node.attribute("transA") else 1]
    other, columns = node.shape(1)[:: -1 if node.attribute("transB") else 1]
    assume.equal(inner, other)
    return [assume.broadcast((rows, columns), node.shape(2) if node.has(2) else ())]


def einsum_labels(node: Node) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and of the result. Those of an ellipsis are negative numbers."""
    left, arrow, right = node.attribute("equation").replace(" ", "").partition("->")

    def spelt(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *map(str, range(-hidden if dots else 0, 0)), *after]

    terms = left.split(",")
    hidden = [len(node.shape(position)) - len(term.replace("...", "")) for position, term in enumerate(terms)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    return list(map(spelt, terms, hidden)), spelt(right, max(hidden))


def _einsum(node: Node, assume: Assumptions) -> list[Shape]:
    operands, result = einsum_labels(node)
    sizes: dict[str, Shape] = {}
    for position, labels in enumerate(operands):
        for label, size in zip(labels, node.shape(position), strict=True):
            sizes[label] = assume.broadcast(sizes.get(label, ()), (size,))
    return [tuple(sizes[label][0] for label in result)]


def _reshape(node: Node, assume: Assumptions) -> list[Shape]:
    source, target = node.shape(0), node.parameter(1, "shape")
    copies_zero = not node.attribute("allowzero")
    for axis, size in enumerate(target):
        if size == 0 and copies_zero:
            target[axis] = source[axis]
        elif size != -1:
            assume.at_least(size, 1 if copies_zero and source[axis : axis + 1] != (size,) else 0)
    if -1 in target:
        # PyTorch may take the batch from one input to reshape another.
        if source and _are_unrelated(source[0], target[0], (*source[1:], *target[1:])):
            target[0] = assume.equal(source[0], target[0])
            source = (target[0], *source[1:])
        others = product(size for size in target if size != -1)
        assume.at_least(others, 1)
        target[target.index(-1)] = product(source) // others
    assume.equal(product(source), product(target))
    return [tuple(target)]


def _are_unrelated(first: Size, second: Size, others: Shape) -> bool:
    """Whether they are the sizes of two inputs' first axes, and occur in none of the others."""
    symbols = {symbol for size in (first, second) if isinstance(size, Expression) for symbol in size.symbols}
    return (
        {first, second} == {of(symbol) for symbol in symbols if symbol.axis == 0}
        and first != second
        and not any(depends_on(size, symbol) for size in others for symbol in symbols)
    )


def _flatten(node: Node, assume: Assumptions) -> list[Shape]:
    return [(product(node.shape(0)[: node.axis(1)]), product(node.shape(0)[node.axis(1) :]))]


def _squeeze(node: Node, assume: Assumptions) -> list[Shape]:
    shape = node.shape(0)
    axes = node.axes(1, len(shape))
    if node.has(1) and not axes:
        raise Inexpressible("has an empty list of axes, on which engines differ")
    for axis, size in enumerate(shape):
        if axis in axes:
            assume.equal(size, 1)
        elif not axes and not isinstance(size, int):
            assume.at_least(size, 2)
    return [tuple(size for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1))]


def _requested(node: Node, position: int, assume: Assumptions) -> Shape:
    sizes = node.parameter(position)
    for size in sizes:
        assume.at_least(size, 0)
    return tuple(sizes)


def _tile(node: Node, assume: Assumptions) -> list[Shape]:
    return [tuple(a * b for a, b in zip(node.shape(0), _requested(node, 1, assume), strict=True))]


def _concat(node: Node, assume: Assumptions) -> list[Shape]:
    columns = enumerate(zip(*map(node.shape, node.given), strict=True))
    return [
        tuple(
            sum(sizes) if axis == node.axis(1) else [assume.equal(sizes[0], size) for size in sizes][-1]
            for axis, sizes in columns
        )
    ]


def _split(node: Node, assume: Assumptions) -> list[Shape]:
    shape, axis, count = node.shape(0), node.axis(), len(node.operation.outputs)
    parts = node.parameter(1, "split")
    if not parts:
        part = (shape[axis] + count - 1) // count
        parts = [*[part] * (count - 1), shape[axis] - part * (count - 1)]
    assume.equal(sum(parts), shape[axis])
    for part in parts:
        assume.at_least(part, 0)
    return [_with(shape, axis, part) for part in parts]


def is_from_end(index: Size) -> bool:
    """How a slice's bound is read. For an expression, the rule for `Slice` makes that a condition."""
    return index != 0 and is_nonnegative(-index)


def _slice(node: Node, assume: Assumptions) -> list[Shape]:
    def place(index: Size, size: Size, least: int, most: Size) -> Size:
        if isinstance(index, int) and abs(index) >= FAR:
            return most if index > 0 else least
        if not is_from_end(index):
            assume.at_least(index, 0)
            return minimum(index, most)
        assume.at_least(-index, 1)
        if index == -1:
            assume.at_least(size, 1)
            return size - 1
        return maximum(size + index, least)

    shape = list(node.shape(0))
    for axis, (start, end, step) in node.slices().items():
        size = shape[axis]
        if step > 0:
            # A start beyond the end of the axis makes the span negative, which is ruled out below.
            span = place(end, size, 0, size) - place(start, size, 0, start)
        elif isinstance(end, int) and end >= FAR:
            raise Inexpressible("steps backwards to the largest integer, on which engines differ")
        else:
            assume.at_least(size, 1)
            span = place(start, size, 0, size - 1) - place(end, size, -1, size - 1)
        span = max(span, 0) if isinstance(span, int) else span
        assume.at_least(span, 0)
        shape[axis] = (span + abs(step) - 1) // abs(step)
    return [tuple(shape)]


def _gather(node: Node, assume: Assumptions) -> list[Shape]:
    shape, axis, indices = node.shape(0), node.axis(), node.model.constants.get(node.operation.inputs[1])
    if indices is not None and indices.size and not isinstance(shape[axis], int):
        assume.at_least(shape[axis], max(int(indices.max()) + 1, -int(indices.min())))
    return [(*shape[:axis], *node.shape(1), *shape[axis + 1 :])]


def _gather_nd(node: Node, assume: Assumptions) -> list[Shape]:
    data, (*leading, depth) = node.shape(0), node.shape(1)
    if not isinstance(depth, int):
        raise Inexpressible("has a number of coordinates that changes with the inputs' sizes")
    # Nothing else in a decoder may say that its mask is as long as the cache and the new tokens together.
    for size, axis in zip(data, counted_axes(node) or (), strict=False):
        if not isinstance(size, int):
            assume.equal(size, leading[axis])
    return [(*leading, *data[node.attribute("batch_dims", 0) + depth :])]


def _pad(node: Node, assume: Assumptions) -> list[Shape]:
    shape = list(node.shape(0))
    for axis, (before, after) in node.pads().items():
        shape[axis] += before + after
        assume.at_least(shape[axis], 0)
    return [tuple(shape)]


def _range(node: Node, assume: Assumptions) -> list[Shape]:
    (start,), (limit,), (step,) = map(node.parameter, range(3))
    dtype = node.model.types[node.operation.outputs[0]].dtype
    if dtype is None or dtype.kind == "f":
        count = call("ceil", call("divide", call("subtract", limit, start), step))
    else:
        span, step = (start - limit, -step) if is_from_end(step) else (limit - start, step)
        assume.at_least(step, 1)
        count = (span + step - 1) // step
    count = max(count, 0) if isinstance(count, int) else count
    assume.at_least(count, 0)
    return [(count,)]


def _top_k(node: Node, assume: Assumptions) -> list[Shape]:
    (count,) = node.parameter(1) or [node.attribute("k")]
    assume.at_least(node.shape(0)[node.axis(-1)], count)
    return [_with(node.shape(0), node.axis(-1), count)] * 2


def _slide(node: Node, assume: Assumptions) -> Shape:
    sizes = []
    for size, window in zip(node.shape(0)[2:], node.windows(), strict=True):
        stride, room = window.stride, size + window.before + window.after - window.extent
        if node.pads_to_same:
            room = size - 1
        assume.at_least(room, 0)
        count = room // stride + 1
        if node.attribute("ceil_mode") and not node.pads_to_same:
            # A window that would start in the padding is dropped.
            count = minimum((room + stride - 1) // stride, (size + window.before - 1) // stride) + 1
        sizes.append(count)
    return tuple(sizes)


def _convolution(node: Node, assume: Assumptions) -> list[Shape]:
    weights = node.shape(3 if node.kind == "QLinearConv" else 1)
    assume.equal(node.shape(0)[1], weights[1] * node.attribute("group", 1))
    return [(node.shape(0)[0], weights[0], *_slide(node, assume))]


def _pool(node: Node, assume: Assumptions) -> list[Shape]:
    if node.pads_to_same and set(node.attribute("dilations", ())) - {1}:
        raise Inexpressible("pads a dilated window by itself, on which engines differ")
    return [(*node.shape(0)[:2], *_slide(node, assume))] * 2


def _transposed_convolution(node: Node, assume: Assumptions) -> list[Shape]:
    source, weights, windows = node.shape(0), node.shape(1), node.windows()
    assume.equal(source[1], weights[0])
    extras, sizes = node.attribute("output_padding") or [0] * len(windows), []
    for size, window, extra in zip(source[2:], windows, extras, strict=True):
        full = (size - 1) * window.stride + window.extent + extra
        sizes.append(
            minimum(full, size * window.stride) if node.pads_to_same else full - window.before - window.after
        )
        assume.at_least(sizes[-1], 1)
    sizes = node.attribute("output_shape", sizes)[-len(windows) :]
    return [(source[0], weights[1] * node.attribute("group", 1), *sizes)]


def resize_scales(node: Node) -> dict[int, Any]:
    """By axis. It is empty if the operation is given sizes instead."""
    scales, rank = node.parameter(1 if node.opset < 11 else 2, "scales"), len(node.shape(0))
    return dict(zip([axis % rank for axis in node.attribute("axes", range(rank))], scales, strict=False))


def _resize(node: Node, assume: Assumptions) -> list[Shape]:
    shape = list(node.shape(0))
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Inexpressible("keeps an aspect ratio, for which there is no rule")
    if node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize" and not node.has(3):
        raise Inexpressible("scales a crop, on which engines differ")
    for axis, size in zip(
        node.attribute("axes", range(len(shape))), _requested(node, 3, assume), strict=False
    ):
        shape[axis] = size
    for axis, scale in resize_scales(node).items():
        if isinstance(scale, float) and scale.is_integer():
            shape[axis] *= int(scale)
            assume.at_least(2**24, shape[axis] if scale != 1 else 0)
        else:
            # onnxruntime multiplies in float32.
            shape[axis] = call(
                "trunc", call("float32", call("multiply", call("float32", shape[axis]), scale))
            )
    return [tuple(shape)]


def _blocks(node: Node, assume: Assumptions) -> list[Shape]:
    (batch, channels, height, width), block = node.shape(0), node.attribute("blocksize")
    if node.kind == "DepthToSpace":
        return [(batch, channels // block**2, height * block, width * block)]
    for size in (height, width):
        assume.equal(size // block * block, size)
    return [(batch, channels * block**2, height // block, width // block)]


def _group_query_attention(node: Node, assume: Assumptions) -> list[Shape]:
    batch, length, hidden = node.shape(0)
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    width = hidden // (heads if node.has(1) else heads + 2 * shared)
    # The cache is either grown to the total length, or already has room for it.
    (total,) = node.parameter(6)
    if node.has(3):
        total = maximum(total, _cached(node, 3, (batch, shared, length, width), width, assume))
    cache = (batch, shared, total, width)
    return [(batch, length, heads * width), cache, cache, (batch, heads, length, total)]


def _attention(node: Node, assume: Assumptions) -> list[Shape]:
    """ONNX's `Attention`, and onnxruntime's `MultiHeadAttention` with separate inputs."""
    is_standard = node.kind == "Attention"
    names = ("q_num_heads", "kv_num_heads", "kv_num_heads") if is_standard else ("num_heads",) * 3
    if not (node.has(1) and node.has(2)) or any(len(node.shape(at)) not in (3, 4) for at in range(3)):
        raise Inexpressible("packs its queries, keys and values")
    (batch, heads, length, _), keys, values = (
        shape if len(shape) == 4 else (shape[0], count, shape[1], shape[2] // count)
        for shape, count in ((node.shape(at), node.attribute(name) or 1) for at, name in enumerate(names))
    )
    batch = assume.equal(assume.equal(batch, keys[0]), values[0])
    total, past = assume.equal(keys[2], values[2]), 4 if is_standard else 6
    if node.has(past):
        total += _cached(node, past, keys, values[3], assume)
    joined = len(node.shape(0)) == 3
    return [
        (batch, length, heads * values[3]) if joined else (batch, heads, length, values[3]),
        (batch, keys[1], total, keys[3]),
        (batch, values[1], total, values[3]),
        (batch, heads, length, total),
    ]


def _cached(node: Node, position: int, keys: Shape, value_width: Size, assume: Assumptions) -> Size:
    """How many positions the past keys have, and the past values after them. `keys` are the new ones."""
    for at, width in ((position, keys[3]), (position + 1, value_width)):
        for axis, size in ((0, keys[0]), (1, keys[1]), (3, width)):
            assume.equal(node.shape(at)[axis], size)
    return assume.equal(node.shape(position)[2], node.shape(position + 1)[2])


def _chosen_by_values(node: Node, assume: Assumptions) -> list[Shape]:
    raise Inexpressible("gives a size that depends on the values that it reads")


def _control_flow(node: Node, assume: Assumptions) -> list[Shape]:
    raise Inexpressible("chooses what to run as it goes")


RULES: dict[str, _Rule] = table(
    {
        BROADCASTING: _broadcast,
        "MatMul MatMulInteger QLinearMatMul ms.DynamicQuantizeMatMul ms.MatMulIntegerToFloat": _matmul,
        "Gemm": _gemm,
        "Einsum": _einsum,
        "Reshape": _reshape,
        "Flatten": _flatten,
        "Squeeze": _squeeze,
        "Expand": lambda node, assume: [assume.broadcast(node.shape(0), _requested(node, 1, assume))],
        "ConstantOfShape": lambda node, assume: [_requested(node, 0, assume)],
        "Tile": _tile,
        "Concat": _concat,
        "Split": _split,
        "Slice": _slice,
        "Gather": _gather,
        "GatherND": _gather_nd,
        "Pad": _pad,
        "Range": _range,
        "TopK": _top_k,
        "Conv ConvInteger QLinearConv ms.FusedConv": _convolution,
        "AveragePool LpPool MaxPool": _pool,
        "ConvTranspose": _transposed_convolution,
        "Resize Upsample": _resize,
        "DepthToSpace SpaceToDepth": _blocks,
        "Attention ms.MultiHeadAttention": _attention,
        "ms.GroupQueryAttention": _group_query_attention,
        "Compress NonMaxSuppression NonZero Unique ms.Unique": _chosen_by_values,
        "If Loop Scan": _control_flow,
    }
)
