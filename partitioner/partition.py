"""Finds the plan with the least compute + launches + copies."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.partitioner.assemble import from_groups
from trivium.partitioner.grouping import group
from trivium.partitioner.memory import Ledger, Memory
from trivium.partitioner.moves import polish
from trivium.partitioner.ordering import depth_first, sort_by
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Problem
from trivium.partitioner.sweep import Strategy, sweep
from trivium.partitioner.units import Layout, Units
from trivium.partitioner.wording import some

_EFFORT = 4000
"""Units swept in all. It stands in for a clock, so that the same problem always gets the same plan."""
_MOST_ROUNDS = 16
_LAUNCH_SHARES = (1.0, 0.3, 1.0, 0.0, 1.0, 0.6)
_PRICE_FACTORS = (0.97, 1.3, 0.6, 2.0, 0.0)


def partition(problem: Problem) -> Plan:
    """A plan that fits in memory and costs no more than priority order or any one device, where those fit.

    Raises `UnsupportedError`, naming the operations, if there is no plan.
    """
    units = Units(problem)
    return from_groups(problem, units.groups(best_layout(units, Memory(units))))


def best_layout(units: Units, memory: Memory) -> Layout:
    choices = _choices(units)
    search = _Search(units, memory)
    for placement in _plain_placements(units, memory, choices):
        search.offer(placement)
    if search.cost == math.inf:
        search.offer(memory.pack(choices))
    if any(len(devices) > 1 for devices in choices):
        search.improve()
    return search.layout


def _choices(units: Units) -> list[tuple[int, ...]]:
    choices = [tuple(device for device, cost in enumerate(costs) if cost < math.inf) for costs in units.costs]
    stranded = [unit for unit, devices in enumerate(choices) if not devices]
    if not stranded:
        return choices
    tasks = (task for unit in stranded for task in units.tasks[unit])
    if names := [task.name for task in tasks if not any(device in task.costs for device in units.ids)]:
        raise UnsupportedError(
            f"none of the allowed devices ({', '.join(units.ids)}) can run {some(names)}. "
            "Allow another device, or remove a pin."
        )
    raise UnsupportedError(
        f"a tensor of unknown type ties {some(units.names(stranded[:1]))} together, and no one device can "
        "run them all. Allow another device, remove a pin, or declare the tensor's type in the model."
    )


def _plain_placements(units: Units, memory: Memory, choices: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Each device with all that it can run, and the rest in priority order."""
    for device in range(len(units.ids)):
        yield [device if device in devices else devices[0] for devices in choices]
    if memory.pools:
        ledger = Ledger(memory)
        yield [
            next((device for device in devices if ledger.add(unit, device)), devices[0])
            for unit, devices in enumerate(choices)
        ]


class _Search:
    """The best layout so far, and the ways to a better one."""

    def __init__(self, units: Units, memory: Memory) -> None:
        self.units, self.memory = units, memory
        self.layout = Layout([], [])
        self.cost = math.inf
        self._random = random.Random(0)
        self._most_saved = sum(change for change in units.timings.changes if change < 0)

    def offer(self, placement: Sequence[int]) -> None:
        cost = self.units.placement_cost(placement)
        if cost + self._most_saved < self.cost and self.memory.fits(placement):
            self._keep(group(self.units, placement), cost)

    def _keep(self, layout: Layout, placement_cost: float) -> None:
        cost = placement_cost + self.units.grouping_cost(layout)
        if cost < self.cost * (1 - 1e-12):
            self.layout, self.cost = layout, cost

    def improve(self) -> None:
        units, memory = self.units, self.memory
        rounds = min(max(_EFFORT // units.count, 3 if memory.pools else 1), _MOST_ROUNDS)
        width = min(max(_EFFORT // units.count // 2, 2), 8)
        levels = min(max(_EFFORT // units.count // 2, 2), 12) if memory.pools else 1
        prices = memory.prices()
        seen: set[tuple[int, ...]] = set()
        guide = self.layout
        for index in range(rounds):
            factor = _PRICE_FACTORS[index % len(_PRICE_FACTORS)]
            strategy = Strategy(
                max(width // 3, 1) if memory.pools else width,
                _LAUNCH_SHARES[index % len(_LAUNCH_SHARES)] if rounds > 3 else 1.0,
                levels,
                tuple(price * factor for price in prices),
            )
            layout = sweep(units, memory, self._order(index, guide), self.layout.placement, strategy)
            guide = self.layout
            if layout is None or tuple(layout.placement) in seen:
                continue
            seen.add(tuple(layout.placement))
            layout = self._refine(layout)
            # A sweep with cheap launches shows which units belong together; the next one prices them fully.
            guide = layout if strategy.launch_share < 1 else self.layout

    def _refine(self, layout: Layout) -> Layout:
        units = self.units
        layout = min(group(units, layout.placement), layout, key=units.grouping_cost)
        self._keep(layout, units.placement_cost(layout.placement))
        polished = polish(units, self.memory, layout)
        if polished.placement == layout.placement:
            return layout
        polished = min(group(units, polished.placement), polished, key=units.grouping_cost)
        self._keep(polished, units.placement_cost(polished.placement))
        return polished

    def _order(self, index: int, guide: Layout) -> list[int]:
        """An order to sweep in. Most keep the guide's subgraphs whole, so that the sweep can match it."""
        units, draw = self.units, self._random.random
        if index == 0:
            return depth_first(units.predecessors, range(units.count))
        rank = [draw() for _ in range(units.count)]
        if index == 1 and units.fusions:
            return list(range(units.count))
        if draw() < 0.5:
            order = depth_first(units.predecessors, rank)
        else:
            order = depth_first(units.successors, rank)[::-1]
        if index % 4 == 3:
            return order
        # Units that could run in another subgraph of their device are given the chance to.
        position = [0.0] * units.count
        for place, unit in enumerate(order):
            position[unit] = guide.subgraph[unit] + place / units.count
        return sort_by(units.successors, position)
