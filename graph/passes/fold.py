"""Fold constants and shape arithmetic, infer types and drop dead code, in one pass over the graph."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from trivium.graph import limits
from trivium.graph.errors import DataError, ModelError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.names import Names, with_renamed_values
from trivium.graph.onnx.nodes import read_body
from trivium.graph.onnx.types import UNKNOWN, merge, shapeless, value_type
from trivium.graph.opsets import loadable_opsets
from trivium.graph.passes.evaluate import VIEWS, can_evaluate, evaluate
from trivium.graph.passes.infer import Contradiction, infer_outputs, tidied_operands
from trivium.graph.passes.shapes import partial_value, shape_from_partial

_SHAPE_BYTES = 8 * limits.RANK
_WITH_BY_PRODUCTS = frozenset({"Dropout", "LayerNormalization", "MaxPool"})
_WIDENED_BYTES = 64 * limits.KIB
# The input positions whose values decide the shape of an output, or which kernel computes it.
_SHAPING_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "If"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **{
        f"Reduce{kind}": (1,)
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    },
    "Col2Im": (1, 2),
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}


def fold(
    model: Model,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, np.ndarray] | None = None,
) -> Model:
    """An equivalent model in which all that can be known before running has been worked out.

    `shapes` fixes the open dimensions of inputs, and `values` turns inputs into constants. Operations and
    values that survive keep their names. Raises `DataError` if the model cannot take what is given.
    """
    folder = _Folder(model)
    for name, sizes in (shapes or {}).items():
        folder.types[name] = _fixed_type(model, name, sizes)
    for name, value in (values or {}).items():
        folder.define(name, _fixed_value(model, name, value))
    try:
        folder.run()
    except Contradiction as error:
        given = [
            name for name in model.inputs if folder.types[name] != model.types[name] or name in (values or ())
        ]
        if not given:
            raise ModelError(f"{error}. The model is not valid ONNX: export it again.") from error
        inputs = ", ".join(f"{name!r} as {folder.types[name]}" for name in given)
        raise DataError(f"the model cannot run with {inputs}: {error}. Check the inputs' shapes.") from error
    return folder.result()


def shape_inputs(model: Model) -> tuple[str, ...]:
    """The small inputs whose values, together with the shapes of all inputs, fix a shape or an axis."""
    # For each value that could be folded, the inputs whose values that would take.
    needs: dict[str, frozenset[str]] = dict.fromkeys(("", *model.constants), frozenset())
    for name in model.inputs:
        type = model.types[name]
        if (
            type.is_static
            and len(type.sizes) <= 1
            and sum(type.sizes) <= limits.RANK
            and type.dtype != object
        ):
            needs[name] = frozenset({name})
    found: set[str] = set()
    for operation in model.operations:
        if operation.domain:
            continue
        positions = _SHAPING_INPUTS.get(operation.op_type, ())
        shaping = [name for position, name in enumerate(operation.inputs) if position in positions]
        is_settled = operation.op_type == "If" and all(
            model.types[name].is_static for name in operation.writes
        )
        if not is_settled and all(name in needs for name in shaping):
            found.update(*(needs[name] for name in shaping))
        if operation.op_type in ("Shape", "Size"):
            needs[operation.outputs[0]] = frozenset()
        elif can_evaluate(operation) and all(name in needs for name in operation.inputs):
            needed = frozenset[str]().union(*(needs[name] for name in operation.inputs))
            needs.update(dict.fromkeys(operation.writes, needed))
    return tuple(name for name in model.inputs if name in found)


class _Folder:
    """The state of one pass."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.types = dict(model.types)
        self.constants = dict(model.constants)
        self.origins = dict(model.origins)
        self.partials: dict[str, np.ndarray] = {}
        self.kept: list[Operation] = []
        self.allowance = limits.FOLDED_TOTAL_BYTES
        self.opset = model.opsets.get("", 1)
        self.from_file = set(model.constants)
        """Values that follow from the file alone, whether or not they were folded."""

    @cached_property
    def names(self) -> Names:
        return Names(self.model.by_name)

    def define(self, name: str, array: np.ndarray) -> None:
        array.setflags(write=False)
        self.constants[name] = array
        self.types[name] = ValueType.of(array)

    def run(self) -> None:
        pending = list(reversed(self.model.operations))
        while pending:
            operation = pending.pop()
            if self.from_file.issuperset(operation.reads):
                self.from_file.update(operation.writes)
            if (branch := self._taken_branch(operation)) is not None:
                pending.extend(reversed(branch))
                continue
            operation = self._tidied(operation)
            inferred = infer_outputs(operation, self.model, self.types, self.constants)
            results = [
                type if type.is_static else merge(type, self.types.get(name, UNKNOWN))
                for name, type in zip(operation.outputs, inferred, strict=True)
            ]
            if not operation.domain and (
                self._fold_constant(operation, results) or self._fold_shape(operation, results)
            ):
                continue
            self.types.update(zip(operation.outputs, results, strict=True))
            self.kept.append(operation)

    def result(self) -> Model:
        model = self.model
        inputs = tuple(name for name in model.inputs if name not in self.constants)
        needed = set(model.outputs)
        live = []
        for operation in reversed(self.kept):
            if not needed.isdisjoint(operation.writes):
                needed.update(operation.reads)
                live.append(_without_unused_outputs(operation, needed))
        live.reverse()
        self._check_sizes(live)
        needed.update(inputs, *(operation.writes for operation in live))
        names = {operation.name for operation in live}
        return replace(
            model,
            operations=tuple(live),
            inputs=inputs,
            types={name: type for name, type in self.types.items() if name in needed},
            constants={name: array for name, array in self.constants.items() if name in needed},
            opsets=loadable_opsets(model.opsets, live, self.types),
            overridable=(),
            origins={name: origin for name, origin in self.origins.items() if name in names},
        )

    def _tidied(self, operation: Operation) -> Operation:
        for position, array in tidied_operands(operation, self.constants).items():
            name = f"{operation.inputs[position]}/tidied"
            while name in self.types:
                name += "_"
            self.define(name, array)
            inputs = (*operation.inputs[:position], name, *operation.inputs[position + 1 :])
            operation = replace(operation, inputs=inputs)
        return operation

    def _taken_branch(self, operation: Operation) -> list[Operation] | None:
        if operation.op_type != "If" or operation.domain:
            return None
        condition = self.constants.get(operation.inputs[0]) if operation.inputs else None
        if condition is None or condition.size != 1:
            return None
        body = operation.attributes["then_branch" if condition.item() else "else_branch"]
        # The branch writes the If's outputs itself, since older opsets have no Identity for sequences.
        pairs = [
            (value.name, name) for value, name in zip(body.output, operation.outputs, strict=True) if name
        ]
        renamed = dict(pairs)
        body = with_renamed_values(body, renamed)
        operations, constants = read_body(body, operation.name, self.names)
        for value in (*body.value_info, *body.output):
            self.types.setdefault(value.name, shapeless(value_type(value.type)))
        for name, array in constants.items():
            self.define(name, array)
        self.from_file.update(constants)
        for value, name in pairs:
            if renamed[value] != name:
                alias = self.names.fresh(f"{operation.name}/identity")
                operations.append(Operation(alias, "Identity", (renamed[value],), (name,)))
        origin = self.origins.get(operation.name, operation.name)
        self.origins.update((each.name, origin) for each in operations)
        return operations

    def _fold_constant(self, operation: Operation, results: Sequence[ValueType]) -> bool:
        constants = self.constants
        # CastLike reads only the dtype of its second input.
        names = operation.inputs[:1] if operation.op_type == "CastLike" else operation.reads
        if not all(name in constants for name in names) or not can_evaluate(operation):
            return False
        inputs = [constants.get(name) for name in operation.inputs]
        cost = self._cost(operation, [constants[name] for name in names], results)
        if cost is None or (cost > _SHAPE_BYTES and cost > self.allowance):
            return False
        arrays = evaluate(operation, inputs, results, self.opset)
        if arrays is None or any(
            array.dtype != type.dtype for array, type in zip(arrays, results, strict=True)
        ):
            return False
        self.allowance -= cost
        for name, array in zip(operation.outputs, arrays, strict=True):
            if name:
                self.define(name, array)
        return True

    @staticmethod
    def _cost(
        operation: Operation, operands: Sequence[np.ndarray], results: Sequence[ValueType]
    ) -> int | None:
        """The bytes that folding would work through, or `None` if it would make the weights much larger."""
        op_type = operation.op_type
        if op_type == "NonZero":
            size = 8 * operands[0].ndim * operands[0].size
        elif all(type.is_static for type in results):
            size = sum(type.nbytes for type in results)
        else:
            return None
        if op_type in VIEWS and (op_type in ("Identity", "Transpose") or operands[0].flags.c_contiguous):
            return 0
        # A model that stores narrow weights and widens them does so to save memory.
        allowed = _WIDENED_BYTES if op_type in ("Cast", "CastLike") else limits.FOLDED_GROWTH_BYTES
        given = sum(array.nbytes for array in operands)
        if size - given > allowed:
            return None
        return size if op_type in ("Gather", "Slice") else max(size, given)

    def _fold_shape(self, operation: Operation, results: list[ValueType]) -> bool:
        """Fold an operation on shapes if its result is known; otherwise refine `results` in place."""
        if len(results) != 1 or not operation.outputs[0]:
            return False
        name, result = operation.outputs[0], results[0]
        if (
            not result.is_static
            and (shape := shape_from_partial(operation, self.types, self.partials)) is not None
        ):
            results[0] = merge(ValueType(result.dtype, shape), result)
        known = partial_value(operation, result, self.types, self.constants, self.partials, self.opset)
        if known is None:
            return False
        if all(isinstance(size, int) for size in known.flat):
            self.define(name, known.astype(result.dtype))
            return True
        self.partials[name] = known
        return False

    def _check_sizes(self, operations: Sequence[Operation]) -> None:
        """Refuse constants that were too large to fold and are too large for an engine to compute."""
        # Dequantising or widening a stored weight makes it at most eight times larger.
        limit, total = limits.COMPUTED_CONSTANT_BYTES + 8 * self.model.weight_bytes, 0
        for operation in operations:
            if not self.from_file.issuperset(operation.reads):
                continue
            results = [self.types[name] for name in operation.writes]
            given = sum(self.types[name].nbytes for name in operation.reads)
            total += max(sum(type.nbytes for type in results) - given, 0)
            if total > limit:
                raise ModelError(
                    f"node {operation.name!r} ({operation.op_type}) asks for the constant {results[0]}, "
                    f"which takes computed constants over the limit of {limit / limits.GIB:.1f} GiB. "
                    "If that is meant, make it an input."
                )


def _without_unused_outputs(operation: Operation, needed: Container[str]) -> Operation:
    """Drop by-products, such as a mask or indices, that would keep an operation off some devices."""
    if len(operation.outputs) == 1 or operation.domain or operation.op_type not in _WITH_BY_PRODUCTS:
        return operation
    if any(name in needed for name in operation.writes[1:]):
        return operation
    return replace(operation, outputs=operation.outputs[:1])


def _input_type(model: Model, name: str) -> ValueType:
    if name not in model.inputs:
        raise DataError(f"the model has no input {name!r}. Its inputs are {list(model.inputs)}.")
    return model.types[name]


def _fixed_type(model: Model, name: str, sizes: Sequence[int]) -> ValueType:
    type = _input_type(model, name)
    if type.container is not None:
        return type
    try:
        shape = tuple(operator.index(size) for size in sizes)
    except TypeError as error:
        raise DataError(f"the shape {sizes!r} for input {name!r} is not a list of integers.") from error
    expected = (None,) * len(shape) if type.shape is None else type.shape
    if len(shape) != len(expected) or any(
        not 0 <= size < 2**63 or (isinstance(fixed, int) and fixed != size)
        for size, fixed in zip(shape, expected, strict=True)
    ):
        raise DataError(f"input {name!r} has shape {shape}; the model expects {type}. Give it that shape.")
    return ValueType(type.dtype, shape)


def _fixed_value(model: Model, name: str, value: np.ndarray) -> np.ndarray:
    expected = _input_type(model, name)
    array = np.array(value, order="C")
    if array.dtype.kind == "U":
        array = array.astype(object)
    if expected.dtype is None or array.dtype != expected.dtype:
        raise DataError(f"input {name!r} is {ValueType.of(array)}; the model expects {expected}. Convert it.")
    _fixed_type(model, name, array.shape)
    return array
