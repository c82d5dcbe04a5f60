"""Serves many requests at once, and looks for replicas as far as the traffic repays it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trivium.graph.errors import TriviumError
from trivium.partitioner.plan import Plan
from trivium.providers.interface import KINDS, Kind
from trivium.runtime import forks
from trivium.runtime.plans import width
from trivium.scheduler.buckets import Buckets
from trivium.scheduler.dispatcher import Dispatcher, Request
from trivium.scheduler.loading import Loader
from trivium.scheduler.replicas import Replica, Team
from trivium.scheduler.route import Route
from trivium.scheduler.statistics import BatchStatistics
from trivium.scheduler.table import PlanTable, Signature
from trivium.scheduler.worker import WORKER, Job
from trivium.tuner import names, policy
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.footprint import why_not_unasked
from trivium.tuner.reasons import Origin
from trivium.tuner.report import TrustedPlan, TuningReport, Winners
from trivium.tuner.samples import guess_shapes, made_up_feeds
from trivium.tuner.tuner import Tuner
from trivium.tuner.workload import Workload

if TYPE_CHECKING:
    from trivium.scheduler.batching import Batcher

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BRIEF_EVIDENCE = 4
"""So many requests must have shown that they take less than handing them to a thread."""
_RECENT = 8
_MOST_TALLIES = 1024
_ANY: Signature = "any shapes"


class Plain(Enum):
    """Why submitted requests take the plan that `run` takes."""

    TOO_BRIEF = auto()
    TOO_LITTLE_WORK = auto()
    MAY_NOT_MEASURE = auto()


@dataclass(frozen=True)
class ThroughputReport:
    replicas: list[tuple[str, float]] = dataclasses.field(default_factory=list)
    """The name of each, and its seconds from one answer to the next."""
    tuning: TuningReport | None = None
    avoided: dict[str, str] = dataclasses.field(default_factory=dict)
    plain: Plain | None = None
    """Set where there are no replicas."""
    width: int = 1
    batches: dict[int, BatchStatistics] | None = None
    """Set where the caller allows batching."""
    why_unmerged: str | None = None
    timed_on_batches: bool = False


class Replicated:
    """The replicas that serve some shapes, each with its own route."""

    def __init__(self, table: PlanTable, base: Route, winners: Winners) -> None:
        """`base` is what `run` uses for these shapes."""
        self.base, self._winners = base, winners
        # A replica that turns slow just gets less work, so its speed is not watched.
        self.routes = [
            base if plan.program is base.preferred.program else table.route(plan, watch_speed=False)
            for plan in winners.plans
        ]
        self.team = Team(tuple(map(_replica, self.routes, winners.plans)))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        used = {kind for route in self.routes for kind in route.active.plan.kinds}
        return tuple(kind for kind in KINDS if kind in used)

    def report(self) -> ThroughputReport:
        replicas = []
        for route, replica in zip(self.routes, self.team.replicas, strict=True):
            plan = route.active
            staged = route is not self.base and len(replica.shares) > 1
            replicas.append((names.by_settings(plan.specialised, plan.plan, staged=staged), replica.seconds))
        avoided = {device: why for route in self.routes for device, why in route.avoided.items()}
        return ThroughputReport(replicas, self._winners.report, avoided)


class Throughput:
    """Until replicas are found for its shapes, a request takes the plan that `run` would take."""

    def __init__(
        self, table: PlanTable, loader: Loader, buckets: Buckets, run: Callable[[Sequence[Any]], list[Any]]
    ) -> None:
        self._table, self._loader, self._tuner, self._run = table, loader, table.tuner, run
        self._buckets = buckets
        self._batcher = _batcher(table.tuner)
        self._dispatcher = Dispatcher(batcher=self._batcher)
        self.latest: Replicated | None = None
        """The replicas of the latest request, unless that took `run`'s plan."""
        self._reported: Replicated | None = None
        self._plain = Replica(
            run, lambda: table.latest and _plan_of(table.latest), 2, 0.0, takes_any_shape=True
        )
        self._plain_plan: Plan | None = None
        self._plain_team = self._team = Team((self._plain,))
        self._replicated: dict[Signature, Replicated] = {}
        options = table.tuner.constraints.options
        self._tunes = options.plan is None and options.profile is None
        self._lock = threading.Lock()
        self._job: Job | None = None
        self._searched: set[Signature] = set()
        self._recent: deque[tuple[Signature, Sequence[Any]]] = deque(maxlen=_RECENT)
        self._tallies: defaultdict[Signature, float] = defaultdict(float)
        self._served = self._spent = self._longest_search = 0.0
        self._coming = 0
        self._alone = False
        forks.owners.add(self)

    @property
    def seconds(self) -> float:
        """Spent on tuning."""
        return self._spent + (self._job.spent if self._job else 0.0)

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.is_done

    @property
    def batches(self) -> dict[int, BatchStatistics]:
        return dict(sorted(self._dispatcher.batches.copy().items()))

    def in_flight(self) -> int:
        if self._is_brief():
            return 1
        return self._team.in_flight * (batcher.max_rows if (batcher := self._merging()) else 1)

    def submit(
        self, inputs: Sequence[Any], present: Callable[[list[Any]], T], coming: int | None
    ) -> Future[T]:
        self._coming = coming or 0
        if coming is not None and self._is_brief():
            return self._run_here(inputs, present)
        own = [value.copy() if type(value) is np.ndarray else copy.deepcopy(value) for value in inputs]
        signature, is_first = self._table.signature(own), self._table.latest is None

        def finish(outputs: list[Any], seconds: float) -> T:
            if is_first:
                # It may have waited for the graph's first plan, so its time says nothing about the traffic.
                self._plain.pace, self._plain.answered = 0.0, 0
            elif self._tunes:
                self._observe(signature, own, seconds)
            return present(outputs)

        choose = functools.partial(self._choose, signature, streamed=coming is not None)
        part = self._batcher and self._batcher.part(own)
        return self._dispatcher.submit(Request(own, choose, finish, part=part))

    def submit_call(self, call: Callable[[], T]) -> Future[T]:
        return self._dispatcher.submit(Request(call, lambda: _CALLS))

    def finish(self, budget: Budget) -> None:
        """Take every step of the search that is under way."""
        if self._job is not None:
            WORKER.finish(self._job, budget)

    def tune_ahead(self, budget: Budget) -> None:
        """Search now, before any traffic. If that comes to nothing, the traffic starts a search as usual."""
        if not self._tunes or self._job is not None:
            return
        try:
            if (start := self._without_traffic(budget)) is not None:
                self._searched.add(start[0])
                self._job = Job("tuning for throughput", self._searching(*start))
                self.finish(budget)
        except TriviumError as error:
            logger.info("tuning for throughput waits for real requests: %s", error)
            self._searched.intersection_update(self._replicated)

    def report(self) -> ThroughputReport | None:
        report = self._replicas_report()
        if report is None or self._batcher is None:
            return report
        on_batches = self._reported is not None and self._reported is self._replicated.get(_ANY)
        return dataclasses.replace(
            report, batches=self.batches, why_unmerged=self._batcher.obstacle, timed_on_batches=on_batches
        )

    def _replicas_report(self) -> ThroughputReport | None:
        if self._reported is not None:
            return self._reported.report()
        if not self._plain.answered:
            return None
        if self._is_brief():
            return ThroughputReport(plain=Plain.TOO_BRIEF)
        measures = self._tunes and self._tuner.constraints.may_measure
        why = Plain.TOO_LITTLE_WORK if measures else Plain.MAY_NOT_MEASURE
        return ThroughputReport(plain=why, width=self._plain.width)

    def close(self) -> None:
        self._tunes = False
        self._dispatcher.close()
        if self._job is not None:
            self._job.cancel()
        self._job = self.latest = self._reported = None
        self._replicated.clear()

    def disown(self, devices: frozenset[str]) -> None:
        """After a fork: keep to `run`'s plan, since an engine set up for throughput waits on its threads."""
        self._tunes, self._replicated, self._lock = False, {}, threading.Lock()
        self._job = self.latest = self._reported = None

    # Serving

    def _merging(self) -> Batcher | None:
        """The batcher, unless every request runs alone."""
        return self._batcher if self._batcher is not None and self._batcher.obstacle is None else None

    def _is_brief(self) -> bool:
        plain = self._plain
        return plain.pace < policy.TINY_SECONDS and plain.answered >= _BRIEF_EVIDENCE and not self._replicated

    def _run_here(self, inputs: Sequence[Any], present: Callable[[list[Any]], T]) -> Future[T]:
        start = time.perf_counter()
        outputs = self._run(inputs)
        self._plain.observe(time.perf_counter() - start)
        future: Future[T] = Future()
        future.set_result(present(outputs))
        return future

    def _choose(self, signature: Signature, *, streamed: bool) -> Team:
        dispatcher, replicated = self._dispatcher, self._replicas_for(signature)
        if replicated is None and (plan := self._plain.plan()) is not self._plain_plan and plan is not None:
            self._plain_plan, self._plain.width = plan, width(plan)
            self._plain_team = Team((self._plain,))
        self._team = self._plain_team if replicated is None else replicated.team
        # A request that has the hardware to itself is answered soonest by the plan that was tuned for that.
        # But the first of a stream will not have it for long.
        was_alone, self._alone = self._alone, dispatcher.is_idle and dispatcher.load.is_idle(self._plain)
        if replicated is None or (self._alone and (was_alone or not streamed)):
            self.latest = None
            return self._plain_team
        self.latest = self._reported = replicated
        self._table.latest = self._table.find(signature) or replicated.base
        return replicated.team

    def _replicas_for(self, signature: Signature) -> Replicated | None:
        """Replicas for any shapes do not take requests from an accelerator's plan for these."""
        if (own := self._replicated.get(signature)) is not None:
            return own
        route = self._table.fixed(signature)
        accelerated = route is not None and route.active.plan.kinds not in ((), ("cpu",))
        return None if accelerated or self._buckets.find(signature) else self._replicated.get(_ANY)

    # Tuning

    def _observe(self, signature: Signature, inputs: Sequence[Any], seconds: float) -> None:
        """Note an answered request, and start a search if the traffic now calls for one."""
        with self._lock:
            self._served += seconds / len(self._team.replicas)
            if signature in self._searched:
                return
            self._recent.append((signature, inputs))
            if len(self._tallies) >= _MOST_TALLIES:
                self._tallies.clear()
            self._tallies[signature] += seconds
            # Unless requests queue, more throughput would go unused.
            if self._dispatcher.is_idle or self.is_busy or len(self._recent) < 2 or self._is_brief():
                return
            if self._served + self._promised() >= policy.LEAST_TRAFFIC:
                self._begin(signature)

    def _promised(self) -> float:
        """Seconds of the requests that are known to be coming."""
        return self._coming / sum(1 / max(replica.pace, 1e-9) for replica in self._team.replicas)

    def _begin(self, signature: Signature) -> None:
        """Search for this shape if it makes most of the traffic or much of it, else for any shapes."""
        table, constraints = self._table, self._tuner.constraints
        general = None if constraints.wants_fixed_shapes and self._tuner.is_open else table.general
        own = [inputs for each, inputs in self._recent if each == signature]
        share = policy.TUNING_SHARE
        enough = max(policy.LEAST_TRAFFIC, self._longest_search / share, share * self._served)
        dominant = len(own) > policy.DOMINANT_SHARE * _RECENT and not self._searched
        recurs = bool(self._searched or general is None) and self._tallies[signature] > enough
        if not self._tuner.is_open or dominant or recurs:
            key, requests, base = signature, own[-2:], table.fixed(signature) or general
        elif _ANY not in self._searched and len(self._recent) == _RECENT:
            key, requests, base = _ANY, [inputs for _, inputs in self._recent], general
        else:
            return
        if base is None:
            return
        self._searched.add(key)
        self._recent.clear()
        if base.preferred.tuning.origin is Origin.TINY and self._plain.pace < 10 * policy.TINY_SECONDS:
            return
        self._spent = self.seconds
        self._longest_search = max(self._longest_search, self._job.spent if self._job else 0.0)
        steps = self._searching(key, base, requests)
        owner = weakref.proxy(self)  # Or else the job would keep a dropped graph's engines alive.
        self._job = WORKER.add(Job("tuning for throughput", steps, advance=lambda: share * owner._promised()))

    def _without_traffic(self, budget: Budget) -> tuple[Signature, Route, list[Sequence[Any]]] | None:
        """What to search on: the inputs of the first plan, or else made-up ones of guessed sizes."""
        table, tuner, first = self._table, self._tuner, self._loader.first
        feeds, is_typical = first.feeds if first else (), True
        if not feeds:
            shapes = guess_shapes(tuner.source)
            if not tuner.constraints.may_measure or tuner.shape_inputs:
                return None
            if why_not_unasked(tuner.specialise(shapes, {}).model):
                return None
            # A batch of one is a fair guess. A length or a width is not.
            feeds, is_typical = (
                made_up_feeds(tuner.source, shapes, {}),
                shapes == guess_shapes(tuner.source, 1),
            )
        key = table.signature(table.inputs(feeds[0]))
        requests = [inputs for inputs in map(table.inputs, feeds) if table.signature(inputs) == key][:2]
        if tuner.constraints.gains_nothing(tuner.specialise_for(Workload(feeds, False))):
            return None
        base = table.find(key) or self._loader.route_for(requests[0], budget)
        if is_typical:
            return key, base, list(requests)
        general = None if tuner.constraints.wants_fixed_shapes else table.general
        return general and (_ANY, general, list(requests))

    def _searching(self, key: Signature, base: Route, requests: Sequence[Sequence[Any]]) -> Steps[None]:
        """Replicas are checked on real requests, and on the samples that the graph's own plan had to pass."""
        table, first = self._table, self._loader.first
        traffic = [table.feed(each) for each in requests]
        if (batcher := self._merging()) and (batch := batcher.repeated(requests[0])):
            if key is not _ANY:
                yield Step("asking each device what it runs", self._tuner.opening_seconds)
            # Batches come in many shapes. They are given up only to keep a device that needs fixed ones busy.
            if key is _ANY or all(
                each.takes_open_shapes for each in self._tuner.constraints.inventory.allowed
            ):
                if _ANY in self._replicated:
                    return
                yield from self._loader.loading_general()
                if table.general is not None:
                    key, base, traffic = _ANY, table.general, list(batcher.recent.copy()) or [batch]
                    self._searched.add(key)
        fixed = key is not _ANY
        samples = [
            f for f in (first.feeds if first else ()) if not fixed or table.signature(table.inputs(f)) == key
        ]
        workload = Workload([*traffic[:2], *samples], fixed, True, traffic, avoid=frozenset(base.avoided))
        for event in self._tuner.tune(workload, Budget(self._tuner.constraints.options.budget), base.active):
            if isinstance(event, Step):
                yield event
            else:
                self._adopt(key, Replicated(table, base, event))

    def _adopt(self, key: Signature, replicated: Replicated) -> None:
        """Replicas hold the weights again, so the oldest for one shape make room."""
        with self._lock:
            self._replicated[key] = self._reported = replicated
            for old in [each for each in self._replicated if each is not _ANY][
                : -max(1, self._table.room // 2)
            ]:
                del self._replicated[old]
                self._searched.discard(old)
                self._tallies.pop(old, None)


def _replica(route: Route, plan: TrustedPlan) -> Replica:
    current, is_open = functools.partial(_plan_of, route), not plan.specialised.fixed
    return Replica(route.run, current, width(plan.plan), plan.pace, takes_any_shape=is_open)


def _batcher(tuner: Tuner) -> Batcher | None:
    options = tuner.constraints.options
    if options.max_batch == 1:
        return None
    from trivium.scheduler.batching import Batcher

    return Batcher(
        tuner.source, tuner.general, options.max_batch, options.latency_target, tuner.constraints.tolerance
    )


def _plan_of(route: Route) -> Plan:
    return route.active.plan


_CALLS = Team((Replica(lambda call: call(), lambda: None, 2, 0.0),))  # pyright: ignore[reportCallIssue]
