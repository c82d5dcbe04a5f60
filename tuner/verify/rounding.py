"""Measures how much a model amplifies rounding, by running the reference with its values nudged."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from trivium.graph.builder import ModelBuilder
from trivium.graph.errors import DataError
from trivium.graph.model import Model, Operation
from trivium.graph.passes.sensitivity import decisive
from trivium.tuner.samples import Feed
from trivium.tuner.verify import accuracy
from trivium.tuner.verify.reference import Reference

# Every engine computes these to the same bits, unless it fuses them.
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal"})
_EXACT_NAMES = """
    Abs Cast CastLike Ceil Clip Concat ConstantOfShape DepthToSpace DequantizeLinear Dropout
    DynamicQuantizeLinear Expand Flatten Floor Gather GatherElements GatherND GlobalMaxPool Identity Max
    MaxPool Min Mod Neg OneHot Pad Range ReduceMax ReduceMin Relu Reshape Round ScatterElements ScatterND Sign
    Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze Where
"""
_EXACT = frozenset(_EXACT_NAMES.split())
_MAKES_WHOLE = frozenset({"Ceil", "Floor", "Round", "Sign"})
_KEEPS_WHOLE = _EXACT | {"Add", "Sub", "Mul", "Sum", "CumSum", "ReduceSum"}
_MOST_COUNTS = 4096
"""A larger constant is taken for weights, and is not searched for fractions."""
_QUANTISERS = frozenset(
    {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
)
_LAST_PLACE = 2.0**-23


def quantises(model: Model) -> bool:
    """Whether it rounds anything but its weights to a few bits."""
    return any(x.op_type in _QUANTISERS and x.inputs[0] not in model.constants for x in model.operations)


def quantisers(model: Model) -> list[Operation]:
    """The operations that round an inexact value to a few bits.

    A difference in the last place before one becomes a whole step after it, on some inputs only.
    """
    if not quantises(model):
        return []
    inexact = set(_rounded(model))
    for operation in model.operations:
        if not inexact.isdisjoint(operation.reads):
            inexact.update(operation.writes)
    return [x for x in model.operations if x.op_type in _QUANTISERS and x.inputs[0] in inexact]


def without_permitted_rounding(model: Model) -> Model | None:
    """The model with no `accuracy_level`, by which it lets an engine round to fewer bits, if it has any."""

    def exact(operation: Operation) -> Operation:
        if operation.op_type != "MatMulNBits" or operation.attributes.get("accuracy_level", 0) <= 1:
            return operation
        kept = tuple(each for each in operation.attribute_protos if each.name != "accuracy_level")
        return dataclasses.replace(operation, attribute_protos=kept)

    operations = tuple(map(exact, model.operations))
    if all(new is old for new, old in zip(operations, model.operations, strict=True)):
        return None
    return dataclasses.replace(model, operations=operations)


def drift(reference: Reference, model: Model, known: Sequence[Feed]) -> float:
    """The error in the outputs when each inexact value is out by one in its last place.

    `known` has the model's inputs, and the reference's outputs for them.
    """
    rounded = _rounded(model)
    if not rounded:
        return 0.0
    deciding = decisive(model) | {x.inputs[0] for x in model.operations if x.op_type in _QUANTISERS}
    random = np.random.default_rng(0)
    feeds = [
        {name: values[name] if name in deciding else _jittered(values[name], random) for name in model.inputs}
        for values in known
    ]
    try:
        answers = reference.evaluate(_nudged(model, rounded), feeds)
    except DataError:
        return math.inf  # A rounding decides a shape or an index.
    pairs = zip(answers, known, strict=True)
    return max(accuracy.error(moved[name], values[name]) for moved, values in pairs for name in model.outputs)


def _rounded(model: Model) -> list[str]:
    """The float32 values that depend on the inputs' contents, and on which engines may differ."""
    fed, deciding, whole, rounded = set(model.inputs), decisive(model), _whole_numbers(model), []
    for operation in model.operations:
        if fed.isdisjoint(operation.reads) or operation.op_type in ("Shape", "Size"):
            continue
        fed.update(operation.writes)
        if operation.op_type not in _EXACT:
            rounded += [
                name
                for name in operation.writes
                if model.types[name].dtype == np.float32
                and name not in whole
                and not (operation.op_type in _ARITHMETIC and name in deciding)
            ]
    return rounded


def _whole_numbers(model: Model) -> set[str]:
    """The values that count something, as a sum of rounded durations does. No engine rounds those."""
    whole = {
        name for name, type in model.types.items() if type.dtype is not None and type.dtype.kind in "biu"
    }
    whole.update(
        name
        for name, array in model.constants.items()
        if array.dtype == np.float32 and array.size <= _MOST_COUNTS and (array == np.floor(array)).all()
    )
    for each in model.operations:
        if each.op_type in _MAKES_WHOLE or (each.op_type in _KEEPS_WHOLE and whole.issuperset(each.reads)):
            whole.update(each.writes)
    return whole


def _nudged(model: Model, rounded: Sequence[str]) -> Model:
    builder, random, chosen = ModelBuilder(model), np.random.default_rng(0), set(rounded)
    factors = [builder.constant(np.array(1 + sign * _LAST_PLACE, np.float32)) for sign in (1, -1)]
    for operation in model.operations:
        before = {name: builder.fresh("unnudged") for name in operation.writes if name in chosen}
        renamed = dataclasses.replace(operation, outputs=tuple(before.get(x, x) for x in operation.outputs))
        builder.append(renamed, [model.types[name] for name in operation.writes])
        for name, source in before.items():
            factor = factors[random.integers(2)]
            builder.append(Operation(builder.fresh("nudge"), "Mul", (source, factor), (name,)))
    return builder.build(*model.outputs, infer=False)


def _jittered(value: object, random: np.random.Generator) -> object:
    """A sum whose terms cancel is moved only if they move apart. Whole numbers may be sizes, and stay."""
    if not isinstance(value, np.ndarray) or value.dtype != np.float32 or value.size < 2:
        return value
    steps = random.integers(-1, 2, value.shape, np.int8) * (value != np.floor(value))
    return np.asarray(value * (1 + steps.astype(np.float32) * np.float32(_LAST_PLACE)))
