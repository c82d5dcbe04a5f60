"""Runs a custom operator's own WGSL as one opaque kernel."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trivium.graph.model import Model, Operation
from trivium.providers.wgpu.ir.node import Refusal
from trivium.providers.wgpu.ir.tensor import Computed, Measured, Procedure, Produced, Source, Tensor, compute
from trivium.providers.wgpu.shader import MOST_WORKGROUPS, Kernel, is_writable

_STORAGE = re.compile(r"((?:@\w+\s*\([^)]*\)\s*)+)var\s*<\s*storage\s*(?:,\s*(\w+)\s*)?,?\s*>")
_BINDING = re.compile(r"@binding\s*\(\s*(\d+)")


class CustomProcedure(Procedure):
    """A procedure whose text is given."""

    def __init__(self, name: str, inputs: Sequence[Tensor], text: str, workgroups: Sequence[int]) -> None:
        super().__init__(name, inputs, lambda *_: None)
        self.text, self.workgroups = text, (*workgroups, 1, 1)

    def kernel(self) -> Kernel:
        x, y, z = self.workgroups[:3]
        return Kernel(self.name, self.text, (*self.inputs, *self.outputs), (x, y, z))


def lower(operation: Operation, model: Model, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    operator = model.custom_operators[operation.domain, operation.op_type]
    if operator.wgsl is None:
        raise Refusal("the custom operator has no WGSL")
    types = [model.types[name] for name in operation.writes]
    if not types or not all(type.is_static for type in types):
        raise Refusal("the custom operator's output shapes are not known before running")
    given = [tensor for tensor in inputs if tensor is not None]
    arguments = [(tuple(map(int, tensor.shape)), tensor.dtype) for tensor in given]
    text = operator.wgsl
    if callable(text):
        text = text(*arguments, **operation.attributes)
    if operator.workgroups is None:
        workgroups = [-(-Source(types[0].sizes, types[0].dtype).size // 64)]
    else:
        workgroups = [int(each) for each in operator.workgroups(*arguments, **operation.attributes)]
    if not 1 <= len(workgroups) <= 3 or not all(0 <= each <= MOST_WORKGROUPS for each in workgroups):
        raise Refusal(f"its dispatch size {workgroups} is not 1 to 3 numbers up to {MOST_WORKGROUPS}")

    modes = {int(slot): mode for head, mode in _STORAGE.findall(text) for slot in _BINDING.findall(head)}
    stored = [_stored(tensor, modes.get(slot) == "read_write") for slot, tensor in enumerate(given)]

    def declare(match: re.Match[str]) -> str:
        """Inputs that lie in the arena must be declared writable, like everything else in it."""
        slots = [int(slot) for slot in _BINDING.findall(match[1])]
        shared = slots and slots[0] < len(stored) and is_writable(stored[slots[0]])
        return f"{match[1]}var<storage, read_write>" if shared else match[0]

    name = f"custom operator {operation.op_type}"
    procedure = CustomProcedure(name, stored, _STORAGE.sub(declare, text), workgroups)
    procedure.outputs = tuple(Produced(type.sizes, type.dtype, procedure) for type in types)
    results = iter(procedure.outputs)
    return [next(results) if name else None for name in operation.outputs]  # pyright: ignore[reportReturnType]


def _stored(tensor: Tensor, private: bool) -> Tensor:
    """The tensor in a buffer. A shader that may write to an input gets a private copy."""
    if (
        not private
        and not isinstance(tensor, Measured)
        and not (isinstance(tensor, Computed) and tensor.is_view)
    ):
        return tensor
    copy = compute(tensor.shape, tensor.__getitem__)
    copy.is_view = False
    return copy
