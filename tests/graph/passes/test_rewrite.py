"""Every form computes what the operation that it replaces does."""

import numpy as np
import pytest

from tests.graph.building import assert_same, floats, op_types, parse
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.graph.passes.rewrite import apply, equivalent_forms


def check(node, names, opset=21, tolerance=1e-5, outputs="y", **weights):
    proto = parse(f"g (float[1, 4, 3, 12] x) => ({outputs}) {{ [it] {outputs} = {node} }}", opset, **weights)
    model = fold(load(proto))
    forms = equivalent_forms(model, model.by_name["it"])
    assert [form.name for form in forms] == names.split()
    for form in forms:
        rewritten = apply(model, {"it": form})
        assert list(rewritten.by_name) == [f"it/{index}" for index in range(len(form.operations))]
        assert rewritten.origins == dict.fromkeys(rewritten.by_name, "it")
        assert all(type.is_static for type in rewritten.types.values())
        assert_same(rewritten, proto, tolerance, x=floats(1, 4, 3, 12) * np.float32([1, 3, 60] * 4))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap", "constant"])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [2, 0, 0, 3], [0, 11, 1, 11], [0, 0, 0, 0]])
def test_pads(mode, pads):
    names = "concat" if mode == "constant" else "slices gather"
    if not any(pads):
        names = "slices gather concat" if mode == "constant" else names
    weights = {"pads": np.array(pads), "fill": np.array(2, np.float32), "axes": np.array([2, -1])}
    check(f'Pad <mode = "{mode}"> (x, pads, fill, axes)', names, tolerance=0, **weights)


@pytest.mark.parametrize(
    ("node", "names", "opset"),
    [
        ('Pad <mode = "reflect", pads = [0, 0, 1, 9, 0, 0, 2, 1]> (x)', "slices gather", 9),
        ("Sum(x, v, x)", "pairs", 21),
        ("Sum(x)", "pairs", 21),
        ("Mean(x, v, x)", "pairs", 21),
        ("Max(x, v, x)", "pairs", 21),
        ("Min(x, v)", "", 21),
        ("Gelu(x)", "arithmetic function", 21),
        ('Gelu <approximate = "tanh"> (x)', "arithmetic function", 21),
        ("Mish(x)", "arithmetic function", 21),
        ("Softplus(x)", "arithmetic", 21),
        ("HardSwish(x)", "arithmetic function", 21),
        ("HardSigmoid <alpha = 0.3> (x)", "arithmetic", 10),
        ("Elu(x)", "function", 21),
        ("Softmax <axis = 1> (x)", "function", 13),
        ("ReduceLogSumExp(x)", "", 21),
        ("Neg(x)", "arithmetic", 21),
        ("Reciprocal(x)", "arithmetic", 21),
        ("LayerNormalization(x, v, v)", "arithmetic", 17),
        ("SimplifiedLayerNormalization(x, v)", "arithmetic", 21),
        ("GlobalAveragePool(x)", "reduce", 11),
        ("GlobalMaxPool(x)", "reduce", 21),
        ("Flatten(x)", "reshape", 21),
        ("Tile(x, repeats)", "concat", 21),
        ("DepthToSpace <blocksize = 2> (x)", "transpose", 21),
        ("Dropout(x)", "identity", 21),
        ("Concat <axis = 2> (empty, x)", "nonempty", 21),
        ("Concat <axis = -2> (x, empty, x)", "nonempty", 21),
        ("Concat <axis = 2> (x, x)", "", 21),
        ("com.microsoft.FastGelu(x, v)", "arithmetic", 21),
        ("com.microsoft.BiasGelu(x, v)", "arithmetic", 21),
        ("com.microsoft.QuickGelu(x)", "arithmetic", 21),
    ],
)
def test_forms(node, names, opset):
    check(node, names, opset, v=floats(12), repeats=np.array([2, 1, 1, 3]), empty=floats(1, 4, 0, 12))


def test_several_outputs():
    check("Split <axis = -1> (x, sizes)", "slices", outputs="y, z", sizes=np.array([5, 7]))


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ("2, 4", "y = Gemm <transB = 1, alpha = 2.0, beta = 0.5> (x, w, v)"),
        ("1, 4, 4", "y, , , z = com.microsoft.SkipLayerNormalization(x, x, v, v, v)"),
        ("1, 4, 4", "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, v, v)"),
    ],
)
def test_forms_with_weights(shape, node):
    proto = parse(f"g (float[{shape}] x) => (y) {{ [it] {node} }}", w=floats(4, 4), v=floats(4))
    model = fold(load(proto))
    (form,) = equivalent_forms(model, model.by_name["it"])
    assert_same(apply(model, {"it": form}), proto, 1e-5, x=floats(*model.types["x"].sizes))


@pytest.mark.parametrize(
    "node",
    [
        'y = Pad <mode = "reflect"> (x, given)',
        'y = Pad <mode = "reflect"> (open, one)',
        'y = Pad <mode = "reflect"> (x, long)',
        'y = Pad <mode = "edge"> (x, negative)',
        "y = Bernoulli(x)",
        "a, y = Dropout(x)",
    ],
)
def test_no_form_where_it_might_differ(node):
    text = f"""g (float[3] x, float[n] open, int64[2] given) => (y)
        <int64[2] one = {{1, 1}}, int64[2] long = {{3, 0}}, int64[2] negative = {{-1, 1}}> {{ {node} }}"""
    model = fold(load(parse(text)))
    assert equivalent_forms(model, model.operations[0]) == []


def test_rewrites_compose_and_avoid_names_in_use():
    proto = parse('g (float[4] x) => (y) { [a] t = Mish(x)  ["a/0"] y = Sum(t, x, t) }')
    model = fold(load(proto))
    model = apply(model, {each.name: equivalent_forms(model, each)[-1] for each in model.operations})
    assert op_types(model) == ["Softplus", "Tanh", "Mul", "Add", "Add"]
    first = model.operations[0]
    model = apply(model, {first.name: equivalent_forms(model, first)[0]})
    assert len(model.by_name) == len(model.operations)
    assert set(model.origins.values()) == {"a", "a/0"}
    assert_same(model, proto, 1e-5, x=floats(4))
