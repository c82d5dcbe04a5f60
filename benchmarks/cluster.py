"""Ray: replicas against independent processes, and the memory of stages against that of a whole model."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil

import harness
import peers
import trivium
from suite import SUITE
from trivium.cluster.runtime import private_settings
from trivium.graph.builder import ModelBuilder
from trivium.graph.onnx.export import to_proto

WORKERS = 2
WIDTH = 2048
STAGES = 4

_graph = _inputs = None


@contextlib.contextmanager
def local_cluster(nodes):
    """A head that only holds the driver, and nodes with one CPU each."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder, private_settings():
        import ray
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = folder
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - the same priority as the plain processes
        sizes = {"object_store_memory": 2 << 30, "memory": 8 << 30}
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **sizes})
        try:
            for _ in range(nodes):
                cluster.add_node(num_cpus=1, **sizes)
            ray.init(cluster.address, logging_level="warning")
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()


def prepare_process(path, plan, inputs):
    global _graph, _inputs
    _graph, _inputs = trivium.compile(path, threads=1, plan=plan), inputs


def run_in_process(count):
    for _ in range(count):
        _graph.run(_inputs)


def throughput(report, name, requests, rounds, budget, folder):
    entry, plan = SUITE[name], folder / "plan.json"
    inputs = entry.inputs()
    # Both sides run one plan, so that only Ray's cost sets them apart.
    with trivium.compile(entry.path, threads=1, samples=[inputs], budget=budget) as graph:
        graph.save_plan(plan)
    with contextlib.ExitStack() as stack:
        stack.enter_context(local_cluster(WORKERS))
        spawn, setup = multiprocessing.get_context("spawn"), (entry.path, plan, inputs)
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, prepare_process, setup)) for _ in range(WORKERS)
        ]
        graph = stack.enter_context(trivium.distribute(entry.path, replicas=WORKERS, plan=plan))

        def independent(count=requests // WORKERS):
            for future in [pool.submit(run_in_process, count) for pool in pools]:
                future.result()

        independent(2)
        wanted = peers.plain_onnxruntime(entry.path)(inputs)
        worst = max(harness.error(outputs, wanted) for outputs in graph.map([inputs] * 4 * WORKERS))
        contenders = {"replicas": lambda: list(graph.map([inputs] * requests)), "processes": independent}
        times = harness.interleave(contenders, rounds, seconds=0, calls=1, warm_up=False)
    rates = ", ".join(f"{key} {requests / harness.median(each).value:.1f}/s" for key, each in times.items())
    ratio = harness.ratio(times["processes"], times["replicas"])
    report.add(f"{name}: {WORKERS} replicas / {WORKERS} processes", ratio, at_least=0.8, note=rates)
    report.add(f"{name}: error of the replicas", worst, unit="", at_most=1e-4)


def write_large_model(path, layers):
    random, builder = np.random.default_rng(0), ModelBuilder()
    value = builder.input("x0", [8, WIDTH])
    for layer in range(layers):
        weight = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        value = builder.add("Tanh", builder.add("MatMul", value, weight), output=f"x{layer + 1}")
    onnx.save(to_proto(builder.build(value)), path, save_as_external_data=True)
    return layers * WIDTH * WIDTH * 4


def memory(report, layers, folder):
    path = folder / "large.onnx"
    size = write_large_model(path, layers)
    inputs = {"x0": np.random.default_rng(1).standard_normal((8, WIDTH), np.float32)}
    with local_cluster(STAGES), trivium.distribute(path, stages=STAGES, budget=0) as graph:
        outputs = list(graph.map([inputs] * 8))
        time.sleep(harness.PAUSE)
        workers = graph.workers
        resident = max(harness.resident(psutil.Process(each.pid)) for each in workers)
        peaks = [harness.peak_resident(each.pid) for each in workers]
    wanted = peers.plain_onnxruntime(path)(inputs)
    subject, note = f"{STAGES} stages: largest worker's", f"the model has {size / 1e6:,.0f} MB of weights"
    report.add(f"{subject} weights / model's", max(each.weight_bytes for each in workers) / size, note=note)
    report.add(f"{subject} resident memory / model's weights", resident / size, at_most=1)
    if None in peaks:
        report.unmeasurable(f"{subject} peak memory", "this system does not record it")
    else:
        report.add(f"{subject} peak memory / model's weights", max(peaks) / size, at_most=1)
    error = max(harness.error(each, wanted) for each in outputs)
    report.add(f"{STAGES} stages: error", error, unit="", at_most=1e-4)


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--only", choices=["replicas", "stages"])
    parser.add_argument("--model", choices=SUITE, default="resnet50", help="for the replicas")
    parser.add_argument("--requests", type=int, default=80, help="in each round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--budget", type=float, default=30, help="seconds to tune the replicas' model")
    parser.add_argument("--layers", type=int, default=96, help="of 17 MB each, for the stages")
    arguments = parser.parse_args()
    report = harness.Report("A Ray cluster of several nodes on this machine", arguments.json)
    with harness.empty_cache(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if arguments.only != "stages":
            requests = arguments.requests // WORKERS * WORKERS
            throughput(report, arguments.model, requests, arguments.rounds, arguments.budget, Path(folder))
        if arguments.only != "replicas":
            memory(report, arguments.layers, Path(folder))
    report.finish()


if __name__ == "__main__":
    main()
