"""What the tuner is asked for: the constraints on all plans of a model, and the workload of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from trivium.providers.interface import Device, Settings, Store
from trivium.runtime.compiler import Compiler
from trivium.runtime.specialised import SpecialisedModel
from trivium.runtime.state import Phase
from trivium.tuner import policy
from trivium.tuner.goal import AccuracyGoal
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions
from trivium.tuner.samples import Feed

if TYPE_CHECKING:
    from trivium.tuner.verify.verifier import Verifier


@dataclass(frozen=True)
class Workload:
    """What one plan is wanted for."""

    feeds: Sequence[Feed]
    """Inputs to time on (the first) and to check on."""
    fixed: bool
    """Whether the plan is for the first feed's shapes alone."""
    chosen: bool = False
    """Whether the caller chose the feeds as samples, so that even a cached plan must pass on them."""
    traffic: Sequence[Feed] = ()
    """Requests to keep in flight together, if throughput is wanted and not latency."""
    made_up: bool = False
    """Whether the feeds are noise, in whose place a first call's inputs could stand."""
    untuned: bool = False
    """Whether a first plan will do, to be tuned later: what the caller did not place is the reference's."""
    avoid: frozenset[str] = frozenset()
    """The ids of devices not to use."""
    input_homes: Mapping[str, Device] = field(default_factory=dict)
    """A device in whose memory an input lives, for each that is not on the host."""
    output_homes: Mapping[str, Device] = field(default_factory=dict)
    verifier: Verifier | None = None
    """For workloads with the same feeds to share, so that the reference runs once."""

    @classmethod
    def without_inputs(cls) -> Workload:
        """For any shapes, before any inputs are known. Enough to look a plan up, but not to make one."""
        return cls([{}], fixed=False)

    @property
    def samples(self) -> Sequence[Feed]:
        """The feeds that are not mere requests."""
        return [feed for feed in self.feeds if not any(feed is request for request in self.traffic)]

    def is_rivalled_by(self, in_use: SpecialisedModel) -> bool:
        """Whether the plan in use stays loaded whatever wins, because other requests need it."""
        return bool(self.traffic) or (self.fixed and not in_use.fixed)

    @property
    def homes(self) -> list[Device]:
        return list(dict.fromkeys((*self.input_homes.values(), *self.output_homes.values())))


@dataclass(frozen=True)
class Constraints:
    """What holds for every plan of one model."""

    inventory: Inventory
    options: CompileOptions
    tolerance: float
    store: Store
    counterexamples: list[Feed] = field(default_factory=list)
    """Requests that a plan got wrong. Every later plan is checked on them too."""
    phase: Phase | None = None
    """Set where the plans are for the steps of streams."""

    @property
    def settings(self) -> Settings:
        return Settings(threads=self.inventory.options.threads)

    @cached_property
    def goal(self) -> AccuracyGoal | None:
        return self.options.goal

    @property
    def admits_half(self) -> bool:
        """Whether a device that computes in 16 bits may be chosen unasked."""
        return self.goal is not None or self.tolerance >= policy.LEAST_HALF_TOLERANCE

    @property
    def may_measure(self) -> bool:
        """Whether the caller allows anything to be timed."""
        options = self.options
        return options.budget > 0 and options.plan is None and options.profile is None

    @cached_property
    def starts_on_reference(self) -> bool:
        """Whether the reference is allowed, and the caller has placed nothing."""
        inventory, options = self.inventory, self.options
        if options.pin or options.profile is not None or inventory.has_preference:
            return False
        return inventory.reference is not None and inventory.allows(inventory.reference)

    @cached_property
    def prefers_static_device(self) -> bool:
        """Whether the caller favours a device that takes only static shapes."""
        tiers = self.inventory.preferences() if self.inventory.has_preference else []
        return self.options.plan is None and any(not d.takes_open_shapes for _, tier in tiers for d in tier)

    @property
    def wants_fixed_shapes(self) -> bool:
        """Whether the caller favours a device that takes no others, or a profile that was timed at some."""
        profile = self.options.profile
        return self.prefers_static_device or (profile is not None and all(x.shapes for x in profile.models))

    def is_tiny(self, specialised: SpecialisedModel) -> bool:
        from trivium.profiles.estimate import default_profile, estimate

        typical = default_profile(Device("reference", "cpu", "", role="reference"), self.settings.threads)
        return sum(estimate(specialised.sized, typical).values()) < policy.TINY_SECONDS

    def lacks_samples(self, workload: Workload) -> bool:
        """Whether it has too few real inputs to look for the plans that an accuracy goal allows."""
        return self.goal is not None and not workload.traffic and len(workload.samples) < policy.LEAST_SAMPLES

    def gains_nothing(self, specialised: SpecialisedModel) -> bool:
        """Whether it just stays on the reference, with no other engine imported."""
        # In this order, since finding the reference imports its engine.
        return self.is_tiny(specialised) and self.starts_on_reference

    def compiler(self, homes: Sequence[Device] = ()) -> Compiler:
        return Compiler(self.store, homes, self.phase)
