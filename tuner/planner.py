"""What is known of a specialised model's devices and costs, and the plans that follow from it."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.fingerprint import fingerprint
from trivium.partitioner.check import check_plan
from trivium.partitioner.memory import overflows
from trivium.partitioner.plan import Plan
from trivium.profiles.estimate import default_profile
from trivium.profiles.machine import Machine
from trivium.profiles.measure import device_profile
from trivium.profiles.profile import DeviceProfile, ModelProfile, Profile
from trivium.providers.interface import Device
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import policy
from trivium.tuner.costs import Costs
from trivium.tuner.reasons import Origin
from trivium.tuner.report import TuningReport
from trivium.tuner.support import Support
from trivium.tuner.workload import Constraints

logger = logging.getLogger(__name__)


class Planner:
    """It compiles nothing. A search teaches its `support` what fails, and its `costs` what things take."""

    def __init__(
        self,
        constraints: Constraints,
        specialised: SpecialisedModel,
        homes: Sequence[Device] = (),
        avoid: frozenset[str] = frozenset(),
        *,
        only: Sequence[Device] = (),
        known: ModelProfile | None = None,
        thorough: bool = False,
    ) -> None:
        """`homes` hold the resident inputs and outputs. `avoid` has the ids of devices not to use.

        `only` names the devices of a plan that is already made, so that no others are looked for.
        `known` is what an earlier search found. With `thorough`, no device is passed over as unpromising.
        """
        self.constraints, self.specialised = constraints, specialised
        self.homes, self.avoid, self.thorough = homes, avoid, thorough
        self.is_tiny = not thorough and constraints.is_tiny(specialised)
        given = constraints.options.profile
        self._known = given.model(fingerprint(specialised.source), specialised.sizes) if given else known
        self.support = Support(list(dict.fromkeys(only))) if only else self._choose_devices()
        devices = list(dict.fromkeys((*self.support.devices, *homes)))
        self.costs = Costs(devices, self._profile_of, constraints.settings, self._known, constraints.phase)
        self._forms: list[SpecialisedModel] = []

    @property
    def engines(self) -> list[Device]:
        """The devices that are worth planning for: all that work, but the last resort."""
        support = self.support
        return [d for d in support.devices if d.role != "last-resort" and d.id not in support.lost]

    @property
    def forms(self) -> list[SpecialisedModel]:
        """The model as it is and, if that differs, with operations rewritten so that more devices run it."""
        if not self._forms:
            # Forms that suit accelerators come first, since a cut costs most there.
            engines = sorted(self.engines, key=lambda device: device.kind == "cpu")
            rewritten = self.support.better_forms(self.specialised, engines)
            self._forms = list(dict.fromkeys((self.specialised, rewritten)))
        return self._forms

    def keep_to(self, form: SpecialisedModel) -> None:
        self._forms = [form]

    def cheapest(self, anchor: Device | None = None) -> tuple[SpecialisedModel, Plan]:
        """The plan that the costs known so far favour, with all that it takes on `anchor`.

        Over the model's forms, the fewest operations out of place count first, and then the lowest cost.
        """
        if anchor is None and (winner := self._profiled_winner()):
            return winner
        options, failure = [], None
        for rank, form in enumerate(self._forms_in_turn()):
            try:
                choices = self.support.choices(form)
                plan = self.costs.cheapest(form, choices, anchor)
            except UnsupportedError as error:
                failure = failure or error
                continue
            strays = [
                name
                for name, device in plan.placement.items()
                if name not in choices.wishes and (choices.wishes or anchor not in (None, device))
            ]
            # A rewritten form must earn its place.
            options.append(
                (
                    (bool(choices.unhonoured), len(strays)),
                    plan.predicted * (1 + policy.SPLIT_GAIN * rank),
                    rank,
                    form,
                    plan,
                )
            )
            if not choices.unhonoured and choices.wishes.keys() >= plan.placement.keys():
                break  # All is where the caller wants it, so no other form need be worked out.
        if not options:
            assert failure is not None
            raise failure
        return min(options)[3:]

    def measure(self, device: Device) -> None:
        """Replace the device's assumed speeds with measured ones."""
        threads, store = self.constraints.settings.threads, self.constraints.store
        self.costs.replace_profile(device_profile(device, threads, store, measure=True))

    def report(self, specialised: SpecialisedModel, origin: Origin) -> TuningReport:
        """The wishes, refusals and costs behind a plan for this form."""
        inventory, given = self.constraints.inventory, self.constraints.options.profile
        choices = self.support.choices(specialised)
        wishes, notes = dict(choices.wishes), []
        if choices.unhonoured:
            notes.append(f"prefer={inventory.options.prefer!r} is set aside: {choices.unhonoured}.")
        if given is not None and self._known is None:
            notes.append("The profile has no timings of this model at these shapes: costs are estimates.")
        return TuningReport(
            origin=origin,
            tolerance=self.constraints.tolerance,
            accuracy=self.constraints.goal and self.constraints.goal.spec,
            wishes=wishes,
            unhonoured=choices.unhonoured,
            faults={device: list(names) for device, names in self.support.faults.items()}
            | {device: list(specialised.model.by_name) for device in self.support.lost},
            notes=notes,
            profile=self._profile(specialised).dumps(),
        )

    def _forms_in_turn(self) -> Iterator[SpecialisedModel]:
        yield self._forms[0] if self._forms else self.specialised
        yield from self.forms[1:]

    def _profiled_winner(self) -> tuple[SpecialisedModel, Plan] | None:
        """The plan that won when the profile was made, if all that the caller asks now allows it."""
        constraints, winner = self.constraints, self._known and self._known.winner
        given, goal = constraints.options.profile, constraints.goal
        if not (given and winner) or self.homes or given.devices[0].threads != constraints.settings.threads:
            return None
        is_lowered = any(each.settings.precision for each in winner.regions) and not winner.accuracy
        if winner.tolerance > constraints.tolerance or (is_lowered and constraints.options.tolerance is None):
            return None
        if winner.accuracy and (goal is None or goal.spec != winner.accuracy):
            return None
        placed = {name: each.device for each in winner.regions for name in each.operations}
        for form in (x for x in self._forms_of_winners() if x.model.by_name.keys() == placed.keys()):
            try:
                choices = self.support.choices(form).favoured
                if not all(device in choices[name] for name, device in placed.items()):
                    continue
                groups = [(self.costs.devices[x.device], x.settings, x.operations) for x in winner.regions]
                plan = dataclasses.replace(self.costs.price(form, groups), overlap=winner.overlap)
                check_plan(problem := self.costs.problem(form, choices), plan)
            except (DataError, UnsupportedError) as error:
                logger.info("the profile's own plan does not fit here: %s", error)
                return None
            # It won as a plain request, with no cache to keep or to move.
            moves = (self.costs.moves(form, x.device.id).keys() & x.operations for x in plan.subgraphs)
            return None if any(moves) or overflows(problem, plan.subgraphs) else (form, plan)
        return None

    def _forms_of_winners(self) -> Iterator[SpecialisedModel]:
        """A winner may have left the shapes open or, where folding changes the answer, folded nothing."""
        yield from self.forms
        if self.specialised.fixed:
            yield self.specialised.opened()
        yield self.specialised.unfolded()

    def _profile(self, specialised: SpecialisedModel) -> Profile:
        costs, refusals = self.costs, self.support.asked(specialised)
        devices = [d for d in costs.devices.values() if d.id in refusals or d in self.homes]
        model = ModelProfile(
            fingerprint(specialised.source),
            specialised.sizes,
            {device: seconds for device, seconds in costs.measured.items() if device in refusals},
            refusals,
            tuple(x for x in costs.regions if x.device in refusals and x.settings.quantisation is None),
        )
        profiles = tuple(costs.profile(device.id) for device in devices or self.support.devices[:1])
        if (given := self.constraints.options.profile) is not None:
            return dataclasses.replace(given, devices=profiles, models=(model,))
        return Profile(Machine.current(), profiles, (model,))

    def _choose_devices(self) -> Support:
        constraints, avoid = self.constraints, self.avoid
        inventory, known = constraints.inventory, self._known and self._known.refusals

        def support(devices: Sequence[Device | None]) -> Support:
            usable = [d for d in devices if d is not None and inventory.allows(d) and d.id not in avoid]
            pin, tolerance = constraints.options.pin, policy.HALF_TOLERANCE * constraints.admits_half
            return Support(usable, inventory, pin, tolerance, known, failing_over=bool(avoid))

        if self.is_tiny and constraints.starts_on_reference and not self.homes:
            # This way a tiny graph never pays for importing the other engines.
            modest = support([inventory.reference, inventory.last_resort])
            if modest.devices and modest.covers(self.specialised):
                return modest
        everything = support(inventory.allowed)
        if not everything.devices:
            raise UnsupportedError(f"every allowed device is out of use: {', '.join(sorted(avoid))}")
        return everything

    def _profile_of(self, device: Device) -> DeviceProfile:
        profile, threads = self.constraints.options.profile, self.constraints.settings.threads
        for given in profile.devices if profile else ():
            if given.device.id == device.id:
                # An earlier release, or an older engine, may have kept this device's tensors on the host.
                copies = given if given.device.space == device.space else default_profile(device, threads)
                return dataclasses.replace(
                    given, device=device, threads=threads, upload=copies.upload, download=copies.download
                )
        return device_profile(device, threads, self.constraints.store, measure=False)


def profile_origin(profile: Profile) -> Origin:
    return Origin.MADE_UP_PROFILE if profile.made_up else Origin.PROFILE
