"""Reductions over axes, and running sums and products along one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from trivium.providers.wgpu.ir import node
from trivium.providers.wgpu.ir.node import BOOL, Value, apply, constant, where
from trivium.providers.wgpu.ir.tensor import (
    Computed,
    Indices,
    Tensor,
    cast,
    compute,
    elementwise,
    full,
    procedure,
    reduce_axes,
    reshape,
)
from trivium.providers.wgpu.operators.arithmetic import binary
from trivium.providers.wgpu.operators.call import (
    Call,
    Known,
    Lowering,
    axes_of,
    axis_of,
    extreme,
    integer,
    is_float,
    real,
    replace,
    widen,
)
from trivium.providers.wgpu.operators.movement import narrow
from trivium.providers.wgpu.shader import Shader

Reducer = Callable[[Tensor, Sequence[int]], Tensor]
"""Reduces a widened tensor over axes, which stay with size 1."""

_LONGEST_RUN = 512
"""One thread scans this many elements. Longer axes are scanned in blocks."""


def reduction(reducer: Reducer) -> Lowering:
    def lowering(
        call: Call, x: Tensor, axes: Known = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = sorted(set(axes_of(axes, x.rank))) or ([] if noop_with_empty_axes else range(x.rank))
        result = cast(reducer(widen(x), chosen), x.dtype)
        return result if keepdims else reshape(result, [n for a, n in enumerate(x.shape) if a not in chosen])

    return lowering


def _each(function: str, x: Tensor) -> Tensor:
    return elementwise(lambda value: apply(function, value), x)


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_axes(x, axes, "add", 0)


def product(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_axes(x, axes, "mul", 1)


def largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_axes(x, axes, "max", extreme(x.dtype, False))


def smallest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_axes(x, axes, "min", extreme(x.dtype, True))


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    if is_float(x):
        return elementwise(lambda value: value / count, total(x, axes))
    sums = total(x if x.dtype.itemsize == 8 else cast(x, "int64"), axes)
    return binary("div", sums, full((), count, sums.dtype))


def l1_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(_each("abs", x), axes)


def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(elementwise(lambda value: value * value, x), axes)


def l2_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _each("sqrt", sum_of_squares(real(x), axes))


def log_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _each("log", total(real(x), axes))


def log_of_powers(sums: Tensor) -> Tensor:
    """The logarithm of a sum of exponentials that were shifted by their peak.

    The peak's own 1 is counted apart from the other terms, which adding to it would round away. So a
    probability near 1 keeps its small logarithm.
    """
    if not isinstance(sums, Computed) or sums.value.operator != "reduce" or sums.value.detail[0] != "add":
        return _each("log", sums)
    term, inner = sums.value.arguments[0], sums.value.detail[1]

    def part(value: Value) -> Tensor:
        return Computed(sums.shape, sums.axes, node.reduction("add", inner, value, constant(0, value.dtype)))

    def joined(ones: Value, rest: Value) -> Value:
        return where(ones > 0, apply("log1p", ones - 1 + rest), apply("log", rest))

    return elementwise(joined, part(where(term.equals(1), 1, 0)), part(where(term.equals(1), 0, term)))


def logarithm(call: Call, x: Tensor) -> Tensor:
    """`Log`, which recognises the end of a log-softmax that is spelt out."""
    summing = call.model.producers.get(call.operation.inputs[0])
    raising = summing and summing.op_type == "ReduceSum" and call.model.producers.get(summing.inputs[0])
    if not raising or raising.op_type != "Exp":
        return cast(_each("log", real(x)), x.dtype)
    # Look behind the cast and the reshape with which `reduction` ends.
    sums = x
    while isinstance(sums, Computed) and sums.value.operator in ("cast", "load") and sums.reads():
        (sums,) = sums.reads()
    return cast(reshape(log_of_powers(real(sums)), x.shape), x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = elementwise(lambda top: where(apply("is_inf", top, dtype=BOOL), 0, top), largest(real(x), axes))
    powers = elementwise(lambda value, top: apply("exp", value - top), x, peak)
    return elementwise(lambda value, top: value + top, log_of_powers(total(powers, axes)), peak)


def cumulative(call: Call, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = axis_of(integer(axis, "axis"), x.rank)

    def directed(tensor: Tensor) -> Tensor:
        return narrow(tensor, along, x.shape[along] - 1, x.shape[along], -1) if reverse else tensor

    operator, identity = ("add", 0) if call.op_type == "CumSum" else ("mul", 1)
    return cast(directed(_scan(directed(widen(x)), along, operator, identity, bool(exclusive))), x.dtype)


def _scan(x: Tensor, axis: int, operator: str, identity: int, exclusive: bool) -> Tensor:
    length = x.shape[axis]
    if not x.size:
        return x
    if length > _LONGEST_RUN:

        def padded(i: Indices) -> Value:
            at = i[axis] * _LONGEST_RUN + i[axis + 1]
            return where(at.within(length), x[(*i[:axis], at, *i[axis + 2 :])], identity)

        blocks = compute(replace(x.shape, axis, -(-length // _LONGEST_RUN), _LONGEST_RUN), padded)
        carried = _scan(reduce_axes(blocks, [axis + 1], operator, identity), axis, operator, identity, True)
        within = _scan(blocks, axis + 1, operator, identity, exclusive)
        joined = elementwise(lambda a, b: apply(operator, a, b), carried, within)
        return compute(
            x.shape, lambda i: joined[replace(i, axis, i[axis] // _LONGEST_RUN, i[axis] % _LONGEST_RUN)]
        )

    def body(shader: Shader, outputs: Sequence[Tensor]) -> None:
        line = shader.threads(replace(x.shape, axis, 1))
        running = shader.variable(constant(identity, x.dtype))
        with shader.loop(length) as step:
            i, before = replace(line, axis, step), running.get()
            after = apply(operator, before, x[i])
            running.set(after)
            shader.store(outputs[0], i, before if exclusive else after)

    return procedure("scan", [x], [(x.shape, x.dtype)], body)[0]
