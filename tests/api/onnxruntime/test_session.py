"""`InferenceSession`, against onnxruntime's own."""

import queue
import runpy
import sys
import wave
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import trivium
from tests.graphs import normal, parse
from trivium.compiled import scheduler_of
from trivium.graph.onnx.hub import HubFile
from trivium.tuner.verify.accuracy import error

CPU = "CPUExecutionProvider"
MODEL = parse(
    "g (float[batch, 3] x) => (float[batch, 4] y, int64[batch, 1] best) {"
    "a = MatMul(x, w)  y = Softmax(a)  best = ArgMax <axis = 1> (y) }",
    w=normal(3, 4),
)
MODEL.producer_name, MODEL.domain, MODEL.doc_string, MODEL.model_version = "maker", "org.example", "about", 7
MODEL.graph.doc_string = "the graph"
helper.set_model_props(MODEL, {"labels": "a,b,c,d"})
BYTES, FEED = MODEL.SerializeToString(), {"x": normal(2, 3)}


def classifier():
    """The form that scikit-learn's exporter gives: a label, and a list of dicts."""
    model = parse(
        """g (float[?, 2] x) => (int64[?] label, seq(map(int64, float)) odds) {
        label, scores = ai.onnx.ml.LinearClassifier
            <classlabels_ints = [3, 5], coefficients = [1.0, 2.0, -1.0, 0.5], intercepts = [0.0, 0.1]> (x)
        odds = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]> (scores) }"""
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


@pytest.fixture(scope="module")
def session():
    return trivium.InferenceSession(BYTES)


@pytest.fixture(scope="module")
def wanted():
    return onnxruntime.InferenceSession(BYTES).run(None, FEED)


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        classifier(),
        parse("g (float[2] x, float[2] w) => (float[2] y, float[2] w) { y = Add(x, w) }", w=normal(2)),
        parse("g (float[?, n] x, float s) => (float[a, b] y, float[] z) { y = Mul(x, s)  z = Neg(x) }"),
        parse("g (float[2, 3] x) => (float[a, b] y, int64[?, ?] z) { y = Neg(x)  z = NonZero(x) }"),
        parse("g (float16[] x, string[1] s, bool b) => (y, t, b) { y = Abs(x)  t = Identity(s) }"),
        parse("g (seq(double[n]) s, optional(uint8[2]) o) => (s, has) { has = OptionalHasElement(o) }"),
        parse("g (float[-1, 3] x) => (float[-1, 3] y) { y = Neg(x) }"),
    ],
)
def test_it_describes_a_model_as_onnxruntime_does(model):
    model.model_version = 7  # Where there is none, onnxruntime reports the largest integer.
    ours, theirs = (each.InferenceSession(model.SerializeToString()) for each in (trivium, onnxruntime))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
    for field in (name for name in dir(theirs.get_modelmeta()) if not name.startswith("_")):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == [CPU] and ours.get_provider_options() == {CPU: {}}


def test_outputs_come_in_the_order_asked_for(session, wanted):
    assert error(session.run(None, FEED), wanted) == error(session.run([], FEED), wanted) == 0
    assert error(session.run(["best", "y"], FEED, onnxruntime.RunOptions()), wanted[::-1]) == 0
    assert error(session.run(output_names=("y",), input_feed={"x": FEED["x"].tolist()}), wanted[:1]) == 0
    for names, message in [(["z"], "'z' is not an output"), ("y", "expected a list")]:
        with pytest.raises(trivium.DataError, match=message):
            session.run(names, FEED)


def test_a_classifiers_dicts():
    data, feed = classifier().SerializeToString(), {"x": normal(3, 2)}
    outputs = trivium.InferenceSession(data).run(None, feed)
    assert error(outputs, onnxruntime.InferenceSession(data).run(None, feed)) == 0


def test_an_input_that_is_declared_a_scalar_may_have_any_shape():
    data = parse("g (float k, float[2] x) => (float[] y) { a = Neg(k)  y = Mul(a, x) }").SerializeToString()
    ours, theirs = trivium.InferenceSession(data), onnxruntime.InferenceSession(data)
    for shape in [(), (1,), (3, 1), ()]:
        feed = {"k": np.full(shape, 2, np.float32), "x": normal(2)}
        assert error(ours.run(None, feed), theirs.run(None, feed)) == 0
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    with pytest.raises(trivium.DataError, match="'x' has shape"):
        ours.run(None, {"k": normal(1), "x": normal(3)})


def test_ort_values(session, wanted):
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"])}
    assert error(session.run(None, feed), wanted) == 0
    assert error([value.numpy() for value in session.run_with_ort_values(None, feed)], wanted) == 0
    negate = trivium.InferenceSession(parse("g (bool[2] x) => (y) { y = Not(x) }"))
    truths = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([True, False]))
    assert negate.run_with_ort_values(["y"], {"x": truths})[0].numpy().tolist() == [False, True]


@pytest.mark.parametrize("engine", [trivium, onnxruntime])
def test_bindings(engine, wanted):
    session = engine.InferenceSession(BYTES)
    x, y = np.zeros((2, 3), np.float32), np.zeros((2, 4), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("best")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x[...] = FEED["x"]
    session.run_with_iobinding(binding)
    assert error(y, wanted[0]) == error(binding.copy_outputs_to_cpu(), wanted[::-1]) == 0

    binding.clear_binding_inputs(), binding.clear_binding_outputs()
    target = onnxruntime.OrtValue.ortvalue_from_shape_and_type([2, 4], np.float32)
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
    assert error(target.numpy(), wanted[0]) == error(binding.get_outputs()[0].numpy(), wanted[0]) == 0


def test_a_mistaken_binding_is_named(session):
    binding, small = session.io_binding(), np.zeros(4, np.float32)
    with pytest.raises(trivium.UnsupportedError, match="'x' is bound to cuda memory"):
        binding.bind_input("x", "cuda", 0, np.float32, small.shape, small.ctypes.data)
    binding.bind_cpu_input("x", FEED["x"])
    with pytest.raises(trivium.DataError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(trivium.DataError, match=r"'y' is float32\[2, 4\], but the buffer"):
        session.run_with_iobinding(binding)


def test_run_async_reports_to_its_callback():
    session = trivium.InferenceSession(parse("g (int64 i) => (y) { y = Gather(w, i) }", w=np.arange(3) * 2))
    calls = queue.SimpleQueue()
    session.run_async(None, {"i": 2}, lambda *arguments: calls.put(arguments), "mine")
    assert calls.get(timeout=60) == ([4], "mine", "")
    session.run_async(["y"], {"i": 9}, lambda *arguments: calls.put(arguments), None)
    outputs, _, message = calls.get(timeout=60)
    assert outputs == [] and "rejects the values" in message


@pytest.mark.parametrize(
    ("providers", "settings", "kinds"),
    [
        (None, None, {"cpu", "gpu", "npu"}),
        ([CPU], None, {"cpu"}),
        (onnxruntime.get_available_providers(), None, {"cpu"}),
        ([("CUDAExecutionProvider", {"device_id": 0})], None, {"cpu", "gpu"}),
        (["OpenVINOExecutionProvider", CPU], [{"device_type": "NPU"}, {}], {"cpu", "npu"}),
        (["wgpu"], None, {"cpu", "gpu"}),
    ],
)
def test_providers_choose_the_kinds_of_hardware(gpu, providers, settings, kinds):
    session = trivium.InferenceSession(BYTES, None, providers, settings, emulate=True)
    assert {
        device.kind for device in scheduler_of(session.graph).tuner.constraints.inventory.allowed
    } == kinds


def test_get_providers_tells_what_is_in_use(gpu, wanted, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    session = trivium.InferenceSession(BYTES, emulate=True, prefer="wgpu", samples=FEED, budget=0)
    assert session.get_providers() == ["WebGpuExecutionProvider", CPU]
    session.set_providers([CPU])
    assert session.get_providers() == [CPU] and error(session.run(None, FEED), wanted) == 0


def test_what_has_no_effect_is_said():
    with pytest.warns(RuntimeWarning, match="MadeUpExecutionProvider matches no device") as caught:
        assert trivium.InferenceSession(BYTES, providers=["MadeUpExecutionProvider"]).get_providers() == [CPU]
    assert caught[0].filename == __file__
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    with pytest.warns(RuntimeWarning, match=r"ignores provider, sess_options\.enable_profiling"):
        trivium.InferenceSession(BYTES, options, provider=CPU, enable_fallback=0)


@pytest.mark.parametrize(
    "arguments", [([CPU],), (None, CPU), (None, [3]), (None, [CPU], [{}, {}]), (None, ["cuda"])]
)
def test_mistaken_arguments(arguments):
    with pytest.raises(trivium.DataError):
        trivium.InferenceSession(BYTES, *arguments)


def test_the_thread_count_reaches_the_engines():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = trivium.InferenceSession(BYTES, options, samples=FEED)
    assert [each.settings.threads for each in session.graph.plan.subgraphs] == [1]
    assert session.get_session_options() is options


def test_the_one_line_swap(monkeypatch, tmp_path, wanted):
    monkeypatch.setattr(onnxruntime, "InferenceSession", trivium.InferenceSession)

    class Client(onnxruntime.InferenceSession):
        def __init__(self, path, **options):
            super().__init__(path, **options)
            self.disable_fallback()

    onnx.save(MODEL, path := tmp_path / "model.onnx")
    session = Client(path, providers=[CPU])
    assert error(session.run(None, FEED), wanted) == 0
    assert (session._model_path, session._providers) == (str(path), [CPU])


def test_pipers_own_client_runs_unchanged(swappable, monkeypatch, tmp_path, capsys):
    piper = pytest.importorskip("piper")
    example = Path(__file__).parents[3] / "examples" / "speak.py"
    address = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    try:
        path, _ = (HubFile.parse(address + suffix).fetch() for suffix in ("", ".json"))
    except trivium.ModelError as failure:
        pytest.skip(f"the voice cannot be downloaded: {failure}")
    plain = piper.PiperVoice.load(path)

    monkeypatch.setattr(trivium, "replace_onnxruntime", partial(trivium.replace_onnxruntime, budget=0))
    monkeypatch.setattr(sys, "argv", ["speak.py", "Hello.", str(tmp_path / "speech.wav")])
    voice = runpy.run_path(str(example), run_name="__main__")["voice"]
    assert "cpu" in capsys.readouterr().out
    with wave.open(str(tmp_path / "speech.wav")) as file:
        assert file.getnframes() > file.getframerate() / 5

    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    ours, theirs = (next(each.synthesize("Another length.", steady)) for each in (voice, plain))
    assert error(ours.audio_float_array, theirs.audio_float_array) < 1e-3
