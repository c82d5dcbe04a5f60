"""Index expressions keep their value as they simplify, and reshapes cancel."""

import itertools
import operator
import random

import pytest

from trivium.providers.wgpu.ir.indices import ravel, unravel, variable
from trivium.providers.wgpu.ir.node import walk
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.ir.tensor import Source, reshape, transpose, variables


def draw(generator, axes, depth):
    """A random index, and the same as a function of plain integers."""
    if not depth:
        n = generator.randrange(len(axes))
        return axes[n], lambda point: point[n]
    node, function = draw(generator, axes, depth - 1)
    number, kind = generator.choice([2, 3, 4, 6, 8, 12]), generator.randrange(6)
    if kind < 2:
        other, second = draw(generator, axes, depth - 1)
        scale, shift = generator.choice([1, -1, number]), generator.randint(-5, 5)
        return node * scale + other + shift, lambda point: function(point) * scale + second(point) + shift
    if kind == 2:
        return node.clamp(1, number), lambda point: min(max(function(point), 1), number)
    step = (operator.floordiv, operator.mod, operator.mul)[kind - 3]
    return step(node, number), lambda point: step(function(point), number)


def test_simplifying_keeps_values_and_ranges():
    generator = random.Random(0)
    for _ in range(150):
        shape = [generator.choice([2, 3, 4, 6, 9]) for _ in range(2)]
        axes = [variable(size) for size in shape]
        node, function = draw(generator, axes, 4)
        for point in itertools.product(*map(range, shape)):
            found = substitute(node, assign(axes, point))
            assert node.low <= found.low == found.high == function(point) <= node.high
            assert substitute(node < 3, assign(axes, point)).number == (function(point) < 3)


@pytest.mark.parametrize("shape", [(2, 3, 4), (24,), (4, 1, 6), (2, 2, 2, 3), (1, 8, 3, 1)])
def test_digits_join_again(shape):
    position = variable(24)
    assert ravel(unravel(position, shape), shape) is position


def test_splitting_and_merging_heads_leaves_no_division():
    source = Source((5, 12), "float32")
    heads = transpose(reshape(source, (5, 3, 4)), (1, 0, 2))
    merged = reshape(transpose(heads, (1, 0, 2)), (5, 12))
    axes = variables(merged.shape)
    assert merged[axes] is source[axes]
    assert not {"divide", "modulo"} & {node.operator for node in walk(heads[variables(heads.shape)])}
