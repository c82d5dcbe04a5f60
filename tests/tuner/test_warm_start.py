"""What a process with a warm cache is spared."""

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse
from tests.providers.running import run_python
from trivium.providers import registry
from trivium.providers.onnxruntime import engine
from trivium.providers.openvino import blobs, compiler
from trivium.runtime import specialised
from trivium.tuner import recall


@pytest.fixture
def model():
    return parse("g (float[256, 512] x) => (float[256, 512] y) { y = MatMul(x, w) }", w=normal(512, 512))


@pytest.fixture
def no_discovery(monkeypatch):
    """Once called, looking for devices fails the test."""
    return lambda: monkeypatch.setattr(registry, "discover", lambda *_, **__: pytest.fail("discovery"))


def test_a_second_process_loads_only_the_engine_of_its_plan(cache_dir, tmp_path, model):
    path = tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    code = f"""
import sys, numpy, trivium
trivium.compile({str(path)!r}, devices=["openvino:cpu"], budget=0).run({{"x": numpy.ones((256, 512), "f")}})
print(*[name for name in ("onnxruntime", "openvino", "wgpu", "psutil", "rich") if name in sys.modules])
"""
    assert "onnxruntime" in run_python(code)
    assert run_python(code) == "openvino"


def test_a_plan_for_the_cpu_is_revived_from_its_blob_without_discovery(
    cache_dir, model, monkeypatch, no_discovery
):
    monkeypatch.setattr(blobs, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(blobs, "_BYTES_A_SECOND", np.inf)
    first = trivium.compile(model, devices=["openvino:cpu"], budget=0)
    no_discovery()
    monkeypatch.setattr(compiler, "convert", None)
    second = trivium.compile(model, devices=["openvino:cpu"], budget=0)
    assert second.plan.subgraphs[0].device == first.plan.subgraphs[0].device
    assert_right(second, model, {"x": normal(256, 512)})


def test_a_remembered_device_counts_only_while_the_same_engine_loads(monkeypatch):
    device = registry.discover(False, ["onnxruntime"]).devices[0]
    assert registry.still_has(device)
    with registry.registered(registry.provider("onnxruntime")):
        assert not registry.still_has(device)
    monkeypatch.setattr(engine.load(), "__version__", "0.1")
    assert not registry.still_has(device)
    monkeypatch.setattr(engine, "load", lambda: __import__("an_engine_that_is_gone"))
    assert not registry.still_has(device)


@pytest.mark.parametrize("sampled", [True, False])
def test_a_model_that_gains_nothing_from_fixed_shapes_is_not_folded_for_them_again(
    cache_dir, monkeypatch, no_discovery, sampled
):
    model = parse(
        "g (float[n, 512] x) => (int64[2, k] y) { a = MatMul(x, w)  r = Relu(a)  y = NonZero(r) }",
        w=np.eye(512, dtype="f"),
    )
    feed = {"x": normal(256, 512)}
    options = {"devices": ["onnxruntime:cpu"], "budget": 0.05, "samples": [feed] if sampled else None}
    options["background"] = False
    monkeypatch.setattr(recall, "_FEW_OPERATIONS", 0)
    trivium.compile(model, **options).run(feed)
    no_discovery()
    monkeypatch.setattr(specialised, "fold", None)
    assert_right(trivium.compile(model, **options), model, feed)


@pytest.mark.parametrize(
    ("seconds", "megabytes", "kept"), [(0.01, 1, False), (0.3, 90, True), (4, 3000, False), (60, 3000, True)]
)
def test_a_blob_is_kept_where_reading_it_beats_compiling(seconds, megabytes, kept):
    device = registry.discover(False, ["openvino"]).devices[0]
    each = blobs.Blobs(device, {})
    each.weigh(seconds, megabytes * 10**6)
    assert each._worthwhile == kept
