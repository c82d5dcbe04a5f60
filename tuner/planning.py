"""Gathers what is known about one form of a model, and searches for its best plan."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from trivium.graph.errors import UnsupportedError
from trivium.graph.fingerprint import fingerprint
from trivium.partitioner.plan import Plan
from trivium.profiles.estimate import default_profile, estimate
from trivium.profiles.machine import Machine
from trivium.profiles.measure import device_profile
from trivium.profiles.profile import DeviceProfile, ModelProfile, Profile
from trivium.providers.interface import Device, Settings, Store
from trivium.tuner.accuracy import HALF_TOLERANCE, MARGIN
from trivium.tuner.budget import Budget
from trivium.tuner.compiler import Compiler
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.costs import Costs
from trivium.tuner.evidence import Deployment, Entry, Evidence
from trivium.tuner.instance import Instance
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions
from trivium.tuner.race import OutsideLoad
from trivium.tuner.search import Search, cheapest
from trivium.tuner.support import Support
from trivium.tuner.verifier import Verifier

_TINY_SECONDS = 100e-6
"""A graph estimated to take less than this on the reference has nothing to gain elsewhere."""
_NOISY_LIFETIME = 3600.0
"""A plan tuned under outside load serves a restart, but not for good."""


@dataclass(frozen=True)
class Terms:
    """What holds for every plan of one model."""

    inventory: Inventory
    options: CompileOptions
    tolerance: float
    store: Store

    @property
    def settings(self) -> Settings:
        return Settings(threads=self.inventory.options.threads)


class Planning:
    def __init__(
        self,
        terms: Terms,
        instance: Instance,
        homes: Sequence[Device] = (),
        avoid: frozenset[str] = frozenset(),
        only: Sequence[Device] = (),
        thorough: bool = False,
    ) -> None:
        """`homes` hold the resident inputs and outputs. `avoid` has the ids of devices not to use.

        `only` names the devices of a plan that is already made, so that no others are looked for.
        A `thorough` search profiles every device, however little it promises.
        """
        self._terms, self._homes, self._thorough = terms, homes, thorough
        self.is_tiny = not thorough and is_tiny(terms, instance)
        given = terms.options.profile
        self._known = given and given.model(fingerprint(instance.source), instance.sizes)
        self.support = Support(list(dict.fromkeys(only))) if only else self._choose_devices(instance, avoid)
        devices = list(dict.fromkeys((*self.support.devices, *homes)))
        self.costs = Costs(devices, self._profile_of, terms.settings, self._known)
        self._instance = instance

    def instances(self) -> list[Instance]:
        """The model as it is and, if that differs, with operations in forms that more devices run."""
        engines = [device for device in self.support.devices if device.role != "last-resort"]
        # Forms that suit accelerators come first, since a cut costs most there.
        engines.sort(key=lambda device: device.kind == "cpu")
        return list(dict.fromkeys((self._instance, self.support.better_forms(self._instance, engines))))

    def estimate(self, anchor: Device | None = None) -> tuple[Instance, Plan]:
        """The plan that the costs known so far favour, with nothing compiled or checked."""
        return cheapest(self.instances(), self.support, self.costs, anchor)

    def search(
        self, compiler: Compiler, verifier: Verifier, budget: Budget, incumbent: Deployment | None = None
    ) -> tuple[Deployment, float]:
        """The best plan, which may be the incumbent, and for how many seconds to remember it."""
        terms = self._terms
        racing = budget.seconds > 0 and terms.options.profile is None and not self.is_tiny
        contest = Contest(self.support, self.costs, compiler, verifier, budget)
        lossy = terms.options.tolerance is not None
        exact = must_be_exact(terms, verifier) and not self._homes
        search = Search(
            contest, self.instances(), self._measure, lossy=lossy, thorough=self._thorough, exact=exact
        )
        # A race starts from the reference, which is sure to be right. A tiny graph just stays there.
        anchored = racing or exact or (self.is_tiny and terms.options.profile is None and not self._homes)
        anchor = terms.inventory.reference if anchored else None
        search.first(anchor if anchor in self.support.devices else None, timed=racing, trusting=self.is_tiny)
        if incumbent is not None and racing:
            self._enter(contest, incumbent)
        load = OutsideLoad()
        if racing:
            search.improve()
        if incumbent is not None:
            for candidate in contest.finalists:
                candidate.plain = candidate.program is incumbent.program
        winner = contest.final()
        lifetime = 0.0 if contest.disturbed else math.inf
        if racing and load.is_heavy():
            contest.notes.append("Other programs kept the CPU busy during tuning, so the timings are unsure.")
            lifetime = min(lifetime, _NOISY_LIFETIME)
        if incumbent is not None and winner.program is incumbent.program:
            return incumbent, lifetime
        program = contest.priced(winner)
        evidence = self.evidence(winner.instance, self._origin(racing))
        evidence.race, evidence.measured = contest.entries, winner.entry.measured
        evidence.cuts = winner.cuts
        evidence.notes += contest.notes
        if winner.entry.error is not None:
            describe_verification(evidence, verifier, winner.instance, winner.entry.error)
        elif self.is_tiny:
            evidence.verification = "it runs on the reference itself"
        return Deployment(winner.instance, program, evidence), lifetime

    def evidence(self, instance: Instance, origin: str) -> Evidence:
        terms, costs = self._terms, self.costs
        wishes = dict(self.support.choices(instance).reasons)
        refusals = self.support.asked(instance)
        devices = [d for d in costs.devices.values() if d.id in refusals or d in self._homes]
        given = terms.options.profile
        model = ModelProfile(
            fingerprint(instance.source),
            instance.sizes,
            {device: seconds for device, seconds in costs.measured.items() if device in refusals},
            refusals,
            tuple(region for region in costs.regions if region.device in refusals),
        )
        profiles = tuple(costs.profile(device.id) for device in devices or self.support.devices[:1])
        profile = Profile(Machine.current(), profiles, (model,))
        if given is not None:
            profile = dataclasses.replace(given, devices=profiles, models=(model,))
        notes = (
            [
                f"{reason} matches no device here."
                for reason, group in terms.inventory.preferences()
                if not group and reason.startswith("prefer")
            ]
            if terms.inventory.has_preference
            else []
        )
        if given is not None and self._known is None:
            notes.append("The profile has no timings of this model at these shapes: costs are estimates.")
        return Evidence(
            origin=origin, tolerance=terms.tolerance, wishes=wishes, notes=notes, profile=profile.dumps()
        )

    def _origin(self, racing: bool) -> str:
        if racing:
            return "measured on this machine"
        if self._terms.options.profile is not None:
            return profile_origin(self._terms.options.profile)
        return "too small to gain from tuning" if self.is_tiny else "estimated, with nothing measured"

    def _enter(self, contest: Contest, incumbent: Deployment) -> None:
        plan = incumbent.program.plan
        emulated = any(subgraph.device.emulated for subgraph in plan.subgraphs)
        entry = Entry("the plan for open shapes", "", len(plan.subgraphs), emulated, plan.predicted)
        entry.error = incumbent.evidence.error
        contest.enter(Candidate(incumbent.instance, incumbent.program, entry, plain=True))

    def _choose_devices(self, instance: Instance, avoid: frozenset[str]) -> Support:
        terms = self._terms
        inventory, known = terms.inventory, self._known and self._known.refusals

        def support(devices: Sequence[Device | None]) -> Support:
            usable = [d for d in devices if d is not None and inventory.allows(d) and d.id not in avoid]
            return Support(
                usable, inventory, terms.options.pin, terms.tolerance, known, failing_over=bool(avoid)
            )

        if self.is_tiny and stays_put(terms) and not self._homes:
            # This way a tiny graph never pays for importing the other engines.
            modest = support([inventory.reference, inventory.last_resort])
            if modest.devices and modest.covers(instance):
                return modest
        everything = support(inventory.allowed)
        if not everything.devices:
            raise UnsupportedError(f"every allowed device is out of use: {', '.join(sorted(avoid))}")
        return everything

    def _profile_of(self, device: Device) -> DeviceProfile:
        terms = self._terms
        for given in terms.options.profile.devices if terms.options.profile else ():
            if given.device.id == device.id:
                return dataclasses.replace(given, device=device, threads=terms.settings.threads)
        return device_profile(device, terms.settings.threads, terms.store, measure=False)

    def _measure(self, device: Device) -> DeviceProfile:
        return device_profile(device, self._terms.settings.threads, self._terms.store, measure=True)


def is_tiny(terms: Terms, instance: Instance) -> bool:
    typical = default_profile(Device("reference", "cpu", "", role="reference"), terms.settings.threads)
    return sum(estimate(instance.sized, typical).values()) < _TINY_SECONDS


def stays_put(terms: Terms) -> bool:
    """Whether the caller leaves a tiny graph on the reference."""
    inventory, options = terms.inventory, terms.options
    if options.pin or options.profile is not None or inventory.has_preference:
        return False
    return inventory.reference is not None and inventory.allows(inventory.reference)


def must_be_exact(terms: Terms, verifier: Verifier) -> bool:
    """One quantisation step is about 1e-2, and no number of samples shows that none will ever flip."""
    return verifier.quantises and terms.tolerance < HALF_TOLERANCE and stays_put(terms)


def runs_on_reference(terms: Terms, instance: Instance) -> bool:
    """Whether the reference alone may and can run it all, which takes no other engine to find out."""
    reference = terms.inventory.reference
    return stays_put(terms) and reference is not None and Support([reference]).covers(instance)


def profile_origin(profile: Profile) -> str:
    return f"planned from a {'made-up' if profile.made_up else 'saved'} profile, with nothing measured"


def describe_verification(evidence: Evidence, verifier: Verifier, instance: Instance, error: float) -> None:
    count = sum(instance.takes(feed) for feed in verifier.feeds)
    evidence.error = error
    evidence.verification = f"checked against the reference on {count} input{'s' * (count != 1)}"
    if not verifier.is_repeatable:
        evidence.verification += ", subgraph by subgraph, leaving out the random operations"
    if unchecked := sorted(verifier.unchecked):
        evidence.notes.append(f"No reference runs {', '.join(unchecked)}, so nothing checked the result.")
    if verifier.quantises and error > 0:
        evidence.notes.append(
            "The model quantises what it computes. This plan rounds a little differently from the reference, "
            "so on some inputs a value may land on the next step, and the error exceed the tolerance."
        )
    elif error > MARGIN * evidence.tolerance:
        evidence.notes.append(
            f"The error, {error:.1e}, is near the tolerance, and other inputs may exceed it. "
            "More samples= would show that."
        )
