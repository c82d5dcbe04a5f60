"""Convolutions, and the sliding windows and image layouts that pooling shares with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from trivium.webnn.call import Call, Recorder, T
from trivium.webnn.descriptors import MAX_SIZE, Shape
from trivium.webnn.emitter import Emitter, Value

Layout = Literal["nchw", "nhwc"]
LAYOUTS = ("nchw", "nhwc")


def permuted(items: Sequence[int], source: str, target: str) -> Shape:
    """Reorder one item for each axis from one layout to another."""
    return tuple(items[source.index(letter)] for letter in target)


def channels_first(emit: Emitter, x: Value, layout: str) -> Value:
    return emit.transpose(x, permuted(range(4), layout, "nchw"))


def restore_layout(emit: Emitter, x: Value, layout: str) -> Value:
    return emit.transpose(x, permuted(range(4), "nchw", layout))


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field is a height and a width."""

    size: Shape
    before: Shape
    after: Shape
    strides: Shape
    dilations: Shape

    @classmethod
    def checked(
        cls, call: Call[Any], size: Sequence[int], padding: Any, strides: Any, dilations: Any
    ) -> Window:
        padding = call.integers("padding", padding, 4)
        strides = call.integers("strides", strides, 2, low=1)
        dilations = call.integers("dilations", dilations, 2, low=1)
        window = cls(tuple(size), padding[::2], padding[1::2], strides, dilations)
        if max(window.extent) > MAX_SIZE:
            call.fail(f"the dilated window, {list(window.extent)}, is larger than any operand")
        return window

    @property
    def extent(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.size, self.dilations, strict=True))

    @property
    def padding_is_thin(self) -> bool:
        return all(max(self.before[axis], self.after[axis]) < self.size[axis] for axis in (0, 1))

    def positions(self, call: Call[Any], image: Sequence[int], partial: bool = False) -> Shape:
        """How many times the window fits; with `partial`, one that overhangs counts too."""
        padded = [self.before[axis] + image[axis] + self.after[axis] for axis in (0, 1)]
        if max(padded) > MAX_SIZE:
            call.fail(f"the padded image, {padded}, is larger than any operand")
        return tuple(
            (size - extent + (stride - 1 if partial else 0)) // stride + 1
            for size, extent, stride in zip(padded, self.extent, self.strides, strict=True)
        )

    def reaching(self, image: Shape, positions: Shape) -> Window:
        """This window with enough padding at the end to fit that many times."""
        ends = [(positions[axis] - 1) * self.strides[axis] + self.extent[axis] for axis in (0, 1)]
        after = (max(self.after[axis], ends[axis] - self.before[axis] - image[axis]) for axis in (0, 1))
        return replace(self, after=tuple(after))

    def counts(self, image: Shape, positions: Shape) -> list[np.ndarray]:
        """For each axis, how many of the window's taps fall inside the image at each position."""
        counts = []
        for axis in (0, 1):
            starts = np.arange(positions[axis]) * self.strides[axis] - self.before[axis]
            taps = np.arange(self.size[axis]) * self.dilations[axis]
            counts.append(np.searchsorted(taps, image[axis] - starts) - np.searchsorted(taps, -starts))
        return counts

    def attributes(self) -> dict[str, Any]:
        return {
            "kernel_shape": list(self.size),
            "pads": [*self.before, *self.after],
            "strides": list(self.strides),
            "dilations": list(self.dilations),
        }


class Convolution(Recorder[T]):
    def conv2d(
        self,
        input: T,
        filter: T,
        *,
        padding: Sequence[int] = (0, 0, 0, 0),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        groups: int = 1,
        input_layout: Layout = "nchw",
        filter_layout: Literal["oihw", "hwio", "ohwi", "ihwo"] = "oihw",
        bias: T | None = None,
        label: str = "",
    ) -> T:
        """Slide `filter` over a batch of images. The result has the input's layout.

        `padding` is `(top, bottom, left, right)`. The filter's `o` axis counts all output channels, and its
        `i` axis the input channels of one group. `bias` has one value for each output channel.
        """
        call = Call(self, "conv2d", label, input=input, filter=filter, bias=bias)
        call.choice("input_layout", input_layout, LAYOUTS)
        call.choice("filter_layout", filter_layout, ("oihw", "hwio", "ohwi", "ihwo"))
        batches, channels, *image = permuted(input.shape, input_layout, "nchw")
        features, group_channels, *size = permuted(filter.shape, filter_layout, "oihw")
        window = Window.checked(call, size, padding, strides, dilations)
        groups = call.integer("groups", groups, low=1)
        if channels != group_channels * groups:
            call.fail(
                f"input has {channels} channels as {input_layout}, but filter takes {group_channels} as "
                f"{filter_layout} in each of {groups} groups. Check the layouts and groups"
            )
        if features % groups:
            call.fail(f"filter's {features} output channels do not divide into {groups} groups")
        call.shapes(bias=[features])
        shape = (batches, features, *window.positions(call, image))
        return call.result(
            permuted(shape, "nchw", input_layout),
            input.data_type,
            _convolve,
            op_type="Conv",
            layout=input_layout,
            filter_order=permuted(range(4), filter_layout, "oihw"),
            shape=shape,
            group=groups,
            **window.attributes(),
        )

    def conv_transpose2d(
        self,
        input: T,
        filter: T,
        *,
        padding: Sequence[int] = (0, 0, 0, 0),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        output_padding: Sequence[int] = (0, 0),
        output_sizes: Sequence[int] | None = None,
        groups: int = 1,
        input_layout: Layout = "nchw",
        filter_layout: Literal["iohw", "hwoi", "ohwi"] = "iohw",
        bias: T | None = None,
        label: str = "",
    ) -> T:
        """The transpose of `conv2d`, which enlarges images by `strides`.

        `padding` is `(top, bottom, left, right)` and is cut from the result. `output_padding` adds less
        than a stride at the bottom and right; `output_sizes` states the height and width instead. The
        filter's `i` axis counts all input channels, and its `o` axis the output channels of one group.
        """
        call = Call(self, "conv_transpose2d", label, input=input, filter=filter, bias=bias)
        call.choice("input_layout", input_layout, LAYOUTS)
        call.choice("filter_layout", filter_layout, ("iohw", "hwoi", "ohwi"))
        batches, channels, *image = permuted(input.shape, input_layout, "nchw")
        filter_channels, group_features, *size = permuted(filter.shape, filter_layout, "iohw")
        window = Window.checked(call, size, padding, strides, dilations)
        groups = call.integer("groups", groups, low=1)
        if channels != filter_channels:
            call.fail(
                f"input has {channels} channels as {input_layout}, but filter takes {filter_channels} as "
                f"{filter_layout}. Check the layouts"
            )
        if channels % groups:
            call.fail(f"input's {channels} channels do not divide into {groups} groups")
        call.shapes(bias=[group_features * groups])
        steps = np.array(window.strides)
        least = (np.array(image) - 1) * steps + window.extent - window.before - window.after
        extra = np.array(call.integers("output_padding", output_padding, 2))
        if output_sizes is not None:
            extra = call.integers("output_sizes", output_sizes, 2) - least
            if (extra < 0).any() or (extra >= steps).any():
                most = (least + steps - 1).tolist()
                call.fail(f"output_sizes is {list(output_sizes)}; it must be from {least.tolist()} to {most}")
        elif (extra >= steps).any():
            call.fail(f"output_padding is {extra.tolist()}; it must be below strides, {steps.tolist()}")
        shape = (batches, group_features * groups, *(least + extra).tolist())
        return call.result(
            permuted(shape, "nchw", input_layout),
            input.data_type,
            _convolve,
            op_type="ConvTranspose",
            layout=input_layout,
            filter_order=permuted(range(4), filter_layout, "iohw"),
            shape=shape,
            group=groups,
            output_padding=extra.tolist(),
            **window.attributes(),
        )


def _convolve(
    emit: Emitter,
    x: Value,
    filter: Value,
    bias: Value | None,
    op_type: str,
    layout: str,
    filter_order: Shape,
    **attributes: Any,
) -> Value:
    x, filter = channels_first(emit, x, layout), emit.transpose(filter, filter_order)
    return restore_layout(emit, emit.node(op_type, x, filter, bias, **attributes), layout)
