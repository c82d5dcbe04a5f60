"""Requests of changing sizes on devices that take only static shapes, and on either side of a crossover."""

import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import trivium
from tests.graph.open_models import layered, request
from tests.graphs import assert_right, expected, normal, parse
from tests.inspecting import settle, table
from trivium.graph.onnx.export import to_proto
from trivium.graph.padding import analysis
from trivium.profiles.estimate import default_profile
from trivium.profiles.machine import Machine
from trivium.profiles.profile import Profile
from trivium.tuner import policy

pytestmark = pytest.mark.filterwarnings("error:Trivium cannot honour")

ENCODER = to_proto(layered("embed_places", "attend_masked", "flat_dense"))
TOKENS = parse(
    "g (float[1, n, 256] x) => (float[1, n, 256] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }",
    w=normal(256, 256, scale=1 / 16),
)


def tokens(count):
    return {"x": normal(1, count, 256, seed=count)}


def kinds(graph, model, feeds, tolerance=1e-4):
    """Where each request ran. Its answer is checked too."""
    found = []
    for feed in feeds:
        assert_right(graph, model, feed, tolerance)
        found += graph.devices
        settle()
    return found


def bucket_shapes(graph):
    return sorted(
        route.preferred.specialised.sizes["x"][:2] for route in table(graph).fixed_routes().values()
    )


SMALL_REQUESTS = [request(*sizes) for sizes in ((3, 5), (3, 16), (1, 1), (2, 9))]


def test_a_device_that_takes_open_shapes_needs_no_bucket(gpu):
    graph = trivium.compile(ENCODER, emulate=True, prefer="wgpu")
    assert kinds(graph, ENCODER, SMALL_REQUESTS) == ["gpu"] * 4
    assert len(graph.plan.subgraphs) == 1 and bucket_shapes(graph) == []


def test_one_bucket_serves_every_smaller_request_as_one_subgraph():
    graph = trivium.compile(ENCODER, emulate=True, prefer="npu")
    assert kinds(graph, ENCODER, SMALL_REQUESTS, 1e-2) == ["npu"] * 4
    assert len(graph.plan.subgraphs) == 1 and bucket_shapes(graph) == [(3, 16)]
    assert "up to x.shape[0] = 3, x.shape[1] = 16, padded" in graph.explain()


@pytest.mark.parametrize(
    ("layer", "operation"),
    [("centre", "mean"), ("attend", "softmax"), ("convolve", "convolution"), ("scale_by_length", "scale")],
)
def test_a_model_that_padding_would_spoil_gets_exact_shapes_and_one_warning(layer, operation):
    model = to_proto(layered("dense", layer))
    graph = trivium.compile(model, emulate=True, prefer="npu")
    with pytest.warns(RuntimeWarning, match=f"prefer='npu'.*cannot be padded.*'{operation}'") as caught:
        places = kinds(graph, model, [request(2, length) for length in (9, 5, 7, 5, 5)], 1e-2)
    assert places == ["npu", "cpu", "cpu", "cpu", "npu"] and len(caught) == 1
    assert f"cannot be padded, because operation '{operation}'" in graph.explain()


def test_junk_in_the_padding_catches_what_the_analysis_misses(made_up, monkeypatch):
    made_up()
    monkeypatch.setitem(analysis._RULES, "Softmax", analysis._RULES["Tanh"])
    model = parse("g (float[1, n, 256] x) => (float[1, n, 256] y) { y = Softmax <axis = 1> (x) }")
    graph = trivium.compile(model, devices=["madeup"])
    assert kinds(graph, model, map(tokens, (9, 5, 20))) == ["gpu"] * 3
    assert "Requests of" not in graph.explain()


def test_a_request_that_padding_would_spoil_runs_as_it_is(made_up):
    made_up()
    graph, hidden = trivium.compile(ENCODER, prefer="madeup"), request(2, 6)
    hidden["mask"][0] = 0
    broadcast = request(2, 6) | {"mask": np.ones((1, 6), np.int64)}
    with pytest.warns(RuntimeWarning, match="This request cannot be padded"):
        assert kinds(graph, ENCODER, [request(2, 6), hidden, broadcast]) == ["gpu", "cpu", "cpu"]


def test_padding_that_overflows_does_not_reach_the_answer(made_up):
    """The mask's zero times the padding's infinity is a NaN."""
    made_up()
    model = parse(
        """g (float[n] x, float[n] mask) => (float[1] y) {
        a = Sub(x, mask)  b = Exp(a)  c = Mul(b, mask)  y = ReduceSum(c) }"""
    )
    graph = trivium.compile(model, devices=["madeup"])
    for values in ([1] * 8, [1, 2], [1, 89]):
        assert_right(graph, model, {"x": np.float32(values), "mask": np.ones(len(values), np.float32)})
    assert "Requests of" in graph.explain()


def test_buckets_follow_the_traffic_within_their_bound(made_up, monkeypatch):
    monkeypatch.setattr(policy, "MOST_SHAPES", 3)
    monkeypatch.setattr(policy, "BUCKET_TRAFFIC", 32)
    made_up()
    graph, random = trivium.compile(ENCODER, prefer="madeup", budget=0), np.random.default_rng(0)
    places = kinds(
        graph, ENCODER, [request(2, length) for length in (10, 40, 50, 64, *random.integers(2, 8, 40))]
    )
    assert places[:3] == ["gpu", "cpu", "cpu"] and set(places[3:]) == {"gpu"}
    assert bucket_shapes(graph)[0][1] <= 8 and bucket_shapes(graph)[-1] == (2, 64)
    kinds(graph, ENCODER, [request(2, 27)] * 4 * policy.BUCKET_TRAFFIC)
    assert (2, 27) in bucket_shapes(graph) and len(bucket_shapes(graph)) == 3


def test_a_bad_request_is_refused_and_bars_no_bucket(made_up):
    made_up()
    model = parse("g (int64[1, n] x) => (float[1, n, 4] y) { y = Gather(w, x) }", w=normal(9, 4))
    graph = trivium.compile(model, devices=["madeup"], samples=[{"x": np.ones((1, 2), np.int64)}], budget=0)
    with pytest.raises(trivium.DataError):
        graph.run({"x": np.full((1, 5), 9)})
    assert_right(graph, model, {"x": np.full((1, 5), 8)})
    assert bucket_shapes(graph) == [(1, 2), (1, 16)]


def test_map_and_samples_get_buckets(made_up):
    gpu = made_up()
    graph = trivium.compile(ENCODER, prefer="madeup", samples=[request(2, 4), request(2, 30)], budget=0)
    feeds = [request(2, length) for length in range(1, 7)]
    for outputs, feed in zip(graph.map(feeds), feeds, strict=True):
        np.testing.assert_allclose(outputs["y"], graph.run(feed)["y"], atol=1e-5, strict=True)
    assert list(graph.statistics().devices) == [gpu.device.id]


@pytest.mark.parametrize(("shapes", "compiled_for"), [("static", {"x": (1, 16, 256)}), ("open", None)])
def test_dispatch_serves_changing_shapes_with_one_plan(made_up, shapes, compiled_for):
    gpu, context = made_up(shapes=shapes), trivium.create_context(prefer="madeup")
    graph = context.compile(TOKENS)
    for count in (9, 5, 12):
        x, y = (context.create_tensor([1, count, 256]) for _ in range(2))
        context.write_tensor(x, tokens(count)["x"])
        context.dispatch(graph, {"x": x}, {"y": y})
        np.testing.assert_allclose(context.read_tensor(y), expected(TOKENS, tokens(count))["y"], atol=1e-4)
    (plan,) = graph.statistics().plans
    assert (plan.shapes, plan.requests, list(plan.devices)) == (compiled_for, 3, [gpu.device.id])
    assert gpu.compiles == 1


def test_an_empty_cache_does_not_cut_the_first_step_of_a_decoder():
    text = """g (float[1, n, 256] x, float[1, p, 256] past) => (float[1, m, 256] y) {
        a = MatMul(x, w)  present = Concat <axis = 1> (past, a)  y = MatMul(present, w) }"""
    model = parse(text, w=normal(256, 256, scale=1 / 16))
    graph = trivium.compile(model, emulate=True, prefer="npu")
    assert kinds(graph, model, [tokens(5) | {"past": normal(1, 0, 256)}], 1e-2) == ["npu"]


def test_a_saved_plan_brings_its_buckets(made_up, tmp_path):
    gpu, path = made_up(), tmp_path / "plan.json"
    graph = trivium.compile(ENCODER, prefer="madeup", budget=0)
    kinds(graph, ENCODER, [request(2, length) for length in (5, 20, 20)])
    graph.save_plan(path)
    assert [each["shapes"]["x"] for each in json.loads(path.read_text())["buckets"]] == [
        [2, 16, 4],
        [2, 32, 4],
    ]
    graph = trivium.compile(ENCODER, plan=path)
    compiles = gpu.compiles
    assert kinds(graph, ENCODER, [request(1, 3), request(2, 31), request(2, 33)]) == ["gpu", "gpu", "cpu"]
    assert gpu.compiles == compiles

    edited = json.loads(path.read_text())
    edited["buckets"][0]["shapes"]["mask"] = [2]
    path.write_text(json.dumps(edited))
    with pytest.raises(trivium.DataError, match=r"shapes\.mask"):
        trivium.compile(ENCODER, plan=path)


def test_a_preferred_device_that_refuses_most_of_the_arithmetic_gets_none(made_up):
    made_up().refused = {"MatMul"}
    graph = trivium.compile(TOKENS, prefer="madeup")
    with pytest.warns(RuntimeWarning, match=r"refuses \d+% of the arithmetic.*made-up refusal") as caught:
        assert kinds(graph, TOKENS, map(tokens, (3, 5, 5, 5))) == ["cpu"] * 4
    assert len(caught) == 1 and len(graph.plan.subgraphs) == 1


def test_a_preferred_device_that_is_not_here_is_mentioned_once():
    with pytest.warns(RuntimeWarning, match="matches no device") as caught:
        graph = trivium.compile(TOKENS, devices=["cpu"], prefer="npu")
        assert kinds(graph, TOKENS, map(tokens, (3, 5, 5))) == ["cpu"] * 3
    assert len(caught) == 1 and not table(graph).fixed_routes()


def test_a_device_that_takes_open_shapes_keeps_the_shape_arithmetic_and_compiles_once(made_up):
    gpu = made_up(shapes="open")
    graph = trivium.compile(ENCODER, prefer="madeup", budget=0)
    assert kinds(graph, ENCODER, [request(*sizes) for sizes in ((1, 3), (2, 40), (5, 7))]) == ["gpu"] * 3
    assert gpu.compiles == 1 and len(graph.plan.transfers) == 3


def test_one_that_refuses_the_shape_arithmetic_gets_buckets(made_up):
    made_up(shapes="open").refused = {"Shape"}
    graph = trivium.compile(ENCODER, prefer="madeup", budget=0)
    with warnings.catch_warnings(action="ignore"):
        assert kinds(graph, ENCODER, [request(2, length) for length in (3, 4, 5)]) == ["cpu", "cpu", "gpu"]
    assert len(graph.plan.subgraphs) == 1


def fast_gpu_with_a_slow_launch(device, folder):
    cpu = trivium.create_context(devices=["onnxruntime:cpu"]).devices[0]
    slow, fast = default_profile(cpu), default_profile(device)
    throughput = {name: 100 * rate for name, rate in slow.throughput.items()}
    fast = dataclasses.replace(fast, throughput=throughput, launch=1e-3)
    path = Path(folder, "profile.json")
    path.write_text(Profile(Machine.current(), (slow, fast), made_up=True).dumps())
    return path


@pytest.mark.parametrize("first", [4, 2000])
@pytest.mark.parametrize("shapes", ["static", "open"])
def test_a_profile_sends_short_requests_to_the_cpu_and_long_ones_to_the_gpu(made_up, tmp_path, shapes, first):
    gpu = made_up(shapes=shapes)
    profile = fast_gpu_with_a_slow_launch(gpu.device, tmp_path)
    graph = trivium.compile(TOKENS, devices=["onnxruntime:cpu", "madeup"], profile=profile)
    kinds(graph, TOKENS, map(tokens, (first, 2000, 4)))
    graph.tune()
    before = graph.statistics().devices
    assert kinds(graph, TOKENS, map(tokens, (3, 1900, 20, 1500, 2000))) == ["cpu", "gpu", "cpu", "gpu", "gpu"]
    after = graph.statistics().devices
    served = {name: each.requests - getattr(before.get(name), "requests", 0) for name, each in after.items()}
    assert served == {"onnxruntime:cpu": 2, gpu.device.id: 3}

    graph.save_plan(tmp_path / "plan.json")
    graph = trivium.compile(TOKENS, plan=tmp_path / "plan.json")
    assert kinds(graph, TOKENS, map(tokens, (1900, 3))) == ["gpu", "cpu"]


@pytest.mark.parametrize(("launch", "places"), [(1e-3, ["cpu", "gpu"]), (0.2, ["cpu", "cpu"])])
def test_unasked_a_bucket_gets_only_the_sizes_at_which_it_is_timed_as_faster(made_up, launch, places):
    gpu = made_up()
    gpu.seconds = lambda operation, precision: launch * (operation.name == "a_op")
    graph = trivium.compile(TOKENS, devices=["onnxruntime:cpu", "madeup"], budget=3)
    kinds(graph, TOKENS, map(tokens, (4001, 4005, 3990, 2)))
    graph.tune()
    assert kinds(graph, TOKENS, map(tokens, (3, 3900))) == places


def test_a_preferred_device_with_open_shapes_gets_no_rival_plans(made_up):
    gpu, other = made_up(shapes="open"), made_up("other")
    gpu.seconds = lambda operation, precision: 0.01 * (operation.name == "a_op")
    graph = trivium.compile(TOKENS, devices=["onnxruntime:cpu", "madeup", "other"], prefer="madeup", budget=3)
    kinds(graph, TOKENS, map(tokens, (2000, 1990, 4)))
    graph.tune()
    assert kinds(graph, TOKENS, map(tokens, (3, 1900))) == [gpu.device.kind] * 2
    assert "Requests of" not in graph.explain() and other.compiles == 0
