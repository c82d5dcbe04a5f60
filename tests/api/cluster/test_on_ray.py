"""Replicas, stages, Ray Data and Ray Serve on one real cluster of three nodes, which all tests here share."""

import asyncio
import contextlib
import os
import runpy
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import trivium
from tests.decoders import assert_follows, decoder, looped, steps
from tests.graphs import expected, normal, parse, perceptron
from tests.speeds import profile_file
from trivium import cluster as on_ray
from trivium.cluster.runtime import private_settings
from trivium.mobilenet import mobilenet_v2
from trivium.tuner.verify.accuracy import error

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
QUICK = {"budget": 0, "devices": ["onnxruntime", "numpy"]}
PATIENCE = 120

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

# Its tensors are large enough to live in a node's object store, and so to be lost with the node.
MODEL = perceptron(layers=4, rows=128, width=256)


class Nodes:
    """A head with no CPUs, and two nodes with two each."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        self._sizes = {"object_store_memory": 200 << 20, "memory": 2 << 30}
        head = {"num_cpus": 0, "include_dashboard": False, **self._sizes}
        self.cluster = Cluster(initialize_head=True, head_node_args=head)
        self.replenish()

    def replenish(self):
        while len(self.cluster.worker_nodes) < 2:
            self.cluster.add_node(num_cpus=2, **self._sizes)

    def kill(self, node_id):
        node = next(node for node in self.cluster.worker_nodes if node.node_id == node_id)
        self.cluster.remove_node(node, allow_graceful=False)


@pytest.fixture(scope="module")
def running():
    # Ray's sockets live in this folder, so its path must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
        private_settings(),
    ):
        import ray

        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_worker_niceness", "0")  # By default, any other load starves the workers.
        patch.setenv("RAY_health_check_period_ms", "500")
        patch.delenv("RAY_ADDRESS", raising=False)
        nodes = Nodes()
        try:
            ray.init(nodes.cluster.address, logging_level="warning")
            yield nodes
        finally:
            ray.shutdown()
            nodes.cluster.shutdown()


@pytest.fixture
def nodes(running):
    running.replenish()
    return running


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def all_cpus_are_free():
    import ray

    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def assert_close(outputs, wanted):
    assert list(outputs) == list(wanted)
    assert max(error(outputs[name], wanted[name]) for name in wanted) <= 1e-4


def assert_stream_survives(graph, mishap, count=60):
    """Every request is different, so a lost, repeated or misplaced answer is a wrong one."""
    requests = [{"x": normal(128, 256, seed=seed)} for seed in range(count)]
    alone, buffer = trivium.compile(MODEL, **QUICK), np.empty((128, 256), np.float32)

    def source():
        for position, request in enumerate(requests):
            if position == count // 2:
                mishap()
            buffer[:] = request["x"]
            yield {"x": buffer}

    for outputs, request in zip(graph.map(source()), requests, strict=True):
        assert_close(outputs, alone.run(request))


def test_replicas_answer_as_one_process_does_and_outlive_their_workers(nodes):
    import ray

    x = normal(128, 256)
    with trivium.distribute(MODEL, replicas=2, **QUICK) as graph:
        outputs = graph.run({"x": x})
        assert_close(outputs, expected(MODEL, {"x": x}))
        assert outputs["y"].flags.writeable and outputs["y"].flags.owndata
        assert_close(asyncio.run(graph.run_async({"x": x.tolist()})), outputs)

        with pytest.raises(trivium.DataError, match=r"input 'x' has shape \(256,\)"):
            graph.run({"x": x[0]})
        answers = list(graph.map([{"x": x}, {"z": x}, {"x": x}], return_exceptions=True))
        assert [type(each) for each in answers] == [dict, trivium.DataError, dict]

        assert_stream_survives(graph, lambda: None)
        workers = graph.workers
        assert all(each.requests > 0 and each.threads == 1 and each.pid != os.getpid() for each in workers)
        assert graph.devices == {each.node: ["cpu"] for each in workers}
        assert len(graph.devices) == 2
        assert all(f"on node {each.node[:8]}" in graph.explain() for each in workers)

        assert_stream_survives(graph, psutil.Process(workers[0].pid).kill)
        until(lambda: graph.workers[0].restarts == 1 and graph.workers[0].devices)

        # Unlike a crash, this tells Ray not to restart the actor.
        assert_stream_survives(graph, lambda: ray.kill(graph._fleet.members[1]._actor))
        until(lambda: graph.workers[1].restarts == 1 and graph.workers[1].devices)

        doomed = graph.workers[0].node
        assert_stream_survives(graph, lambda: nodes.kill(doomed))
        until(lambda: all(each.devices and each.node != doomed for each in graph.workers))
        pids = [each.pid for each in graph.workers]

    until(lambda: all_cpus_are_free() and not any(map(psutil.pid_exists, pids)))
    with pytest.raises(trivium.DataError, match="closed"):
        graph.run({"x": x})


def test_stages_hold_their_own_weights_and_outlive_their_workers(nodes):
    with trivium.distribute(MODEL, stages=2, **QUICK) as graph:
        workers = graph.workers
        weights = [each.weight_bytes for each in workers]
        assert sum(weights) == 4 * 256 * 256 * 4 and min(weights) > 0
        assert len(graph.devices) == 2
        assert "checked end to end on 2 inputs" in graph.explain()
        assert "measured link" in graph.explain()

        assert_stream_survives(graph, psutil.Process(workers[1].pid).kill)
        assert_stream_survives(graph, lambda: nodes.kill(workers[0].node))
        assert workers[0].node not in graph.devices
        assert "a stage has restarted since" in graph.explain()

        # With no node left, requests fail in bounded time. They succeed again once there is one.
        for member in graph._fleet.members:
            member._timeout = 1
        request = {"x": normal(128, 256)}
        nodes.kill(*graph.devices)
        with pytest.raises(trivium.DeviceError, match=r"has not come back: Ray did not start stage"):
            graph.run(request)
        nodes.replenish()
        until(lambda: all(each.devices for each in graph.workers))
        assert_close(graph.run(request), expected(MODEL, request))


def test_stages_carry_open_shapes_skip_connections_and_errors(nodes):
    model = parse(
        """g (int64[N] ids, float[N, 64] z)
            => (float[N, 64] y, float[N, 64] early, int64[N] ids, float[1] k) {
            early = Gather(table, ids)
            a = MatMul(early, w0) b = Tanh(a) c = MatMul(b, w1) d = Add(c, early) y = Mul(d, z)
        }""",
        table=normal(10, 64),
        w0=normal(64, 64, seed=1),
        w1=normal(64, 64, seed=2),
        k=normal(1),
    )
    requests = [{"ids": np.arange(size), "z": normal(size, 64)} for size in (3, 11, 7, 1)]
    with trivium.distribute(model, stages=3, pin={"Tanh": "numpy"}, **QUICK) as graph:
        assert "not checked yet" in graph.explain()
        with pytest.raises(trivium.DataError):
            graph.run(requests[1])
        answers = list(graph.map(requests, return_exceptions=True))
        assert type(answers.pop(1)) is trivium.DataError
        for outputs, request in zip(answers, requests[:1] + requests[2:], strict=True):
            assert_close(outputs, expected(model, request))
        assert "checked end to end on 1 input" in graph.explain()
        assert [each.restarts for each in graph.workers] == [0, 0, 0]


def offer_integer_device(worker):
    """Runs in an actor. As in `test_accuracy.py`, each rounded value saves most of a product's time."""
    from tests.doubles import MadeUp
    from trivium.profiles import estimate, measure
    from trivium.providers.registry import registered

    if not hasattr(worker, "integer_device"):
        provider, costs = MadeUp(), {"MatMul": 3e-3, "QuantizeLinear": -2.5e-3}
        provider.seconds = lambda operation, precision: costs.get(operation.op_type, 0.0)
        measure.measure_device = estimate.default_profile
        worker.integer_device = contextlib.ExitStack()
        worker.integer_device.enter_context(registered(provider))


@pytest.fixture
def integer_device(nodes, made_up, monkeypatch):
    """Every worker has a made-up device on which int8 is sure to be faster."""
    from trivium.cluster.member import Member, receive

    made_up()
    place = Member.place

    async def equipped(member):
        site = await place(member)
        await receive(member.submit("__ray_call__", offer_integer_device))
        return site

    monkeypatch.setattr(Member, "place", equipped)
    return {"stages": 2, "devices": ["madeup"], "budget": 30}


def requests_of(count, first=0):
    return [{"x": normal(128, 256, seed=first + seed)} for seed in range(count)]


def decibels(graph, model):
    """On inputs that tuning never saw."""
    pairs = [(graph.run(each)["y"], expected(model, each)["y"]) for each in requests_of(6, first=100)]
    noise = np.mean([np.square(ours - theirs).sum() / np.square(theirs).sum() for ours, theirs in pairs])
    return -10 * np.log10(noise + 1e-30)


def test_stages_meet_an_accuracy_goal_together_and_again_after_a_restart(integer_device):
    with trivium.distribute(MODEL, accuracy={"snr": 20}, samples=requests_of(8), **integer_device) as graph:
        assert 20 <= decibels(graph, MODEL) < 60
        assert "for a goal of 20.0 dB, end to end on 4 samples that did not" in graph.explain()
        psutil.Process(graph.workers[1].pid).kill()
        assert 20 <= decibels(graph, MODEL) < 60
        assert graph.workers[1].restarts == 1 and "restarted since" not in graph.explain()


def test_a_stage_whose_error_a_later_one_magnifies_gets_a_tighter_goal(integer_device):
    # Each stage gets one weight. The sine of large values turns the first's slight error into a large one.
    model = parse(
        "g (float[128, 256] x) => (float[128, 256] y) { a = MatMul(x, w) b = Mul(a, large) y = Sin(b) }",
        w=normal(256, 256, scale=1 / 16),
        large=normal(128, 256, seed=1, scale=30),
    )
    with trivium.distribute(model, accuracy={"snr": 20}, samples=requests_of(8), **integer_device) as graph:
        assert decibels(graph, model) >= 20
        assert "that took tighter goals for the stages" in graph.explain()


def test_stages_are_exact_where_no_fewer_bits_meet_the_goal(integer_device):
    options = {"accuracy": lambda ours, theirs: False, "samples": requests_of(8), **integer_device}
    with trivium.distribute(MODEL, **options) as graph:
        assert decibels(graph, MODEL) > 80
        assert "exact, since no plans with fewer bits meet the accuracy goal" in graph.explain()


def test_stages_meet_an_accuracy_goal_on_the_real_engines_with_open_shapes(nodes):
    model, options = perceptron(layers=4, rows="N", width=256), {"budget": 4, "devices": ["onnxruntime"]}
    samples = [{"x": normal(64 + 8 * seed, 256, seed=seed)} for seed in range(8)]
    with trivium.distribute(model, stages=2, accuracy={"snr": 20}, samples=samples, **options) as graph:
        assert decibels(graph, model) >= 20
        assert "end to end on 4 samples" in graph.explain()


def test_a_slow_worker_gets_less_work_and_a_deadly_request_fails_alone(nodes, tmp_path):
    slow = tmp_path / "slow"

    def fickle(x):
        if x[0] == -1:
            os._exit(1)
        time.sleep(0.1 if slow.exists() and slow.read_text() == str(os.getpid()) else 0.005)
        return x + 1

    model = parse("g (float[1] x) => (float[1] y) { y = trivium.custom.Fickle(x) }")
    model.opset_import.add(domain="trivium.custom", version=1)
    operators = [trivium.CustomOperator("Fickle", function=fickle)]
    with trivium.distribute(
        model, replicas=2, custom_operators=operators, samples={"x": [0]}, **QUICK
    ) as graph:
        slow.write_text(str(graph.workers[0].pid))
        assert [each["y"][0] for each in graph.map({"x": [n]} for n in range(120))] == list(range(1, 121))
        assert 2 * graph.workers[0].requests < graph.workers[1].requests

        answers = list(graph.map(({"x": [n]} for n in (1, 2, -1, 3, 4)), return_exceptions=True))
        deadly = answers.pop(2)
        assert isinstance(deadly, trivium.DeviceError) and "it is the likely cause" in str(deadly)
        assert [each["y"][0] for each in answers] == [2, 3, 4, 5]


def test_a_frozen_replica_is_passed_over_and_replaced(nodes):
    with trivium.distribute(MODEL, replicas=2, **QUICK) as graph:
        graph._fleet.members[0].patience = 5
        frozen, times = psutil.Process(graph.workers[0].pid), []
        try:
            assert_stream_survives(graph, lambda: (frozen.suspend(), times.append(time.monotonic())))
            assert time.monotonic() - times[0] < 30  # Ray itself notices after a minute, if at all.
            assert graph.workers[0].devices == [] or graph.workers[0].restarts == 1
            until(lambda: graph.workers[0].restarts == 1 and graph.workers[0].devices)
            until(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                frozen.kill()
        assert_stream_survives(graph, lambda: None, count=10)


def test_an_impossible_request_fails_with_its_cause_and_frees_what_it_took(nodes):
    with pytest.raises(trivium.UnsupportedError, match="5 replicas of 1 CPU each cannot be placed"):
        trivium.distribute(MODEL, replicas=5)
    with pytest.raises(trivium.UnsupportedError, match=r"1 intel_npu each cannot be placed.*0 intel_npu"):
        trivium.distribute(MODEL, stages=2, resources={"intel_npu": 1})
    with pytest.raises(trivium.DeviceError, match=r"did not start replica 1 within 0\.5 s\. It needs 3 CPU"):
        trivium.distribute(MODEL, replicas=1, cpus=3, timeout=0.5)
    with pytest.raises(trivium.DeviceError, match="matches no device on this machine"):
        trivium.distribute(MODEL, replicas=1, devices="onnxruntime:absent")
    until(all_cpus_are_free)


def test_the_ray_data_example(nodes):
    found = runpy.run_path(str(EXAMPLES / "ray_data_batches.py"))
    alone = trivium.compile(mobilenet_v2(size=32, width=0.25), **QUICK)
    assert sorted(found["logits"]) == list(range(20))
    for number, image in enumerate(found["images"]):
        assert error(found["logits"][number], alone.run({"pixel_values": image[None]})["logits"][0]) <= 1e-4


def test_the_distribute_example(nodes):
    found = runpy.run_path(str(EXAMPLES / "ray_distribute.py"))
    alone = trivium.compile(found["model"], **QUICK)
    wanted = [alone.run(request)["logits"].argmax() for request in found["requests"]]
    assert found["classes"] == found["staged"] == wanted


def test_serve_merges_requests_and_the_serve_example_runs(nodes, monkeypatch):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("PORT", str(port))
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    model = parse(
        "g (int64[B, L] ids) => (float[B, L, 512] y) { e = Gather(table, ids) y = MatMul(e, w) }",
        table=normal(10, 512),
        w=normal(512, 512),
    )
    handle = serve.run(on_ray.deployment(model.SerializeToString(), **QUICK), name="mixed", route_prefix="/m")
    random, alone = np.random.default_rng(0), trivium.compile(model, **QUICK)
    requests = [{"ids": random.integers(10, size=(1, 20 + n % 2))} for n in range(60)]

    def has_merged():
        calls = [handle.run.remote(request) for request in requests[:30]]
        bad = handle.run.remote({"ids": np.full((1, 20), 99)})
        calls += [handle.run.remote(request) for request in requests[30:]]
        for call, request in zip(calls, requests, strict=True):
            assert_close(call.result(), alone.run(request))
        with pytest.raises(trivium.DataError):
            bad.result()
        return "merged batches, of up to" in handle.explain.remote().result()

    until(has_merged)
    import tritonclient.http

    assert tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}/m").is_model_ready("model")

    found = runpy.run_path(str(EXAMPLES / "ray_serve_app.py"))
    wanted = expected(mobilenet_v2(size=32, width=0.25), {"pixel_values": found["image"]})["logits"]
    assert error(found["logits"], wanted) <= 1e-4
    assert error(np.float32([found["served"]]), wanted) <= 1e-4


def test_two_stages_keep_their_caches_on_the_gpu_that_a_profile_chooses(nodes, gpu, tmp_path):
    ids, model = ["onnxruntime:cpu", "wgpu:0"], decoder("group_query", layers=4)
    profile = profile_file(tmp_path, ids, {"cpu": (1e6, 1e-6), "gpu": (1e11, 1e-6)})
    with trivium.distribute(model, stages=2, emulate=True, devices=ids, profile=profile) as graph:
        assert_follows(graph.stream(), model, list(steps(model, [5, 1, 1])))
        assert graph.explain().count("carried tensors stay in the memory of wgpu") == 2


@pytest.mark.parametrize("layout", ["stages", "replicas"])
def test_a_stream_keeps_its_caches_on_the_workers_and_never_outlives_one(nodes, layout, monkeypatch):
    from trivium.cluster.member import Member

    model, sent, submit = decoder("group_query", layers=4), set(), Member.submit
    feeds = list(steps(model, [5, 1, 1, 1]))
    wanted, state = looped(model, feeds)

    def watched(self, method, *arguments, **options):
        if method == "step" and arguments[1] is None:
            sent.update(arguments[2])
        return submit(self, method, *arguments, **options)

    monkeypatch.setattr(Member, "submit", watched)
    with (
        trivium.distribute(model, **{layout: 2}, **QUICK) as graph,
        graph.stream(last_position=True) as stream,
    ):
        for feed, logits in zip(feeds, wanted, strict=True):
            assert_close(stream.run(feed), {"logits": logits[:, -1:]})
        assert_close(stream.state(), state)
        assert sent == {"input_ids", "attention_mask"}

        psutil.Process(graph.workers[0].pid).kill()
        for _ in range(2):
            with pytest.raises(trivium.DeviceError, match=r"reset\(\)"):
                stream.run(feeds[-1])
        until(lambda: graph.workers[0].restarts and graph.workers[0].devices)
        stream.reset()
        assert_close(stream.run(feeds[0]), {"logits": wanted[0][:, -1:]})
    until(all_cpus_are_free)
