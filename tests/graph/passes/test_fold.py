"""Folding changes no result, and claims no shape that is not true."""

import random

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.graph.building import HEADS, assert_describes, assert_same, floats, op_types, parse, run
from tests.node_cases import difference, node_cases
from trivium.graph import limits
from trivium.graph.errors import DataError
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold, shape_inputs


def test_shapes_remove_all_shape_arithmetic():
    model = fold(load(parse(HEADS)), {"x": (3, 5, 8)})
    assert list(model.by_name) == ["split", "scale"]
    assert all(type.is_static for type in model.types.values())
    assert_same(model, parse(HEADS), x=floats(3, 5, 8))


def test_partly_known_shapes_are_followed():
    model = fold(load(parse(HEADS)))
    assert model.types["y"].shape == ("batch", "length", 2, 4)
    assert_same(model, parse(HEADS), x=floats(2, 7, 8))
    text = "g (float[n, 8] x) => (y) <int64 i = {1}> { s = Shape(x)  y = Gather(s, i) }"
    assert fold(load(parse(text))).constants["y"] == 8


def test_two_dimensions_of_one_name_may_differ():
    proto = parse("g (float[n] a, float[n] b) => (y) { s = Shape(a)  t = Shape(b)  y = Equal(s, t) }")
    for shapes in (None, {"a": (2,)}, {"a": (2,), "b": (3,)}):
        assert_same(fold(load(proto), shapes), proto, a=floats(2), b=floats(3))


def test_data_dependent_shapes_stay_open_only_downstream():
    text = "g (float[n] x) => (y, z) { a = Relu(x)  i = NonZero(a)  y = Neg(i)  z = Neg(a) }"
    types = fold(load(parse(text)), {"x": (4,)}).types
    assert [types[name].shape for name in "aiyz"] == [(4,), (1, None), (1, None), (4,)]


def test_shape_inputs_are_those_whose_values_would_fix_a_shape():
    proto = parse("""g (float[6] x, int64[2] half, float[1] gain, int64[1] k, float[100] data) => (y, z) {
        shape = Add(half, half)  a = Reshape(x, shape)  y = Mul(a, gain)
        best = ArgMax(data)  count = Add(best, k)  z = Tile(x, count) }""")
    assert shape_inputs(load(proto)) == ("half",)
    text = "g (float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }"
    shape = np.array([2, 3])
    model = fold(load(parse(text)), values={"s": shape})
    assert (model.inputs, model.types["y"].shape, shape.flags.writeable) == (("x",), (2, 3), True)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"shapes": {"a": (2, 3), "b": (4, 5)}}, r"'a' as float32\[2, 3\].*MatMul"),
        ({"shapes": {"a": (3, 3)}}, r"expects float32\[2, k\]"),
        ({"shapes": {"a": (2,)}}, "expects"),
        ({"shapes": {"c": (2,)}}, "no input 'c'"),
        ({"values": {"a": np.zeros((2, 2), np.int64)}}, "int64"),
    ],
)
def test_inputs_that_contradict_the_model(given, cause):
    with pytest.raises(DataError, match=cause):
        fold(load(parse("g (float[2, k] a, float[m, n] b) => (y) { y = MatMul(a, b) }")), **given)


def test_moving_a_weight_makes_a_view():
    text = "g () => (y) <int64[2] s = {2048, 1024}> { a = Identity(w)  b = Reshape(a, s)  y = Transpose(b) }"
    model = load(parse(text, w=floats(1024, 2048)))
    assert np.shares_memory(fold(model).constants["y"], model.constants["w"])


@pytest.mark.parametrize(
    "node",
    [
        "RandomUniform <shape = [2]> ()",
        "RandomNormalLike(one)",
        "DequantizeLinear(bytes, one)",
        "Cast <to = 1> (bytes)",
        "Expand(one, large)",
        "Div(large, zero)",
        "Cast <to = 6> (huge)",
        "local.Odd(one)",
    ],
)
def test_what_is_never_folded(node):
    text = f"""g () => (y) <float one = {{1}}, float huge = {{1e20}}, int64 zero = {{0}},
        int64[1] large = {{9000000}}> {{ y = {node} }}"""
    assert len(fold(load(parse(text, bytes=np.ones(2**16, np.int8)))).operations) == 1


def test_one_pass_allocates_no_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_TOTAL_BYTES", 10_000)
    model = fold(load(parse("g () => (c) { a = Neg(w)  b = Neg(a)  c = Neg(b) }", w=floats(1000))))
    assert op_types(model) == ["Neg"]


def test_dead_code_goes_and_unused_inputs_stay():
    model = fold(load(parse("g (float x, float u) => (y) { a = Add(u, w)  y = Neg(x) }", w=floats(2))))
    assert (op_types(model), model.inputs, set(model.types)) == (["Neg"], ("x", "u"), {"x", "u", "y"})


def test_unused_by_products_go():
    text = "g (float[1, 1, 4] x) => (y, i) { a, mask = Dropout(x)  y, i = MaxPool <kernel_shape = [2]> (a) }"
    assert [each.outputs for each in fold(load(parse(text, 9))).operations] == [("a",), ("y", "i")]


def test_an_if_on_a_known_condition_is_inlined():
    proto = parse("""g (float[n] x) => (y, z) <int64 three = {3}> {
        size = Size(x)  c = Equal(size, three)
        [choose] y, z = If(c) <
            then_branch = a () => (float[?] r, float[?] r) {
                k = Constant <value_floats = [1., 2., 3.]> ()  r = Add(x, k) },
            else_branch = b () => (float[?] r, float[?] s) { r = Concat <axis = 0> (x, x)  s = Neg(r) }> }""")
    for size in (3, 2):
        model = fold(load(proto), {"x": (size,)})
        assert "If" not in op_types(model) and all(type.is_static for type in model.types.values())
        assert model.origins == dict.fromkeys(model.by_name, "choose")
        x = floats(size)
        expected = [x + np.float32([1, 2, 3])] * 2 if size == 3 else [np.tile(x, 2), -np.tile(x, 2)]
        np.testing.assert_array_equal(run(model, x=x), expected)


@pytest.mark.parametrize(("step", "shape"), [("Add(t, x)", (2,)), ("Concat <axis = 0> (t, x)", None)])
def test_a_loop_keeps_the_shapes_that_its_body_preserves(step, shape):
    proto = parse(f"""g (float[2] x, int64 n) => (y) {{ y = Loop(n, , x) <
        body = b (int64 i, bool go, float[?] t) => (bool go, float[?] u) {{ u = {step} }}> }}""")
    model = fold(load(proto))
    assert model.types["y"].shape == shape
    assert_same(model, proto, x=floats(2), n=np.array(3))


def test_a_range_of_one_element_vectors_still_runs_once_they_are_constant():
    proto = parse("g (float[n] x) => (y) <int64 a = {0}, int64 d = {1}> { s = Shape(x)  y = Range(a, s, d) }")
    assert_same(fold(load(proto), {"x": (5,)}), proto, x=floats(5))


def test_onnx_node_cases_fold_to_their_expected_outputs():
    folded = 0
    for case in node_cases().values():
        if "expanded" in case.name:
            continue
        model = load(case.model)
        values = {name: case.inputs[name] for name in model.inputs if model.types[name].container is None}
        model = fold(model, values=values)
        for name, expected in zip(model.outputs, case.outputs, strict=True):
            if isinstance(expected, np.ndarray) and expected.dtype.kind != "U":
                assert_describes(model.types[name], expected)
        if not model.operations and not model.inputs:
            assert difference(case, [model.constants[name] for name in model.outputs]) is None, case.name
            folded += 1
    assert folded > 400


def random_call(generator):
    """An operator whose shape or value is easy to get wrong, with its inputs and attributes."""
    pick, number = generator.choice, generator.randint
    size, kernel, stride = number(4, 12), number(1, 3), number(1, 4)
    image, row = floats(1, 1, size), np.arange(size) - size // 2
    window = {"kernel_shape": [kernel], "strides": [stride]}
    window |= pick(
        [
            {"pads": [number(0, kernel - 1), number(0, kernel - 1)]},
            {"auto_pad": pick(["VALID", "SAME_UPPER", "SAME_LOWER"]) if stride <= kernel else "VALID"},
        ]
    )
    bound = lambda: np.array([pick([number(-15, 15), 2**63 - 1, -(2**63), 2**31 - 1])])  # noqa: E731
    step = pick([-3, -1, 1, 2])
    scale = np.float32([1, 1, pick([0.3, 0.6, 0.7, 1 / 3, 1.1, 1.5, 7 / size, 13 / size])])
    return pick(
        [
            (pick(["MaxPool", "AveragePool"]), [image], window | {"ceil_mode": number(0, 1)}),
            (pick(["Conv", "ConvTranspose"]), [image, floats(1, 1, kernel)], window),
            ("Resize", [image, floats(0), scale], {}),
            ("Slice", [row, bound(), bound(), np.array([0]), np.array([step])], {}),
            ("Range", [np.array(number(-9, 9)), np.array(number(-9, 9)), np.array(step)], {}),
            ("Range", [np.float32(0), np.float32(size / 10), np.float32(pick([0.1, 0.3, 1]))], {}),
            ("Div", [row, np.array(step)], {}),
            ("Mod", [row, np.array(step)], {"fmod": number(0, 1)}),
            ("Pow", [row, np.array(number(0, 3))], {}),
            ("Cast", [image * 3], {"to": pick([6, 7, 9, 10])}),
            ("Pad", [row, np.array([number(-2, 2), number(-1, 2)])], {}),
        ]
    )


@pytest.mark.parametrize("opset", [11, 19, 22])
def test_random_operations_fold_as_onnxruntime_runs_them(opset, count=300):
    compared = 0
    for seed in range(count):
        op_type, arrays, attributes = random_call(random.Random(seed))
        feeds = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
        proto = parse("g () => (y) {}", opset)
        proto.graph.node.append(helper.make_node(op_type, list(feeds), ["y"], **attributes))
        for name, array in feeds.items():
            code = numpy_helper.from_array(array).data_type
            proto.graph.input.append(helper.make_tensor_value_info(name, code, [None] * array.ndim))
        if op_type == "Pow" and opset < 12:
            continue
        (expected,) = run(proto, **feeds)
        model = fold(load(proto), values=feeds)
        assert_describes(model.types["y"], expected)
        if "y" in model.constants:
            np.testing.assert_array_equal(model.constants["y"], expected, strict=True)
            compared += 1
    assert compared > count / 4
