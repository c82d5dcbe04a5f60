"""wgpu on shapes that keep changing: placement and error, speed against the peer, and memory.

Each stream of requests runs in a fresh process with the driver's shader cache off, so its compiles count.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from functools import partial
from importlib import resources
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import gpu
import harness
import peers
import scripts
import shapes
import trivium
from suite import SUITE
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.providers.bound import Bound
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu import WgpuProvider

PARTS = ("placement", "stream", "kernels", "memory")
WORKLOADS = ("minilm", "detector", "recogniser")
BATCHES, LENGTHS = range(1, 9), range(4, 129)
"""Together, 1,000 shapes."""
TOLERANCE = 1e-4
NO_SHADER_CACHE = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}


def workload(name):
    """A model's path, and its requests."""
    if name == "minilm":
        return SUITE["minilm"].path, list(shapes.batches(300, 8, seed=0))
    from PIL import Image
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    session = (reader.text_det.infer if name == "detector" else reader.text_rec.session).session
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(session, "run", wraps=session.run) as run,
    ):
        for path, width in itertools.product(scripts.prepare_pages(Path(folder)), (900, 700, 500)):
            with Image.open(path) as page:
                reader(page.crop((0, 0, width, page.height)))
    file = f"ch_PP-OCRv4_{'det' if name == 'detector' else 'rec'}_infer.onnx"
    return str(resources.files("rapidocr_onnxruntime") / "models" / file), [
        call.args[1] for call in run.call_args_list
    ]


def on_wgpu(path):
    return trivium.compile(path, emulate=True, prefer="wgpu")


def in_float64(path, feed):
    """The outputs with every float widened, from onnx's evaluator, since onnxruntime lacks such kernels."""
    model = onnx.load(path)
    if model.opset_import[0].version < 15:  # The evaluator runs older batch normalisations as in training.
        model = onnx.version_converter.convert_version(model, 15)
    del model.graph.value_info[:]
    attributes = [each for node in model.graph.node for each in node.attribute]
    for tensor in (*model.graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(float), tensor.name))
    for each in attributes:
        if each.name == "to" and each.i == onnx.TensorProto.FLOAT:
            each.i = onnx.TensorProto.DOUBLE
    wide = {name: x.astype(float) if x.dtype == np.float32 else x for name, x in feed.items()}
    return [x.astype(np.float32) for x in ReferenceEvaluator(model).run(None, wide)]


def measure_placement(add, name):
    path, feeds = workload(name)
    reference, whole, errors, worst = peers.plain_onnxruntime(path), 0, [], None
    with harness.empty_cache(), on_wgpu(path) as graph:
        for feed in feeds:
            outputs = graph.run(feed)
            errors.append(harness.error(outputs, reference(feed)))
            if errors[-1] == max(errors):
                worst = feed, outputs
            whole += [each.device.provider for each in graph.plan.subgraphs] == ["wgpu"]
    distinct = {tuple(array.shape for array in feed.values()) for feed in feeds}
    note = f"of {len(feeds)}, in {len(distinct)} shapes"
    add(f"{name}: requests as one wgpu subgraph", whole, unit="", at_least=len(feeds), note=note)
    add(f"{name}: largest error", max(errors), unit="", at_most=TOLERANCE)
    if max(errors) > TOLERANCE:  # Two engines differ, and this says whose rounding that is.
        feed, outputs = worst
        exact = in_float64(path, feed)
        ours, theirs = (harness.error(each, exact) for each in (outputs, reference(feed)))
        note = f"onnxruntime's is {theirs:.1e}"
        add(f"{name}: that request's error against float64", ours, unit="", at_most=TOLERANCE, note=note)


def stream(name, engine):
    """Seconds from opening the model to the last answer, on the first request of each shape."""
    path, feeds = workload(name)
    unseen = {tuple(array.shape for array in feed.values()): feed for feed in feeds}
    start = time.perf_counter()
    run = on_wgpu(path).run if engine == "trivium" else gpu.webgpu_peer(path)
    for feed in unseen.values():
        run(feed)
    return time.perf_counter() - start


def measure_stream(add, name):
    with harness.empty_cache(), mock.patch.dict(os.environ, NO_SHADER_CACHE):
        ours, theirs = (in_child("stream", name, engine) for engine in ("trivium", "peer"))
    note = f"{ours:.1f} s against {theirs:.1f} s"
    add(f"{name}: speed-up on new shapes, compiles included", theirs / ours, at_least=2, note=note)


def measure_kernels(add, device, name, rounds):
    """The general kernels were compiled for another request, as they would have been in service."""
    path, feeds = workload(name)
    provider, model = WgpuProvider(), fold(load(path))

    def bound(model):
        return Bound(provider, device, model, provider.compile(device, model, Settings(), Effort()))

    first, *rest = ([feed[each] for each in model.inputs] for feed in feeds)
    arrays = next(each for each in rest if each[0].shape != first[0].shape)
    general = bound(model)
    general.run(first)
    baked = bound(fold(model, shapes={each: x.shape for each, x in zip(model.inputs, arrays, strict=True)}))
    runs = {"general": partial(general.run, arrays), "baked": partial(baked.run, arrays)}
    for run in runs.values():
        run()
    times = harness.interleave(runs, rounds, calls=1, warm_up=False)
    ratio = harness.ratio(times["general"], times["baked"])
    add(f"{name}: general kernels' time / baked", ratio, at_most=1.25, note=f"at {arrays[0].shape}")


def memory(which):
    """The bytes on the device and in the process, after all the shapes or after the largest alone."""
    sizes = list(itertools.product(BATCHES, LENGTHS))
    sizes = np.random.default_rng(0).permutation(sizes) if which == "all" else sizes[-1:] * 3
    with gpu.device_bytes() as on_device, on_wgpu(SUITE["minilm"].path) as graph:
        for batch, length in sizes:
            row = SUITE["minilm"].inputs(length=length)
            graph.run({name: array.repeat(batch, 0) for name, array in row.items()})
        return {"device": on_device(), "host": harness.resident()}


def measure_memory(add):
    with harness.empty_cache():
        largest, every = in_child("memory", "largest"), in_child("memory", "all")
    for place in largest:
        note = f"{every[place] / 2**20:.0f} MiB against {largest[place] / 2**20:.0f} MiB"
        name = f"{place} memory after {len(BATCHES) * len(LENGTHS):,} shapes / the largest's"
        add(name, every[place] / largest[place], at_most=1.2, note=note)


def in_child(*arguments):
    return harness.in_fresh_process(__file__, "--child", *arguments)


def main():
    onnxruntime.set_default_logger_severity(3)
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"stream": stream, "memory": memory}[sys.argv[2]](*sys.argv[3:])))
        return
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    report = harness.Report("Changing shapes on wgpu", arguments.json)
    device = gpu.first_device(report)
    add = partial(report.add, emulated=device.emulated)
    for name in arguments.workloads:
        if "placement" in arguments.parts:
            measure_placement(add, name)
        if "stream" in arguments.parts and gpu.peer_starts():
            measure_stream(add, name)
        elif "stream" in arguments.parts:
            report.unmeasurable(f"{name}: speed-up on new shapes", gpu.NO_PEER)
        if "kernels" in arguments.parts:
            measure_kernels(add, device, name, arguments.rounds)
    if "memory" in arguments.parts:
        measure_memory(add)
    report.finish()


if __name__ == "__main__":
    main()
