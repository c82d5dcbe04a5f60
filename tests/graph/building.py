"""Small models written as text, and onnxruntime as the judge of what they compute."""

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import onnxruntime

from trivium.graph.model import Model
from trivium.graph.onnx.export import to_proto


def parse(text, opset=21, ir_version=10, **weights):
    """A ModelProto from ONNX's text format, with arrays as further initialisers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1, "trivium.custom": 1'
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return proto


def run(model, **feeds):
    proto = to_proto(model) if isinstance(model, Model) else model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def assert_same(model, expected, tolerance=0.0, **feeds):
    """Both give the same outputs, and whatever `model` claims of their types is true."""
    for name, ours, theirs in zip(model.outputs, run(model, **feeds), run(expected, **feeds), strict=True):
        if tolerance:
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
        assert_describes(model.types[name], theirs)


def assert_describes(type, array):
    if type.container is None:
        assert type.dtype == array.dtype
    if type.shape is not None:
        assert len(type.shape) == array.ndim
        assert all(a == b for a, b in zip(type.shape, array.shape, strict=True) if isinstance(a, int)), type


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def op_types(model):
    return [operation.op_type for operation in model.operations]


CONTROL_FLOW = """
g (float[2] x, bool c, int64 n) => (float[2] y, float[?, 2] all) {
    y, all = Loop(n, , x) <body = body (int64 i, bool go, float[2] t) => (bool on, float[2] u, float[2] v) {
        on = Identity(go)
        u = If(c) <
            then_branch = a () => (float[2] r) { k = Constant <value_float = 2.0> ()  r = Mul(t, k) },
            else_branch = b () => (float[2] r) { r = Add(t, late) }>
        v = Neg(u)
    }>
    late = Abs(x)
}"""

FUNCTIONS = """
g (float[2] x) => (float[2] y) {
    a = local.Twice <alpha = 0.5> (x)
    y = local.Leaky(a)
}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <alpha> (p) => (q) { a = local.Leaky <alpha: float = @alpha> (p)
    q = local.Leaky <alpha: float = @alpha> (a) }
<domain: "local", opset_import: ["": 21]>
Leaky <alpha: float = 0.25> (p, low) => (q) { a = LeakyRelu <alpha: float = @alpha> (p)  q = Clip(a, low) }
"""

HEADS = """
g (float[batch, length, 8] x) => (float[?, ?, ?, ?] y)
<int64 zero = {0}, int64 one = {1}, int64[1] axes = {0}, int64[2] heads = {2, 4}> {
    shape = Shape(x)
    b = Gather(shape, zero)
    l = Gather(shape, one)
    b1 = Unsqueeze(b, axes)
    l1 = Unsqueeze(l, axes)
    target = Concat <axis = 0> (b1, l1, heads)
    [split] split = Reshape(x, target)
    positions = Range(zero, l, one)
    scale = ReduceSum <keepdims = 0> (positions)
    factor = Cast <to = 1> (scale)
    [scale] y = Mul(split, factor)
}"""
