"""Many callers at once, and one request on several devices at once."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, expected, normal, parse, perceptron
from trivium.partitioner import plan_file

BRANCHES = "g (float[4] x) => (float[4] y) { a = Exp(x)  b = Tanh(x)  y = Add(a, b) }"


def test_threads_sharing_a_split_graph_each_get_their_own_answer(gpu, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    model = perceptron(4, 8, 16)
    pin = {"*0_op": "gpu", "*1_op": "openvino:cpu", "*2_op": "npu", "*3_op": "onnxruntime:cpu"}
    graph = trivium.compile(model, emulate=True, pin=pin, budget=0)
    feeds = [{"x": normal(8, 16, seed=seed)} for seed in range(8)]
    wanted = [expected(model, feed)["y"] for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        for index, outputs in enumerate(pool.map(graph.run, feeds * 25)):
            np.testing.assert_allclose(outputs["y"], wanted[index % 8], atol=1e-2)


@pytest.fixture
def overlapped(made_up, tmp_path):
    left, right = made_up("left"), made_up("right", "npu")
    model, path = parse(BRANCHES), tmp_path / "plan.json"
    trivium.compile(model, pin={"a_op": "left", "b_op": "right", "y_op": "onnxruntime"}).save_plan(path)
    plan_file.save(path, dataclasses.replace(plan_file.load(path), overlap=True))
    return trivium.compile(model, plan=path), left, right


def test_overlapped_branches_are_in_flight_together(overlapped):
    graph, left, right = overlapped
    meeting = threading.Barrier(2, timeout=30)
    left.seconds = right.seconds = lambda operation, precision: meeting.wait() * 0
    assert_right(graph, parse(BRANCHES), {"x": normal(4)})


def test_a_failure_in_one_lane_stops_the_others_and_fails_over(overlapped):
    graph, _, right = overlapped
    right.lost = True
    with pytest.warns(RuntimeWarning, match="right:0"):
        assert_right(graph, parse(BRANCHES), {"x": normal(4)})
    assert "npu" not in graph.devices


def test_the_tuner_overlaps_branches_where_that_is_faster(made_up):
    for name in ("left", "right"):
        made_up(name).seconds = lambda operation, precision: 0.03 * (operation.op_type == "MatMul")
    model = parse(
        """g (float[256, 256] x) => (float[256, 256] a, float[256, 256] b) {
            a = MatMul(x, v)  b = MatMul(x, w) }""",
        v=normal(256, 256, seed=1),
        w=normal(256, 256, seed=2),
    )
    graph = trivium.compile(model, devices=["left", "right"])
    assert graph.plan.overlap
    assert {each.device.provider for each in graph.plan.subgraphs} == {"left", "right"}
