"""MobileNetV2 built in code with seeded weights: a real architecture that needs no download."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Metadata
from trivium.graph.onnx.export import to_proto

_OPSET = 20
_CLASSES = 1000

# Expansion, channels, repeats and first stride (Sandler et al., 2018, table 2).
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(seed: int = 0, size: int = 224, width: float = 1.0) -> onnx.ModelProto:
    """An untrained classifier from `pixel_values` (1, 3, size, size) to `logits` (1, 1000), in float32.

    `width` scales the channels. Batch normalisation is folded into the convolutions, as exporters do.
    Operations are named `stem.…`, `block1.…` to `block17.…` and `head.…`, so globs can pin them.
    """
    if size < 1 or width <= 0:
        raise ValueError(f"size and width must be positive; got size={size} and width={width}")
    network = _Network(np.random.default_rng(seed))
    channels = _scaled(32, width)
    x = network.input("pixel_values", (1, 3, size, size))
    x = network.relu6(network.convolution("stem.conv", x, 3, channels, kernel=3, stride=2))
    blocks = [
        (expansion, _scaled(outputs, width), stride if repeat == 0 else 1)
        for expansion, outputs, repeats, stride in _STAGES
        for repeat in range(repeats)
    ]
    for number, (expansion, outputs, stride) in enumerate(blocks, start=1):
        x = network.inverted_residual(f"block{number}", x, channels, outputs, expansion, stride)
        channels = outputs
    features = _scaled(1280, max(width, 1.0))
    x = network.relu6(network.convolution("head.conv", x, channels, features))
    x = network.operation("Flatten", "head.flatten", network.operation("GlobalAveragePool", "head.pool", x))
    weights = network.weights("head.classifier", (_CLASSES, features), gain=1.0)
    logits = network.add("Gemm", x, *weights, name="head.classifier", output="logits", transB=1)
    return to_proto(replace(network.build(logits), metadata=Metadata(graph_name="mobilenet_v2")))


def _scaled(channels: int, width: float) -> int:
    return max(8, round(channels * width / 8) * 8)


class _Network(ModelBuilder):
    """MobileNet's layers, with seeded weights."""

    def __init__(self, random: np.random.Generator) -> None:
        super().__init__(opset=_OPSET)
        self._random = random
        self._bounds = self._floats("zero", np.array(0)), self._floats("six", np.array(6))

    def operation(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        return self.add(op_type, *inputs, name=name, output=f"{name}.output", **attributes)

    def relu6(self, x: str) -> str:
        return self.operation("Clip", f"{x.removesuffix('.output')}_relu6", x, *self._bounds)

    def weights(self, name: str, shape: tuple[int, ...], gain: float) -> tuple[str, str]:
        """Filters of norm `gain`, and their biases.

        Each filter sums to zero, which does batch normalisation's job of removing the constant part of
        its input. Left in, that part grows with depth until the logits hardly depend on the image.
        The biases lean positive: with half of all units cut off, the network would be chaotic, and would
        amplify float16's rounding errors tenfold.
        """
        filters = self._random.standard_normal(shape, np.float32).reshape(shape[0], -1)
        filters -= filters.mean(axis=1, keepdims=True)
        filters *= gain / np.linalg.norm(filters, axis=1, keepdims=True)
        return (
            self._floats(f"{name}.weight", filters.reshape(shape)),
            self._floats(f"{name}.bias", self._random.normal(0.3, 0.3, shape[0])),
        )

    def convolution(
        self,
        name: str,
        x: str,
        inputs: int,
        outputs: int,
        *,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        gain: float = 1.25,
    ) -> str:
        return self.operation(
            "Conv",
            name,
            x,
            *self.weights(name, (outputs, inputs // groups, kernel, kernel), gain),
            kernel_shape=[kernel] * 2,
            strides=[stride] * 2,
            pads=[kernel // 2] * 4,
            group=groups,
        )

    def inverted_residual(
        self, name: str, x: str, inputs: int, outputs: int, expansion: int, stride: int
    ) -> str:
        hidden = inputs * expansion
        y = x if expansion == 1 else self.relu6(self.convolution(f"{name}.expand", x, inputs, hidden))
        y = self.convolution(f"{name}.depthwise", y, hidden, hidden, kernel=3, stride=stride, groups=hidden)
        y = self.relu6(y)
        if stride > 1 or inputs != outputs:
            return self.convolution(f"{name}.project", y, hidden, outputs)
        # A small branch keeps the sum from growing, and rounding errors with it.
        y = self.convolution(f"{name}.project", y, hidden, outputs, gain=0.3)
        return self.operation("Add", f"{name}.add", x, y)

    def _floats(self, name: str, array: np.ndarray) -> str:
        return self.constant(array.astype(np.float32), name)
