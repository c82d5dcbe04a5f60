"""Built graphs: reports, pins, custom operators, and what a context says that it supports."""

import numpy as np
import onnx.parser
import pytest

import trivium
from trivium.webnn.limits import LIMITS

X = np.linspace(-2, 2, 6, dtype=np.float32).reshape(2, 3)


def scaled_shader(x, factor):
    return f"""
    @group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{
        if (id.x < arrayLength(&y)) {{ y[id.x] = x[id.x] * {factor}; }}
    }}"""


CODE = {"function": lambda x, factor: x * np.float32(factor), "wgsl": scaled_shader}


@pytest.fixture
def mixed(gpu):
    return trivium.create_context(devices=["onnxruntime", "wgpu", "numpy"], prefer="gpu", emulate=True)


def test_operations_are_reported_by_label_or_by_operator_and_place(mixed):
    builder = mixed.create_graph_builder()
    x = builder.transpose(builder.input("x", [1, 2, 3, 3]) + 1, permutation=[0, 2, 3, 1])
    filter = builder.neg(builder.constant(np.ones((2, 2, 1, 1), np.float32)), label="folded")
    x = builder.conv2d(x, filter, input_layout="nhwc")
    y = builder.not_equal(builder.sigmoid(x, label="gate"), x)
    graph = builder.build({"y": y}, pin={"conv2d": "cpu", "gate": "cpu"}, budget=0)
    assert graph.devices == ["cpu", "gpu"]
    assert list(graph.device_for_operations.items()) == [
        ("add_1", "gpu"),
        ("transpose_2", "cpu"),
        ("conv2d_4", "cpu"),
        ("gate", "cpu"),
        ("not_equal_6", "gpu"),
    ]
    assert "gate" in graph.explain()


def test_a_builder_builds_once_and_can_still_export(on_cpu):
    builder = on_cpu.create_graph_builder()
    y = -builder.input("x", X.shape)
    builder.build({"y": y})
    for use in (lambda: builder.build({"y": y}), lambda: builder.relu(y), lambda: builder.constant(1)):
        with pytest.raises(trivium.DataError, match="has built"):
            use()
    np.testing.assert_array_equal(trivium.compile(builder.to_onnx({"y": y})).run({"x": X})["y"], -X)


@pytest.mark.parametrize(
    ("given", "kind"), [(["function"], "cpu"), (["wgsl"], "gpu"), (["function", "wgsl"], "gpu")]
)
def test_a_custom_operator_goes_where_its_code_runs(mixed, given, kind):
    operator = trivium.CustomOperator("Scale", domain="example", **{name: CODE[name] for name in given})
    builder = mixed.create_graph_builder()
    outputs = {
        "y": builder.relu(
            builder.custom(operator, builder.input("x", X.shape) + 1, factor=3.0, label="scale")
        )
    }
    exported = mixed.compile(builder.to_onnx(outputs), custom_operators=[operator], budget=0)
    for graph in (builder.build(outputs, budget=0), exported):
        assert graph.device_for_operations == {"add_1": "gpu", "scale": kind, "relu_3": "gpu"}
        np.testing.assert_allclose(graph.run({"x": X})["y"], np.maximum(3 * (X + 1), 0), atol=1e-6)
    np.testing.assert_allclose(mixed.eager.custom(operator, X, factor=2.0), 2 * X)


def test_a_custom_domain_node_dispatches(context):
    text = '<ir_version: 10, opset_import: ["": 21, "example": 1]> g (float[2, 3] x) => (float[2, 3] y)'
    model = onnx.parser.parse_model(text + "{ y = example.Scale<factor = 0.5>(x) }")
    graph = context.compile(
        model, custom_operators=[trivium.CustomOperator("Scale", domain="example", **CODE)], budget=0
    )
    x, y = context.create_tensor(X.shape), context.create_tensor(X.shape)
    context.write_tensor(x, X)
    context.dispatch(graph, {"x": x}, {"y": y})
    np.testing.assert_array_equal(y, X / 2)


def test_a_custom_operator_may_have_several_results_of_other_types(on_cpu):
    operator = trivium.CustomOperator(
        "Largest",
        function=lambda x: (x.max(1), x.argmax(1).astype(np.int32)),
        infer=lambda x: [(x[0][:1], x[1]), (x[0][:1], np.int32)],
    )
    builder = on_cpu.create_graph_builder()
    values, places = builder.custom(operator, builder.input("x", X.shape))
    results = builder.build({"values": values, "next": places + 1}).run({"x": X})
    assert (results["values"].tolist(), results["next"].tolist()) == (X[:, 2].tolist(), [3, 3])


def test_two_custom_operators_cannot_share_a_name(on_cpu):
    builder = on_cpu.create_graph_builder()
    x = builder.custom(trivium.CustomOperator("Same", function=np.sin), builder.input("x", [1]))
    y = builder.custom(trivium.CustomOperator("Same", function=np.cos), x)
    with pytest.raises(TypeError, match="Same"):
        builder.build({"y": y})


def test_the_cpu_supports_all_that_the_specification_allows(on_cpu):
    limits = on_cpu.op_support_limits()
    for operator, operands in LIMITS.items():
        assert limits[operator] == {
            name: {
                "data_types": list(limit.data_types),
                "rank_range": {"min": limit.min_rank, "max": limit.max_rank},
            }
            for name, limit in operands.items()
        }
    assert len(limits["input"]["data_types"]) == 8
    assert limits["max_tensor_byte_length"] >= 2**31


def test_limits_for_a_device_are_what_it_builds():
    context = trivium.create_context(devices=["onnxruntime", "openvino:cpu"])
    listed = context.op_support_limits("openvino")["div"]["a"]["data_types"]
    assert "float32" in listed and "int64" not in listed
    assert "int64" in context.op_support_limits()["div"]["a"]["data_types"]
    builder = trivium.create_context(devices=["openvino:cpu"]).create_graph_builder()
    with pytest.raises(trivium.UnsupportedError, match="div_1"):
        builder.build({"y": builder.input("a", [2, 2], "int64") / builder.input("b", [2, 2], "int64")})
    with pytest.raises(trivium.DeviceError, match="npu"):
        context.op_support_limits("npu")


def test_the_gpu_tells_its_limits_before_any_model(on_gpu):
    limits = on_gpu.op_support_limits("gpu")
    assert on_gpu.accelerated
    assert limits["conv2d"]["filter"] == {
        "data_types": ["float32", "float16"],
        "rank_range": {"min": 4, "max": 4},
    }
    assert limits["max_tensor_byte_length"] >= 2**27
