"""Bytes packed four to a word, and the integer products that multiply such words directly."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from trivium.providers.wgpu.ir.indices import Index
from trivium.providers.wgpu.ir.node import INT32, UINT32, Value, all_of, apply, constant, where
from trivium.providers.wgpu.ir.sizes import broadcast_shapes
from trivium.providers.wgpu.ir.tensor import (
    Constant,
    Indices,
    Tensor,
    broadcast_load,
    compute,
    elementwise,
    full,
    reduce,
    reshape,
    transpose,
    variables,
)
from trivium.providers.wgpu.operators.call import along
from trivium.providers.wgpu.operators.windows import Window

_ONES = 0x01010101


def as_words(x: Tensor, shape: Sequence[int], flipped: int = 0) -> Tensor:
    """A tensor of bytes in this shape, as uint32 along the last axis, which is padded with zeros.

    The bits `flipped` are inverted in each byte.
    """
    *lead, length = shape
    if isinstance(x, Constant):
        array = np.ascontiguousarray(x.array).view(np.uint8).reshape(shape)
        array = array ^ np.uint8(flipped) if flipped else array
        if length % 4:
            array = np.pad(array, [(0, 0)] * len(lead) + [(0, -length % 4)])
        return Constant(array.view(np.uint32))
    source = reshape(x, shape)

    def part(i: Indices, number: int) -> Value:
        at = i[-1] * 4 + number
        byte = apply("xor", source[(*i[:-1], at)].cast(UINT32) & 0xFF, flipped)
        return apply("shift_left", where(at < length, byte, 0), 8 * number)

    words = (*lead, -(-length // 4))
    return compute(words, lambda i: functools.reduce(operator.or_, (part(i, each) for each in range(4))))


def transposed(x: Tensor, order: Sequence[int] = ()) -> Tensor:
    """By default with its last two axes exchanged. A constant stays one, so that it is packed only once."""
    order = order or (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return Constant(x.array.transpose(order)) if isinstance(x, Constant) else transpose(x, order)


class _Factor:
    """Rows of int8 in words. uint8 is lowered by 128, as is its zero point, which keeps their difference."""

    def __init__(self, rows: Tensor, zero: Tensor | None) -> None:
        shift = 128 if rows.dtype == np.uint8 else 0
        self.words = as_words(rows, rows.shape, shift)
        zero = zero or full((), 0, INT32)
        self.zero = compute(zero.shape, lambda i: zero[i].cast(INT32) - shift)
        point = zero[variables(zero.shape)]
        if point.operator == "load" and isinstance(point.detail, Constant):
            self.is_centred = bool((point.detail.array == shift).all())
        else:
            self.is_centred = point.operator == "constant" and int(point.number) == shift

    def totals(self, axes: int = 1) -> Tensor:
        """The sums over so many last axes."""
        words, ones = self.words, constant(_ONES, UINT32)
        if isinstance(words, Constant):
            return Constant(words.array.view(np.int8).sum(tuple(range(-axes, 0)), np.int32))
        return reduce(
            words.shape[:-axes], words.shape[-axes:], "add", 0, lambda i, r: _dot(words[(*i, *r)], ones)
        )


def _dot(left: Value, right: Value) -> Value:
    return apply("dot_bytes", left, right, dtype=INT32)


def packed_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` for matrices of bytes, whose zero points broadcast against the result."""
    left, right = _Factor(a, a_zero), _Factor(transposed(b), b_zero)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def term(i: Indices, r: Indices) -> Value:
        row, column = (*i[:-1], *r), (*i[:-2], i[-1], *r)
        return _dot(broadcast_load(left.words, row), broadcast_load(right.words, column))

    sums = reduce(shape, left.words.shape[-1:], "add", 0, term)
    # The zero points come out of the sum: what is left to take off needs only the rows' and columns' totals.
    if not left.is_centred:
        by_column = reshape(right.totals(), (*b.shape[:-2], 1, b.shape[-1]))
        sums = elementwise(lambda total, zero, column: total - zero * column, sums, left.zero, by_column)
    if not right.is_centred:
        by_row, depth = reshape(left.totals(), (*a.shape[:-1], 1)), a.shape[-1]
        centred = elementwise(lambda row, zero: row - zero * depth, by_row, left.zero)
        sums = elementwise(lambda total, zero, row: total - zero * row, sums, right.zero, centred)
    return sums


def packed_convolution(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None,
    weights_zero: Tensor | None,
    walks: Sequence[Window],
    groups: int,
) -> Tensor:
    """`ConvInteger`, with four channels to a word. `x_zero` is a scalar."""
    rank, (features, channels, *kernel) = x.rank, weights.shape
    grouped = reshape(x, (x.shape[0], groups, channels, *x.shape[2:]))
    image = _Factor(transpose(grouped, (0, 1, *range(3, rank + 1), 2)), x_zero)
    last = transposed(weights, (0, *range(2, rank), 1))
    filters = _Factor(last, weights_zero and along(weights_zero, 1, rank))
    each, sizes = features // groups, [walk.steps for walk in walks]
    # Padding is a real zero, whose byte is the zero point.
    padding = (image.zero.at(()).cast(UINT32) & 0xFF) * constant(_ONES, UINT32)

    def under(position: Sequence[Index], tap: Sequence[Index]) -> tuple[list[Index], Value]:
        """The pixel that a tap lies on, and whether that is inside the image."""
        steps = zip(walks, position, tap, strict=True)
        place = [at * walk.stride + offset * walk.dilation - walk.before for walk, at, offset in steps]
        return place, all_of(at.within(walk.size) for at, walk in zip(place, walks, strict=True))

    def term(i: Indices, r: Indices) -> Value:
        batch, group, feature, *position = i
        place, inside = under(position, r[:-1])
        pixel = where(inside, image.words[(batch, group, *place, r[-1])], padding)
        return _dot(pixel, filters.words[(group * each + feature, *r)])

    sums = reduce((x.shape[0], groups, each, *sizes), filters.words.shape[1:], "add", 0, term)
    sums = reshape(sums, (x.shape[0], features, *sizes))
    if not image.is_centred:
        by_filter = along(filters.totals(rank - 1), 1, rank)
        sums = elementwise(lambda total, zero, weight: total - zero * weight, sums, image.zero, by_filter)
    if not filters.is_centred:
        pixels = elementwise(lambda total, zero: total - zero * channels, image.totals(), image.zero)

        def covered(i: Indices, tap: Indices) -> Value:
            place, inside = under(i[2:], tap)
            return where(inside, pixels[(*i[:2], *place)], 0)

        by_window = reduce((x.shape[0], groups, *sizes), kernel, "add", 0, covered)
        spread = compute(sums.shape, lambda i: by_window[(i[0], i[1] // each, *i[2:])])
        sums = elementwise(lambda total, zero, window: total - zero * window, sums, filters.zero, spread)
    return sums
