"""A short script pays for one onnxruntime session, and for little else."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, perceptron

SCRIPT = """
import json, sys, numpy, onnxruntime, trivium
original, opened = onnxruntime.InferenceSession.__init__, []
onnxruntime.InferenceSession.__init__ = lambda *a, **k: opened.append(None) or original(*a, **k)
trivium.replace_onnxruntime()
session = onnxruntime.InferenceSession(sys.argv[1], providers=json.loads(sys.argv[2]))
for rows in json.loads(sys.argv[3]):
    session.run(None, {"x": numpy.ones((rows, 256), numpy.float32)})
print(json.dumps([len(opened), list(sys.modules)]))
"""
UNNEEDED = {
    *("openvino", "wgpu", "rich", "typer", "ray", "onnx.reference"),
    "trivium.partitioner.latency",
    "trivium.providers.isolation",
    "trivium.providers.onnxruntime.accelerators",
    "trivium.reports",
    "trivium.tuner.search",
}


@pytest.mark.parametrize(
    ("rows", "calls", "providers"), [(128, [128] * 3, None), ("rows", [3, 9, 3], ["CPUExecutionProvider"])]
)
def test_it_opens_one_session_and_imports_no_other_engine(cache_dir, tmp_path, rows, calls, providers):
    onnx.save(perceptron(rows=rows), path := tmp_path / "model.onnx")
    command = [sys.executable, "-c", SCRIPT, path, json.dumps(providers), json.dumps(calls)]
    sessions, modules = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert sessions == 1 and not UNNEEDED.intersection(modules)


@pytest.mark.parametrize("rows", [128, "rows"])
@pytest.mark.parametrize(
    ("providers", "kinds"), [(["CUDA", "CPU"], ["gpu"]), (["CPU", "CUDA"], ["cpu"]), (["Dml"], ["cpu"])]
)
def test_it_starts_where_onnxruntime_would(made_up, rows, providers, kinds):
    made_up("card", "gpu", shapes="open", capabilities=(("execution_provider", "CUDAExecutionProvider"),))
    model, feed = perceptron(rows=rows), {"x": normal(128, 256)}
    session = trivium.InferenceSession(model, providers=[f"{name}ExecutionProvider" for name in providers])
    assert_right(session.graph, model, feed)
    assert session.graph.devices == kinds and not session.graph.statistics().tuned


def test_what_onnxruntime_compiles_and_gets_wrong_still_goes_elsewhere():
    text = """g (float[1, 1, 5] x) => (float[1, 1, 5] y) {
        y = MaxPool <kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER"> (x) }"""
    (y,) = trivium.InferenceSession(parse(text)).run(None, {"x": np.float32([[[1, 5, 2, 4, 3]]])})
    assert y.tolist() == [[[5, 2, 5, 3, 4]]]
