"""Weights of a few bits with a scale for each block, which kernels read as they are packed."""

from __future__ import annotations

import functools
import operator

import numpy as np

from trivium.providers.wgpu.ir.indices import Index
from trivium.providers.wgpu.ir.node import FLOAT32, UINT32, Refusal, Value, apply, constant, where
from trivium.providers.wgpu.ir.tensor import Indices, Tensor, cast, compute, reduce, reshape
from trivium.providers.wgpu.operators.call import Call, as_int32, axis_of, position, real, replace
from trivium.providers.wgpu.operators.products import biased
from trivium.providers.wgpu.operators.words import as_words

_FEW_ROWS = 4
"""Up to this many rows share no tile, so each term of their sums takes whole words of weights."""


def _field(packed: Value, number: Index, bits: int) -> Value:
    """A code among those packed in a byte or a word, the lowest bits first."""
    shift = number % (8 * packed.dtype.itemsize // bits) * bits
    return (apply("shift_right", packed.cast(UINT32), shift.value(UINT32)) & 2**bits - 1).cast(FLOAT32)


def matmul_n_bits(
    call: Call,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if groups or bits not in (2, 4, 8) or codes.dtype != np.uint8 or not N or not K:
        raise Refusal("only 2, 4 or 8 bits in uint8, without g_idx, are implemented")
    blocks = N * -(-K // block_size)
    if (codes.size * 8, scales.size) != (blocks * block_size * bits, blocks):
        raise Refusal(f"its codes and scales are not those of {N} by {K} weights")
    words, per_word = as_words(codes, (N, codes.size // N)), 32 // bits
    scales, zeros = reshape(scales, (N, scales.size // N)), zeros and reshape(zeros, (N, zeros.size // N))
    rows = real(reshape(x, (x.size // K, K)))

    # A software adapter pays for each load, so it takes four words at once. A GPU wants more lanes.
    run = min(block_size, per_word * (4 if call.target.capabilities.software else 1))

    def step(column: Index, at: Index) -> Value:
        """The weight, in units of its block's scale."""
        block, zero = at // block_size, 2 ** (bits - 1)
        if zeros and zeros.dtype == np.uint8:
            zero = _field(zeros[column, block // (8 // bits)], block, bits)
        elif zeros:
            zero = zeros[column, block].cast(FLOAT32)
        return _field(words[column, at // per_word], at, bits) - zero

    def scale(column: Index, at: Index) -> Value:
        return scales[column, at // block_size].cast(FLOAT32)

    def products_of_run(i: Indices, r: Indices) -> Value:
        places = (r[0] * run + each for each in range(run))
        terms = (where(at < K, rows[i[0], at] * step(i[1], at), 0) for at in places)
        # With nothing added, the term would pass for one product, and get the tiled kernels.
        return functools.reduce(operator.add, terms) * scale(i[1], r[0] * run) + 0

    def product(i: Indices, r: Indices) -> Value:
        return rows[i[0], r[0]] * (step(i[1], r[0]) * scale(i[1], r[0]))

    shape = (rows.shape[0], N)
    if rows.shape[0] <= _FEW_ROWS:
        sums = reduce(shape, [-(-K // run)], "add", 0, products_of_run)
    else:
        sums = reduce(shape, [K], "add", 0, product)
    return cast(biased(reshape(sums, (*x.shape[:-1], N)), bias), x.dtype)


def gather_block_quantized(
    call: Call,
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if codes.dtype.name not in ("uint8", "int4", "uint4"):
        raise Refusal(f"it is not implemented for {codes.dtype.name}")
    axis, blocked, last = axis_of(gather_axis, codes.rank), axis_of(quantize_axis, codes.rank), codes.rank - 1
    per_byte = 8 // bits if codes.dtype == np.uint8 else 1
    if per_byte > 1 and (blocked != last or axis == last):
        raise Refusal("packed codes are implemented only where blocks lie along the last axis")
    extent, end = codes.shape[axis], axis + indices.rank

    def read(tensor: Tensor, i: Indices) -> Value:
        if per_byte == 1:
            return tensor[i].cast(FLOAT32)
        return _field(tensor[replace(i, last, i[last] // per_byte)], i[last], bits)

    def element(i: Indices) -> Value:
        number = as_int32(indices[i[axis:end]])
        at = (*i[:axis], position(number, extent), *i[end:])
        block = replace(at, blocked, at[blocked] // block_size)
        middle = constant(2 ** (bits - 1) if codes.dtype == np.uint8 else 0, FLOAT32)
        value = (read(codes, at) - (read(zeros, block) if zeros else middle)) * scales[block].cast(FLOAT32)
        # Unlike Gather, this operator defines an index out of range as giving zeros.
        return where((number >= -extent) & (number < extent), value, 0)

    shape = replace(replace(codes.shape, last, codes.shape[last] * per_byte), axis, *indices.shape)
    return cast(compute(shape, element), scales.dtype)
