"""Runs a product of two dequantised tensors on their integers, and scales the sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trivium.providers.wgpu.ir.node import FLOAT32
from trivium.providers.wgpu.ir.tensor import Tensor, elementwise, reshape
from trivium.providers.wgpu.operators.call import Call, along
from trivium.providers.wgpu.operators.products import biased, scaled
from trivium.providers.wgpu.operators.quantization import Dequantized, integer_convolution, integer_matmul
from trivium.providers.wgpu.operators.words import transposed

_MOST_TERMS = np.iinfo(np.int32).max // 255**2
"""So many products of 8-bit differences cannot overflow int32."""


def product(call: Call, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """The operation's result, if it is a product whose sums can be taken in integers."""
    lowering = None if call.operation.domain else _PRODUCTS.get(call.op_type)
    if lowering and all(isinstance(each, Dequantized) and each.rank > 1 and each.size for each in inputs[:2]):
        return call.invoke(lowering, inputs, call.operation.attributes)
    return None


def _matmul(call: Call, a: Dequantized, b: Dequantized) -> Tensor | None:
    if _varies(a, [-1]) or _varies(b, [-2]) or a.shape[-1] > _MOST_TERMS:
        return None
    return _rescaled(integer_matmul(call, a.codes, b.codes, a.zero, b.zero), a.scale, b.scale)


def _gemm(
    call: Call,
    a: Dequantized,
    b: Dequantized,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor | None:
    result = _matmul(call, _transposed(a) if transA else a, _transposed(b) if transB else b)
    return result and biased(scaled(result, alpha), None if c is None or beta == 0 else scaled(c, beta))


def _convolution(
    call: Call, x: Dequantized, weights: Dequantized, bias: Tensor | None = None, **attributes: Any
) -> Tensor | None:
    summed = range(1, weights.rank)
    if _varies(x, range(x.rank)) or _varies(weights, summed) or math.prod(weights.shape[1:]) > _MOST_TERMS:
        return None
    sums = integer_convolution(call, x.codes, weights.codes, x.zero, weights.zero, **attributes)
    return biased(_rescaled(sums, x.scale, along(weights.scale, 1, x.rank)), bias and along(bias, 1, x.rank))


_PRODUCTS: dict[str, Callable[..., Any]] = {"MatMul": _matmul, "Gemm": _gemm, "Conv": _convolution}


def _varies(x: Dequantized, axes: Sequence[int]) -> bool:
    """Whether its scale or zero point differs along any of the axes. Then it cannot leave a sum over them."""
    shapes = [_with_rank(each, x.rank).shape for each in (x.scale, x.zero) if each]
    return any(shape[axis] != 1 for shape in shapes for axis in axes)


def _with_rank(parameter: Tensor, rank: int) -> Tensor:
    return reshape(parameter, (*[1] * (rank - parameter.rank), *parameter.shape))


def _transposed(x: Dequantized) -> Dequantized:
    zero = x.zero and transposed(_with_rank(x.zero, 2))
    return Dequantized(transposed(x.codes), transposed(_with_rank(x.scale, 2)), zero)


def _rescaled(sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return elementwise(lambda total, a, b: total.cast(FLOAT32) * (a * b), sums, first, second)
