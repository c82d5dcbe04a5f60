"""The partitioner's plans: the cheapest split between devices, and branches that run at the same time."""

from __future__ import annotations

import dataclasses
import logging

from trivium.graph.errors import DataError, UnsupportedError
from trivium.partitioner.overlap.search import partition_for_overlap
from trivium.partitioner.plan import Plan
from trivium.profiles.measure import SECONDS_PER_DEVICE
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.runtime.compiler import piece_of
from trivium.runtime.plans import groups_of
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import names, policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.budget import Step, Steps
from trivium.tuner.candidate import Candidate
from trivium.tuner.candidates.blame import blame_if_promising
from trivium.tuner.candidates.devices import is_hopeless, timed_devices
from trivium.tuner.search import Proposals, Search

logger = logging.getLogger(__name__)

_CPU_PROFILE_SECONDS = 2.0


def operation_times(search: Search) -> Proposals:
    """No candidates, but the costs that the partitioner needs."""
    for device in _worth_mixing(search):
        start = search.budget.spent
        if search.spare > 0:
            yield from _profile(search, device)
        if search.planner.thorough:
            # This leaves a profile's race as much time as one in place has, so that both find the same plan.
            search.budget.extend(search.budget.spent - start)


def cheapest(search: Search) -> Proposals:
    """Each split's subgraphs are timed, and the partitioner is asked again."""
    if not _worth_mixing(search):
        return
    for _ in range(policy.MOST_SPLITS):
        if search.spare == 0 or not search.finalists:
            return
        specialised, plan = search.planner.cheapest()
        if plan.predicted > (1 - policy.SPLIT_GAIN) * search.fastest or not search.is_new(specialised, plan):
            return
        yield from _propose(search, names.by_placement(specialised, plan), specialised, plan)


def overlapped(search: Search) -> Proposals:
    base, costs = search.base, search.costs
    if base is None or len({device.hardware for device in search.planner.engines}) < 2 or search.spare == 0:
        return
    specialised = base.specialised
    plan = partition_for_overlap(costs.problem(specialised, search.support.choices(specialised).favoured))
    if plan is not None:
        groups = [(device, costs.settings, operations) for device, _, operations in groups_of(plan)]
        plan = dataclasses.replace(costs.price(specialised, groups), overlap=True)
        yield from _propose(search, f"{names.by_placement(specialised, plan)}, overlapped", specialised, plan)


def _propose(search: Search, label: str, specialised: SpecialisedModel, plan: Plan) -> Proposals:
    complexity = Complexity.SPLIT if len(plan.subgraphs) > 1 else Complexity.ONE_DEVICE
    yield (candidate := Candidate(label, specialised, plan, complexity, timed_if_wrong=True))
    yield from blame_if_promising(search, candidate)


def _worth_mixing(search: Search) -> list[Device]:
    """The devices with a real choice of operations, and not far too slow for any of them to matter.

    There are at least two, or else none.
    """
    specialised = search.planner.cheapest()[0]
    favoured = search.support.choices(specialised).favoured
    free = [name for name, devices in favoured.items() if len(devices) > 1]
    devices = []
    for device in search.planner.engines:
        costs = search.costs.operations(specialised, device.id)
        own = [costs[name] for name in free if device.id in favoured[name]]
        if own and not is_hopeless(search, sum(own)):
            devices.append(device)
    return devices if len(devices) > 1 else []


def _profile(search: Search, device: Device) -> Steps[None]:
    """Learn where the device spends its time: from its own timers, or else from its throughputs."""
    activity, timed = f"profiling {device.label}", timed_devices(search).get(device)
    whole = timed is not None and len(timed.plan.subgraphs) == 1
    seconds = _CPU_PROFILE_SECONDS if device.kind == "cpu" else SECONDS_PER_DEVICE
    # Both compile as they go, so neither step may hold requests back.
    if search.spare > seconds and not device.emulated and (device.kind != "cpu" or not whole):
        yield Step(activity, seconds)
        search.planner.measure(device)
    if timed is None or not whole or search.obstacle(timed.specialised, [device]):
        return
    specialised, subgraph, feed = timed.specialised, timed.plan.subgraphs[0], search.verifier.feeds[0]
    yield Step(activity, search.compile_seconds(specialised, [device]) + 8 * timed.seconds)
    total = search.costs.price(specialised, groups_of(timed.plan)).subgraphs[0].predicted
    piece = piece_of(specialised.model, subgraph)
    try:
        timers = registry.provider_of(device).time_operations(
            device, piece, subgraph.settings, [feed[name] for name in piece.inputs]
        )
    except (UnsupportedError, DataError) as error:
        logger.info("%s gave no timers: %s", device.label, error)
        return
    search.costs.learn(specialised, subgraph, total, timers or {})
