"""The graph builder: inputs, constants and the way from operands to a graph or an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trivium.webnn.call import Call, Recipe
from trivium.webnn.descriptors import DataType, Descriptor, as_data_type, describe, frozen_copy
from trivium.webnn.lowering import Lowered, lower
from trivium.webnn.operand import Operand, Step
from trivium.webnn.operators import Operators

if TYPE_CHECKING:
    import onnx

__all__ = ["GraphBuilder", "Operand"]


class GraphBuilder(Operators[Operand]):
    """Builds one graph. Without a context it can still export ONNX."""

    def __init__(self, context: Any = None) -> None:
        self._context = context
        self._inputs: dict[str, None] = {}
        self._count = 0

    def input(self, name: str, shape: Sequence[int], data_type: DataType = "float32") -> Operand:
        """A value that each run supplies under `name`."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"an input's name must be a string that is not empty, and {name!r} is not.")
        if name in self._inputs:
            raise TypeError(
                f"there is already an input named {name!r}. Reuse its operand, or pick another name."
            )
        descriptor = describe(f"input {name!r}", shape, data_type)
        self._inputs[name] = None
        return Operand(self, descriptor, name)

    def constant(self, value: Any, data_type: DataType | None = None) -> Operand:
        array = frozen_copy("the constant", value, data_type)
        return Operand(self, Descriptor(array.shape, as_data_type(array.dtype)), array)

    def to_onnx(self, outputs: Mapping[str, Operand]) -> onnx.ModelProto:
        from trivium.graph.export import to_proto

        return to_proto(self._lower(outputs).model)

    def _lower(self, outputs: Mapping[str, Operand]) -> Lowered:
        return lower(outputs, list(self._inputs), lambda storage: None)

    def _admit(self, call: Call[Operand], name: str, operand: Any) -> None:
        if not isinstance(operand, Operand):
            call.fail(
                f"{name} is a {type(operand).__name__}, not an operand. Wrap data with builder.constant"
            )
        if operand._builder is not self:
            call.fail(f"{name} belongs to another builder")

    def _record(self, recipe: Recipe, operands: Sequence[Operand | None]) -> list[Operand]:
        self._count += 1
        step = Step(self._count, recipe, tuple(operands))
        return [
            Operand(self, descriptor, step, position) for position, descriptor in enumerate(recipe.outputs)
        ]
