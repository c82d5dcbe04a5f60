"""Latency of one request at a time, against plain onnxruntime and plain OpenVINO at float32."""

import glob
import statistics
from functools import partial

import numpy as np
import onnx

import harness
import peers
import trivium
from suite import SUITE

FRESH_SEEDS = (101, 102, 103)
LOOSE = 1e-2


def race(engines, inputs, rounds, seconds=0.1):
    """The rounds of each engine, and the peers' names, faster first."""
    calls = {name: partial(run, inputs) for name, run in engines.items()}
    # Many short turns follow a drifting machine more closely than a few long ones.
    times = harness.interleave(calls, rounds, seconds, calls=1)
    return times, sorted(times.keys() & peers.PEERS, key=lambda name: statistics.median(times[name]))


def fresh_error(graph, reference, entry):
    """The worst error on inputs that tuning did not see."""
    return max(harness.error(graph.run(x), reference(x)) for x in map(entry.inputs, FRESH_SEEDS))


def describe(graph):
    parts = graph.plan.subgraphs
    labels = (" ".join((x.device.label, *map("=".join, x.settings.options))) for x in parts)
    devices = ", ".join(dict.fromkeys(labels))
    return devices if len(parts) == 1 else f"{len(parts)} subgraphs on {devices}"


def measure(report, entry, rounds, bf16):
    """Reports on one model, and returns its share of the suite's figures."""
    name, inputs = entry.name, entry.inputs()
    graph = trivium.compile(entry.path, samples=[inputs])
    graphs = {"trivium": graph}
    if bf16 and not entry.quantised:
        graphs["loose"] = trivium.compile(entry.path, samples=[inputs], tolerance=LOOSE)
    engines = {peer: load(entry.path) for peer, load in peers.PEERS.items()}
    reference = engines["onnxruntime"]
    times, (faster, slower) = race(engines | {key: each.run for key, each in graphs.items()}, inputs, rounds)

    ours = times["trivium"]
    predicted = f"predicted {graph.plan.predicted * 1e3:.3g} ms"
    report.add(
        f"{name}: latency", harness.median(ours, 1e3), unit="ms", note=f"{describe(graph)}; {predicted}"
    )
    note = ", ".join(f"{peer} {statistics.median(times[peer]) * 1e3:.3g} ms" for peer in (faster, slower))
    report.add(
        f"{name}: latency / faster engine's", harness.ratio(ours, times[faster]), at_most=1.05, note=note
    )
    report.add(f"{name}: error on fresh inputs", fresh_error(graph, reference, entry), unit="", at_most=1e-4)
    served = graph.statistics()
    checking, note = 100 * served.check_seconds / served.seconds, f"{served.checks} in {served.seconds:.0f} s"
    report.add(f"{name}: live checks / requests", checking, unit="%", at_most=3, note=note)
    shares = {
        "onnxruntime": harness.ratio(times["onnxruntime"], ours),
        "faster": harness.ratio(times[faster], ours),
        "prediction": abs(graph.plan.predicted / statistics.median(ours) - 1) * 100,
    }
    if "loose" in graphs:
        shares["loose"] = harness.ratio(times[faster], times["loose"])
        report.add(f"{name}: speed-up at tolerance {LOOSE}", shares["loose"], note=describe(graphs["loose"]))
        error = fresh_error(graphs["loose"], reference, entry)
        report.add(f"{name}: error on fresh inputs at tolerance {LOOSE}", error, unit="", at_most=LOOSE)
    return shares


def summarise(report, shares, bf16):
    whole = len(shares) == len(SUITE)

    def add(name, value, **target):
        # The targets are for the whole suite, and say nothing about a part of it.
        unit = target.pop("unit", "×")
        report.add(name, value, unit=unit, **(target if whole else {"note": "part of the suite"}))

    def mean(key):
        return harness.geometric_mean(share[key] for share in shares if key in share)

    add("speed-up over onnxruntime, geometric mean", mean("onnxruntime"), at_least=1.2)
    add("speed-up over each model's faster engine, geometric mean", mean("faster"), at_least=1.05)
    loose = f"speed-up at tolerance {LOOSE} on the float models, geometric mean"
    if not bf16:
        report.unmeasurable(loose, "no device here computes in bf16")
    elif any("loose" in share for share in shares):
        add(loose, mean("loose"), at_least=1.25)
    errors = [share["prediction"] for share in shares]
    add("error of predicted latency, median", statistics.median(errors), unit="%", at_most=15)


def alternating_pins(path, pieces):
    """Gives equal runs of residual blocks to each CPU engine in turn."""
    nodes = onnx.load(path).graph.node
    blocks = sum(node.op_type == "Add" for node in nodes)
    pins, finished = {}, 0
    for node in nodes:
        piece = min(finished * pieces // blocks, pieces - 1)
        if node.op_type != "Relu":  # An activation stays with the operation that feeds it.
            device = ("onnxruntime:cpu", "openvino:cpu")[piece % 2]
        pins[glob.escape(node.name)] = device
        finished += node.op_type == "Add"
    return pins


def measure_cuts(report, rounds):
    entry = SUITE["resnet50"]
    inputs = entry.inputs()
    graph = trivium.compile(entry.path, samples=[inputs], pin=alternating_pins(entry.path, 4))
    if len(graph.plan.subgraphs) != 4:
        raise SystemExit(f"The pins should give four pieces, but gave {describe(graph)}.")
    engines = {peer: load(entry.path) for peer, load in peers.PEERS.items()}
    times, (_, slower) = race(engines | {"trivium": graph.run}, inputs, rounds)
    name = "resnet50 in four alternating pieces"
    ratio = harness.ratio(times["trivium"], times[slower])
    report.add(f"{name}: latency / slower engine's", ratio, at_most=1.1, note=slower)
    report.add(f"{name}: error", fresh_error(graph, engines["onnxruntime"], entry), unit="", at_most=1e-4)


def measure_overhead(report, rounds):
    text = '<ir_version: 9, opset_import: ["": 20]> one (float[1, 16] x) => (float[1, 16] y) { y = Relu(x) }'
    model = onnx.parser.parse_model(text).SerializeToString()
    engines = {"onnxruntime": peers.plain_onnxruntime(model), "trivium": trivium.compile(model).run}
    times, _ = race(engines, {"x": np.ones((1, 16), np.float32)}, rounds, seconds=0.05)
    added = harness.median(np.subtract(times["trivium"], times["onnxruntime"]).tolist(), 1e6)
    note = f"onnxruntime {statistics.median(times['onnxruntime']) * 1e6:.3g} µs"
    report.add("one operator: time added to onnxruntime's", added, unit="µs", at_most=20, note=note)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    report = harness.Report("Latency", arguments.json)
    with harness.empty_cache():
        bf16 = any("bf16" in device.precisions for device in trivium.devices())
        shares = [measure(report, SUITE[name], arguments.rounds, bf16) for name in arguments.models]
        summarise(report, shares, bf16)
        if "resnet50" in arguments.models:
            measure_cuts(report, arguments.rounds)
        measure_overhead(report, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
