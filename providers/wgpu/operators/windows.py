"""Operators that slide a window: convolutions and pools, in any number of dimensions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.indices import Index, as_index, ravel, unravel
from trivium.providers.wgpu.ir.node import FLOAT32, Refusal, Value, all_of, apply, where
from trivium.providers.wgpu.ir.tensor import Indices, Tensor, cast, compute, elementwise, reduce
from trivium.providers.wgpu.operators.call import Call, along, choose, extreme, integers, real, widen
from trivium.providers.wgpu.operators.products import biased
from trivium.providers.wgpu.operators.sorting import first_place, sort_key


@dataclass(frozen=True)
class Window:
    """A window's walk along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int


def windows(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> list[Window]:
    rank, result = len(sizes), []
    same = choose(
        {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True},
        auto_pad,
        "auto_pad",
    )
    for axis, (size, taps) in enumerate(zip(sizes, kernel_shape, strict=True)):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        reach = (taps - 1) * dilation + 1
        before, after = (pads[axis], pads[rank + axis]) if pads and auto_pad != "VALID" else (0, 0)
        if same:
            total = max((-(-size // stride) - 1) * stride + reach - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        steps = (size + before + after - reach + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode and (steps - 1) * stride >= size + before:
            steps -= 1
        if steps < 0:
            raise Refusal(f"its window of {reach} is larger than the padded input")
        result.append(Window(size, taps, stride, dilation, before, after, steps))
    return result


def geometry(attributes: dict[str, Any]) -> dict[str, Any]:
    """Attributes for `windows`, of which none may be unknown."""
    if unknown := sorted(attributes.keys() - {"auto_pad", "pads", "strides", "dilations", "ceil_mode"}):
        raise Refusal(f"its attribute {unknown[0]!r} is not implemented")
    return attributes


def convolution_windows(
    x: Tensor, weights: Tensor, *, group: int, kernel_shape: Sequence[int] = (), **attributes: Any
) -> list[Window]:
    if x.shape[1] != weights.shape[1] * group or weights.shape[0] % group:
        raise Refusal(f"weights of shape {weights.shape} do not fit {x.shape[1]} channels in {group} groups")
    return windows(x.shape[2:], weights.shape[2:], **geometry(attributes))


def convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    walks = convolution_windows(x, weights, group=group, **attributes)
    result = layers.convolve(
        widen(x),
        widen(weights),
        [walk.steps for walk in walks],
        strides=[walk.stride for walk in walks],
        dilations=[walk.dilation for walk in walks],
        pads=[walk.before for walk in walks],
        groups=group,
    )
    return cast(biased(result, bias and along(bias, 1, x.rank)), x.dtype)


def transposed_convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    """Output `q * stride + phase` only meets every stride-th tap, so each phase is a small convolution."""
    rank, walks = x.rank - 2, []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weights.shape[2:], strict=True)):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        whole = (
            (size - 1) * stride + (taps - 1) * dilation + 1 + (output_padding[axis] if output_padding else 0)
        )
        before, after = (pads[axis], pads[rank + axis]) if pads and auto_pad != "VALID" else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            total = whole - output_shape[axis - rank] if output_shape else max(whole - size * stride, 0)
            before = (max(total, 0) + (auto_pad != "SAME_UPPER")) // 2
            after = total - before
        walks.append(Window(size, taps, stride, dilation, before, after, whole - before - after))
    image, filters = real(x), real(weights)
    channels, features = x.shape[1] // group, weights.shape[1]
    # Without a stride the gaps of a dilated window are skipped; with one they count as zero weights.
    skips = [walk.dilation if walk.stride == 1 else 1 for walk in walks]
    reaches = [(walk.taps - 1) * walk.dilation + 1 for walk in walks]
    counts = [
        -(-reach // (walk.stride * skip)) for walk, reach, skip in zip(walks, reaches, skips, strict=True)
    ]
    firsts = [walk.before // walk.stride for walk in walks]
    blocks = [-(-(walk.before + walk.steps) // walk.stride) - walk.before // walk.stride for walk in walks]

    def term(i: Indices, r: Indices) -> Value:
        (batch, part, feature), phase, block = i[:3], i[3 : 3 + rank], i[3 + rank :]
        places, taps, inside, present = [], [], [], []
        for axis, walk in enumerate(walks):
            offset = r[axis] * skips[axis] * walk.stride + phase[axis]
            places.append(block[axis] + firsts[axis] - r[axis] * skips[axis])
            taps.append(offset // walk.dilation)
            inside.append(places[-1].within(walk.size))
            present.append(offset.within(reaches[axis]) & (offset % walk.dilation).equals(0))
        channel = part * channels + r[-1]
        pixel = where(all_of(inside), image[(batch, channel, *places)], 0)
        return pixel * where(all_of(present), filters[(channel, feature, *taps)], 0)

    shape = (x.shape[0], group, features, *(walk.stride for walk in walks), *blocks)
    phases = reduce(shape, (*counts, channels), "add", 0, term)

    def element(i: Indices) -> Value:
        places = [
            (at + walk.before % walk.stride, walk.stride) for at, walk in zip(i[2:], walks, strict=True)
        ]
        parts = (*(at % stride for at, stride in places), *(at // stride for at, stride in places))
        return phases[(i[0], i[1] // features, i[1] % features, *parts)]

    result = compute((x.shape[0], group * features, *(walk.steps for walk in walks)), element)
    return cast(biased(result, bias and along(bias, 1, x.rank)), x.dtype)


def _pool(x: Tensor, walks: Sequence[Window], function: str, identity: Any) -> Tensor:
    def term(i: Indices, r: Indices) -> Value:
        steps = zip(i[2:], r, walks, strict=True)
        places = [at * walk.stride + tap * walk.dilation - walk.before for at, tap, walk in steps]
        inside = all_of(at.within(walk.size) for at, walk in zip(places, walks, strict=True))
        return where(inside, x[(*i[:2], *places)], identity)

    shape = (*x.shape[:2], *(walk.steps for walk in walks))
    return reduce(shape, [walk.taps for walk in walks], function, identity, term)


def max_pool(
    call: Call, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **attributes: Any
) -> tuple[Tensor, Tensor | None]:
    walks, wide = windows(x.shape[2:], kernel_shape, **geometry(attributes)), widen(x)
    largest = cast(_pool(wide, walks, "max", extreme(wide.dtype, False)), x.dtype)
    if not call.wants(1):
        return largest, None
    keys = compute(x.shape, lambda i: sort_key(wide[i], ravel(i[2:], x.shape[2:])))
    winners, area = _pool(keys, walks, "max", 0), math.prod(x.shape[2:])

    def place(i: Indices) -> Value:
        at = as_index(first_place(winners[i]), area)
        if storage_order:
            at = ravel(unravel(at, x.shape[2:])[::-1], x.shape[:1:-1])
        return (ravel(i[:2], x.shape[:2]) * area + at).value(np.int64)

    return largest, compute(largest.shape, place)


def average_pool(
    call: Call, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    walks = windows(x.shape[2:], kernel_shape, **geometry(attributes))
    totals = _pool(real(x), walks, "add", 0)

    def count(at: Index, walk: Window) -> Value:
        """How many taps of a window lie on what is averaged."""
        low, high = (-walk.before, walk.size + walk.after) if count_include_pad else (0, walk.size)
        start = at * walk.stride - walk.before
        first = (-((start - low) // walk.dilation)).clamp(0, walk.taps)
        stop = ((high - 1 - start) // walk.dilation + 1).clamp(0, walk.taps)
        return (stop - first).clamp(1, walk.taps).value(FLOAT32)

    def element(i: Indices) -> Value:
        return totals[i] / functools.reduce(operator.mul, map(count, i[2:], walks))

    return cast(compute(totals.shape, element), x.dtype)


def lp_pool(call: Call, x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **attributes: Any) -> Tensor:
    walks = windows(x.shape[2:], kernel_shape, **geometry(attributes))
    powers = elementwise(lambda v: v * v if p == 2 else apply("pow", apply("abs", v), p), real(x))
    totals = _pool(powers, walks, "add", 0)
    return cast(
        elementwise(lambda v: apply("sqrt", v) if p == 2 else apply("pow", v, 1 / p), totals), x.dtype
    )


def global_average_pool(call: Call, x: Tensor) -> Tensor:
    return cast(layers.mean(real(x), range(2, x.rank)), x.dtype)


def global_max_pool(call: Call, x: Tensor) -> Tensor:
    return max_pool(call, x, kernel_shape=x.shape[2:])[0]


def global_lp_pool(call: Call, x: Tensor, *, p: float = 2) -> Tensor:
    return lp_pool(call, x, kernel_shape=x.shape[2:], p=p)


def columns_to_image(
    call: Call, x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any
) -> Tensor:
    sizes, block = integers(image_shape, "image_shape"), integers(block_shape, "block_shape")
    walks, area, columns = windows(sizes, block, **geometry(attributes)), math.prod(block), widen(x)

    def term(i: Indices, r: Indices) -> Value:
        starts = [
            (at + walk.before - tap * walk.dilation, walk)
            for at, tap, walk in zip(i[2:], r, walks, strict=True)
        ]
        met = all_of(
            at.within(walk.steps * walk.stride) & (at % walk.stride).equals(0) for at, walk in starts
        )
        column = ravel([at // walk.stride for at, walk in starts], [walk.steps for walk in walks])
        return where(met, columns[i[0], i[1] * area + ravel(r, block), column], 0)

    return cast(reduce((x.shape[0], x.shape[1] // area, *sizes), block, "add", 0, term), x.dtype)
