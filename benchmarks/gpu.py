"""Whole models on wgpu against onnxruntime's WebGPU provider on the same adapter: error, speed and memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from unittest import mock

import harness
import peers
import trivium
from suite import SUITE
from trivium.providers.wgpu import WgpuProvider

MODELS = ("mobilenetv2", "minilm", "resnet50", "vit-base", "whisper-encoder")
CREATORS = ("_create_buffer", "create_bind_group", "create_compute_pipeline")
NO_PEER = (
    "onnxruntime-ep-webgpu did not run. Install it; on a software adapter it needs conda-forge's "
    "mesa-lavapipe, named in VK_DRIVER_FILES"
)


def webgpu_peer(path):
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    def devices():
        return [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()]

    onnxruntime.set_default_logger_severity(3)
    if not devices():
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices()[:1], {})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    if plugin.get_ep_name() not in session.get_providers():
        raise RuntimeError("onnxruntime fell back to the CPU")
    return lambda inputs: session.run(None, inputs)


def peer_starts():
    """Asked in a child, since the peer can abort on an adapter that it dislikes."""
    code = "import gpu, trivium.mobilenet as m; gpu.webgpu_peer(m.mobilenet_v2(size=32).SerializeToString())"
    done = subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), capture_output=True)
    return done.returncode == 0


def compile_on_wgpu(entry, inputs, budget):
    """The graph, and the provider's executable behind it."""
    executables, original = [], WgpuProvider.compile

    def keep(*arguments):
        executables.append(original(*arguments))
        return executables[-1]

    # The error is judged below, so that a model that misses its target is still timed.
    with mock.patch.object(WgpuProvider, "compile", keep):
        graph = trivium.compile(
            entry.path, devices=["wgpu"], emulate=True, samples=[inputs], budget=budget, tolerance=1e-3
        )
    return graph, executables[-1]


def run_counting_objects(graph, inputs):
    gpu_device = WgpuProvider().memory(graph.plan.subgraphs[0].device).gpu_device
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(gpu_device, name, wraps=getattr(gpu_device, name)))
            for name in CREATORS
        ]
        return graph.run(inputs), sum(spy.call_count for spy in spies)


def measure(report, entry, arguments, with_peer):
    """Reports on one model, and gives its speed-up over the peer."""
    inputs, start = entry.inputs(), time.perf_counter()
    graph, executable = compile_on_wgpu(entry, inputs, arguments.budget)
    device = graph.plan.subgraphs[0].device

    def add(name, value, **options):
        report.add(f"{entry.name}: {name}", value, emulated=device.emulated, **options)

    add("compile", time.perf_counter() - start, unit="s", note=f"{len(executable.operations)} kernels")
    add("subgraphs", len(graph.plan.subgraphs), unit="", at_most=1, note=f"{device.name}, {device.driver}")
    outputs, created = run_counting_objects(graph, inputs)
    add("error", harness.error(outputs, peers.plain_onnxruntime(entry.path)(inputs)), unit="", at_most=1e-4)
    add("objects created by a run", created, unit="", at_most=0)
    note = f"{executable.arena_bytes / 2**20:.1f} MiB"
    add("intermediates / live peak", executable.arena_bytes / executable.live_bytes, at_most=1.2, note=note)

    engines = {"trivium": partial(graph.run, inputs)}
    if with_peer:
        engines["peer"] = partial(webgpu_peer(entry.path), inputs)
        engines["peer"]()  # It compiles its shaders in its first run.
    times = harness.interleave(engines, arguments.rounds, calls=1, warm_up=False)
    graph.close()
    add("latency", harness.median(times["trivium"], 1e3), unit="ms")
    if not with_peer:
        return None
    speed_up = harness.ratio(times["peer"], times["trivium"])
    add("speed-up", speed_up, at_least=1.2, note=f"peer {statistics.median(times['peer']) * 1e3:,.0f} ms")
    return speed_up


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0, help="seconds of tuning a model (default: none)")
    parser.set_defaults(models=MODELS)
    arguments = parser.parse_args()
    report = harness.Report("Whole models on wgpu", arguments.json)
    device = WgpuProvider().devices(emulate=True)[0]
    if not hasattr(device, "id"):
        report.unmeasurable("wgpu", f"{device.cause}. {device.fix}")
        report.finish()
    with_peer = peer_starts()
    with harness.empty_cache():
        speed_ups = [measure(report, SUITE[name], arguments, with_peer) for name in arguments.models]
    if with_peer:
        mean = harness.geometric_mean(speed_ups)
        report.add("speed-up, geometric mean", mean, at_least=2, emulated=device.emulated)
    else:
        report.unmeasurable("speed-up", NO_PEER)
    report.finish()


if __name__ == "__main__":
    main()
