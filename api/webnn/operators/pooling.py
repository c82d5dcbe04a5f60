"""Pooling and resampling of images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import Shape
from trivium.webnn.emitter import Emitter, Value, integers, inverse
from trivium.webnn.operators.convolution import (
    LAYOUTS,
    Layout,
    Window,
    channels_first,
    permuted,
    restore_layout,
)
from trivium.webnn.operators.reductions import reduce

Rounding = Literal["floor", "ceil"]


class Pooling(Recorder[T]):
    """The window defaults to the whole image. Padding is `(top, bottom, left, right)` and holds no values:
    an average leaves it out, and a window that lies wholly in it gives 0."""

    def average_pool2d(
        self,
        input: T,
        *,
        window_dimensions: Sequence[int] | None = None,
        padding: Sequence[int] = (0, 0, 0, 0),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        layout: Layout = "nchw",
        output_shape_rounding: Rounding = "floor",
        output_sizes: Sequence[int] | None = None,
        label: str = "",
    ) -> T:
        """The mean of each window, by default the whole image.

        `padding` is `(top, bottom, left, right)`. `output_shape_rounding="ceil"` keeps a last, partial
        window; `output_sizes` makes the same choice by stating the height and width.
        """
        call = Call(self, "average_pool2d", label, input=input)
        window = (window_dimensions, padding, strides, dilations)
        return _check_pool(call, "AveragePool", input, window, layout, output_shape_rounding, output_sizes)

    def l2_pool2d(
        self,
        input: T,
        *,
        window_dimensions: Sequence[int] | None = None,
        padding: Sequence[int] = (0, 0, 0, 0),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        layout: Layout = "nchw",
        output_shape_rounding: Rounding = "floor",
        output_sizes: Sequence[int] | None = None,
        label: str = "",
    ) -> T:
        """The Euclidean length of each window, by default the whole image.

        `padding` is `(top, bottom, left, right)`. `output_shape_rounding="ceil"` keeps a last, partial
        window; `output_sizes` makes the same choice by stating the height and width.
        """
        call = Call(self, "l2_pool2d", label, input=input)
        window = (window_dimensions, padding, strides, dilations)
        return _check_pool(call, "LpPool", input, window, layout, output_shape_rounding, output_sizes)

    def max_pool2d(
        self,
        input: T,
        *,
        window_dimensions: Sequence[int] | None = None,
        padding: Sequence[int] = (0, 0, 0, 0),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        layout: Layout = "nchw",
        output_shape_rounding: Rounding = "floor",
        output_sizes: Sequence[int] | None = None,
        label: str = "",
    ) -> T:
        """The largest element of each window, by default the whole image.

        `padding` is `(top, bottom, left, right)`. `output_shape_rounding="ceil"` keeps a last, partial
        window; `output_sizes` makes the same choice by stating the height and width.
        """
        call = Call(self, "max_pool2d", label, input=input)
        window = (window_dimensions, padding, strides, dilations)
        return _check_pool(call, "MaxPool", input, window, layout, output_shape_rounding, output_sizes)

    def resample2d(
        self,
        input: T,
        *,
        mode: Literal["nearest-neighbor", "linear"] = "nearest-neighbor",
        scales: Sequence[float] = (1.0, 1.0),
        sizes: Sequence[int] | None = None,
        axes: Sequence[int] = (2, 3),
        label: str = "",
    ) -> T:
        """Resize two `axes` to `sizes`, or else by `scales`. Samples lie at the centres of pixels."""
        call = Call(self, "resample2d", label, input=input)
        call.choice("mode", mode, ("nearest-neighbor", "linear"))
        factors = [call.finite("scales", scale, "float32") for scale in call.sequence("scales", scales, 2)]
        if not all(0 < factor < math.inf for factor in factors):
            call.fail(f"scales is {factors}; both must be positive")
        axes = call.axes(axes, 4, count=2)
        if sizes is None:
            # The product is rounded as the scales are, so that 10 * 0.7 is 7.
            products = (input.shape[axis] * factor for axis, factor in zip(axes, factors, strict=True))
            sizes = [
                int(np.float32(min(product, 2**32))) if product % 1 else int(product) for product in products
            ]
        else:
            sizes = call.integers("sizes", sizes, 2, low=1)
        wanted = dict(zip(axes, sizes, strict=True))
        shape = tuple(wanted.get(axis, size) for axis, size in enumerate(input.shape))
        return call.result(shape, input.data_type, _resample, shape=shape, axes=sorted(axes), mode=mode)


def _check_pool(
    call: Call[T],
    op_type: str,
    input: T,
    options: tuple[Any, Any, Any, Any],
    layout: str,
    rounding: str,
    output_sizes: Sequence[int] | None,
) -> T:
    batches, channels, *image = permuted(input.shape, call.choice("layout", layout, LAYOUTS), "nchw")
    size, *rest = options
    window = Window.checked(
        call, call.integers("window_dimensions", image if size is None else size, 2, low=1), *rest
    )
    choices = {"floor": window.positions(call, image), "ceil": window.positions(call, image, partial=True)}
    sizes = choices[call.choice("output_shape_rounding", rounding, choices)]
    if output_sizes is not None:
        sizes = call.integers("output_sizes", output_sizes, 2)
        if sizes not in choices.values():
            allowed = " or ".join(dict.fromkeys(str(list(each)) for each in choices.values()))
            call.fail(f"output_sizes is {list(sizes)}; it must be {allowed}")
    shape = permuted((batches, channels, *sizes), "nchw", layout)
    return call.result(
        shape, input.data_type, _pool, op_type=op_type, window=window, sizes=sizes, layout=layout
    )


def _pool(emit: Emitter, x: Value, op_type: str, window: Window, sizes: Shape, layout: str) -> Value:
    x = channels_first(emit, x, layout)
    # Engines differ on ONNX's ceil_mode, so a partial window gets the padding that makes it whole.
    window = window.reaching(x.shape[2:], sizes)
    shape = (*x.shape[:2], *sizes)
    counts = window.counts(x.shape[2:], sizes)
    has_kernel = x.dtype.kind == "f" or x.dtype.itemsize == 1
    if window.size == x.shape[2:] and not any(window.before + window.after):
        if op_type != "LpPool" and x.dtype.kind == "f":
            y = emit.node(f"Global{op_type}", x, shape=shape)
        else:
            y = reduce(emit, x, "ReduceL2" if op_type == "LpPool" else "ReduceMax", (2, 3), keep=True)
    elif has_kernel and window.padding_is_thin and all(count.all() for count in counts):
        y = emit.node(op_type, x, shape=shape, **window.attributes())
    else:
        y = _pool_padded(emit, x, op_type, window, np.outer(*counts), has_kernel)
    return restore_layout(emit, y, layout)


def _pool_padded(
    emit: Emitter, x: Value, op_type: str, window: Window, counts: np.ndarray, has_kernel: bool
) -> Value:
    """Pooling that onnxruntime refuses: of wide integers, or with padding as large as the window."""
    dtype = x.dtype
    lowest = -math.inf if dtype.kind == "f" else np.iinfo(dtype).min
    if op_type == "AveragePool":
        x = emit.cast(x, np.float32)
    y = emit.pad(x, (0, 0, *window.before), (0, 0, *window.after), lowest if op_type == "MaxPool" else 0)
    if has_kernel:
        attributes = window.attributes() | {"pads": [0] * 4}
        y = emit.node(op_type, y, shape=(*x.shape[:2], *counts.shape), **attributes)
    else:
        for axis, positions in enumerate(counts.shape):
            stride = window.strides[axis]
            starts = range(0, window.extent[axis], window.dilations[axis])
            taps = [range(start, start + (positions - 1) * stride + 1, stride) for start in starts]
            y = emit.node("Max", *(emit.slice(y, {2 + axis: tap}) for tap in taps))
    if op_type == "AveragePool":
        y = emit.node("Mul", y, (math.prod(window.size) / np.maximum(counts, 1)).astype(np.float32))
    elif op_type == "MaxPool" and not counts.all():
        y = emit.where(emit.constant(counts > 0), y, 0)
    return emit.cast(y, dtype)


def _resample(emit: Emitter, x: Value, shape: Shape, axes: Sequence[int], mode: str) -> Value:
    if shape == x.shape:
        return x
    if mode != "linear" and any(shape[axis] % x.shape[axis] for axis in axes):
        # A sample can lie midway between pixels, where each engine's float arithmetic would pick its own.
        for axis in axes:
            old, new = x.shape[axis], shape[axis]
            x = x if old == new else emit.take(x, ((2 * np.arange(new) + 1) * old - 1) // (2 * new), axis)
        return x
    order = [*(axis for axis in range(4) if axis not in axes), *axes]
    sizes = tuple(shape[axis] for axis in order)
    y = emit.transpose(x, order)
    if mode != "linear":
        y = emit.node("Resize", y, None, None, integers(sizes), shape=sizes, mode="nearest")
    elif x.dtype.kind == "f":
        y = emit.node("Resize", y, None, None, integers(sizes), shape=sizes, mode="linear")
    else:
        y = emit.node("Resize", emit.cast(y, np.float32), None, None, integers(sizes), shape=sizes, mode=mode)
        y = emit.cast(emit.node("Round", y), x.dtype)
    return emit.transpose(y, inverse(order))
