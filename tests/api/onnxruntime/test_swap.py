"""`replace_onnxruntime`, with made-up clients and with real libraries."""

import sys
import types

import numpy as np
import onnxruntime
import pytest

import trivium
from tests.graphs import parse

CPU = "CPUExecutionProvider"
BYTES = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
pytestmark = pytest.mark.usefixtures("swappable")


@pytest.mark.parametrize("options", [{}, {"threads": 1}])
def test_the_replacement_is_a_class(options):
    assert trivium.replace_onnxruntime(**options) is onnxruntime.InferenceSession

    class Client(onnxruntime.InferenceSession):
        def run(self, x):
            return super().run(None, {"x": x}, onnxruntime.RunOptions())[0]

    session = Client(BYTES, providers=[CPU])
    assert isinstance(session, onnxruntime.InferenceSession) and isinstance(session, trivium.InferenceSession)
    assert session.run(np.float32([1, 2])).tolist() == [-1, -2]
    assert session.graph.plan.subgraphs[0].settings.threads == options.get("threads")


def test_a_library_that_was_imported_first_is_reached(monkeypatch):
    library, plain = types.ModuleType("library"), onnxruntime.InferenceSession
    library.InferenceSession = library.Plain = plain
    monkeypatch.setitem(sys.modules, "library", library)
    for options in ({}, {"budget": 0}, {"budget": 1}, {}):
        assert trivium.replace_onnxruntime(**options) is library.InferenceSession
    assert library.Plain is plain and trivium.InferenceSession._defaults == {}


def test_its_options_outrank_a_librarys_providers(gpu, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    trivium.replace_onnxruntime(prefer="wgpu", emulate=True, budget=0)
    session = onnxruntime.InferenceSession(BYTES, providers=[CPU])
    session.set_providers([CPU])
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    assert session.get_providers() == ["WebGpuExecutionProvider", CPU]


def test_the_environment_outranks_them_too(monkeypatch):
    monkeypatch.setenv("TRIVIUM_DEVICES", "openvino:cpu")
    session = trivium.replace_onnxruntime()(BYTES, providers=[CPU])
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    assert [each.device.id for each in session.graph.plan.subgraphs] == ["openvino:cpu"]


def test_a_mistaken_option_is_named_at_once():
    plain = onnxruntime.InferenceSession
    with pytest.raises(trivium.DataError, match="'device' is not an option"):
        trivium.replace_onnxruntime(device="gpu")
    assert onnxruntime.InferenceSession is plain


def test_magika():
    magika = pytest.importorskip("magika")
    text = b"import os\n\ndef main():\n    for name in os.listdir('.'):\n        print(name)\n" * 4
    wanted = magika.Magika().identify_bytes(text)
    trivium.replace_onnxruntime()
    client = magika.Magika()
    found = client.identify_bytes(text)
    assert isinstance(client._onnx_session, trivium.InferenceSession)
    assert found.output.label == wanted.output.label == "python"
    assert found.score == pytest.approx(wanted.score, abs=1e-4)
