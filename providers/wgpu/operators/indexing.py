"""Gathers and scatters: operators that move elements to or from places given by data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from trivium.providers.wgpu.ir.indices import Index, as_index
from trivium.providers.wgpu.ir.node import Refusal, Value, apply, where
from trivium.providers.wgpu.ir.sizes import is_open
from trivium.providers.wgpu.ir.tensor import (
    Constant,
    Indices,
    Tensor,
    assemble,
    cast,
    compute,
    elementwise,
    full,
    procedure,
    reshape,
)
from trivium.providers.wgpu.operators.call import (
    Call,
    as_int32,
    axis_of,
    check_range,
    choose,
    integers,
    position,
    real,
    replace,
    widen,
)
from trivium.providers.wgpu.shader import Shader

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}


def lookup(table: np.ndarray) -> Callable[[Index], Index]:
    """A table of indices as a function. One that follows a simple rule becomes that rule, and is free."""
    first, steps = int(table[0]) if table.size else 0, np.arange(table.size)
    stride = int(table[1]) - first if table.size > 1 else 0
    if np.array_equal(table, first + stride * steps):
        return lambda at: at * stride + first
    repeats = int((table == first).sum())
    if np.array_equal(table, first + steps // repeats):
        return lambda at: at // repeats + first
    stored = Constant(table.astype(np.int32))
    return lambda at: as_index(stored[at], int(table.max()) + 1)


def gather(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    extent, end = x.shape[axis], axis + indices.rank
    check_range(call, indices, extent)
    shape = replace(x.shape, axis, *indices.shape)
    if isinstance(indices, Constant) and indices.rank == 1 and not is_open(extent):
        source = lookup(indices.array % max(extent, 1))
        return compute(shape, lambda i: x[replace(i, axis, source(i[axis]))])
    return compute(shape, lambda i: x[(*i[:axis], position(indices[i[axis:end]], extent), *i[end:])])


def gather_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    check_range(call, indices, x.shape[axis])
    return compute(indices.shape, lambda i: x[replace(i, axis, position(indices[i], x.shape[axis]))])


def _tuple_at(indices: Tensor, i: Indices, extents: Sequence[int]) -> Indices:
    return tuple(position(indices[(*i, part)], extent) for part, extent in enumerate(extents))


def gather_nd(call: Call, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    lead, end = indices.rank - 1, batch_dims + indices.shape[-1]
    extents = x.shape[batch_dims:end]
    check_range(call, indices, extents)
    shape = (*indices.shape[:-1], *x.shape[end:])
    return compute(shape, lambda i: x[(*i[:batch_dims], *_tuple_at(indices, i[:lead], extents), *i[lead:])])


def _overwrite(x: Tensor, updates: Tensor, target: Callable[[Indices], Indices]) -> Tensor:
    return assemble(
        x.shape, x.dtype, (x.shape, lambda i: (i, x[i])), (updates.shape, lambda i: (target(i), updates[i]))
    )


def _combine(function: str, old: Value, new: Value) -> Value:
    if old.dtype == bool:
        function = {"add": "or", "mul": "and"}.get(function, function)
    return apply(function, old, new)


def _accumulating(function: str, x: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    if x.dtype == np.float64:
        raise Refusal(f"WGSL has no float64 arithmetic for reduction={function!r}")
    return widen(x), widen(updates)


def _mean(add: Callable[[Tensor, Tensor], Tensor], x: Tensor, updates: Tensor) -> Tensor:
    sums = add(*_accumulating("mean", real(x), updates))
    counts = add(full(x.shape, 1, sums.dtype), full(updates.shape, 1, sums.dtype))
    return cast(elementwise(lambda total, count: total / count, sums, counts), x.dtype)


def scatter_elements(
    call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if reduction == "mean":
        return _mean(
            lambda a, b: scatter_elements(call, a, indices, b, axis=axis, reduction="add"), x, updates
        )
    axis, function = axis_of(axis, x.rank), choose(_REDUCTIONS, reduction, "reduction")
    check_range(call, indices, x.shape[axis])

    def target(i: Indices) -> Indices:
        return replace(i, axis, position(indices[i], x.shape[axis]))

    if function is None or not updates.size or not x.size:
        return _overwrite(x, updates, target)
    old, new = _accumulating(function, x, updates)

    # Updates collide only along the axis, so one thread owns each line and applies them in order.
    def body(shader: Shader, outputs: Sequence[Tensor]) -> None:
        line = shader.threads(replace(x.shape, axis, 1))
        with shader.loop(x.shape[axis]) as step:
            shader.store(outputs[0], replace(line, axis, step), old[replace(line, axis, step)])
        for at, size in zip(line, updates.shape, strict=True):
            shader.leave_unless(at.within(size))
        with shader.loop(updates.shape[axis]) as step:
            i = replace(line, axis, step)
            shader.store(
                outputs[0], target(i), _combine(function, shader.read(outputs[0], target(i)), new[i])
            )

    return cast(procedure("scatter", [old, indices, new], [(x.shape, old.dtype)], body)[0], x.dtype)


def scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction == "mean":
        return _mean(lambda a, b: scatter_nd(call, a, indices, b, reduction="add"), x, updates)
    function = choose(_REDUCTIONS, reduction, "reduction")
    lead, extents, rest = indices.rank - 1, x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    check_range(call, indices, extents)

    def target(i: Indices) -> Indices:
        return (*_tuple_at(indices, i[:lead], extents), *i[lead:])

    if function is None or not updates.size or not x.size:
        return _overwrite(x, updates, target)
    old, new = _accumulating(function, x, updates)

    def body(shader: Shader, outputs: Sequence[Tensor]) -> None:
        line = shader.threads(rest)
        with shader.loops(extents) as head:
            shader.store(outputs[0], (*head, *line), old[(*head, *line)])
        with shader.loops(indices.shape[:-1]) as head:
            i = (*head, *line)
            shader.store(
                outputs[0], target(i), _combine(function, shader.read(outputs[0], target(i)), new[i])
            )

    return cast(procedure("scatter", [old, indices, new], [(x.shape, old.dtype)], body)[0], x.dtype)


def tensor_scatter(
    call: Call,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis, circular = axis_of(axis, cache.rank), choose({"linear": False, "circular": True}, mode, "mode")
    length = cache.shape[axis]

    def element(i: Indices) -> Value:
        step = i[axis].value() - as_int32(starts[i[0]]) if starts else i[axis].value()
        step = apply("mod", step, length) if circular else step
        fresh = update[replace(i, axis, as_index(step, update.shape[axis]))]
        return where((step >= 0) & (step < update.shape[axis]), fresh, cache[i])

    return compute(cache.shape, element)


def reverse_sequence(
    call: Call, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    def element(i: Indices) -> Value:
        length, step = as_int32(lengths[i[batch_axis]]), i[time_axis].value()
        source = where(step < length, length - 1 - step, step)
        return x[replace(i, time_axis, as_index(source, x.shape[time_axis]))]

    return compute(x.shape, element)


def max_unpool(
    call: Call,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = x.rank - 2
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    sizes = [
        (x.shape[2 + a] - 1) * strides[a] + kernel_shape[a] - pads[a] - pads[rank + a] for a in range(rank)
    ]
    shape = (*x.shape[:2], *sizes)
    if output_shape is not None and tuple(integers(output_shape, "output_shape")) != shape:
        raise Refusal("engines disagree on what its indices mean when output_shape is not the natural one")
    count = math.prod(shape)
    check_range(call, indices, count)
    return reshape(_overwrite(full([count], 0, x.dtype), x, lambda i: (position(indices[i], count),)), shape)
