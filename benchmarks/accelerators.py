"""What `isolate` adds to a call, open shapes on onnxruntime's GPU providers, and Qualcomm's simulator."""

import statistics
import time
from functools import partial

import numpy as np
import onnx.parser

import harness
import peers
import trivium
from gpu import NO_PEER, peer_starts, webgpu_peer
from suite import SUITE

QNN, WEBGPU = "onnxruntime:qnn", "onnxruntime:webgpu"
# ResNet-50's input and output, with next to no work between them.
EDGES = """<ir_version: 8, opset_import: ["": 17]>
edges (float[1, 3, 224, 224] pixel_values) => (float[1, 3, 2, 166] logits)
<int64[2] starts = {0, 0}, int64[2] ends = {2, 166}, int64[2] axes = {2, 3}>
{ corner = Slice(pixel_values, starts, ends, axes)  logits = Relu(corner) }"""


def isolation(report, arguments):
    """A whole call varies by more than is added to it, so the milliseconds are taken on its edges alone."""
    inputs = SUITE["resnet50"].inputs()
    for device in trivium.devices(emulate=True):
        if device.id not in arguments.devices:
            continue
        times = {}
        for name, model in (("edges", onnx.parser.parse_model(EDGES)), ("whole", SUITE["resnet50"].path)):
            options = {
                "devices": [device.id],
                "emulate": True,
                "samples": inputs,
                "budget": 0,
                "tolerance": 0.05,
            }
            graphs = {each: trivium.compile(model, isolate=each, **options) for each in (False, True)}
            calls = {each: partial(graph.run, inputs) for each, graph in graphs.items()}
            times[name] = harness.interleave(calls, arguments.rounds)
            for graph in graphs.values():
                graph.close()
        add = partial(report.add, emulated=device.emulated)
        added = np.subtract(times["edges"][True], times["edges"][False]).tolist()
        add(
            f"{device.id}: added to a call with ResNet-50's edges",
            harness.median(added, 1e3),
            unit="ms",
            at_most=0.3,
        )
        note = f"{statistics.median(times['whole'][False]) * 1e3:.1f} ms in this process"
        slowdown = harness.ratio(times["whole"][True], times["whole"][False])
        add(f"{device.id}: ResNet-50, isolated / not", slowdown, at_most=1.03, note=note)


def open_shapes(report, arguments):
    if not peer_starts():
        report.unmeasurable("MiniLM with open shapes", NO_PEER)
        return
    entry = SUITE["minilm"]
    feeds = [entry.inputs(length=length) for length in (9, 24, 61)]
    peer = webgpu_peer(entry.path)
    graph = trivium.compile(entry.path, devices=[WEBGPU], emulate=True, budget=0)
    reference = peers.plain_onnxruntime(entry.path)
    worst = max(harness.error(graph.run(feed), reference(feed)) for feed in feeds)
    add = partial(report.add, emulated=graph.plan.subgraphs[0].device.emulated)
    add(f"{WEBGPU}: MiniLM with open shapes, subgraphs", len(graph.plan.subgraphs), unit="", at_most=1)
    add(f"{WEBGPU}: error", worst, unit="", at_most=1e-4)
    calls = {"trivium": lambda: list(map(graph.run, feeds)), "peer": lambda: list(map(peer, feeds))}
    times = harness.interleave(calls, arguments.rounds, calls=1)
    add(f"{WEBGPU}: time / the provider's own", harness.ratio(times["trivium"], times["peer"]), at_most=1.05)
    graph.close()


def qualcomm(report, arguments):
    device = next((each for each in trivium.devices(emulate=True) if each.id == QNN), None)
    if device is None:
        report.unmeasurable(QNN, "it needs onnxruntime-qnn, on a Snapdragon or on x86-64 Linux")
        return
    for entry in (SUITE["minilm"], SUITE["resnet50"]):
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            graph = trivium.compile(entry.path, devices=[QNN], emulate=True, samples=entry.inputs(), budget=0)
            seconds.append(time.perf_counter() - start)
        unseen, add = entry.inputs(seed=1), partial(report.add, emulated=device.emulated)
        error = harness.error(graph.run(unseen), peers.plain_onnxruntime(entry.path)(unseen))
        add(f"{QNN}: {entry.name}, error", error, unit="", at_most=1e-2)
        add(f"{QNN}: {entry.name}, subgraphs", len(graph.plan.subgraphs), unit="", at_most=1)
        add(f"{QNN}: {entry.name}, cached compile", seconds[1], unit="s", note=f"{seconds[0]:.0f} s at first")
        graph.close()


PARTS = {"isolate": isolation, "open-shapes": open_shapes, "qnn": qualcomm}


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--devices", nargs="+", default=["wgpu:0", "openvino:npu"], help="those to isolate")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    report = harness.Report("Accelerators through onnxruntime, and isolate", arguments.json)
    with harness.empty_cache():
        for part in arguments.parts:
            PARTS[part](report, arguments)
    report.finish()


if __name__ == "__main__":
    main()
