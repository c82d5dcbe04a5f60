"""`trivium.backend`, under onnx's own test runner."""

import unittest

import numpy as np
import onnx
import onnx.backend.test.runner as runner
import pytest
from onnx import helper
from onnx.backend.test.case import test_case

import trivium
from tests.graphs import parse
from tests.node_cases import node_cases
from trivium import backend

MODEL = parse("g (float[2] a, float[2] b) => (float[2] sum, float[2] a) { sum = Add(a, b) }")
A, B = np.array([1, 2], np.float32), np.array([3, 5], np.float32)


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_inputs_and_outputs_by_position_or_name(inputs):
    outputs = backend.run_model(MODEL, inputs)
    assert outputs[0].tolist() == outputs["sum"].tolist() == [4, 7] and outputs[1].tolist() == [1, 2]


def test_a_node():
    assert backend.run_node(helper.make_node("Mul", ["a", "a"], ["y"]), [A, A])[0].tolist() == [1, 4]
    clip = helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert backend.run_node(clip, [B, np.float32(4)])[0].tolist() == [3, 4]
    old = helper.make_node("Clip", ["x"], ["y"], max=4.0)
    assert backend.run_node(old, [B], opset_version=6)[0].tolist() == [3, 4]
    words = helper.make_node("StringConcat", ["s", "t"], ["u"])
    assert backend.run_node(words, [np.array(["a"]), np.array(["b"])])[0].tolist() == ["ab"]


def test_refusals():
    assert backend.is_compatible(MODEL) and not backend.is_compatible(onnx.ModelProto())
    assert backend.supports_device("CPU:0") and not backend.supports_device("CUDA")
    with pytest.raises(trivium.DeviceError, match="not 'CUDA'"):
        backend.prepare(MODEL, "CUDA")
    with pytest.raises(trivium.DataError, match="got 1 inputs; the model expects 2"):
        backend.prepare(MODEL).run(A)


def test_onnxs_runner(monkeypatch, tmp_path):
    """Its simple models, a real one, and some of the node tests, all of which test_node_cases.py runs."""
    load = runner.load_model_tests
    wanted = ("test_add", "test_identity_opt", "test_loop13_seq", "test_string_concat", "test_constant")
    nodes = [
        test_case.TestCase(
            name=case.name,
            model_name=case.name,
            url=None,
            model_dir=None,
            model=onnx.load_from_string(case.model),
            data_sets=[(list(case.inputs.values()), case.outputs)],
            kind="node",
            rtol=case.rtol,
            atol=case.atol,
        )
        for case in map(node_cases().__getitem__, wanted)
    ]
    real = [case for case in load(kind="real") if case.name == "test_squeezenet"]
    assert real[0].url.startswith("onnx/backend/test/data/light/")
    cases = {"node": nodes, "real": real, "simple": load(kind="simple")}
    monkeypatch.setattr(runner, "load_model_tests", lambda kind: cases[kind])
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path))
    result = unittest.TestResult()
    # Only training needs gradients.
    tests = runner.Runner(backend, __name__, {"test_squeezenet": {"budget": 0}}).exclude("test_gradient")
    tests.test_suite.run(result)
    assert result.errors + result.failures == []
    assert result.testsRun - len(result.skipped) >= len(nodes) + len(cases["simple"]) - 1
