"""Builds the small models whose timings make a device profile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from trivium.graph.builder import ModelBuilder, Operand
from trivium.graph.model import Model
from trivium.profiles.profile import OperatorClass

_OPSET = 17


class _Chain:
    """Operations that each read the one before. Several in a row dilute the costs at a subgraph's edges."""

    def __init__(self, *shape: int) -> None:
        self._builder = ModelBuilder(opset=_OPSET)
        self._random = np.random.default_rng(0)
        self._last = self.input(*shape)

    def input(self, *shape: int) -> str:
        return self._builder.input("input", shape)

    def weight(self, terms: int, *shape: int) -> np.ndarray:
        """Scaled so that sums of so many terms neither overflow nor fade into slow subnormal numbers."""
        array = self._random.random(shape, np.float32)
        array -= 0.5
        array *= (12 / terms) ** 0.5
        return array

    def add(self, op_type: str, *others: Operand, **attributes: Any) -> _Chain:
        self._last = self._builder.add(op_type, self._last, *others, **attributes)
        return self

    def model(self) -> Model:
        return self._builder.build(self._last)


def trivial(operations: int) -> Model:
    """Operations with next to no work in them, which no engine merges."""
    chain = _Chain(1, 8)
    for _ in range(operations):
        chain.add("MatMul", chain.weight(8, 8, 8))
    return chain.model()


def _convolution(scale: int) -> Model:
    chain = _Chain(1, 128, 7 * scale, 28)
    for _ in range(2):
        chain.add("Conv", chain.weight(128 * 9, 128, 128, 3, 3), kernel_shape=[3, 3], pads=[1] * 4)
        chain.add("Conv", chain.weight(128, 256, 128, 1, 1), kernel_shape=[1, 1])
        chain.add("Conv", chain.weight(256, 128, 256, 1, 1), kernel_shape=[1, 1])
    return chain.model()


def _depthwise(scale: int) -> Model:
    chain = _Chain(1, 192, 7 * scale, 28)
    for _ in range(8):
        chain.add("Conv", chain.weight(9, 192, 1, 3, 3), kernel_shape=[3, 3], pads=[1] * 4, group=192)
    return chain.model()


def _matmul(scale: int) -> Model:
    chain = _Chain(1, 32 * scale, 384)
    chain.add("MatMul", chain.weight(384, 384, 1536))
    return chain.add("MatMul", chain.weight(1536, 1536, 384)).model()


def _quantized(scale: int) -> Model:
    chain = _Chain(1, 32 * scale, 512)
    step, zero = np.array(0.01, np.float32), np.array(128, np.uint8)
    weights = np.random.default_rng(0).integers(-64, 64, (512, 1024), np.int8)
    chain.add("QuantizeLinear", step, zero)
    chain.add("MatMulInteger", weights, zero)
    return chain.add("Cast", to=1).model()


def _weights(scale: int) -> Model:
    chain = _Chain(1, 1024)
    for _ in range(min(2 * scale, 16)):
        chain.add("MatMul", chain.weight(1024, 1024, 1024))
    return chain.model()


def _activations(scale: int) -> tuple[_Chain, tuple[int, int, int]]:
    """About the size of a transformer's activations at the usual scale."""
    shape = (1, 128 * scale, 384)
    return _Chain(*shape), shape


def _elementwise(scale: int) -> Model:
    chain, shape = _activations(scale)
    return chain.add("Add", chain.input(*shape)).model()


def _chained(scale: int) -> Model:
    chain, shape = _activations(scale)
    other = chain.input(*shape)
    for op_type in ("Add", "Mul", "Sub") * 3:
        chain.add(op_type, other)
    return chain.model()


def _transcendental(scale: int) -> Model:
    chain, _ = _activations(scale)
    return chain.add("Erf").add("Sigmoid").add("Tanh").model()


def _normalization(scale: int) -> Model:
    chain, _ = _activations(scale)
    for _ in range(2):
        chain.add("LayerNormalization", chain.weight(1, 384), chain.weight(1, 384)).add("Softmax")
    return chain.model()


def _reduction(scale: int) -> Model:
    chain = _Chain(1, 64, 28 * scale, 56)
    chain.add("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    return chain.add("GlobalAveragePool").model()


def _movement(scale: int) -> Model:
    chain = _Chain(1, 128 * scale, 6, 64)
    chain.add("Transpose", perm=[0, 2, 1, 3])
    chain.add("Concat", chain.input(1, 2, 128 * scale, 64), axis=1)
    return chain.add("Transpose", perm=[0, 1, 3, 2]).model()


MICROBENCHMARKS: dict[OperatorClass, Callable[[int], Model]] = {
    "elementwise": _elementwise,
    "weights": _weights,
    "matmul": _matmul,
    "convolution": _convolution,
    "chained": _chained,
    "normalization": _normalization,
    "movement": _movement,
    "depthwise": _depthwise,
    "transcendental": _transcendental,
    "reduction": _reduction,
    "quantized": _quantized,
}
"""A model for each class, whose work grows with the scale. Each holds its own class and only earlier ones."""
