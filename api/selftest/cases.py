"""Small networks that check a device: a sample of operators, and the layers that have kernel variants.

Sizes are odd, so that tiles overhang, and values reach where GPUs' built-in functions go wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trivium.selftest import networks
from trivium.selftest.builder import Network, NetworkBuilder

Case = Callable[[], Network]


def _one(op_type: str, shape: tuple[int, ...], *constants: Any, scale: float = 1, **attributes: Any) -> Case:
    """An operator on one float32 input. A tuple among the constants is the shape of seeded weights."""

    def build() -> Network:
        builder = NetworkBuilder()
        x = builder.given("x", builder.normal(*shape, deviation=scale))
        rest = (
            builder.normal(*each, deviation=0.3) if isinstance(each, tuple) else each for each in constants
        )
        return builder.network(builder.add(op_type, x, *rest, **attributes))

    return build


def _gather() -> Network:
    builder = NetworkBuilder()
    indices = builder.given("indices", builder.random.integers(-50, 50, (3, 7)))
    return builder.network(builder.add("Gather", builder.normal(50, 12), indices))


def _integers(op_type: str, dtype: type, largest: int) -> Network:
    builder = NetworkBuilder()
    a, b = (builder.given(name, builder.random.integers(1, largest, 99).astype(dtype)) for name in "ab")
    return builder.network(builder.add(op_type, a, b))


def _integer_matmul() -> Network:
    builder = NetworkBuilder()
    x = builder.given("x", builder.random.integers(0, 256, (37, 70), np.uint8))
    # Weights of 7 bits, since CPUs without VNNI saturate on larger ones.
    weights = builder.random.integers(-64, 64, (70, 45), np.int8)
    return builder.network(builder.add("MatMulInteger", x, weights, np.array(131, np.uint8)))


def _dense() -> Network:
    builder = NetworkBuilder()
    product = builder.add("MatMul", builder.given("x", builder.normal(67, 264)), builder.normal(264, 132))
    return builder.network(builder.add("Relu", builder.add("Add", product, builder.normal(132))))


def _attention() -> Network:
    builder = NetworkBuilder()
    query, value = (builder.given(name, builder.normal(2, 71, 8)) for name in ("query", "value"))
    scores = builder.add("MatMul", query, builder.given("key", builder.normal(2, 8, 71)))
    return builder.network(builder.add("MatMul", builder.add("Softmax", scores), value))


_IMAGE = (2, 8, 13, 11)
_convolution = _one("Conv", _IMAGE, (19, 8, 3, 3), (19,), pads=[1] * 4)
_normalisation = _one("LayerNormalization", (5, 301), (301,), (301,))
_softmax = _one("Softmax", (5, 301), scale=30)

LAYERS: dict[str, dict[str, Case]] = {
    "product": {"MatMul": _dense, "Conv": _convolution},
    "rows": {"LayerNormalization": _normalisation, "Softmax": _softmax},
    "attention": {"attention": _attention},
}
"""By the kind of wgpu kernel that runs them."""

OPERATORS: dict[str, Case] = {
    **{name: case for cases in LAYERS.values() for name, case in cases.items()},
    **{name: _one(name, (999,), scale=60) for name in ("Tanh", "Sigmoid", "Gelu", "Erf", "Softplus", "Sin")},
    **{name: _one(name, (999,), scale=3) for name in ("Exp", "Log", "Sqrt", "Round")},
    "Pow": _one("Pow", (999,), np.array(3, np.float32)),
    "depthwise Conv": _one("Conv", _IMAGE, (8, 1, 3, 3), group=8, strides=[2, 2]),
    "ConvTranspose": _one("ConvTranspose", _IMAGE, (8, 5, 3, 3), strides=[2, 2]),
    "MaxPool": _one("MaxPool", _IMAGE, kernel_shape=[3, 3], pads=[1] * 4),
    "Resize": _one("Resize", _IMAGE, "", "", [2, 8, 26, 33], mode="linear"),
    "InstanceNormalization": _one("InstanceNormalization", _IMAGE, (8,), (8,)),
    "ReduceSum": _one("ReduceSum", (3, 20011), [1]),
    "ArgMax": _one("ArgMax", (7, 1001), axis=1),
    "CumSum": _one("CumSum", (7, 301), np.array(1)),
    "LSTM": _one("LSTM", (9, 2, 10), (1, 48, 10), (1, 48, 12), hidden_size=12),
    "QuantizeLinear": _one("QuantizeLinear", (999,), np.array(0.03, np.float32)),
    "Gather": _gather,
    "int32 Div": partial(_integers, "Div", np.int32, 2**31),
    "int64 Mul": partial(_integers, "Mul", np.int64, 2**31),
    "MatMulInteger": _integer_matmul,
    "4-bit decoder layer": partial(networks.decoder, layers=1, vocabulary=64, tokens=5, cached=9),
}
