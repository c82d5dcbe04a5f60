"""Walks axes of open sizes a line at a time, since dividing by a size that is not a constant is slow."""

from __future__ import annotations

from dataclasses import dataclass

from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.indices import Index, index, ravel, variable
from trivium.providers.wgpu.ir.node import Value, walk
from trivium.providers.wgpu.ir.sizes import is_open
from trivium.providers.wgpu.ir.substitution import substitute
from trivium.providers.wgpu.ir.tensor import Indices
from trivium.providers.wgpu.kernels.product import locate, typical
from trivium.providers.wgpu.shader import Shader


@dataclass(frozen=True)
class Lines:
    """Some of a stage's axes in two groups: `outer` picks a line, and `inner` runs along it.

    Lines are cut into segments. Within one, no address needs a division by an open size, and neighbours
    differ by constants, so they share their loads.
    """

    outer: Indices
    inner: Indices

    @classmethod
    def of(cls, stage: Stage, axes: Indices) -> Lines:
        """The longest such lines. With fixed sizes, that is a single one."""
        starts = range(len(axes) if is_open(count(axes)) else 0)
        start = next((each for each in starts if not _divides_by_open_size(stage, axes[each:])), 0)
        return cls(axes[:start], axes[start:])

    def segments(self, length: int) -> int:
        return count(self.outer) * -(-count(self.inner) // length)

    def typical_segments(self, length: int) -> int:
        return typical(self.outer) * -(-typical(self.inner) // length)

    def segment(self, shader: Shader, number: Index, length: int) -> tuple[Index, Index]:
        """A segment's line, and where in the line it starts. Both may lie past the end."""
        if not self.outer:
            return index(0), number * length
        in_line = -(-count(self.inner) // length)
        return shader.pin(number // in_line), shader.pin(number % in_line) * length

    def locate(self, line: Index, position: Index) -> dict[Index, Index]:
        return locate(self.outer, line) | locate(self.inner, position)

    def has(self, line: Index, position: Index) -> Value:
        return line.within(count(self.outer)) & position.within(count(self.inner))


def _divides_by_open_size(stage: Stage, axes: Indices) -> bool:
    """Whether the stage does, to find its way from a position in the C order of these axes."""
    position = variable(count(axes))
    place = locate(axes, position)
    used = [ravel(stage.place(place), stage.target.shape)]
    for node in walk(substitute(stage.value, place)):
        if node.operator == "load":
            used.append(ravel(node.arguments, node.detail.shape))
        elif isinstance(node, Value):
            used += (each for each in node.arguments if isinstance(each, Index))
    return any(
        node.operator in ("divide", "modulo") and is_open(node.detail) and position in node.variables
        for node in walk(*used)
    )
