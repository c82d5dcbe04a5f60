"""Products as register tiles, with no workgroup memory and no barriers: the fast form on software adapters.

There a workgroup is one SIMD vector. A load whose address differs between lanes is a slow gather, and one
whose address they share is cheap. So lanes run along the rows of one side and share a wide tile of columns.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count
from trivium.providers.wgpu.ir.indices import Index, index
from trivium.providers.wgpu.ir.node import FLOAT32, Value, constant, loads, where
from trivium.providers.wgpu.ir.sizes import at_most, divides, is_open
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.ir.tensor import Indices
from trivium.providers.wgpu.kernels.lines import Lines
from trivium.providers.wgpu.kernels.product import PANEL, Product, Side, extents, locate, typical, weight_load
from trivium.providers.wgpu.shader import Kernel, Shader

SIMD_LANES = 8
_SHORTEST_BLOCK = 96
_EXPECTED_RUNS = 50
"""Weighs a large tile's speed against the time that it takes to compile."""


@dataclass(frozen=True)
class RegisterTiles:
    side: int
    """The side whose rows the lanes run along."""
    rows: int
    columns: int
    lanes: int = SIMD_LANES

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        product = Product.find(stage)
        assert product is not None
        own, shared = product.sides[self.side], product.sides[1 - self.side]
        depth, step = _depth_order(product, own)
        lines = Lines.of(stage, own.axes)
        tiles = (-(-shared.size // self.columns), -(-lines.segments(self.rows) // self.lanes))
        shader = Shader(f"product {product.sizes} in registers {self.rows}x{self.columns}")
        (*batch, column_tile, row_tile), lane = shader.workgroups(
            [*extents(product.batch), *tiles], self.lanes
        )
        at = assign(product.batch, batch)
        line, start = lines.segment(shader, row_tile * self.lanes + lane, self.rows)
        rows = [start + row for row in range(self.rows)]
        places = [at | lines.locate(line, row) for row in rows]
        lefts = [substitute(own.factor, place) for place in places]
        columns = [
            at | locate(shared.axes, column_tile * self.columns + each) for each in range(self.columns)
        ]
        rights = [substitute(shared.factor, column) for column in columns]
        zero = constant(0, FLOAT32)
        bias, biased = product.take_bias(stage, product.batch + shared.axes)
        biases = [substitute(bias, column) for column in columns]
        shader.vectorize(*biases)
        sums = [[shader.variable(each) for each in biases] for _ in rows]
        shader.hoist(*lefts)

        # Summing in blocks keeps the rounding error of a deep product as small as a CPU library's.
        longest, blocks = _blocks(depth, step)
        lengths = [axis.extent // blocks if axis is longest else axis.extent for axis in depth]
        totals = [[shader.variable(zero) for _ in rights] for _ in rows] if blocks > 1 else sums
        with shader.loop(blocks, rolled=True) as block:

            def accumulate(outer: Sequence[Index], inner: Sequence[Index]) -> None:
                steps = [assign(depth, (*outer, each)) for each in inner]
                for each in steps:
                    each[longest] += block * (longest.extent // blocks)
                a = [[substitute(left, each) for each in steps] for left in lefts]
                b = [[substitute(right, each) for each in steps] for right in rights]
                if is_open(lengths[-1]):  # Its last pass may overhang.
                    inside = [each < lengths[-1] for each in inner]
                    a, b = ([list(map(where, inside, row, [0] * step)) for row in each] for each in (a, b))
                shader.vectorize(*itertools.chain(*b))
                for column, row in itertools.product(range(self.columns), range(self.rows)):
                    sums[row][column].add_products(zip(a[row], b[column], strict=True))

            # Each pass of a loop costs a masked store of every accumulator, so a pass takes several steps.
            passes, rest = (-(-lengths[-1] // step), 0) if is_open(lengths[-1]) else divmod(lengths[-1], step)
            with shader.loops(lengths[:-1]) as outer:
                with shader.loop(passes, rolled=True) as number:
                    accumulate(outer, [number * step + each for each in range(step)])
                if rest:
                    accumulate(outer, [index(passes * step + each) for each in range(rest)])
            if blocks > 1:
                for total, part in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                    total.set(total.get() + part.get())
                    part.set(zero)

        with each_column(shader, [[total.get() for total in row] for row in totals]) as (offset, results):
            column = column_tile * self.columns + offset
            for row, place, result in zip(rows, places, results, strict=True):
                with shader.when(lines.has(line, row) & (column < shared.size)):
                    stage.store(shader, {biased: result, **place, **locate(shared.axes, column)})
        return [shader.finish()]


@contextmanager
def each_column(shader: Shader, tile: Sequence[Sequence[Value]]) -> Generator[tuple[Index, list[Value]]]:
    """Loop over a tile's columns, giving the column and each row's value in it.

    lavapipe takes milliseconds to compile each store, so an unrolled epilogue would take seconds. Registers
    cannot be indexed; they are picked by selects, in two rounds since one would cost as much as the product.
    """
    width = len(tile[0])
    inner = 4 if width % 4 == 0 else 1

    def pick(values: Sequence[Value], number: Index) -> Value:
        chosen = values[0]
        for position, value in enumerate(values[1:], 1):
            chosen = where(number.equals(position), value, chosen)
            shader.text(chosen)
        return chosen

    with shader.loop(width // inner, rolled=True) as high:
        groups = [[pick(row[low::inner], high) for low in range(inner)] for row in tile]
        with shader.loop(inner, rolled=True) as low:
            yield high * inner + low, [pick(group, low) for group in groups]


def _sliding_axis(product: Product, side: Side) -> Index | None:
    """A short depth axis that slides along the side's last axis, so that neighbouring rows share loads."""
    for each in loads(side.factor) if side.axes else ():
        for position in each.arguments:
            for axis in product.depth:
                if at_most(axis.extent, 7) and {axis, side.axes[-1]} <= position.variables:
                    return axis
    return None


def _depth_order(product: Product, side: Side) -> tuple[Indices, int]:
    """The depth axes from the outermost loop inwards, and how many steps of the last a pass takes."""
    if (sliding := _sliding_axis(product, side)) is not None:
        return (*(axis for axis in product.depth if axis is not sliding), sliding), sliding.extent
    length = product.depth[-1].extent
    return product.depth, next(
        (step for step in (4, 3, 5) if divides(step, length)), 4 if is_open(length) else 2
    )


def _blocks(depth: Indices, step: int) -> tuple[Index, int]:
    """The longest depth axis, and into how many equal blocks to cut it."""
    if is_open(count(depth)):
        return depth[-1], 1
    longest = max(depth, key=lambda axis: axis.extent)
    units = longest.extent // step if longest is depth[-1] and longest.extent % step == 0 else longest.extent
    most = count(depth) // _SHORTEST_BLOCK if count(depth) > 2 * _SHORTEST_BLOCK else 1
    return longest, next(blocks for blocks in range(most, 0, -1) if units % blocks == 0)


def candidates(stage: Stage, product: Product, capabilities: Capabilities, uses: int) -> list[RegisterTiles]:
    """The tiles that an estimate ranks best."""
    costs: dict[RegisterTiles, float] = {}
    for side in (0, 1):
        own, shared = product.sides[side], product.sides[1 - side]
        lines = Lines.of(stage, own.axes)
        widths = {min(width, typical(shared.axes)) for width in (4, 8, 12, 16, 24, 32, 48, 64)}
        heights = {min(height, typical(own.axes)) for height in (1, 2, 3, 4, 5, 6, 7, 8, 14, 16)}
        for rows, columns in itertools.product(sorted(heights), sorted(widths)):
            if rows * columns <= 256:
                variant = RegisterTiles(side, rows, columns)
                running, compiling = _estimate(variant, product, lines, capabilities)
                costs[variant] = running * uses * _EXPECTED_RUNS + compiling
    return sorted(costs, key=costs.__getitem__)


def _estimate(
    variant: RegisterTiles, product: Product, lines: Lines, capabilities: Capabilities
) -> tuple[float, float]:
    """Nanoseconds to run and to compile. Fitted to lavapipe on an AMD EPYC."""
    own, shared = product.sides[variant.side], product.sides[1 - variant.side]
    rows, columns, step = variant.rows, variant.columns, _depth_order(product, own)[1]
    gather = 7.5 if capabilities.shared_loads else 60.0
    in_panels = typical(shared.axes) <= PANEL or PANEL % columns == 0 or columns % PANEL == 0
    packed = weight_load(shared.factor) is not None and columns % 4 == 0 and in_panels
    broadcast = (0.9 if packed else 1.6) if capabilities.shared_loads else gather
    gathers = float(rows)
    if _sliding_axis(product, own) is not None and (lines.outer or divides(rows, own.axes[-1].extent)):
        gathers = (rows + step - 1) / step
    per_step = 1.9 * rows * columns + gather * gathers + broadcast * columns + 12 / step
    groups = (
        typical(product.batch)
        * math.ceil(typical(shared.axes) / columns)
        * math.ceil(lines.typical_segments(rows) / SIMD_LANES)
    )
    run = groups * (300 + typical(product.depth) * per_step + 3 * gather * rows * columns)
    compiling = 1e6 * step * (0.5 * rows * columns + 2.5 * columns + 8 * gathers) + 1e7 * rows
    return run, compiling
