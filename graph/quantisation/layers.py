"""Finds the operations that can be quantised, and gives their weights one layout."""

from __future__ import annotations

import base64
from dataclasses import dataclass

import numpy as np

from trivium.graph.model import Model, Operation

_MOST_STEPS_TO_SOFTMAX = 3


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


def queries_and_keys(model: Model) -> list[str]:
    """The float32 factors of attention's scores, before they are split into heads and scaled.

    Rounded there, they leave their layers in 8 bits, and are moved in 8 bits.
    """
    found = []
    for softmax in (each for each in model.operations if each.op_type == "Softmax"):
        writers = [softmax]
        for _ in range(_MOST_STEPS_TO_SOFTMAX + 1):
            writers = [model.producers[n] for each in writers for n in each.inputs if n in model.producers]
            found += [each for each in writers if each.op_type == "MatMul" and _are_computed(model, each)]
            writers = [each for each in writers if each.op_type in ("Add", "Div", "Mul", "Where")]
    return list(dict.fromkeys(_before_moves(model, name) for each in found for name in each.inputs))


def _before_moves(model: Model, name: str) -> str:
    while (writer := model.producers.get(name)) and len(model.readers[name]) == 1:
        factor = model.constants.get(writer.inputs[1]) if writer.op_type in ("Div", "Mul") else None
        if writer.op_type not in ("Reshape", "Transpose") and (factor is None or factor.size != 1):
            break
        name = writer.inputs[0]
    return name


def is_summand(model: Model, name: str) -> bool:
    """Whether the value is only added to another computed one, as at the end of a residual block."""
    readers = model.readers.get(name, ())
    return len(readers) == 1 and readers[0].op_type == "Add" and _are_computed(model, readers[0])


def _are_computed(model: Model, operation: Operation) -> bool:
    return all(n not in model.constants and model.types[n].dtype == np.float32 for n in operation.inputs)


def packed(channels: np.ndarray) -> str:
    """A number for each channel, as a recipe holds them."""
    return base64.b64encode(channels.astype("<f4").tobytes()).decode("ascii")


def unpacked(text: str) -> np.ndarray:
    """Raises `ValueError` if the text is not what `packed` gives."""
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").astype(np.float32)
