"""What a server has done, for Prometheus and for the protocol's statistics route."""

from __future__ import annotations

import asyncio
import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from trivium.cluster.distributed import DistributedGraph
from trivium.scheduler.statistics import Statistics
from trivium.serving.served import ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, float("inf"))
_SOURCE = "model", "worker"
"""A worker's counters start again when it does, so each has its own series."""


class Metrics(Collector):
    """Each server has its own registry. Names are only ever values of labels, which the library escapes."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models, self._registry = models, CollectorRegistry()
        self._requests = Counter(
            "trivium_requests", "Inference requests.", ["model", "status"], registry=self._registry
        )
        self._latency = Histogram(
            "trivium_request_seconds",
            "From a request's arrival to its answer.",
            ["model"],
            registry=self._registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._answers = {
            m: (self._requests.labels(m.name, 200), self._latency.labels(m.name)) for m in models
        }
        self._statistics: dict[tuple[str, str], Statistics] = {}
        """By model and worker, as of the latest scrape."""
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def record(self, model: ServedModel, status: int, seconds: float) -> None:
        model.usage.latest = time.time()
        if status == 200:
            count, latency = self._answers[model]
            count.inc()
            latency.observe(seconds)
            model.usage.success.add(seconds)
        else:
            self._requests.labels(model.name, status).inc()
            model.usage.fail.add(seconds)

    async def text(self) -> bytes:
        found = await asyncio.gather(*map(_by_worker, self._models))
        self._statistics = {
            (model.name, worker): statistics
            for model, workers in zip(self._models, found, strict=True)
            for worker, statistics in workers.items()
        }
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_models()
        yield from self._of_graphs()
        yield self._batch_sizes()

    def _of_models(self) -> list[Metric]:
        ready = GaugeMetricFamily("trivium_ready", "Whether the model is ready.", labels=["model"])
        held = GaugeMetricFamily("trivium_queue_requests", "Requests that are held now.", labels=["model"])
        nbytes = GaugeMetricFamily("trivium_queue_bytes", "Bytes of those requests.", labels=["model"])
        restarts = CounterMetricFamily("trivium_worker_restarts", "Restarts on Ray.", labels=_SOURCE)
        for model in self._models:
            ready.add_metric([model.name], model.obstacle is None)
            held.add_metric([model.name], len(model.queue))
            nbytes.add_metric([model.name], model.queue.nbytes)
            if isinstance(model.graph, DistributedGraph):
                for worker, count in model.graph._restarts().items():
                    restarts.add_metric([model.name, worker], count)
        return [ready, held, nbytes, restarts]

    def _of_graphs(self) -> list[Metric]:
        seconds = CounterMetricFamily(
            "trivium_device_seconds", "Time on each device.", labels=[*_SOURCE, "device", "emulated"]
        )
        failovers = CounterMetricFamily("trivium_failovers", "Times that a device was left.", labels=_SOURCE)
        checks = CounterMetricFamily(
            "trivium_live_checks", "Requests run again on the reference.", labels=[*_SOURCE, "result"]
        )
        for source, statistics in self._statistics.items():
            checks.add_metric([*source, "right"], statistics.checks - statistics.failed_checks)
            checks.add_metric([*source, "wrong"], statistics.failed_checks)
            for name, device in statistics.devices.items():
                seconds.add_metric([*source, name, str(device.emulated).lower()], device.seconds)
            failovers.add_metric(source, statistics.failovers)
        return [seconds, failovers, checks]

    def _batch_sizes(self) -> Metric:
        sizes = HistogramMetricFamily("trivium_batch_requests", "Requests in each run.", labels=_SOURCE)
        for source, statistics in self._statistics.items():
            runs = {size: batch.runs for size, batch in statistics.batches.items()}
            buckets = [
                (str(float(most)).replace("inf", "+Inf"), sum(n for size, n in runs.items() if size <= most))
                for most in _BATCH_BUCKETS
            ]
            sizes.add_metric(source, buckets, sum(size * count for size, count in runs.items()))
        return sizes


async def protocol_statistics(model: ServedModel) -> dict[str, Any]:
    """In the form of Triton's statistics extension. A batch's size is its number of requests."""
    runs: Tally[int] = Tally()
    nanoseconds: Tally[int] = Tally()
    waited = 0.0
    for statistics in (await _by_worker(model)).values():
        for size, batch in statistics.batches.items():
            runs[size] += batch.runs
            nanoseconds[size] += round(batch.seconds * 1e9)
            waited += batch.waited
    usage, computed = model.usage, sum(size * count for size, count in runs.items())
    durations = {
        "success": (usage.success.count, usage.success.seconds),
        "fail": (usage.fail.count, usage.fail.seconds),
        "queue": (computed, waited),
        "compute_input": (usage.decoding.count, usage.decoding.seconds),
        "compute_infer": (computed, sum(size * total for size, total in nanoseconds.items()) / 1e9),
        "compute_output": (usage.encoding.count, usage.encoding.seconds),
    }
    return {
        "name": model.name,
        "version": "1",
        "last_inference": round(usage.latest * 1e3),
        "inference_count": usage.success.count,
        "execution_count": runs.total(),
        "inference_stats": {
            name: {"count": count, "ns": round(seconds * 1e9)} for name, (count, seconds) in durations.items()
        },
        "batch_stats": [
            {"batch_size": size, "compute_infer": {"count": runs[size], "ns": nanoseconds[size]}}
            for size in sorted(runs)
        ],
    }


async def _by_worker(model: ServedModel) -> Mapping[str, Statistics]:
    """This process is the worker with no name. Both ways may take a while, so they get a thread."""
    if isinstance(model.graph, DistributedGraph):
        return await asyncio.to_thread(model.graph._statistics)
    return {} if model.graph is None else {"": await asyncio.to_thread(model.graph.statistics)}
