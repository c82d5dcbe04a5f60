"""Sees a matmul, a convolution or an einsum as one thing: a batch of matrix products over groups of axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trivium.providers.wgpu.fusion import Stage, count, is_contraction
from trivium.providers.wgpu.ir.indices import Index, IndexLike, ravel, unravel
from trivium.providers.wgpu.ir.node import Value, loads, walk
from trivium.providers.wgpu.ir.sizes import example, is_open
from trivium.providers.wgpu.ir.substitution import assign
from trivium.providers.wgpu.ir.tensor import Constant, Indices

PANEL = 32
"""Packed weights lie together for so many neighbouring results."""


def extents(axes: Sequence[Index]) -> list[int]:
    return [axis.extent for axis in axes]


def typical(axes: Iterable[Index]) -> int:
    """How many values the axes take together in the example, for estimates."""
    return example(count(axes))


def locate(axes: Sequence[Index], position: IndexLike) -> dict[Index, Index]:
    """Replacements that put a group of axes at a position in their C order."""
    return assign(axes, unravel(position, extents(axes)))


def stride(value: Value, axis: Index | None) -> float:
    """How far apart in memory the loads of neighbours along an axis are, or infinity if that is unknown."""
    steps = (_step(ravel(each.arguments, each.detail.shape), axis) for each in loads(value))
    return min((step for step in steps if step), default=float("inf"))


def _step(position: Index, axis: Index | None) -> float:
    """Several neighbours may share a place, as packed weights do, and then the step is a fraction."""
    steps = [
        abs(example(factor)) / (example(atom.detail) if atom.operator == "divide" else 1)
        for atom, factor in position.terms.items()
        if atom is axis or (atom.operator in ("divide", "modulo") and atom.arguments[0] is axis)
    ]
    return min(steps, default=0)


def weight_load(factor: Value) -> Value | None:
    """The load behind a factor that is only a weight, perhaps widened."""
    site = factor.arguments[0] if factor.operator == "cast" else factor
    if site.operator == "load" and isinstance(site.detail, Constant) and len(loads(site)) == 1:
        return site if all(node.operator != "data" for node in walk(site)) else None
    return None


@dataclass(frozen=True)
class Side:
    """A factor, and the axes of the result that only it depends on."""

    factor: Value
    axes: Indices

    @property
    def size(self) -> int:
        return count(self.axes)


@dataclass(frozen=True)
class Product:
    node: Value
    """The reduction within the stage's value. What surrounds it is the epilogue."""
    batch: Indices
    depth: Indices
    sides: tuple[Side, Side]

    @classmethod
    def find(cls, stage: Stage) -> Product | None:
        reductions = stage.reductions()
        if stage.rows is not None or len(reductions) != 1 or not is_contraction(reductions[0]):
            return None
        return cls.of(stage, reductions[0])

    @classmethod
    def of(cls, stage: Stage, node: Value) -> Product:
        axes = [axis for axis in stage.axes if axis.variables]
        left, right = node.arguments[0].arguments
        first, second = (
            Side(one, tuple(axis for axis in axes if axis in one.variables - other.variables))
            for one, other in ((left, right), (right, left))
        )
        batch = tuple(axis for axis in axes if axis not in first.axes + second.axes)
        return cls(node, batch, node.detail[1], (first, second))

    @property
    def sizes(self) -> str:
        """Of the batch, each side and the depth, for a kernel's name."""
        sizes = (count(self.batch), *(side.size for side in self.sides), count(self.depth))
        return "x".join("open" if is_open(size) else str(size) for size in sizes)

    def take_bias(self, stage: Stage, axes: Sequence[Index]) -> tuple[Value, Value]:
        """The bias that sums can start from, and the node whose value they then have.

        Added last, a bias loses the same low bits in every row, and attention adds such errors up. It may
        depend only on `axes`; without one, sums start from zero.
        """
        users = [node for node in walk(stage.value) if self.node in node.arguments]
        if len(users) == 1 and users[0].operator == "add":
            for bias in users[0].arguments:
                if bias.operator == "load" and bias.variables <= set(axes):
                    return bias, users[0]
        return self.node.arguments[1], self.node

    def batch_of(self, side: Side) -> Indices:
        return tuple(axis for axis in self.batch if axis in side.factor.variables)
