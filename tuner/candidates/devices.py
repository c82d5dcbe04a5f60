"""Each device with all that it takes."""

from __future__ import annotations

from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers.interface import Device
from trivium.runtime.plans import devices_of
from trivium.tuner import names, policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.candidates.blame import blame_if_promising
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search


def each_device(search: Search) -> Proposals:
    planner, queue = search.planner, []
    for device in planner.engines:
        if device.precisions[0] == "f32" or planner.constraints.admits_half:
            specialised, plan = planner.cheapest(device)
            if device in devices_of(plan):
                queue.append((device, specialised, plan))
    queue.sort(key=lambda each: each[2].predicted)
    for device, specialised, plan in queue:
        if not search.finalists or not search.is_new(specialised, plan):
            continue
        label = names.by_placement(specialised, plan)
        candidate = Candidate(
            label, specialised, plan, Complexity.ONE_DEVICE, priority=Priority.ESSENTIAL, timed_if_wrong=True
        )
        if len(plan.subgraphs) > max(policy.MOST_PIECES, len(search.best.plan.subgraphs)):
            search.skip(candidate, Outcome.MOSTLY_REFUSED)
        elif candidate.trial.emulated and is_hopeless(search, plan.predicted):
            # Only stand-ins are judged by their estimates. A real device always gets its chance.
            search.skip(candidate, Outcome.HOPELESS)
        else:
            yield candidate
            yield from blame_if_promising(search, candidate)
            # A device that has just lost a region gets another go with the rest.
            tried = search.finalists and not search.is_new(specialised, plan)
            if tried and sum(each[0] == device for each in queue) < policy.MOST_SPLITS:
                queue.append((device, *planner.cheapest(device)))


def is_hopeless(search: Search, estimate: float) -> bool:
    return not search.planner.thorough and estimate > policy.HOPELESS * search.fastest


def timed_devices(search: Search) -> dict[Device, Candidate]:
    """For each working device, the first candidate that was timed with most of the model there."""
    found: dict[Device, Candidate] = {}
    for each in search.candidates:
        whole = each.complexity in (Complexity.REFERENCE, Complexity.ONE_DEVICE)
        if whole and each.plan.subgraphs and each.trial.measured is not None:
            found.setdefault(main_subgraph(each.plan).device, each)
    return {device: each for device, each in found.items() if device.id not in search.support.lost}


def main_subgraph(plan: Plan) -> Subgraph:
    return max(plan.subgraphs, key=lambda subgraph: len(subgraph.operations))
