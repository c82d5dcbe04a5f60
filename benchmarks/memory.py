"""Resident memory after a cold compile, and peak memory of a 2.5 GB model, each in a fresh process."""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import harness
import peers
from suite import SUITE

MB = 1e6
WIDTH = 4096


def run_suite_model(engine, name):
    """In a child: what stays resident once the model has been compiled and has answered."""
    entry = SUITE[name]
    inputs, winner = entry.inputs(), engine
    if engine == "trivium":
        import trivium

        graph = trivium.compile(entry.path, samples=[inputs])
        run = graph.run
        winner = max(graph.plan.subgraphs, key=lambda part: part.predicted).device.provider
    else:
        run = peers.PEERS[engine](entry.path)
    run(inputs)
    gc.collect()
    return {"resident": harness.resident(), "winner": winner}


def run_large_model(folder):
    """In a child: run the large model with its first half on one engine and its second on the other."""
    import trivium

    inputs = {"x": np.load(Path(folder, "x.npy"))}
    pins = {"first.*": "onnxruntime:cpu", "second.*": "openvino:cpu"}
    graph = trivium.compile(Path(folder, "large.onnx"), samples=[inputs], pin=pins)
    error = harness.error(graph.run(inputs), [np.load(Path(folder, "y.npy"))])
    devices = [part.device.id for part in graph.plan.subgraphs]
    return {"error": error, "devices": devices, "peak": harness.peak_resident()}


def write_large_model(folder, layers):
    """Writes a stack of dense layers, one weight in memory at a time, with an input and numpy's answer."""
    import onnx

    from trivium.graph.builder import ModelBuilder
    from trivium.graph.onnx.export import EXTERNAL_LOCATION, to_proto

    random = np.random.default_rng(0)
    value = random.standard_normal((1, WIDTH), np.float32)
    np.save(folder / "x.npy", value)
    builder, hollow = ModelBuilder(opset=20), np.broadcast_to(np.float32(0), (WIDTH, WIDTH))
    last = builder.input("x", (1, WIDTH))
    with (folder / EXTERNAL_LOCATION).open("wb") as data:
        for layer in range(layers):
            name = f"{'first' if layer < layers // 2 else 'second'}.{layer}"
            array = random.random((WIDTH, WIDTH), np.float32)
            array -= 0.5
            array *= (12 / WIDTH) ** 0.5
            data.write(array.data)
            last = builder.add("MatMul", last, hollow, name=f"{name}.matmul")
            last = builder.add("Tanh", last, name=f"{name}.tanh")
            value = np.tanh(value @ array)
    np.save(folder / "y.npy", value)
    onnx.save(to_proto(builder.build(last), external=lambda *_: True), folder / "large.onnx")
    return (folder / EXTERNAL_LOCATION).stat().st_size


def measure_suite_model(report, name):
    ours = harness.in_fresh_process(__file__, "--child", "trivium", name)
    # An engine with no plain peer, such as wgpu, is held to the reference's footprint.
    peer = ours["winner"] if ours["winner"] in peers.PEERS else "onnxruntime"
    alone = harness.in_fresh_process(__file__, "--child", peer, name)["resident"] / MB
    note = f"{peer} alone: {alone:,.0f} MB; the target is 1.3× that, plus 100 MB"
    report.add(f"{name}: resident", ours["resident"] / MB, unit="MB", at_most=1.3 * alone + 100, note=note)


def measure_large_model(report, gigabytes):
    with tempfile.TemporaryDirectory(prefix="trivium-benchmark-") as folder:
        size = write_large_model(Path(folder), max(2, round(gigabytes * 1e9 / (4 * WIDTH**2))))
        command = [sys.executable, __file__, "--child", "large", folder]
        with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as child:
            # The child knows its own peak exactly, but only sampling sees it together with its children.
            watched, sampled = psutil.Process(child.pid), 0
            while child.poll() is None:
                sampled = max(sampled, harness.resident(watched))
                time.sleep(0.05)
            if child.returncode:
                raise subprocess.CalledProcessError(child.returncode, command)
            output.seek(0)
            result = json.loads(output.readlines()[-1])
    if len(set(result["devices"])) != 2:
        raise SystemExit(f"The pins should split the model over two engines, but gave {result['devices']}.")
    name, peak = f"{size / 1e9:.1f} GB model on two engines", max(sampled, result["peak"])
    report.add(
        f"{name}: peak / size", peak / size, at_most=2.5, note=f"{peak / 1e9:.2f} GB with mapped files"
    )
    report.add(f"{name}: error", result["error"], unit="", at_most=1e-4)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=2.5, help="the large model's size; 0 leaves it out"
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        task, subject = arguments.child
        print(json.dumps(run_large_model(subject) if task == "large" else run_suite_model(task, subject)))
        return
    report = harness.Report("Memory", arguments.json)
    with harness.empty_cache():
        for name in arguments.models:
            harness.progress(f"{SUITE[name].path}")  # Prepares the model here, and not in a measured child.
            measure_suite_model(report, name)
        if arguments.gigabytes:
            measure_large_model(report, arguments.gigabytes)
    report.finish()


if __name__ == "__main__":
    main()
