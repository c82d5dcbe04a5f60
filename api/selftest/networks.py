"""Networks with the layers and sizes of real ones, built in code with seeded weights, and inputs for them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trivium.selftest.builder import Network, NetworkBuilder

_BLOCK = 32
"""Weights that share a scale in the 4-bit decoder."""


def matmul(size: int) -> Network:
    """One square product with fixed weights: `2 * size**3` operations."""
    builder = NetworkBuilder()
    x = builder.given("x", builder.normal(size, size))
    return builder.network(builder.add("MatMul", x, builder.normal(size, size)))


def addition(size: int) -> Network:
    """One sum of two vectors: `12 * size` bytes read and written."""
    builder = NetworkBuilder()
    return builder.network(builder.add("Add", *(builder.given(name, builder.normal(size)) for name in "ab")))


def resnet(blocks: Sequence[int] = (3, 4, 6, 3), size: int = 224, batch: int = 1) -> Network:
    """ResNet-50 by default, with its batch normalisation folded into the convolutions."""
    builder = NetworkBuilder()

    def convolve(
        x: str, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, gain: float = 1.4
    ) -> str:
        filters = builder.normal(outputs, inputs, kernel, kernel, deviation=gain / kernel / inputs**0.5)
        bias = builder.normal(outputs, deviation=0.1)
        return builder.add("Conv", x, filters, bias, strides=[stride] * 2, pads=[kernel // 2] * 4)

    x, channels = builder.given("pixel_values", builder.normal(batch, 3, size, size)), 64
    x = builder.add("Relu", convolve(x, 3, channels, 7, 2))
    x = builder.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        width = 64 << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            y = builder.add("Relu", convolve(x, channels, width))
            y = builder.add("Relu", convolve(y, width, width, 3, stride))
            y = convolve(y, width, 4 * width, gain=0.4)
            shortcut = x if block else convolve(x, channels, 4 * width, 1, stride, gain=1.0)
            x, channels = builder.add("Relu", builder.add("Add", y, shortcut)), 4 * width
    x = builder.add("Flatten", builder.add("GlobalAveragePool", x))
    classes = builder.normal(1000, channels, deviation=channels**-0.5)
    return builder.network(builder.add("Gemm", x, classes, builder.normal(1000), transB=1))


def encoder(layers: int = 6, width: int = 384, heads: int = 12, length: int = 128, batch: int = 1) -> Network:
    """A transformer encoder, by default of MiniLM-L6's sizes, from embeddings to hidden states."""
    builder = NetworkBuilder()

    def dense(x: str, inputs: int = width, outputs: int = width) -> str:
        product = builder.add("MatMul", x, builder.normal(inputs, outputs, deviation=inputs**-0.5))
        return builder.add("Add", product, builder.normal(outputs, deviation=0.1))

    def by_head(x: str, order: Sequence[int]) -> str:
        split = builder.add("Reshape", dense(x), [batch, length, heads, width // heads])
        return builder.add("Transpose", split, perm=order)

    def add_and_normalise(x: str, change: str) -> str:
        gain, shift = builder.normal(width, deviation=0.1, mean=1), builder.normal(width, deviation=0.1)
        return builder.add("LayerNormalization", builder.add("Add", change, x), gain, shift)

    x = builder.given("embeddings", builder.normal(batch, length, width))
    mask = builder.given("mask", np.zeros((batch, 1, 1, length), np.float32))
    for _ in range(layers):
        scores = builder.add("MatMul", by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
        scores = builder.add("Mul", scores, np.array((width // heads) ** -0.5, np.float32))
        weights = builder.add("Softmax", builder.add("Add", scores, mask))
        mixed = builder.add(
            "Transpose", builder.add("MatMul", weights, by_head(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3]
        )
        x = add_and_normalise(x, dense(builder.add("Reshape", mixed, [batch, length, width])))
        x = add_and_normalise(x, dense(builder.add("Gelu", dense(x, outputs=4 * width)), inputs=4 * width))
    return builder.network(x)


def decoder(layers: int = 30, vocabulary: int = 49152, tokens: int = 1, cached: int = 127) -> Network:
    """One step of a 4-bit language model, by default of SmolLM2-135M's sizes, in onnxruntime's operators."""
    builder, width, hidden, heads, shared_heads, head = NetworkBuilder(), 576, 1536, 9, 3, 64

    def quantised(rows: int, columns: int, deviation: float) -> tuple[np.ndarray, np.ndarray]:
        """Codes from 1 to 15, which centre on the default zero point, and their scales."""
        low, high = builder.random.integers(1, 16, (2, rows, columns // 2), np.uint8)
        scales = builder.normal(rows, columns // _BLOCK, deviation=0.1, mean=1) * np.float32(deviation / 4.3)
        return low | high << 4, scales

    def dense(x: str, inputs: int, outputs: int) -> str:
        codes, scales = quantised(outputs, inputs, inputs**-0.5)
        operands = [x, codes.reshape(outputs, -1, _BLOCK // 2), scales]
        return builder.microsoft("MatMulNBits", operands, K=inputs, N=outputs, bits=4, block_size=_BLOCK)[0]

    def gain() -> np.ndarray:
        return builder.normal(width, deviation=0.1, mean=1)

    def add_and_normalise(x: str, change: str) -> list[str]:
        return builder.microsoft(
            "SkipSimplifiedLayerNormalization", [x, change, gain()], "y--s", epsilon=1e-5
        )

    ids = builder.given("input_ids", builder.random.integers(0, vocabulary, (1, tokens)))
    last = builder.given("last_position", np.array([cached + tokens - 1], np.int32))
    total = builder.constant(np.array(cached + tokens, np.int32))
    angles = np.arange(cached + tokens)[:, None] * 1e5 ** -np.linspace(0, 1, head // 2, endpoint=False)
    rotary = [builder.constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    codes, scales = quantised(vocabulary, width, 1)
    (x,) = builder.microsoft("GatherBlockQuantized", [codes, ids, scales], bits=4, block_size=_BLOCK)
    normalised, presents = builder.add("SimplifiedLayerNormalization", x, gain(), epsilon=1e-5), []
    for layer in range(layers):
        past = [
            builder.given(f"past.{layer}.{part}", builder.normal(1, shared_heads, cached, head))
            for part in ("key", "value")
        ]
        packed = dense(normalised, width, (heads + 2 * shared_heads) * head)
        operands = [packed, "", "", *past, last, total, *rotary]
        mixed, *present = builder.microsoft(
            "GroupQueryAttention", operands, "ykv", num_heads=heads, kv_num_heads=shared_heads, do_rotary=1
        )
        presents += present
        normalised, x = add_and_normalise(x, dense(mixed, width, width))
        gate = dense(normalised, width, hidden)
        gate = builder.add("Mul", gate, builder.add("Sigmoid", gate))
        gated = builder.add("Mul", gate, dense(normalised, width, hidden))
        normalised, x = add_and_normalise(x, dense(gated, hidden, width))
    return builder.network(dense(normalised, width, vocabulary), *presents)
