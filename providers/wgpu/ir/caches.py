"""Caches that kernels append to in place.

Such a cache lies with its growing axis outermost. So a step writes only the end of the buffer, and no kernel
needs to know how much room the buffer has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from trivium.providers.wgpu.ir.indices import Index, IndexLike
from trivium.providers.wgpu.ir.node import Refusal, Value
from trivium.providers.wgpu.ir.tensor import Computed, Indices, Source, Tensor, assemble, variables

T = TypeVar("T")
Part = tuple[Sequence[int], Callable[[Indices], tuple[Sequence[IndexLike], Value]]]
"""As for `assemble`."""


class Past(Source):
    """A cache before the step. Only its shape can be read, since its buffer is bound as the `Present`."""

    def __init__(self, shape: Sequence[int], dtype: Any, axis: int) -> None:
        super().__init__(shape, dtype)
        self.axis = axis

    def _element(self, indices: Indices) -> Value:
        raise Refusal("it reads a cache that is being appended to")

    def written(self, length: int, *parts: Part) -> Present:
        """The cache at its new length, with these parts written over what it had."""
        axis = self.axis

        def reordered(extents: Sequence[int], part: Callable[[Indices], Any]) -> Part:
            def write(i: Indices) -> tuple[Sequence[IndexLike], Value]:
                place, value = part(i)
                return outermost(place, axis), value

            return extents, write

        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        stored = assemble(outermost(shape, axis), self.dtype, *(reordered(*each) for each in parts))
        return Present(shape, stored, axis)

    def extended(self, *tensors: Tensor) -> Present:
        axis, length, parts = self.axis, self.shape[self.axis], list[Part]()

        def part(tensor: Tensor, start: int) -> Part:
            return tensor.shape, lambda i: ((*i[:axis], i[axis] + start, *i[axis + 1 :]), tensor[i])

        for tensor in tensors:
            parts.append(part(tensor, length))
            length += tensor.shape[axis]
        return self.written(length, *parts)


class Present(Computed):
    """A view of a cache after the step, with its axes in the model's order."""

    def __init__(self, shape: Sequence[int], stored: Tensor, axis: int) -> None:
        axes: Sequence[Index] = variables(shape)
        super().__init__(shape, axes, stored[outermost(axes, axis)])
        self.stored = stored


def outermost(items: Sequence[T], axis: int) -> tuple[T, ...]:
    return (items[axis], *items[:axis], *items[axis + 1 :])
