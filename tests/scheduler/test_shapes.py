"""Shapes that change between calls."""

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse
from tests.inspecting import settle, table
from trivium.tuner import policy

MODEL = parse("g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(8, 8))


def rows(count):
    return {"x": normal(count, 8)}


def test_a_new_length_is_served_at_once_and_one_that_recurs_gets_its_own_plan(made_up):
    gpu = made_up()
    graph = trivium.compile(MODEL, prefer="madeup", samples=[rows(3)], budget=0)
    assert graph.devices == ["gpu"]
    compiles = gpu.compiles
    assert_right(graph, MODEL, rows(5))
    assert (graph.devices, gpu.compiles) == (["cpu"], compiles)
    graph.run(rows(5))
    settle()
    assert_right(graph, MODEL, rows(5))
    assert graph.devices == ["gpu"]


def test_plans_for_fixed_shapes_are_bounded_and_the_least_recent_goes(made_up, monkeypatch):
    monkeypatch.setattr(policy, "MOST_SHAPES", 2)
    gpu = made_up()
    unpaddable = parse("g (float[n, 8] x) => (float[n, 8] y) { y = Softmax <axis = 0> (x) }")
    graph = trivium.compile(unpaddable, devices=["madeup"], budget=0)
    compiled = []
    for count in (1, 2, 1, 3, 1, 2):
        before = gpu.compiles
        assert_right(graph, unpaddable, rows(count))
        compiled.append(gpu.compiles > before)
    assert compiled == [True, True, False, True, False, True]


def test_before_the_first_call_the_plan_is_provisional(made_up, tmp_path):
    graph = trivium.compile(MODEL)
    assert graph.devices == ["cpu"] and "provisional" in graph.explain()
    with pytest.raises(trivium.DataError, match="not been tuned"):
        graph.save_plan(tmp_path / "plan.json")
    for count in (2, 0, 7):
        assert_right(graph, MODEL, rows(count))
    assert "provisional" not in graph.explain()
    made_up().refused = {"Tanh"}
    with pytest.raises(trivium.UnsupportedError, match="y_op"):
        trivium.compile(MODEL, devices=["madeup"])


def test_an_input_that_fixes_a_shape_specialises_by_value(made_up):
    made_up()
    model = parse(
        "g (float[12] x, int64[2] shape) => (float[a, b] y) { r = Reshape(x, shape)  y = Softmax(r) }"
    )
    graph = trivium.compile(model, devices=["madeup"])
    for shape in ([3, 4], [2, 6], [3, 4]):
        assert_right(graph, model, {"x": normal(12), "shape": np.array(shape)})


@pytest.mark.parametrize(
    "tail",
    [
        "(int64[3, k] y) { a = Sigmoid(x)  b = Round(a)  y = NonZero(b) }",
        "(int64[k, 3] y) { a = Sigmoid(x)  b = Mul(scores, scores)  y = NonMaxSuppression(a, b, most) }",
    ],
)
def test_a_static_backbone_stays_on_the_gpu_before_a_data_dependent_shape(gpu, tail):
    model = parse(f"g (float[1, 6, 4] x, float[1, 1, 6] scores) => {tail}", most=np.array([3]))
    graph = trivium.compile(model, emulate=True, prefer="wgpu", budget=0)
    assert graph.device_for_operations == {"a_op": "gpu", "b_op": "gpu", "y_op": "cpu"}
    for seed in range(2):
        assert_right(graph, model, {"x": normal(1, 6, 4, seed=seed), "scores": normal(1, 1, 6, seed=seed)})


@pytest.mark.parametrize(("lengths", "loaded"), [((3, 3), False), ((3, 4), True)])
def test_heavy_weights_are_held_twice_only_if_the_samples_vary(made_up, monkeypatch, lengths, loaded):
    monkeypatch.setattr(policy, "SPARE_BYTES", 0)
    made_up()
    graph = trivium.compile(MODEL, prefer="madeup", samples=[rows(count) for count in lengths], budget=0)
    graph.run(rows(3))
    settle()
    assert (table(graph).general is not None) == loaded
    assert_right(graph, MODEL, rows(5))
