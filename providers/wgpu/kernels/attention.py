"""Attention, either in one pass that never stores the scores, or as three kernels that do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage, count, fuse, is_attention, is_contraction
from trivium.providers.wgpu.ir.indices import Index
from trivium.providers.wgpu.ir.layers import softmax
from trivium.providers.wgpu.ir.node import FLOAT32, Value, apply, constant, reduction, walk, where
from trivium.providers.wgpu.ir.sizes import same
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.ir.tensor import Tensor, elementwise
from trivium.providers.wgpu.kernels.product import Product, extents, locate
from trivium.providers.wgpu.kernels.registers import each_column
from trivium.providers.wgpu.shader import Kernel, Shader

_LONGEST_CHUNK = 64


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
        shader.hoist(*(factor for _, _, pairs in formulas for pair in pairs for factor in pair))
        # A finite start keeps exp(peak - peak) from being NaN while every score so far is -inf.
        whole = [_Softmax(shader, constant(np.finfo(np.float32).min, FLOAT32), values.size) for _ in rows]

        # Keys go in chunks with sums of their own, or many small weights would be lost beside one large one.
        passes = -(-key.extent // self.keys)
        chunks = -(-key.extent // _LONGEST_CHUNK)
        length, in_chunks = -(-passes // chunks), not same(chunks, 1)
        with shader.loop(chunks, rolled=True) as chunk:
            parts = [_Softmax(shader, each.peak.get(), values.size) for each in whole] if in_chunks else whole
            with shader.loop(length, rolled=True) as number:
                keys = [(chunk * length + number) * self.keys + each for each in range(self.keys)]
                # Past the end the last key stands in, since whatever lies there could be NaN.
                safe = [shader.pin(each.clamp(0, key.high)) for each in keys]
                found = _score(shader, formulas, key, safe)
                loaded = [[substitute(column, {key: each}) for each in safe] for column in columns]
                shader.vectorize(*itertools.chain(*loaded))
                for part, row in zip(parts, found, strict=True):
                    pairs = zip(keys, row, strict=True)
                    part.take([where(each < key.extent, score, -np.inf) for each, score in pairs], loaded)
            for each, part in zip(whole, parts if in_chunks else (), strict=False):
                each.merge(part)

        divisors = [each.total.get() for each in whole]
        with each_column(shader, [[each.get() for each in row.sums] for row in whole]) as (column, results):
            for row, place, result, divisor in zip(rows, places, results, divisors, strict=True):
                result /= divisor
                if product.node.detail[0] == "attend_or_zero":
                    result = where(divisor > 0, result, 0)
                with shader.when(row < scores.size):
                    stage.store(shader, {product.node: result, **place, **locate(values.axes, column)})
        return [shader.finish()]


class _Softmax:
    """A query's largest score so far, and its sums of weights and of weighted values relative to that."""

    def __init__(self, shader: Shader, peak: Value, width: int) -> None:
        self.peak = shader.variable(peak)
        self.total, *self.sums = (shader.variable(constant(0, FLOAT32)) for _ in range(width + 1))

    def take(self, scores: Sequence[Value], columns: Sequence[Sequence[Value]]) -> None:
        peak = self.peak.get()
        for score in scores:
            peak = apply("max", peak, score)
        decay, weights = self._raise_peak(peak), [apply("exp", score - peak) for score in scores]
        self.total.set(self.total.get() * decay + sum(weights[1:], weights[0]))
        for each, values in zip(self.sums, columns, strict=True):
            each.add_products(zip(weights, values, strict=True), decay)

    def merge(self, later: _Softmax) -> None:
        decay = self._raise_peak(later.peak.get())
        for own, other in zip((self.total, *self.sums), (later.total, *later.sums), strict=True):
            own.set(own.get() * decay + other.get())

    def _raise_peak(self, peak: Value) -> Value:
        """Gives the factor by which the sums so far shrink."""
        before = self.peak.get()
        self.peak.set(peak)
        return apply("exp", before - peak)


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
    shapes = ((2, 4), (1, 4), (2, 2), (4, 2)) if capabilities.shared_loads else ((4, 1), (2, 2))
    return [StreamedAttention(queries, keys, 8) for queries, keys in shapes]
