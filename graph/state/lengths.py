"""Gives each layer of a decoder its own arithmetic on sizes, so that layers can be placed apart."""

from __future__ import annotations

from dataclasses import replace

from trivium.graph.builder import ModelBuilder
from trivium.graph.model import Model
from trivium.graph.passes.shapes import shape_arithmetic
from trivium.graph.state.caches import find_caches


def with_own_lengths(model: Model) -> Model:
    """A device must see a size being worked out, so one that all layers share would tie them together."""
    arithmetic, builder = shape_arithmetic(model), ModelBuilder(model)
    writers = {model.producers[cache.output].name for cache in find_caches(model, model.carried)}
    claimed: set[str] = set()

    def own(name: str) -> str:
        """The first to ask has the original."""
        source = model.producers.get(name)
        if source is None or source.name not in arithmetic or source.outputs != (name,):
            return name
        operands = [own(each) for each in source.inputs]
        if name not in claimed and tuple(operands) == source.inputs:
            claimed.add(name)
            return name
        return builder.add_like(source, operands, model.types[name], name=source.name)

    for operation in model.operations:
        is_writer = operation.name in writers
        builder.append(
            replace(operation, inputs=tuple(map(own, operation.inputs))) if is_writer else operation
        )
    return builder.build(*model.outputs, infer=False)
