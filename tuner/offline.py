"""Profiles a machine, and plans for it from that profile on any other."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trivium.graph.errors import DataError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.model import Model
from trivium.profiles.machine import Machine
from trivium.profiles.measure import measure_device
from trivium.profiles.profile import DeviceProfile, ModelProfile, Profile, RegionTiming, Winner
from trivium.providers.interface import Store
from trivium.runtime.specialised import Shapes, SpecialisedModel
from trivium.tuner.budget import Budget
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions, ContextOptions
from trivium.tuner.planner import Planner, profile_origin
from trivium.tuner.report import PlanReport, Winners
from trivium.tuner.samples import Feed
from trivium.tuner.support import Support
from trivium.tuner.tuner import Tuner
from trivium.tuner.tuning import Tuning
from trivium.tuner.workload import Constraints, Workload


def profile_machine(inventory: Inventory, budget: Budget) -> Profile:
    """Measure each allowed device afresh."""
    devices: list[DeviceProfile] = []
    for device in inventory.allowed:
        budget.announce(f"measuring {device.label}")
        devices.append(measure_device(device, inventory.options.threads))
    return Profile(Machine.current(), tuple(devices))


def profile_model(tuner: Tuner, feeds: Sequence[Feed], machine: Profile, budget: Budget) -> ModelProfile:
    """Time and verify the model on every device, at the first feed's shapes.

    An accuracy goal is judged on all feeds, so where their shapes differ, the profile is for any shapes.
    Where shapes depend on data, the race is between plans for any shapes, as it is in place.
    """
    tuner.check_samples(feeds)
    workload = Workload(feeds, True, chosen=True)
    specialised = tuner.specialise_for(workload)
    is_mixed = bool(tuner.constraints.goal) and not all(map(specialised.takes, feeds))
    if is_mixed or (specialised.fixed and not tuner.is_worth_fixing(specialised)):
        for_any = dataclasses.replace(workload, fixed=False)
        if _may_stay_open(tuner.constraints, general := tuner.specialise_for(for_any)):
            workload, specialised = for_any, general
    tuning = Tuning(tuner.constraints, workload, specialised, budget, thorough=True)
    for device in machine.devices:
        tuning.search.costs.replace_profile(device)
    *_, winners = budget.metered(tuning.events())
    assert isinstance(winners, Winners)
    (best,), profile = winners.plans, winners.plans[0].report.profile
    launches = {each.device.id: each.launch for each in profile.devices}
    regions = tuple(
        RegionTiming(x.device.id, x.settings, x.operations, max(0.0, x.predicted - launches[x.device.id]))
        for x in best.plan.subgraphs
    )
    report, goal = best.tuning, tuner.constraints.goal
    timed = profile.models[0]
    if is_mixed and not workload.fixed:
        timed = dataclasses.replace(timed, shapes={})
    if not regions or (report.score and goal and goal.function):  # A function cannot be saved.
        return timed
    winner = Winner(regions, report.tolerance, (report.score and report.accuracy) or {}, best.plan.overlap)
    return dataclasses.replace(timed, winner=winner)


def _may_stay_open(constraints: Constraints, general: SpecialisedModel) -> bool:
    allowed = constraints.inventory.allowed
    has_engine = any(device.takes_open_shapes and device.role != "last-resort" for device in allowed)
    return has_engine and not constraints.prefers_static_device and Support(allowed).covers(general)


def plan_from_profile(
    source: Model, context: ContextOptions, options: CompileOptions, store: Store, sizes: Shapes | None = None
) -> PlanReport:
    """Plan for the machine of `options.profile`, touching no device. The plan is verified when applied.

    Open dimensions take `sizes`, or else those at which the model was profiled, or else stay open. They
    also stay open if it was profiled for any shapes.
    """
    profile = options.profile
    assert profile is not None
    context = dataclasses.replace(context, threads=context.threads or profile.devices[0].threads)
    inventory = Inventory(context, [each.device for each in profile.devices])
    tuner = Tuner(source, inventory, options, store)
    identity = fingerprint(source)
    profiled = next((each.shapes for each in profile.models if each.fingerprint == identity), None)
    declared = {name: source.types[name].sizes for name in source.inputs if source.types[name].is_static}
    known = declared | dict(sizes or profiled or {})
    missing = [name for name in tuner.open_inputs if name not in known]
    if sizes and missing:
        raise DataError(f"input {missing[0]!r} has open dimensions and no shape was given for it. Give one.")
    timed = profile.model(identity, known)
    is_general = missing or tuner.shape_inputs or (timed is not None and not timed.shapes)
    planner = Planner(tuner.constraints, tuner.specialise(known, None if is_general else {}))
    specialised, plan = planner.cheapest()
    tuning = planner.report(specialised, profile_origin(profile))
    tuning.verification = "not verified until it is applied"
    usual = profile.machine.cores
    then, now = profile.devices[0].threads or usual, context.threads or usual
    if then != now:
        tuning.notes.append(f"The profile's times are for threads={then}, and the plan has threads={now}.")
    if missing:
        tuning.notes.append("The shapes are open, which rules out devices that need static ones.")
    return PlanReport(specialised, plan, tuning)
