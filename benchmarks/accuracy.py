"""Tuning to an accuracy goal: the speed that it buys, whether it holds on fresh inputs, and what it costs.

NNCF's default int8 model is a peer where `$TRIVIUM_NNCF_PYTHON` names a Python that has NNCF and OpenVINO.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import harness
import peers
import real
import trivium
from suite import SUITE, folder
from trivium.providers.processor import saturates_bytes

GOALS = {"cosine": real.MODELS, "top1": ("resnet50", "vit-base")}
LEAST, LEAST_FRESH = 0.99, {"cosine": 0.99, "top1": 0.98}
SAMPLES, FRESH = 64, {"cosine": 48, "top1": 200}


def achieved(metric, run, feeds, wanted):
    """The metric on the first output, worked out here and not by Trivium."""
    values = []
    for feed, theirs in zip(feeds, wanted, strict=True):
        ours = run(feed)[0]
        norms = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
        values.append(
            (ours * theirs).sum(-1) / norms if metric == "cosine" else ours.argmax(-1) == theirs.argmax(-1)
        )
    return float(np.mean(values))


def tune(name, metric):
    samples, start = real.inputs(name, SAMPLES), time.perf_counter()
    trivium.compile(SUITE[name].path, samples=samples, accuracy={metric: LEAST})
    return time.perf_counter() - start, harness.peak_resident()


def start(name, metric):
    """A second process, with no samples. Without a metric, it has the default tolerance."""
    graph = trivium.compile(SUITE[name].path, accuracy={metric: LEAST} if metric != "none" else None)
    graph.run(real.inputs(name, 1, fresh=True)[0])


def in_child(*arguments):
    return harness.in_fresh_process(__file__, "--child", *arguments)


def nncf_peer(name, place):
    import openvino

    samples, target = folder() / f"{name}.samples.{SAMPLES}.npz", Path(place, f"{name}.xml")
    script = Path(__file__).with_name("nncf_peer.py")
    command = [os.environ["TRIVIUM_NNCF_PYTHON"], script, SUITE[name].path, samples, target]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    compiled = openvino.Core().compile_model(target, "CPU")
    return lambda inputs: compiled(inputs).to_tuple()


def measure_costs(report, name, metric, rounds):
    subject, megabytes = f"{name}, {metric}", SUITE[name].path.stat().st_size / 1e6
    seconds, peak = in_child("tune", name, metric)
    report.add(f"{subject}: tuning", seconds, unit="s", at_most=180)
    report.add(f"{subject}: peak memory", peak / 1e6, unit="MB", at_most=4 * megabytes + 1000)
    if metric == "cosine":
        trivium.compile(SUITE[name].path, samples=real.inputs(name, 1), budget=15).close()
        starts = {each: partial(in_child, "start", name, each) for each in (metric, "none")}
        times = harness.interleave(starts, rounds, seconds=0, calls=1)
        report.add(f"{subject}: second process / float32's", harness.ratio(*times.values()), at_most=1.3)


def measure_gain(report, name, metric, rounds):
    subject, path, fresh = f"{name}, {metric}", SUITE[name].path, real.inputs(name, FRESH[metric], fresh=True)
    graph = trivium.compile(path, accuracy={metric: LEAST})
    engines = {peer: make(path) for peer, make in peers.PEERS.items()}
    wanted = [engines["onnxruntime"](feed)[0] for feed in fresh]
    engines["trivium"] = lambda feed: list(graph.run(feed).values())
    found = achieved(metric, engines["trivium"], fresh, wanted)
    report.add(f"{subject}: on {len(fresh)} fresh inputs", found, unit="", at_least=LEAST_FRESH[metric])
    with tempfile.TemporaryDirectory() as place:
        if metric == "cosine" and "TRIVIUM_NNCF_PYTHON" in os.environ:
            engines["nncf"] = nncf_peer(name, place)
        times = harness.interleave({each: partial(run, fresh[0]) for each, run in engines.items()}, rounds)
    faster = min(peers.PEERS, key=lambda peer: np.median(times[peer]))
    gain, (*_, plan) = harness.ratio(times[faster], times["trivium"]), graph.statistics().plans
    least = 1 if metric == "top1" and not saturates_bytes() else None
    report.add(f"{subject}: speed-up over float32", gain, at_least=least, note=plan.name)
    if "nncf" in engines:
        theirs, ratio = (
            achieved(metric, engines["nncf"], fresh, wanted),
            harness.ratio(times["nncf"], times["trivium"]),
        )
        least, note = 0.95 if theirs >= LEAST else None, f"whose cosine is {theirs:.4f}"
        report.add(f"{subject}: speed / NNCF's", ratio, at_least=least, note=note)
    return gain


def main():
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"tune": tune, "start": start}[sys.argv[2]](*sys.argv[3:])))
        return
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--models", nargs="+", choices=real.MODELS, default=real.MODELS)
    parser.add_argument("--metrics", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    report = harness.Report("Accuracy goals", arguments.json)
    for metric in arguments.metrics:
        gains = []
        for name in (each for each in GOALS[metric] if each in arguments.models):
            real.inputs(name, SAMPLES), real.inputs(name, 1, fresh=True)
            with harness.empty_cache():
                measure_costs(report, name, metric, 3)
                gains.append(measure_gain(report, name, metric, arguments.rounds))
        if metric == "cosine" and gains:
            note = "the target of 2.5× is for a CPU with VNNI" * saturates_bytes()
            least = None if saturates_bytes() else 2.5
            report.add(
                "cosine: speed-up, geometric mean", harness.geometric_mean(gains), at_least=least, note=note
            )
    report.finish()


if __name__ == "__main__":
    main()
