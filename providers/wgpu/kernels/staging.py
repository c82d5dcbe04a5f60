"""A block of one factor of a product in workgroup memory: how lanes copy it in, and how they read it.

The block is held as vectors of four, which lie along the depth or along the factor's rows, whichever lets
device memory be read in vectors too. Lanes write whole vectors only: WGSL does not promise that writing one
component leaves the others alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trivium.providers.wgpu.fusion import count
from trivium.providers.wgpu.ir.indices import Index, variable
from trivium.providers.wgpu.ir.node import Value, loads, where
from trivium.providers.wgpu.ir.sizes import divides
from trivium.providers.wgpu.ir.substitution import substitute
from trivium.providers.wgpu.kernels.product import Product, Side, locate, stride
from trivium.providers.wgpu.shader import Shader


@dataclass(frozen=True)
class Span:
    """Where a workgroup and a lane lie along one side of the result."""

    tile: Index
    size: int
    """The rows of a tile."""
    coordinate: Index
    """The lane's place among those that share out these rows."""
    each: int
    """The rows that a lane takes, a multiple of four."""


@dataclass(frozen=True)
class _Copy:
    wanted: Value
    slot: Index
    values: Sequence[Value]


class Block:
    def __init__(
        self,
        shader: Shader,
        product: Product,
        side: Side,
        at: dict[Index, Index],
        span: Span,
        depth: int,
        element: str,
        *,
        must_lie_along_rows: bool = False,
    ) -> None:
        """`element` is the WGSL type to hold."""
        self._shader, self._product, self._side, self._at = shader, product, side, at
        self._span, self._depth, self._element = span, depth, element
        terms_are_close = stride(side.factor, product.depth[-1]) < stride(
            side.factor, side.axes[-1] if side.axes else None
        )
        self.along_rows = must_lie_along_rows or (not terms_are_close and self._rows_come_in_fours())
        self._lanes_follow_depth = terms_are_close and not self.along_rows
        # An odd pitch spreads the rows over the memory's banks.
        self._pitch = span.size // 4 if self.along_rows else depth // 4 | 1
        lines = depth if self.along_rows else span.size
        self._memory = shader.workgroup_array(f"vec4<{element}>", lines * self._pitch)

    def row(self, number: Index | int) -> Index:
        """Which row of the side is the one of this number among a lane's own."""
        lanes = self._span.size // self._span.each
        if self.along_rows:
            within = (self._span.coordinate + number // 4 * lanes) * 4 + number % 4
        else:
            within = self._span.coordinate + number * lanes
        return self._span.tile * self._span.size + within

    def fetch(self, block: Index, lane: Index) -> list[_Copy]:
        """Start this lane's loads of a block. Nothing waits for them until `stash`."""
        size, depth, length = self._span.size, self._depth, count(self._product.depth)
        copies, vectors = [], size * depth // 4
        for start in range(0, vectors, lane.extent):
            number = lane + start
            if self.along_rows:
                places = [(number // (size // 4), number % (size // 4) * 4 + each) for each in range(4)]
                slot = number
            else:
                four, row = number // size, number % size
                if self._lanes_follow_depth:
                    four, row = number % (depth // 4), number // (depth // 4)
                places, slot = [(four * 4 + each, row) for each in range(4)], row * self._pitch + four
            terms = [(block * depth + step, row) for step, row in places]
            values = [self._factor(term, row) for term, row in terms]
            if not divides(depth, length):
                values = [
                    where(term < length, value, 0) for (term, _), value in zip(terms, values, strict=True)
                ]
            copies.append(_Copy(number < vectors, slot, values))
        everything = [value for copy in copies for value in copy.values]
        self._shader.vectorize(*everything)
        for each in loads(*everything):
            self._shader.text(each)
        return copies

    def stash(self, copies: Sequence[_Copy]) -> None:
        for copy in copies:
            with self._shader.when(copy.wanted):
                vector = f"vec4({', '.join(map(self._shader.text, copy.values))})"
                self._shader.line(f"{self._memory[copy.slot]} = vec4<{self._element}>({vector});")

    def read(self, four: Index) -> list[list[str]]:
        """WGSL for a lane's own rows, at each of the four steps of the depth from `four * 4`."""
        span, declare = self._span, self._shader.declare
        lanes = span.size // span.each
        if not self.along_rows:
            slots = [(span.coordinate + number * lanes) * self._pitch + four for number in range(span.each)]
            vectors = [declare(self._memory[slot]) for slot in slots]
            return [[f"{vector}.{step}" for vector in vectors] for step in "xyzw"]
        steps = []
        for step in range(4):
            first = (four * 4 + step) * self._pitch + span.coordinate
            vectors = [declare(self._memory[first + run * lanes]) for run in range(span.each // 4)]
            steps.append([f"{vector}.{row}" for vector in vectors for row in "xyzw"])
        return steps

    def _factor(self, term: Index, row: Index) -> Value:
        place = locate(self._product.depth, term) | locate(
            self._side.axes, self._span.tile * self._span.size + row
        )
        return substitute(self._side.factor, self._at | place)

    def _rows_come_in_fours(self) -> bool:
        term, run = variable(count(self._product.depth)), variable(self._span.size // 4)
        return bool(self._shader.read_in_fours(*(self._factor(term, run * 4 + each) for each in range(4))))
