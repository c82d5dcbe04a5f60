"""The fused and quantised operators that onnxruntime's optimisers write, in the domain `com.microsoft`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.node import FLOAT32, INT32, Refusal, Value, apply, constant, where
from trivium.providers.wgpu.ir.tensor import (
    Indices,
    Tensor,
    broadcast_load,
    cast,
    compute,
    elementwise,
    full,
    reshape,
    transpose,
)
from trivium.providers.wgpu.operators import products, quantization, reductions
from trivium.providers.wgpu.operators.arithmetic import ACTIVATIONS
from trivium.providers.wgpu.operators.attention import attend, extended, join_heads, rotate, split_heads
from trivium.providers.wgpu.operators.call import (
    Call,
    Lowering,
    as_int32,
    check_range,
    choose,
    pointwise,
    position,
    real,
)
from trivium.providers.wgpu.operators.indexing import gather
from trivium.providers.wgpu.operators.movement import narrow
from trivium.providers.wgpu.operators.normalization import affine, layer_normalization, rms_normalization
from trivium.providers.wgpu.operators.products import biased, scaled, swapped
from trivium.providers.wgpu.operators.quantization import dequantize, quantize
from trivium.providers.wgpu.operators.windows import convolution


def biased_activation(function: str) -> Lowering:
    def lowering(call: Call, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return cast(elementwise(functools.partial(apply, function), biased(real(x), bias)), x.dtype)

    return lowering


def quick_gelu(call: Call, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return pointwise(functools.partial(ACTIVATIONS["Swish"][0], alpha=alpha), x)


def _activated(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    if not name:
        return x
    clip = (lambda value, low, high: apply("clip", value, low, high), {"low": -np.inf, "high": np.inf})
    formula, defaults = choose(ACTIVATIONS | {"Clip": clip}, name, "activation")
    given = {key: value for key, value in zip(defaults, parameters, strict=False) if value is not None}
    return pointwise(functools.partial(formula, **defaults | given), x)


def fused_convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    result = biased(convolution(call, real(x), weights, bias, **attributes), residual)
    return cast(_activated(result, activation, activation_params), x.dtype)


def fused_gemm(
    call: Call,
    *inputs: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = (activation_alpha, activation_gamma if activation == "Selu" else activation_beta)
    return _activated(call.invoke(products.gemm, inputs, attributes), activation, parameters)


def fused_matmul(
    call: Call,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def operand(x: Tensor, batch: int, swap: int) -> Tensor:
        x = transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1)) if batch else x
        return real(swapped(x) if swap else x)

    product = layers.matmul(operand(a, transBatchA, transA), operand(b, transBatchB, transB))
    return cast(scaled(product, alpha), a.dtype)


def skip_layer_normalization(
    call: Call,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = biased(biased(real(x), skip), bias)
    result, centre, factor = layer_normalization(call, total, scale, shift, epsilon=epsilon)
    return cast(result, x.dtype), centre, factor, cast(total, x.dtype)


def skip_rms_normalization(
    call: Call, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = biased(biased(real(x), skip), bias)
    result, factor = rms_normalization(call, total, scale, epsilon=epsilon)
    return result, None, factor, cast(total, x.dtype)


def embed_layer_normalization(
    call: Call,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    places = (
        gather(call, position_table, positions)
        if positions
        else narrow(position_table, 0, 0, tokens.shape[1])
    )
    total = biased(real(gather(call, token_table, tokens)), places)
    total = biased(total, segments and segment_table and gather(call, segment_table, segments))
    result = affine(layers.standardize(total, [2], epsilon)[0], scale, shift)
    kept = (
        elementwise(lambda flag: flag.equals(1).cast(INT32), mask) if mask else full(tokens.shape, 0, INT32)
    )
    lengths = reshape(reductions.total(kept, [1]), tokens.shape[:1])
    return cast(result, token_table.dtype), lengths, cast(total, token_table.dtype)


def _penalties(
    query: Tensor, key: Tensor, mask: Tensor | None, added: Tensor | None, causal: int, filtered: float
) -> Tensor | None:
    """What is added to the scores. A mask is a length for each item, or a flag for each key or each pair."""
    batch, _, rows, _ = query.shape
    columns = key.shape[2]
    if mask and mask.shape not in ((batch,), (batch, columns), (batch, rows, columns)):
        raise Refusal(f"a mask of shape {mask.shape} is not implemented")
    if not mask and not causal:
        return added

    def penalty(i: Indices) -> Value:
        amount = constant(0, FLOAT32)
        if mask and mask.rank == 1:
            amount = where(i[3].value() < mask[i[0]], 0, filtered)
        elif mask:
            amount = where(mask[(i[0], *i[5 - mask.rank :])] > 0, 0, filtered)
        if causal:
            amount = where(i[3] <= i[2] + columns - rows, amount, float(np.finfo(np.float32).min))
        return amount

    return biased(compute((batch, 1, rows, columns), penalty), added)


def packed_attention(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    added: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    if past:
        raise Refusal("its input 'past' is not implemented")
    projected = biased(layers.matmul(real(x), real(weights)), bias)
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    query, key, value = (
        split_heads(narrow(projected, 2, start, size), num_heads)
        for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    )
    penalties = _penalties(query, key, mask, added, unidirectional, mask_filter_value)
    return cast(join_heads(attend(query, key, value, penalties, scale or None).output), x.dtype)


def multi_head_attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    parts, start = [], 0
    for x in (query, key, value):
        # A key and value that are already split into heads have had their bias.
        if bias and x.rank == 3:
            x = cast(biased(real(x), narrow(bias, 0, start, x.shape[2])), x.dtype)
            start += x.shape[2]
        parts.append(split_heads(x, num_heads))
    keys, values = extended(past_key, parts[1]), extended(past_value, parts[2])
    if unidirectional and parts[0].shape[2] != parts[1].shape[2]:
        raise Refusal("causal cross-attention is not implemented")
    penalties = _penalties(parts[0], keys, mask, added, unidirectional, mask_filter_value)
    output = attend(parts[0], keys, values, penalties, scale or None).output
    return cast(join_heads(output), query.dtype), keys, values


def rotary_embedding(
    call: Call,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    if scale != 1 or is_packed_batching:
        raise Refusal("a scale, or packed batching, is not implemented")

    def row(i: Indices) -> Indices:
        if positions.size == 1:
            return (position(as_int32(positions[[0] * positions.rank]) + i[2].value(), cos.shape[0]),)
        return (position(broadcast_load(positions, (i[0], i[2])), cos.shape[0]),)

    check_range(call, positions, cos.shape[0] - (x.shape[-2] - 1 if positions.size == 1 else 0))
    width = rotary_embedding_dim or 2 * cos.shape[1]
    result = rotate(split_heads(x, num_heads or x.shape[2] // width), cos, sin, row, width, interleaved)
    return join_heads(result) if x.rank == 3 else result


def integer_matmul_to_float(
    call: Call,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = cast(quantization.integer_matmul(call, a, b, a_zero, b_zero), FLOAT32)
    return cast(affine(sums, affine(real(a_scale), b_scale, None), bias), a_scale.dtype)


def dynamic_quantize_matmul(
    call: Call,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, scale, zero = quantization.dynamic_quantize(call, a)
    return integer_matmul_to_float(call, codes, b, scale, b_scale, zero, b_zero, bias)


def quantized_binary(function: str) -> Lowering:
    def lowering(
        call: Call,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        left, right = dequantize(call, a, a_scale, a_zero), dequantize(call, b, b_scale, b_zero)
        result = elementwise(functools.partial(apply, function), left, right)
        return quantize(call, result, scale, zero or full((), 0, a.dtype))

    return lowering


def quantized_global_average_pool(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(call, layers.mean(dequantize(call, x, x_scale, x_zero), axes), scale, zero)
