"""Finds the carried tensors that only grow, so that a step need write nothing but their new end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from trivium.graph.model import Carried, Model, Operation

GROUP_QUERY = ("com.microsoft", "GroupQueryAttention")
_ATTENTIONS = {
    GROUP_QUERY: {1: 3, 2: 4},
    ("", "Attention"): {1: 4, 2: 5},
    ("com.microsoft", "MultiHeadAttention"): {1: 6, 2: 7},
}
"""For each output that is a cache, the position of the input that it extends."""
_POSITIONS = 2
"""The axis along which their caches grow."""


@dataclass(frozen=True)
class Cache:
    """An output that is an input with more at the end of one axis."""

    input: str
    output: str
    axis: int


def find_caches(model: Model, carried: Iterable[Carried]) -> list[Cache]:
    caches = []
    for each in carried:
        writer = model.producers.get(each.output or "")
        if writer is not None and each.output is not None and writer.inputs.count(each.input) == 1:
            axis = _growing_axis(model, writer, each.input, each.output)
            caches += [] if axis is None else [Cache(each.input, each.output, axis)]
    return caches


def reads_only_shape(operation: Operation) -> bool:
    return not operation.domain and operation.op_type in ("Shape", "Size")


def _growing_axis(model: Model, writer: Operation, past: str, present: str) -> int | None:
    kind, shape = (writer.domain, writer.op_type), model.types[past].shape
    if kind in model.custom_operators or not shape:
        return None
    if kind == ("", "Concat") and writer.inputs[0] == past:
        return writer.attributes["axis"] % len(shape)
    extended = _ATTENTIONS.get(kind, {}).get(writer.outputs.index(present))
    # A sliding cache drops its oldest entries.
    if extended == writer.inputs.index(past) and not writer.attributes.get("sliding_window_cache"):
        return _POSITIONS
    return None
