"""The reference: what it supports, unusual types, and that optimisation sees the weights."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from tests.providers.running import REFERENCE, find, normal, parse, prepare, refusals
from trivium.graph.errors import DeviceError
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load
from trivium.mobilenet import mobilenet_v2
from trivium.providers.interface import Settings
from trivium.providers.onnxruntime.options import session_options
from trivium.providers.onnxruntime.session import open_session


@pytest.mark.parametrize(
    ("text", "opset", "refused"),
    [
        ("(float16[2] x) => (y) { y = Erf(x) }", 20, []),
        ("(float[2] x) => (y) { y = Mish(x) }", 20, []),
        ("(float[2] x) => (float[2] y) { y = ai.onnx.ml.Binarizer(x) }", 20, []),
        ("(double[1, 1, 2] x, float[1, 1, 2] z) => (a, b) { a = Conv(x, x) b = Relu(z) }", 20, ["Conv"]),
        ("(float[2, 2] x) => (y) { a = Gemm(x, x) y = Log1p(a) }", 29, ["Log1p"]),
        (
            """(bool c, double[1, 1, 2] x) => (y) { y = If(c) <
                then_branch = t () => (double[1, 1, 1] a) { a = Conv(x, x) },
                else_branch = e () => (double[1, 1, 1] b) { b = ReduceMax(x) }> }""",
            20,
            ["If"],
        ),
    ],
)
def test_support_goes_by_real_types(text, opset, refused):
    assert list(refusals(REFERENCE, parse(text, opset))) == refused


@pytest.mark.parametrize(("name", "code"), [("bfloat16", 16), ("float8_e4m3fn", 17), ("int4", 22)])
def test_types_that_numpy_lacks_pass_in_out_and_as_weights(name, code):
    dtype, values = getattr(ml_dtypes, name), np.arange(2001, dtype=np.float32) % 7 - 3
    kind = onnx.TensorProto.DataType.Name(code).lower()
    text = f"""({kind}[n] x, float[n] z) => (a, b, c) {{
        a = Cast<to = 1>(x) b = Cast<to = {code}>(z) c = Cast<to = 1>(w) }}"""
    a, b, c = prepare(REFERENCE, parse(text, 24, w=values.astype(dtype)))(values.astype(dtype), values)
    assert b.dtype == dtype and b.flags.writeable
    assert all(np.array_equal(x.astype(np.float32), values) for x in (a, b, c))


def test_strings_and_sequences_pass_through():
    model = parse(
        "(string[2] s, float[2] x) => (t, q) { t = StringConcat(s, s) q = SequenceConstruct(x, x) }"
    )
    text, sequence = prepare(REFERENCE, model)(np.array(["a", "é"], object), normal(2))
    assert text.tolist() == ["aa", "éé"] and isinstance(sequence, list) and len(sequence) == 2


def test_bfloat16_passes_beside_strings_and_sequences():
    nodes = "t = Identity(s) i = Identity(h) q = SequenceConstruct(x)"
    model = parse(f"(string[1] s, bfloat16[2] h, float[2] x) => (t, i, q) {{ {nodes} }}")
    half = normal(2).astype(ml_dtypes.bfloat16)
    text, same, sequence = prepare(REFERENCE, model)(np.array(["a"], object), half, normal(2))
    assert (text.tolist(), same.dtype, same.tobytes(), len(sequence)) == (
        ["a"],
        half.dtype,
        half.tobytes(),
        1,
    )


def test_the_optimised_graph_is_that_of_a_plain_session(tmp_path):
    model, (device, _) = load(mobilenet_v2(size=32, width=0.5)), find(REFERENCE)
    ours, plain = session_options(device, Settings()), session_options(device, Settings())
    ours.optimized_model_filepath, plain.optimized_model_filepath = str(tmp_path / "a"), str(tmp_path / "b")
    open_session(model, ours)
    onnxruntime.InferenceSession(to_proto(model).SerializeToString(), plain, ["CPUExecutionProvider"])
    first, second = (
        [(node.domain, node.op_type) for node in onnx.load(tmp_path / name).graph.node] for name in "ab"
    )
    assert sorted(first) == sorted(second) and len(first) < len(model.operations)


def test_lack_of_memory_is_a_device_error():
    run = prepare(REFERENCE, parse("(int64[2] s) => (y) { y = ConstantOfShape(s) }"))
    with pytest.raises(DeviceError, match="memory"):
        run(np.array([2**28, 2**28]))


@pytest.mark.parametrize("inside", [False, True])
def test_a_last_input_with_an_empty_name_is_left_out(inside):
    body = 'y = LayerNormalization(x, s, "")'
    if inside:
        body = f"""y = If(c) <then_branch = t () => (float[3, 4] a) {{ a {body[1:]} }},
            else_branch = e () => (float[3, 4] b) {{ b = Neg(x) }}>"""
    model = parse(f"(float[3, 4] x, bool c) => (y) {{ {body} }}", s=np.ones(4, np.float32))
    (y,) = prepare(REFERENCE, model)(normal(3, 4), np.array(True))
    np.testing.assert_allclose(y.std(axis=1), 1, rtol=1e-3)
