"""Finds the plan with the least compute + launches + copies."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.partitioner.assemble import from_groups
from trivium.partitioner.grouping import group
from trivium.partitioner.latency.moves import polish
from trivium.partitioner.latency.pricing import price_range
from trivium.partitioner.latency.sweep import Strategy, sweep
from trivium.partitioner.memory import Ledger, Memory
from trivium.partitioner.ordering import depth_first, sort_by
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Problem
from trivium.partitioner.units import Layout, Units
from trivium.partitioner.wording import some

_EFFORT = 4000
"""Units swept in all. It stands in for a clock, so that the same problem always gets the same plan."""
_MOST_ROUNDS = 32
_NEGLIGIBLE = 0.02
"""A share of the cost that is not worth another sweep of a large graph."""
_LAUNCH_SHARES = (1.0, 0.3, 1.0, 0.0, 1.0, 0.6)
_PRICE_FACTORS = (0.9, 1.2, 0.5, 0.0, 0.75)


def partition(problem: Problem) -> Plan:
    """A plan that fits in memory and costs no more than priority order or any one device, where those fit.

    Raises `UnsupportedError`, naming the operations, if there is no plan.
    """
    units = Units(problem)
    return from_groups(problem, units.groups(best_layout(units, Memory(units))))


def best_layout(units: Units, memory: Memory) -> Layout:
    _require_devices(units)
    choices = units.choices
    search = _Search(units, memory)
    for placement in _plain_placements(units, memory, choices):
        search.offer(placement)
    if search.cost == math.inf:
        search.offer(memory.pack(choices))
    if any(len(devices) > 1 for devices in choices):
        search.improve()
    return search.layout


def _require_devices(units: Units) -> None:
    stranded = [unit for unit, devices in enumerate(units.choices) if not devices]
    if not stranded:
        return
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
        self._seen: set[tuple[int, ...]] = set()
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
        """Sweep in one order after another. Small problems get many wide sweeps, and large ones one."""
        share = _EFFORT // self.units.count
        rounds, width = min(max(share, 1), _MOST_ROUNDS), min(max(share // 2, 2), 8)
        plain = self.layout
        prices: tuple[float, ...] = ()
        levels = 1
        if self.memory.pools:
            width, levels = max(width // 3, 1), min(max(share // 2, 2), 16)
            prices = self._fill_memory(width)
            rounds -= 1
        guide = self.layout
        for index in range(rounds):
            launch_share = _LAUNCH_SHARES[index % len(_LAUNCH_SHARES)] if rounds > 3 else 1.0
            factor = _PRICE_FACTORS[index % len(_PRICE_FACTORS)]
            strategy = Strategy(width, launch_share, levels, tuple(price * factor for price in prices))
            layout = sweep(
                self.units, self.memory, self._order(index, guide), self.layout.placement, strategy
            )
            layout = self._refine(layout)
            # A sweep with cheap launches shows which units belong together; the next one prices them fully.
            guide = layout if layout is not None and launch_share < 1 else self.layout
        if self.layout is plain:
            self._polish(plain)

    def _fill_memory(self, width: int) -> tuple[float, ...]:
        """Place what is clearly worth its room, then whatever else fits around that. Returns the prices."""
        units, memory = self.units, self.memory
        low, high = price_range(units, memory)
        order = self._order(0, self.layout)
        known = self.layout.placement
        for factor in (1.0, 1.5, 3.0):
            before, prices = self.cost, tuple(price * factor for price in high)
            layout = sweep(units, memory, order, known, Strategy(width, prices=prices))
            self._refine(layout)
            if layout is None or (factor > 1 and self.cost == before):
                break
            known = layout.placement
            # A pool that filled up may have turned away better units, so its price was too low.
            if all(
                free > pool.limit / 200 for free, pool in zip(memory.free(known), memory.pools, strict=True)
            ):
                break
        for factor in (0.95, 0.5, 0.0):
            stake = sum(price * free for price, free in zip(high, memory.free(known), strict=True))
            if stake <= _NEGLIGIBLE * self.cost * min(units.count / _EFFORT, 1):
                break
            prices = tuple(price * factor for price in low)
            layout = sweep(units, memory, order, known, Strategy(width, prices=prices, keep_room=True))
            self._refine(layout)
            known = known if layout is None else layout.placement
            if not any(prices):
                break
        return high

    def _refine(self, layout: Layout | None) -> Layout | None:
        """Regroup and polish what a sweep found, unless it found nothing new."""
        if layout is None or tuple(layout.placement) in self._seen:
            return None
        self._seen.add(tuple(layout.placement))
        return self._polish(self._regroup(layout))

    def _regroup(self, layout: Layout) -> Layout:
        units = self.units
        layout = min(group(units, layout.placement), layout, key=units.grouping_cost)
        self._keep(layout, units.placement_cost(layout.placement))
        return layout

    def _polish(self, layout: Layout) -> Layout:
        polished = polish(self.units, self.memory, layout)
        return layout if polished.placement == layout.placement else self._regroup(polished)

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
        # A few units are set beside another subgraph, so that the sweep may make them part of it.
        strays = draw() * min(0.4, 8 / units.count + 0.02)
        position = [0.0] * units.count
        for place, unit in enumerate(order):
            subgraph = guide.subgraph[unit] if draw() > strays else self._random.randrange(len(guide.devices))
            position[unit] = subgraph + place / units.count
        if draw() < 0.5:
            return sort_by(units.successors, position)
        return sort_by(units.predecessors, [-each for each in position])[::-1]
