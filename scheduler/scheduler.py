"""The scheduler of one graph: everything above it goes through these few methods."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from trivium.graph.errors import DataError
from trivium.providers.interface import HOST, Kind
from trivium.runtime.frame import Span
from trivium.scheduler.bucketing import Bucketing
from trivium.scheduler.buckets import Buckets
from trivium.scheduler.latency import LatencyTuning
from trivium.scheduler.loading import Loader
from trivium.scheduler.residency import Binding, Homes
from trivium.scheduler.router import BudgetMaker, Router
from trivium.scheduler.statistics import Ledger, Statistics
from trivium.scheduler.table import PlanTable
from trivium.tuner.budget import Budget
from trivium.tuner.reasons import Origin
from trivium.tuner.report import PlanReport, TrustedPlan
from trivium.tuner.samples import Feed
from trivium.tuner.tuner import Tuner

if TYPE_CHECKING:
    from concurrent.futures import Future

    from trivium.graph.state.stepping import Stepping
    from trivium.partitioner.plan_file import SavedPlan
    from trivium.runtime.state import Home
    from trivium.scheduler.streams import Phases, Steps
    from trivium.scheduler.throughput import Throughput, ThroughputReport

T = TypeVar("T")

_MOST_BINDINGS = 8


class Scheduler:
    """Inputs and outputs go by position, in the model's order. The inputs have been checked."""

    def __init__(
        self,
        tuner: Tuner,
        samples: Sequence[Feed],
        budget: Budget,
        later: BudgetMaker,
        ledger: Ledger | None = None,
    ) -> None:
        """`budget` is for tuning now, and `later` for any that a caller has to wait for afterwards."""
        self.tuner, self.model, self._later = tuner, tuner.source, later
        self._table = PlanTable(tuner, ledger or Ledger())
        self._loader = Loader(self._table)
        self._latency = LatencyTuning(self._table, self._loader)
        self._buckets = Buckets(self._table)
        self._bucketing = Bucketing(self._table, self._loader, self._buckets)
        self._router = Router(self._table, self._loader, self._latency, self._buckets, self._bucketing, later)
        self._throughput: Throughput | None = None
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()
        self._is_closed = False
        self._streams: dict[Stepping, Phases[Scheduler]] = {}
        self._stepped: Scheduler | None = None
        """The scheduler of the latest request, if that was a step of a stream."""
        self._lock = threading.Lock()
        self._loader.start(samples, budget)
        self._bucketing.start(samples, budget)
        if (first := self._table.latest) and not (tuner.is_open and first is self._table.general):
            self._router.warn(first, first.preferred.tuning.unhonoured)
        if tuner.constraints.options.max_batch > 1:
            self._serving()  # It works out what may be merged, which no request should wait for.

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Answer one request, on the caller's thread."""
        self._stepped = None
        if self._throughput is not None:
            self._throughput.latest = None
        return self._router.run(inputs)

    def stream(self, stepping: Stepping) -> Steps:
        """A stream with no state yet. Its steps count in this scheduler's statistics and reports."""
        from trivium.scheduler.streams import Phases, Steps

        own = weakref.proxy(self)  # Or else the phases would keep a dropped graph's engines alive.
        with self._lock:
            if stepping not in self._streams:
                self._streams[stepping] = Phases(self.tuner, stepping, lambda tuner: own._phase(tuner))
        return Steps(self._streams[stepping], self._note_step)

    def state_homes(self) -> Mapping[str, Home]:
        """Where the plan of the latest step keeps the state."""
        return getattr(self._table.latest and self._table.latest.active.program, "homes", {})

    def plans(self) -> list[TrustedPlan]:
        """Those in service."""
        routes = self._table.general, *self._table.fixed_routes().values()
        return [route.active for route in routes if route]

    def submit(
        self, inputs: Sequence[Any], present: Callable[[list[Any]], T], coming: int | None = None
    ) -> Future[T]:
        """Start a request, on whichever replica will finish it first. The inputs may then change.

        `present` makes the result from the outputs. A caller that would only wait for it anyway says how
        many more requests it knows to be `coming`.
        """
        self._stepped = None
        return self._serving().submit(inputs, present, coming)

    def submit_call(self, call: Callable[[], T]) -> Future[T]:
        """Start a request that no replica can take, in line with the others."""
        return self._serving().submit_call(call)

    def in_flight(self) -> int:
        """How many requests it takes to keep the devices busy."""
        return self._serving().in_flight()

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Have a plan ready for these inputs, and have reports describe it."""
        self._table.latest = self._router.route_for(inputs)

    def bind(self, feed: Feed, inputs: Homes, outputs: Homes, *, insist: bool = False) -> Binding | None:
        """A plan for the feed's shapes with some tensors fixed in the memory of a device.

        Unless one insists, it is `None` where `run` serves as well, through host arrays.
        """
        values = self._table.inputs(feed)
        if not insist and self._router.is_bucketed(values):
            return None
        route = self._router.route_for(values)
        base, resident = route.active, any(inputs.values()) or any(outputs.values())
        # `run` is also the way that tries a failed device again.
        if not insist and (route.avoided or not (resident or base.program.memories)):
            return None
        spaces = (
            tuple((name, home and home.space) for name, home in each.items()) for each in (inputs, outputs)
        )
        key = base, self._table.signature(values), *spaces
        if key not in self._bindings:
            self._bindings[key] = Binding(self._table, base, feed, inputs, outputs)
            if len(self._bindings) > _MOST_BINDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def tune(self) -> None:
        """Take every step of tuning that is under way or due, now."""
        if not self.has_plan:
            raise DataError("the graph has not been tuned yet. Run it once, or compile it with samples=.")
        for phases in list(self._streams.values()):
            phases.tune()
        if self._table.latest is None:
            return
        with self._later() as budget:
            self._latency.finish(budget)
            self._bucketing.finish(budget)
            if self._throughput is not None:
                self._throughput.finish(budget)

    def tune_replicas(self) -> None:
        """Look for replicas now, since requests are sure to come."""
        with self._later() as budget:
            self._serving().tune_ahead(budget)

    @property
    def has_plan(self) -> bool:
        """Whether there is a plan for some inputs. Until then, reports show a provisional one."""
        return self._table.latest is not None or any(each.has_plan for each in self._phases())

    @property
    def is_tuned(self) -> bool:
        """Whether the plan of the latest request is final."""
        if self._stepped is not None:
            return self._stepped.is_tuned
        return self._table.latest is not None and not self._latency.can_better(self._table.latest)

    def report(self) -> PlanReport:
        """The plan of the latest request, with the reasons for it."""
        if self._stepped is not None:
            return self._stepped.report()
        table = self._table
        if table.latest is not None:
            return table.latest.report()
        if table.general is None:
            return self._provisional
        report = table.general.report()
        if report.tuning.origin is not Origin.UNTUNED:
            return report
        return PlanReport(
            report.specialised, report.plan, msgspec.structs.replace(report.tuning, origin=Origin.PROVISIONAL)
        )

    def notes_on_sizes(self) -> list[str]:
        """The buckets and what forbids padding, if a device that takes only static shapes is in play."""
        if self._stepped is not None:
            return [*self._stepped.notes_on_sizes(), *self._stepped._notes_on_state()]
        is_relevant = self.tuner.is_open and (self._buckets.all or self._bucketing.is_prompt)
        return self._buckets.notes() if is_relevant else []

    def saved_plan(self) -> SavedPlan:
        """The plan of the latest request or, beside any buckets, the one for whatever they leave."""
        if self._stepped is not None and self._stepped.tuner.general is not self.tuner.general:
            raise DataError(
                "the latest plan is for a stream's own form of the model, as last_position= or memory_limit= "
                "makes. The cache keeps it, but a plan file cannot. Leave that option out, or call graph.run "
                "once and save that plan."
            )
        if self._stepped is not None:
            return self._stepped.saved_plan()
        buckets, general = self._buckets.saved(), self._table.general
        report = general.preferred.report if buckets and general else self.report()
        return report.saved().with_buckets(buckets)

    def throughput_report(self) -> ThroughputReport | None:
        """What serves submitted requests, once there have been any."""
        return self._throughput and self._throughput.report()

    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of device that served the latest request, or whose replicas might have."""
        replicated = self._throughput and not self._stepped and self._throughput.latest
        return replicated.kinds if replicated else self.report().plan.kinds

    def statistics(self) -> Statistics:
        kinds = ((each._latency, each._bucketing, each._throughput) for each in (self, *self._phases()))
        searches = [search for each in kinds for search in each if search is not None]
        tuned = self.is_tuned and not any(each.is_busy for each in searches)
        statistics = self._table.ledger.statistics(sum(each.seconds for each in searches), tuned=tuned)
        return dataclasses.replace(statistics, batches=self._throughput.batches if self._throughput else {})

    def trace(self, inputs: Sequence[Any]) -> list[Span]:
        """Run one request, and time each of its steps."""
        plan = self._router.route_for(inputs).active
        return plan.program.trace(plan.inputs(inputs))

    def close(self) -> None:
        """Fail the requests that have not started, and wait for the others and for any step of tuning."""
        for each in self._phases():
            each.close()
        self._is_closed = True
        self._latency.cancel()
        self._bucketing.cancel()
        self._table.checks.cancel()
        if self._throughput is not None:
            self._throughput.close()

    def _phase(self, tuner: Tuner) -> Scheduler:
        for route in filter(None, (self._table.general, self._table.latest)):
            tuner.constraints.compiler().adopt(route.active.program)
        return Scheduler(tuner, (), Budget(0), self._later, self._table.ledger)

    def _phases(self) -> list[Scheduler]:
        return [each for phases in list(self._streams.values()) for each in list(phases.schedulers.values())]

    def _note_step(self, scheduler: Scheduler) -> None:
        if self._is_closed:
            raise DataError("the stream's graph is closed or destroyed. Compile the model again.")
        self._stepped = scheduler

    def _notes_on_state(self) -> list[str]:
        places = Counter((home.space, home.growing_axis is not None) for home in self.state_homes().values())
        return [
            f"{count} of the stream's carried tensors stay in the memory of {space.replace(HOST, 'the host')}"
            + (", and are appended to in place." if in_place else ".")
            for (space, in_place), count in places.items()
        ]

    def _serving(self) -> Throughput:
        if self._throughput is None:
            from trivium.scheduler.throughput import Throughput

            with self._lock:
                self._throughput = self._throughput or Throughput(
                    self._table, self._loader, self._buckets, self._router.run
                )
        return self._throughput

    @cached_property
    def _provisional(self) -> PlanReport:
        return self.tuner.provisional()
