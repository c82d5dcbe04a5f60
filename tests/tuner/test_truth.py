"""The truth is the model as written, and a model that amplifies rounding is verified region by region."""

import numpy as np
import pytest

import trivium
from tests.graphs import normal, parse, perceptron
from tests.inspecting import explanation, outcomes
from trivium.providers import isolation
from trivium.providers.onnxruntime import session
from trivium.tuner import policy
from trivium.tuner.verify.accuracy import error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def quantised_weights(rows=64, width=512):
    codes, scale = normal(width, width, scale=30).astype(np.int8), np.full(width, 0.01, np.float32)
    body = "w = DequantizeLinear<axis = 1>(codes, scale) y = MatMul(x, w)"
    text = f"g (float[{rows}, {width}] x) => (y) {{ {body} }}"
    x = normal(rows, width, seed=1)
    return parse(text, codes=codes, scale=scale), {"x": x}, x.astype(float) @ (codes * scale)


def chaotic(layers=24):
    """Each layer multiplies a difference by about two."""
    body = " ".join(f"m{i} = MatMul(s{i}, w) s{i + 1} = Sin(m{i})" for i in range(layers))
    return parse(f"g (float[32, 128] s0) => (s{layers}) {{ {body} }}", w=normal(128, 128, scale=0.25))


@pytest.mark.parametrize("prefer", ["onnxruntime:cpu", "openvino:cpu"])
def test_an_engine_that_computes_quantised_weights_exactly_is_accepted(prefer):
    model, feed, right = quantised_weights()
    graph = trivium.compile(model, samples=[feed], prefer=prefer, budget=0)
    assert graph.plan.placement["y_op"].id == prefer
    assert error(graph.run(feed)["y"], np.float32(right)) < 1e-5


def test_the_cost_of_exactness_is_told_once_with_the_tolerance_that_buys_it_back(cache_dir, monkeypatch):
    # Which is faster is for the benchmarks.
    monkeypatch.setattr(policy, "WORTH_A_WARNING", -10.0)
    model, feed, right = quantised_weights()
    options = {"samples": [feed], "devices": ["onnxruntime:cpu"], "budget": 2}
    with pytest.warns(RuntimeWarning, match=r"as written takes .* tolerance=0\.0\d allows") as caught:
        graph = trivium.compile(model, **options)
    assert len(caught) == 1 and error(graph.run(feed)["y"], np.float32(right)) < 1e-5
    tolerance = float(str(caught[0].message).rpartition("=")[2].split()[0])
    loose = trivium.compile(model, tolerance=tolerance, **options)
    assert outcomes(loose)["onnxruntime:cpu, inexact"].split()[0] in ("won", "slower", "tied", "no")


def test_a_fault_of_the_optimiser_lowers_its_level(cache_dir, monkeypatch):
    monkeypatch.setattr(session, "misfiring_rewrites", lambda model: [])
    text = """g (float[256, 512] x) => (y) { m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, four)
        v = ReduceMean(p, last) e = Add(v, epsilon) s = Sqrt(e) n = Div(d, s) g = Mul(n, w) y = Add(g, w) }"""
    model = parse(text, last=[-1], four=np.float32(4), epsilon=np.float32(1e-5), w=np.ones(512, np.float32))
    x = normal(256, 512)
    graph = trivium.compile(model, samples=[{"x": x}], prefer="onnxruntime:cpu", budget=0)
    centred = x - x.mean(1, keepdims=True)
    assert error(graph.run({"x": x})["y"], centred / np.sqrt((centred**4).mean(1, keepdims=True)) + 1) < 1e-4
    assert "optimiser changed the answer" in graph.explain()


@pytest.mark.parametrize("prefer", ["onnxruntime:cpu", "openvino:cpu"])
def test_a_model_that_amplifies_rounding_keeps_its_engine_and_is_warned_of_once(prefer, cache_dir):
    feed = {"s0": normal(32, 128)}
    for _ in ("tuned", "cached"):
        with pytest.warns(RuntimeWarning, match="amplifies rounding") as caught:
            graph = trivium.compile(chaotic(), samples=[feed], prefer=prefer, budget=0)
            graph.run(feed)
        assert len(caught) == 1
        assert [each.device.id for each in graph.plan.subgraphs] == [prefer]
        assert "region by region" in graph.explain()
    if prefer == "openvino:cpu":
        assert explanation(graph).error > 1e-2


def test_a_wrong_region_of_such_a_model_is_still_found(made_up):
    made_up().wrong = {"m13_op"}
    with pytest.warns(RuntimeWarning, match="amplifies rounding"):
        graph = trivium.compile(chaotic(), samples=[{"s0": normal(32, 128)}], prefer="madeup", budget=0)
    lost = [name for name, device in graph.plan.placement.items() if device.id != "madeup:0"]
    assert "m13_op" in lost and len(lost) <= 12


def test_such_a_model_stays_on_the_gpu_with_its_shape_arithmetic(gpu, monkeypatch):
    trials = []
    monkeypatch.setattr(isolation, "trial_compile", lambda device, piece, *_, **__: trials.append(piece))
    layers = " ".join(
        f"m{i} = MatMul(s{i}, w) r{i} = Reshape(m{i}, sizes) s{i + 1} = Sin(r{i})" for i in range(24)
    )
    text = f"g (float[n, 128] s0) => (s24) {{ sizes = Shape(s0) {layers} }}"
    graph = trivium.compile(parse(text, w=normal(128, 128, scale=0.25)), prefer="wgpu", emulate=True)
    with pytest.warns(RuntimeWarning, match="amplifies rounding"):
        graph.run({"s0": normal(32, 128)})
    assert graph.devices == ["gpu"]
    assert {piece.outputs for piece in trials} == {("s24",)}  # Its regions need no trials of their own.


@pytest.mark.parametrize("device", ["openvino:cpu", "wgpu:0"])
def test_an_exact_engine_is_accepted_where_the_model_lets_the_reference_round(gpu, device):
    codes = np.random.default_rng(0).integers(0, 256, (64, 4, 16), np.uint8)
    scales, x = normal(64 * 4, scale=0.1), normal(8, 128, seed=1)
    model = parse(
        """g (float[8, 128] x) => (float[8, 64] y) {
            y = com.microsoft.MatMulNBits<K = 128, N = 64, bits = 4, block_size = 32, accuracy_level = 4>(
                x, codes, scales) }""",
        codes=codes,
        scales=scales,
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    weights = (np.stack([codes & 15, codes >> 4], -1).reshape(-1, 32) - 8.0) * scales[:, None]
    graph = trivium.compile(model, samples=[{"x": x}], prefer=device, emulate=True, budget=0)
    assert [each.device.id for each in graph.plan.subgraphs] == [device]
    assert error(graph.run({"x": x})["y"], np.float32(x @ weights.reshape(64, 128).T)) < 1e-4


def test_sums_of_whole_numbers_are_not_taken_for_amplified_rounding():
    """As in a speech model, whose durations give the length of its output."""
    text = """g (float[64] x) => (y) {
        e = Exp(x)  d = Ceil(e)  ends = CumSum(d, axis)  later = Add(ends, one)  total = ReduceSum(later)
        count = Floor(total)  steps = Floor(ends)  y = Concat <axis = 0> (count, steps) }"""
    model, feed = parse(text, axis=np.array(0), one=np.float32(1)), {"x": normal(64)}
    graph = trivium.compile(model, samples=[feed], prefer="openvino:cpu", budget=0)
    assert "amplifies" not in graph.explain()


def test_an_ordinary_model_and_an_exact_tie_get_no_warning():
    assert "amplifies" not in trivium.compile(perceptron(), prefer="openvino:cpu", budget=0).explain()
    model = parse("g (float[64] x) => (y) { q = Div(x, d) y = Floor(q) }", d=np.float32(41))
    x = np.arange(64, dtype=np.float32) * 41
    assert "amplifies" not in trivium.compile(model, samples=[{"x": x}], prefer="openvino:cpu").explain()
