"""Checks live requests against the reference, since samples cannot show everything."""

from __future__ import annotations

import copy
import logging
import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from trivium.graph.errors import DataError
from trivium.profiles.machine import free_memory
from trivium.runtime.frame import StepRefusal
from trivium.runtime.heap import return_memory
from trivium.scheduler.statistics import Ledger
from trivium.scheduler.worker import WORKER, Job
from trivium.tuner import policy
from trivium.tuner.budget import Step, Steps
from trivium.tuner.goal import Observation
from trivium.tuner.reasons import Caution
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import Feed, UnfitSamples
from trivium.tuner.tuner import Tuner
from trivium.tuner.verify.ranges import Ranges, is_unlike, joined, ranges_of

logger = logging.getLogger(__name__)

_SECONDS_AN_OPERATION, _LEAST_SECONDS = 2e-4, 0.01
"""For a guess at the first check's time, beside that of loading the weights."""
_MOST_OBSERVATIONS = 256


class Served(Protocol):
    def distrust(self, plan: TrustedPlan, feed: Feed, cause: str) -> None:
        """Leave a plan that got this request wrong."""


@dataclass
class _Request:
    route: weakref.ref[Served]
    plan: weakref.ref[TrustedPlan]
    feed: Feed
    answer: Feed
    ranges: Ranges
    is_doubtful: bool = False
    """Set by its check, as in `Observation`."""


@dataclass
class _Trust:
    """What a plan has been right and wrong on."""

    ranges: Ranges
    overflows: bool = False
    observations: list[Observation] = field(default_factory=list)
    """Of the latest requests that were checked against an accuracy goal."""


class LiveChecks:
    """Those of one graph. They earn their time from its requests."""

    def __init__(self, tuner: Tuner, ledger: Ledger) -> None:
        self._tuner, self._ledger = tuner, ledger
        self.served = 0.0
        """Seconds of requests. A route adds to it, and calls `look` once it passes `due`."""
        # A custom operator is the caller's own code, which need not expect to be run twice.
        disabled = "checks" in os.environ.get("TRIVIUM_DISABLE", "").split(",")
        self._is_on = not (tuner.source.custom_operators or disabled)
        self.due = 0.0 if self._is_on else float("inf")
        self._cost = (
            _LEAST_SECONDS + tuner.compile_seconds + _SECONDS_AN_OPERATION * len(tuner.source.operations)
        )
        self._waiting: list[_Request] = []
        self._trust: weakref.WeakKeyDictionary[TrustedPlan, _Trust] = weakref.WeakKeyDictionary()
        self._job: Job | None = None
        self._lock = threading.Lock()

    def look(
        self, route: Served, plan: TrustedPlan, inputs: Sequence[Any], outputs: Sequence[Any], seconds: float
    ) -> None:
        """Keep an answered request if it is unlike those checked so far, or if a check is now affordable."""
        if not self._lock.acquire(blocking=False):
            return
        start = time.perf_counter()
        try:
            if not self._is_checking:
                self._look(route, plan, inputs, outputs, seconds)
        finally:
            self.due = self.served + (time.perf_counter() - start) / policy.LOOKING_SHARE
            self._lock.release()

    def before_answering(
        self, route: Served, plan: TrustedPlan, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """For a plan in 16 or 8 bits: check now if the request is far from those that it was verified on.

        Raises `StepRefusal` if the answer is wrong, so that other devices give it.
        """
        ranges, trust = ranges_of(self._feed(inputs)), self._trust_in(plan)
        if not self._is_on or ranges is None:
            return
        if not is_unlike(ranges, trust.ranges) and not _has_overflowed(plan, outputs):
            return
        # A value that float16 cannot hold is no fault of the plan, which goes on taking the other requests.
        overflows = any(each.overflows_float16 for each in ranges.values())
        if not (overflows and trust.overflows):
            start, request = time.perf_counter(), self._request(route, plan, inputs, outputs, ranges)
            try:
                cause = self._fault(plan, request)
            except UnfitSamples as error:
                raise DataError(str(error)) from error
            finally:
                self._ledger.check_seconds += time.perf_counter() - start
            if cause is None and not request.is_doubtful:
                return
            if cause and not overflows:
                route.distrust(plan, request.feed, cause)
            trust.overflows |= overflows
        devices = " and ".join(sorted(plan.narrow_devices))
        reason = f"the inputs are beyond the range in which {devices} is right, in fewer than 32 bits."
        raise StepRefusal(reason, plan.narrow_devices)

    def cancel(self) -> None:
        self.due = float("inf")
        if self._job is not None:
            self._job.cancel()

    @property
    def _is_checking(self) -> bool:
        # After a fork, the job is the parent's.
        job = self._job
        return job is not None and not job.is_done and any(each() is job for each in WORKER.jobs)

    def _look(
        self, route: Served, plan: TrustedPlan, inputs: Sequence[Any], outputs: Sequence[Any], seconds: float
    ) -> None:
        ranges, verified = ranges_of(self._feed(inputs)), self._trust_in(plan).ranges
        if ranges is None:
            return
        seen = joined([verified, *(each.ranges for each in self._waiting if each.plan() is plan)])
        # A first plan that was never checked has no ranges to be unlike.
        is_novel = bool(verified) and is_unlike(ranges, seen)
        funds = policy.CHECKING_SHARE * self.served - self._ledger.check_seconds
        funds += policy.CHECKING_ADVANCE * (is_novel or bool(self._waiting))
        is_affordable = funds >= self._cost + 2 * seconds * (1 + len(self._waiting))
        if is_novel or is_affordable:
            del self._waiting[: 1 - policy.MOST_WAITING_CHECKS]
            self._waiting.append(self._request(route, plan, inputs, outputs, ranges))
        if is_affordable:
            requests, self._waiting = self._waiting, []
            self._job = WORKER.add(Job("checking live requests", self._checking(requests), paid=False))

    def _checking(self, requests: Sequence[_Request]) -> Steps[None]:
        for request in requests:
            yield Step("checking a live request", self._cost)
            start, route, plan = time.perf_counter(), request.route(), request.plan()
            try:
                has_room = free_memory() > 4 * self._tuner.source.weight_bytes
                if route and plan and has_room and (cause := self._fault(plan, request)):
                    route.distrust(plan, request.feed, cause)
            except UnfitSamples as error:
                logger.info("the reference rejects a request that was answered: %s", error)
            finally:
                self._cost = max(time.perf_counter() - start, _LEAST_SECONDS)
                self._ledger.check_seconds += self._cost
            del route, plan

    def _fault(self, plan: TrustedPlan, request: _Request) -> str | None:
        """How the answer was wrong, if it was."""
        from trivium.tuner.verify.verifier import verifier_for

        source, trust, tolerance = self._tuner.source, self._trust_in(plan), plan.tuning.tolerance
        constraints = replace(self._tuner.constraints, tolerance=tolerance, counterexamples=[])
        verifier, caution = verifier_for(constraints, source, [request.feed], constraints.compiler()), None
        if (panel := verifier.panel) and plan.is_judged_by_goal:
            seen = trust.observations[-_MOST_OBSERVATIONS:]
            cause = panel.miss(request.answer, panel.expected[0], seen, alone=True)
            request.is_doubtful = seen[-1].is_doubtful
            trust.observations = trust.observations if cause else seen
        else:
            difference = verifier.judge(plan.specialised, plan.plan, {0: request.answer})
            cause = (
                f"{difference}, and the tolerance is {tolerance:g}" if difference.error > tolerance else None
            )
            caution = verifier.caution(difference.overall)
        if source.weight_bytes > policy.SPARE_BYTES:
            return_memory(source)
        self._ledger.checks += 1
        if cause:
            self._ledger.failed_checks += 1
            return cause
        if not request.is_doubtful:
            trust.ranges = joined([trust.ranges, request.ranges])
        if caution:
            self._ledger.warn(Caution.AMPLIFIES, caution)
        return None

    def _trust_in(self, plan: TrustedPlan) -> _Trust:
        return self._trust.get(plan) or self._trust.setdefault(plan, _Trust(plan.tuning.ranges))

    def _feed(self, inputs: Sequence[Any]) -> Feed:
        return dict(zip(self._tuner.source.inputs, inputs, strict=True))

    def _request(
        self, route: Served, plan: TrustedPlan, inputs: Sequence[Any], outputs: Sequence[Any], ranges: Ranges
    ) -> _Request:
        """With copies, since the caller may change its arrays."""
        feed, answer = copy.deepcopy(
            (self._feed(inputs), dict(zip(plan.program.model.outputs, outputs, strict=True)))
        )
        return _Request(weakref.ref(route), weakref.ref(plan), feed, answer, ranges)


def _has_overflowed(plan: TrustedPlan, outputs: Sequence[Any]) -> bool:
    """Whether an output has an infinity or a NaN, where the samples' outputs had none."""
    floats = (x for x in outputs if isinstance(x, np.ndarray) and x.dtype.kind == "f")
    return plan.tuning.is_finite and not all(np.isfinite(x).all() for x in floats)
