"""Operators that read between pixels: `Resize`, `GridSample`, `RoiAlign` and `DeformConv`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trivium.providers.wgpu.ir.indices import Index, as_index, ravel
from trivium.providers.wgpu.ir.node import BOOL, INT32, Refusal, Value, all_of, apply, constant, where
from trivium.providers.wgpu.ir.sizes import exact_quotient, is_open, same_shape
from trivium.providers.wgpu.ir.tensor import (
    Constant,
    Indices,
    Tensor,
    cast,
    compute,
    elementwise,
    reduce,
    reshape,
)
from trivium.providers.wgpu.operators.call import (
    Call,
    Known,
    along,
    axes_of,
    check_range,
    choose,
    integers,
    known,
    position,
    real,
    replace,
)
from trivium.providers.wgpu.operators.indexing import lookup
from trivium.providers.wgpu.operators.products import biased
from trivium.providers.wgpu.operators.windows import geometry, windows

# onnxruntime takes a position this near the middle for a tie.
_TIE = 1e-6
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""The modes in which an output pixel's place does not depend on the size."""


def resize(call: Call, x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    if call.op_type == "Resize" and call.opset >= 11:
        return call.invoke(_resize, [x, *inputs], attributes)
    scales = inputs[0] if inputs else attributes.get("scales")
    if scales is None:
        raise Refusal("it has no scales")
    mode = attributes.get("mode", "nearest")
    return _resize(
        call, x, (), scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=""
    )


def _resize(
    call: Call,
    x: Tensor,
    roi: Known = (),
    scales: Known = (),
    sizes: Known = (),
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """One axis at a time, from tables of places and weights that are worked out here."""
    axes = axes_of(axes, x.rank) or range(x.rank)
    lengths, factors = _extents([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    crop = coordinate_transformation_mode == "tf_crop_and_resize"
    region = known(roi, "roi").astype(np.float32).reshape(2, -1).T if crop else [(0, 1)] * len(axes)
    if not crop and same_shape(lengths, [x.shape[axis] for axis in axes]):
        return x
    result, outside = x if mode == "nearest" else real(x), []
    for axis, length, scale, (start, end) in reversed(list(zip(axes, lengths, factors, region, strict=True))):
        size = x.shape[axis]
        if scale == 1 and (start, end) == (0, 1):
            continue
        if length and not size:
            raise Refusal("it enlarges an empty axis")
        if (
            is_open(size)
            and coordinate_transformation_mode in _PERIODIC
            and scale == int(scale)
            and not exclude_outside
        ):
            # The places repeat from one input pixel to the next, so one pixel's table serves any size.
            repeats, places = size, _places(coordinate_transformation_mode, 1, int(scale), scale, start, end)
        else:
            repeats, places = (
                None,
                _places(coordinate_transformation_mode, int(size), int(length), scale, start, end),
            )
        if crop:
            outside.append(along(Constant((places < 0) | (places > int(size) - 1)), axis, x.rank))
        if mode == "nearest":
            rounded = choose(_NEAREST, nearest_mode or ("ceil" if scale < 1 else "floor"), "nearest_mode")
            result = _pick(result, axis, rounded(places.astype(np.float64)).astype(np.int32), repeats)
            continue
        radius, kernel = choose({"linear": (1, _tent), "cubic": (2, _cubic)}, mode, "mode")
        squeeze = min(float(scale), 1) if antialias else 1
        reach = math.ceil(radius / squeeze)
        taps = np.floor(places).astype(np.int32)[:, None] + np.arange(1 - reach, reach + 1, dtype=np.int32)
        weights = kernel(np.abs(taps - places[:, None].astype(np.float64)) * squeeze, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < int(size))
        totals = weights.sum(1, keepdims=True)
        result = _blend(result, axis, taps, weights / np.where(totals == 0, 1, totals), repeats)
    for beyond in outside:
        result = elementwise(lambda value, gone: where(gone, extrapolation_value, value), result, beyond)
    return cast(result, x.dtype)


def _extents(given: Sequence[int], scales: Known, sizes: Known, policy: str) -> tuple[list[int], np.ndarray]:
    """The output's sizes and the scales, in onnxruntime's float32 arithmetic, which decides ties."""
    wanted = integers(sizes, "sizes")
    if any(map(is_open, given)) and (found := _multiples(given, scales, wanted, policy)):
        return found
    old = np.array([int(size) for size in given], np.float32)
    if not wanted:
        factors = known(scales, "scales").astype(np.float32)
        if factors.shape != old.shape:
            raise Refusal(f"it has {factors.size} scales for {old.size} axes")
        return [int(size) for size in old * factors], factors
    factors = np.array([int(size) for size in wanted], np.float32) / np.maximum(old, 1)
    if policy == "stretch":
        return wanted, factors
    factors[:] = choose({"not_larger": min, "not_smaller": max}, policy, "keep_aspect_ratio_policy")(factors)
    return [int(size + 0.5) for size in old * factors], factors


def _multiples(
    given: Sequence[int], scales: Known, wanted: Sequence[int], policy: str
) -> tuple[list[int], np.ndarray] | None:
    """As `_extents`, if each size is multiplied by a fixed whole number. Open sizes then stay open."""
    if not wanted:
        factors = [int(each) if each % 1 == 0 else None for each in known(scales, "scales").tolist()]
    elif policy == "stretch":
        factors = [exact_quotient(new, old) if old else None for new, old in zip(wanted, given, strict=True)]
    else:
        return None
    whole = [each for each in factors if isinstance(each, int)]
    if len(whole) != len(given):
        return None
    return [size * factor for size, factor in zip(given, whole, strict=True)], np.array(whole, np.float32)


def _places(mode: str, size: int, length: int, scale: Any, start: Any, end: Any) -> np.ndarray:
    """Where each output pixel lies in the input."""
    at, last = np.arange(length, dtype=np.float32), size - 1
    modes = {
        "half_pixel": lambda: (at + 0.5) / scale - 0.5,
        "half_pixel_symmetric": lambda: size / 2 * (1 - length / (scale * size)) + (at + 0.5) / scale - 0.5,
        "pytorch_half_pixel": lambda: (at + 0.5) / scale - 0.5 if length > 1 else at,
        "align_corners": lambda: at * last / max(length - 1, 1),
        "asymmetric": lambda: at / scale,
        "tf_half_pixel_for_nn": lambda: (at + 0.5) / scale,
        "tf_crop_and_resize": lambda: (
            start * last + at * (end - start) * last / (length - 1)
            if length > 1
            else at + (start + end) / 2 * last
        ),
    }
    return choose(modes, mode, "coordinate_transformation_mode")()


def _tent(distance: np.ndarray, _: float) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic_near(distance: Any, a: float) -> Any:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Any, a: float) -> Any:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    return np.where(distance <= 1, _cubic_near(distance, a), _cubic_far(distance, a) * (distance < 2))


def _pick(x: Tensor, axis: int, places: np.ndarray, repeats: int | None) -> Tensor:
    """With `repeats`, the places are those around input pixel 0, and are repeated for so many pixels."""
    period, last = len(places), x.shape[axis] - 1
    if repeats is None:
        source = lookup(places.clip(0, last))
        return compute(replace(x.shape, axis, period), lambda i: x[replace(i, axis, source(i[axis]))])
    first = int(places.min())
    offset = lookup(places - first)

    def element(i: Indices) -> Value:
        return x[replace(i, axis, (i[axis] // period + offset(i[axis] % period) + first).clamp(0, last))]

    return compute(replace(x.shape, axis, period * repeats), element)


def _blend(x: Tensor, axis: int, taps: np.ndarray, weights: np.ndarray, repeats: int | None) -> Tensor:
    """`repeats` is as for `_pick`."""
    places, shares, period = Constant(taps.astype(np.int32)), Constant(weights.astype(np.float32)), len(taps)

    def term(i: Indices, tap: Index | int) -> Value:
        place = places[i[axis] % period, tap]
        place = place if repeats is None else place + (i[axis] // period).value()
        return shares[i[axis] % period, tap] * x[replace(i, axis, as_index(place, x.shape[axis]))]

    shape, count = replace(x.shape, axis, period if repeats is None else period * repeats), taps.shape[1]
    if count <= 4:
        return compute(
            shape, lambda i: functools.reduce(operator.add, (term(i, tap) for tap in range(count)))
        )
    return reduce(shape, [count], "add", 0, lambda i, r: term(i, r[0]))


class _Tap(NamedTuple):
    place: Index
    weight: Value
    inside: Value


def _taps(at: Value, size: int, mode: str = "linear", padding: str = "zeros", corners: int = 0) -> list[_Tap]:
    """The pixels along one axis that a coordinate reads."""
    base = apply("round" if mode == "nearest" else "floor", at)
    t = at - base
    weights = {
        "nearest": {0: constant(1, at.dtype)},
        "linear": {0: 1 - t, 1: t},
        "cubic": {
            -1: _cubic_far(1 + t, -0.75),
            0: _cubic_near(t, -0.75),
            1: _cubic_near(1 - t, -0.75),
            2: _cubic_far(2 - t, -0.75),
        },
    }
    taps = []
    for offset, weight in choose(weights, mode, "mode").items():
        place, inside = apply("clip", base, -(2**30), 2**30).cast(INT32) + offset, constant(True, BOOL)
        if padding == "zeros":
            inside = (place >= 0) & (place < size)
        elif padding == "reflection":
            period = max(2 * size - 2, 1) if corners else 2 * size
            phase = apply("mod", place, period)
            place = apply("min", phase, period - (not corners) - phase)
        elif padding != "border":
            raise Refusal(f"padding_mode={padding!r} is not implemented")
        taps.append(_Tap(as_index(place, size), weight, inside))
    return taps


def _sample(x: Tensor, lead: Sequence[Index], axes: Sequence[Sequence[_Tap]], join: str = "add") -> Value:
    terms = (
        where(all_of(tap.inside for tap in taps), x[(*lead, *(tap.place for tap in taps))], 0)
        * functools.reduce(operator.mul, (tap.weight for tap in taps))
        for taps in itertools.product(*axes)
    )
    return functools.reduce(functools.partial(apply, join), terms)


def grid_sample(
    call: Call,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    image, points = real(x), real(grid)

    def element(i: Indices) -> Value:
        axes = []
        for axis, size in enumerate(x.shape[2:]):
            unit = points[(i[0], *i[2:], x.rank - 3 - axis)] + 1
            at = unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5
            axes.append(_taps(at, size, mode.removeprefix("bi"), padding_mode, align_corners))
        return _sample(image, i[:2], axes)

    return cast(compute((*x.shape[:2], *grid.shape[1:-1]), element), x.dtype)


def roi_align(
    call: Call,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if sampling_ratio <= 0:
        raise Refusal("with sampling_ratio=0 the amount of work depends on the boxes")
    if not x.size:
        raise Refusal("its image is empty")
    check_range(call, batch_indices, x.shape[0])
    image, boxes, bins = real(x), real(rois), (output_height, output_width)
    centred = call.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    join, identity = choose({"avg": ("add", 0), "max": ("max", -np.inf)}, mode, "mode")

    def term(i: Indices, r: Indices) -> Value:
        axes, near = [], []
        for axis, size in enumerate(x.shape[2:]):
            start, end = (boxes[i[0], corner - axis] * spatial_scale - 0.5 * centred for corner in (1, 3))
            width = (end - start if centred else apply("max", end - start, 1)) / bins[axis]
            at = (
                start
                + (i[2 + axis].value(width.dtype) + (r[axis].value(width.dtype) + 0.5) / sampling_ratio)
                * width
            )
            near.append((at >= -1) & (at <= size))
            axes.append(_taps(apply("clip", at, 0, size - 1), size, padding="border"))
        return where(
            all_of(near), _sample(image, (position(batch_indices[i[0]], x.shape[0]), i[1]), axes, join), 0
        )

    result = reduce((rois.shape[0], x.shape[1], *bins), [sampling_ratio] * 2, join, identity, term)
    return cast(
        elementwise(lambda total: total / sampling_ratio**2, result) if mode == "avg" else result, x.dtype
    )


def deformable_convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Any,
) -> Tensor:
    image, filters, shifts, gains = real(x), real(weights), real(offset), mask and real(mask)
    rank, kernel, sizes = x.rank - 2, weights.shape[2:], offset.shape[2:]
    walks = windows(x.shape[2:], kernel, **geometry(attributes))

    def column(i: Indices) -> Value:
        taps, place = i[2 : 2 + rank], i[2 + rank :]
        slot = ravel((i[1] // (x.shape[1] // offset_group), *taps), (offset_group, *kernel))
        axes = []
        for axis, walk in enumerate(walks):
            regular = place[axis] * walk.stride + taps[axis] * walk.dilation - walk.before
            axes.append(
                _taps(regular.value(image.dtype) + shifts[(i[0], slot * rank + axis, *place)], walk.size)
            )
        value = _sample(image, i[:2], axes)
        return value * gains[(i[0], slot, *place)] if gains else value

    columns = compute((*x.shape[:2], *kernel, *sizes), column)
    features, channels = weights.shape[0] // group, weights.shape[1]

    def term(i: Indices, r: Indices) -> Value:
        return columns[(i[0], i[1] * channels + r[0], *r[1:], *i[3:])] * filters[(i[1] * features + i[2], *r)]

    result = reduce((x.shape[0], group, features, *sizes), weights.shape[1:], "add", 0, term)
    result = reshape(result, (x.shape[0], weights.shape[0], *sizes))
    return cast(biased(result, bias and along(bias, 1, x.rank)), x.dtype)
