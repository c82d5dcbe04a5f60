"""`trivium demo`: the whole idea on a model that needs no download."""

from __future__ import annotations

from typing import Any

from trivium.cli import bench
from trivium.cli.devices import missing_lines
from trivium.cli.flags import Budget, CompileFlags, ContextFlags, InputFlags, Seconds, Threads
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.onnx.load import load
from trivium.mobilenet import mobilenet_v2
from trivium.providers import registry
from trivium.reports import text
from trivium.reports.explanation import Explanation

_SHARES = {"npu": "block[1-7].*", "gpu": "block[89].*"}


def demo(output: Output, budget: Budget = 10.0, seconds: Seconds = 2.0, threads: Threads = None) -> None:
    """Tune MobileNetV2, race it against plain onnxruntime, and split it over CPU, GPU and NPU."""
    bench.check_seconds(seconds)
    output.write("MobileNetV2 is built in code with seeded weights, and runs on a made-up image.\n")
    model = load(mobilenet_v2())
    output.write("1. The fastest plan for this machine\n")
    result = _race(model, ContextFlags(threads=threads), budget, seconds, output)
    output.write("\n2. The same model, pinned across the kinds of device\n")
    result |= _split(model, ContextFlags(emulate=True, threads=threads), output)
    output.write("\nNext, with a model of your own: trivium explain model.onnx --html plan.html")
    output.document(result)


def _race(
    model: Model, flags: ContextFlags, budget: float | None, seconds: float, output: Output
) -> dict[str, Any]:
    job = Job(flags.create(), model, InputFlags(), quiet=True)
    compiled = job.compile(CompileFlags(budget=budget))
    explanation = compiled.explanation()
    output.write(text.render(explanation, only=("Plan", "Notes", "Race")) + "\n")
    comparison = bench.compare(job, compiled, seconds)
    bench.show(comparison, output)
    return {"tuned": explanation, "bench": comparison}


def _split(model: Model, flags: ContextFlags, output: Output) -> dict[str, Any]:
    found = registry.discover(emulate=True)
    pins, missing = ["*=cpu"], []
    for kind, pattern in _SHARES.items():
        # A real device comes before a stand-in.
        devices = sorted((d for d in found.devices if d.kind == kind), key=lambda device: device.emulated)
        if devices:
            pins.append(f"{pattern}={devices[0].id}")
            continue
        causes = [each for each in found.missing if kind in each.what.lower()]
        output.section(
            f"No {kind.upper()} and no stand-in for one, so the demo goes on without", missing_lines(causes)
        )
        output.write()
        missing += causes
    explanation: Explanation | None = None
    failure = None
    try:
        compiled = Job(flags.create(), model, InputFlags(), quiet=True).compile(
            CompileFlags(pin=pins, budget=0)
        )
        explanation = compiled.explanation(traced=True)
        output.write(text.render(explanation, only=("Plan", "Devices", "Subgraphs", "Transfers", "Cuts")))
    except (DeviceError, UnsupportedError) as error:
        failure = str(error)
        output.section("The split cannot run here", failure.splitlines())
    return {"split": explanation, "split_failure": failure, "missing": missing}
