"""Accelerators from the user's side: `isolate`, `memory_limit`, and profiles of earlier releases."""

import dataclasses
import signal

import pytest

import trivium
from tests.providers.running import error, normal, parse
from tests.providers.test_isolation import eventually
from trivium.profiles.estimate import default_profile
from trivium.profiles.machine import Machine
from trivium.profiles.profile import Profile
from trivium.providers import registry
from trivium.providers.isolation import proxy
from trivium.tuner import policy

LAYERS = "(float[1, 64] x) => (y) { a = MatMul(x, v) b = Relu(a) y = MatMul(b, w) }"
MODEL = parse(LAYERS, v=normal(64, 64), w=normal(64, 64, seed=1))
FEED = {"x": normal(1, 64)}
EXPECTED = (FEED["x"] @ normal(64, 64)).clip(0) @ normal(64, 64, seed=1)


@pytest.fixture(autouse=True)
def _only_its_own_children():
    stop_children()
    yield
    stop_children()


def stop_children():
    while proxy._children:
        proxy._children.popitem()[1].stop()


def signal_the_child(number):
    (child,) = proxy._children.values()
    child._process.send_signal(number)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="sends POSIX signals")
@pytest.mark.parametrize(("ending", "words"), [("SIGABRT", "crashed"), ("SIGSTOP", "did not finish")])
def test_a_crash_or_a_hang_costs_one_retry_and_the_device_comes_back(gpu, monkeypatch, ending, words):
    monkeypatch.setenv("TRIVIUM_RUN_TIMEOUT", "2")
    monkeypatch.setattr(policy, "RETRY_SECONDS", 0.2)
    graph = trivium.compile(MODEL, prefer="wgpu", emulate=True, isolate=True, budget=0)
    assert error(graph.run(FEED)["y"], EXPECTED) < 1e-4 and graph.devices == ["gpu"]
    signal_the_child(getattr(signal, ending))
    with pytest.warns(RuntimeWarning, match=words):
        assert error(graph.run(FEED)["y"], EXPECTED) < 1e-4
    assert graph.devices == ["cpu"]
    assert eventually(lambda: error(graph.run(FEED)["y"], EXPECTED) < 1e-4 and graph.devices == ["gpu"])
    assert graph.plan.subgraphs[0].device.isolated


def test_with_nowhere_else_to_go_only_one_request_fails(gpu):
    graph = trivium.compile(MODEL, devices=["wgpu"], emulate=True, isolate=True, budget=0)
    signal_the_child(signal.SIGTERM)
    with pytest.raises(trivium.DeviceError, match="crashed"):
        graph.run(FEED)
    assert error(graph.run(FEED)["y"], EXPECTED) < 1e-4


def test_cached_and_saved_plans_follow_the_context(gpu, cache_dir, tmp_path):
    options = {"prefer": "wgpu", "emulate": True, "budget": 0}
    trivium.compile(MODEL, isolate=True, **options).save_plan(tmp_path / "plan.json")
    for isolate in (True, False):
        for more in ({}, {"plan": tmp_path / "plan.json"}):
            graph = trivium.compile(MODEL, isolate=isolate, **options, **more)
            assert [each.device.isolated for each in graph.plan.subgraphs] == [isolate]


def test_the_callers_own_device_cannot_be_isolated(gpu):
    own = registry.provider("wgpu").memory(gpu).gpu_device
    with pytest.raises(trivium.DataError, match="isolate"):
        trivium.create_context(gpu_device=own, isolate=True)


@pytest.mark.parametrize("limit", [20_000, "20kB", 0.02])
def test_a_cap_on_memory_leaves_the_rest_of_the_model_elsewhere(made_up, limit):
    made_up("card", "gpu", memory=1_000_000)
    context = trivium.create_context(devices=["card", "onnxruntime:cpu"], prefer="card", memory_limit=limit)
    assert [each.memory for each in context.devices] == [None, 20_000]
    graph = context.compile(MODEL, budget=0)
    products = [graph.plan.placement[MODEL.producers[name].name].kind for name in "ay"]
    assert sorted(products) == ["cpu", "gpu"] and error(graph.run(FEED)["y"], EXPECTED) < 1e-4


@pytest.mark.parametrize("limit", [0, -1, 1.5, "lots", True, float("nan"), [1]])
def test_a_cap_that_means_nothing_is_refused(limit):
    with pytest.raises(trivium.DataError, match="memory_limit"):
        trivium.create_context(memory_limit=limit)


def test_a_profile_from_when_a_device_had_no_memory_of_its_own_still_serves(made_up, tmp_path):
    (device,) = made_up("card", "gpu").devices(False)
    assert device.space != "host"
    earlier = default_profile(dataclasses.replace(device, space="host"), None)
    Profile(Machine.current(), (earlier,)).save(tmp_path / "profile.json")
    graph = trivium.compile(MODEL, devices=["card"], profile=tmp_path / "profile.json")
    assert error(graph.run(FEED)["y"], EXPECTED) < 1e-4
