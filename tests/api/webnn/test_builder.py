"""The builder's own rules: inputs, constants, symbols, messages, names and the exported model."""

import numpy as np
import onnx
import pytest

from tests.api.webnn.cases import on_onnxruntime
from trivium.webnn.builder import GraphBuilder


@pytest.fixture
def builder():
    return GraphBuilder()


def nodes(builder, outputs):
    model = builder.to_onnx(outputs)
    onnx.checker.check_model(model, full_check=True)
    return [(node.name, node.op_type) for node in model.graph.node]


@pytest.mark.parametrize(
    "arguments",
    [
        ("", [1]),
        ("x", [0]),
        ("x", [-1]),
        ("x", [1.5]),
        ("x", 3),
        ("x", [1] * 9),
        ("x", [2**16, 2**16]),
        ("x", [1], "float64"),
        ("x", [1], None),
        ("taken", [1]),
    ],
)
def test_invalid_inputs_are_refused(builder, arguments):
    builder.input("taken", [1])
    with pytest.raises(TypeError):
        builder.input(*arguments)


def test_constants_take_the_type_that_one_would_expect(builder):
    made = [
        builder.constant(1.5),
        builder.constant([[1, 2]]),
        builder.constant(np.zeros(3, ">u8")),
        builder.constant(np.ones(2), "float16"),
    ]
    assert [(each.shape, each.data_type) for each in made] == [
        ((), "float32"),
        ((1, 2), "int32"),
        ((3,), "uint64"),
        ((2,), "float16"),
    ]
    with pytest.raises(TypeError, match=r"float64.*data_type="):
        builder.constant(np.ones(2))
    with pytest.raises(TypeError, match="size below 1"):
        builder.constant(np.ones(0, np.float32))


def test_a_constant_keeps_the_values_that_it_was_given(builder):
    array = np.ones(2, np.float32)
    y = builder.neg(builder.constant(array))
    array[:] = 5
    assert on_onnxruntime(builder, {"y": y}, {})["y"].tolist() == [-1, -1]


def test_symbols_take_operands_numbers_and_arrays_on_either_side(builder):
    def formula(x):
        return (matrix @ (2 / x - x * 3) + (1 - x) / np.float32(4)) @ -x + matrix * x

    matrix = np.array([[1, 2], [3, 4]], np.float32)
    result = on_onnxruntime(builder, {"y": formula(builder.input("x", [2, 2]))}, {"x": matrix + 1})
    np.testing.assert_allclose(result["y"], formula(matrix + 1), rtol=1e-6)


def test_a_symbol_never_rounds_a_number_to_fit_an_integer(builder):
    x = builder.input("x", [2], "uint8")
    for number in (0.5, 300, -1, [1, 300]):
        with pytest.raises(TypeError, match="uint8"):
            x * number


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.add(x, b.input("z", [3]), label="L"), r"a \[2, 2\] and b \[3\] do not broadcast"),
        (lambda b, x: b.add(x, b.constant(1), label="L"), "b is int32 but a is float32"),
        (lambda b, x: b.relu(GraphBuilder().input("x", [1]), label="L"), "another builder"),
        (lambda b, x: b.relu(np.ones(2), label="L"), "builder.constant"),
        (lambda b, x: b.relu(None, label="L"), "required"),
        (lambda b, x: b.softmax(x, -1, label="L"), "axis is -1; it must be from 0 to 1"),
        (lambda b, x: b.softmax(x, 1.0, label="L"), "whole number"),
        (lambda b, x: b.reshape(x, [-1], label="L"), r"new_shape\[0\] is -1"),
        (lambda b, x: b.elu(x, alpha=np.inf, label="L"), "finite"),
        (lambda b, x: b.pad(x, [0, 0], [0, 0], mode="symmetric", label="L"), "'reflection'"),
        (lambda b, x: b.arg_max(x, 0, output_data_type="uint8", label="L"), "'int32' or 'int64'"),
        (lambda b, x: b.is_nan(b.constant(1), label="L"), "float32 or float16"),
        (lambda b, x: b.round_even(b.constant(1), label="L"), "float32 or float16"),
        (lambda b, x: b.logical_not(x, label="L"), "uint8"),
        (lambda b, x: b.concat([], 0, label="L"), "number of inputs"),
        (lambda b, x: b.concat([x, b.constant([1.0])], 1, label="L"), "may differ only along axis 1"),
        (lambda b, x: b.concat([b.constant([1.0]), x], 0, label="L"), "may differ only along axis 0"),
        (lambda b, x: b.tile(x, [2**20, 2**20], label="L"), "elements"),
    ],
)
def test_a_wrong_call_names_its_label_and_its_fault(builder, call, message):
    with pytest.raises(TypeError, match=rf"^\[L\] \w+: .*{message}"):
        call(builder, builder.input("x", [2, 2]))


def test_control_characters_in_a_label_are_escaped(builder):
    with pytest.raises(TypeError, match=r"\[a\\u202eb\]"):
        builder.relu(None, label="a\u202eb")


def test_outputs_must_be_results_of_this_builder(builder):
    x = builder.input("x", [1])
    foreign = GraphBuilder().input("x", [1]) + 1
    for outputs in (
        {},
        {"": -x},
        {"y": x},
        {"y": builder.constant(1)},
        {"y": foreign},
        {"y": 3},
        -x,
        {"x": -x},
    ):
        with pytest.raises(TypeError):
            builder.to_onnx(outputs)


def test_nodes_are_named_after_labels_and_else_operators(builder):
    x = builder.relu(builder.input("x", [2]) + 1, label="twice")
    x = builder.linear(builder.abs(x, label="twice"), alpha=2, beta=3)
    names = [name for name, _ in nodes(builder, {"y": builder.neg(x, label="add_1")})]
    assert names == ["add_1_2", "twice", "twice_2", "linear_4/1", "linear_4/2", "add_1"]


def test_only_what_the_outputs_need_is_exported_and_an_operand_may_be_output_twice(builder):
    x, unused = builder.input("x", [2]), builder.input("unused", [2])
    builder.add(x, unused)
    y = -x
    outputs = {"b": y, "a": y, "same": builder.reshape(x, [2])}
    results = on_onnxruntime(builder, outputs, {"x": np.array([1, 2], np.float32)})
    assert {name: each.tolist() for name, each in results.items()} == {
        "b": [-1, -2],
        "a": [-1, -2],
        "same": [1, 2],
    }


def test_a_channels_last_network_changes_layout_only_at_its_ends():
    random = np.random.default_rng(0)
    image, filter, shift = (
        random.standard_normal(shape, np.float32) for shape in [(1, 4, 6, 5), (4, 4, 1, 1), (4,)]
    )

    def network(layout):
        builder = GraphBuilder()
        data = image if layout == "nchw" else image.transpose(0, 2, 3, 1).copy()
        weights, offsets, axis = builder.constant(filter), builder.constant(shift), layout.index("c")
        x = builder.conv2d(builder.input("x", data.shape), weights, input_layout=layout)
        y = builder.batch_normalization(x, offsets, builder.constant(shift**2), axis=axis)
        y = builder.clamp(y + (shift[:, None, None] if layout == "nchw" else shift), min_value=0)
        y = builder.concat([builder.conv2d(y, weights, input_layout=layout) + x, y], axis)
        outputs = {"y": builder.max_pool2d(y, window_dimensions=[2, 2], layout=layout)}
        return on_onnxruntime(builder, outputs, {"x": data})["y"], [
            kind for _, kind in nodes(builder, outputs)
        ]

    (expected, _), (actual, kinds) = network("nchw"), network("nhwc")
    np.testing.assert_allclose(actual.transpose(0, 3, 1, 2), expected, rtol=1e-5, atol=1e-5)
    assert kinds.count("Transpose") == 2


def test_patterns_that_engines_fuse_keep_their_usual_spelling(builder):
    x = builder.input("x", [2])
    outputs = {"silu": x * builder.sigmoid(x), "chosen": builder.where(builder.greater(x, -x), x, x)}
    assert [kind for _, kind in nodes(builder, outputs)] == ["Sigmoid", "Mul", "Neg", "Greater", "Where"]


def test_a_long_chain_does_not_exhaust_the_stack(builder):
    x = builder.input("x", [1])
    for _ in range(3000):
        x = -x
    assert len(builder.to_onnx({"y": x}).graph.node) == 3000
