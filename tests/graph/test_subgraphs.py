"""Extracting, exporting, packing and fingerprinting models and their parts."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.graph.building import CONTROL_FLOW, FUNCTIONS, HEADS, floats, parse, run
from trivium.graph import fingerprint as fingerprinting
from trivium.graph.errors import ModelError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.onnx.export import EXTERNAL_LOCATION, to_proto
from trivium.graph.onnx.load import load
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold
from trivium.graph.serialize import pack, unpack

DIAMOND = """g (float[n] x, float[n] u) => (float[n] y, float[n] b) {
    [a] a = Add(x, w)  [b] b = Mul(u, a)  [c] c = LeakyRelu <alpha = 0.5> (a)  [y] y = Sub(c, b) }"""


def test_a_subgraph_has_the_edges_that_cross_its_border():
    model = load(parse(DIAMOND, w=floats(3)))
    part = extract(model, ["b", model.by_name["a"]])
    assert (list(part.by_name), part.inputs, part.outputs) == (["a", "b"], ("x", "u"), ("a", "b"))
    assert part.constants["w"] is model.constants["w"]
    assert extract(model, ["a", "b", "c"]).outputs == ("b", "c")
    assert extract(model, ["a", "b", "c"], outputs=["a"]).outputs == ("a",)


def test_running_one_operation_at_a_time_gives_the_whole():
    model = load(parse(CONTROL_FLOW))
    feeds = {"x": floats(2), "c": np.array(False), "n": np.array(2)}
    values = dict(feeds)
    for operation in model.operations:
        part = extract(model, [operation])
        values.update(
            zip(part.outputs, run(part, **{name: values[name] for name in part.inputs}), strict=True)
        )
    np.testing.assert_equal([values[name] for name in model.outputs], run(model, **feeds))


@pytest.mark.parametrize("text", [FUNCTIONS, HEADS, CONTROL_FLOW.replace(", float[?, 2] all)", ")")])
def test_exports_are_valid_onnx(text):
    onnx.checker.check_model(to_proto(fold(load(parse(text)))), full_check=True)


def test_stubs_describe_a_file_of_the_arrays_in_order(tmp_path):
    model = load(parse("g () => (float[3] a, float[5] b) {}", a=floats(3), b=floats(5)))
    (tmp_path / "m.onnx").write_bytes(to_proto(model, lambda name, array: True).SerializeToString())
    (tmp_path / EXTERNAL_LOCATION).write_bytes(floats(3).tobytes().ljust(64, b"\0") + floats(5).tobytes())
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert fingerprint(load(tmp_path / "m.onnx")) == fingerprint(model)


@pytest.mark.parametrize("text", [CONTROL_FLOW, HEADS])
def test_packing_loses_nothing(text):
    weights = {"half": floats(2, 3).astype(ml_dtypes.bfloat16), "words": np.array([["é", ""]], object)}
    model = load(parse(text, **weights))
    data, arrays = pack(model)
    assert arrays["half"] is model.constants["half"]
    raw = {name: np.frombuffer(array.tobytes(), np.uint8) for name, array in arrays.items()}
    for copy in (unpack(data, arrays), unpack(data, raw)):
        assert to_proto(copy) == to_proto(model)
        assert (copy.types, copy.declared, copy.metadata) == (model.types, model.declared, model.metadata)
        assert [each.reads for each in copy.operations] == [each.reads for each in model.operations]
    with pytest.raises(ModelError, match="packed model"):
        unpack(data[:-3], arrays)


def test_the_fingerprint_is_the_same_on_every_machine():
    assert (
        fingerprint(load(parse(DIAMOND, w=np.arange(3, dtype=np.float32))))
        == "f355c1f1fc7c8ef8d366634775baf905"
    )


def test_every_change_changes_the_fingerprint():
    w = floats(10_000)
    nudged = w.copy()
    nudged[7777] = np.nextafter(w[7777], 9)
    edits = [("0.5", "0.25"), ("Sub(c, b)", "Sub(b, c)"), ("Mul", "Div"), ("[c]", "[d]")]
    models = [load(parse(DIAMOND.replace(*edit), w=w)) for edit in edits]
    models += [load(parse(DIAMOND, w=each)) for each in (w, nudged, w.reshape(1, -1))]
    models += [load(parse(DIAMOND, 20, w=w)), fold(load(parse(DIAMOND, w=w)), {"x": (1,)})]
    assert len(set(map(fingerprint, models))) == len(models)


def test_each_weight_is_hashed_once_whatever_its_layout(monkeypatch):
    hashed, original = [], fingerprinting._hash
    monkeypatch.setattr(fingerprinting, "_hash", lambda array: hashed.append(array.shape) or original(array))
    monkeypatch.setattr(fingerprinting, "_CHUNK_BYTES", 256)
    text = "g (float[n, 200] x) => (y) { t = Transpose(w)  [product] y = MatMul(x, t) }"
    model = load(parse(text, w=floats(100, 200)))
    for size in (1, 2):
        special = fold(model, {"x": (size, 200)})
        fingerprint(model), fingerprint(special), fingerprint(extract(special, ["product"]))
    assert hashed == [(100, 200), (200, 100)]
    copied = replace(special, constants={"t": special.constants["t"].copy()})
    assert fingerprint(copied) == fingerprint(special)
