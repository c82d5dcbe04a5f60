"""Models as they come, through `compile` and `run`: on the reference, and split over other engines."""

import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest

import trivium
from tests.api.kinds import AWKWARD_NAMES, KINDS, X, awkwardly_named, decoder, generate, plain
from tests.graphs import assert_right, expected, normal, parse
from trivium.profiles.machine import free_memory
from trivium.tuner.verify.accuracy import error

EACH_ENGINE = pytest.mark.parametrize("prefer", [None, "openvino:cpu", "wgpu", "npu"])


@pytest.fixture
def compile(gpu, prefer, monkeypatch):
    """Compiles for the preferred engine. Trial compiles have tests of their own."""
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    devices = None if prefer is None else [prefer, "onnxruntime:cpu", "numpy"]
    context = trivium.create_context(devices=devices, prefer=prefer, emulate=prefer is not None)
    return lambda model, **options: context.compile(model, budget=0, **options)


def engines(graph):
    return {name for each in graph.plan.subgraphs for name in (each.device.id, each.device.provider)} | set(
        graph.devices
    )


def tolerance(prefer, *arrays):
    return 1e-2 if prefer == "npu" or any(array.dtype == np.float16 for array in arrays) else 1e-4


@EACH_ENGINE
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_model(compile, prefer, kind):
    model, inputs = KINDS[kind]
    graph = compile(model)
    assert_right(graph, model, inputs, tolerance(prefer, *inputs.values()))
    assert (prefer or "onnxruntime") in engines(graph), graph.explain()
    assert "failed" not in graph.explain()


@EACH_ENGINE
def test_what_onnxruntime_itself_does_not_load(compile, prefer):
    """The oldest and newest opsets, and repeated node names."""
    oldest = plain("y = Add <broadcast = 1> (a, w)", "float[2, 4] y", opset=6, w=X[0])
    newest = plain("y = Add(a, w)", opset=onnx.defs.onnx_opset_version(), w=X[0])
    twins = plain("y = Add(a, w)", w=X[0])
    for node in twins.graph.node:
        node.name = "twin"
    for model in (oldest, newest, twins):
        graph = compile(model)
        assert error(graph.run({"x": X})["y"], np.tanh(X) + X[0]) < tolerance(prefer)
        assert len(graph.device_for_operations) == 2 and (prefer or "onnxruntime") in engines(graph)


@EACH_ENGINE
def test_random_operators_draw_afresh(compile, prefer):
    graph = compile(plain("r = RandomUniformLike(a)  y = Add(a, r)"))
    draws = [graph.run({"x": X})["y"] - np.tanh(X) for _ in range(2)]
    assert np.abs(draws[0] - draws[1]).max() > 0.05
    assert all(draw.min() > -0.01 and draw.max() < 1.01 for draw in draws)


@EACH_ENGINE
def test_external_data_in_a_hub_cache(compile, prefer, tmp_path):
    model = plain("y = MatMul(a, w)", w=normal(4, 512))
    wanted = expected(model, {"x": X})["y"]
    blobs, snapshot = (
        tmp_path / "models--a--b" / "blobs",
        tmp_path / "models--a--b" / "snapshots" / "1f" / "onnx",
    )
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for blob, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(blobs / str(blob))
        try:
            file.symlink_to(f"../../../blobs/{blob}")
        except OSError:
            pytest.skip("this account may not make symbolic links")
    assert error(compile(snapshot / "model.onnx").run({"x": X})["y"], wanted) < tolerance(prefer)


@EACH_ENGINE
def test_awkward_names_survive_plans_pins_dumps_and_reports(compile, prefer, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DUMP", str(tmp_path / "dump"))
    model, inputs = awkwardly_named(), {AWKWARD_NAMES[0]: X}
    graph = compile(model, pin={AWKWARD_NAMES[2]: "numpy"})
    graph.save_plan(path := tmp_path / "plan.json")
    assert json.loads(path.read_bytes())
    for each in (graph, compile(model, plan=path)):
        assert_right(each, model, inputs, tolerance(prefer))
        assert list(each.device_for_operations) == AWKWARD_NAMES
        assert {prefer or "cpu", "numpy"} <= engines(each)
        assert not set(each.explain(operations=True)) & set("\0\x1b\u202e")
    assert {each.name for each in tmp_path.iterdir()} == {"dump", "plan.json"}


@EACH_ENGINE
@pytest.mark.parametrize(
    ("text", "a", "b", "answer"),
    [
        ("int64[2] a, int64[2] b) => (y) { y = Add(a, b)", [5 * 10**9, 7], [3 * 10**9, 2], [8 * 10**9, 9]),
        ("double[2] a, double[2] b) => (y) { y = Add(a, b)", [1, 1e300], [1e-12, 1e300], [1 + 1e-12, 2e300]),
        ("int32[2] a, int32[2] b) => (y) { y = Div(a, b)", [16777219, -7], [1, 2], [16777219, -3]),
    ],
    ids=["int64", "float64", "int32"],
)
def test_numbers_that_samples_would_not_show_are_exact(compile, text, a, b, answer):
    graph = compile(parse(f"g ({text} }}"), samples={"a": [1, 2], "b": [1, 1]})
    y = graph.run({"a": a, "b": b})["y"]
    assert y.tolist() == answer and y.dtype == graph.inputs["a"].dtype


@EACH_ENGINE
def test_a_large_integer_is_exact_on_its_way_to_a_float(compile, prefer):
    model = parse("g (int64[2] a, int64[2] b) => (y) { d = Sub(a, b)  f = Cast <to = 1> (d)  y = Relu(f) }")
    assert compile(model).run({"a": [5 * 10**9 + 3, 7], "b": [5 * 10**9, 2]})["y"].tolist() == [3, 5]


@EACH_ENGINE
def test_a_decoder_with_a_growing_cache_generates_onnxruntimes_tokens(compile, prefer):
    model = decoder()
    graph = compile(model)
    assert graph.devices and "provisional" in graph.explain()
    wanted = generate(onnxruntime.InferenceSession(model.SerializeToString()).run, [3, 1, 4], 20)
    assert len(set(wanted)) > 5
    assert generate(lambda _, feed: graph.run(feed).values(), [3, 1, 4], 20) == wanted


def requantising(layers=3, width=256):
    body = "".join(
        f"""q{i}, s{i}, z{i} = DynamicQuantizeLinear(t{i})  m{i} = MatMulInteger(q{i}, w, z{i})
        f{i} = Cast <to = 1> (m{i})  g{i} = Mul(f{i}, s{i})  t{i + 1} = LayerNormalization(g{i}, ones) """
        for i in range(layers)
    )
    weights = {"w": normal(width, width, scale=30).astype(np.int8), "ones": np.ones(width, np.float32)}
    return parse(f"g (float[n, {width}] x) => (t{layers}) {{ t0 = Tanh(x) {body} }}", **weights)


@pytest.mark.parametrize("budget", [0, 2])
def test_a_model_that_quantises_gets_onnxruntimes_bits_on_inputs_it_was_not_checked_on(budget):
    model = requantising()
    graph = trivium.compile(model, devices=["cpu"], samples={"x": normal(64, 256)}, budget=budget)
    for seed in range(1, 12):
        assert_right(graph, model, {"x": normal(64, 256, seed=seed)}, tolerance=0)


def test_placing_a_quantised_model_elsewhere_is_checked_harder_and_warned_of():
    model = plain(
        "q = QuantizeLinear(a, s)  d = DequantizeLinear(q, s)  y = Add(a, d)",
        inputs="float[8, 8] x",
        s=np.array(0.1, np.float32),
    )
    explanation = trivium.compile(model, devices=["cpu"], prefer="openvino", budget=0).explain()
    assert "on 6 inputs" in explanation and "The model quantises" in explanation


@EACH_ENGINE
def test_nan_is_kept_where_the_model_looks_for_it_or_a_sample_has_it(compile, prefer):
    x = {"x": np.array([np.nan, np.inf, -np.inf, 1], np.float32)}
    looking = parse("g (float[4] x) => (y) { a = Relu(x)  b = IsNaN(a)  y = Where(b, w, a) }", w=normal(4))
    assert_right(compile(looking), looking, x, tolerance(prefer))
    passing = parse("g (float[4] x) => (y) { a = Relu(x)  y = Add(a, w) }", w=normal(4))
    assert_right(compile(passing, samples=x), passing, x, tolerance(prefer))


def test_a_model_over_2_gib(tmp_path):
    if not os.environ.get("TRIVIUM_TEST_ALL_CASES") or free_memory() < 8 << 30:
        pytest.skip("it is slow: needs TRIVIUM_TEST_ALL_CASES=1, and 8 GiB of free memory")
    rows, width = 2**19 + 1, 1024
    model = parse("g (int64[n] i) => (y) { r = Gather(table, i)  y = Neg(r) }")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, width])
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="table")
    with open(tmp_path / "table", "wb") as file:
        file.seek(4 * width * (rows - 1))
        file.write(normal(width).tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with trivium.compile(tmp_path / "model.onnx", budget=0) as graph:
        assert error(graph.run({"i": [rows - 1, 0]})["y"], -np.stack([normal(width), 0 * normal(width)])) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (KINDS["float16"][0].SerializeToString()[:100], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS"),
        (b"<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "PyTorch"),
        (plain("y = Add(a, z)  z = Neg(y)").SerializeToString(), "cycle"),
        (plain("y = RMSNormalization <axis = -2147483648> (a, x)", opset=23).SerializeToString(), "axis"),
        (plain("y, i = TopK(a, k)", k=np.array([2**31])).SerializeToString(), "TopK"),
        (
            plain("y = Conv(a, w)", inputs="float[1, 1, 4] x", w=normal(1, 1, 9)).SerializeToString(),
            "negative",
        ),
        (plain("y = Frobnicate(a)").SerializeToString(), "Frobnicate"),
        (plain("y = ConstantOfShape(s)", s=np.array([10**6, 10**6])).SerializeToString(), "constant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    for door in (trivium.compile, trivium.InferenceSession):
        with pytest.raises(trivium.ModelError, match=message):
            door(tmp_path / "model.onnx")


@pytest.mark.parametrize(("location", "message"), [("absent", "missing"), ("../weights", "outside")])
def test_bad_external_data_is_named(location, message, tmp_path):
    model = plain("y = Add(a, w)", w=X)
    (tmp_path / "weights").write_bytes(X.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (path := tmp_path / "folder" / "model.onnx").parent.mkdir()
    path.write_bytes(model.SerializeToString())
    with pytest.raises(trivium.ModelError, match=message):
        trivium.compile(path)


@pytest.mark.parametrize("shape", ["2, 4", "n, 4"])
def test_an_operator_that_no_device_runs_is_refused_when_compiling(shape):
    model = plain("y = com.microsoft.Frobnicate(a)", inputs=f"float[{shape}] x")
    with pytest.raises(trivium.UnsupportedError, match="Frobnicate"):
        trivium.compile(model)
