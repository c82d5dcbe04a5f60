"""One operation as the rules see it: the shapes and known values of its operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.symbolic.expressions import Inexpressible, Size
from trivium.graph.symbolic.sizes import Shape

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

BROADCASTING = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max "
    "Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor"
)
FAR = 2**31 - 1
"""Exporters write this, or more, for "to the end of the axis"."""


def table(rules: Mapping[str, _Rule]) -> dict[str, _Rule]:
    """Rules by `Node.kind`, from keys that each list several kinds."""
    return {kind: rule for kinds, rule in rules.items() for kind in kinds.split()}


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool moves along one axis."""

    extent: int
    """The kernel's, with its dilation."""
    stride: int
    before: int
    after: int


@dataclass(eq=False)
class Node:
    model: Model
    operation: Operation
    shapes: Mapping[str, Shape]
    values: Mapping[str, np.ndarray]

    @property
    def kind(self) -> str:
        """The operator's type, with "ms." in front for one of onnxruntime's own."""
        domain, op_type = self.operation.domain, self.operation.op_type
        if (domain, op_type) in self.model.custom_operators:
            return "custom"
        return {"": "", "com.microsoft": "ms."}.get(domain, f"{domain}.") + op_type

    @property
    def opset(self) -> int:
        return self.model.opsets.get("", 1)

    @property
    def given(self) -> list[int]:
        """The positions of the operands that are not omitted."""
        return [position for position, name in enumerate(self.operation.inputs) if name]

    def has(self, position: int) -> bool:
        return position < len(self.operation.inputs) and bool(self.operation.inputs[position])

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.operation.attributes.get(name, default)

    def shape(self, position: int) -> Shape:
        return self.shapes[self.operation.inputs[position]]

    def axis(self, default: int = 0) -> int:
        """The `axis` attribute, counted from the first axis of the first operand."""
        axis = self.attribute("axis", default)
        return axis + len(self.shape(0)) if axis < 0 else axis

    def known(self, position: int) -> np.ndarray | None:
        """An operand that is a constant or the result of shape arithmetic."""
        name = self.operation.inputs[position]
        return self.model.constants.get(name, self.values.get(name))

    def parameter(self, position: int, attribute: str = "") -> list[Any]:
        """Numbers or expressions that are given as an operand or, in older opsets, as an attribute."""
        if not self.has(position):
            return list(self.attribute(attribute, ()))
        known = self.known(position)
        if known is None:
            name = self.operation.inputs[position]
            raise Inexpressible(f"takes a size or an axis from the values in {name!r}")
        return known.reshape(-1).tolist()

    def integers(self, position: int, attribute: str = "") -> list[int]:
        numbers = self.parameter(position, attribute)
        if not all(isinstance(each, int) for each in numbers):
            raise Inexpressible("has an axis, a step or a kernel that changes with the inputs' sizes")
        return numbers

    def axes(self, position: int, rank: int) -> list[int]:
        return [axis % rank for axis in self.integers(position, "axes")] if rank else []

    def slices(self) -> dict[int, tuple[Size, Size, int]]:
        """A `Slice`'s start, end and step, by axis."""
        starts, ends = self.parameter(1, "starts"), self.parameter(2, "ends")
        axes = self.axes(3, len(self.shape(0))) or range(len(starts))
        steps = self.integers(4) or [1] * len(starts)
        return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))

    def pads(self) -> dict[int, tuple[Size, Size]]:
        """What a `Pad` adds before and after, by axis."""
        pads, rank = self.parameter(1, "pads"), len(self.shape(0))
        axes = self.axes(3, rank) or range(rank)
        return dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))

    def windows(self) -> list[Window]:
        """For each axis after the batch and the channels. They leave out what `auto_pad` adds."""
        kernel = self.attribute("kernel_shape") or self.shape(3 if self.kind == "QLinearConv" else 1)[2:]
        if not all(isinstance(size, int) for size in kernel):
            raise Inexpressible("has a kernel that changes with the inputs' sizes")
        count = len(kernel)
        dilations, strides = (self.attribute(name) or [1] * count for name in ("dilations", "strides"))
        is_explicit = self.attribute("auto_pad", "NOTSET") in ("NOTSET", "")
        pads = (is_explicit and self.attribute("pads")) or [0] * 2 * count
        return [
            Window((size - 1) * dilation + 1, stride, before, after)  # pyright: ignore[reportArgumentType]
            for size, dilation, stride, before, after in zip(
                kernel, dilations, strides, pads[:count], pads[count:], strict=True
            )
        ]

    @property
    def pads_to_same(self) -> bool:
        return self.attribute("auto_pad", "").startswith("SAME")
