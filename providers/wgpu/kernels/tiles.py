"""Products through workgroup memory: the form for GPUs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from trivium.providers.wgpu import storage
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.indices import Index, index, ravel, variable
from trivium.providers.wgpu.ir.node import FLOAT32, Value, named, reduction, where
from trivium.providers.wgpu.ir.sizes import divides, example, same
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.ir.tensor import Tensor
from trivium.providers.wgpu.kernels.elements import Elements
from trivium.providers.wgpu.kernels.product import Product, Side, extents, locate
from trivium.providers.wgpu.kernels.staging import Block, Span
from trivium.providers.wgpu.shader import Kernel, Shader, are_whole_fours


@dataclass(frozen=True)
class WorkgroupTiles:
    """A workgroup computes `rows` by `columns` results, `depth` terms at a time.

    A product with few results fills a GPU only if its depth is shared out too, by `slices` or by `parts`.
    """

    rows: int
    columns: int
    depth: int = 16
    height: int = 4
    width: int = 4
    """A lane sums `height` by `width` results in its registers. Both are multiples of four."""
    slices: int = 1
    """So many lanes of a workgroup share each result, and join their sums at the end."""
    parts: int = 1
    """So many workgroups share each tile, and a second kernel adds their sums."""

    @property
    def lanes(self) -> int:
        return self.rows // self.height * (self.columns // self.width) * self.slices

    @property
    def workgroup_bytes(self) -> int:
        """At most: the two blocks, padded, and the slices' sums."""
        sums = self.rows * self.columns * self.slices if self.slices > 1 else 0
        return 4 * ((self.rows + self.columns) * (self.depth + 4) + sums)

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        if self.parts == 1:
            return [_Writer(self, stage, capabilities).write()]
        in_parts, total = _split(stage, self.parts)
        return replace(self, parts=1).build(in_parts, capabilities) + Elements().build(total, capabilities)


class _Writer:
    """Writes one kernel. A lane's sums are vectors: one for each of its rows and each run of four columns."""

    def __init__(self, tiles: WorkgroupTiles, stage: Stage, capabilities: Capabilities) -> None:
        product = Product.find(stage)
        assert product is not None
        self.tiles, self.stage, self.product = tiles, stage, product
        self.left, self.right = orient(stage, product)
        self.dtype = product.node.dtype
        self.element = "u32" if self.dtype != FLOAT32 else "f16" if capabilities.float16 else "f32"
        name = f"product {product.sizes} in workgroup tiles {tiles.rows}x{tiles.columns}x{tiles.depth}"
        self.shader = shader = Shader(name, float16=self.element == "f16")
        grid = (-(-self.left.size // tiles.rows), -(-self.right.size // tiles.columns))
        (*batch, row_tile, column_tile), self.lane = shader.workgroups(
            [*extents(product.batch), *grid], tiles.lanes
        )
        self.at = assign(product.batch, batch)
        self.sharers = tiles.lanes // tiles.slices
        self.slice = shader.pin(self.lane // self.sharers)
        self.y, self.x = self._coordinates(self.lane % self.sharers)
        block = partial(Block, shader, product, at=self.at, depth=tiles.depth, element=self.element)
        self.rows = block(self.left, span=Span(row_tile, tiles.rows, self.y, tiles.height))
        self.columns = block(
            self.right,
            span=Span(column_tile, tiles.columns, self.x, tiles.width),
            must_lie_along_rows=self.element == "f16",  # Only then do the multiplies come in pairs.
        )
        self.stores_runs = self.columns.along_rows and self._stores_runs()
        self.bias, self.biased = product.take_bias(stage, stage.axes)

    def write(self) -> Kernel:
        shader, tiles, blocks = self.shader, self.tiles, (self.rows, self.columns)
        cells = list(itertools.product(range(tiles.height), range(tiles.width // 4)))
        first = [each.fetch(index(0), self.lane) for each in blocks]
        sums = [self._start(row, run) for row, run in cells]
        for each, copies in zip(blocks, first, strict=True):
            each.stash(copies)
        length = -(-count(self.product.depth) // tiles.depth)
        with shader.loop(length, rolled=True) as block:
            shader.line("workgroupBarrier();")
            # The next block travels from device memory while this one is multiplied.
            following = shader.pin((block + 1).clamp(0, length - 1))
            fetched = None if same(length, 1) else [each.fetch(following, self.lane) for each in blocks]
            self._multiply(cells, sums)
            if fetched:
                shader.line("workgroupBarrier();")
                for each, copies in zip(blocks, fetched, strict=True):
                    each.stash(copies)
        if tiles.slices > 1:
            self._join_and_store(sums)
        else:
            for (row, run), vector in zip(cells, sums, strict=True):
                self._store(row, run, vector)
        return shader.finish()

    def _coordinates(self, number: Index) -> tuple[Index, Index]:
        """Neighbouring lanes share a column or a row, so that their reads of workgroup memory merge."""
        across, pair = self.tiles.columns // self.tiles.width, min(self.tiles.rows // self.tiles.height, 2)
        y = number // (pair * across) * pair + number % pair
        return self.shader.pin(y), self.shader.pin(number // pair % across)

    def _stores_runs(self) -> bool:
        """Whether four neighbouring columns are an aligned run of the target."""
        target = self.stage.target
        if target.dtype != FLOAT32 or not divides(4, target.size) or not divides(4, self.right.size):
            return False
        run = variable(self.right.size // 4)
        places = (self.stage.place(locate(self.right.axes, run * 4 + each)) for each in range(4))
        first, *rest = positions = [ravel(place, target.shape) for place in places]
        in_order = all(each is first + number for number, each in enumerate(rest, 1))
        return in_order and are_whole_fours(positions)

    def _cells(self, row: Index | int, run: Index | int) -> list[tuple[Index, Index]]:
        """The row and the column of each result in a vector of sums."""
        return [(self.rows.row(row), self.columns.row(run * 4 + each)) for each in range(4)]

    def _place(self, row: Index, column: Index) -> dict[Index, Index]:
        return self.at | locate(self.left.axes, row) | locate(self.right.axes, column)

    def _start(self, row: int, run: int) -> str:
        biases = [substitute(self.bias, self._place(*cell)) for cell in self._cells(row, run)]
        self.shader.vectorize(*biases)
        if self.bias.operator != "constant":
            biases = [where(self.slice.equals(0), each, 0) for each in biases]
        return self.shader.declare(f"vec4({', '.join(map(self.shader.text, biases))})", mutable=True)

    def _multiply(self, cells: Sequence[tuple[int, int]], totals: Sequence[str]) -> None:
        """Add this lane's share of the block in workgroup memory to its sums."""
        shader, sums = self.shader, totals
        if self.element == "f16":  # Only a block is summed in float16, which bounds the error and the range.
            sums = [shader.declare("vec4<f16>()", mutable=True) for _ in totals]
        fours = self.tiles.depth // 4 // self.tiles.slices
        with shader.loop(fours) as turn:
            four = turn * self.tiles.slices + self.slice
            for left, right in zip(self.rows.read(four), self.columns.read(four), strict=True):
                for (row, run), total in zip(cells, sums, strict=True):
                    a, b = left[row], right[run * 4 : run * 4 + 4]
                    if self.element == "u32":
                        shader.line(f"{total} += vec4({', '.join(f'dot4I8Packed({a}, {x})' for x in b)});")
                    else:
                        shader.line(f"{total} = fma(vec4({a}), vec4({', '.join(b)}), {total});")
        if sums is not totals:
            for total, part in zip(totals, sums, strict=True):
                shader.line(f"{total} += vec4<f32>({part});")

    def _join_and_store(self, sums: Sequence[str]) -> None:
        """All lanes hand in their sums, and then share out the adding and the storing."""
        shader, lanes, runs = self.shader, self.tiles.lanes, self.tiles.width // 4
        memory = shader.workgroup_array(f"vec4<{storage.register(self.dtype)}>", len(sums) * lanes)
        for number, vector in enumerate(sums):
            shader.line(f"{memory[self.lane + number * lanes]} = {vector};")
        shader.line("workgroupBarrier();")
        for start in range(0, len(sums), self.tiles.slices):
            with shader.when(self.slice + start < len(sums)):
                number = shader.pin((self.slice + start).clamp(0, len(sums) - 1))
                first = number * lanes + self.lane % self.sharers
                parts = [memory[first + each * self.sharers] for each in range(self.tiles.slices)]
                self._store(number // runs, number % runs, shader.declare(" + ".join(parts)))

    def _store(self, row: Index | int, run: Index | int, vector: str) -> None:
        shader, stage, cells = self.shader, self.stage, self._cells(row, run)
        results = [
            {self.biased: named(f"{vector}.{component}", self.dtype), **self._place(*cell)}
            for cell, component in zip(cells, "xyzw", strict=True)
        ]
        inside = [(i < self.left.size) & (j < self.right.size) for i, j in cells]
        if self.stores_runs:
            values: list[Value] = [substitute(stage.value, each) for each in results]
            shader.vectorize(*values)
            with shader.when(inside[0]):
                shader.store_four(stage.target, stage.place(results[0]), values)
            return
        for condition, result in zip(inside, results, strict=True):
            with shader.when(condition):
                stage.store(shader, result)


def orient(stage: Stage, product: Product) -> tuple[Side, Side]:
    """Rows and columns, such that neighbouring lanes, which differ in column, store close together."""
    position = ravel(stage.indices, stage.target.shape).terms

    def spacing(side: Side) -> float:
        return abs(example(position.get(side.axes[-1], 1))) if side.axes else math.inf

    first, second = product.sides
    return (second, first) if spacing(first) < spacing(second) else (first, second)


def longest_axis(product: Product) -> Index:
    return max(product.depth, key=lambda axis: example(axis.extent))


def _split(stage: Stage, parts: int) -> tuple[Stage, Stage]:
    """A product over each part of the longest depth axis, and their sum with the epilogue."""
    product = Product.find(stage)
    assert product is not None
    longest = longest_axis(product)
    part, rest = variable(parts), variable(longest.extent // parts)
    term, zero = product.node.arguments
    term = substitute(term, {longest: part * rest.extent + rest})
    depth = [rest if axis is longest else axis for axis in product.depth]
    axes = (part, *stage.axes)
    sums = Tensor(extents(axes), product.node.dtype)
    total = Stage(stage.target, stage.axes, stage.indices, stage.value, stage.operation)
    total.replace({product.node: reduction("add", (part,), sums[axes], zero)})
    return Stage(sums, axes, axes, reduction("add", depth, term, zero), stage.operation), total
