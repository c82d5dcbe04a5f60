"""Keeps answering when a device fails or turns slow, and returns to it when it is well again."""

from __future__ import annotations

import copy
import logging
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from trivium.graph.errors import DeviceError, TriviumError, UnsupportedError
from trivium.partitioner.plan import Subgraph
from trivium.scheduler.background import Background
from trivium.scheduler.frame import StepFailure, StepRefusal
from trivium.scheduler.program import Program

logger = logging.getLogger(__name__)


class Runnable(Protocol):
    @property
    def program(self) -> Program: ...


T = TypeVar("T", bound=Runnable)


@dataclass(frozen=True)
class Patience:
    """When to leave a device and when to return. The gaps between the two prevent flapping."""

    slowdown: float = 2.0
    """A call is slow when it takes this many times the plan's usual time."""
    slow_calls: int = 8
    slow_seconds: float = 2.0
    """A slowdown is persistent after so many slow calls in a row, over at least so long."""
    advantage: float = 1.25
    """How much faster the other plan must be for a slow device to be left."""
    retry_seconds: float = 10.0
    """The wait before a device is tried again. It doubles each time that the device is left or still bad."""
    longest_retry_seconds: float = 600.0


PATIENCE = Patience()


class Failover(Generic[T]):
    """Runs requests on `active`: the preferred plan, or one without the devices that are in trouble."""

    def __init__(
        self,
        preferred: T,
        without: Callable[[frozenset[str], Sequence[Any]], T],
        rebuild: Callable[[T], T],
        *,
        watch_speed: bool,
        usual: float | None,
        warned: set[str],
    ) -> None:
        """`without` plans for these inputs around some devices; `rebuild` compiles a plan afresh.

        `usual` is the plan's measured time, if any.
        `warned` holds the devices that the user has been told about, and may be shared.
        """
        self.preferred = self.active = preferred
        self.avoided: dict[str, str] = {}
        """Why each device is out of use now."""
        self.background = Background()
        self._without, self._rebuild, self._warned = without, rebuild, warned
        self._patience = PATIENCE
        self._watch_speed = watch_speed and preferred.program.plan.kinds not in ((), ("cpu",))
        self._lock = threading.Lock()
        self._detours: dict[frozenset[str], T] = {}
        self._lost = False
        self._retry_at = 0.0
        self._wait = self._patience.retry_seconds
        self._usual = [] if usual is None else [usual]
        self._slow_calls = 0
        self._slow_since = self._latest_start = self._latest_end = 0.0

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        while True:
            active = self.active
            try:
                if active is not self.preferred:
                    outputs = active.program.run(inputs)
                    if time.monotonic() >= self._retry_at:
                        self._later("trying a device again", self._retry, inputs)
                    return outputs
                return self._watch(inputs) if self._watch_speed else active.program.run(inputs)
            except StepRefusal as refusal:
                return self._detour(refusal, frozenset(), inputs)
            except StepFailure as failure:
                self._leave_failed(active, failure, inputs)

    def _detour(self, refusal: StepRefusal, avoided: frozenset[str], inputs: Sequence[Any]) -> list[Any]:
        """Answer this one request elsewhere."""
        avoided |= refusal.devices
        with self._lock:
            if avoided not in self._detours:
                try:
                    self._detours[avoided] = self._without(avoided.union(self.avoided), inputs)
                except (UnsupportedError, DeviceError) as error:
                    raise UnsupportedError(f"{refusal} No other allowed device can take it.") from error
        logger.info("answering one request without %s: %s", ", ".join(sorted(avoided)), refusal)
        try:
            return self._detours[avoided].program.run(inputs)
        except StepRefusal as another:
            return self._detour(another, avoided, inputs)

    def _leave_failed(self, failed: T, failure: StepFailure, inputs: Sequence[Any]) -> None:
        with self._lock:
            if self.active is not failed:
                return
            names = ", ".join(sorted(failure.devices))
            if failure.devices <= self.avoided.keys():
                raise DeviceError(str(failure)) from failure
            avoided = self.avoided | dict.fromkeys(failure.devices, f"it failed during a run: {failure}")
            try:
                replacement = self._without(frozenset(avoided), inputs)
            except (UnsupportedError, DeviceError) as error:
                self._recompile_alone()
                raise DeviceError(
                    f"{names} failed during a run, and no other allowed device can take its work: {failure}"
                ) from error
            self._lost = True
            self._leave(replacement, avoided)

    def _recompile_alone(self) -> None:
        """With nowhere else to go, the next request should at least find the device afresh."""
        try:
            self.preferred = self.active = self._rebuild(self.preferred)
            self.avoided = {}
        except TriviumError as error:
            logger.info("the device is still out of use: %s", error)

    def _leave(self, replacement: T, avoided: dict[str, str]) -> None:
        if time.monotonic() > self._retry_at + self._patience.longest_retry_seconds:
            self._wait = self._patience.retry_seconds
        self._postpone()
        self.avoided, self.active = avoided, replacement
        self._detours.clear()
        for device in sorted(avoided.keys() - self._warned):
            self._warned.add(device)
            message = f"Trivium left {device}, and will try it again later, because {avoided[device]}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _postpone(self) -> None:
        self._retry_at = time.monotonic() + self._wait
        self._wait = min(2 * self._wait, self._patience.longest_retry_seconds)

    def _watch(self, inputs: Sequence[Any]) -> list[Any]:
        alone = self._latest_end >= self._latest_start
        start = self._latest_start = time.perf_counter()
        try:
            outputs = self.preferred.program.run(inputs)
        finally:
            alone = alone and self._latest_end <= start == self._latest_start
            end = self._latest_end = time.perf_counter()
        # A call that queued behind our own says nothing about outside load.
        if alone and self._persistently_slow(start, end):
            self._slow_calls = 0
            if time.monotonic() >= self._retry_at:
                self._later("checking a slow device", self._check_slow, inputs)
        return outputs

    def _persistently_slow(self, start: float, end: float) -> bool:
        patience = self._patience
        if len(self._usual) < 3:
            self._usual.append(end - start)
        if end - start < patience.slowdown * min(self._usual):
            self._slow_calls = 0
            return False
        if self._slow_calls == 0:
            self._slow_since = start
        self._slow_calls += 1
        return self._slow_calls >= patience.slow_calls and end - self._slow_since >= patience.slow_seconds

    def _later(self, purpose: str, job: Callable[[Sequence[Any]], None], inputs: Sequence[Any]) -> None:
        self._postpone()
        own = copy.deepcopy(inputs)
        self.background.start(purpose, lambda: job(own))

    def _check_slow(self, inputs: Sequence[Any]) -> None:
        preferred = self.preferred
        excess: dict[str, float] = {}
        for span in preferred.program.trace(inputs):
            if isinstance(span.work, Subgraph) and span.work.device.kind != "cpu":
                device = span.work.device.id
                excess[device] = excess.get(device, 0.0) + span.seconds - span.work.predicted
        suspect = max(excess, key=excess.__getitem__)
        other = self._without(frozenset({suspect}), inputs)
        ratio = _time_ratio(preferred.program, other.program, inputs)
        with self._lock:
            if ratio > self._patience.advantage and self.active is preferred:
                self._leave(other, {suspect: f"it turned slow: its plan takes {ratio:.1f} times as long."})

    def _retry(self, inputs: Sequence[Any]) -> None:
        active = self.active
        if self._lost:
            candidate = self._rebuild(self.preferred)
            candidate.program.run(inputs)
        else:
            candidate = self.preferred
            self._lost = True  # Stays so if the timing fails, and the next try compiles afresh.
            ratio = _time_ratio(candidate.program, active.program, inputs)
            self._lost = False
            if ratio >= 1:
                return
        with self._lock:
            if self.active is active:
                logger.info("using %s again", ", ".join(sorted(self.avoided)))
                self.preferred = self.active = candidate
                self.avoided, self._lost = {}, False
                self._detours.clear()


def _time_ratio(first: Program, second: Program, inputs: Sequence[Any]) -> float:
    ratios = []
    for _ in range(5):
        start = time.perf_counter()
        first.run(inputs)
        middle = time.perf_counter()
        second.run(inputs)
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return statistics.median(ratios)
