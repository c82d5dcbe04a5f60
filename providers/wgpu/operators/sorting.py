"""Operators that pick elements by their order: arg-min, arg-max, hardmax and top-k."""

from __future__ import annotations

import numpy as np

from trivium.providers.wgpu.ir.indices import Index, as_index
from trivium.providers.wgpu.ir.node import INT32, UINT32, Refusal, Value, apply, where
from trivium.providers.wgpu.ir.tensor import (
    Indices,
    Tensor,
    assemble,
    cast,
    compute,
    elementwise,
    reduce,
    reduce_axes,
    reshape,
)
from trivium.providers.wgpu.operators.call import (
    Call,
    Known,
    axis_of,
    extreme,
    integer,
    replace,
    stored,
    widen,
)
from trivium.providers.wgpu.operators.movement import flatten, narrow

_SMALLEST_HEAT = 64


def sort_key(x: Value, place: Index, largest: bool = True) -> Value:
    """A uint64 that is greatest for the best value, and among equals for the first place. It is never 0.

    One reduction then finds value and place together. Searching again for the best value could miss it,
    since a fused producer may round differently in another kernel.
    """
    order = apply("order", x, dtype=UINT32)
    high = apply("shift_left", (order if largest else ~order).cast(np.uint64), 32)
    return high | (~place.value(UINT32)).cast(np.uint64)


def first_place(key: Value) -> Value:
    """The place that went into a sort key."""
    return (~key.cast(UINT32)).cast(INT32)


def _best_place(x: Tensor, axis: int, largest: bool) -> Tensor:
    if x.dtype.itemsize < 8:
        keys = compute(x.shape, lambda i: sort_key(x[i], i[axis], largest))
        return elementwise(first_place, reduce_axes(keys, [axis], "max", 0))
    best = reduce_axes(x, [axis], "max" if largest else "min", extreme(x.dtype, not largest))
    places = compute(x.shape, lambda i: where(x[i].equals(best[i]), i[axis].value(), x.shape[axis]))
    return reduce_axes(places, [axis], "min", x.shape[axis])


def arg_extreme(
    call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = axis_of(axis, x.rank)
    last = x.shape[axis] - 1
    if last < 0:
        raise Refusal("its axis is empty")
    source = narrow(x, axis, last, last + 1, -1) if select_last_index else x
    places = _best_place(widen(source), axis, call.op_type == "ArgMax")
    places = elementwise(lambda at: (last - at if select_last_index else at).cast(np.int64), places)
    return places if keepdims else reshape(places, replace(x.shape, axis))


def hardmax(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
    if call.opset < 13:
        rows, axis = flatten(call, x, axis=1 if axis is None else axis), 1
    else:
        rows, axis = x, axis_of(-1 if axis is None else axis, x.rank)
    best = _best_place(widen(rows), axis, True)
    return reshape(compute(rows.shape, lambda i: best[i].equals(i[axis].value()).cast(x.dtype)), x.shape)


def top_k(
    call: Call, x: Tensor, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis, count = axis_of(axis, x.rank), integer(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise Refusal(f"k={count} is out of range for {x.shape[axis]} elements")
    if x.dtype.itemsize < 8:
        keys = compute(x.shape, lambda i: sort_key(x[i], i[axis], bool(largest)))
        places = elementwise(first_place, _tournament(stored(keys), axis, count))
    else:
        places = _leaders(x, compute(x.shape, lambda i: i[axis].value()), axis, count, bool(largest))
    values = compute(places.shape, lambda i: x[replace(i, axis, as_index(places[i], x.shape[axis]))])
    return values, cast(places, np.int64)


def _tournament(keys: Tensor, axis: int, count: int) -> Tensor:
    """The greatest keys in order. Ranking compares every pair, so a long axis goes through heats first."""
    heat = max(4 * count, _SMALLEST_HEAT)
    while (length := keys.shape[axis]) > 2 * heat:

        def entrant(i: Indices, keys: Tensor = keys) -> Value:
            at = i[axis] * heat + i[axis + 1]
            return where(at.within(keys.shape[axis]), keys[(*i[:axis], at, *i[axis + 2 :])], 0)

        heats = compute(replace(keys.shape, axis, -(-length // heat), heat), entrant)
        winners = _leaders(heats, heats, axis + 1, count, True)
        keys = reshape(winners, replace(keys.shape, axis, heats.shape[axis] * count))
    return _leaders(keys, keys, axis, count, True)


def _leaders(x: Tensor, payload: Tensor, axis: int, count: int, largest: bool) -> Tensor:
    """The payload of the best elements of `x`, in order."""

    def beaten(i: Indices, r: Indices) -> Value:
        rival = x[replace(i, axis, r[0])]
        better = rival > x[i] if largest else rival < x[i]
        return (better | (rival.equals(x[i]) & (r[0] < i[axis]))).cast(INT32)

    ranks = stored(reduce(x.shape, [x.shape[axis]], "add", 0, beaten))

    # All that miss the cut land on one spare element.
    def place(i: Indices) -> tuple[Indices, Value]:
        return replace(i, axis, as_index(ranks[i], count + 1)), payload[i]

    return narrow(
        assemble(replace(x.shape, axis, count + 1), payload.dtype, (x.shape, place)), axis, 0, count
    )
