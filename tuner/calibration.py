"""Measures the values that a model computes on real samples, and chooses how to round them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Model
from trivium.graph.quantisation.layers import Linear, is_summand, linears, packed, queries_and_keys
from trivium.graph.quantisation.recipe import Layer, Quantisation, Rounded, Rounding
from trivium.tuner.samples import Feed
from trivium.tuner.verify.reference import Reference

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")

_Channels = tuple[str, bool | None]
"""A value, and whether its channels are its second axis, as for a convolution, or its last.

With None, the whole value is one channel.
"""


@dataclass(frozen=True)
class _Observed:
    """Of one value. Each array has a row for each sample, and a column for each channel."""

    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray

    @property
    def shows_range(self) -> bool:
        return bool(np.isfinite(self.means).all() and (self.lows.any() or self.highs.any()))


class Calibration:
    """How each layer of one model would be computed in int8."""

    def __init__(self, model: Model, reference: Reference, feeds: Sequence[Feed]) -> None:
        readers: dict[tuple[str, bool], list[Linear]] = defaultdict(list)
        for layer in linears(model):
            readers[layer.input, layer.is_convolution].append(layer)
        results = [(x.operation.outputs[0], x.is_convolution) for each in readers.values() for x in each]
        factors = [(name, None) for name in queries_and_keys(model)]
        observed = _observe(model, list(dict.fromkeys([*readers, *results, *factors])), reference, feeds)
        self.meetings = [
            Rounded(name, _symmetric(seen))
            for name, kind in factors
            if (seen := observed[name, kind]).shows_range
        ]
        """The values that meet another computed value: in a residual sum, or as queries and keys."""
        self._layers: dict[str, Layer] = {}
        self._values: dict[str, list[Rounded]] = {}
        for (name, is_spatial), layers in readers.items():
            seen = observed[name, is_spatial]
            outputs = [observed[each.operation.outputs[0], is_spatial] for each in layers]
            if not all(each.shows_range for each in (seen, *outputs)):
                continue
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
                if is_summand(model, written := model.by_name[operation].outputs[0]):
                    self.meetings.append(Rounded(written, result))
        self.operations = [name for name in model.by_name if name in self._layers]
        """Those that it can quantise, in running order."""

    def recipe(self, operations: Collection[str], meetings: Sequence[Rounded] = ()) -> Quantisation:
        chosen = [name for name in self.operations if name in operations]
        read = [each for name in chosen for each in self._values.get(name, ())]
        values = {each.value: each for each in (*meetings, *read)}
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
        for is_spatial in (each for each in (False, True, None) if (name, each) in watched):
            if is_spatial is None:
                rows, axes = builder.add("Reshape", name, [1, 1, -1]), [0, 2]
            elif is_spatial:
                rows, axes = builder.add("Reshape", name, [0, 0, -1]), [0, 2]
            else:
                # Before opset 11, an axis cannot be counted from the end.
                last = len(model.types[name].shape or ()) - 1
                rows, axes = builder.add("Flatten", name, axis=last), [0]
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


def _symmetric(seen: _Observed) -> Rounding:
    """With zero in the middle, which an engine needs to multiply two computed values as integers."""
    reach = float(np.maximum(seen.highs, -seen.lows).max(1).mean())
    return Rounding(float(np.float32(max(reach / 127, 1e-12))), 128, signed=True)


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
