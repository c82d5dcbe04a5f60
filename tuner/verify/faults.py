"""Narrows a failure down to the operations at fault, so that a device loses only those."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence

from trivium.graph.model import Model
from trivium.graph.passes.extract import extract
from trivium.graph.passes.shapes import shape_arithmetic
from trivium.partitioner.plan import Subgraph
from trivium.providers.interface import HOST
from trivium.runtime.compiler import CompileFailure, Compiler
from trivium.runtime.forks import exiting
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner.segments import split

Fault = tuple[Sequence[str], str]
"""Operations, and what went wrong with them."""

SEARCH_SECONDS = 20.0
"""After this, whatever is still under suspicion counts as at fault."""


def part_of(specialised: SpecialisedModel, subgraph: Subgraph, operations: Sequence[str]) -> Subgraph:
    """Some of a subgraph's operations as a subgraph, on the same device with the same settings."""
    model = specialised.model
    piece = extract(model, operations)
    if subgraph.device.space != HOST and not all(model.types[name].is_static for name in piece.inputs):
        piece = extract(model, [*operations, *_arithmetic_behind(model, piece.inputs)], piece.outputs)
    return dataclasses.replace(
        subgraph,
        operations=tuple(piece.by_name),
        inputs=piece.inputs,
        outputs=tuple(dict.fromkeys(piece.outputs)),
    )


def _arithmetic_behind(model: Model, values: Sequence[str]) -> set[str]:
    """The shape arithmetic that gives these values. An accelerator cannot take its sizes as tensors."""
    arithmetic, found, pending = shape_arithmetic(model), set[str](), list(values)
    while pending:
        writer = model.producers.get(pending.pop())
        if writer is not None and writer.name in arithmetic and writer.name not in found:
            found.add(writer.name)
            pending += writer.reads
    return found


def is_over(deadline: float) -> bool:
    return exiting.is_set() or time.monotonic() > deadline


def uncompilable(
    compiler: Compiler,
    specialised: SpecialisedModel,
    failure: CompileFailure,
    seconds: float = SEARCH_SECONDS,
) -> list[Fault]:
    """Halve the subgraph for as long as a half still fails to compile."""
    deadline = time.monotonic() + seconds

    def narrow(failure: CompileFailure) -> Iterator[Fault]:
        subgraph, inner = failure.subgraph, []
        halves = [] if failure.lost or is_over(deadline) else split(specialised, subgraph.operations, 2)
        for half in halves if len(halves) > 1 else ():
            try:
                compiler.executable(specialised.model, part_of(specialised, subgraph, half), 0.0)
            except CompileFailure as smaller:
                inner.append(smaller)
        if not inner:
            yield subgraph.operations, f"it failed to compile: {failure.reason}"
        for smaller in inner:
            yield from narrow(smaller)

    return list(narrow(failure))
