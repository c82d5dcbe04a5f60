"""The Ray that Trivium starts by itself."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import onnx
import psutil
import pytest

from tests.graphs import perceptron

SCRIPT = """
import json, os, sys
import psutil, ray, trivium

before = dict(os.environ)
graph = trivium.distribute(sys.argv[1], replicas=1, budget=0)
report = {"changed": sorted({name for name, _ in before.items() ^ os.environ.items()})}
report["shape"] = graph.run({"x": [[1, 2]]})["y"].shape
processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
report["pids"] = [each.pid for each in processes]
worker = psutil.Process(graph.workers[0].pid)
raylet = next(each for each in worker.parents() if each.name().startswith("raylet")).environ()
report["home"] = os.listdir(raylet["HOME"])
report["cache"] = raylet["TRIVIUM_CACHE_DIR"]
report["listeners"] = sorted({
    each.laddr.ip for process in processes if process.is_running() and process.status() != "zombie"
    for each in process.net_connections() if each.status == "LISTEN"
})
ray.shutdown()
try:
    graph.run({"x": [[1, 2]]})
except trivium.DeviceError as error:
    report["after"] = str(error), ray.is_initialized()
# The caller's own Ray, with yet another home, must not trip over the first one's token.
os.environ.update(trivium.cluster.runtime._VARIABLES, HOME=os.path.abspath("other"))
ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
os.mkdir("other")
with open("other/ray_bootstrap_config.yaml", "w") as file:
    file.write("max_workers: 0")
report["restarted"] = bool(ray.init("local", num_cpus=0, include_dashboard=False))
print(json.dumps(report))
"""


@pytest.fixture
def python(tmp_path):
    """Runs a script with an empty home, and with no cluster to find."""
    (tmp_path / "home").mkdir()
    onnx.save(perceptron(1, 1, 2), tmp_path / "model.onnx")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:

        def run(script, **variables):
            environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
            environment |= {"HOME": str(tmp_path / "home"), "RAY_TMPDIR": folder, **variables}
            command = [sys.executable, "-c", script, "model.onnx"]
            return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)

        yield run


def test_it_keeps_to_loopback_and_leaves_the_caller_as_it_was(python, tmp_path):
    result = python(SCRIPT)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["shape"] == [1, 2]
    assert report["changed"] == [] and list((tmp_path / "home").iterdir()) == []
    assert "ray_bootstrap_config.yaml" in report["home"]
    assert report["cache"] == os.environ["TRIVIUM_CACHE_DIR"]
    assert report["listeners"] and set(report["listeners"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "Ray was shut down" in report["after"][0] and report["after"][1] is False
    assert report["restarted"]
    left = [psutil.Process(pid) for pid in report["pids"] if psutil.pid_exists(pid)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, 30)[1])


def test_an_address_where_nothing_listens_fails_at_once(python):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        result = python("import trivium; trivium.distribute('model.onnx', replicas=1)", RAY_ADDRESS=address)
    assert f"DeviceError: no Ray answers at RAY_ADDRESS={address}" in result.stderr
