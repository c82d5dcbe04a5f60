"""What `map` tunes itself to: replicas, a pipeline or an engine's settings, verified and remembered."""

import dataclasses
import itertools
import re
import threading
import time

import numpy as np
import pytest

import trivium
from tests.graphs import expected, normal, parse, perceptron
from trivium.compiled import scheduler_of
from trivium.profiles.machine import Machine
from trivium.providers.interface import Settings
from trivium.runtime import plans
from trivium.scheduler import throughput
from trivium.tuner import candidates, policy
from trivium.tuner.verify.accuracy import error

MODEL = perceptron(2)
REQUESTS = [{"x": normal(128, 256, seed=seed)} for seed in range(3)]


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    monkeypatch.setattr(policy, "THROUGHPUT_TURN_SECONDS", 0.01)
    monkeypatch.setattr(policy, "FINAL_ROUNDS", 15)


@pytest.fixture
def device(made_up):
    """A made-up device that serves one request at a time, taking these seconds for each operation named."""

    def add(name, kind, seconds, **fields):
        provider, busy = made_up(name, kind, **fields), threading.Lock()
        seconds = seconds if isinstance(seconds, dict) else {"matmul0_op": seconds}

        def occupy(operation, precision):
            if operation.name in seconds:
                with busy:
                    time.sleep(seconds[operation.name])
            return 0.0

        provider.seconds = occupy
        provider.time_operations = lambda device, model, *_: {
            each.name: seconds.get(each.name, 1e-5) for each in model.operations
        }
        return provider

    return add


def stream(graph, until, model=MODEL, requests=REQUESTS):
    """Map until `until(count)` holds, checking every answer."""
    wanted = [expected(model, each)["y"] for each in requests]
    deadline = time.monotonic() + 60
    with graph.map(requests * 100_000) as results:
        for count, (outputs, answer) in enumerate(zip(results, itertools.cycle(wanted))):
            assert error(outputs["y"], answer) <= 1e-4
            assert time.monotonic() < deadline
            if until(count):
                return


def replicas(graph):
    return scheduler_of(graph)._throughput._reported.team.replicas


def tune(graph, *arguments):
    stream(graph, lambda _: (each := graph.statistics()).tuned and each.tuning_seconds > 0, *arguments)
    stream(graph, lambda count: count == 10, *arguments)
    return " ".join(graph.explain().split())


@pytest.mark.parametrize("rows", ["128", "B"])
def test_replicas_are_found_before_any_request(device, rows):
    model = parse(
        f"g (float[{rows}, 1024] x) => (float[{rows}, 1024] y) {{ y = MatMul(x, w) }}", w=normal(1024, 1024)
    )
    for name in ("one", "two"):
        device(name, "gpu", {"y_op": 0.01})
    feed = {"x": normal(128 if rows == "128" else 1, 1024)}
    with trivium.compile(model, devices=["one", "two"], max_batch=8) as graph:
        scheduler_of(graph).tune_replicas()
        assert len(replicas(graph)) == 2 and graph.statistics().requests == 0
        stream(graph, lambda count: count > 30, model, [feed])
        assert sorted(graph.statistics().devices) == ["one:0", "two:0"]


def test_replicas_share_the_work_are_remembered_and_survive_a_loss(device, monkeypatch):
    gpu, npu = device("one", "gpu", 0.008), device("two", "npu", 0.012)
    options = {"devices": ["one", "two"], "tolerance": 1e-4}
    with trivium.compile(MODEL, **options) as graph:
        assert "map uses 2 replicas" in tune(graph)
        assert graph.devices == ["gpu", "npu"]
        graph.run(REQUESTS[0])
        assert graph.devices == list(graph.plan.kinds)

    monkeypatch.setattr(candidates, "for_throughput", None)
    with trivium.compile(MODEL, **options) as graph:
        assert re.search(r"map uses 2 replicas[^(]*\([^)]*from the cache", tune(graph))
        gpu.launches = npu.launches = 0
        stream(graph, lambda count: count == 30)
        assert min(gpu.launches, npu.launches) > 3

        def lose(count):
            npu.lost = count > 5
            return count == 40

        monkeypatch.setattr(policy, "RETRY_SECONDS", 600)
        with pytest.warns(RuntimeWarning, match="two:0") as caught:
            stream(graph, lose)
        assert len(caught) == 1
        assert graph.devices == ["gpu"]
        assert "map has left two:0" in " ".join(graph.explain().split())


def test_a_pipeline_wins_where_each_device_is_good_at_one_half(device):
    device("one", "gpu", {"matmul0_op": 0.005, "matmul1_op": 0.03})
    device("two", "gpu", {"matmul0_op": 0.03, "matmul1_op": 0.005})
    with trivium.compile(MODEL, devices=["one", "two"]) as graph:
        tune(graph)
        (member,) = replicas(graph)
        assert [each.device.id for each in member.plan().subgraphs] == ["one:0", "two:0"]
        assert member.width > 2


def test_devices_on_the_same_hardware_give_one_replica(device):
    device("one", "gpu", 0.008, hardware="chip")
    device("two", "gpu", 0.009, hardware="chip")
    with trivium.compile(MODEL, devices=["one", "two"]) as graph:
        tune(graph)
        assert len(replicas(graph)) == 1


@pytest.mark.parametrize(("concurrency", "seconds", "width"), [(4, 0.1, 4), (4, 1e-4, 5), (1, 0.1, 2)])
def test_long_requests_do_not_outnumber_the_cpus_streams(concurrency, seconds, width):
    plan = trivium.compile(perceptron(), devices=["onnxruntime:cpu"], budget=0).plan
    part = dataclasses.replace(
        plan.subgraphs[0], settings=Settings(concurrency=concurrency), predicted=seconds
    )
    assert plans.width(dataclasses.replace(plan, subgraphs=(part,))) == width


def test_a_wrong_device_never_answers(device):
    device("one", "gpu", 0.004)
    device("two", "gpu", 0.02).wrong = {"Neg"}
    with trivium.compile(MODEL, devices=["one", "two"]) as graph:
        assert "map does not use two:0: it failed verification" in tune(graph)


@pytest.mark.parametrize("sound", [True, False])
def test_a_stage_keeps_the_options_that_won_on_its_device_if_it_verifies_with_them(
    device, monkeypatch, sound
):
    # The pipeline is tried whatever it promises, and who wins does not matter.
    monkeypatch.setattr(policy, "PIPELINE_REACH", 100)
    monkeypatch.setattr(policy, "FINAL_ROUNDS", 1)
    one = device("one", "gpu", {"matmul0_op": 0.004, "matmul1_op": 0.004})
    device("two", "gpu", {"matmul0_op": 0.02, "matmul1_op": 0.006})
    fast, usual_compile, tried = (("rewrite", "on"),), one.compile, []

    def compile(device, model, settings, effort):
        executable = usual_compile(device, model, settings, effort)
        compute = executable.compute
        tried.append(settings.options)
        if not settings.options:
            executable.compute = lambda arrays: time.sleep(0.004) or compute(arrays)
        elif not sound and "matmul1_op" not in model.by_name:
            executable.compute = lambda arrays: [-each for each in compute(arrays)]
        return executable

    one.compile, one.variants = compile, lambda device, model: [Settings(options=fast)]
    with trivium.compile(MODEL, devices=["one", "two"]) as graph:
        assert [each.settings.options for each in graph.plan.subgraphs] == [fast]
        tried.clear()
        text = tune(graph)
    assert tried == ([fast] if sound else [fast, ()])
    assert ("one:0 with rewrite=on, then two:0: it failed verification" in text) != sound


def test_a_replica_of_a_model_that_quantises_must_be_exact(device):
    model = parse(
        """g (float[128, 256] x) => (float[128, 1024] y) {
            q = QuantizeLinear(x, scale) d = DequantizeLinear(q, scale) t = Tanh(d) y = MatMul(t, w)
        }""",
        scale=np.float32(0.05),
        w=normal(256, 1024),
    )
    one = device("one", "gpu", 0.0)
    usual_compile = one.compile

    def compile(*arguments):
        executable = usual_compile(*arguments)
        compute = executable.compute
        executable.compute = lambda arrays: [np.nextafter(each, np.inf) for each in compute(arrays)]
        return executable

    one.compile = compile
    with trivium.compile(model, devices=["onnxruntime", "one"]) as graph:
        assert "quantisers would amplify that." in tune(graph, model)
        assert graph.devices == ["cpu"]


@pytest.mark.parametrize("wish", [{"prefer": "two"}, {"pin": {"MatMul": "two"}}])
def test_the_callers_wishes_bind_every_replica(device, wish):
    device("one", "gpu", 0.004)
    device("two", "gpu", 0.006)
    with trivium.compile(MODEL, devices=["one", "two"], **wish) as graph:
        tune(graph)
        for member in replicas(graph):
            assert {member.plan().placement[f"matmul{i}_op"].id for i in range(2)} == {"two:0"}


def test_nothing_is_tuned_for_a_short_map_a_saved_plan_or_no_budget(device, tmp_path, monkeypatch):
    devices = device("one", "gpu", 0.002), device("two", "gpu", 0.002)

    def compiles(requests, **options):
        with trivium.compile(MODEL, devices=["one", "two"], **options) as graph:
            before = sum(each.compiles for each in devices)
            assert len(list(graph.map(requests))) == len(requests)
            assert "map runs this plan" in graph.explain()
            graph.save_plan(tmp_path / "plan.json")
        return sum(each.compiles for each in devices) - before

    monkeypatch.setattr(policy, "LEAST_TRAFFIC", 0)
    assert compiles(REQUESTS * 10, budget=0) == 0
    assert compiles(REQUESTS * 10, plan=tmp_path / "plan.json") == 0
    monkeypatch.setattr(policy, "LEAST_TRAFFIC", 60)
    assert compiles(REQUESTS * 10) == 0


OPEN = parse(
    "g (float[N, 256] x) => (float[N, 256] y) { matmul0 = MatMul(x, w) y = Tanh(matmul0) }",
    w=normal(256, 256, scale=0.06),
)


@pytest.mark.skipif(Machine.current().cores < 2, reason="one core has no settings for throughput")
def test_mixed_shapes_race_the_real_engines_settings(cache_dir):
    requests = [{"x": normal(rows, 256, seed=rows)} for rows in (300, 500, 400, 700)]
    with trivium.compile(OPEN, samples=requests[:1], budget=3) as graph:
        text = tune(graph, OPEN, requests)
        assert "map uses" in text and "concurrency=" in text
        assert list(scheduler_of(graph)._throughput._replicated) == [throughput._ANY]


@pytest.mark.skipif(Machine.current().cores < 2, reason="one core has no settings for throughput")
def test_the_reference_is_raced_with_open_shapes_too(device):
    device("one", "gpu", 0.0)
    requests = [{"x": normal(2048, 256)}]
    with trivium.compile(OPEN, samples=requests, devices=["onnxruntime", "one"]) as graph:
        text = tune(graph, OPEN, requests)
    assert re.search(r"onnxruntime:cpu with concurrency=\d+ for fixed shapes", text)
    assert re.search(r"onnxruntime:cpu with concurrency=\d+[:,]", text)


def test_a_rare_shape_does_not_reach_replicas_that_were_made_for_another(device):
    device("one", "gpu", 0.006)
    device("two", "gpu", 0.006)
    usual, rare = ({"x": normal(rows, 256)} for rows in (512, 7))
    with trivium.compile(OPEN, samples=[usual], devices=["one", "two"]) as graph:
        assert "map uses 2 replicas" in tune(graph, OPEN, [usual])
        for inputs, outputs in zip([usual, rare] * 5, graph.map([usual, rare] * 5), strict=True):
            np.testing.assert_allclose(outputs["y"], expected(OPEN, inputs)["y"], atol=1e-5)
