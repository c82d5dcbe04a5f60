"""A session keeps what its caller asked of onnxruntime, or says that it does not."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import trivium
from tests.graphs import normal, parse
from trivium.providers.onnxruntime import engine

X = {"x": np.ones(512, np.float32)}
LEVELS = onnxruntime.GraphOptimizationLevel


def product():
    text = "g (float[512] x) => (float[512] y) { a = Mul(x, w)  y = Mul(a, v) }"
    return parse(text, w=np.full(512, 2, np.float32), v=np.full(512, 3, np.float32))


@pytest.fixture
def external(tmp_path):
    """The product, with its weights in a file of their own."""
    onnx.save(product(), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    return path


@pytest.fixture
def seven():
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.full(512, 7, np.float32))


def answer(model, options, **keywords):
    (values,) = {*trivium.InferenceSession(model, options, **keywords).run(None, X)[0].tolist()}
    return values


@pytest.mark.parametrize("devices", [None, ["openvino:cpu"]])
def test_a_replaced_initialiser(external, seven, devices):
    options = onnxruntime.SessionOptions()
    assert answer(external, options, devices=devices) == 6
    options.add_initializer("w", seven)
    assert answer(external, options, devices=devices) == answer(product(), options, devices=devices) == 21


def test_a_replacement_of_another_shape_is_named(seven):
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", seven)
    model = parse("g (float[1] x) => (y) { y = Mul(x, w) }", w=normal(1))
    with pytest.raises(trivium.ModelError, match=r"'w' is float32\[1\], but .* float32\[512\]"):
        trivium.InferenceSession(model, options)


def test_external_initialisers(external, seven):
    some, every = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    some.add_external_initializers(["v"], [seven])
    every.add_external_initializers(["v", "w"], [seven, seven])
    assert answer(external, some) == 14
    assert answer(external, every) == answer(external.read_bytes(), every) == 49


def test_external_files_in_memory(external):
    options, data = onnxruntime.SessionOptions(), np.full(1024, 5, np.float32).tobytes()
    options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    assert answer(external.read_bytes(), options) == 25


def test_dimension_overrides():
    model = parse("g (float[batch, channels, free] x) => (float[batch, channels, free] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 3)
    session = trivium.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3, "free"]
    assert session.run(None, {"x": normal(2, 3, 5)})[0].shape == (2, 3, 5)
    with pytest.raises(trivium.DataError, match=r"expects \(2, 3, free\)"):
        session.run(None, {"x": normal(1, 3, 5)})


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_BASIC])
def test_every_session_that_tuning_opens_keeps_the_switches(level, monkeypatch):
    options, opened = onnxruntime.SessionOptions(), []
    options.graph_optimization_level, options.enable_cpu_mem_arena = level, False
    options.add_session_config_entry("session.set_denormal_as_zero", "0")

    class Spy(engine.session_class()):
        def __init__(self, model, own, *arguments, **keywords):
            super().__init__(model, own, *arguments, **keywords)
            if len(onnx.load_from_string(model).graph.node) > 1 and self.get_inputs()[-1].name == "x":
                opened.append((own, keywords["disabled_optimizers"]))

    monkeypatch.setattr(engine, "session_class", lambda: Spy)
    assert answer(product(), options, disabled_optimizers={"ConstantSharing"}, samples=X) == 6
    assert opened
    for own, disabled in opened:
        assert int(own.graph_optimization_level) <= int(level) and not own.enable_cpu_mem_arena
        assert own.get_session_config_entry("session.set_denormal_as_zero") == "0"
        assert "ConstantSharing" in disabled


def test_reading_the_options_leaves_them_and_the_disk_alone(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    with pytest.warns(RuntimeWarning, match="optimized_model_filepath"):
        assert answer(product(), options) == 6
    assert options.optimized_model_filepath and options.intra_op_num_threads == 0
    assert not list(tmp_path.iterdir())


def test_options_that_cannot_be_read_are_said(seven):
    options = onnxruntime.SessionOptions()
    options.add_external_initializers(["absent"], [seven])
    with pytest.warns(RuntimeWarning, match="ignores any initialiser.*absent") as caught:
        trivium.InferenceSession(product(), options)
    assert caught[0].filename == __file__


def test_terminate_stops_a_run_before_it_starts_and_midway():
    model = parse("""g (int64 n, float[1] x) => (float[1] y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[1] t) => (bool on, float[1] u) {
            on = Identity(go)  u = Neg(t) }> }""")
    session, stop = trivium.InferenceSession(model), onnxruntime.RunOptions()
    short, endless = ({"n": np.array(n), "x": np.float32([1])} for n in (3, 2**62))
    assert session.run(None, short, stop)[0] == -1
    threading.Timer(0.2, setattr, (stop, "terminate", True)).start()
    for feed in (endless, short):
        with pytest.raises(trivium.TriviumError, match="terminate flag"):
            session.run(None, feed, stop)
    assert session.run(None, short)[0] == -1
    stop.terminate = False
    assert session.run(None, short, stop)[0] == -1


def test_an_active_adapter_is_refused(tmp_path, seven):
    model = parse("g (float[512] x, float[512] w) => (y) { y = Mul(x, w) }", w=X["x"])
    saved, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    saved.set_parameters({"w": seven})
    saved.export_adapter(path := str(tmp_path / "model.onnx_adapter"))
    adapter.Load(path)
    session, options = trivium.InferenceSession(model), onnxruntime.RunOptions()
    assert session.run(None, X, options)[0][0] == 1
    options.add_active_adapter(adapter)
    with pytest.raises(trivium.UnsupportedError, match="LoRA"):
        session.run(None, X, options)
