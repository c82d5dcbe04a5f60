"""A model that runs on a Ray cluster, as replicas or as stages."""

from __future__ import annotations

import asyncio
import copy
import textwrap
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from trivium.cluster.demand import Demand
from trivium.cluster.goals import check_samples
from trivium.cluster.options import Keywords, Options, check_amount, check_count
from trivium.cluster.runtime import connect, require
from trivium.cluster.shipping import opened
from trivium.graph.errors import DataError
from trivium.graph.model import Model, ValueType
from trivium.graph.state.stepping import Stepping
from trivium.inputs import Inputs
from trivium.providers.interface import KINDS
from trivium.reports import wording
from trivium.runtime.exhaustion import out_of_memory
from trivium.scheduler.ordered import Ordered
from trivium.streams import Stream

if TYPE_CHECKING:
    from trivium.cluster.fleet import Fleet
    from trivium.cluster.lane import Lane
    from trivium.cluster.member import Member
    from trivium.cluster.pipeline import Pipeline
    from trivium.cluster.replicas import Replicas
    from trivium.cluster.worker import Status
    from trivium.context import ModelSource
    from trivium.scheduler.statistics import Statistics

_TIMEOUT = 60.0


@dataclass(frozen=True)
class WorkerReport:
    """One replica or stage. While it restarts, it has no devices, and its place is where it last ran."""

    name: str
    node: str
    """Ray's id of its node."""
    host: str
    pid: int
    devices: list[str]
    threads: int | None
    weight_bytes: int | None
    requests: int
    restarts: int


def distribute(
    model: ModelSource,
    *,
    replicas: int | None = None,
    stages: int | None = None,
    cpus: float | None = None,
    gpus: float = 0,
    memory: float | None = None,
    resources: Mapping[str, float] | None = None,
    timeout: float | None = None,
    **options: Unpack[Keywords],
) -> DistributedGraph:
    """Run a model on the current Ray, or on a local one. Each worker tunes for its own node.

    Args:
        replicas: How many workers get the whole model, for throughput.
        stages: How many workers get one part each, for a model too large for one node.
        cpus: The CPUs that Ray reserves for each worker, and its threads. By default `threads`, or 1.
        gpus: The GPUs that Ray reserves for each worker: 1, or a fraction.
        memory: The bytes that Ray reserves for each worker. Stages are cut to fit.
        resources: Custom resources for each worker, such as `{"intel_npu": 1}`.
        timeout: Seconds to wait for Ray to start or restart a worker. By default 60, and a request that the
            present nodes could never hold fails at once.
        options: Those of `trivium.compile`, except `gpu_device`.
    """
    require("trivium.distribute", "ray")
    count, noun = (replicas, "replica") if stages is None else (stages, "stage")
    if count is None or None not in (replicas, stages):
        raise DataError("give replicas=N, for throughput, or stages=N, for a large model, but not both.")
    check_count(f"{noun}s", count)
    check_amount("timeout", 0 if timeout is None else timeout)
    chosen = Options.read(options)
    if stages is not None and chosen.compile.plan is not None:
        raise DataError("a saved plan is for the whole model, so it cannot be given with stages. Drop one.")
    if cpus is None:
        cpus = chosen.context.threads or 1
    demand = Demand(cpus, gpus, memory, {} if resources is None else resources)
    source = opened(model, chosen.custom_operators)
    chosen = chosen.checked(source)
    if stages is not None and chosen.compile.accuracy is not None:
        check_samples(chosen.samples)

    connect()
    import ray

    from trivium.cluster.fleet import Fleet
    from trivium.cluster.pipeline import Pipeline, sized, survey
    from trivium.cluster.replicas import Replicas

    if timeout is None:
        demand.check_room(count, noun, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    instance = None if stages is None else sized(source, chosen)
    names = [f"{noun} {number}" for number in range(1, count + 1)]
    fleet = Fleet()
    try:
        patience = _TIMEOUT if timeout is None else timeout
        members = fleet.wait(lambda: fleet.enlist(names, demand, patience, chosen.compile.max_batch))
        if instance is None:
            layout = Replicas(source, chosen, members)
        else:
            layout = Pipeline(instance, chosen, members, fleet.wait(lambda: survey(members, chosen, memory)))
        fleet.wait(layout.start)
    except BaseException:
        fleet.close()
        raise
    return DistributedGraph(source, fleet, layout, overridable=stages is None)


class DistributedGraph:
    """Runs like a `Graph`, from any thread. Get one from `trivium.distribute`.

    If a worker or its node is lost, its requests are sent again, so that each is answered exactly once.
    """

    def __init__(
        self, source: Model, fleet: Fleet, layout: Replicas | Pipeline, *, overridable: bool
    ) -> None:
        self._source, self._fleet, self._open_layout = source, fleet, layout
        self._inputs = Inputs({name: source.types[name] for name in source.inputs})
        self._outputs = {name: source.types[name] for name in source.outputs}
        self._overridable = {
            name: ValueType(source.constants[name].dtype, source.declared[name].shape)
            for name in (source.overridable if overridable else ())
        }
        self._capacity = layout.dispatcher.capacity
        self._finalizer = weakref.finalize(self, fleet.close)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Map a dict of inputs to a dict of outputs. One call at a time leaves most workers idle."""
        future = self.submit(inputs)
        try:
            return future.result()
        finally:
            future.cancel()  # After an interrupt, nobody wants the result.

    async def run_async(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """As `run`, without blocking the event loop. Cancelling drops a request that has not been sent."""
        return await asyncio.wrap_future(self.submit(inputs))

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """Start a request, and return its future at once. Cancelling drops one that has not been sent."""
        layout, checker = self._layout, self._inputs
        if isinstance(inputs, Mapping) and not self._overridable.keys().isdisjoint(inputs):
            overridden = {name: type for name, type in self._overridable.items() if name in inputs}
            checker = Inputs({**checker.types, **overridden})
        # The caller may reuse its buffers before the request is sent, or sent again.
        try:
            feed = dict(zip(checker.types, map(_own, checker.check(inputs)), strict=True))
        except MemoryError as error:
            raise out_of_memory(error) from error

        async def answer() -> dict[str, Any]:
            try:
                outputs = await layout.answer(feed)
                return {name: _own(outputs[name]) for name in self._outputs}
            except MemoryError as error:
                raise out_of_memory(error) from error

        return self._fleet.start(answer)

    def map(
        self,
        iterable: Iterable[Mapping[str, Any]],
        *,
        in_flight: int | None = None,
        return_exceptions: bool = False,
    ) -> Ordered[dict[str, Any]]:
        """The results of many requests, in their order, with every worker kept busy.

        At most `in_flight` are read ahead. A request's error is raised in its place, or yielded there with
        `return_exceptions`.
        """
        _ = self._layout
        return Ordered(
            lambda request, _remaining: self.submit(request),
            iterable,
            in_flight,
            lambda: 2 * self._capacity,  # Results that wait for an earlier one must not starve the workers.
            return_exceptions=return_exceptions,
        )

    def stream(self, carry: Mapping[str, str] | None = None, *, last_position: bool = False) -> Stream:
        """As `Graph.stream`. Each stage keeps its own state, and a stream on replicas keeps to one of them.

        If a worker is lost, its state is too: steps then raise `DeviceError` until `reset()`.
        """
        from trivium.cluster.streams import RemoteSteps

        layout, stepping = self._layout, Stepping.of(self._source, carry, last_position)
        steps = RemoteSteps(self._fleet, layout.route(), stepping, layout.prepare)
        return Stream(self._source, layout.folded, stepping, steps)

    @property
    def inputs(self) -> dict[str, ValueType]:
        """Each input's `.dtype` and `.shape`. An open dimension is a name or `None`."""
        return dict(self._inputs.types)

    @property
    def outputs(self) -> dict[str, ValueType]:
        """Each output's `.dtype` and `.shape`, as far as they are known before running."""
        return dict(self._outputs)

    @property
    def workers(self) -> list[WorkerReport]:
        """The replicas, or the stages in running order."""
        return [report for report, _ in self._reports(explained=False, operations=False)]

    @property
    def devices(self) -> dict[str, list[str]]:
        """The kinds of device in use now, in the order cpu, gpu, npu, by Ray's id of each node."""
        used: dict[str, set[str]] = {}
        for worker in self.workers:
            used.setdefault(worker.node, set()).update(worker.devices)
        return {node: [kind for kind in KINDS if kind in kinds] for node, kinds in used.items() if kinds}

    def explain(self, *, operations: bool = False) -> str:
        """What runs on which node, how the whole was checked, and then each worker's own report."""
        reports = self._reports(explained=True, operations=operations)
        header = "worker", "node", "host", "process", "devices", "threads", "weights", "requests", "restarts"
        rows = [
            (
                *(
                    each.name,
                    each.node[:8],
                    each.host,
                    str(each.pid),
                    ", ".join(each.devices) or "restarting",
                ),
                str(each.threads or wording.ABSENT),
                wording.ABSENT if each.weight_bytes is None else wording.size(each.weight_bytes),
                *(f"{each.requests:,}", str(each.restarts)),
            )
            for each, _ in reports
        ]
        sections = {
            "Cluster": "\n".join(self._layout.summary()),
            "Workers": "\n".join(wording.table(header, rows, header[5:])),
        }
        for each, text in reports:
            sections[f"{each.name.capitalize()}, on node {each.node[:8]}"] = text
        return "\n\n".join(f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items())

    def close(self) -> None:
        """Free the actors. Requests that are in flight fail with `DataError`."""
        self._finalizer()
        self._open_layout = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", ".join(member.name for member in self._fleet.members) if self._fleet.is_open else "closed"
        return f"<trivium.DistributedGraph {list(self._inputs.types)} -> {list(self._outputs)}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a DistributedGraph belongs to the process that made it, and cannot be pickled.")

    @property
    def _layout(self) -> Replicas | Pipeline:
        if self._open_layout is None:
            raise DataError("the distributed graph is closed. Distribute the model again.")
        return self._open_layout

    def _is_answering(self) -> bool:
        return self._fleet.is_open and self._layout.dispatcher.is_answering

    def _restarts(self) -> dict[str, int]:
        return {member.name: member.restarts for member in self._fleet.members}

    def _statistics(self) -> dict[str, Statistics]:
        """Those of each worker that answers, by its name."""
        from trivium.cluster.fleet import together
        from trivium.cluster.member import Lost

        async def ask(member: Member) -> Statistics | None:
            try:
                return await member.ask("statistics") if member.is_ready else None
            except Lost:  # The worker's own watcher reports that.
                return None

        members = self._fleet.members
        found = self._fleet.wait(lambda: together(map(ask, members)))
        return {member.name: each for member, each in zip(members, found, strict=True) if each is not None}

    def _reports(self, *, explained: bool, operations: bool) -> list[tuple[WorkerReport, str]]:
        from trivium.cluster.fleet import together
        from trivium.cluster.member import Lost

        async def report(lane: Lane, member: Member) -> tuple[WorkerReport, str]:
            status: Status | None = None
            text = f"It is being restarted. {member.failure or ''}".strip()
            try:
                status = await member.ask("status", explained, operations) if member.is_ready else None
            except Lost as error:
                text = f"It does not answer: {error}"
            if status is not None:
                text = "\n\n".join(filter(None, (status.note, status.explanation)))
            site = member.site
            assert site is not None
            held = (status.devices, status.threads, status.weight_bytes) if status else ([], None, None)
            return WorkerReport(
                member.name, site.node, site.host, site.pid, *held, lane.answered, member.restarts
            ), text

        lanes = self._layout.dispatcher.lanes
        return self._fleet.wait(lambda: together(report(lane, m) for lane in lanes for m in lane.members))


def _own(value: Any) -> Any:
    """A writable copy in C order. Arrays from Ray are read-only views of its object store."""
    return np.array(value, order="C") if isinstance(value, np.ndarray) else copy.deepcopy(value)
