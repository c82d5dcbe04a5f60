"""Measures the values that a model computes on real samples, and chooses how to round them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Model
from trivium.graph.quantisation.layers import Linear, linears, packed
from trivium.graph.quantisation.recipe import Layer, Quantisation, Rounded, Rounding
from trivium.tuner.samples import Feed
from trivium.tuner.verify.reference import Reference

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")

_Channels = tuple[str, bool]
"""A value, and whether its channels are its second axis, as for a convolution, or its last."""


@dataclass(frozen=True)
class _Observed:
    """Of one value. Each array has a row for each sample, and a column for each channel."""

    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray


class Calibration:
    """How each layer of one model would be computed in int8."""

    def __init__(self, model: Model, reference: Reference, feeds: Sequence[Feed]) -> None:
        readers: dict[_Channels, list[Linear]] = defaultdict(list)
        for layer in linears(model):
            readers[layer.input, layer.is_convolution].append(layer)
        results = [(x.operation.outputs[0], x.is_convolution) for each in readers.values() for x in each]
        observed = _observe(model, list(dict.fromkeys([*readers, *results])), reference, feeds)
        self._layers: dict[str, Layer] = {}
        self._values: dict[str, list[Rounded]] = {}
        for (name, is_spatial), layers in readers.items():
            seen = observed[name, is_spatial]
            outputs = [observed[each.operation.outputs[0], is_spatial] for each in layers]
            if not all(
                np.isfinite(x.means).all() and (x.lows.any() or x.highs.any()) for x in (seen, *outputs)
            ):
                continue  # The samples say nothing of its range.
            if not is_spatial:
                self._layers.update((each.operation, each) for each in _products(layers, seen, outputs))
                continue
            rounding, writer = _rounding(seen.lows, seen.highs), model.producers.get(name)
            # A maximum of steps is a step, so the layer before a pool can write 8 bits already.
            names = [name, writer.inputs[0]] if writer and writer.op_type == "MaxPool" else [name]
            for operation, output in zip((each.operation.name for each in layers), outputs, strict=True):
                result = _rounding(output.lows, output.highs)
                self._layers[operation] = Layer(operation, mean=packed(seen.means.mean(0)), result=result)
                self._values[operation] = [Rounded(each, rounding) for each in names]
        self.operations = [name for name in model.by_name if name in self._layers]
        """Those that it can quantise, in running order."""

    def recipe(self, operations: Collection[str]) -> Quantisation:
        chosen = [name for name in self.operations if name in operations]
        values = {each.value: each for name in chosen for each in self._values.get(name, ())}
        return Quantisation(tuple(self._layers[name] for name in chosen), tuple(values.values()))


def _observe(
    model: Model, watched: Sequence[_Channels], reference: Reference, feeds: Sequence[Feed]
) -> dict[_Channels, _Observed]:
    observing = _observing(model, watched)
    runs = reference.evaluate(observing, feeds) if watched else []
    stacked = [np.stack([run[name] for run in runs]) for name in observing.outputs]
    return {each: _Observed(*stacked[3 * at : 3 * at + 3]) for at, each in enumerate(watched)}


def _observing(model: Model, watched: Sequence[_Channels]) -> Model:
    """The model whose outputs are the fields of `_Observed` for each value in turn, so that none is kept."""
    builder, outputs = ModelBuilder(model), dict[_Channels, list[str]]()

    def observe(name: str) -> None:
        for is_spatial in (each for each in (False, True) if (name, each) in watched):
            # Before opset 11, an axis cannot be counted from the end.
            last = len(model.types[name].shape or ()) - 1
            rows = (
                builder.add("Reshape", name, [0, 0, -1])
                if is_spatial
                else builder.add("Flatten", name, axis=last)
            )
            axes = [0, 2] if is_spatial else [0]
            outputs[name, is_spatial] = [
                builder.add(kind, rows, axes, keepdims=0)
                if model.opsets[""] >= 18
                else builder.add(kind, rows, axes=axes, keepdims=0)
                for kind in _REDUCTIONS
            ]

    for name in model.inputs:
        observe(name)
    for operation in model.operations:
        builder.append(operation)
        for name in operation.writes:
            observe(name)
    return builder.build(*(name for each in watched for name in outputs[each]))


def _rounding(lows: np.ndarray, highs: np.ndarray) -> Rounding:
    """The steps cover a typical sample's range, so that one odd sample does not coarsen all."""
    low, high = float(lows.min(1).clip(None, 0).mean()), float(highs.max(1).clip(0).mean())
    scale = max((high - low) / 255, 1e-12)
    return Rounding(float(np.float32(scale)), round(-low / scale))


def _products(layers: Sequence[Linear], seen: _Observed, outputs: Sequence[_Observed]) -> list[Layer]:
    """For products that read one value, whose channels are first centred and evened out.

    A few channels of a transformer are far larger than the rest. Dividing them down moves noise from the
    input's rounding to the weights', so each of the two takes half of the difference, on a log scale.
    """
    centre = seen.means.mean(0)
    lows, highs = seen.lows - centre, seen.highs - centre
    rows = [each.by_group(each.weights)[0, :, :, 0] for each in layers]
    heaviest = np.max([np.maximum(each.max(0), -each.min(0)) for each in rows], 0)
    reach, heaviest = (
        np.maximum(x, 1e-3 * x.max() + 1e-12) for x in (np.maximum(highs, -lows).mean(0), heaviest)
    )
    spread = np.sqrt(reach / heaviest)
    spread /= np.median(spread)
    rounding = _rounding(lows / spread, highs / spread)
    # Whole steps keep zero exact, which most values after a rectifier are.
    centre = np.rint(centre / (spread * rounding.scale)) * (spread * rounding.scale)
    own, chosen = (rounding, packed(centre), packed(spread)), []
    for layer, output in zip(layers, outputs, strict=True):
        # A MatMul has no bias of its own, so what the centre takes from its result comes back only later.
        taken = layer.response(layer.weights, centre) * (layer.operation.op_type == "MatMul")
        chosen.append(
            Layer(layer.operation.name, 8, *own, result=_rounding(output.lows - taken, output.highs - taken))
        )
    return chosen
