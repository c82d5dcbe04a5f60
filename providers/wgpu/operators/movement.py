"""Operators that move elements in a pattern known at compile time. Most become mere addressing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from trivium.providers.wgpu.ir import tensor as ir
from trivium.providers.wgpu.ir.caches import Past
from trivium.providers.wgpu.ir.indices import Index, as_index
from trivium.providers.wgpu.ir.node import INT32, Refusal, Value, all_of, apply, constant, where
from trivium.providers.wgpu.ir.sizes import broadcast_shapes, same
from trivium.providers.wgpu.ir.tensor import Indices, Measured, Tensor, compute
from trivium.providers.wgpu.operators.call import (
    Call,
    Known,
    as_int32,
    axes_of,
    axis_of,
    choose,
    dtype_of,
    integer,
    integers,
    known,
    replace,
)


def identity(call: Call, x: Tensor) -> Tensor:
    return x


def reshape(call: Call, x: Tensor, shape: Known, *, allowzero: int = 0) -> Tensor:
    sizes = integers(shape, "shape")
    sizes = [x.shape[at] if size == 0 and not allowzero else size for at, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // max(-math.prod(sizes), 1)
    if math.prod(sizes) != x.size:
        raise Refusal(f"{x.size} elements do not fill the shape {tuple(sizes)}")
    return ir.reshape(x, sizes)


def flatten(call: Call, x: Tensor, *, axis: int = 1) -> Tensor:
    return ir.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(call: Call, x: Tensor, axes: Known = ()) -> Tensor:
    dropped = axes_of(axes, x.rank) or [axis for axis, size in enumerate(x.shape) if size == 1]
    return ir.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(call: Call, x: Tensor, axes: Known) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(integers(axes, "axes")))):
        shape.insert(axis, 1)
    return ir.reshape(x, shape)


def transpose(call: Call, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ir.transpose(x, range(x.rank)[::-1] if perm is None else axes_of(perm, x.rank))


def expand(call: Call, x: Tensor, shape: Known) -> Tensor:
    return compute(broadcast_shapes(x.shape, integers(shape, "shape")), lambda i: ir.broadcast_load(x, i))


def tile(call: Call, x: Tensor, repeats: Known) -> Tensor:
    shape = [size * count for size, count in zip(x.shape, integers(repeats, "repeats"), strict=True)]
    return compute(shape, lambda i: x[[at % max(size, 1) for at, size in zip(i, x.shape, strict=True)]])


def concat(call: Call, *tensors: Tensor, axis: int) -> Tensor:
    if isinstance(tensors[0], Past):
        return tensors[0].extended(*tensors[1:])
    filled = [tensor for tensor in tensors if tensor.size] or tensors
    return filled[0] if len(filled) == 1 else ir.concatenate(filled, axis_of(axis, filled[0].rank))


def narrow(x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """`length` elements along one axis."""
    axis %= x.rank
    return compute(replace(x.shape, axis, length), lambda i: x[replace(i, axis, i[axis] * step + start)])


def split(call: Call, x: Tensor, split: Known = (), *, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    axis, count = axis_of(axis, x.rank), num_outputs or len(call.operation.outputs)
    each = -(-x.shape[axis] // count)
    lengths = integers(split, "split") or [
        min(each, max(x.shape[axis] - each * at, 0)) for at in range(count)
    ]
    if sum(lengths) != x.shape[axis]:
        raise Refusal(f"its parts {lengths} do not add up to {x.shape[axis]}")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def slice_(call: Call, x: Tensor, starts: Known, ends: Known, axes: Known = (), steps: Known = ()) -> Tensor:
    starts = integers(starts, "starts")
    axes, steps = axes_of(axes, x.rank) or range(len(starts)), integers(steps, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, integers(ends, "ends"), steps, strict=True):
        size = x.shape[axis]
        start, end = (each + size if each < 0 else each for each in (start, end))
        if step > 0:
            start, end = (min(max(each, 0), size) for each in (start, end))
        else:  # ONNX clamps a start before the first element to it, where Python gives nothing.
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
        length = max(-((start - end) // step), 0)
        x = narrow(x, axis, start, length, 1 if same(length, 1) or not length else step)
    return x


def _reflect(at: Index, size: int) -> Index:
    if size == 1:
        return at * 0
    phase = (at % (2 * size - 2)).value()
    return as_index(apply("min", phase, 2 * size - 2 - phase), size)


def pad(
    call: Call,
    x: Tensor,
    pads: Known,
    fill: Tensor | None = None,
    axes: Known = (),
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    amounts, axes = integers(pads, "pads"), axes_of(axes, x.rank) or range(x.rank)
    before, shape = [0] * x.rank, list(x.shape)
    for axis, first, last in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        # What negative amounts remove is gone before the other side is filled.
        shape[axis] += first + last
        before[axis] = max(first, 0)
        if first < 0 or last < 0:
            x = narrow(x, axis, max(-first, 0), max(x.shape[axis] + min(first, 0) + min(last, 0), 0))
    if min(shape, default=0) < 0 or (mode != "constant" and math.prod(shape) and not x.size):
        raise Refusal("its pads leave nothing to copy from")
    modes = {
        "constant": lambda at, size: at,
        "edge": lambda at, size: at.clamp(0, size - 1),
        "wrap": lambda at, size: at % size,
        "reflect": _reflect,
    }
    source = choose(modes, mode, "mode")

    def element(i: Indices) -> Value:
        places = [(at - first, size) for at, first, size in zip(i, before, x.shape, strict=True)]
        inside = x[[at if at.is_below(size) else source(at, max(size, 1)) for at, size in places]]
        if mode != "constant":
            return inside
        outside = constant(value, x.dtype) if fill is None or not fill.size else fill[[0] * fill.rank]
        return where(all_of(at.within(size) for at, size in places), inside, outside)

    return compute(shape, element)


def triangle(call: Call, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(i: Indices) -> Value:
        offset = constant(0, INT32) if k is None else as_int32(k[[0] * k.rank])
        diagonal = (i[-1] - i[-2]).value()
        return where(diagonal >= offset if upper else diagonal <= offset, x[i], 0)

    return compute(x.shape, element)


def depth_to_space(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    layouts = {
        "DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = choose(layouts, mode, "mode")
    moved = ir.transpose(ir.reshape(x, (batch, *parts, height, width)), order)
    return ir.reshape(moved, (batch, channels, height * blocksize, width * blocksize))


def space_to_depth(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = choose({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    moved = ir.transpose(ir.reshape(x, (batch, channels, height, blocksize, width, blocksize)), order)
    return ir.reshape(moved, (batch, channels * blocksize**2, height, width))


def shape_of(call: Call, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Measured.of(x.shape[start:end], np.int64)


def size_of(call: Call, x: Tensor) -> Tensor:
    return Measured.of([x.size], np.int64, ())


def constant_of_shape(call: Call, shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    number = np.float32(0) if value is None else value.ravel()[0]
    return ir.full(integers(shape, "shape"), number, number.dtype)


def eye_like(call: Call, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    kind = dtype_of(dtype) if dtype else x.dtype
    return compute(x.shape, lambda i: where((i[1] - i[0]).equals(k), constant(1, kind), 0))


def number_range(call: Call, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, last, step = (known(each, "start, limit or delta").item() for each in (start, limit, delta))
    is_whole = start.dtype.kind in "iu"
    count = max(-((first - last) // step) if is_whole else math.ceil((last - first) / step), 0)
    wide = start.dtype if is_whole else np.float32
    return compute([count], lambda i: (i[0].value(wide) * step + first).cast(start.dtype))


def one_hot(call: Call, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes, axis = integer(depth, "depth"), axis_of(axis, indices.rank + 1)
    if indices.dtype == np.float64:
        raise Refusal("WGSL has no float64 arithmetic")

    def element(i: Indices) -> Value:
        label = as_int32(indices[replace(i, axis)].cast(np.int64))
        hot = label.equals(i[axis].value()) | label.equals((i[axis] - classes).value())
        return where(hot, values[1], values[0])

    return compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element)
