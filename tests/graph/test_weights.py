"""Weights stay in their files: inside the model, beside it, or in a model-hub cache."""

import os
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto, helper

from tests.graph.building import floats, parse, run
from trivium.graph.errors import ModelError, UnsupportedError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.onnx import tensors, wire
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.hub import HubFile
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.graph.weights import check_unchanged, contiguous, release_pages, releasing_pages

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs links, and files that can change while mapped")
TEXT = "g (float[n] x) => (float[n] y) { y = Add(x, w) }"
LARGE = 10 * 2**18


def with_external(location, count=4, **entries):
    proto = parse(TEXT)
    tensor = proto.graph.initializer.add(
        name="w", data_type=1, dims=[count], data_location=TensorProto.EXTERNAL
    )
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return proto


def save(proto, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def resident(path):
    return sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path.resolve()))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
@pytest.mark.parametrize("place", ["initialiser", "float_data", "constant", "body", "external"])
def test_large_weights_are_mapped_and_their_pages_released(tmp_path, place):
    w, path = floats(LARGE), tmp_path / "model.onnx"
    tensor, proto, holder = onnx.numpy_helper.from_array(w, "w"), parse(TEXT), path
    if place == "initialiser":
        proto.graph.initializer.append(tensor)
    elif place == "float_data":
        proto.graph.initializer.add(name="w", data_type=1, dims=w.shape, float_data=w.tolist())
    elif place == "constant":
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    elif place == "body":
        proto = parse("""g (float[n] x, bool c) => (float[n] y) { y = If(c) <
            then_branch = a () => (float[n] r) { r = Add(x, w) },
            else_branch = b () => (float[n] r) { r = Neg(x) }> }""")
        proto.graph.node[0].attribute[0].g.initializer.append(tensor)
    else:
        proto, holder = with_external("w.bin", LARGE), tmp_path / "w.bin"
        w.tofile(holder)
    model = fold(load(save(proto, path)))
    fingerprint(model)
    assert resident(holder) == 0
    for released in (model, model.constants["w"]):
        assert np.array_equal(model.constants["w"], w)
        assert resident(holder) >= w.nbytes
        release_pages(released)
        assert resident(holder) < w.nbytes / 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_pages_are_released_while_an_engine_is_still_reading(tmp_path):
    w = floats(LARGE)
    model = load(save(parse(TEXT, w=w), path := tmp_path / "model.onnx"))
    with releasing_pages(model):
        assert np.array_equal(model.constants["w"], w)
        deadline = time.monotonic() + 30
        while resident(path):
            assert time.monotonic() < deadline


def test_the_tables_of_a_forest_are_not_walked_row_by_row(monkeypatch):
    rows = 60_000
    tables = dict.fromkeys(
        ("nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids"), [0] * rows
    )
    tables |= dict.fromkeys(("target_ids", "target_nodeids"), [0] * rows)
    tables |= dict.fromkeys(("nodes_treeids", "target_treeids"), range(rows))
    tables |= dict.fromkeys(("nodes_values", "target_weights"), [0.5] * rows)
    proto = parse("g (float[n, 2] x) => (y) { y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1> (x) }")
    tables["nodes_modes"] = ["LEAF"] * rows
    proto.graph.node[0].attribute.extend(helper.make_attribute(*table) for table in tables.items())
    decode, calls = wire._decode, []
    monkeypatch.setattr(wire, "_decode", lambda *arguments: calls.append(None) or decode(*arguments))
    model = load(proto.SerializeToString())
    assert 0 < len(calls) < 1000 and str(model.types["y"]) == "float32[n, 1]"
    assert run(model, x=floats(1, 2))[0].tolist() == [[rows / 2]]


def test_the_fingerprint_is_the_same_however_the_model_arrives(tmp_path):
    proto = parse(TEXT, w=floats(LARGE))
    floats(LARGE).tofile(tmp_path / "w.bin")
    path, split = save(proto, tmp_path / "a.onnx"), save(with_external("w.bin", LARGE), tmp_path / "b.onnx")
    sources = (proto, path, str(path), path.read_bytes(), bytearray(path.read_bytes()), split)
    assert len({fingerprint(load(source)) for source in sources}) == 1


@posix_only
def test_overwriting_is_noticed_and_replacing_is_harmless(tmp_path):
    path = save(parse(TEXT, w=floats(LARGE)), tmp_path / "model.onnx")
    replaced = load(path)
    save(parse(TEXT, w=floats(LARGE, seed=1)), tmp_path / "new.onnx").replace(path)
    check_unchanged(replaced)
    assert np.array_equal(replaced.constants["w"], floats(LARGE))
    os.utime(path, (0, 0))
    overwritten = load(path)
    save(parse(TEXT, w=floats(LARGE, seed=2)), path)
    with pytest.raises(ModelError, match="overwritten"):
        check_unchanged(overwritten)


@posix_only
def test_a_model_over_2_gib_loads_without_being_read(tmp_path):
    count = 600 * 2**20
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(4 * count - 4)
        file.write(np.float32(7).tobytes())
    model = fold(load(save(with_external("w.bin", count), tmp_path / "model.onnx")))
    assert model.constants["w"][-1] == 7
    assert to_proto(model, lambda name, array: True).ByteSize() < 1000
    with pytest.raises(UnsupportedError, match="external data"):
        to_proto(model)


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_hub_address_fetches_external_data_from_the_same_commit(tmp_path, monkeypatch, link):
    import huggingface_hub

    repository, calls = tmp_path / "models--owner--name", []
    contents = {
        "onnx/m.onnx": with_external("m.data").SerializeToString(),
        "onnx/m.data": floats(4).tobytes(),
    }

    def download(name, file, revision):
        calls.append((name, file, revision))
        blob, path = repository / "blobs" / str(len(calls)), repository / "snapshots" / "c0ffee" / file
        for folder in (blob.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(contents[file])
        link(blob, path)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for source in ("hf://owner/name@v1/onnx/m.onnx", repository / "snapshots/c0ffee/onnx/m.onnx"):
        assert np.array_equal(load(source).constants["w"], floats(4))
    assert calls == [("owner/name", "onnx/m.onnx", "v1"), ("owner/name", "onnx/m.data", "c0ffee")]
    with pytest.raises(ModelError, match=r"cannot fetch 'absent\.onnx'"):
        load("hf://owner/name/absent.onnx")


def test_hub_addresses(monkeypatch):
    assert HubFile.parse("hf://gpt2/m.onnx") == HubFile("gpt2", "m.onnx")
    assert HubFile.parse("hf://gpt2@refs%2Fpr%2F1/a/m.onnx") == HubFile("gpt2", "a/m.onnx", "refs/pr/1")
    with pytest.raises(ModelError, match="names no file"):
        load("hf://gpt2")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match=r"trivium\[hub\]"):
        load("hf://owner/name/m.onnx")


@pytest.mark.parametrize(
    "location", ["../w.bin", "a/../../w.bin", "..\\w.bin", "C:w.bin", "absolute", "link"]
)
def test_external_data_stays_inside_the_folder(tmp_path, monkeypatch, location):
    floats(4).tofile(tmp_path / "w.bin")
    named = str(tmp_path / "w.bin") if location == "absolute" else location
    path = save(with_external(named), tmp_path / "model" / "model.onnx")
    if location == "link":
        if os.name == "nt":
            pytest.skip("needs links")
        (path.parent / "link").symlink_to(tmp_path / "w.bin")
    monkeypatch.chdir(path.parent)
    with pytest.raises(ModelError, match="outside the model's folder"):
        load("model.onnx")


@pytest.mark.parametrize(
    ("content", "entries", "cause"),
    [
        (None, {}, "is missing"),
        (bytes(16), {"offset": 4}, "too short"),
        (bytes(16), {"length": 8}, "does not match"),
        (bytes(16), {"offset": "many"}, "does not match"),
        (b"version https://git-lfs.github.com/spec/v1", {"offset": 999}, "Git LFS"),
    ],
)
def test_bad_external_data_is_named(tmp_path, content, entries, cause):
    if content:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load(save(with_external("w.bin", **entries), tmp_path / "model.onnx"))


def test_a_model_in_memory_has_no_folder():
    with pytest.raises(ModelError, match="path instead"):
        load(with_external("w.bin"))


def test_files_past_the_mapping_limit_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_MOST_MAPPINGS", 0)
    floats(LARGE).tofile(tmp_path / "w.bin")
    model = load(save(with_external("w.bin", LARGE), tmp_path / "model.onnx"))
    (tmp_path / "w.bin").write_bytes(b"")
    check_unchanged(model)
    assert np.array_equal(model.constants["w"], floats(LARGE))


def test_contiguous_copies_only_what_it_must():
    matrix = floats(300, 700)
    assert contiguous(matrix) is matrix
    unaligned = np.frombuffer(b"\0" + matrix.tobytes(), np.float32, offset=1).reshape(matrix.shape)
    for array in (matrix.T, matrix[::2, ::-3], unaligned, unaligned.T):
        copy = contiguous(array)
        assert copy.flags.c_contiguous and copy.flags.aligned and np.array_equal(copy, array)
