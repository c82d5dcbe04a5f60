"""Finds the operations that can be quantised, and gives their weights one layout."""

from __future__ import annotations

import base64
from dataclasses import dataclass

import numpy as np

from trivium.graph.model import Model, Operation


@dataclass(frozen=True)
class Linear:
    """A float32 operation whose input is multiplied by constant weights."""

    operation: Operation
    weights: np.ndarray
    input_axis: int
    """The axis of the weights that runs along the input's channels. The other of 0 and 1 is the output's."""
    groups: int = 1

    @property
    def input(self) -> str:
        return self.operation.inputs[0]

    @property
    def is_convolution(self) -> bool:
        return self.operation.op_type == "Conv"

    @property
    def channels(self) -> int:
        return self.weights.shape[self.input_axis] * self.groups

    def by_group(self, weights: np.ndarray) -> np.ndarray:
        """A view of these weights, or of their like, as (group, output, input, position)."""
        weights = weights if self.input_axis else weights.T
        return weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1], -1)

    def response(self, weights: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """What each output is where every input channel has one value throughout."""
        grouped = self.by_group(weights)
        summed = grouped.sum(-1) if grouped.shape[-1] > 1 else grouped[..., 0]
        return np.einsum("goi,gi->go", summed, channels.reshape(self.groups, -1)).ravel()


def linear(model: Model, operation: Operation) -> Linear | None:
    if operation.domain or operation.op_type not in ("Conv", "Gemm", "MatMul"):
        return None
    data, weights, bias = (*operation.inputs, "")[:3]
    array, get = model.constants.get(weights), operation.attributes.get
    if array is None or array.dtype != np.float32 or not array.size or data in model.constants:
        return None
    if bias and bias not in model.constants:
        return None
    if operation.op_type == "Conv":
        return Linear(operation, array, 1, get("group", 1))
    is_plain = array.ndim == 2 and not get("transA") and get("alpha", 1) == get("beta", 1) == 1
    return Linear(operation, array, int(bool(get("transB")))) if is_plain else None


def linears(model: Model) -> list[Linear]:
    return [each for operation in model.operations if (each := linear(model, operation))]


def packed(channels: np.ndarray) -> str:
    """A number for each channel, as a recipe holds them."""
    return base64.b64encode(channels.astype("<f4").tobytes()).decode("ascii")


def unpacked(text: str) -> np.ndarray:
    """Raises `ValueError` if the text is not what `packed` gives."""
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").astype(np.float32)
