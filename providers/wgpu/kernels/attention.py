"""Attention, either in one pass that never stores the scores, or as three kernels that do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count, fuse, is_attention, is_contraction
from trivium.providers.wgpu.ir.layers import softmax
from trivium.providers.wgpu.ir.node import (
    FLOAT32,
    Index,
    Value,
    apply,
    assign,
    constant,
    reduction,
    substitute,
    walk,
    where,
)
from trivium.providers.wgpu.ir.tensor import Tensor, elementwise
from trivium.providers.wgpu.kernels.product import Product, extents, locate
from trivium.providers.wgpu.kernels.registers import each_column
from trivium.providers.wgpu.shader import Kernel, Shader


def find(stage: Stage) -> Product | None:
    """The product whose first side is the score of a query, and whose second is a column of the values."""
    reductions = stage.reductions()
    return Product.of(stage, reductions[-1]) if reductions and is_attention(reductions[-1]) else None


@dataclass(frozen=True)
class StreamedAttention:
    """An invocation takes some queries through all keys, a few at a time, with a running softmax."""

    queries: int
    keys: int
    lanes: int

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        product = find(stage)
        assert product is not None
        (scores, values), (key,) = product.sides, product.depth
        shader = Shader(f"attention {scores.size}x{key.extent}x{values.size} by {self.queries}x{self.keys}")
        tiles = -(-scores.size // (self.queries * self.lanes))
        (*batch, tile), lane = shader.workgroups([*extents(product.batch), tiles], self.lanes)
        at = assign(product.batch, batch)
        rows = [(tile * self.queries + each) * self.lanes + lane for each in range(self.queries)]
        places = [at | locate(scores.axes, row) for row in rows]
        formulas = [_unroll(substitute(scores.factor, place)) for place in places]
        columns = [substitute(values.factor, at | locate(values.axes, n)) for n in range(values.size)]
        zero = constant(0, FLOAT32)
        # A finite start keeps exp(peak - peak) from being NaN while every score so far is -inf.
        peaks = [shader.variable(constant(np.finfo(np.float32).min, FLOAT32)) for _ in rows]
        totals = [shader.variable(zero) for _ in rows]
        sums = [[shader.variable(zero) for _ in columns] for _ in rows]
        shader.hoist(*(left for _, _, pairs in formulas for pair in pairs for left in pair))

        with shader.loop(-(-key.extent // self.keys), rolled=True) as block:
            keys = [block * self.keys + each for each in range(self.keys)]
            found = _score(shader, formulas, key, keys)
            weights, decays = [], []
            for row, peak, total in zip(found, peaks, totals, strict=True):
                row = [
                    where(each < key.extent, score, -np.inf) for each, score in zip(keys, row, strict=True)
                ]
                before = after = peak.get()
                for score in row:
                    after = apply("max", after, score)
                peak.set(after)
                decays.append(apply("exp", before - after))
                weights.append([apply("exp", score - after) for score in row])
                total.set(sum(weights[-1], total.get() * decays[-1]))
            # Past the end, the last key's values stand in, since whatever lies there could be NaN.
            steps = [
                {key: shader.pin(each.clamp(0, key.high)) if key.extent % self.keys else each}
                for each in keys
            ]
            loaded = [[substitute(column, step) for step in steps] for column in columns]
            shader.vectorize(*itertools.chain(*loaded))
            for column, row in itertools.product(range(len(columns)), range(len(rows))):
                pairs = zip(weights[row], loaded[column], strict=True)
                sums[row][column].add_products(pairs, sums[row][column].get() * decays[row])

        divisors = [total.get() for total in totals]
        with each_column(shader, [[each.get() for each in row] for row in sums]) as (column, results):
            for row, place, result, divisor in zip(rows, places, results, divisors, strict=True):
                result /= divisor
                if product.node.detail[0] == "attend_or_zero":
                    result = where(divisor > 0, result, 0)
                with shader.when(row < scores.size):
                    stage.store(shader, {product.node: result, **place, **locate(values.axes, column)})
        return [shader.finish()]


_Formula = tuple[Value, Value | None, Sequence[Sequence[Value]]]
"""A score, the dot product within it, and that product's pairs of factors."""


def _unroll(score: Value) -> _Formula:
    dot = next((node for node in walk(score) if node.operator == "reduce"), None)
    if dot is None:
        return score, None, ()
    axes, factors = dot.detail[1], dot.arguments[0].arguments
    places = (locate(axes, position) for position in range(count(axes)))
    return score, dot, [[substitute(factor, place) for factor in factors] for place in places]


def _score(
    shader: Shader, formulas: Sequence[_Formula], key: Index, keys: Sequence[Index]
) -> list[list[Value]]:
    """The score of each query with each key."""
    terms = {
        (row, each): [(substitute(a, {key: each}), substitute(b, {key: each})) for a, b in formula[2]]
        for row, formula in enumerate(formulas)
        for each in keys
    }
    shader.vectorize(*(factor for pairs in terms.values() for pair in pairs for factor in pair))
    dots = {position: shader.variable(constant(0, FLOAT32)) for position in terms}
    for start in range(0, len(formulas[0][2]), 4):
        for position, dot in dots.items():
            dot.add_products(terms[position][start : start + 4])
    return [
        [substitute(score, {key: each, dot: dots[row, each].get()}) for each in keys]
        for row, (score, dot, _) in enumerate(formulas)
    ]


def stored_stages(stage: Stage, capabilities: Capabilities) -> list[Stage]:
    """The scores, their softmax, and its product with the values."""
    product = find(stage)
    assert product is not None
    score, value = (side.factor for side in product.sides)
    axes = (*(axis for axis in stage.axes if axis in score.variables), *product.depth)
    scores = Tensor(extents(axes), FLOAT32)
    weights = softmax(scores, -1)
    if product.node.detail[0] == "attend_or_zero":
        weights = elementwise(lambda weight: where(apply("is_nan", weight), 0, weight), weights)
    middle = [step for step in fuse([weights], capabilities.bindings) if isinstance(step, Stage)]
    last = Stage(stage.target, stage.axes, stage.indices, stage.value, stage.operation)
    last.replace({product.node: reduction("add", product.depth, weights[axes] * value, constant(0, FLOAT32))})
    return [Stage(scores, axes, axes, score, stage.operation), *middle, last]


def candidates(product: Product, capabilities: Capabilities) -> list[StreamedAttention]:
    dots = [node for node in walk(product.sides[0].factor) if node.operator == "reduce"]
    if len(dots) > 1 or not all(map(is_contraction, dots)):
        return []
    if not capabilities.software:
        return [StreamedAttention(1, 4, 64), StreamedAttention(1, 2, 32)]
    shapes = ((2, 2), (1, 4), (2, 4), (4, 2)) if capabilities.shared_loads else ((4, 1), (2, 2))
    return [StreamedAttention(queries, keys, 8) for queries, keys in shapes]
