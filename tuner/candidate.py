"""A plan that a search may try, and what is learnt by trying it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto

from trivium.partitioner.plan import Plan
from trivium.providers.interface import Device
from trivium.runtime.plans import devices_of, groups_of
from trivium.runtime.program import Program
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner.acceptance import Complexity
from trivium.tuner.reasons import Outcome
from trivium.tuner.report import Trial, TrustedPlan
from trivium.tuner.verify.difference import Difference
from trivium.tuner.verify.verdict import Goal


class Priority(Enum):
    """Which part of the budget a candidate may use."""

    REQUIRED = auto()
    """Any time at all, since there must be one plan."""
    ESSENTIAL = auto()
    """Also the time that is kept back for the final, and for later searches."""
    SPARE = auto()


@dataclass(eq=False)
class Candidate:
    # What its proposer says.
    label: str
    """Says how it differs from the other candidates."""
    specialised: SpecialisedModel
    plan: Plan
    complexity: Complexity
    _: KW_ONLY
    priority: Priority = Priority.SPARE
    lossy: bool = False
    """Whether it gets its speed from other arithmetic, so that its error must leave a margin."""
    goal: Goal | None = None
    """The accuracy that it must have, if not the search's."""
    timed_if_wrong: bool = False
    """Whether its proposer wants its time even if it cannot be used."""
    may_win: bool = True
    replicas: tuple[Candidate, ...] = ()
    """Earlier candidates to run side by side. `plan` is then the first one's."""
    cuts: dict[str, str] = field(default_factory=dict)
    """As in `TuningReport`."""

    # What the search finds.
    program: Program | None = None
    """Dropped as soon as the candidate cannot win, since it holds the weights."""
    verified: bool = False
    difference: Difference = field(default_factory=Difference)
    trial: Trial = field(init=False)

    def __post_init__(self) -> None:
        subgraphs = sum(len(each.plan.subgraphs) for each in self.members)
        emulated = any(device.emulated for device in self.devices)
        self.trial = Trial(self.label, subgraphs=subgraphs, emulated=emulated)

    @classmethod
    def in_use(cls, label: str, trusted: TrustedPlan) -> Candidate:
        """A plan that was verified before, and that stays loaded whether or not it wins."""
        candidate = cls(
            label, trusted.specialised, trusted.plan, Complexity.IN_USE, priority=Priority.REQUIRED
        )
        candidate.program, candidate.verified, candidate.trial.error = (
            trusted.program,
            True,
            trusted.tuning.error,
        )
        candidate.trial.score, candidate.trial.by_goal = trusted.tuning.score, trusted.is_judged_by_goal
        return candidate

    @property
    def is_in_use(self) -> bool:
        return self.complexity is Complexity.IN_USE

    @property
    def members(self) -> tuple[Candidate, ...]:
        """The single plans that it runs."""
        return self.replicas or (self,)

    @property
    def devices(self) -> set[Device]:
        return {device for each in self.members for device in devices_of(each.plan)}

    @property
    def key(self) -> Hashable:
        return tuple(plan_key(each.specialised, each.plan) for each in self.members)

    @property
    def seconds(self) -> float:
        """Its time on a scale that all candidates share, whatever the machine's load when each was timed."""
        return math.inf if self.trial.measured is None else self.trial.measured

    @property
    def error(self) -> float:
        """Infinite if it differs in more than rounding, or never ran."""
        if self.trial.error is None:
            return 0.0 if self.is_usable else math.inf
        return self.trial.error

    @property
    def is_loaded(self) -> bool:
        return all(member.program for member in self.members)

    @property
    def is_usable(self) -> bool:
        """Whether it ran, and is right."""
        return self.trial.outcome in (Outcome.WON, Outcome.SLOWER, Outcome.TIED, Outcome.TOO_LITTLE_FASTER)

    def conclude(self, outcome: Outcome, detail: object = "") -> None:
        self.trial.outcome, self.trial.detail = outcome, str(detail)


def plan_key(specialised: SpecialisedModel, plan: Plan) -> Hashable:
    """Equal for plans that compile to the same program."""
    form = specialised.fixed, specialised.folded, tuple(specialised.rewrites.items())
    return form, plan.overlap, tuple(groups_of(plan))
