"""Models load as they come, and compute what they did."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.graph.building import CONTROL_FLOW, FUNCTIONS, assert_same, floats, op_types, parse, run
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError, ModelError
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load, promote
from trivium.graph.operators import is_random
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold


def sorted_control_flow():
    proto = parse(CONTROL_FLOW)
    proto.graph.node.reverse()
    return proto


@pytest.mark.parametrize("text", [CONTROL_FLOW, FUNCTIONS])
def test_a_model_proto_is_neither_changed_nor_kept(text):
    proto = parse(text)
    before = proto.SerializeToString()
    model = load(proto)
    assert proto.SerializeToString() == before
    exported = to_proto(model)
    for node in proto.graph.node:
        for attribute in node.attribute:
            attribute.Clear()
    assert to_proto(model) == exported


def test_unnamed_and_duplicate_nodes_get_unique_names():
    text = """g (float[2] x) => (float[2] y) {
        a = Relu(x)  [same] b = Neg(a)  [same] c = Abs(b)  [relu_0] y = Exp(c) }"""
    assert list(load(parse(text)).by_name) == ["relu_0_1", "same", "abs_2", "relu_0"]


@pytest.mark.parametrize("condition", [True, False])
def test_nested_bodies_capture_and_are_sorted_after_what_they_capture(condition):
    model = load(parse(CONTROL_FLOW))
    assert op_types(model) == ["Abs", "Loop"]
    assert set(model.operations[1].captures) == {"c", "late"}
    assert_same(model, sorted_control_flow(), x=floats(2), c=np.array(condition), n=np.array(3))


def test_a_body_may_shadow_a_name_and_return_an_outer_value():
    text = """g (float[2] x, bool c) => (float[2] y, float[2] t) {
        t = Neg(x)
        y = If(c) <then_branch = a () => (float[2] t) { t = Abs(x) }, else_branch = b () => (float[2] t) {}>
    }"""
    model, x = load(parse(text)), np.array([1, -2], np.float32)
    np.testing.assert_array_equal(run(model, x=x, c=np.array(True)), [abs(x), -x])
    np.testing.assert_array_equal(run(model, x=x, c=np.array(False)), [-x, -x])


def test_large_weights_leave_bodies():
    proto = parse("""g (float[2048] x, bool c) => (float[2048] y) { y = If(c) <
        then_branch = a () => (float[2048] r) { r = Add(x, w) },
        else_branch = b () => (float[2048] r) { r = Mul(x, w) }> }""")
    for seed, attribute in enumerate(proto.graph.node[0].attribute):
        attribute.g.initializer.append(numpy_helper.from_array(floats(2048, seed=seed), "w"))
    model = load(proto)
    assert model.weight_bytes == 2 * 8192
    for condition in (True, False):
        assert_same(model, proto, x=floats(2048, seed=5), c=np.array(condition))


def test_scan_and_sequences_are_typed():
    proto = parse("""g (float[3, 2] x, float[2] s) => (float[2] total, float[3, 2] steps, seq(float) rows) {
        total, steps = Scan(s, x) <num_scan_inputs = 1,
            body = b (float[2] a, float[2] e) => (float[2] n, float[2] o) { n = Add(a, e)  o = Mul(n, s) }>
        rows = SplitToSequence(x)
        maybe = Optional(rows)
    }""")
    model = load(proto)
    assert [str(model.types[name]) for name in ("steps", "rows", "maybe")] == [
        "float32[3, 2]",
        "sequence",
        "optional",
    ]
    assert_same(fold(model), proto, x=floats(3, 2), s=floats(2))


def test_functions_are_inlined_with_their_attributes_and_defaults():
    model = load(parse(FUNCTIONS))
    assert op_types(model) == ["LeakyRelu", "Clip"] * 3
    assert len(model.by_name) == 6
    np.testing.assert_array_equal(run(model, x=np.array([-16, 3], np.float32))[0], [-1, 3])


def test_overridable_initialisers_are_constants_until_promoted():
    proto = parse(
        "g (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }", shape=np.array([2, 3])
    )
    model = load(proto)
    assert (model.inputs, model.overridable, model.types["y"].shape) == (("x",), ("shape",), (2, 3))
    assert_same(fold(promote(model, ["shape"])), proto, x=floats(6), shape=np.array([3, 2]))
    with pytest.raises(DataError, match="override"):
        promote(fold(model), ["shape"])


def test_outputs_may_be_inputs_or_initialisers_or_empty():
    text = "g (float[2] x) => (float[2] x, float[3] w, float[0, 2] y) { y = Add(x, nothing) }"
    proto = parse(text, w=floats(3), nothing=floats(0, 2))
    assert_same(fold(load(proto)), proto, x=floats(2))


def test_stale_shapes_do_not_poison_inference():
    proto = parse("g (float[2, 3] x) => (float[7] y) <float[1, 1] a> { a = Relu(x)  y = Neg(a) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model = load(proto)
    assert (model.types["y"].shape, model.declared["y"].shape) == ((None, 3), (7,))
    assert fold(model, {"x": (5, 3)}).types["y"].shape == (5, 3)


def test_a_shape_that_onnx_rejects_and_engines_take_is_left_to_them():
    text = "g (float[1, 64] x) => (y) <int64 step = {4}, int64 size = {16}> { y = STFT(x, step, , size) }"
    assert str(fold(load(parse(text))).types["y"]) == "float32[...]"


def test_metadata_is_kept():
    proto = parse("net (float x) => (float y) { y = Relu(x) }")
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 3, "about"
    helper.set_model_props(proto, {"rate": "22050"})
    metadata = fold(load(proto)).metadata
    assert (metadata.producer_name, metadata.graph_name, metadata.version) == ("maker", "net", 3)
    assert (metadata.description, metadata.custom) == ("about", {"rate": "22050"})


@pytest.mark.parametrize("code", sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING}))
def test_every_element_type_survives(code):
    array = np.array([1, 1, 2, 1, 4]).astype(helper.tensor_dtype_to_np_dtype(code))
    model = load(to_proto(load(parse("g () => (w) {}", w=array))))
    assert (model.constants["w"].dtype, model.constants["w"].tobytes()) == (array.dtype, array.tobytes())
    assert not model.constants["w"].flags.writeable


def test_strings_and_every_kind_of_constant_node():
    proto = parse("""g (string[1] x) => (string[3] y, int64 a, int64[2] b, float[1] c, string d) {
        s = Constant <value_strings = ["é", "bc"]> ()
        a = Constant <value_int = 4> ()  b = Constant <value_ints = [1, 2]> ()
        c = Constant <value_floats = [0.5]> ()  d = Constant <value_string = "d"> ()
        y = Concat <axis = 0> (x, s) }""")
    assert_same(fold(load(proto)), proto, x=np.array(["a"], object))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initialisers_become_dense(indices):
    proto = parse("g () => (float[2, 3] w) {}")
    values = numpy_helper.from_array(np.array([7, 8], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    np.testing.assert_array_equal(load(proto).constants["w"], [[0, 7, 0], [0, 0, 8]])


def test_the_newest_opset_is_lowered_wherever_nothing_changes():
    text = "g (float[2, 2] x) => (float[2, 2] y) { [plain] a = Gemm(x, x)  y = %s(a) }"
    assert run(load(parse(text % "Relu", opset=29)), x=np.eye(2, dtype=np.float32))[0].trace() == 2
    newer = load(parse(text % "Log1p", opset=29))
    assert (newer.opsets[""], extract(newer, ["plain"]).opsets[""]) == (29, 28)
    batched = "g (float[3, 2, 2] x, float[2, 2] w) => (float[3, 2, 2] y) { y = Gemm(x, w) }"
    assert load(parse(batched, opset=29)).opsets[""] == 29


@pytest.mark.parametrize("opset", [1, 4, 6])
def test_old_opsets_are_converted(opset):
    text = """g (float[2, 300, 4] x, float[300] w) => (float[2, 300, 4] y) {
        [add] a = Add <broadcast = 1, axis = 1> (x, w)  [relu] y = Relu(a) }"""
    w, x = floats(300), floats(2, 300, 4)
    model = fold(load(parse(text, opset=opset, ir_version=3, w=w)))
    assert model.opsets[""] == 7 and {"add", "relu"} <= model.by_name.keys()
    np.testing.assert_array_equal(run(model, x=x)[0], np.maximum(x + w[:, None], 0))


@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.BiasGelu(x, v)",
        "y, , , z = com.microsoft.SkipLayerNormalization(x, x, v, v)",
        "y = com.microsoft.FusedMatMul <transB = 1> (x, w)",
        "t = Transpose(w)  y = com.microsoft.Attention <num_heads = 2> (x, t, b)",
        "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)",
        "y = SimplifiedLayerNormalization(x, v)",
        "y = LayerNormalization(x, v)",
        "y = GreaterOrEqual(x, v)",
        "y = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (x)",
    ],
)
def test_operators_that_onnx_cannot_infer_are_typed(node):
    proto = parse(f"g (float[2, 3, 4] x) => (y) {{ {node} }}", 15, v=floats(4), w=floats(12, 4), b=floats(12))
    model = load(proto)
    assert model.types["y"].is_static
    assert_same(model, proto, x=floats(2, 3, 4))


def test_types_pass_an_unknown_operator_where_anything_tells_them():
    text = """g (float[2] x) => (float[2] y) <int32[9] a> {
        a = local.Odd(x)  b = local.Odd(a)  c = Shape(b)  d = Mul(b, x)  y = Cast <to = 1> (b) }"""
    types = fold(load(parse(text))).types | load(parse(text)).types
    assert [str(types[name]) for name in "abcdy"] == [
        "int32[...]",
        "?[...]",
        "int64[...]",
        *["float32[...]"] * 2,
    ]


def test_custom_operators_are_typed_by_their_own_rule():
    proto = parse("g (float[n] x) => (y) { y = trivium.custom.Repeat <times = 3> (x) }")

    def infer(x, times):
        return [((x[0][0] * times,), "int32")]

    model = load(proto, [CustomOperator("Repeat", function=np.repeat, infer=infer)])
    assert str(model.types["y"]) == "int32[...]"
    assert str(fold(model, {"x": (2,)}).types["y"]) == "int32[6]"
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    with pytest.raises(ModelError, match="infer function failed"):
        load(proto, [CustomOperator("Repeat", function=np.repeat, infer=lambda x: [])])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("y = RandomNormalLike(x)", True),
        ("y = Dropout(x)", False),
        ("off = Constant <value = bool {0}> ()  y = Dropout(x, , off)", False),
        ("on = Constant <value = bool {1}> ()  y = Dropout(x, , on)", True),
        ("y = Dropout(x, , c)", True),
    ],
)
def test_randomness_is_seen_also_inside_bodies(node, expected):
    branch = f"b () => (float[2] y) {{ {node} }}"
    for body in (node, f"y = If(c) <then_branch = {branch}, else_branch = {branch}>"):
        model = load(parse(f"g (float[2] x, bool c) => (float[2] y) {{ {body} }}"))
        assert is_random(model.operations[0], model) == expected
