"""Build a `Model` in code, from nothing or from the values of another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trivium.graph.model import Dimension, Model, Operation, ValueType
from trivium.graph.names import Names
from trivium.graph.onnx.types import UNKNOWN
from trivium.graph.passes.infer import infer_types

Operand = str | np.ndarray | Sequence[int]
"""A value's name, or a constant. A sequence is int64, and the empty name is an omitted input."""


class ModelBuilder:
    """Collects operations in the order in which they run. Methods return the names of the values they make.

    builder = ModelBuilder(opset=21)
    x = builder.input("x", ["batch", 4])
    model = builder.build(builder.add("Relu", builder.add("MatMul", x, weights), output="y"))
    """

    def __init__(self, base: Model | None = None, *, opset: int = 21) -> None:
        """With a `base`, its inputs, constants, types and opsets are there already, but no operation is."""
        self._base = base = base or Model((), (), (), {}, {}, {"": opset})
        self._inputs = list(base.inputs)
        self._names = Names((*base.types, *base.by_name))
        self.operations: list[Operation] = []
        self.constants, self.types = dict(base.constants), dict(base.types)
        self.prefix = ""
        """Starts each name that the builder makes up."""

    def input(self, name: str, shape: Sequence[Dimension] | None, dtype: DTypeLike = np.float32) -> str:
        name = self._names.fresh(name)
        self._inputs.append(name)
        self.types[name] = ValueType(np.dtype(dtype), None if shape is None else tuple(shape))
        return name

    def constant(self, value: np.ndarray | Sequence[int], name: str | None = None) -> str:
        """The array is shared, not copied, so it must not change afterwards."""
        array = value.view() if isinstance(value, np.ndarray) else np.array(value, np.int64)
        array.setflags(write=False)
        name = self._names.fresh(name) if name else self.fresh("constant")
        self.constants[name], self.types[name] = array, ValueType.of(array)
        return name

    def add(
        self,
        op_type: str,
        /,
        *inputs: Operand,
        name: str | None = None,
        output: str | None = None,
        **attributes: Any,
    ) -> str:
        """A standard operation with one output, which by default has the operation's name."""
        operation = Operation.make("", op_type, (), (), **attributes)
        return self.add_like(operation, inputs, name=name, output=output)

    def add_like(
        self,
        operation: Operation,
        inputs: Sequence[Operand],
        type: ValueType = UNKNOWN,
        *,
        name: str | None = None,
        output: str | None = None,
    ) -> str:
        """The same operator and attributes on other inputs, with one output."""
        name = self._names.fresh(name) if name else self.fresh(operation.op_type)
        output = self._names.fresh(output) if output and output != name else name
        names = tuple(each if isinstance(each, str) else self.constant(each) for each in inputs)
        self.append(replace(operation, name=name, inputs=names, outputs=(output,)), [type])
        return output

    def append(self, operation: Operation, types: Sequence[ValueType] = ()) -> None:
        """Any operation, as it is: of another domain, or with several outputs, whose types may be given."""
        self.operations.append(operation)
        self._names.take(operation.name, *operation.writes)
        self.types.update(zip(operation.writes, types, strict=False))
        for name in operation.writes:
            self.types.setdefault(name, UNKNOWN)

    def fresh(self, kind: str) -> str:
        """A name that nothing has yet."""
        return self._names.fresh(self.prefix + kind)

    def build(self, *outputs: str, infer: bool = True) -> Model:
        """The model, without what its outputs do not need. Inference types it, or raises `ModelError`."""
        needed, live = set(outputs), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.writes):
                needed.update(operation.reads, operation.writes)
                live.append(operation)
        needed.update(self._inputs)
        model = replace(
            self._base,
            operations=tuple(reversed(live)),
            inputs=tuple(self._inputs),
            outputs=outputs,
            types={name: type for name, type in self.types.items() if name in needed},
            constants={name: array for name, array in self.constants.items() if name in needed},
            opsets={**{operation.domain: 1 for operation in live}, **self._base.opsets},
        )
        return infer_types(model) if infer else model
