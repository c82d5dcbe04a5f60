"""With `background`, a graph answers at once, and tunes as its requests pay for it."""

import copy
import dataclasses
import json
import threading
import time
import weakref

import onnx
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron
from tests.inspecting import outcomes, settle, table
from tests.providers.running import run_python, start_python
from trivium.scheduler import latency
from trivium.tuner import policy
from trivium.tuner.reasons import Origin

MODEL, INPUTS = perceptron(2), {"x": normal(128, 256)}
OPEN = parse(
    "g (float[n, 256] x) => (float[n, 256] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(256, 256) / 16
)


@pytest.fixture
def devices(made_up, monkeypatch):
    """Estimates favour the first, which takes 20 ms. The second is four times as fast."""
    monkeypatch.setattr(policy, "FINAL_ROUNDS", 3)
    slow, fast = made_up("slow"), made_up("fast", "npu")
    slow.seconds = lambda operation, precision: 0.02 * (operation.name == "y_op")
    fast.seconds = lambda operation, precision: 0.005 * (operation.name == "y_op")
    return slow, fast


@pytest.fixture
def generous(monkeypatch):
    """Requests earn far more than they take, so that a test needs few."""
    monkeypatch.setattr(policy, "TUNING_SHARE", 10.0)
    monkeypatch.setattr(policy, "LEAST_TRAFFIC", 0.02)


def in_background(model=MODEL, **options):
    return trivium.compile(model, devices=["slow", "fast"], background=True, **options)


def serve_until(graph, done, model=MODEL, inputs=INPUTS):
    deadline = time.monotonic() + 60
    while not done():
        assert_right(graph, model, inputs)
        assert time.monotonic() < deadline


def test_the_first_answers_come_from_onnxruntime_with_no_other_engine_imported(cache_dir, tmp_path):
    onnx.save(OPEN, path := tmp_path / "model.onnx")
    code = f"""
import sys, numpy, trivium
session = trivium.InferenceSession({str(path)!r}, providers=["CPUExecutionProvider"])
session.get_providers()
for rows in (300, 400, 500) * 4:
    session.run(None, {{"x": numpy.ones((rows, 256), "f")}})
print(*[name for name in ("onnxruntime", "openvino", "wgpu", "trivium.tuner.search") if name in sys.modules])
print(*session.graph.statistics().devices, session.graph.statistics().tuning_seconds)
"""
    assert run_python(code).split() == ["onnxruntime", "onnxruntime:cpu", "0.0"]


def test_the_first_plan_is_the_callers_placement_and_is_verified(made_up):
    made_up().wrong = {"tanh0_op"}
    graph = trivium.compile(MODEL, prefer="madeup", background=True)
    assert [name for name, kind in graph.device_for_operations.items() if kind == "cpu"] == ["tanh0_op"]
    assert "not tuned yet" in graph.explain() and not graph.statistics().tuned
    assert_right(graph, MODEL, INPUTS)


def test_traffic_pays_for_a_winner_that_the_next_process_starts_on(devices, generous):
    slow, fast = devices
    graph = in_background()
    assert graph.devices == ["gpu"] and fast.compiles == 0
    serve_until(graph, lambda: graph.statistics().tuned)
    assert graph.devices == ["npu"] and outcomes(graph)["fast:0"] == "won"
    compiles = slow.compiles
    again = in_background()
    assert again.devices == ["npu"] and again.statistics().tuned and slow.compiles == compiles


def test_a_fast_device_that_is_wrong_never_answers(devices, generous):
    devices[1].wrong = {"y_op"}
    graph = in_background()
    serve_until(graph, lambda: graph.statistics().tuned)
    assert graph.plan.placement["y_op"].provider == "slow"


def test_requests_flow_while_a_candidate_compiles(devices, generous):
    fast, compiling, release = devices[1], threading.Event(), threading.Event()
    usual = fast.compile
    fast.compile = lambda *arguments: (compiling.set(), release.wait(60), usual(*arguments))[-1]
    graph = in_background()
    serve_until(graph, compiling.is_set)
    for _ in range(3):
        assert_right(graph, MODEL, INPUTS)
    assert graph.devices == ["gpu"] and fast.compiles == 0
    release.set()
    graph.tune()
    assert graph.devices == ["npu"]


def test_a_search_that_is_cut_short_goes_on_where_it_stopped(devices, generous, made_up):
    slow, fast = devices
    third, options = made_up("third", "npu"), {"devices": ["slow", "fast", "third"], "background": True}
    usual = third.compile

    def interrupt(*arguments):
        raise KeyboardInterrupt

    third.compile = interrupt
    with trivium.compile(MODEL, **options) as graph, pytest.raises(KeyboardInterrupt):
        graph.tune()
    third.compile, slow.compiles, fast.compiles = usual, 0, 0
    graph = trivium.compile(MODEL, **options)
    assert graph.plan.placement["y_op"].provider == "fast" and "still being tuned" in graph.explain()
    graph.tune()
    assert graph.plan.placement["y_op"].provider == "third" and (slow.compiles, fast.compiles) == (0, 1)
    assert {"slow:0": "slower", "fast:0": "slower", "third:0": "won"}.items() <= outcomes(graph).items()


def test_runs_that_are_each_too_short_add_up(devices, monkeypatch):
    monkeypatch.setattr(trivium.tuner.tuner.Tuner, "opening_seconds", 0.2)

    def short_run():
        """It earns a fifth of what starting a search costs."""
        graph = in_background()
        serve_until(graph, lambda: graph.statistics().seconds > 0.4)
        settle()
        return graph.statistics().tuning_seconds > 0

    started = [short_run() for _ in range(6)]
    assert started[:2] == [False, False] and any(started)


def test_tune_finishes_now_for_any_shapes_and_for_the_latest(devices, monkeypatch):
    graph = trivium.compile(OPEN, devices=["onnxruntime", "fast"])
    devices[1].seconds = lambda operation, precision: 0
    with pytest.raises(trivium.DataError, match="Run it once"):
        graph.tune()
    inputs = {"x": normal(4096, 256)}
    graph.run(inputs)
    assert "not tuned yet" in graph.explain()
    graph.tune()
    assert graph.statistics().tuned and "measured on this machine" in graph.explain()
    assert table(graph).general.preferred.tuning.origin.is_final
    compiles = devices[1].compiles
    graph.tune()
    assert devices[1].compiles == compiles > 0
    assert_right(graph, OPEN, inputs)


def test_the_shape_of_steady_traffic_gets_its_own_plan(devices, generous):
    devices[0].refused = {"Tanh"}
    graph, inputs = trivium.compile(OPEN, devices=["numpy", "fast"]), {"x": normal(4096, 256)}
    devices[1].seconds = lambda operation, precision: 0
    serve_until(graph, lambda: "npu" in graph.devices, OPEN, inputs)
    assert "x [4096, 256]" in graph.explain() and "any shapes" not in graph.explain()
    assert_right(graph, OPEN, {"x": normal(3, 256)})
    assert graph.devices == ["cpu"] and "any shapes" in graph.explain()
    graph.close()


def test_save_plan_after_a_first_call_writes_a_tuned_plan(devices, tmp_path):
    session = trivium.InferenceSession(MODEL.SerializeToString(), devices=["slow", "fast"])
    session.run(None, INPUTS)
    session.graph.save_plan(path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    assert saved["origin"] == "measured on this machine" and saved["subgraphs"][0]["device"] == "fast:0"


def test_dropping_a_graph_frees_its_engines_and_ends_its_job(devices, monkeypatch):
    monkeypatch.setattr(policy, "LEAST_TRAFFIC", 0.02)

    def in_the_middle_of_tuning():
        graph = in_background()
        serve_until(graph, lambda: graph.statistics().tuning_seconds > 0)
        settle()
        assert not graph.statistics().tuned
        return weakref.ref(table(graph).general.active.program)

    assert in_the_middle_of_tuning()() is None


def test_exit_does_not_wait_for_a_compile_and_keeps_its_status(cache_dir):
    script = """
import sys, threading, time, trivium
from tests.doubles import MadeUp
from tests.graphs import normal, perceptron
from trivium.providers import registry
from trivium.scheduler import latency
from trivium.tuner import policy
from trivium.tuner.reasons import Origin
policy.TUNING_SHARE, policy.LEAST_TRAFFIC = 100, 0.01
gpu, compiling = MadeUp(), threading.Event()
gpu.compile = lambda *arguments: (compiling.set(), time.sleep(600))
registration = registry.registered(gpu)
registration.__enter__()
graph = trivium.compile(perceptron(), devices=["onnxruntime", "madeup"], background=True)
while not compiling.is_set():
    graph.run({"x": normal(128, 256)})
print("done")
sys.exit(3)
"""
    process = start_python("-c", script)
    assert (*process.communicate(timeout=100), process.returncode) == ("done\n", "", 3)


def test_statistics_count_each_plan_and_share_the_arithmetic_and_not_the_operations(made_up):
    gpu = made_up()
    graph = trivium.compile(MODEL, pin={"MatMul": "madeup", "*": "onnxruntime:cpu"}, budget=0)
    assert graph.statistics().requests == 0 and not graph.statistics().plans
    for _ in range(3):
        graph.run(INPUTS)
    devices = graph.statistics().devices
    assert devices["madeup:0"].share > 0.99 and devices["madeup:0"].requests == 3
    assert ">99%" in graph.explain() and "<1%" in graph.explain()
    gpu.lost = True
    with pytest.warns(RuntimeWarning):
        list(graph.map([INPUTS] * 6))
    statistics = graph.statistics()
    assert [plan.requests for plan in statistics.plans] == [3, 6] and statistics.failovers == 1
    assert statistics.devices["madeup:0"].share == pytest.approx(1 / 3, abs=0.01)
    assert sum(device.share for device in statistics.devices.values()) == pytest.approx(1)
    assert sum(device.seconds for device in statistics.devices.values()) == pytest.approx(statistics.seconds)
    assert json.dumps(dataclasses.asdict(statistics))


def test_statistics_outlive_the_plans_that_the_table_drops(made_up, monkeypatch):
    monkeypatch.setattr(policy, "MOST_SHAPES", 1)
    made_up()
    graph = trivium.compile(OPEN, devices=["madeup"], budget=0)
    for rows in (1, 2, 1, 2, 3):
        graph.run({"x": normal(rows, 256)})
    assert graph.statistics().requests == graph.statistics().devices["madeup:0"].requests == 5


def test_a_tuned_shape_that_the_table_dropped_gets_its_plan_again(devices, generous, monkeypatch):
    monkeypatch.setattr(policy, "MOST_SHAPES", 1)
    devices[1].seconds = lambda operation, precision: 0
    graph = trivium.compile(OPEN, devices=["numpy", "fast"])
    for rows in (4096, 4000, 4096):
        inputs = {"x": normal(rows, 256)}
        graph.run(inputs)
        graph.tune()
        graph.run(inputs)
        assert graph.devices == ["npu"]


def test_a_request_that_outlives_its_plan_earns_no_search_for_its_shapes(cache_dir, monkeypatch):
    graph, searches = trivium.compile(OPEN, devices=["onnxruntime:cpu"], background=True), []
    inputs = {"x": normal(4, 256)}
    graph.run(inputs)
    settle()
    route = table(graph).general
    run = route.run

    def replaced_meanwhile(arrays):
        table(graph).install(copy.copy(route.preferred))
        return run(arrays)

    def searching(*_, fixed):
        searches.append(fixed)
        yield from ()

    route.preferred.tuning.origin = Origin.UNTUNED
    monkeypatch.setattr(policy, "TUNING_SHARE", 1e6)
    monkeypatch.setattr(policy, "LEAST_TRAFFIC", 0)
    monkeypatch.setattr(route, "run", replaced_meanwhile)
    monkeypatch.setattr(latency, "searching", searching)
    assert_right(graph, OPEN, {"x": normal(5, 256)})
    settle()
    assert table(graph).general is not route and searches == []
