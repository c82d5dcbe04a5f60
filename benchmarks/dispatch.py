"""Ray's driver: the requests a second that it can dispatch, and how it loads 256 simulated workers."""

import asyncio
import statistics
import time
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
from cluster import local_cluster

import harness
import trivium
from trivium.cluster.dispatch import Dispatcher
from trivium.cluster.lane import Hop, Lane
from trivium.cluster.member import DEPTH
from trivium.graph.builder import ModelBuilder

WORKERS = 256
SIMULATED = "simulated: each worker takes a set time, one request at a time, with no Ray"


def ceiling(report, rounds):
    """The model does next to nothing, so what is left is the cost of a request to the driver."""
    builder = ModelBuilder()
    model = builder.build(builder.add("ReduceMax", builder.input("x", ["size"], np.float32)))
    with local_cluster(1), trivium.distribute(model, replicas=1, budget=0, devices="onnxruntime") as graph:
        for label, size, count in (("1 kB", 256, 1500), ("600 kB", 150_000, 400)):
            requests, rates, ceilings = [{"x": np.ones(size, np.float32)}] * count, [], []
            deque(graph.map(requests[:100]), maxlen=0)
            for _ in range(rounds):
                start, used = time.perf_counter(), time.process_time()
                deque(graph.map(requests), maxlen=0)
                rates.append(count / (time.perf_counter() - start))
                ceilings.append(count / (time.process_time() - used))
            note = "the worker and Ray's own processes share these cores"
            report.add(f"{label} requests, through one worker", harness.median(rates), unit="/s", note=note)
            report.add(
                f"{label} requests, for each second of the driver's CPU", harness.median(ceilings), unit="/s"
            )


class SimulatedWorker:
    is_ready, is_silent, failure, depth = True, False, None, DEPTH

    def __init__(self, seconds):
        self.seconds, self.lost, self._free = seconds, asyncio.get_running_loop().create_future(), 0.0

    def submit(self, method, feed):
        loop, result = asyncio.get_running_loop(), Future()
        result.set_running_or_notify_cancel()
        self._free = max(self._free, loop.time()) + self.seconds
        loop.call_at(self._free, result.set_result, ({}, self.seconds))
        return None, SimpleNamespace(future=lambda: result)


async def simulate(times, seconds):
    """The answers a second with every worker wanted, and the seconds of CPU that each took."""
    dispatcher = Dispatcher([Lane([Hop(SimulatedWorker(each))]) for each in times])
    answered = 0

    async def client():
        nonlocal answered
        while True:
            await dispatcher.answer({})
            answered += 1

    clients = [asyncio.create_task(client()) for _ in range(2 * dispatcher.capacity)]
    await asyncio.sleep(DEPTH * max(times) + 1)
    before, start, used = answered, time.perf_counter(), time.process_time()
    await asyncio.sleep(seconds)
    count, elapsed, used = answered - before, time.perf_counter() - start, time.process_time() - used
    for each in clients:
        each.cancel()
    return count / elapsed, used / count


def many_workers(report, seconds):
    times = np.geomspace(0.1, 1.0, WORKERS).tolist()
    summed = sum(1 / each for each in times)
    rate, cost = asyncio.run(simulate(times, seconds))
    name = f"{WORKERS} workers of 0.1 to 1 s"
    report.add(
        f"{name}: answers / summed throughput", 100 * rate / summed, unit="%", at_least=90, note=SIMULATED
    )
    report.add(f"{name}: the dispatcher's CPU for a request", cost * 1e6, unit="µs", note=SIMULATED)
    _, cost = asyncio.run(simulate([statistics.harmonic_mean(times) / WORKERS * 2] * 2, seconds / 2))
    report.add("2 workers: the dispatcher's CPU for a request", cost * 1e6, unit="µs", note=SIMULATED)


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--only", choices=["ray", "simulated"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="of simulation")
    arguments = parser.parse_args()
    report = harness.Report("Dispatching from one driver", arguments.json)
    if arguments.only != "simulated":
        with harness.empty_cache():
            ceiling(report, arguments.rounds)
    if arguments.only != "ray":
        many_workers(report, arguments.seconds)
    report.finish()


if __name__ == "__main__":
    main()
