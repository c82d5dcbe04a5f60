"""Writes a recipe into a model, in the QuantizeLinear and DequantizeLinear pairs that engines fuse."""

from __future__ import annotations

import dataclasses

import numpy as np

from trivium.graph.builder import ModelBuilder
from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.onnx.load import upgraded
from trivium.graph.quantisation.layers import Linear, linear, unpacked
from trivium.graph.quantisation.recipe import Layer, Quantisation, Rounding
from trivium.graph.weights import release_pages

BLOCK = 32
"""So many weights of 4 bits share a scale."""

_OPSET = 13
"""The first with a scale for each channel."""
_LARGEST_BIAS = 2**30


def quantised(
    model: Model,
    recipe: Quantisation,
    *,
    saturates: bool = False,
    rounds_results: bool = False,
    signed: bool = False,
) -> Model:
    """With the same inputs and outputs. What the recipe says of other subgraphs' operations is ignored.

    A CPU without VNNI `saturates` pairs of products at 16 bits, so weights that meet bytes get only 7.
    An NPU `rounds_results` too. Without `signed`, all values are unsigned, whatever the recipe prefers.
    """
    if model.opsets.get("", 0) < _OPSET:
        model = upgraded(model, _OPSET)
    if model.opsets.get("", 0) < _OPSET:
        raise UnsupportedError(f"quantising needs opset {_OPSET}. Export the model with that or a later one.")
    return _Writer(model, recipe, saturates, rounds_results, signed).write()


class _Writer:
    def __init__(
        self, model: Model, recipe: Quantisation, saturates: bool, rounds_results: bool, signed: bool
    ) -> None:
        self._rounds_results, self._signed = rounds_results, signed
        self._model, self._builder, self._saturates = model, ModelBuilder(model), saturates
        self._layers = {layer.operation: layer for layer in recipe.layers}
        self._values = {each.value: each.rounding for each in recipe.values}
        self._rounded: dict[object, str] = {}

    def write(self) -> Model:
        model, builder = self._model, self._builder
        written: set[str] = set()
        for operation in model.operations:
            builder.prefix = f"{operation.name}/"
            if operation.name in self._layers:
                written.update(self._layer(operation, self._layers[operation.name]))
            elif written.isdisjoint(operation.writes):
                builder.append(
                    dataclasses.replace(operation, inputs=tuple(map(self._read, operation.inputs)))
                )
        return builder.build(*model.outputs, infer=False)

    def _read(self, name: str) -> str:
        return self._round(name, self._values[name]) if name in self._values else name

    def _round(self, name: str, rounding: Rounding, centre: str = "", spread: str = "") -> str:
        """Layers that round one value alike share the operations."""
        key, type = (name, rounding, centre, spread), self._model.types[name]
        if key not in self._rounded:
            if centre:
                name = self._add("Add", [name, -unpacked(centre)], type)
            if spread:
                name = self._add("Mul", [name, 1 / unpacked(spread)], type)
            self._rounded[key] = self._pair(name, rounding, type, self._builder.fresh("rounded"))
        return self._rounded[key]

    def _pair(self, name: str, rounding: Rounding, type: ValueType, output: str) -> str:
        builder = self._builder
        signed = rounding.signed and self._signed
        zero = np.array(rounding.zero - 128, np.int8) if signed else np.array(rounding.zero, np.uint8)
        steps = [np.array(rounding.scale, np.float32), zero]
        whole = self._add("QuantizeLinear", [name, *steps], ValueType(zero.dtype, type.shape))
        inputs = (whole, *map(builder.constant, steps))
        builder.append(Operation(builder.fresh("dequantise"), "DequantizeLinear", inputs, (output,)), [type])
        return output

    def _layer(self, operation: Operation, layer: Layer) -> tuple[str, ...]:
        """Returns the values that it has written, among them perhaps that of the addition of a bias."""
        model, builder, found = self._model, self._builder, _checked(self._model, operation, layer)
        weights, rounding = found.weights, layer.rounding or self._values.get(found.input)
        if layer.rounding:
            data = self._round(found.input, layer.rounding, layer.centre, layer.spread)
        else:
            data = self._read(found.input)
        bias, result = _bias(model, operation)
        if layer.centre:
            bias = found.response(weights, unpacked(layer.centre)) + (0 if bias is None else bias)
        if layer.spread:
            weights = weights * np.expand_dims(unpacked(layer.spread), 1 - found.input_axis)
        if layer.bits == 4:
            operation, inputs = _in_blocks(found, weights)
        else:
            least = 0
            if rounding and bias is not None and bias.shape == (weights.shape[1 - found.input_axis],):
                least = abs(bias) / (rounding.scale * _LARGEST_BIAS)
            steps, scales = _by_channel(found, weights, 7 if rounding and self._saturates else 8, least)
            if layer.mean:
                mean = unpacked(layer.mean)
                lost = found.response(weights, mean) - scales * found.response(steps, mean)
                bias = lost + (0 if bias is None else bias)
            inputs = [self._dequantised(steps.astype(np.int8), scales, 1 - found.input_axis)]
            if bias is not None and operation.op_type != "MatMul" and rounding and bias.shape == scales.shape:
                # An engine adds such a bias to its integer sums.
                scales = scales * np.float32(rounding.scale)
                whole = np.rint(bias / scales).clip(-_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
                inputs, bias = [*inputs, self._dequantised(whole, scales, 0)], None
            elif bias is not None and operation.op_type != "MatMul":
                inputs, bias = [*inputs, bias], None
        release_pages(found.weights)
        names = [data, *(each if isinstance(each, str) else builder.constant(each) for each in inputs)]
        product = result if bias is None else builder.fresh("product")
        own_rounding, type = layer.result if self._rounds_results else None, model.types[result]
        written = builder.fresh("unrounded") if own_rounding else product
        builder.append(dataclasses.replace(operation, inputs=tuple(names), outputs=(written,)), [type])
        if own_rounding:
            self._pair(written, own_rounding, type, product)
        if bias is not None:
            added = builder.constant(bias.astype(np.float32))
            builder.append(Operation(builder.fresh("bias"), "Add", (product, added), (result,)))
        return (result,)

    def _dequantised(self, steps: np.ndarray, scales: np.ndarray, axis: int) -> str:
        inputs = [steps, scales, np.zeros(scales.shape, steps.dtype)]
        return self._add("DequantizeLinear", inputs, ValueType(scales.dtype, steps.shape), axis=axis)

    def _add(self, op_type: str, inputs: list[str | np.ndarray], type: ValueType, **attributes: int) -> str:
        return self._builder.add_like(Operation.make("", op_type, (), (), **attributes), inputs, type)


def _checked(model: Model, operation: Operation, layer: Layer) -> Linear:
    """A saved plan may have been edited."""
    found = linear(model, operation)
    try:
        lists = [unpacked(each) for each in (layer.centre, layer.spread, layer.mean) if each]
    except ValueError:
        lists = [np.empty(0)]
    if found is None:
        problem = "it is not a product or a convolution with constant float32 weights"
    elif any(len(each) != found.channels or not np.isfinite(each).all() for each in lists):
        problem = f"its calibration does not have a number for each of its {found.channels} channels"
    elif found.is_convolution and (layer.centre or layer.spread or layer.bits == 4):
        problem = "a convolution takes no centre, no spread and no weights of 4 bits"
    elif layer.spread and not unpacked(layer.spread).all():
        problem = "its spread has a zero"
    elif (layer.centre or layer.spread) and not layer.rounding:
        problem = "it has a centre or a spread, and no rounding"
    else:
        return found
    raise UnsupportedError(f"{operation.name!r} cannot be quantised as the plan says: {problem}. Tune again.")


def _bias(model: Model, operation: Operation) -> tuple[np.ndarray | None, str]:
    """The layer's bias, and the value that has it added. That of a MatMul is in the next operation."""
    (result,), own = operation.outputs, (*operation.inputs, "")[2]
    readers = model.readers.get(result, ())
    if operation.op_type == "MatMul" and result not in model.outputs and len(readers) == 1:
        (reader,), width = readers, model.constants[operation.inputs[1]].shape[1]
        added = [model.constants[name] for name in reader.inputs if name in model.constants]
        if reader.op_type == "Add" and [each.shape for each in added] == [(width,)]:
            return added[0], reader.outputs[0]
    return model.constants.get(own), result


def _by_channel(
    found: Linear, weights: np.ndarray, bits: int, least_scale: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers, still as floats, and a scale for each output."""
    axes = tuple(axis for axis in range(weights.ndim) if axis != 1 - found.input_axis)
    largest = np.maximum(weights.max(axes), -weights.min(axes))
    scales = np.maximum(largest / (2 ** (bits - 1) - 1), least_scale).astype(np.float32)
    scales[scales < np.finfo(np.float32).tiny ** 0.5] = 1
    steps = weights * np.expand_dims(1 / scales, axes)
    return np.rint(steps, out=steps), scales


def _in_blocks(found: Linear, weights: np.ndarray) -> tuple[Operation, list[str | np.ndarray]]:
    """As MatMulNBits, in which each block's weight of the greatest magnitude is step -8."""
    rows = found.by_group(weights)[0, :, :, 0]
    width, depth = rows.shape
    blocks = np.pad(rows, ((0, 0), (0, -depth % BLOCK))).reshape(width, -1, BLOCK)
    scales = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1) / -8
    scales[scales == 0] = 1
    steps = (np.rint(blocks / scales) + 8).clip(0, 15).astype(np.uint8)
    sizes = {"K": depth, "N": width, "bits": 4, "block_size": BLOCK}
    product = Operation.make(found.operation.name, "MatMulNBits", (), (), **sizes)
    packed = steps[..., ::2] | steps[..., 1::2] << 4
    return dataclasses.replace(product, domain="com.microsoft"), [packed, scales.ravel()]
