"""What is not a valid model gets a ModelError that names the cause."""

import io
import pickle
import zipfile

import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.graph.building import floats, op_types, parse
from trivium.graph import limits
from trivium.graph.errors import ModelError
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold


def checkpoint():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return file.getvalue()


def valid(count):
    return parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }", w=floats(count)).SerializeToString()


FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML page": b"\n<!DOCTYPE html><html><body>404</body></html>",
    "is a PyTorch checkpoint": checkpoint(),
    "pickle": pickle.dumps({"weight": 1}, 2),
    "safetensors": (7).to_bytes(8, "little") + b'{"a":1}',
    "GGUF": b"GGUF\3\0\0\0",
    "starts with b'Entry not found'": b"Entry not found",
}


@pytest.mark.parametrize("cause", FILES)
def test_other_kinds_of_file(tmp_path, cause):
    (tmp_path / "model.onnx").write_bytes(FILES[cause])
    for source in (tmp_path / "model.onnx", FILES[cause]):
        with pytest.raises(ModelError, match=cause):
            load(source)


@pytest.mark.parametrize("count", [100, 2**19])
def test_truncated(count):
    data = valid(count)
    for length in (2, 10, len(data) * 3 // 4, len(data) - 1):
        with pytest.raises(ModelError, match="truncated"):
            load(data[:length])


def test_what_is_no_file(tmp_path):
    (tmp_path / "inside.onnx").touch()
    for source, cause in [
        (tmp_path / "absent.onnx", "does not exist"),
        (tmp_path, r"is a folder.*inside\.onnx"),
        ("a\0b", "cannot be read"),
        ("https://example.invalid/m.onnx", "web address"),
        (3, "from a int"),
    ]:
        with pytest.raises(ModelError, match=cause):
            load(source)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Neg(a)  [p] a = Add(x, b)  [q] b = Relu(a)", "cycle: 'q' -> 'p' -> 'q'"),
        ("y = Add(x, ghost)", "'ghost', which is undefined"),
        ("a = Relu(x)", "output 'y' is undefined"),
        ("y = Relu(x)  y = Neg(x)", "'y' is written twice"),
        ("x = Relu(y)  y = Neg(x)", "'x' is written twice"),
        ("y = Frobnicate(x)", "unknown operator 'Frobnicate'"),
        ("y = Swish(x)", "later opset"),
        ("y = Add(x)", "input size 1"),
        ("y = Shape()", "input size 0"),
        ("y = Relu <slope = 1> (x)", "slope"),
        ("y = Concat(x, x)", "axis"),
        ("y = Softmax <axis = 1.5> (x)", "axis"),
        ("i = Cast <to = 7> (x)  y = Add(x, i)", r"float32\[2\], int64\[2\]"),
        ("y = If(c) <then_branch = b () => (float r) { r = Neg(x) }>", "else_branch"),
        (
            "y = If(c) <then_branch = %s, else_branch = %s>" % (("b () => (float r) { r = Odd(x) }",) * 2),
            "Odd",
        ),
        (
            "y = If(c) <then_branch = %s, else_branch = %s>" % (("b () => (float r) { r = Neg(z) }",) * 2),
            "'z'",
        ),
    ],
)
def test_invalid_graphs(nodes, cause):
    with pytest.raises(ModelError, match=cause):
        load(parse(f"g (float[2] x, bool c) => (float[2] y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [3], "raw_data": bytes(8)},
        {"dims": [3], "float_data": [1.0]},
        {"dims": [2**40, 2**40]},
        {"dims": [-1], "raw_data": bytes(8)},
        {"dims": [2**40], "data_type": TensorProto.INT4, "int32_data": [1]},
        {"dims": [1], "data_type": 99},
    ],
)
def test_data_that_disagrees_with_its_type(fields):
    proto = parse("g () => (w) {}")
    proto.graph.initializer.add(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})
    with pytest.raises(ModelError, match="tensor 'w'"):
        load(proto)


def test_an_opset_from_the_future():
    with pytest.raises(ModelError, match="opset 99"):
        load(parse("g (float x) => (float y) { y = Relu(x) }", opset=99))


def chain(depth, calls):
    text = "g (float x) => (float y) { y = local.F0(x) }"
    for level in range(depth):
        callee = f"local.F{level + 1}" if level + 1 < depth else "Neg"
        nodes = " ".join(f"v{index + 1} = {callee}(v{index})" for index in range(calls))
        text += (
            f'<domain: "local", opset_import: ["": 21, "local": 1]> F{level} (v0) => (v{calls}) {{ {nodes} }}'
        )
    return text


def test_limits_on_functions():
    assert len(load(parse(chain(4, 3))).operations) == 81
    for text, cause in [
        (chain(12, 10), "expand to 1,000,000,000,000 nodes"),
        (chain(2000, 1), "deep"),
        (chain(2, 1).replace("Neg", "local.F0"), "calls itself"),
    ]:
        with pytest.raises(ModelError, match=cause):
            load(parse(text))


def test_limits_on_nodes_and_nesting(monkeypatch):
    nodes = "y = Neg(x)"
    for _ in range(limits.NESTING + 1):
        nodes = (
            f"y = If(c) <then_branch = a () => (y) {{ {nodes} }}, else_branch = b () => (y) {{ y = Abs(x) }}>"
        )
    with pytest.raises(ModelError, match="deep"):
        load(parse(f"g (float x, bool c) => (float y) {{ {nodes} }}"))
    monkeypatch.setattr(limits, "NODES", 1)
    with pytest.raises(ModelError, match="more than 1 nodes"):
        load(parse("g (float x) => (float y) { a = Neg(x)  y = Neg(a) }"))


@pytest.mark.parametrize(
    "nodes",
    [
        "big = ConstantOfShape(square)",
        "big = Expand(one, square)",
        "big = Range(one, far, one)",
        "a = ConstantOfShape(column)  b = Transpose(a)  big = MatMul(a, b)",
        "a = ConstantOfShape(column)  s = Shape(a)  t = Max(s, square)  big = Expand(a, t)",
    ],
)
def test_a_tiny_file_cannot_ask_for_a_huge_constant(nodes):
    text = f"""g (float x) => (y)
        <int64[2] square = {{9000000, 9000000}}, int64[2] column = {{9000000, 1}},
         float one = {{1}}, float far = {{1e12}}>
        {{ {nodes}  y = Add(x, big) }}"""
    with pytest.raises(ModelError, match="over the limit"):
        fold(load(parse(text)))


def test_many_large_constants_add_up():
    nodes = " ".join(f"{name} = ConstantOfShape(s)" for name in "abc")
    with pytest.raises(ModelError, match="over the limit"):
        fold(load(parse(f"g () => (y) <int64[1] s = {{250000000}}> {{ {nodes}  y = Sum(a, b, c) }}")))


def test_a_huge_constant_that_only_lends_its_shape_is_fine():
    text = "g () => (y) <int64[2] s = {9000000, 9000000}> { big = ConstantOfShape(s)  y = Shape(big) }"
    assert op_types(fold(load(parse(text)))) == []


def test_a_huge_sparse_tensor():
    proto = parse("g () => (w) {}")
    values, indices = numpy_helper.from_array(floats(1), "w"), helper.make_tensor("", 7, [1], [0])
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**40]))
    with pytest.raises(ModelError, match="over the limit"):
        load(proto)
