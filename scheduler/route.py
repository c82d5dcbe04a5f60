"""A plan in service: it keeps answering when a device fails or turns slow, and returns to it later."""

from __future__ import annotations

import copy
import dataclasses
import logging
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trivium.graph.errors import DeviceError, TriviumError, UnsupportedError
from trivium.partitioner.plan import Subgraph
from trivium.runtime.frame import Frame, StepFailure, StepRefusal
from trivium.runtime.state import fetch
from trivium.scheduler.checks import LiveChecks
from trivium.scheduler.statistics import Ledger
from trivium.scheduler.traffic import TRAFFIC
from trivium.scheduler.worker import WORKER, Job
from trivium.tuner import names, policy
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.reasons import Caution
from trivium.tuner.report import PlanReport, TrustedPlan
from trivium.tuner.samples import Feed
from trivium.tuner.timing import one_at_a_time, paired
from trivium.tuner.tuner import Tuner
from trivium.tuner.workload import Workload

logger = logging.getLogger(__name__)


class Route:
    """Runs requests on `active`: the preferred plan, or one without the devices that are in trouble."""

    def __init__(
        self,
        tuner: Tuner,
        ledger: Ledger,
        checks: LiveChecks,
        preferred: TrustedPlan,
        *,
        watch_speed: bool = True,
    ) -> None:
        self._tuner, self._ledger, self._checks = tuner, ledger, checks
        self.preferred = preferred
        self.avoided: dict[str, str] = {}
        """Why each device is out of use now."""
        self._lock = threading.Lock()
        self._detours: dict[frozenset[str], TrustedPlan] = {}
        self._use(preferred)
        options = tuner.constraints.options
        placed = options.pin or options.plan or tuner.constraints.inventory.has_preference
        accelerated = preferred.plan.kinds not in ((), ("cpu",))
        self._watch = (
            SpeedWatch(preferred.tuning.measured) if watch_speed and accelerated and not placed else None
        )
        self._lost = False
        self._retry_at, self._wait = 0.0, policy.RETRY_SECONDS
        self._job: Job | None = None

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Map all of the model's inputs to its outputs, by position. Every request comes through here."""
        active, usage, start = self.active, self._usage, TRAFFIC.enter()
        try:
            outputs = active.program.run(active.inputs(inputs))
            if active.narrow_devices:
                self._checks.before_answering(self, active, inputs, outputs)
        except (StepFailure, StepRefusal) as trouble:
            active, outputs = self._recover(active, trouble, inputs)
            usage = self._ledger.usage(active)
        finally:
            seconds = TRAFFIC.leave(start)
        usage.requests += 1
        usage.seconds += seconds
        checks = self._checks
        checks.served += seconds
        if checks.served >= checks.due:
            checks.look(self, active, inputs, outputs, seconds)
        if self.avoided:
            self._when_due("trying a device again", self._retry, inputs)
        elif self._watch is not None and self._watch.is_lastingly_slow(start, seconds):
            self._when_due("checking a slow device", self._check_slow, inputs)
        if WORKER.jobs:
            WORKER.wake()
        return outputs

    def run_frame(self, frame: Frame, inputs: Sequence[Any]) -> list[Any]:
        """A request on the caller's own buffers. It is counted, but has no other plan to turn to."""
        start = TRAFFIC.enter()
        try:
            outputs = frame.run(inputs)
        finally:
            seconds = TRAFFIC.leave(start)
        self._usage.requests += 1
        self._usage.seconds += seconds
        return outputs

    def distrust(self, plan: TrustedPlan, feed: Feed, cause: str) -> None:
        """Leave a plan that got this request wrong, for one that is verified on it too."""
        outcome = "It has left that plan, and checks every later one on that request"
        with self._lock:
            try:
                replacement = self._tuner.replacement(plan, feed, frozenset(self.avoided))
            except (UnsupportedError, DeviceError) as error:
                outcome = f"No other plan can take over ({error}), so such requests may be answered wrongly"
            else:
                self._ledger.failovers += 1
                self._detours.clear()
                if plan is self.active:
                    (self._use if self.avoided else self._return_to)(replacement)
        name = names.by_settings(plan.specialised, plan.plan)
        message = f"Trivium found {name} wrong on a request unlike its samples: {cause}. {outcome}."
        self._ledger.warn(Caution.WRONG_ANSWER, message)

    def report(self) -> PlanReport:
        return dataclasses.replace(self.active.report, avoided=dict(self.avoided))

    def _use(self, plan: TrustedPlan) -> None:
        self._usage, self.active = self._ledger.usage(plan), plan
        self._detours.clear()

    def _without(self, devices: frozenset[str], inputs: Sequence[Any]) -> TrustedPlan:
        feed = dict(zip(self._tuner.source.inputs, fetch(inputs), strict=True))
        return self._tuner.plan(Workload([feed], self.preferred.specialised.fixed, avoid=devices), Budget(0))

    # During a request

    def _recover(
        self, plan: TrustedPlan, trouble: StepFailure | StepRefusal, inputs: Sequence[Any]
    ) -> tuple[TrustedPlan, list[Any]]:
        """The plan that answers in the end, and its outputs."""
        refusing: frozenset[str] = frozenset()
        while True:
            if isinstance(trouble, StepRefusal) and not refusing and plan is not self.active:
                plan = self.active  # The plan has just been left.
            elif isinstance(trouble, StepRefusal):
                refusing |= trouble.devices
                plan = self._detour(trouble, refusing, inputs)
            else:
                self._leave_failed(plan, trouble, inputs)
                plan, refusing = self.active, frozenset()
            try:
                outputs = plan.program.run(plan.inputs(inputs))
                if plan.narrow_devices:
                    self._checks.before_answering(self, plan, inputs, outputs)
                return plan, outputs
            except (StepFailure, StepRefusal) as more:
                trouble = more

    def _detour(self, refusal: StepRefusal, devices: frozenset[str], inputs: Sequence[Any]) -> TrustedPlan:
        """A plan for this one request, whose values these devices would get wrong."""
        logger.info("answering one request without %s: %s", ", ".join(sorted(devices)), refusal)
        with self._lock:
            if devices not in self._detours:
                try:
                    self._detours[devices] = self._without(devices.union(self.avoided), inputs)
                except (UnsupportedError, DeviceError) as error:
                    raise UnsupportedError(f"{refusal} No other allowed device can take it.") from error
            return self._detours[devices]

    def _leave_failed(self, failed: TrustedPlan, failure: StepFailure, inputs: Sequence[Any]) -> None:
        with self._lock:
            if self.active is not failed and failed not in self._detours.values():
                return
            lost = ", ".join(sorted(failure.devices))
            if failure.devices <= self.avoided.keys():
                raise DeviceError(str(failure)) from failure
            avoided = self.avoided | dict.fromkeys(failure.devices, f"it failed during a run: {failure}")
            try:
                replacement = self._without(frozenset(avoided), inputs)
            except (UnsupportedError, DeviceError) as error:
                self._recompile_alone()
                raise DeviceError(
                    f"{lost} failed during a run, and no other allowed device can take its work: {failure}"
                ) from error
            self._lost = True
            self._leave(replacement, avoided)

    def _recompile_alone(self) -> None:
        """With nowhere else to go, the next request should at least find the device afresh."""
        try:
            self._return_to(self._tuner.recompiled(self.preferred))
        except TriviumError as error:
            logger.info("the device is still out of use: %s", error)

    def _leave(self, replacement: TrustedPlan, avoided: dict[str, str]) -> None:
        if time.monotonic() > self._retry_at + policy.LONGEST_RETRY_SECONDS:
            self._wait = policy.RETRY_SECONDS
        self._postpone()
        self.avoided = avoided
        self._use(replacement)
        self._ledger.failovers += 1
        for device in sorted(avoided.keys() - self._ledger.left):
            self._ledger.left.add(device)
            message = f"Trivium left {device}, and will try it again later, because {avoided[device]}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _return_to(self, preferred: TrustedPlan) -> None:
        self.preferred, self.avoided, self._lost = preferred, {}, False
        self._use(preferred)

    def _postpone(self) -> None:
        self._retry_at = time.monotonic() + self._wait
        self._wait = min(2 * self._wait, policy.LONGEST_RETRY_SECONDS)

    def _when_due(
        self, purpose: str, steps: Callable[[Sequence[Any]], Steps[None]], inputs: Sequence[Any]
    ) -> None:
        if time.monotonic() >= self._retry_at and (self._job is None or self._job.is_done):
            self._postpone()
            self._job = WORKER.add(Job(purpose, steps(copy.deepcopy(inputs)), paid=False))

    # In the background

    def _check_slow(self, inputs: Sequence[Any]) -> Steps[None]:
        preferred, excess = self.preferred, dict[str, float]()
        yield Step("finding the slow device", timed=True)
        for span in preferred.program.trace(preferred.inputs(inputs)):
            if isinstance(span.work, Subgraph) and span.work.device.kind != "cpu":
                device = span.work.device.id
                excess[device] = excess.get(device, 0.0) + span.seconds - span.work.predicted
        suspect = max(excess, key=excess.__getitem__)
        yield Step(f"planning without {suspect}")
        other = self._without(frozenset({suspect}), inputs)
        ratio = yield from _time_ratio(preferred, other, inputs)
        with self._lock:
            if ratio > policy.LEAVING_GAIN and self.active is preferred:
                self._leave(other, {suspect: f"it turned slow: its plan takes {ratio:.1f} times as long."})

    def _retry(self, inputs: Sequence[Any]) -> Steps[None]:
        active, preferred = self.active, self.preferred
        if self._lost:
            preferred = self._tuner.recompiled(preferred)
            preferred.program.run(preferred.inputs(inputs))
        else:
            self._lost = True  # Stays so if the timing fails, and the next try compiles afresh.
            ratio = yield from _time_ratio(preferred, active, inputs)
            self._lost = False
            if ratio >= 1:
                return
        with self._lock:
            if self.active is active:
                logger.info("using %s again", ", ".join(sorted(self.avoided)))
                self._return_to(preferred)


class SpeedWatch:
    """Tells a lasting slowdown of a plan from a passing one."""

    def __init__(self, usual: float | None) -> None:
        self._usual = [] if usual is None else [usual]
        self._slow_calls = 0
        self._slow_since = self._latest_end = 0.0

    def is_lastingly_slow(self, start: float, seconds: float) -> bool:
        # A call that overlapped another of our own says nothing about outside load.
        alone = self._latest_end <= start and TRAFFIC.is_idle
        end = self._latest_end = start + seconds
        if not alone:
            return False
        if len(self._usual) < 3:
            self._usual.append(seconds)
        if seconds < policy.SLOWDOWN * min(self._usual):
            self._slow_calls = 0
            return False
        if self._slow_calls == 0:
            self._slow_since = start
        self._slow_calls += 1
        if self._slow_calls < policy.SLOW_CALLS or end - self._slow_since < policy.SLOW_SECONDS:
            return False
        self._slow_calls = 0
        return True


def _time_ratio(first: TrustedPlan, second: TrustedPlan, inputs: Sequence[Any]) -> Steps[float]:
    turns = [one_at_a_time(partial(each.program.run, each.inputs(inputs))) for each in (first, second)]
    mine, theirs = yield from paired(
        turns, policy.SHORT_SECONDS, "timing two plans", least_rounds=3, most_rounds=policy.SHORT_ROUNDS
    )
    return mine.against(theirs).ratio
