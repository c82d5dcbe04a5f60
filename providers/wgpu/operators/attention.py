"""Attention and rotary position embedding, written so that the fused attention kernel applies."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.caches import Past
from trivium.providers.wgpu.ir.node import BOOL, INT32, Refusal, Value, all_of, apply, constant, where
from trivium.providers.wgpu.ir.sizes import broadcast_shapes
from trivium.providers.wgpu.ir.tensor import (
    Indices,
    Tensor,
    broadcast_load,
    cast,
    compute,
    concatenate,
    elementwise,
    reduce_axes,
    reshape,
    transpose,
)
from trivium.providers.wgpu.operators.call import (
    Call,
    as_int32,
    check_range,
    choose,
    dtype_of,
    position,
    real,
    replace,
    widen,
)
from trivium.providers.wgpu.operators.products import biased, scaled


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From (batch, length, hidden) to (batch, heads, length, size)."""
    if x.rank == 4:
        return x
    if heads <= 0 or x.rank != 3 or x.shape[2] % heads:
        raise Refusal(f"an input of shape {x.shape} does not split into {heads} heads")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    return reshape(transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def extended(past: Tensor | None, new: Tensor) -> Tensor:
    if isinstance(past, Past):
        return past.extended(new)
    return new if past is None or not past.size else concatenate([past, new], 2)


class Stages(NamedTuple):
    """Attention's steps, in float32. The first four are numbered as `qk_matmul_output_mode` is."""

    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None, softcap: float = 0.0
) -> Stages:
    """All are (batch, heads, length, size). Several query heads may share a key head."""
    heads = query.shape[1]

    def shared(x: Tensor) -> Tensor:
        if heads % x.shape[1]:
            raise Refusal(f"{heads} query heads cannot share {x.shape[1]} key heads")
        return real(
            compute(replace(x.shape, 1, heads), lambda i: x[replace(i, 1, i[1] // (heads // x.shape[1]))])
        )

    product = layers.matmul(real(query), transpose(shared(key), (0, 1, 3, 2)))
    scores = capped = scaled(product, max(query.shape[3], 1) ** -0.5 if scale is None else scale)
    if softcap > 0:
        capped = elementwise(lambda score: softcap * apply("tanh", score / softcap), scores)
    masked = biased(capped, bias)
    weights = layers.softmax(masked, 3)
    return Stages(scores, capped, masked, weights, layers.matmul(weights, shared(value)))


def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    if dtype_of(softmax_precision) == np.float64:
        raise Refusal("its softmax_precision asks for float64 arithmetic, which WGSL lacks")
    queries = split_heads(query, q_num_heads)
    keys = extended(past_key, split_heads(key, kv_num_heads))
    values = extended(past_value, split_heads(value, kv_num_heads))
    ahead, added = 0 if is_causal else right_window_size, mask and widen(mask)

    def penalty(i: Indices) -> Value:
        allowed, column = [], i[3].value()
        offset = constant(past_key.shape[2] if past_key else 0, INT32)
        if lengths:
            allowed.append(column < as_int32(lengths[i[0]]))
            offset = as_int32(lengths[i[0]]) - queries.shape[2]
        if ahead >= 0:
            allowed.append((i[3] - i[2]).value() - offset <= ahead)
        if left_window_size >= 0:
            allowed.append((i[2] - i[3]).value() + offset <= left_window_size)
        amount: Value | float = 0
        if added:
            allowed.append(i[3].within(added.shape[-1]))
            if added.dtype == BOOL:
                allowed.append(broadcast_load(added, i))
            else:
                amount = broadcast_load(added, i).cast(np.float32)
        return where(all_of(allowed), amount, -np.inf)

    bias = None
    if mask or lengths or max(ahead, left_window_size) >= 0:
        lead = broadcast_shapes(mask.shape[:-2] if mask else (), (lengths.size if lengths else 1, 1))
        bias = compute((*lead, queries.shape[2], keys.shape[2]), penalty)
    stages = attend(queries, keys, values, bias, scale, softcap)
    if bias and (mask or lengths or left_window_size >= 0):
        # A query that may attend to nothing gives zeros.
        best = reduce_axes(bias, [3], "max", -np.inf)
        weights, output = (
            elementwise(lambda x, top: where(apply("is_inf", top, dtype=BOOL) & (top < 0), 0, x), each, best)
            for each in stages[3:]
        )
        stages = stages._replace(weights=weights, output=output)
    shown = choose(dict(enumerate(stages[:4])), qk_matmul_output_mode, "qk_matmul_output_mode")
    output = join_heads(stages.output) if query.rank == 3 else stages.output
    return cast(output, query.dtype), keys, values, cast(shown, query.dtype)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, row: Callable[[Indices], Indices], width: int, interleaved: int
) -> Tensor:
    """Rotate the first `width` of each head of `x`. `row` maps its indices to a row of the two tables."""
    wide, cos, sin, half = real(x), real(cos), real(sin), width // 2

    def element(i: Indices) -> Value:
        pair, second = (i[3] // 2, i[3] % 2) if interleaved else (i[3] % half, i[3] // half % 2)
        partner = wide[replace(i, 3, i[3] + (1 - 2 * second) * (1 if interleaved else half))]
        at = (*row(i), pair)
        turned = wide[i] * cos[at] + where(second.equals(0), -partner, partner) * sin[at]
        return where(i[3].within(width), turned, wide[i])

    return cast(compute(x.shape, element), x.dtype)


def rotary_embedding(
    call: Call,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    def row(i: Indices) -> Indices:
        return (position(positions[i[0], i[2]], cos.shape[0]),) if positions else (i[0], i[2])

    if positions:
        check_range(call, positions, cos.shape[0])
    heads = split_heads(x, num_heads)
    result = rotate(heads, cos, sin, row, rotary_embedding_dim or heads.shape[3], interleaved)
    return join_heads(result) if x.rank == 3 else result
