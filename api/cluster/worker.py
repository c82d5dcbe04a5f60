"""What runs inside an actor: one compiled model, which is a replica or a stage."""

from __future__ import annotations

import os
import socket
import statistics
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from trivium.cluster.allotment import RESERVE, Allotment
from trivium.cluster.options import Options, hardware_count
from trivium.cluster.shipping import SharedModel
from trivium.compiled import Graph, scheduler_of
from trivium.context import inventory_of
from trivium.graph.state.stepping import Stepping
from trivium.profiles.cache import Cache
from trivium.profiles.measure import device_profile
from trivium.profiles.profile import DeviceProfile
from trivium.providers.interface import Settings
from trivium.runtime.compiler import Compiler
from trivium.runtime.heap import return_memory
from trivium.scheduler.replicas import Hardware
from trivium.scheduler.statistics import Statistics
from trivium.scheduler.streams import Steps
from trivium.tuner.goal import Score
from trivium.tuner.samples import Feed
from trivium.tuner.verify.reference import Reference


class Unloaded(Exception):
    """The actor was restarted, and has not been given its model again."""


@dataclass(frozen=True)
class Site:
    """Where an actor runs."""

    node: str
    host: str
    pid: int


@dataclass(frozen=True)
class Job:
    """What an actor is to run, and where its outputs go."""

    model: SharedModel
    options: Options
    results: tuple[str, ...]
    """The outputs that are for the caller."""
    forwards: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """The outputs that each later stage reads."""
    position: int = 0


@dataclass(frozen=True)
class Status:
    devices: list[str]
    explanation: str
    threads: int | None
    weight_bytes: int
    note: str


class Worker:
    """Several calls run at once so that fetching overlaps computing. On one piece of hardware they take turns
    to compute. On several, or to be merged, they go to the graph's scheduler."""

    def __init__(self) -> None:
        self._loaded: tuple[Job, Graph] | None = None
        self._streams: dict[str, Steps] = {}
        self._takes_turns = True
        self._lock, self._usage = threading.Lock(), Hardware()

    def site(self) -> Site:
        return Site(ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid())

    def is_loaded(self) -> bool:
        return self._loaded is not None

    def load(self, job: Job, turn: int) -> int:
        """Returns how many pieces of hardware it may use."""
        context = Allotment.current().context(job.options.context, turn)
        self._takes_turns = hardware_count(context) == 1 and job.options.compile.max_batch == 1
        self._loaded = job, job.options.serving(context, job.model.open())
        return hardware_count(context)

    @ray.method(num_returns=2)
    def run(self, given: Feed, *earlier: Mapping[int, Any]) -> tuple[dict[int, Any], tuple[Feed, float]]:
        """The handles of tensors for later stages; and the caller's results, with the time that they took."""
        job, graph = self._current()
        outputs, seconds = self._compute(graph, _gathered(job, given, earlier))
        return _forwarded(job, outputs), ({name: outputs[name] for name in job.results}, seconds)

    @ray.method(num_returns=2)
    def step(
        self, key: str, first: Stepping | None, given: Feed, *earlier: Mapping[int, Any]
    ) -> tuple[dict[int, Any], Feed]:
        """As `run`, for the stream with this key. Its first step says what it carries."""
        job, graph = self._current()
        if first is not None:
            self._streams[key] = scheduler_of(graph).stream(first)
        outputs = self._stream(key).step(_gathered(job, given, earlier))
        return _forwarded(job, outputs), {name: outputs[name] for name in job.results if name in outputs}

    def state(self, key: str) -> Feed:
        return self._stream(key).state()

    def forget(self, key: str) -> None:
        self._streams.pop(key, None)

    def status(self, explained: bool, operations: bool) -> Status:
        _, graph = self._current()
        allotment = Allotment.current()
        unused = allotment.managed and not allotment.gpus
        return Status(
            graph.devices,
            graph.explain(operations=operations) if explained else "",
            scheduler_of(graph).tuner.constraints.settings.threads,
            scheduler_of(graph).model.weight_bytes,
            f"This node has GPUs that Ray hands out, and this worker has none. {RESERVE}" * unused,
        )

    def statistics(self) -> Statistics:
        return self._current()[1].statistics()

    def score(self) -> Score | None:
        """How its plan did on its accuracy goal, unless that plan is exact."""
        return scheduler_of(self._current()[1]).report().tuning.score

    def profiles(self, options: Options, turn: int) -> list[DeviceProfile]:
        """The speeds of the devices that this worker may use."""
        context = Allotment.current().context(options.context, turn)
        devices = [d for d in context.devices if d.role != "last-resort"] or context.devices
        threads, measuring = inventory_of(context).options.threads, options.compile.budget > 0
        return [device_profile(d, threads, Cache(), measuring and not d.emulated) for d in devices]

    def offer(self, nbytes: int, count: int) -> tuple[list[Any], float]:
        """Handles of test objects, and the seconds that storing one took."""
        payload, handles, seconds = np.ones(nbytes, np.uint8), [], []
        for _ in range(count):
            start = time.perf_counter()
            handles.append(ray.put(payload))
            seconds.append(time.perf_counter() - start)
        return handles, statistics.median(seconds)

    def fetch(self, handles: Sequence[Any]) -> float:
        """The seconds that fetching one of another worker's test objects took."""
        seconds = []
        for handle in handles:
            start = time.perf_counter()
            ray.get(handle)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    def reference(self, job: Job, feeds: Sequence[Feed], turn: int) -> list[Feed]:
        """The reference's outputs for the job's model."""
        model, inventory = (
            job.model.open(),
            inventory_of(Allotment.current().context(job.options.context, turn)),
        )
        reference = Reference(inventory, Compiler(Cache()), Settings(threads=inventory.options.threads))
        known = reference.evaluate(model, feeds)
        # The next call runs on another thread, whose allocator would not reuse what this one has freed.
        return_memory(model)
        return [{name: each[name] for name in model.outputs} for each in known]

    def _compute(self, graph: Graph, inputs: Feed) -> tuple[Feed, float]:
        """The outputs, and their share of the time that the worker was busy."""
        if self._takes_turns:
            with self._lock:
                start = time.perf_counter()
                return graph.run(inputs), time.perf_counter() - start
        with self._lock:
            start = self._usage.clock(1)
        try:
            outputs = graph.submit(inputs).result()
        finally:
            with self._lock:
                end = self._usage.clock(-1)
        return outputs, end - start

    def _current(self) -> tuple[Job, Graph]:
        if self._loaded is None:
            raise Unloaded
        return self._loaded

    def _stream(self, key: str) -> Steps:
        if key not in self._streams:
            raise Unloaded
        return self._streams[key]


def _gathered(job: Job, given: Feed, earlier: Sequence[Mapping[int, Any]]) -> Feed:
    inputs = dict(given)
    for parcel in ray.get([handles[job.position] for handles in earlier]):
        inputs.update(parcel)
    return inputs


def _forwarded(job: Job, outputs: Feed) -> dict[int, Any]:
    """Ray would route a small return value through the driver. One that is put goes from node to node."""
    return {
        position: ray.put({name: outputs[name] for name in names}) for position, names in job.forwards.items()
    }
