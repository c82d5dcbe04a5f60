"""Crashing compilers, bad disks, interrupts, forks and threads, as a user's script meets them."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import trivium
from tests.api.kinds import X, plain
from tests.graphs import assert_right, expected, normal, parse, perceptron
from tests.inspecting import settle
from tests.providers.running import install, run_python, start_python
from trivium.profiles.cache import Cache
from trivium.tuner.verify.accuracy import error

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, limits or fork")
UNGUARDED = """
import json, signal, sys, trivium
signal.signal(signal.SIGINT, signal.default_int_handler)
graph = trivium.compile(sys.argv[1], devices=["fragile", "onnxruntime:cpu"], prefer="fragile", budget=0)
y = graph.run({"x": json.loads(sys.argv[2])})["y"]
print(json.dumps([graph.device_for_operations, y.tolist(), graph.explain()]))
"""


@pytest.fixture
def start(tmp_path, cache_dir):
    """Starts a script with no main guard, on a model whose last operator the accelerator's compiler hates."""
    install(tmp_path, fragile="tests.api.fragile:FragileProvider")
    (tmp_path / "script.py").write_text(UNGUARDED)
    (tmp_path / "temporary").mkdir()

    def start(model, **variables):
        onnx.save(model, tmp_path / "model.onnx")
        variables |= {"FRAGILE_LOG": str(tmp_path / "log"), "TMPDIR": str(tmp_path / "temporary")}
        arguments = tmp_path / "script.py", tmp_path / "model.onnx", json.dumps(X.tolist())
        return start_python(*arguments, path=[tmp_path], **variables)

    return start


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("op_type", "timeout", "verdict"), [("Erf", "60", "crashed its process"), ("Sin", "2", "did not finish")]
)
def test_an_abort_or_a_hang_costs_one_operation_and_is_remembered(start, tmp_path, op_type, timeout, verdict):
    model, attempts = plain(f"y = {op_type}(a)"), []
    for _ in range(2):
        output, errors = start(model, TRIVIUM_COMPILE_TIMEOUT=timeout).communicate(timeout=200)
        assert errors == ""
        places, y, explanation = json.loads(output)
        assert list(places.values()) == ["gpu", "cpu"] and verdict in " ".join(explanation.split())
        assert error(np.float32(y), expected(model, {"x": X})["y"]) < 1e-4
        attempts.append((tmp_path / "log").read_text().split())
        Cache().clear("plans")
    assert attempts[0] == attempts[1] and not any(psutil.pid_exists(int(pid)) for pid in attempts[0])


@POSIX
def test_ctrl_c_during_a_compile_leaves_no_child_no_file_and_no_verdict(start, tmp_path, cache_dir):
    script, log = start(plain("y = Sin(a)")), tmp_path / "log"
    while script.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.05)
    children = psutil.Process(script.pid).children(recursive=True)
    script.send_signal(signal.SIGINT)
    assert script.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert children and not any(child.is_running() for child in children)
    assert files(cache_dir) == files(tmp_path / "temporary") == []


@POSIX
def test_a_full_disk_and_a_kill_during_a_write_lose_nothing(cache_dir, tmp_path):
    model, inputs = perceptron(2), {"x": normal(128, 256)}
    onnx.save(model, path := tmp_path / "model.onnx")
    (saved := tmp_path / "plan.json").write_text("an earlier plan")
    # Past this limit a write fails as on a full disk or, unless the signal is ignored, kills the process.
    script = f"""
import resource, signal, sys, numpy, trivium
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
graph = trivium.compile({str(path)!r}, devices=["onnxruntime:cpu"], budget=0)
print(graph.run({{"x": numpy.ones((128, 256), "f")}})["y"].shape)
graph.save_plan({str(saved)!r})
"""
    output, errors = start_python("-c", script, "SIG_IGN").communicate(timeout=100)
    assert output == "(128, 256)\n" and errors.count("cannot write to the cache") == 1
    assert "DataError" in errors.splitlines()[-1] and saved.read_text() == "an earlier plan"
    assert files(cache_dir) == [] and len(files(tmp_path)) == 2

    killed = start_python("-c", script, "SIG_DFL")
    killed.communicate(timeout=100)
    assert killed.returncode == -signal.SIGXFSZ and Cache().usage() == {}
    assert_right(trivium.compile(path, devices=["onnxruntime:cpu"], budget=0), model, inputs)
    assert "cache" in trivium.compile(path, devices=["onnxruntime:cpu"], budget=0).explain()


@pytest.mark.parametrize("obstacle", ["read-only", "a file"])
def test_a_cache_that_cannot_be_written_is_done_without(cache_dir, monkeypatch, obstacle):
    if obstacle == "a file":
        cache_dir.write_text("not a folder")
    else:
        cache_dir.mkdir(0o555)
        if os.access(cache_dir, os.W_OK):  # Permissions do not bind root.

            def refuse(path, *arguments, **options):
                raise PermissionError(13, "Permission denied", str(path))

            monkeypatch.setattr(os, "mkdir", refuse)
    model = perceptron(2)
    graph = trivium.compile(model, devices=["cpu"], prefer="openvino", budget=0)
    assert_right(graph, model, {"x": normal(128, 256)})
    assert Cache().usage() == {}


@pytest.mark.skipif(sys.platform != "linux", reason="only there do programs fork by default")
def test_a_forked_child_answers_on_the_cpu_and_the_parent_keeps_its_gpu(gpu):
    script = """
import os, signal, sys, warnings, trivium
from tests.graphs import assert_right, normal, perceptron
model, inputs = perceptron(1, 4, 8), {"x": normal(4, 8)}
options = dict(devices=["wgpu", "onnxruntime:cpu"], prefer="wgpu", emulate=True, budget=0)
graphs = [trivium.compile(model, **options), trivium.compile(model)]
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    signal.alarm(60)
    sys.stderr = sys.stdout
    graphs.append(trivium.compile(model, **options))
while graphs:
    assert_right(graph := graphs.pop(0), model, inputs)
    print(*graph.devices)
"""
    output = run_python(script, TRIVIUM_DISABLE="isolation")
    assert output.split()[-6:] == ["cpu", "cpu", "cpu", "0", "gpu", "cpu"]
    assert "Trivium left wgpu" in output and "before this process forked" in output


@pytest.mark.parametrize("prefer", [None, "openvino:cpu", "npu"])
def test_threads_may_all_make_the_first_call_each_with_its_own_length(prefer, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    model = parse("g (float[n, 8] x) => (y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(8, 8))
    graph = trivium.compile(model, prefer=prefer, emulate=prefer == "npu", budget=0)
    requests = [{"x": normal(seed % 5, 8, seed=seed)} for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(graph.run, requests))
    settle()
    for request, answer in zip(requests, answers, strict=True):
        assert error(answer["y"], np.tanh(request["x"] @ normal(8, 8))) < (1e-2 if prefer == "npu" else 1e-4)


@pytest.mark.parametrize("prefer", [None, "openvino:cpu"])
def test_a_bad_first_call_does_not_spoil_the_graph(prefer):
    model = parse("g (int64[n] i, float[m, 4] x) => (y) { r = Gather(w, i)  y = Add(r, x) }", w=normal(3, 4))
    graph = trivium.compile(model, prefer=prefer, budget=0)
    for _ in range(2):
        for bad in ({"i": [0, 7], "x": X}, {"i": [0, 1, 2], "x": X}):
            with pytest.raises(trivium.DataError):
                graph.run(bad)
            assert graph.devices == ["cpu"] and graph.explain()
        assert_right(graph, model, {"i": np.array([2, 0]), "x": X})
    assert graph.plan.subgraphs[0].device.id == (prefer or "onnxruntime:cpu")


@pytest.mark.parametrize(
    "body",
    ["r = Reshape(x, s)  y = Neg(r)", "r = Reshape(x, t)  y = MatMul(r, w)", "y = Conv(x, k)"],
)
def test_reports_work_before_the_first_call_whatever_sizes_the_model_needs(body):
    constants = {
        "s": np.array([3, 5, 7]),
        "t": np.array([1, -1]),
        "w": normal(105, 2),
        "k": normal(1, 1, 100),
    }
    model = parse(f"g (float[a, b, c] x) => (y) {{ {body} }}", **constants)
    session = trivium.InferenceSession(model)
    assert session.get_providers() == ["CPUExecutionProvider"] and "provisional" in session.graph.explain()
    assert_right(session.graph, model, {"x": normal(1, 1, 105)})
