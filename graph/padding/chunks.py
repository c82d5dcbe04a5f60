"""Cuts a decoder's step into chunks of fixed shapes, where the model shows that this changes no result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.padding.analysis import coupling
from trivium.graph.padding.step import Facts, Step
from trivium.graph.state.caches import GROUP_QUERY, Cache, find_caches
from trivium.graph.symbolic import Expression, Sizes, Symbol, infer_sizes
from trivium.graph.symbolic.expressions import depends_on, of

_PASTS, _LAST, _TOTAL, _ROTATIONS, _OPERANDS = slice(3, 5), 5, 6, 7, 9
"""Positions among the operands of `GroupQueryAttention`. Later ones, such as a bias, follow the length."""
_CAUSAL_ATTRIBUTES = frozenset(
    {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved"}
)


class UnchunkableError(Exception):
    """Chunks might change the model's results. The message says why."""


@dataclass(frozen=True)
class Chunking:
    """A decoder whose positions meet only in `GroupQueryAttention`.

    That operator is causal, and takes the number of cached positions from the mask's sum and not from a
    shape. So a step can be cut anywhere, padded at its end, and given caches with room to spare.
    """

    counter: str
    """The input whose second axis has a place for each new position."""
    mask: str
    caches: tuple[Cache, ...]
    inputs: Mapping[str, int]
    """The axis of the new positions, for each input that has one."""
    outputs: Mapping[str, int]
    most_room: float
    """The positions that the rotary tables cover."""

    @classmethod
    def of(cls, model: Model, counter: str) -> Chunking:
        """`model` is folded, and has its `carried`. Raises `UnchunkableError`."""
        caches, sizes = find_caches(model, model.carried), infer_sizes(model)
        attentions = _attentions(model, caches)
        mask = _summed_mask(model, attentions[0].inputs[_LAST])
        _check_mask(sizes, mask, attentions)
        length = sizes.shapes[counter][1]
        symbol = next((each for each in sizes.symbols if of(each) == length), None)
        if symbol is None or depends_on(sizes.shapes[mask][1], symbol):
            raise UnchunkableError(f"the length of input {counter!r} is tied to another size")
        if obstacle := coupling(sizes, symbol, {"ms.GroupQueryAttention": _attention}):
            raise UnchunkableError(str(obstacle))
        tables = [name for each in attentions for name in each.inputs[_ROTATIONS:] if name]
        if any(name not in model.constants for name in tables):
            raise UnchunkableError("the rotary tables are not constants")
        return cls(
            counter,
            mask,
            tuple(caches),
            _axes(sizes, model.inputs, symbol),
            _axes(sizes, model.outputs, symbol),
            min((len(model.constants[name]) for name in tables), default=math.inf),
        )

    def cached(self, feed: Mapping[str, Any]) -> int | None:
        """How many positions come before this step, if it is one sequence with none of them hidden."""
        (batch, length), mask = feed[self.counter].shape[:2], feed[self.mask]
        lengths = {feed[cache.input].shape[cache.axis] for cache in self.caches}
        if batch != 1 or len(lengths) != 1 or mask.shape != (1, min(lengths) + length):
            return None
        if any(feed[name].shape[axis] != length for name, axis in self.inputs.items()):
            return None
        return min(lengths) if length and (mask == 1).all() else None

    def chunk(self, feed: Mapping[str, Any], positions: range, size: int, room: int) -> dict[str, np.ndarray]:
        """The mask, and the inputs at these of the step's positions, with the last repeated up to `size`."""
        places = np.minimum(positions.start + np.arange(size), positions[-1])
        cached = feed[self.mask].shape[1] - feed[self.counter].shape[1]
        mask = np.arange(room)[None] < cached + positions.start + size
        chunk = {name: feed[name].take(places, axis) for name, axis in self.inputs.items()}
        return chunk | {self.mask: mask.astype(feed[self.mask].dtype)}


def _attentions(model: Model, caches: list[Cache]) -> list[Operation]:
    """The operations that write the caches, which nothing else may read."""
    grown = {cache.input for cache in caches}
    for each in model.carried:
        if each.output is not None and each.input not in grown:
            raise UnchunkableError(f"the state {each.input!r} is not a cache")
    for cache in caches:
        writer = model.producers[cache.output]
        if (writer.domain, writer.op_type) != GROUP_QUERY:
            raise UnchunkableError(f"{writer.name!r} ({writer.op_type}) cannot take a cache with spare room")
        if (
            len(model.readers[cache.input]) > 1
            or cache.output in model.readers
            or cache.input in model.outputs
        ):
            raise UnchunkableError(f"the cache {cache.input!r} is read outside {writer.name!r}")
    attentions = [each for each in model.operations if (each.domain, each.op_type) == GROUP_QUERY]
    for each in attentions:
        is_plain = each.attributes.keys() <= _CAUSAL_ATTRIBUTES and not any(each.inputs[_OPERANDS:])
        if not is_plain or any(each.outputs[3:]) or not grown.issuperset(each.inputs[_PASTS]):
            raise UnchunkableError(f"{each.name!r} is not plain causal attention over a carried cache")
    if not attentions:
        raise UnchunkableError("the model has no cache")
    return attentions


def _summed_mask(model: Model, last: str) -> str:
    """The input whose rows' sums, less one, are this value."""

    def writer(name: str, op_type: str) -> Operation | None:
        operation = model.producers.get(name)
        if operation is None or operation.domain:
            return None
        if operation.op_type == "Cast" and model.types[name].dtype in (np.int32, np.int64):
            return writer(operation.inputs[0], op_type)
        return operation if operation.op_type == op_type else None

    def is_one(operation: Operation) -> bool:
        operands = [model.constants.get(name) for name in operation.inputs[1:]]
        return len(operands) == 1 and operands[0] is not None and operands[0].reshape(-1).tolist() == [1]

    less = writer(last, "Sub")
    total = writer(less.inputs[0], "ReduceSum") if less and is_one(less) else None
    mask = total.inputs[0] if total and is_one(total) else ""
    if mask in model.inputs and len(model.types[mask].shape or ()) == 2:
        return mask
    raise UnchunkableError(f"{last!r} is not the sum of a mask, less one")


def _check_mask(sizes: Sizes, mask: str, attentions: list[Operation]) -> None:
    """The mask must give each attention its two lengths, and reach nothing else."""
    model, reached, names = sizes.model, {mask}, {each.name for each in attentions}
    for operation in model.operations:
        if operation.name not in names and not reached.isdisjoint(operation.reads):
            reached.update(operation.writes)
    width = sizes.shapes[mask][1]
    for each in attentions:
        total, others = (
            sizes.values.get(each.inputs[_TOTAL]),
            (*each.inputs[:_LAST], *each.inputs[_ROTATIONS:]),
        )
        is_width = isinstance(width, Expression) and total is not None and list(total.flat) == [width]
        if not is_width or _summed_mask(model, each.inputs[_LAST]) != mask or not reached.isdisjoint(others):
            raise UnchunkableError(f"input {mask!r} gives {each.name!r} something other than its lengths")
    if not reached.isdisjoint(model.outputs):
        raise UnchunkableError(f"an output is computed from input {mask!r}")


def _attention(step: Step) -> Facts:
    """What a position takes from earlier ones is in the cache, wherever the step was cut."""
    if step.output:
        return Facts()
    return step.carry({at: step.kept(at, 0, 2) for at in range(3) if step.has(at)})


def _axes(sizes: Sizes, names: tuple[str, ...], symbol: Symbol) -> dict[str, int]:
    axes = {}
    for name in names:
        if name not in sizes.shapes:
            raise UnchunkableError(str(sizes.unknown[name]))
        for axis, size in enumerate(sizes.shapes[name]):
            if size == of(symbol):
                axes[name] = axis
            elif depends_on(size, symbol):
                raise UnchunkableError(f"{name!r} does not have one place for each position")
    return axes
