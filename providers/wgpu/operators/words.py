"""Bytes packed four to a word, and the integer matmul that multiplies such words directly."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from trivium.providers.wgpu.ir.node import INT32, UINT32, Value, apply, constant, where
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
    variables,
)
from trivium.providers.wgpu.operators.products import swapped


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


class _Factor:
    """Rows of int8 in words. uint8 is lowered by 128, as is its zero point, which keeps their difference."""

    def __init__(self, rows: Tensor, zero: Tensor | None) -> None:
        shift = 128 if rows.dtype == np.uint8 else 0
        self.words = as_words(rows, rows.shape, shift)
        zero = zero or full((), 0, INT32)
        self.zero = elementwise(lambda x: x.cast(INT32) - shift, zero)
        point = zero[variables(zero.shape)]
        if point.operator == "load" and isinstance(point.detail, Constant):
            self.is_centred = bool((point.detail.array == shift).all())
        else:
            self.is_centred = point.operator == "constant" and int(point.number) == shift

    def totals(self) -> Tensor:
        """The sum of each row."""
        words, ones = self.words, constant(0x01010101, UINT32)
        if isinstance(words, Constant):
            return Constant(words.array.view(np.int8).sum(-1, np.int32))
        return reduce(words.shape[:-1], words.shape[-1:], "add", 0, lambda i, r: _dot(words[(*i, *r)], ones))


def _dot(left: Value, right: Value) -> Value:
    return apply("dot_bytes", left, right, dtype=INT32)


def packed_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` for matrices of bytes, whose zero points broadcast against the result."""
    columns = Constant(np.swapaxes(b.array, -1, -2)) if isinstance(b, Constant) else swapped(b)
    left, right = _Factor(a, a_zero), _Factor(columns, b_zero)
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
