"""Writes a dense layer as a 1×1 convolution, for which engines keep the weights in a blocked layout."""

from __future__ import annotations

import math

from trivium.graph.builder import Operand
from trivium.graph.model import Model, Operation
from trivium.graph.passes.shortcuts.axes import ELEMENTWISE
from trivium.graph.passes.shortcuts.sketch import Sketch, is_float32, sizes_of

_BLOCK = 16
_LEAST_ROWS, _LEAST_CHANNELS = 16, 128


def rewrite(model: Model) -> Model:
    layers = _Layers(model)
    return layers.sketch.rewrite(layers.replacement)


class _Layers:
    """A value of shape (..., channels) may have a twin of shape (1, channels, 1, rows). Activations work on
    the twin, so that two layers in a row need no change of layout between them."""

    def __init__(self, model: Model) -> None:
        self.sketch, self._model = Sketch(model), model
        self._twins: dict[str, str] = {}
        self._copies: dict[str, str] = {}
        self._products: dict[str, tuple[str, str]] = {}

    def replacement(self, operation: Operation) -> str | None:
        result = operation.outputs[0]
        sizes = sizes_of(self._model, result)
        if not sizes or not is_float32(self._model, result):
            return None
        if operation.op_type == "MatMul":
            twin = self._product(operation)
        else:
            twin = self._biased(operation, sizes) or self._activation(operation, sizes)
        if twin is None:
            return None
        self._twins[result] = twin
        return self.sketch.add("Reshape", self.sketch.add("Transpose", twin, perm=[0, 2, 3, 1]), sizes)

    def _product(self, operation: Operation) -> str | None:
        model, sketch = self._model, self.sketch
        name, weights = operation.inputs[0], model.constants.get(operation.inputs[1])
        sizes = sizes_of(model, name)
        if not sizes or weights is None or weights.ndim != 2 or math.prod(sizes[:-1]) < _LEAST_ROWS:
            return None
        if any(size % _BLOCK or size < _LEAST_CHANNELS for size in weights.shape):
            return None
        if name not in self._twins and name not in self._copies:
            rows = sketch.add("Reshape", name, [1, 1, math.prod(sizes[:-1]), sizes[-1]])
            self._copies[name] = sketch.add("Transpose", rows, perm=[0, 3, 1, 2])
        kernels = sketch.shared(operation.inputs[1], lambda: weights.T[:, :, None, None])
        operands = self._twins.get(name) or self._copies[name], kernels
        self._products[operation.outputs[0]] = operands
        return sketch.add("Conv", *operands)

    def _biased(self, operation: Operation, sizes: tuple[int, ...]) -> str | None:
        if operation.op_type != "Add":
            return None
        for product, name in (operation.inputs, operation.inputs[::-1]):
            bias = self._model.constants.get(name)
            if product in self._products and bias is not None and bias.shape == sizes[-1:]:
                alone = len(self._model.readers[product]) == 1 and product not in self._model.outputs
                return self.sketch.add("Conv", *self._products[product], bias) if alone else None
        return None

    def _activation(self, operation: Operation, sizes: tuple[int, ...]) -> str | None:
        if operation.op_type not in ELEMENTWISE or self._twins.keys().isdisjoint(operation.inputs):
            return None
        operands: list[Operand] = []
        for name in operation.inputs:
            if name in self._twins and sizes_of(self._model, name) == sizes:
                operands.append(self._twins[name])
            elif not name or sizes_of(self._model, name) in ((), (1,)):
                operands.append(name)
            else:
                return None
        return self.sketch.add_like(operation, operands)
