"""Lower precision is opt-in, goes where it gains most for the least error, and keeps a margin."""

import math

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron
from tests.inspecting import outcomes
from trivium.tuner.verify.accuracy import error

MODEL, INPUTS = perceptron(), {"x": normal(128, 256, seed=9)}


@pytest.fixture
def gpu(made_up):
    provider = made_up(precisions=("f32", "bf16"))
    provider.seconds = lambda op, precision: (
        (op.op_type == "MatMul") * (0.02 if precision == "f32" else 0.002)
    )
    provider.noise = {f"matmul{index}_op": 2e-4 for index in range(4)}
    return provider


def lowered(graph):
    return {
        name for each in graph.plan.subgraphs if each.settings.precision == "bf16" for name in each.operations
    }


def test_by_default_precision_is_kept_and_explain_says_what_loosening_buys(gpu):
    gpu.noise["y_op"] = 2e-3
    graph = trivium.compile(MODEL, devices=["madeup"])
    assert not lowered(graph)
    assert "tolerance=0.01 would admit madeup:0 in bf16" in " ".join(graph.explain().split())


def test_a_loose_tolerance_lowers_everything_that_it_covers(gpu):
    graph = trivium.compile(MODEL, devices=["madeup"], tolerance=1e-2)
    assert lowered(graph) == graph.plan.placement.keys()
    assert_right(graph, MODEL, INPUTS, 1e-2)


@pytest.mark.parametrize("noise", [0.2, 8e-3])
def test_a_sensitive_region_keeps_full_precision_even_within_the_margin(gpu, noise):
    gpu.noise["matmul3_op"] = 2 * noise
    graph = trivium.compile(MODEL, devices=["madeup"], tolerance=1e-2)
    assert {name for name in lowered(graph) if name.startswith("matmul")} == {
        f"matmul{i}_op" for i in range(3)
    }
    assert_right(graph, MODEL, INPUTS, 5e-3)


def test_a_model_that_must_be_exact_is_not_lowered(made_up):
    made_up(precisions=("f32", "bf16")).noise = {"y_op": 1e-4}
    model = parse(
        """g (float[1024, 1024] x) => (float[1024, 1024] y) {
            q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  y = Tanh(d)
        }""",
        step=np.float32(0.1),
    )
    graph = trivium.compile(model, devices=["onnxruntime", "madeup"], tolerance=5e-3)
    assert outcomes(graph)["madeup:0 in bf16"] == "needs tolerance=0.01"


def test_a_half_precision_device_is_used_only_when_asked_for(made_up):
    made_up("exact").seconds = lambda operation, precision: 0.005
    made_up("half", "npu", precisions=("f16",)).noise = {"y_op": 1e-3}
    both = ["exact", "half"]
    assert trivium.compile(MODEL, devices=both).devices == ["gpu"]
    assert trivium.compile(MODEL, devices=both, tolerance=1e-2).devices == ["npu"]
    assert trivium.compile(MODEL, devices=both, prefer="npu", budget=0).devices == ["npu"]


@pytest.mark.parametrize(
    ("actual", "expected", "amount"),
    [
        ([1.0, 9.0], [1.0, 10.0], 0.1),
        ([0.5], [0.0], 0.5),
        ([math.nan, 1.0], [math.nan, 2.0], 0.5),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([-math.inf], [math.inf], math.inf),
        ([1_000_001], [1_000_000], math.inf),
        ([[1.0]], [1.0], math.inf),
        ([1], [1.0], math.inf),
        ([], [], 0),
    ],
)
def test_error(actual, expected, amount):
    assert error(np.array(actual), np.array(expected)) == pytest.approx(amount)


def test_an_error_near_the_tolerance_is_checked_on_more_inputs(made_up):
    gpu = made_up(precisions=("f16",))
    gpu.noise = {"a_op": 5e-3}
    # The error of `a` counts for little while the largest output comes from a place where `w` is 0.
    w = np.ones(32, np.float32)
    w[0] = 0
    model = parse(
        "g (float[32] x) => (float[32] y) { a = Mul(x, w)  b = Mul(a, a)  c = Mul(b, b)  y = Add(c, x) }", w=w
    )
    x = np.ones(32, np.float32)
    x[0] = 4
    graph = trivium.compile(model, prefer="madeup", tolerance=1e-2, samples=[{"x": x}])
    assert graph.device_for_operations["a_op"] == "cpu"
    assert_right(graph, model, {"x": x[::-1].copy()}, 1e-2)


def test_a_near_miss_of_the_only_plan_on_made_up_inputs_is_judged_on_the_first_call(made_up):
    made_up(precisions=("f16",)).noise = {"a_op": 2e-4}
    model = parse(
        "g (float[8] x, float[8] z) => (float[8] y) { a = Mul(x, ten)  y = Add(a, z) }", ten=np.float32(10)
    )
    x = normal(8)
    assert_right(trivium.compile(model, devices=["madeup"]), model, {"x": x, "z": 100 * x})
    with pytest.raises(trivium.UnsupportedError, match="failed verification"):
        trivium.compile(model, devices=["madeup"], samples=[{"x": x, "z": x}])
