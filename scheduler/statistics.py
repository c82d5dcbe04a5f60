"""Counts what each plan of a graph has served, and on which devices."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

from trivium.partitioner.plan import Plan
from trivium.providers.interface import Device
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import names
from trivium.tuner.reasons import Caution
from trivium.tuner.report import TrustedPlan

_MOST_RETIRED = 64


@dataclass(frozen=True)
class DeviceStatistics:
    kind: str
    emulated: bool
    requests: int
    """Those that it had a part in."""
    seconds: float
    """Its part of their time. Where a plan has several devices, that goes by the predicted times."""
    share: float
    """Its part of the arithmetic, from 0 to 1."""


@dataclass(frozen=True)
class PlanStatistics:
    name: str
    shapes: dict[str, tuple[int, ...]] | None
    """`None` for a plan that takes whatever the model does."""
    requests: int
    seconds: float
    devices: dict[str, DeviceStatistics]
    """By device id."""


@dataclass(frozen=True)
class BatchStatistics:
    runs: int
    seconds: float
    waited: float
    """The seconds that their requests spent in line, summed."""


@dataclass(frozen=True)
class Statistics:
    """What a graph has served since it was compiled. Requests that overlap each count their own seconds.

    Requests that were merged count as one, except in `batches`.
    """

    requests: int
    seconds: float
    plans: list[PlanStatistics]
    """Those that have served a request, the oldest first."""
    devices: dict[str, DeviceStatistics]
    """By device id, over all plans."""
    failovers: int
    """How often a device was left for failing, for turning slow or for a wrong answer."""
    checks: int
    """How many requests were run again on the reference, and compared."""
    failed_checks: int
    check_seconds: float
    tuning_seconds: float
    """Spent on tuning since `compile` returned."""
    tuned: bool
    """Whether the plan of the latest request is final, and no search is under way."""
    batches: dict[int, BatchStatistics] = field(default_factory=dict)
    """The runs of `map`, `submit` and `run_async`, by the number of requests in each."""


class Usage:
    """The counters of one plan. They hold no engine and, once the plan is gone, no model."""

    def __init__(self, trusted: TrustedPlan) -> None:
        self.requests, self.seconds = 0, 0.0
        specialised, self._plan = trusted.specialised, trusted.plan
        self.name = names.by_settings(specialised, trusted.plan)
        self.shapes = dict(specialised.sizes) if specialised.fixed else None
        self._specialised: SpecialisedModel | None = specialised
        self._parts: dict[Device, tuple[float, float]] = {}

    @property
    def identity(self) -> tuple[str, str]:
        """Equal for plans that a user could not tell apart, such as one that was compiled again."""
        return self.name, repr(self.shapes)

    def parts(self) -> dict[Device, tuple[float, float]]:
        """For each device, its part of a request's time and its part of the arithmetic."""
        if (specialised := self._specialised) is not None:
            shares, times = arithmetic_shares(specialised, self._plan), defaultdict(float)
            for subgraph in self._plan.subgraphs:
                times[subgraph.device] += subgraph.predicted or 1e-9
            self._parts = {device: (times[device] / sum(times.values()), shares[device]) for device in times}
            self._specialised = None
        return self._parts


class Ledger:
    """Every plan that a graph has had."""

    def __init__(self) -> None:
        self.failovers = self.checks = self.failed_checks = 0
        self.check_seconds = 0.0
        self._cautioned: set[Caution] = set()
        self.left: set[str] = set()
        """The devices that the user has been warned about."""
        self._live: list[tuple[weakref.ref[object], Usage]] = []
        self._retired: dict[object, Usage] = {}
        self._lock = threading.Lock()

    def usage(self, trusted: TrustedPlan) -> Usage:
        with self._lock:
            for program, usage in self._live:
                if program() is trusted.program:
                    return usage
            self._retire()
            self._live.append((weakref.ref(trusted.program), usage := Usage(trusted)))
            return usage

    def warn(self, caution: Caution, message: str) -> None:
        """Unless the user has had this kind of warning about the graph."""
        if caution not in self._cautioned:
            self._cautioned.add(caution)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def statistics(self, tuning_seconds: float, *, tuned: bool) -> Statistics:
        used = [usage for usage in self._usages() if usage.requests]
        alike = defaultdict(list)
        for usage in used:
            alike[usage.identity].append(usage)
        plans = list(map(_as_one_plan, alike.values()))
        requests, seconds = sum(each.requests for each in plans), sum(each.seconds for each in plans)
        checks = self.checks, self.failed_checks, self.check_seconds
        return Statistics(
            requests, seconds, plans, _by_device(used), self.failovers, *checks, tuning_seconds, tuned
        )

    def _usages(self) -> list[Usage]:
        return [*list(self._retired.values()), *(usage for _, usage in self._live)]

    def _retire(self) -> None:
        """Plans that are gone are merged by name and shapes or, once there are many, by name alone."""
        gone = [usage for program, usage in self._live if program() is None]
        self._live = [each for each in self._live if each[1] not in gone]
        for usage in (each for each in gone if each.requests):
            usage.parts()
            if len(self._retired) >= _MOST_RETIRED:
                usage.shapes = None
            earlier = self._retired.setdefault(usage.identity, usage)
            if earlier is not usage:
                earlier.requests += usage.requests
                earlier.seconds += usage.seconds


def arithmetic_shares(specialised: SpecialisedModel, plan: Plan) -> dict[Device, float]:
    """Each device's part of the multiplications and additions. Shape arithmetic counts for nothing."""
    devices = {subgraph.device for subgraph in plan.subgraphs}
    if len(devices) < 2:
        return dict.fromkeys(devices, 1.0)
    from trivium.profiles.operators import all_work

    work, amounts = all_work(specialised.sized), dict.fromkeys(devices, 0.0)
    for name, device in plan.placement.items():
        amounts[device] += work[name].arithmetic if name in work else 0
    total = sum(amounts.values())
    return {device: amount / total if total else 1 / len(devices) for device, amount in amounts.items()}


def _as_one_plan(usages: list[Usage]) -> PlanStatistics:
    requests, seconds = sum(each.requests for each in usages), sum(each.seconds for each in usages)
    return PlanStatistics(usages[0].name, usages[0].shapes, requests, seconds, _by_device(usages))


def _by_device(usages: list[Usage]) -> dict[str, DeviceStatistics]:
    """Every request counts for as much arithmetic as any other, whatever its shapes."""
    requests, rows = sum(usage.requests for usage in usages), {}
    for device in dict.fromkeys(device for usage in usages for device in usage.parts()):
        own = [(usage, *usage.parts()[device]) for usage in usages if device in usage.parts()]
        rows[device.id] = DeviceStatistics(
            device.kind,
            device.emulated,
            sum(usage.requests for usage, _, _ in own),
            sum(usage.seconds * time for usage, time, _ in own),
            sum(usage.requests * share for usage, _, share in own) / requests,
        )
    return rows
