"""Builds plans whose subgraphs are already decided, and reads what a plan asks of the hardware."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trivium.partitioner.assemble import from_groups
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Link, Problem, Task
from trivium.profiles.machine import Machine
from trivium.providers.interface import HOST, Device, Settings
from trivium.runtime.program import MOST_FRAMES
from trivium.runtime.specialised import SpecialisedModel

Group = tuple[Device, Settings, Sequence[str]]
"""Operations to run as one subgraph."""

HOST_HARDWARE = "cpu"
_BRIEF_SECONDS = 0.002
"""Between requests this brief, a core would idle for a part of its time that counts."""


def skeleton(
    specialised: SpecialisedModel, devices: Sequence[Device], costs: Mapping[str, Mapping[str, float]]
) -> Problem:
    """The problem with these costs by operation and device, and with free launches and copies."""
    model, residence = specialised.model, specialised.residence
    constants = model.constants
    tasks = tuple(
        Task(
            operation.name,
            tuple(name for name in operation.reads if name not in constants),
            operation.writes,
            costs[operation.name],
            tuple(name for name in operation.reads if name in constants),
        )
        for operation in model.operations
    )
    used = {device for each in costs.values() for device in each}
    devices = [device for device in devices if device.id in used or device.space in residence.spaces]
    spaces = {device.space for device in devices} - {HOST}
    # Working out open sizes takes a pass over the model, and they matter only to copies.
    sized = specialised.sized.types if spaces else {}
    free = Link(0.0, float("inf"))
    return Problem(
        tasks=tasks,
        devices=tuple(devices),
        nbytes={name: sized.get(name, type).nbytes for name, type in model.types.items()},
        inputs=dict.fromkeys(model.inputs, HOST) | dict(residence.inputs),
        outputs=dict.fromkeys(model.outputs, HOST) | dict(residence.outputs),
        launch={device.id: 0.0 for device in devices},
        links={pair: free for space in spaces for pair in ((HOST, space), (space, HOST))},
        uncuttable=specialised.uncuttable,
        state={each: sized.get(each.input, model.types[each.input]).nbytes for each in specialised.movable},
    )


def arrange(problem: Problem, groups: Sequence[Group]) -> Plan:
    """The plan with exactly these subgraphs."""
    return from_groups(problem, [(device.id, names, settings) for device, settings, names in groups])


def groups_of(plan: Plan) -> list[Group]:
    return [(subgraph.device, subgraph.settings, subgraph.operations) for subgraph in plan.subgraphs]


def unpriced(specialised: SpecialisedModel, groups: Sequence[Group], homes: Sequence[Device] = ()) -> Plan:
    """The plan with exactly these subgraphs, and no predicted times."""
    free = {name: {device.id: 0.0} for device, _, names in groups for name in names}
    devices = list(dict.fromkeys((*(device for device, _, _ in groups), *homes)))
    return arrange(skeleton(specialised, devices, free), groups)


def devices_of(plan: Plan) -> set[Device]:
    return {subgraph.device for subgraph in plan.subgraphs}


def hardware_shares(plan: Plan) -> dict[str, float]:
    """How long the plan occupies each piece of hardware, relative to the busiest, which is first."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for subgraph in plan.subgraphs:
        seconds[subgraph.device.hardware] += subgraph.predicted or 1e-9
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {name: seconds[name] / seconds[ranked[0]] for name in ranked} or {HOST_HARDWARE: 1.0}


def streams(plan: Plan) -> int:
    """How many requests it computes side by side with none slowing another."""
    return max((subgraph.settings.concurrency for subgraph in plan.subgraphs), default=1)


def width(plan: Plan) -> int:
    """How many requests to run at once: what the hardware can take, and one more if it would else wait."""
    settings = [each.settings for each in plan.subgraphs if each.device.hardware == HOST_HARDWARE]
    cores = Machine.current().cores
    on_cpu = max((max(s.concurrency, cores // (s.threads or cores)) for s in settings), default=1)
    if all(each.device.kind == "cpu" for each in plan.subgraphs):
        # With a request on every core, one more would share a core and its caches with another.
        return on_cpu + (on_cpu == 1 or plan.predicted < _BRIEF_SECONDS)
    return min(len(hardware_shares(plan)) + on_cpu, MOST_FRAMES)
