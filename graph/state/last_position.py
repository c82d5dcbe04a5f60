"""Cuts a decoder's outputs to their last position, as early in the model as that changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from trivium.graph.builder import ModelBuilder
from trivium.graph.errors import DataError
from trivium.graph.model import Carried, Model, Operation, ValueType

_RANK, _POSITIONS = 3, 1
"""Such outputs are (batch, position, feature)."""
_END = 2**63 - 1
_PRODUCTS = frozenset({"MatMul", "MatMulInteger", "MatMulNBits", "MatMulBnb4", "MatMulIntegerToFloat"})
_ELEMENTWISE = frozenset(
    {"Add", "Cast", "Clip", "Div", "Exp", "Gelu", "Identity", "Log", "Mul", "Neg", "Sigmoid", "Sub", "Tanh"}
)


def by_position(model: Model, state: Iterable[Carried]) -> tuple[str, ...]:
    """The outputs that have a value for each position, other than those that are carried."""
    carried = {each.output for each in state}
    names = [n for n in dict.fromkeys(model.outputs) if n not in carried and _rank(model, n) == _RANK]
    if not names:
        raise DataError(
            "last_position needs an output of shape (batch, position, feature), and the model has "
            f"{', '.join(f'{n!r} ({model.types[n]})' for n in model.outputs if n not in carried)}. Drop it."
        )
    return tuple(names)


def with_last_position(model: Model, names: Collection[str]) -> tuple[Model, dict[str, str]]:
    """The model with these outputs replaced, and the name that each now has."""
    builder, cut = ModelBuilder(model), dict[str, str]()
    for operation in model.operations:
        builder.append(operation)

    def last(name: str, wanted_whole: set[str]) -> str:
        writer, type = model.producers.get(name), model.types[name]
        shape = type.shape if type.shape and len(type.shape) == _RANK else (None,) * _RANK
        narrow = ValueType(type.dtype, (shape[0], 1, shape[2]))
        # Work that must be done for all positions anyway is not repeated for the last.
        is_spared = name not in wanted_whole and len(model.readers.get(name, ())) <= (name not in names)
        position = _positional_operand(model, writer) if writer is not None and is_spared else None
        if writer is None or position is None:
            template = Operation.make("", "Slice", (), ())
            operands = [name, [-1], [_END], [_POSITIONS]]
            return builder.add_like(template, operands, narrow, name=f"{name}/last")
        inputs = list(writer.inputs)
        inputs[position] = last(inputs[position], set(model.outputs))
        output = builder.fresh(f"{name}/last")
        # It keeps its name, which a pin may use: the operation for all positions is now dead.
        builder.append(replace(writer, inputs=tuple(inputs), outputs=(output,)), [narrow])
        return output

    for name in names:
        cut[name] = last(name, set())
    return builder.build(*(cut.get(name, name) for name in model.outputs), infer=False), cut


def _positional_operand(model: Model, operation: Operation) -> int | None:
    """The one operand with positions, if each position of the result depends on that position alone."""
    op_type, inputs = operation.op_type, operation.inputs
    if operation.domain not in ("", "com.microsoft") or (operation.domain, op_type) in model.custom_operators:
        return None
    ranks = [_rank(model, name) if name else 0 for name in inputs]
    if ranks.count(_RANK) < 1 or len(operation.outputs) != 1:
        return None
    if op_type in _PRODUCTS:
        is_packed = op_type in ("MatMulNBits", "MatMulBnb4")
        flat = ranks[1] == 2 and all(rank in (0, 1) for rank in ranks[2:])
        # A zero point for each row would have to be cut too.
        by_row = op_type == "MatMulInteger" and len(ranks) > 2 and ranks[2] != 0
        return 0 if ranks[0] == _RANK and (is_packed or flat) and not by_row else None
    is_rowwise = op_type in ("Softmax", "LogSoftmax") and model.opsets.get("", 0) >= 13
    if op_type in _ELEMENTWISE or (is_rowwise and operation.attributes.get("axis", -1) in (-1, _RANK - 1)):
        others = [rank for rank in ranks if rank != _RANK]
        if len(others) == len(ranks) - 1 and all(rank in (0, 1) for rank in others):
            return ranks.index(_RANK)
    return None


def _rank(model: Model, name: str) -> int | None:
    shapes = (model.types[name].shape, model.declared.get(name, ValueType()).shape)
    return next((len(shape) for shape in shapes if shape is not None), None)
