"""Turns a saved plan back into a plan for this model on this machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trivium.graph.errors import DataError, DeviceError
from trivium.graph.fingerprint import fingerprint
from trivium.graph.model import Model
from trivium.partitioner.plan import Plan
from trivium.partitioner.plan_file import SavedPlan
from trivium.providers.interface import Device
from trivium.runtime.plans import arrange, skeleton
from trivium.runtime.specialised import SpecialisedModel, needed_for
from trivium.tuner import policy
from trivium.tuner.goal import AccuracyGoal
from trivium.tuner.inventory import Inventory, matches
from trivium.tuner.support import Support
from trivium.tuner.verify.ranges import is_narrow_on


def check_model(saved: SavedPlan, source: Model) -> None:
    if saved.fingerprint != (actual := fingerprint(source)):
        raise DataError(
            f"the plan was made for another model: its fingerprint is {saved.fingerprint}, and this model's "
            f"is {actual}. The structure or the weights differ; run `trivium tune` on this one."
        )


def restore(
    saved: SavedPlan,
    specialised: SpecialisedModel,
    inventory: Inventory,
    homes: Sequence[Device] = (),
    present: Sequence[Device] = (),
) -> tuple[SpecialisedModel, Plan]:
    """Boundaries and transfers are derived afresh, so that a plan edited by hand stays consistent.

    `present` are devices known to be here and allowed, which need not be looked for.
    """
    specialised = specialised.rewritten(saved.rewrites)
    known = {device.id: device for device in present}
    devices = {s.device: known.get(s.device) or _find(s.device, inventory) for s in saved.subgraphs}
    groups = [(devices[each.device], each.settings, each.operations) for each in saved.subgraphs]
    listed = {name for _, _, names in groups for name in names}
    if not listed <= specialised.model.by_name.keys():
        source = specialised.source
        if listed == needed_for(source, source.outputs).by_name.keys():
            specialised = specialised.unfolded()
    free = dict.fromkeys(devices, 0.0)
    everywhere = dict.fromkeys(specialised.model.by_name, free)
    plan = arrange(
        skeleton(specialised, list(dict.fromkeys((*homes, *devices.values()))), everywhere), groups
    )
    predicted = {frozenset(each.operations): each.predicted for each in saved.subgraphs}
    subgraphs = tuple(
        dataclasses.replace(s, predicted=predicted[frozenset(s.operations)]) for s in plan.subgraphs
    )
    return specialised, dataclasses.replace(plan, subgraphs=subgraphs, overlap=saved.overlap)


def check_support(specialised: SpecialisedModel, plan: Plan, support: Support) -> None:
    for subgraph in plan.subgraphs:
        device, precision = subgraph.device, subgraph.settings.precision
        if precision not in (None, *device.precisions):
            raise DataError(
                f"the plan sets precision {precision!r} for {device.label}, which has only "
                f"{', '.join(device.precisions)}. Edit the plan, or tune from this machine's profile."
            )
        refusals = support.refusals(specialised, device)
        refused = [
            name
            for name in subgraph.operations
            if name in refusals and support.is_firm(specialised, device, name, refusals[name])
        ]
        if refused:
            raise DataError(
                f"the plan puts {refused[0]!r} on {device.label}, which refuses it: {refusals[refused[0]]}. "
                "Move it to another subgraph, or tune from this machine's profile."
            )


def changes(saved: SavedPlan, plan: Plan) -> list[str]:
    """How the devices here differ from those that the plan was made for."""
    then = {device.id: device for device in saved.devices}
    return [
        f"The plan was made for {now.id} with {field.replace('_', ' ')} {old!r}; here it is {new!r}."
        for now in dict.fromkeys(subgraph.device for subgraph in plan.subgraphs)
        for field in ("name", "driver", "engine_version")
        if now.id in then and (old := getattr(then[now.id], field)) != (new := getattr(now, field))
    ]


def _find(device_id: str, inventory: Inventory) -> Device:
    device = inventory.find(device_id)
    if device is None and (meant := [each.id for each in inventory.allowed if matches(device_id, each)]):
        raise DataError(
            f"the plan gives a subgraph's field 'device' as {device_id!r}, which is not one device's id. "
            f"Write {' or '.join(map(repr, meant))}."
        )
    if device is None or not inventory.allows(device):
        raise DeviceError(inventory.absence(f"the plan needs {device_id!r}, which", [device_id]))
    return device


def check_goal(plan: SavedPlan, goal: AccuracyGoal, source: Model) -> None:
    """For a caller with no samples to show that the plan meets their goal."""
    plans, devices = [plan, *(bucket.plan for bucket in plan.buckets)], {x.id: x for x in plan.devices}
    is_narrow = any(is_narrow_on(devices.get(x.device), x.settings) for each in plans for x in each.subgraphs)
    is_implied = bool(plan.accuracy) and goal.is_implied_by(AccuracyGoal.parse(plan.accuracy), source.outputs)
    if is_narrow and goal.function is None and not is_implied:
        raise DataError(
            "the plan uses fewer than 32 bits, and was not tuned to this accuracy goal or a stricter one. "
            f"Pass at least {policy.LEAST_SAMPLES} samples= to check it on, or leave accuracy out."
        )
