"""Why a plan is what it is: the race, the verdicts and the costs behind it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from trivium.graph.fingerprint import fingerprint
from trivium.partitioner.plan import Plan
from trivium.partitioner.plan_file import SavedPlan
from trivium.partitioner.problem import Problem
from trivium.profiles.profile import Profile
from trivium.providers.interface import Settings
from trivium.scheduler.program import Program
from trivium.tuner.costs import Costs
from trivium.tuner.instance import Instance


class Entry(msgspec.Struct):
    """One candidate plan, and what became of it. Times are seconds."""

    label: str
    outcome: str
    subgraphs: int = 1
    emulated: bool = False
    predicted: float | None = None
    """From the costs known before it was first run."""
    measured: float | None = None
    spread: float | None = None
    error: float | None = None
    """`None` where it was not checked, or differs in more than rounding."""


class Evidence(msgspec.Struct, kw_only=True):
    origin: str
    """How the plan came about, as a phrase."""
    tolerance: float
    verification: str = "not verified"
    """How it was checked, as a phrase."""
    error: float | None = None
    measured: float | None = None
    race: list[Entry] = []
    wishes: dict[str, str] = {}
    """The option that placed an operation, where one did."""
    cuts: dict[str, str] = {}
    """Why a subgraph starts at this operation, where neither a cost, a refusal nor a wish says so."""
    notes: list[str] = []
    profile: str = ""
    """The costs and refusals that it was planned with, as the text of a profile."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """A plan with the reasons for it: all that a report needs."""

    instance: Instance
    plan: Plan
    evidence: Evidence
    avoided: Mapping[str, str] = field(default_factory=dict)
    """Why each device that the tuned plan would use is out of use now."""

    @cached_property
    def profile(self) -> Profile:
        return Profile.loads(self.evidence.profile)

    @cached_property
    def problem(self) -> Problem:
        """The costs of every placement that the devices which were asked would accept."""
        known = self.profile.models[0]
        profiles = {each.device.id: each for each in self.profile.devices}
        settings = Settings(threads=self.profile.devices[0].threads)
        costs = Costs([each.device for each in profiles.values()], lambda d: profiles[d.id], settings, known)
        asked = {device: known.refusals[device] for device in profiles if device in known.refusals}
        choices = {
            name: list(dict.fromkeys([device.id, *(other for other in asked if name not in asked[other])]))
            for name, device in self.plan.placement.items()
        }
        return costs.problem(self.instance, choices)

    def saved(self) -> SavedPlan:
        instance = self.instance
        return SavedPlan.of(
            self.plan,
            fingerprint=fingerprint(instance.source),
            shapes=instance.sizes if instance.fixed else None,
            values=instance.values,
            rewrites=instance.rewrites,
            tolerance=self.evidence.tolerance,
            origin=self.evidence.origin,
        )


@dataclass(frozen=True, eq=False)
class Deployment:
    """A trusted plan, ready to run."""

    instance: Instance
    program: Program
    evidence: Evidence

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.instance, self.program.plan, self.evidence)
