"""What the tuner hands over: a trusted plan, and the report of why it is what it is."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from trivium.graph.fingerprint import fingerprint
from trivium.partitioner.plan import Plan
from trivium.providers.interface import Settings
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner.budget import Step
from trivium.tuner.goal import Score, Spec
from trivium.tuner.reasons import Caution, Origin, Outcome, Wish
from trivium.tuner.verify.ranges import Range, computes_narrowly

if TYPE_CHECKING:
    from trivium.partitioner.plan_file import SavedPlan
    from trivium.partitioner.problem import Problem
    from trivium.profiles.profile import Profile


class Trial(msgspec.Struct):
    """One candidate, and what became of it. Times are seconds for a request."""

    label: str
    outcome: Outcome = Outcome.UNFINISHED
    detail: str = ""
    """The particulars of the outcome: the engine's message, the tensor that differs, the tolerance needed."""
    subgraphs: int = 1
    emulated: bool = False
    predicted: float | None = None
    """Before it ran, and only if that rested on timings of this model on its devices."""
    measured: float | None = None
    spread: float | None = None
    error: float | None = None
    """`None` where it was not checked, or differs in more than rounding."""
    overall: float | None = None
    """The error in the model's outputs, where `error` is only that of the worst region."""
    score: Score | None = None
    by_goal: bool = False
    """Whether an accuracy goal decided in place of `error`. With too few samples there is no `score`."""


class TuningReport(msgspec.Struct, kw_only=True):
    origin: Origin
    tolerance: float
    accuracy: Spec | None = None
    """The caller's goal. It is empty for a function."""
    score: Score | None = None
    cached: bool = False
    saved_as: str = ""
    """The origin that a saved plan gives for itself."""
    verification: str = "not verified"
    """How it was checked, as a phrase."""
    error: float | None = None
    measured: float | None = None
    seconds: float = 0.0
    """How long the search took."""
    trials: list[Trial] = []
    wishes: dict[str, Wish] = {}
    """The option that placed an operation, where one did."""
    unhonoured: str = ""
    """Why the device that the caller prefers has no part in the plan, if it has none."""
    faults: dict[str, list[str]] = {}
    """By device id, the operations that it accepted and then failed on."""
    cuts: dict[str, str] = {}
    """Why a subgraph starts at this operation, where neither a cost, a refusal nor a wish says so."""
    notes: list[str] = []
    cautions: dict[Caution, str] = {}
    """The notes that deserve a warning."""
    ranges: dict[str, Range] = {}
    """Of the float inputs that it was verified on."""
    is_finite: bool = False
    """Whether their outputs are known to have had no NaN or infinity."""
    profile: str = ""
    """The costs and refusals that it was planned with, as the text of a profile, if any were needed."""


@dataclass(frozen=True, eq=False)
class PlanReport:
    """A plan with the reasons for it. It holds no engine."""

    specialised: SpecialisedModel
    plan: Plan
    tuning: TuningReport
    avoided: Mapping[str, str] = field(default_factory=dict)
    """Why each device that the tuned plan would use is out of use now."""

    @cached_property
    def profile(self) -> Profile:
        from trivium.profiles.estimate import default_profile
        from trivium.profiles.machine import Machine
        from trivium.profiles.profile import ModelProfile, Profile

        if self.tuning.profile:
            return Profile.loads(self.tuning.profile)
        threads = {each.device: each.settings.threads for each in self.plan.subgraphs}
        refusals = {device.id: {} for device in threads}
        model = ModelProfile(fingerprint(self.specialised.source), self.specialised.sizes, {}, refusals)
        return Profile(Machine.current(), tuple(map(default_profile, threads, threads.values())), (model,))

    @cached_property
    def problem(self) -> Problem:
        """The costs of every placement that the devices which were asked would accept."""
        from trivium.tuner.costs import Costs

        known = self.profile.models[0]
        profiles = {each.device.id: each for each in self.profile.devices}
        settings = Settings(threads=self.profile.devices[0].threads)
        costs = Costs([each.device for each in profiles.values()], lambda d: profiles[d.id], settings, known)
        asked = {device: known.refusals[device] for device in profiles if device in known.refusals}
        choices = {
            name: list(dict.fromkeys([device.id, *(other for other in asked if name not in asked[other])]))
            for name, device in self.plan.placement.items()
        }
        return costs.problem(self.specialised, choices)

    @property
    def is_judged_by_goal(self) -> bool:
        is_narrow = any(map(computes_narrowly, self.plan.subgraphs))
        return self.tuning.accuracy is not None and (is_narrow or self.tuning.score is not None)

    def saved(self) -> SavedPlan:
        from trivium.partitioner.plan_file import SavedPlan

        specialised = self.specialised
        return SavedPlan.of(
            self.plan,
            fingerprint=fingerprint(specialised.source),
            shapes=specialised.sizes if specialised.fixed else None,
            values=specialised.values,
            rewrites=specialised.rewrites,
            tolerance=self.tuning.tolerance,
            accuracy=self.tuning.accuracy,
            origin=self.tuning.saved_as or self.tuning.origin.value,
        )


@dataclass(frozen=True, eq=False)
class TrustedPlan:
    """A plan that is compiled, and known to be right."""

    specialised: SpecialisedModel
    program: Program
    tuning: TuningReport
    pace: float = 0.0
    """As a replica, the seconds from one answer to the next when it is kept busy."""

    @property
    def plan(self) -> Plan:
        return self.program.plan

    @property
    def report(self) -> PlanReport:
        return PlanReport(self.specialised, self.plan, self.tuning)

    @cached_property
    def narrow_devices(self) -> frozenset[str]:
        """The ids of the devices on which it computes in 16 or 8 bits."""
        return frozenset(each.device.id for each in self.plan.subgraphs if computes_narrowly(each))

    @property
    def is_judged_by_goal(self) -> bool:
        return self.report.is_judged_by_goal

    def inputs(self, given: Sequence[Any]) -> Sequence[Any]:
        """Those of the model's inputs that the program still needs."""
        return given if (positions := self._positions) is None else [given[at] for at in positions]

    @cached_property
    def _positions(self) -> list[int] | None:
        names, needed = self.specialised.source.inputs, self.program.model.inputs
        return None if needed == names else [names.index(name) for name in needed]


@dataclass(frozen=True)
class Winners:
    """The best that a search has found: one plan or, for throughput, perhaps several replicas."""

    plans: tuple[TrustedPlan, ...]
    report: TuningReport


Events = Generator[Step | Winners, None, None]
"""Tuning as its caller sees it."""
