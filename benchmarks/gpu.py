"""Whole models on wgpu against onnxruntime's WebGPU provider on the same adapter: error, speed and memory.

On a real GPU the models are built in code, so nothing is downloaded, and a large matmul is measured too.
"""

import contextlib
import gc
import importlib.util
import os
import statistics
import subprocess
import sys
import time
import weakref
from functools import partial
from unittest import mock

import harness
import peers
import trivium
from suite import SUITE
from trivium.graph.onnx.export import to_proto
from trivium.providers.bound import Bound
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu import WgpuProvider
from trivium.selftest import networks

MODELS = ("mobilenetv2", "minilm", "resnet50", "vit-base", "whisper-encoder")
BUILT = {
    "built-resnet50": networks.resnet,
    "built-resnet50-batch16": partial(networks.resnet, batch=16),
    "built-minilm": networks.encoder,
    "built-minilm-batch32": partial(networks.encoder, batch=32),
    "built-vit-base": partial(networks.encoder, layers=12, width=768, heads=12, length=197),
    "built-whisper-encoder": partial(networks.encoder, layers=4, heads=6, length=1500),
    "built-decoder-token": networks.decoder,
    "built-decoder-prompt": partial(networks.decoder, tokens=64, cached=0),
}
MATMUL_SIZE = 4096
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


def first_device(report):
    """The adapter to measure. Without one, the report ends here."""
    device = WgpuProvider().devices(emulate=True)[0]
    if not hasattr(device, "id"):
        report.unmeasurable("wgpu", f"{device.cause}. {device.fix}")
        report.finish()
    return device


@contextlib.contextmanager
def device_bytes():
    """Gives a function that sums the live buffers which were made within this block."""
    from wgpu.backends.wgpu_native import GPUBuffer, GPUDevice

    live, create, destroy = weakref.WeakSet(), GPUDevice._create_buffer, GPUBuffer.destroy

    def created(*arguments):
        live.add(buffer := create(*arguments))
        return buffer

    def destroyed(buffer):
        live.discard(buffer)
        destroy(buffer)

    def total():
        gc.collect()
        return sum(buffer.size for buffer in live)

    with (
        mock.patch.object(GPUDevice, "_create_buffer", created),
        mock.patch.object(GPUBuffer, "destroy", destroyed),
    ):
        yield total


def model_and_inputs(name):
    if name in SUITE:
        return SUITE[name].path, SUITE[name].inputs()
    model, inputs = BUILT[name]()
    return to_proto(model).SerializeToString(), inputs


def compile_on_wgpu(model, inputs, budget):
    """The graph, and the provider's executable behind it."""
    executables, original = [], WgpuProvider.compile

    def keep(*arguments):
        executables.append(original(*arguments))
        return executables[-1]

    # The error is judged below, so that a model that misses its target is still timed.
    with mock.patch.object(WgpuProvider, "compile", keep):
        graph = trivium.compile(
            model, devices=["wgpu"], emulate=True, samples=[inputs], budget=budget, tolerance=1e-3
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


def measure(report, name, arguments, with_peer):
    """Reports on one model, and gives its speed-up over the peer."""
    model, inputs = model_and_inputs(name)
    start = time.perf_counter()
    graph, executable = compile_on_wgpu(model, inputs, arguments.budget)
    device = graph.plan.subgraphs[0].device

    def add(figure, value, **options):
        report.add(f"{name}: {figure}", value, emulated=device.emulated, **options)

    add("compile", time.perf_counter() - start, unit="s", note=f"{len(executable.operations)} kernels")
    add("subgraphs", len(graph.plan.subgraphs), unit="", at_most=1, note=f"{device.name}, {device.driver}")
    outputs, created = run_counting_objects(graph, inputs)
    add("error", harness.error(outputs, peers.plain_onnxruntime(model)(inputs)), unit="", at_most=1e-4)
    add("objects created by a run", created, unit="", at_most=0)
    note = f"{executable.arena_bytes / 2**20:.1f} MiB"
    add("intermediates / live peak", executable.arena_bytes / executable.live_bytes, at_most=1.2, note=note)

    engines = {"trivium": partial(graph.run, inputs)}
    if with_peer:
        engines["peer"] = partial(webgpu_peer(model), inputs)
        engines["peer"]()  # It compiles its shaders in its first run.
    times = harness.interleave(engines, arguments.rounds, calls=1, warm_up=False)
    graph.close()
    add("latency", harness.median(times["trivium"], 1e3), unit="ms")
    if not with_peer:
        return None
    speed_up = harness.ratio(times["peer"], times["trivium"])
    note = f"peer {statistics.median(times['peer']) * 1e3:,.2f} ms"
    add("speed-up", speed_up, at_least=1.2 if device.emulated else 1.5, note=note)
    return speed_up


def measure_matmul(report, device, arguments):
    """Against the card's peak, and against PyTorch without TF32 where it has CUDA. Nothing is copied."""
    provider, (model, inputs), times = WgpuProvider(), networks.matmul(MATMUL_SIZE), 10
    contenders = {}
    for precision in device.precisions:
        bound = Bound(provider, device, model, provider.compile(device, model, Settings(precision), Effort()))
        bound.run(list(inputs.values()))
        contenders[precision] = partial(bound.repeat, times)
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            x = torch.from_numpy(inputs["x"]).cuda()
            contenders["PyTorch"] = lambda: ([x @ x for _ in range(times)], torch.cuda.synchronize())
    rates = {
        name: [2 * MATMUL_SIZE**3 * times / 1e12 / seconds for seconds in rounds]
        for name, rounds in harness.interleave(contenders, arguments.rounds).items()
    }
    for name, rate in rates.items():
        report.add(f"matmul of {MATMUL_SIZE}: {name}", harness.median(rate), unit="TFLOP/s")
    if arguments.peak:
        report.add(
            "matmul / the card's float32 peak", harness.median(rates["f32"], 1 / arguments.peak), at_least=0.5
        )
    else:
        report.unmeasurable("matmul / the card's float32 peak", "give it with --peak")


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--models", nargs="+", choices=[*SUITE, *BUILT], metavar="NAME")
    parser.add_argument("--peak", type=float, help="the card's float32 TFLOP/s, from its data sheet")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0, help="seconds of tuning a model (default: none)")
    arguments = parser.parse_args()
    report = harness.Report("Whole models on wgpu", arguments.json)
    device = first_device(report)
    with_peer = peer_starts()
    names = arguments.models or (MODELS if device.emulated else ("mobilenetv2", *BUILT))
    with harness.empty_cache():
        speed_ups = [measure(report, name, arguments, with_peer) for name in names]
    if not device.emulated:
        measure_matmul(report, device, arguments)
    if with_peer:
        mean = harness.geometric_mean(speed_ups)
        report.add("speed-up, geometric mean", mean, at_least=2, emulated=device.emulated)
    else:
        report.unmeasurable("speed-up", NO_PEER)
    report.finish()


if __name__ == "__main__":
    main()
