"""In 16 bits, no device gets a step, or what leads to one, while the value still has all its bits."""

import numpy as np
import pytest

import trivium
from tests.graphs import normal, parse
from trivium.graph.onnx.load import load
from trivium.graph.passes.sensitivity import ahead_of_steps

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NPU = "openvino:npu"
CONSTANTS = {"w": np.eye(8, dtype=np.float32), "one": np.float32(1), "third": np.float32(1 / 3)}


def model_of(body):
    return parse(f"g (float[8, 8] x, int64[8, 8] mask) => (y) {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("a = Tanh(x) f = Floor(a) y = MatMul(f, w)", "a f"),
        ("a = Neg(x) c = Greater(a, one) y = Where(c, x, one)", "a c"),
        ("y = ArgMax(x)", "y"),
        ("m = MatMul(x, w) a = Max(m, x) y = Cast<to = 6>(a)", "a y"),
        ("m = Cast<to = 1>(mask) a = Mul(m, third) y = Ceil(a)", "m a y"),
        ("m = Cast<to = 1>(mask) y = Mod<fmod = 1>(m, one)", "m y"),
        ("m = MatMul(x, w) a = Add(m, x) y = Greater(a, third)", ""),
        ("m = Cast<to = 1>(mask) a = Sub(one, m) c = Cast<to = 9>(a) y = Where(c, x, one)", ""),
        ("s = Shape(x) f = Cast<to = 1>(s) a = Mul(f, third) y = Floor(a)", ""),
        ("h = Cast<to = 10>(x) y = Floor(h)", ""),
    ],
)
def test_masks_shapes_and_what_is_rounded_already_are_free(body, kept):
    assert ahead_of_steps(load(model_of(body))).keys() == {f"{name}_op" for name in kept.split()}


def on_npu(body):
    model = parse(f"g (float[8, 8] x) => (y) {{ {body} }}", **CONSTANTS)
    # Float16 holds these, so they show nothing.
    sample = {"x": np.rint(normal(8, 8, scale=3)) + 0.5}
    return trivium.compile(model, samples=[sample], prefer=NPU, emulate=True, budget=0)


def test_an_npu_gets_the_layer_and_not_the_step_ahead_of_it():
    graph = on_npu("a = Abs(x) f = Floor(a) y = MatMul(f, w)")
    assert [name for name, device in graph.plan.placement.items() if device.id == NPU] == ["y_op"]
    assert (graph.run({"x": np.full((8, 8), 1.9999, np.float32)})["y"] == 1).all()


@pytest.mark.parametrize("placement", [{"devices": [NPU]}, {"pin": {"*": NPU}}])
def test_a_caller_who_insists_on_the_npu_is_obeyed_and_warned(placement, cache_dir, tmp_path):
    model = parse("g (float[8, 8] x) => (y) { a = Abs(x) f = Floor(a) y = MatMul(f, w) }", **CONSTANTS)
    feed, path = {"x": np.full((8, 8), 2.5, np.float32)}, tmp_path / "plan.json"
    for options in (placement, placement, {"plan": path}):
        with pytest.warns(RuntimeWarning, match="other side of a step of Floor 'f_op'"):
            graph = trivium.compile(model, samples=[feed], emulate=True, budget=0, **options)
        assert graph.devices == ["npu"] and (graph.run(feed)["y"] == 2).all()
        graph.save_plan(path)


def test_a_comparison_in_the_form_of_a_continuous_operator_splits_nothing():
    graph = on_npu("a = Selu(x) y = MatMul(a, w)")
    assert [each.device.id for each in graph.plan.subgraphs] == [NPU]


def test_a_lowered_plan_keeps_the_step_in_full_precision(made_up):
    made_up(precisions=("f32", "bf16")).seconds = lambda op, precision: (
        (op.op_type == "MatMul") * (0.02 if precision == "f32" else 0.002)
    )
    model = parse("g (float[128, 256] x) => (y) { f = Floor(x) y = MatMul(f, w) }", w=normal(256, 256))
    graph = trivium.compile(model, devices=["madeup"], tolerance=1e-2)
    assert [each.operations for each in graph.plan.subgraphs if each.settings.precision] == [("y_op",)]
