"""`map` and `run_async` as a user sees them, on the real engines."""

import asyncio
import itertools
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest

import trivium
from tests.graphs import expected, normal, parse, perceptron
from trivium.compiled import scheduler_of
from trivium.scheduler.traffic import TRAFFIC

MODEL = perceptron(2, 64, 128)
LOOKUP = parse("g (int64[N] i) => (float[N] y) { y = Gather(table, i) }", table=normal(10))


@pytest.fixture(scope="module")
def graph():
    with trivium.compile(MODEL, devices=["onnxruntime"], budget=0) as compiled:
        yield compiled


def request(seed):
    return {"x": normal(64, 128, seed=seed)}


def assert_answers(results, wanted):
    for got, each in zip(results, wanted, strict=True):
        assert list(got) == list(each)
        for name in each:
            np.testing.assert_allclose(got[name], each[name], atol=1e-5)


def test_an_endless_generator_that_reuses_its_buffer_gets_right_answers_in_order(graph):
    def frames():
        inputs = request(0)
        for seed in itertools.count():
            inputs["x"][...] = request(seed)["x"]
            yield inputs

    with graph.map(frames(), in_flight=8) as results:
        assert_answers(list(itertools.islice(results, 30)), [graph.run(request(seed)) for seed in range(30)])
    assert "map runs this plan" in graph.explain()


def test_bad_inputs_and_rejected_values_reach_only_their_own_request():
    graph = trivium.compile(LOOKUP, budget=0)
    requests = [{"i": [1]}, {"j": [1]}, {"i": [2, 3]}, {"i": [99]}, None, {"i": [4]}] * 5
    results = list(graph.map(requests, return_exceptions=True))
    assert [type(each) for each in results] == [
        dict,
        *[trivium.DataError, dict, trivium.DataError],
        trivium.DataError,
        dict,
    ] * 5
    assert_answers(results[2::6], [expected(LOOKUP, {"i": np.array([2, 3])})] * 5)
    results = graph.map(requests[:3])
    next(results)
    with pytest.raises(trivium.DataError, match="'i' is missing"):
        next(results)
    assert next(results)["y"].shape == (2,)


@pytest.mark.parametrize("place", ["trivium.inputs.Inputs.check", "trivium.runtime.program.Program.run"])
def test_lack_of_memory_is_a_device_error(graph, monkeypatch, place):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(place, fail)
    with pytest.raises(trivium.DeviceError, match="ran out of memory"):
        next(graph.map([request(0)]))
    with pytest.raises(trivium.DeviceError, match="ran out of memory"):
        asyncio.run(graph.run_async(request(0)))


@pytest.mark.skipif(sys.platform != "linux", reason="only there do programs fork by default")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_maps_although_the_threads_stay_with_the_parent(graph):
    def check():
        results = asyncio.run(asyncio.wait_for(graph.run_async(request(0)), 30))
        assert_answers([results, *graph.map([request(0)] * 8)], [graph.run(request(0))] * 9)

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_initialisers_may_be_overridden_by_some_requests():
    model = parse("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=np.ones(2, np.float32))
    x, b = np.zeros(2, np.float32), np.zeros(2, np.float32)

    def requests():
        for number in range(6):
            b[...] = number
            yield {"x": x, "b": b} if number % 2 else {"x": x}

    assert [each["y"][0] for each in trivium.compile(model).map(requests())] == [1, 1, 1, 3, 1, 5]


def test_a_built_graph_maps_too():
    builder = trivium.create_context().create_graph_builder()
    graph = builder.build({"y": builder.relu(builder.input("x", [1], "float32"))})
    assert [each["y"][0] for each in graph.map({"x": [value]} for value in (-1.0, 2.0))] == [0, 2]


def test_run_async_gathers_isolates_errors_and_cancels(graph):
    async def main():
        calls = [graph.run_async(request(seed) if seed != 3 else {}) for seed in range(40)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(results.pop(3), trivium.DataError)
        assert_answers(results, [graph.run(request(seed)) for seed in range(40) if seed != 3])
        throughput = scheduler_of(graph)._throughput
        answered = throughput._plain.answered
        with TRAFFIC.held():
            tasks = [asyncio.create_task(graph.run_async(request(0))) for _ in range(20)]
            await asyncio.sleep(0)
            for task in tasks[:-1]:
                task.cancel()
            await asyncio.wait(tasks[:-1])
        assert_answers([await tasks[-1]], [graph.run(request(0))])
        assert throughput._plain.answered == answered + 1

    asyncio.run(main())


def test_close_ends_the_threads_and_later_requests():
    before = set(threading.enumerate())
    graph = trivium.compile(MODEL, devices=["onnxruntime"], budget=0)
    results = graph.map(itertools.repeat(request(0)))
    next(results)
    graph.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(trivium.DataError, match="closed"):
        list(results)
    with pytest.raises(trivium.DataError, match="closed"):
        graph.map([])


def test_the_process_exits_cleanly_in_the_middle_of_a_map_and_of_its_tuning(tmp_path, cache_dir):
    (tmp_path / "model.onnx").write_bytes(perceptron().SerializeToString())
    script = """if True:
        import numpy, trivium
        graph = trivium.compile("model.onnx", devices=["onnxruntime"], budget=0.5)
        results = graph.map([{"x": numpy.ones((128, 256), "float32")}] * 10**6)
        next(each for each in results if graph.statistics().tuning_seconds > 0.05)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
