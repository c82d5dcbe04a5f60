"""Prices moving one unit to another device, in time that does not grow with the graph."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence

from trivium.partitioner.memory import Ledger, Memory
from trivium.partitioner.units import Layout, Units, compact

_HUB = 32
"""A unit with more neighbours than this is revisited last, and not after the move of each."""


class Mover:
    """A layout whose units can move between its subgraphs."""

    def __init__(self, units: Units, layout: Layout) -> None:
        self.units = units
        self.devices = layout.devices
        self.subgraph = list(layout.subgraph)
        self.placement = list(layout.placement)
        self.sizes = Counter(self.subgraph)
        self.on_device: list[list[int]] = [[] for _ in units.ids]
        for index, device in enumerate(layout.devices):
            self.on_device[device].append(index)
        self._spreads: dict[int, Counter[int]] = {}
        spaces = len(units.spaces)
        self.readers_in = [0] * (len(units.writer) * spaces)
        """How many units read each tensor in each space."""
        self.needed = list(units.wanted)
        for unit, device in enumerate(self.placement):
            space = units.space[device]
            for tensor in units.reads[unit]:
                self.readers_in[tensor * spaces + space] += 1
                self.needed[tensor] |= 1 << space

    def _spread(self, index: int) -> Counter[int]:
        """How many units of a region each subgraph holds."""
        if index not in self._spreads:
            self._spreads[index] = Counter([self.subgraph[unit] for unit in self.units.fusions[index].units])
        return self._spreads[index]

    def window(self, unit: int) -> tuple[int, int]:
        """The last subgraph that the unit reads from, and the first that reads from it."""
        subgraph = self.subgraph
        low, high = -1, len(self.devices)
        for other in self.units.predecessors[unit]:
            if subgraph[other] > low:
                low = subgraph[other]
        for other in self.units.successors[unit]:
            if subgraph[other] < high:
                high = subgraph[other]
        return low, high

    def host(self, unit: int, device: int, low: int, high: int) -> int | None:
        """A subgraph of the device, within the window, that the unit could join."""
        own = self.on_device[device]
        first, end = bisect_left(own, low), bisect_right(own, high)
        if first == end:
            return None
        for index in self.units.fusions_of.get(unit, ()):
            fusion = self.units.fusions[index]
            if fusion.device == device and fusion.change < 0:
                rest = self.subgraph[fusion.units[0] if fusion.units[0] != unit else fusion.units[-1]]
                if low <= rest <= high and self.devices[rest] == device:
                    return rest
        return own[first]

    def change(self, unit: int, device: int, joined: Sequence[int]) -> float:
        """The change in compute, region timings and copies if the unit formed one subgraph with `joined`."""
        units = self.units
        current, own = self.placement[unit], self.subgraph[unit]
        seconds = units.costs[unit][device] - units.costs[unit][current]
        for index in units.fusions_of.get(unit, ()):
            fusion = units.fusions[index]
            if fusion.device not in (current, device):
                continue
            spread = self._spread(index)
            if fusion.device == current and spread[own] == len(fusion.units):
                seconds -= fusion.change
            elif fusion.device == device and sum(spread[each] for each in joined) == len(fusion.units) - 1:
                seconds += fusion.change
        old, new = units.space[current], units.space[device]
        if old == new:
            return seconds
        for tensor in units.writes[unit]:
            needed = self.needed[tensor]
            seconds += units.copy_cost(tensor, new, needed) - units.copy_cost(tensor, old, needed)
        for tensor in units.reads[unit]:
            before, after = self.needed[tensor], self._needed_after(tensor, old, new)
            if after != before:
                source = units.source(tensor, self.placement)
                seconds += units.copy_cost(tensor, source, after) - units.copy_cost(tensor, source, before)
        return seconds

    def _needed_after(self, tensor: int, old: int, new: int) -> int:
        needed = self.needed[tensor]
        if self.readers_in[tensor * len(self.units.spaces) + old] == 1:
            needed &= ~(1 << old)
        return needed | 1 << new | self.units.wanted[tensor]

    def move(self, unit: int, target: int) -> None:
        units, own = self.units, self.subgraph[unit]
        old, new = units.space[self.placement[unit]], units.space[self.devices[target]]
        for tensor in units.reads[unit]:
            self.needed[tensor] = self._needed_after(tensor, old, new)
            self.readers_in[tensor * len(units.spaces) + old] -= 1
            self.readers_in[tensor * len(units.spaces) + new] += 1
        for counts in (self.sizes, *(self._spread(index) for index in units.fusions_of.get(unit, ()))):
            counts[own] -= 1
            counts[target] += 1
        self.subgraph[unit], self.placement[unit] = target, self.devices[target]


def polish(units: Units, memory: Memory, layout: Layout) -> Layout:
    """Move single units into other subgraphs, which no one order may put beside them, while that pays."""
    if len(layout.devices) < 2:
        return layout
    mover = Mover(units, layout)
    ledger = Ledger(memory)
    for unit, device in enumerate(layout.placement if memory.pools else ()):
        ledger.add(unit, device)
    pending = list(range(units.count))
    hubs: dict[int, None] = {}
    for _ in range(8 * units.count):
        if not pending:
            pending, hubs = list(hubs), {}
        if not pending:
            break
        unit = pending.pop()
        low, high = mover.window(unit)
        if low == high:
            continue
        current, own = mover.placement[unit], mover.subgraph[unit]
        freed = units.launch[current] if mover.sizes[own] == 1 else 0.0
        offers: list[tuple[float, int, int]] = []
        for device, cost in enumerate(units.costs[unit]):
            target = mover.host(unit, device, low, high) if cost < math.inf and device != current else None
            if target is not None and mover.sizes[target]:
                offers.append((mover.change(unit, device, (target,)) - freed, device, target))
        for change, device, target in sorted(offers):
            if change > -1e-15:
                break
            ledger.remove(unit, current)
            if ledger.add(unit, device):
                mover.move(unit, target)
                for other in (*units.predecessors[unit], *units.successors[unit][:16]):
                    if len(units.predecessors[other]) + len(units.successors[other]) > _HUB:
                        hubs[other] = None
                    else:
                        pending.append(other)
                break
            ledger.add(unit, current)
    return compact(mover.subgraph, layout.devices)
