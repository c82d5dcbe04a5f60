"""Computes a very large intermediate, such as attention's scores, in pieces that stay in cache."""

from __future__ import annotations

import itertools
import math

from trivium.graph.model import Model, Operation
from trivium.graph.passes.shortcuts.axes import Band, Slicer, input_axes
from trivium.graph.passes.shortcuts.sketch import Sketch, sizes_of

_LARGE, _TILE = 4_000_000, 2_500_000
"""In elements. On an EPYC with 32 MiB of L3 cache, smaller tiles lost more in launches than they gained."""
_MOST_TILES = 32


def rewrite(model: Model) -> Model:
    sketch = Sketch(model)

    def replacement(operation: Operation) -> str | None:
        result = operation.outputs[0]
        largest = max((_elements(model, name) for name in operation.reads), default=0)
        if largest <= _LARGE or _elements(model, result) > _LARGE:
            return None
        wanted, sizes = min(_MOST_TILES, math.ceil(largest / _TILE)), sizes_of(model, result) or ()
        # Among the axes that are long enough, the outermost gives the most contiguous tiles.
        for axis in sorted(range(len(sizes)), key=lambda axis: -min(wanted, sizes[axis])):
            if len(region := _region(model, operation, axis)) > 1:
                count, slicer = min(wanted, sizes[axis]), Slicer(sketch, region.__contains__)
                bounds = itertools.pairwise(sizes[axis] * index // count for index in range(count + 1))
                tiles = [slicer.band(result, Band(axis, start, stop)) for start, stop in bounds]
                return sketch.add("Concat", *tiles, axis=axis)
        return None

    return sketch.rewrite(replacement)


def _elements(model: Model, name: str) -> int:
    return math.prod(sizes_of(model, name) or (0,))


def _repeats_weights(model: Model, operation: Operation, axes: list[int | None]) -> bool:
    """Whether each tile would read all of a large weight, of which engines pack a copy for each reader."""
    whole = (name for name, axis in zip(operation.inputs, axes, strict=True) if axis is None)
    return any(name in model.constants and _elements(model, name) > _TILE for name in whole)


def _region(model: Model, last: Operation, axis: int) -> set[str]:
    """The operation's output, and the large values behind it that nothing needs except in tiles."""
    region: set[str] = set()
    cuts: dict[str, set[int | None]] = {last.outputs[0]: {axis}}
    while cuts:
        # The latest goes first, so that all of a value's readers have had their say.
        name = max(cuts, key=lambda name: model.positions[model.producers[name].name])
        producer, (cut, *others) = model.producers[name], cuts.pop(name)
        escapes = name in model.outputs or any(
            x.outputs[0] not in region for x in model.readers.get(name, ())
        )
        if cut is None or others or (escapes and producer is not last):
            continue
        sources = input_axes(model, producer, cut)
        if sources is not None and not _repeats_weights(model, producer, sources):
            region.add(name)
            for source, along in zip(producer.inputs, sources, strict=True):
                if source in model.producers and _elements(model, source) > _LARGE:
                    cuts.setdefault(source, set()).add(along)
    return region
