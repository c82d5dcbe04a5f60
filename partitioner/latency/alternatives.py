"""What each operation would have cost on the devices that it did not get."""

from __future__ import annotations

import math

from trivium.partitioner.latency.moves import Mover
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Problem
from trivium.partitioner.units import Units


def alternatives(problem: Problem, plan: Plan) -> dict[str, dict[str, float]]:
    """For each operation and each other device that supports it, the change in the plan's
    seconds if that operation alone moved there. Negative means cheaper. Memory is not considered.

    The other subgraphs keep their order: the operation joins one of the device's if it can, and otherwise
    gets its own, which may split the one it leaves. Operations tied by an uncuttable tensor move together.
    """
    units = Units(problem)
    mover = Mover(units, units.layout_of(plan))
    devices = mover.devices
    result: dict[str, dict[str, float]] = {}
    for unit, current in enumerate(mover.placement):
        own = mover.subgraph[unit]
        low, high = mover.window(unit)
        alone = mover.sizes[own] == 1
        changes: dict[str, float] = {}
        for device, cost in enumerate(units.costs[unit]):
            if device == current or cost == math.inf:
                continue
            target = mover.host(unit, device, low, high)
            joined = () if target is None else (target,)
            launches = -units.launch[current] if alone else 0.0
            if target is None:
                launches += units.launch[device] + (units.launch[current] if low == high else 0.0)
            elif alone and 0 < own < len(devices) - 1 and devices[own - 1] == devices[own + 1]:
                launches -= units.launch[devices[own - 1]]
                joined = (own - 1, own + 1) if target in (own - 1, own + 1) else joined
            changes[units.ids[device]] = launches + mover.change(unit, device, joined)
        for task in units.tasks[unit]:
            result[task.name] = dict(changes)
    return result
