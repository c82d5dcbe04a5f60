"""Devices that are lost, turn slow or refuse some values cost no request."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron
from trivium.scheduler.worker import WORKER
from trivium.tuner import policy

MODEL, INPUTS = perceptron(2, 8, 16), {"x": normal(8, 16)}


@pytest.fixture
def impatient(monkeypatch):
    for name, value in {"SLOW_CALLS": 4, "SLOW_SECONDS": 0, "RETRY_SECONDS": 0}.items():
        monkeypatch.setattr(policy, name, value)


def settle(graph, inputs, calls):
    """Make calls, letting any background check finish after each, and list the devices in use."""
    seen = []
    for _ in range(calls):
        graph.run(inputs)
        WORKER.wait()
        seen.append(graph.devices)
    return seen


def test_device_loss_answers_the_same_request_warns_once_and_is_retried(made_up, impatient):
    gpu = made_up()
    graph = trivium.compile(MODEL, prefer="madeup")
    assert graph.devices == ["gpu"]
    gpu.lost = True
    with pytest.warns(RuntimeWarning, match="madeup:0.*made-up device loss") as caught:
        assert_right(graph, MODEL, INPUTS)
        assert settle(graph, INPUTS, 3) == [["cpu"]] * 3
        assert "made-up device loss" in graph.explain()
        gpu.lost = False
        assert settle(graph, INPUTS, 2)[-1] == ["gpu"]
        gpu.lost = True
        assert_right(graph, MODEL, INPUTS)
    assert len(caught) == 1


def test_a_lost_device_is_not_retried_at_once(made_up):
    gpu = made_up()
    graph = trivium.compile(MODEL, pin={"*": "madeup"})
    gpu.lost = True
    with pytest.warns(RuntimeWarning):
        graph.run(INPUTS)
    gpu.lost = False
    assert settle(graph, INPUTS, 5) == [["cpu"]] * 5


def test_loss_under_many_threads_loses_no_request(made_up):
    gpu = made_up()
    graph = trivium.compile(MODEL, prefer="madeup")
    wanted = graph.run(INPUTS)["y"]

    def call(index):
        gpu.lost = gpu.lost or index == 20
        return graph.run(INPUTS)["y"]

    with pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(8) as pool:
        for answer in pool.map(call, range(100)):
            np.testing.assert_allclose(answer, wanted, atol=1e-5)
    assert len(caught) == 1


def test_two_devices_lost_in_turn(made_up):
    first, second = made_up("first"), made_up("second", "npu")
    graph = trivium.compile(MODEL, pin={"*0_op": "first", "*1_op": "second"})
    first.lost = second.lost = True
    with pytest.warns(RuntimeWarning):
        assert_right(graph, MODEL, INPUTS)
    assert graph.devices == ["cpu"]


def test_loss_of_the_only_allowed_device_raises_until_it_is_back(made_up):
    gpu = made_up()
    graph = trivium.compile(MODEL, devices=["madeup"])
    gpu.lost = True
    with pytest.raises(trivium.DeviceError, match=r"madeup:0 failed.*no other allowed device"):
        graph.run(INPUTS)
    gpu.lost = False
    assert_right(graph, MODEL, INPUTS)


def test_a_slow_device_is_left_and_taken_back_without_flapping(made_up, impatient):
    fast, steady = made_up("fast"), made_up("steady", "npu")
    steady.seconds = lambda operation, precision: 0.008
    model, inputs = perceptron(2), {"x": normal(128, 256)}
    graph = trivium.compile(model, devices=["fast", "steady"])
    assert settle(graph, inputs, 4) == [["gpu"]] * 4
    fast.seconds = lambda operation, precision: 0.025
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert settle(graph, inputs, 2) == [["gpu"]] * 2, "a passing slowdown is no reason to leave"
    with pytest.warns(RuntimeWarning, match="turned slow"):
        seen = settle(graph, inputs, 4)
    assert seen[-1] == ["npu"] and seen == sorted(seen)
    fast.seconds = lambda operation, precision: 0
    assert settle(graph, inputs, 3)[1:] == [["gpu"]] * 2


def test_values_that_a_device_would_get_wrong_are_answered_elsewhere():
    model = parse("g (int64[2] x) => (float[2] y) { y = Cast<to = 1>(x) }")
    graph = trivium.compile(model, prefer="openvino")
    for values in ([1, 2], [5_000_000_000, 7], [3, 4]):
        assert_right(graph, model, {"x": np.array(values)})
        assert graph.plan.subgraphs[0].device.provider == "openvino"
