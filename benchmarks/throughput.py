"""Many requests and parallel branches: on simulated devices, and against the engines' throughput modes."""

import dataclasses
import itertools
import math
import statistics
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import onnx.numpy_helper
import onnx.parser

import harness
import peers
import trivium
from suite import SUITE
from trivium.profiles.machine import Machine
from trivium.providers import registry
from trivium.providers.interface import Device, HostExecutable, Provider, Settings

CORES = Machine.current().cores
DISTINCT_REQUESTS = 4
SIMULATED = "simulated: each device sleeps for a set time, one request at a time"


class Simulated(Provider):
    """A device that takes a set time for each matrix product. onnxruntime computes each answer, once."""

    def __init__(self, name, seconds):
        self.name, self.seconds, self.busy = name, seconds, threading.Lock()
        self.device = Device(f"{name}:0", "gpu", name, "simulated", hardware=name)

    def devices(self, emulate):
        return [self.device]

    def support(self, device, model):
        return {}

    def compile(self, device, model, settings, effort):
        engine = registry.provider("onnxruntime")
        real = engine.compile(engine.devices(False)[0], model, Settings(threads=1), effort)
        return _Sleeper(real, self.busy, sum(self.time_operations(device, model, settings, ()).values()))

    def time_operations(self, device, model, settings, inputs):
        return {each.name: self.seconds if each.op_type == "MatMul" else 1e-5 for each in model.operations}


@dataclasses.dataclass
class _Sleeper(HostExecutable):
    real: HostExecutable
    busy: threading.Lock
    seconds: float
    answers: dict = dataclasses.field(default_factory=dict)

    def run(self, inputs):
        key = tuple((each.shape, each.flat[:16].tobytes()) for each in inputs)
        if key not in self.answers:
            self.answers[key] = self.real.run(inputs)
        with self.busy:
            time.sleep(self.seconds)
        return [answer.copy() for answer in self.answers[key]]


def products(body):
    """A model from `x` to `y` with the weights `v` and `w`, and inputs for it."""
    text = (
        f'<ir_version: 10, opset_import: ["" : 21]> g (float[64, 512] x) => (float[64, 512] y) {{ {body} }}'
    )
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name in "vw":
        weight = random.standard_normal((512, 512), np.float32) / 20
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model, {"x": random.standard_normal((64, 512), np.float32)}


def simulate(stack, **seconds):
    """Adds devices with these times for a product, and gives their names."""
    for name, each in seconds.items():
        stack.enter_context(registry.registered(Simulated(name, each)))
    return list(seconds)


def tune_for_map(graph, requests):
    """Stream requests until tuning for throughput has ended, and say how long that took."""
    start = time.perf_counter()
    # Knowing that many requests follow, map tunes without waiting for the traffic to pay for it.
    with graph.map([*requests] * 100_000) as results:
        for _ in results:
            if (so_far := graph.statistics()).tuned and so_far.tuning_seconds > 0:
                break
    return time.perf_counter() - start


def exhaust(results):
    deque(results, maxlen=0)


def unequal_devices(report):
    model, inputs = products("a = MatMul(x, v) y = MatMul(a, w)")
    with ExitStack() as stack:
        names = simulate(stack, slow=0.030, middle=0.010, fast=0.005)
        alone = {name: trivium.compile(model, devices=[name], budget=0) for name in names}
        times = harness.interleave({name: lambda g=g: g.run(inputs) for name, g in alone.items()}, rounds=3)
        summed = sum(1 / statistics.median(each) for each in times.values())
        graph, count = stack.enter_context(trivium.compile(model, devices=names)), 400
        tune_for_map(graph, [inputs])
        call = {"map": lambda: exhaust(graph.map([inputs] * count))}
        rounds = harness.interleave(call, rounds=5, calls=1, warm_up=False)["map"]
    share = harness.median([count / seconds / summed for seconds in rounds], 100)
    report.add("map / summed throughput, speeds 1:3:6", share, unit="%", at_least=90, note=SIMULATED)


def two_branches(report):
    model, inputs = products("a = MatMul(x, v) b = MatMul(x, w) y = Add(a, b)")
    with ExitStack() as stack:
        names = simulate(stack, left=0.020, right=0.020)
        serial = trivium.compile(model, devices=names[:1], budget=0)
        both = trivium.compile(model, devices=names)
        times = harness.interleave(
            {"serial": lambda: serial.run(inputs), "both": lambda: both.run(inputs)}, 5
        )
    ratio = harness.ratio(times["both"], times["serial"])
    report.add("two branches on two devices / serial time", ratio, at_most=0.6, note=SIMULATED)


def openvino_throughput(path, example):
    """OpenVINO's throughput hint with its own queue, at float32 and with the shapes fixed."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(value.shape) for name, value in example.items()})
    properties = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", properties))
    queue.set_callback(lambda request, _: request.results)

    def run_all(requests):
        for request in requests:
            queue.start_async(request)
        queue.wait_all()

    return run_all


def onnxruntime_pool(path, pool, threads):
    """A thread for each core over one session, which has `threads` for a request, or 0 for its default."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda requests: exhaust(pool.map(lambda request: session.run(None, request), requests))


def real_engines(report, name, arguments):
    entry = SUITE[name]
    distinct = [entry.inputs(seed) for seed in range(DISTINCT_REQUESTS)]
    reference = peers.plain_onnxruntime(entry.path)
    expected = [reference(request) for request in distinct]
    del reference
    with (
        trivium.compile(entry.path, samples=distinct, budget=arguments.budget) as graph,
        ThreadPoolExecutor(CORES) as pool,
    ):
        tuning = tune_for_map(graph, distinct)
        start = time.perf_counter()
        worst = max(map(harness.error, graph.map(distinct), expected))
        pace = (time.perf_counter() - start) / len(distinct)
        count = CORES * max(2, math.ceil(arguments.seconds / pace / CORES))
        requests = list(itertools.islice(itertools.cycle(distinct), count))
        contenders = {
            "trivium": lambda requests: exhaust(graph.map(requests)),
            "OpenVINO's throughput mode": openvino_throughput(entry.path, distinct[0]),
            "a pool over onnxruntime": onnxruntime_pool(entry.path, pool, 0),
            "a pool over one-thread onnxruntime": onnxruntime_pool(entry.path, pool, 1),
        }
        for run_all in contenders.values():
            run_all(requests[: 2 * CORES])
        calls = {who: lambda run_all=run_all: run_all(requests) for who, run_all in contenders.items()}
        times = harness.interleave(calls, arguments.rounds, seconds=0, calls=1, warm_up=False)
        harness.progress("\n".join(x for x in graph.explain().splitlines() if x.startswith("  map ")))
    ours = times.pop("trivium")
    rates = {who: count / statistics.median(each) for who, each in {"trivium": ours, **times}.items()}
    best = max(times, key=rates.__getitem__)
    note = ", ".join(f"{who} {rate:.1f}/s" for who, rate in rates.items()) + f"; tuned in {tuning:.0f} s"
    report.add(f"{name}: map / the faster peer", harness.ratio(times[best], ours), at_least=0.95, note=note)
    report.add(f"{name}: error", worst, unit="", at_most=1e-4)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["simulated", "real"], help="leave the other half out")
    parser.add_argument("--budget", type=float, default=10.0, help="seconds for each kind of tuning")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.5, help="for one contender's turn")
    arguments = parser.parse_args()
    report = harness.Report("Throughput", arguments.json)
    with harness.empty_cache():
        if arguments.only != "real":
            unequal_devices(report)
            two_branches(report)
        for name in arguments.models if arguments.only != "simulated" else ():
            harness.progress(name)
            real_engines(report, name, arguments)
    report.finish()


if __name__ == "__main__":
    main()
