"""Maps the times of an engine's own nodes, fused and reordered as they are, back to operations."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trivium.graph.model import Model, Operation

_TAG = re.compile(r"trivium(\d+)_")
# What a fused node's time is mostly spent on, most costly first.
_PRINCIPAL = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Attention", "LSTM", "GRU", "RNN"),
    *("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "Einsum"),
    *("Softmax", "LayerNormalization", "InstanceNormalization", "Erf", "ReduceMean"),
)
_RANK = {op_type: rank for rank, op_type in enumerate(_PRINCIPAL)}


@dataclass(frozen=True)
class EngineNode:
    seconds: float
    labels: str
    """Any text that holds the tagged names of what it computes: its name, its outputs, its origins."""
    sources: tuple[int, ...]
    """The positions of the nodes that it reads from."""


def tagged(model: Model) -> Model:
    """The model with names that can be found again inside the names that an engine derives from them."""
    captured = {name for operation in model.operations for name in operation.captures}
    names = {
        name: f"trivium{index}_{position}"
        for index, operation in enumerate(model.operations)
        for position, name in enumerate(operation.writes)
        if name not in captured
    }

    def rename(values: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in values)

    return dataclasses.replace(
        model,
        operations=tuple(
            dataclasses.replace(
                operation,
                name=f"trivium{index}_",
                inputs=rename(operation.inputs),
                outputs=rename(operation.outputs),
            )
            for index, operation in enumerate(model.operations)
        ),
        outputs=rename(model.outputs),
        types={names.get(name, name): value for name, value in model.types.items()},
    )


def attribute(model: Model, nodes: Sequence[EngineNode]) -> dict[str, float]:
    """Seconds by operation, from the nodes of `tagged(model)` in running order. No time is dropped.

    A fused node's time goes to its costliest operation, and a layout change's to its neighbour.
    """
    named = [
        [model.operations[int(index)] for index in dict.fromkeys(_TAG.findall(node.labels))] for node in nodes
    ]
    claimed = {operation.name for operations in named for operation in operations}
    owners: list[str | None] = [
        min(_with_absorbed(model, operations, claimed), key=_rank).name if operations else None
        for operations in named
    ]
    for position, node in enumerate(nodes):
        if owners[position] is None:
            owners[position] = next((owners[source] for source in node.sources if owners[source]), None)
    for position in reversed(range(len(nodes))):
        for source in nodes[position].sources:
            owners[source] = owners[source] or owners[position]
    seconds: dict[str, float] = {}
    for node, owner in zip(nodes, owners, strict=True):
        if node.seconds > 0:
            name = owner or model.operations[0].name
            seconds[name] = seconds.get(name, 0.0) + node.seconds
    return seconds


def _with_absorbed(model: Model, operations: list[Operation], claimed: set[str]) -> list[Operation]:
    """These operations and those upstream that no other node accounts for, which it claims."""
    covered = list(operations)
    for operation in covered:
        for name in operation.reads:
            producer = model.producers.get(name)
            if producer is not None and producer.name not in claimed:
                claimed.add(producer.name)
                covered.append(producer)
    return covered


def _rank(operation: Operation) -> int:
    return _RANK.get(operation.op_type, len(_RANK))
