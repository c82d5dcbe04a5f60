"""Live requests are checked against the reference, and a plan that is wrong on one is left."""

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, expected, normal, parse, perceptron
from tests.inspecting import settle, table
from trivium.tuner import policy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODEL = perceptron(layers=2, rows=8, width=32)
SAMPLE = {"x": normal(8, 32)}


def is_large(inputs):
    return np.abs(inputs[0]).max() > 20


def serve(graph, feed, count):
    for _ in range(count):
        graph.run(feed)
        settle()


@pytest.fixture
def eager(monkeypatch):
    """Every request is looked at, so that no test waits for time to be earned."""
    monkeypatch.setattr(policy, "LOOKING_SHARE", float("inf"))
    monkeypatch.setattr(policy, "CHECKING_ADVANCE", 60.0)


def test_a_device_that_is_wrong_only_on_unusual_inputs_is_found_and_left(made_up, eager):
    gpu = made_up()
    gpu.wrong, gpu.wrong_on = {"matmul0_op"}, is_large
    graph = trivium.compile(MODEL, samples=[SAMPLE], prefer="madeup", budget=0)
    serve(graph, SAMPLE, 3)
    assert graph.statistics().checks == 0 and graph.plan.placement["matmul0_op"].id == "madeup:0"
    unusual = {"x": normal(8, 32, seed=1, scale=10)}
    with pytest.warns(RuntimeWarning, match="madeup:0 wrong on a request unlike its samples") as caught:
        serve(graph, unusual, 3)
    assert len(caught) == 1
    assert_right(graph, MODEL, unusual)
    assert graph.plan.placement["matmul0_op"].id != "madeup:0"
    assert graph.plan.placement["matmul1_op"].id == "madeup:0"
    statistics = graph.statistics()
    assert (statistics.checks, statistics.failed_checks, statistics.failovers) == (1, 1, 1)


def test_ordinary_requests_are_checked_with_the_time_that_they_earn(made_up, monkeypatch):
    monkeypatch.setattr(policy, "CHECKING_SHARE", 0.5)
    gpu = made_up()
    gpu.wrong, gpu.wrong_on = {"Neg"}, lambda inputs: inputs[0].flat[0] == 0.25
    gpu.seconds = lambda operation, precision: 1e-3
    graph = trivium.compile(MODEL, samples=[SAMPLE], prefer="madeup", budget=0)
    sly = {"x": normal(8, 32, seed=1)}
    sly["x"][0, 0] = 0.25
    with pytest.warns(RuntimeWarning, match="wrong on a request"):
        for _ in range(500):
            serve(graph, sly, 1)
            if graph.statistics().failed_checks:
                break
    with pytest.warns(RuntimeWarning, match="cannot honour prefer"):
        assert_right(graph, MODEL, sly)
    assert graph.statistics().requests > 3


def test_the_request_joins_the_samples_of_later_tuning(made_up, eager):
    gpu, model = made_up(), perceptron()
    gpu.wrong, gpu.wrong_on = {"matmul0_op"}, is_large
    graph = trivium.compile(
        model, samples=[{"x": normal(128, 256)}], devices=["madeup", "onnxruntime"], budget=2
    )
    assert graph.devices == ["gpu"]
    unusual = {"x": normal(128, 256, seed=1, scale=10)}
    with pytest.warns(RuntimeWarning, match="wrong on a request"):
        serve(graph, unusual, 2)
    assert not graph.statistics().tuned
    graph.tune()
    assert graph.statistics().tuned
    assert_right(graph, model, unusual)


def test_checks_take_no_more_than_their_share():
    graph = trivium.compile(MODEL, samples=[SAMPLE], budget=0)
    checks = table(graph).checks
    for _ in range(20):
        checks.served += 1.0
        serve(graph, SAMPLE, 1)
    statistics = graph.statistics()
    assert statistics.checks >= 1 and statistics.failed_checks == 0
    # The last check may overrun what was left.
    assert statistics.check_seconds - checks._cost <= policy.CHECKING_SHARE * checks.served


def test_the_callers_arrays_may_change_while_a_check_waits(eager):
    graph = trivium.compile(MODEL, samples=[SAMPLE], prefer="openvino:cpu", budget=0)
    x = normal(8, 32, scale=10)
    y = graph.run({"x": x})["y"]
    x[...], y[...] = 0, 7
    settle()
    assert (graph.statistics().checks, graph.statistics().failed_checks) == (1, 0)


def test_with_no_other_device_the_user_is_told(made_up, eager):
    gpu = made_up()
    gpu.wrong, gpu.wrong_on = {"MatMul"}, is_large
    graph = trivium.compile(MODEL, samples=[SAMPLE], devices=["madeup"], budget=0)
    with pytest.warns(RuntimeWarning, match="No other plan can take over"):
        serve(graph, {"x": normal(8, 32, scale=10)}, 2)


def standardising():
    text = "g (float[8, 32] x) => (y) { d = Sub(x, mean) s = Div(d, spread) p = MatMul(s, w) y = Sigmoid(p) }"
    model = parse(text, mean=np.float32(3e4), spread=np.float32(2e4), w=normal(32, 4, scale=0.2))
    return model, np.random.default_rng(0).uniform(1e4, 6e4, (8, 32)).astype(np.float32)


def test_a_value_beyond_float16_is_answered_elsewhere_and_the_npu_keeps_the_rest():
    model, x = standardising()
    graph = trivium.compile(model, samples=[{"x": x}], prefer="npu", emulate=True, budget=0)
    beyond = x.copy()
    beyond[:, 0] = 90_000
    for feed in (beyond, beyond, x):
        assert_right(graph, model, {"x": feed}, 1e-2)
    statistics = graph.statistics()
    assert (statistics.checks, statistics.devices["openvino:npu"].requests) == (1, 1)


def test_a_plan_in_16_bits_is_checked_before_it_answers_an_unusual_request():
    model = parse("g (float[8, 32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 4))
    graph = trivium.compile(model, samples=[SAMPLE], prefer="npu", emulate=True, budget=0)
    larger, faint = ({"x": normal(8, 32, scale=scale)} for scale in (100, 1e-8))
    for _ in range(2):
        assert_right(graph, model, larger, 1e-2)
    assert graph.statistics().checks == 1 and graph.devices == ["npu"]
    with pytest.warns(RuntimeWarning, match="openvino:npu .* wrong"):
        y = graph.run(faint)["y"]
    np.testing.assert_allclose(y, expected(model, faint)["y"], 1e-3)
    assert graph.devices == ["cpu"]


def test_a_request_with_a_nan_is_not_held_against_a_plan(eager):
    graph = trivium.compile(MODEL, samples=[SAMPLE], prefer="openvino:cpu", budget=0)
    serve(graph, {"x": np.full((8, 32), np.nan, np.float32)}, 2)
    assert graph.statistics().checks == 0
