"""Symbolic sizes agree with what engines compute, and say why where they cannot be known."""

import operator
from dataclasses import replace

import numpy as np
import pytest

from tests.graph.building import HEADS, floats, parse, run
from tests.graph.open_models import RISKY, layered, opened_node_cases, random_layers, request
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.graph.symbolic import Symbol, evaluate, infer_sizes
from trivium.graph.symbolic.expressions import maximum, minimum, of


def sizes_of(text, **weights):
    return infer_sizes(fold(load(parse(text, **weights))))


def assert_true_of(sizes, feed):
    """Every shape and every value of shape arithmetic is the one that onnxruntime computes."""
    lengths = sizes.lengths({name: array.shape for name, array in feed.items()})
    assert lengths is not None and not sizes.unknown
    names = tuple(sizes.model.producers)
    for name, array in zip(names, run(replace(sizes.model, outputs=names), **feed), strict=True):
        assert sizes.shape(name, lengths) == array.shape, name
        if name in sizes.values:
            np.testing.assert_array_equal(sizes.value(name, lengths), array, strict=True)


def test_simplifying_an_expression_keeps_its_value():
    random, symbols = np.random.default_rng(0), [Symbol("x", axis) for axis in range(3)]
    functions = [
        operator.add,
        operator.sub,
        operator.mul,
        operator.floordiv,
        operator.floordiv,
        minimum,
        maximum,
    ]
    for _ in range(300):
        lengths = {symbol: int(random.integers(40)) for symbol in symbols}
        pairs = [(of(symbol), lengths[symbol]) for symbol in symbols] + [
            (each, each) for each in (-3, 2, 4, 7)
        ]
        for _ in range(6):
            function = functions[random.integers(len(functions))]
            first, second = (pairs[at] for at in random.integers(len(pairs), size=2))
            first = pairs[-1] if random.random() < 0.6 else first
            if function is not operator.floordiv or second[1]:
                pairs.append((function(first[0], second[0]), function(first[1], second[1])))
                assert evaluate(pairs[-1][0], lengths) == pairs[-1][1], pairs[-1][0]


@pytest.mark.parametrize("seed", range(2 * len(RISKY)))
def test_the_sizes_of_a_random_model_are_right(seed):
    sizes = infer_sizes(layered(*random_layers(seed), seed=seed))
    assert sizes.symbols == (Symbol("x", 0), Symbol("x", 1))
    for batch, length in ((1, 1), (3, 7)):
        assert_true_of(sizes, request(batch, length))


def test_onnx_node_cases_get_their_expected_shapes_with_every_size_open():
    right, wrong = 0, []
    for case, model, feed in opened_node_cases():
        sizes = infer_sizes(model)
        lengths = sizes.lengths({name: array.shape for name, array in feed.items()})
        for name, expected in zip(model.outputs, case.outputs, strict=True):
            if lengths is not None and name in sizes.shapes:
                if sizes.shape(name, lengths) == expected.shape:
                    right += 1
                else:
                    wrong.append(f"{case.name}: {sizes.shapes[name]} is not {expected.shape}")
    assert not wrong, "\n".join(wrong)
    assert right > 900


def test_shape_arithmetic_is_told_from_the_rest():
    sizes = sizes_of(HEADS)
    kinds = {sizes.model.by_name[name].op_type for name in sizes.arithmetic}
    assert kinds == {"Shape", "Gather", "Unsqueeze", "Concat"}
    assert_true_of(sizes, {"x": floats(2, 5, 8)})


def test_sizes_that_are_scaled_in_floating_point():
    sizes = sizes_of("""g (float[1, 1, h, w] x) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z)
        <float[4] scales = {1, 1, 0.7, 2}, float[4] factors = {1, 1, 1.3, 0.6}> {
        y = Resize(x, , scales)
        s = Shape(x)  f = Cast <to = 1> (s)  m = Mul(f, factors)  c = Ceil(m)  t = Cast <to = 7> (c)
        z = Resize(x, , , t)
    }""")
    for height in range(2, 31):
        assert_true_of(sizes, {"x": floats(1, 1, height, 35 - height)})


def test_a_pyramid_takes_only_sizes_at_which_its_levels_meet():
    sizes = sizes_of(
        """g (float[1, 1, h, 4] x) => (float[?, ?, ?, ?] y) <float[4] scales = {1, 1, 4, 4}> {
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)
        b = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (a)
        c = Resize(b, , scales)
        [join] y = Add(x, c)
    }""",
        w=floats(1, 1, 3, 3),
    )
    assert [height for height in range(13) if sizes.lengths({"x": (1, 1, height, 4)})] == [4, 8, 12]
    assert sizes.broken({"x": (1, 1, 6, 4)}).operation == "join"
    assert_true_of(sizes, {"x": floats(1, 1, 8, 4)})


def test_only_an_operation_makes_two_sizes_equal():
    apart = sizes_of("g (float[n] a, float[n] b) => (float[?] y) { y = Concat <axis = 0> (a, b) }")
    assert apart.shape("y", apart.lengths({"a": (2,), "b": (5,)})) == (7,)
    joined = sizes_of("g (float[m] a, float[n] b) => (float[?] y) { y = Add(a, b) }")
    assert joined.symbols == (Symbol("a", 0),)
    assert joined.lengths({"a": (1,), "b": (5,)}) is None


def test_a_size_that_depends_on_data_names_its_first_cause():
    sizes = sizes_of("""g (float[n] x) => (float[?, ?] y, float[n] z) {
        [find] found = NonZero(x)  s = Shape(found)  y = ConstantOfShape(s)  z = Relu(x)
    }""")
    assert sizes.unknown["y"].operation == "find" and "depends on the values" in str(sizes.unknown["y"])
    assert "z" in sizes.shapes


def test_a_formula_that_explodes_is_given_up():
    squares = " ".join(f"s{step + 1} = Mul(s{step}, s{step})" for step in range(40))
    sizes = sizes_of(f"g (float[n] x) => (float[?] y) {{ s0 = Shape(x) {squares} y = ConstantOfShape(s40) }}")
    assert "too long" in str(sizes.unknown["y"])
