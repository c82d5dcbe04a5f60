"""What every CPU engine promises of its executables and timers."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.providers.running import REFERENCE, error, find, normal, parse, prepare, refusals
from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.mobilenet import mobilenet_v2
from trivium.providers.interface import Settings
from trivium.providers.refusal import RefusedValuesError

ENGINES = [REFERENCE, "openvino:cpu"]
every_device = pytest.mark.parametrize("device", [*ENGINES, "numpy:cpu"])


@every_device
@pytest.mark.parametrize(("declared", "size"), [("4", 4), ("40000", 40000), ("n", 4), ("n", 0)])
def test_results_are_fresh_and_inputs_are_left_alone(device, declared, size):
    text = (
        f"(float[{declared}] x) => (a, b, c, d) {{ a = Identity(x) b = Relu(x) c = Identity(b) d = Relu(x) }}"
    )
    run = prepare(device, parse(text))
    inputs = [normal(size, seed=seed) for seed in range(3)]
    inputs[1].flags.writeable = False
    results = [run(x) for x in inputs]
    del run
    gc.collect()
    for seed, (x, (a, *others)) in enumerate(zip(inputs, results, strict=True)):
        assert np.array_equal(x, normal(size, seed=seed)) and np.array_equal(a, x)
        assert all(np.array_equal(other, np.maximum(x, 0)) for other in others)
    outputs = [output for result in results for output in result]
    assert all(type(x) is np.ndarray and x.flags.writeable and x.flags.c_contiguous for x in outputs)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(inputs + outputs, 2))


@every_device
def test_a_result_that_the_engine_folds_is_still_the_callers(device):
    run = prepare(device, parse("(float[2, 3] x) => (s, w) { s = Shape(x) w = Neg(c) }", c=np.ones(500, "f")))
    for output in run(normal(2, 3)):
        output[...] = 9
    shape, negated = run(normal(2, 3))
    assert shape.tolist() == [2, 3] and (negated == -1).all()


@every_device
def test_scalars_and_booleans_keep_their_types(device):
    model = parse("(float x, bool[n] m) => (y, k) { y = Neg(x) k = Not(m) }")
    y, k = prepare(device, model)(np.array(2, np.float32), np.array([True, False]))
    assert (type(y), y.shape, y.dtype, y.item()) == (np.ndarray, (), np.float32, -2)
    assert (k.dtype, k.tolist()) == (np.bool_, [False, True])


@every_device
@pytest.mark.parametrize("concurrency", [1, 4])
def test_threads_with_different_shapes_get_their_own_answers(device, concurrency):
    weight = normal(32, 32)
    model = parse("(float[n, 32] x) => (y) { y = MatMul(x, w) }", w=weight)
    run = prepare(device, model, Settings(concurrency=concurrency))
    inputs = [normal(1 + seed % 7, 32, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(lambda x: error(run(x)[0], x @ weight), inputs)) < 1e-5


@every_device
def test_a_bad_index_is_an_error_and_the_next_request_is_served(device, capfd):
    run = prepare(device, parse("(int64[n] i) => (y) { y = Gather(w, i) }", w=normal(5, 2)))
    with pytest.raises((DataError, RefusedValuesError), match="Gather"):
        run(np.array([5]))
    assert np.array_equal(run(np.array([-5, 4]))[0], normal(5, 2)[[0, 4]])
    assert capfd.readouterr() == ("", "")


@every_device
def test_only_the_unknown_operator_is_refused(device):
    model = parse("(float[2] x) => (float[2] y) { a = Relu(x) y = com.microsoft.QuickGelu(a) }")
    assert set(refusals(device, model)) == ({"QuickGelu"} if device == "numpy:cpu" else set())


@pytest.mark.parametrize("device", ENGINES)
def test_an_executable_does_not_read_the_model_file(device, tmp_path):
    text = "(int64[2] i) => (y) { e = Gather(w, i) t = Transpose(w) y = MatMul(e, t) }"
    weight, path = normal(600, 64), tmp_path / "tied.onnx"
    onnx.save(to_proto(parse(text, w=weight)), path, save_as_external_data=True, location="weights")
    run = prepare(device, fold(load(path)))
    with (tmp_path / "weights").open("r+b") as file:
        file.write(bytes(weight.nbytes))
    assert error(run(np.array([3, 599]))[0], weight[[3, 599]] @ weight.T) < 1e-5


@pytest.mark.parametrize("device", ENGINES)
def test_variants_agree_and_unknown_settings_are_refused(device):
    model = parse("(float[1, 16, 8, 8] x) => (y) { c = Conv(x, w) y = Softmax(c) }", w=normal(16, 16, 3, 3))
    found, provider = find(device)
    (expected,) = prepare(device, model)(normal(1, 16, 8, 8))
    variants = provider.variants(found, model)
    assert variants and Settings() not in variants
    for settings in variants:
        assert error(prepare(device, model, settings)(normal(1, 16, 8, 8))[0], expected) < 1e-4
    with pytest.raises(UnsupportedError, match="turbo"):
        prepare(device, model, Settings(options=(("turbo", "on"),)))


@pytest.mark.parametrize("device", ENGINES)
def test_fused_nodes_are_timed_under_their_convolutions(device):
    model = load(mobilenet_v2(size=96, width=0.5))
    found, provider = find(device)
    seconds = provider.time_operations(found, model, Settings(), [normal(1, 3, 96, 96)])
    timed = [model.by_name[name].op_type for name in seconds]
    assert timed.count("Conv") >= 45 and "Clip" not in timed


@pytest.mark.parametrize("device", ENGINES)
def test_a_fused_layer_is_timed_under_its_matmul(device):
    text = "(float[1, 64, 256] x) => (y) { m = MatMul(x, w) a = Add(m, b) y = Gelu(a) }"
    model = parse(text, w=normal(256, 256), b=normal(256))
    found, provider = find(device)
    seconds = provider.time_operations(found, model, Settings(), [normal(1, 64, 256)])
    assert seconds[model.operations[0].name] > 0
