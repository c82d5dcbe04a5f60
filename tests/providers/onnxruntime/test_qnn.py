"""Qualcomm's NPU: its real compiler and its float16 arithmetic, on its simulator."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

import trivium
from tests.providers.running import REFERENCE, DictionaryStore, error, find, normal, parse, prepare, refusals
from trivium.providers import registry
from trivium.providers.interface import Effort, Settings
from trivium.providers.isolation import trials
from trivium.providers.isolation.trials import trial_compile

QNN = "onnxruntime:qnn"
CONVOLUTION = "(float[1, 8, 6, 6] x) => (y) { c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Relu(c) }"

pytestmark = pytest.mark.usefixtures("qnn")


def test_it_is_an_emulated_npu_that_is_never_offered_unasked():
    device, _ = find(QNN)
    assert (device.kind, device.emulated, device.precisions) == ("npu", True, ("f16",))
    assert device not in registry.discover(True, ["onnxruntime"]).devices
    assert not registry.discover(False, ["onnxruntime"]).on_request


def test_it_computes_in_float16():
    model, x = parse(CONVOLUTION, w=normal(8, 8, 3, 3)), normal(1, 8, 6, 6)
    assert 1e-5 < error(prepare(QNN, model)(x)[0], prepare(REFERENCE, model)(x)[0]) < 1e-2
    square = prepare(QNN, parse("(float[2] x) => (y) { y = Mul(x, x) }"))(np.float32([3, 1000]))[0]
    assert square[0] == pytest.approx(9, 1e-3) and square[1] != pytest.approx(1e6, 0.1)
    assert "libQnnHtp" not in Path("/proc/self/maps").read_text()


def test_it_refuses_what_its_compiler_lacks_and_open_shapes():
    model = parse("(float[3, 3] x) => (y) { r = Relu(x) d = Det(r) y = Sigmoid(d) }")
    assert refusals(QNN, model) == {"Det": "onnxruntime:qnn leaves this Det to the CPU"}
    assert "needs static shapes" in refusals(QNN, parse("(float[n] x) => (y) { y = Relu(x) }"))["Relu"]


def test_a_trials_compile_is_loaded_and_not_repeated():
    store, x = DictionaryStore(), normal(1, 8, 6, 6)
    models = {key: parse(CONVOLUTION, w=normal(8, 8, 3, 3, seed=seed)) for seed, key in enumerate("ab")}
    for key, model in models.items():
        assert trial_compile(find(QNN)[0], model, Settings(), Effort(0, store, key)) is None
    stored = dict(store.entries)
    runs = {key: prepare(QNN, model, effort=Effort(0, store, key)) for key, model in models.items()}
    for key, model in models.items():
        assert error(runs[key](x)[0], prepare(REFERENCE, model)(x)[0]) < 1e-2
    # A compile would have been stored anew.
    assert len(stored) == store.hits == 2 and all(
        store.entries[name] is data for name, data in stored.items()
    )


def test_a_stored_compile_that_does_not_load_is_made_again():
    store, model, x = DictionaryStore(), parse(CONVOLUTION, w=normal(8, 8, 3, 3)), normal(1, 8, 6, 6)
    expected = prepare(QNN, model, effort=Effort(0, store, "key"))(x)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("context.onnx", b"from another toolchain")
    store.entries = dict.fromkeys(store.entries, archive.getvalue())
    np.testing.assert_equal(prepare(QNN, model, effort=Effort(0, store, "key"))(x), expected)
    assert archive.getvalue() not in store.entries.values()


@pytest.mark.parametrize("asked", [{"prefer": QNN}, {"pin": {"Conv": QNN, "Sigmoid": QNN}}])
def test_a_model_is_split_at_what_it_refuses_with_the_reason(asked):
    text = """(float[1, 8, 6, 6] x) => (y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)  d = Det(c)  y = Sigmoid(d)
    }"""
    model, x = parse(text, w=normal(8, 8, 3, 3) / 12), normal(1, 8, 6, 6)
    graph = trivium.compile(model, emulate=True, samples={"x": x}, budget=0, **asked)
    assert [each.device.kind for each in graph.plan.subgraphs] == ["npu", "cpu", "npu"]
    assert graph.plan.subgraphs[0].device.id == QNN
    assert error(graph.run({"x": x})["y"], prepare(REFERENCE, model)(x)[0]) < 1e-2
    assert "leaves this Det to the CPU" in " ".join(str(graph.explain(operations=True)).split())


def test_a_context_has_it_only_by_its_id():
    def has_it(**options):
        return QNN in [each.id for each in trivium.create_context(emulate=True, **options).devices]

    assert has_it(devices=[QNN]) and QNN in [each.id for each in trivium.devices(emulate=True)]
    assert not has_it(devices=["onnxruntime"]) and not has_it(prefer="npu")


def test_a_trial_on_it_does_not_spoil_one_on_wgpu(gpu):
    for device in (find(QNN)[0], gpu):
        assert trials.trial_compile(device, trials.smallest_model(), Settings(), Effort()) is None
