"""Products through workgroup memory, with coalesced loads, and split along the depth: the forms for GPUs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.node import (
    FLOAT32,
    Index,
    Value,
    assign,
    constant,
    ravel,
    reduction,
    substitute,
    variable,
    where,
)
from trivium.providers.wgpu.ir.tensor import Indices, Tensor
from trivium.providers.wgpu.kernels.elements import Elements
from trivium.providers.wgpu.kernels.packing import pack
from trivium.providers.wgpu.kernels.product import Product, Side, extents, locate, stride
from trivium.providers.wgpu.shader import Kernel, Shader

SHAPES = ((64, 64, 16), (32, 32, 16), (128, 64, 8), (32, 64, 16), (16, 64, 16), (64, 16, 16))
_ENOUGH_WORKGROUPS = 128
"""About as many as fill a mid-range discrete GPU."""


@dataclass(frozen=True)
class WorkgroupTiles:
    """A workgroup computes `rows` by `columns` results, `depth` terms at a time, within 16 KiB."""

    rows: int
    columns: int
    depth: int = 16
    parts: int = 1
    """Split-K: so many workgroups share each tile, and a second kernel adds their sums."""

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        if self.parts > 1:
            partial, total = _split(stage, self.parts)
            whole = WorkgroupTiles(self.rows, self.columns, self.depth)
            return whole.build(partial, capabilities) + Elements().build(total, capabilities)
        product = Product.find(stage)
        assert product is not None
        left, right = _orient(stage, product)
        # An invocation takes a run of four from every 64 rows, and columns that lie a row of lanes apart.
        high, wide = min(self.rows // 4, 16), min(self.columns // 4, 16)
        tiles = (-(-left.size // self.rows), -(-right.size // self.columns))
        shader = Shader(f"product in workgroup tiles {self.rows}x{self.columns}x{self.depth}")
        (*batch, row_tile, column_tile), lane = shader.workgroups(
            [*extents(product.batch), *tiles], high * wide
        )
        at = assign(product.batch, batch)
        y, x = shader.pin(lane // wide), shader.pin(lane % wide)
        rows = [y * 4 + row // 4 * high * 4 + row % 4 for row in range(self.rows // high)]
        columns = [x + column * wide for column in range(self.columns // wide)]
        bias, biased = product.take_bias(stage, stage.axes)
        cells = [(row_tile * self.rows + i, column_tile * self.columns + j) for i in rows for j in columns]
        places = [at | locate(left.axes, i) | locate(right.axes, j) for i, j in cells]
        totals = [shader.variable(substitute(bias, place)) for place in places]

        with shader.loop(-(-count(product.depth) // self.depth)) as block:
            stager = _Stager(shader, product, at, block, lane, self.depth, capabilities)
            read_left = stager.stage(left, row_tile, self.rows)
            read_right = stager.stage(right, column_tile, self.columns)
            shader.line("workgroupBarrier();")
            # A sum for each block keeps the rounding error of a deep product small.
            sums = [shader.variable(constant(0, FLOAT32)) for _ in cells]
            with shader.loop(self.depth) as step:
                a = [read_left(step, row) for row in rows]
                b = [read_right(step, column) for column in columns]
                for part, pair in zip(sums, itertools.product(a, b), strict=True):
                    part.add_products([pair])
            for total, part in zip(totals, sums, strict=True):
                total.set(total.get() + part.get())
            shader.line("workgroupBarrier();")

        for (i, j), place, total in zip(cells, places, totals, strict=True):
            with shader.when((i < left.size) & (j < right.size)):
                stage.store(shader, {biased: total.get(), **place})
        return [shader.finish()]


@dataclass(frozen=True)
class _Stager:
    """Copies a block of a factor into workgroup memory, with neighbouring lanes at neighbouring addresses."""

    shader: Shader
    product: Product
    at: dict[Index, Index]
    block: Index
    lane: Index
    depth: int
    capabilities: Capabilities

    def stage(self, side: Side, tile: Index, width: int) -> Callable[[Index, Index], Value]:
        """Gives the function that reads the copy at a step of the depth and a row of the tile."""
        shader, length = self.shader, count(self.product.depth)
        element, along_depth, run = self._source(side, tile, width)
        pitch = width + 4 * along_depth  # Padding spreads a transposing write over the memory banks.
        memory = shader.workgroup_array(FLOAT32, self.depth * pitch)
        copies = []
        for start in range(0, self.depth * width, self.lane.extent * run):
            for offset in range(run):
                number = start + self.lane * run + offset
                step, row = (
                    (number % self.depth, number // self.depth)
                    if along_depth
                    else (number // width, number % width)
                )
                term = self.block * self.depth + step
                copies.append((number, step * pitch + row, where(term < length, element(term, row), 0)))
        shader.vectorize(*(value for _, _, value in copies))
        for number, position, value in copies:
            with shader.when(number < self.depth * width):
                shader.line(f"{memory}[{shader.text(position)}] = {shader.text(value)};")
        return lambda step, row: shader.let(f"{memory}[{shader.text(step * pitch + row)}]", FLOAT32)

    def _source(
        self, side: Side, tile: Index, width: int
    ) -> tuple[Callable[[Index, Index], Value], bool, int]:
        """The factor by term and row; whether terms are contiguous; how many neighbours a lane takes."""
        batch, depth = self.product.batch_of(side), self.product.depth

        def place(i: Indices) -> dict[Index, Index]:
            return assign(batch, i[1:-2]) | locate(depth, i[-2]) | locate(side.axes, i[0] * width + i[-1])

        shape = (-(-side.size // width), *extents(batch), count(depth), width)
        start = (tile, *(self.at[axis] for axis in batch))
        if (packed := pack(side.factor, shape, place, self.capabilities)) is not None:
            return lambda term, row: packed[(*start, term, row)].cast(FLOAT32), False, 4
        along_depth = stride(side.factor, depth[-1]) < stride(
            side.factor, side.axes[-1] if side.axes else None
        )
        aligned = side.factor.operator == "load" and (count(depth) if along_depth else side.size) % 4 == 0
        return (
            lambda term, row: substitute(side.factor, place((*start, term, row))),
            along_depth,
            4 if aligned else 1,
        )


def _orient(stage: Stage, product: Product) -> tuple[Side, Side]:
    """Rows and columns, such that neighbouring lanes, which differ in column, store close together."""
    position = ravel(stage.indices, stage.target.shape).terms

    def spacing(side: Side) -> float:
        return abs(position.get(side.axes[-1], 1)) if side.axes else math.inf

    first, second = product.sides
    return (second, first) if spacing(first) < spacing(second) else (first, second)


def _split(stage: Stage, parts: int) -> tuple[Stage, Stage]:
    """A product over each part of the longest depth axis, and their sum with the epilogue."""
    product = Product.find(stage)
    assert product is not None
    longest = max(product.depth, key=lambda axis: axis.extent)
    part, rest = variable(parts), variable(longest.extent // parts)
    term, zero = product.node.arguments
    term = substitute(term, {longest: part * rest.extent + rest})
    depth = [rest if axis is longest else axis for axis in product.depth]
    axes = (part, *stage.axes)
    sums = Tensor(extents(axes), FLOAT32)
    total = Stage(stage.target, stage.axes, stage.indices, stage.value, stage.operation)
    total.replace({product.node: reduction("add", (part,), sums[axes], zero)})
    return Stage(sums, axes, axes, reduction("add", depth, term, zero), stage.operation), total


def candidates(stage: Stage, product: Product, capabilities: Capabilities) -> list[WorkgroupTiles]:
    """Best guess first: the largest tile that wastes little and fills the GPU, split if it does not."""
    left, right = _orient(stage, product)
    longest = max(extents(product.depth))
    costs: dict[WorkgroupTiles, float] = {}
    for rows, columns, depth in SHAPES:
        groups = count(product.batch) * math.ceil(left.size / rows) * math.ceil(right.size / columns)
        for parts in (1, 2, 4, 8, 16):
            fits = 4 * parts * stage.size <= capabilities.binding_bytes
            if parts == 1 or (
                fits and groups < _ENOUGH_WORKGROUPS and longest % parts == 0 and longest >= 16 * parts
            ):
                # In multiply-adds: a load from device memory costs about 16, and a further kernel 2**19.
                each = count(product.depth) / parts * (rows * columns + 16 * (rows + columns))
                waves = max(groups * parts / _ENOUGH_WORKGROUPS, 1)
                extra = 2**19 + 32 * parts * stage.size / _ENOUGH_WORKGROUPS if parts > 1 else 0
                costs[WorkgroupTiles(rows, columns, depth, parts)] = waves * each + extra
    return sorted(costs, key=costs.__getitem__)
