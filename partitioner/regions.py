"""Decides which region timings apply to a subgraph, and what they change."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from trivium.partitioner.problem import Problem, Region, Task


class RegionTimings:
    """A problem's usable regions, largest first. Where two overlap the earlier one applies, since the
    timing of more operations has seen more of the engine's fusion."""

    def __init__(self, problem: Problem) -> None:
        costs = {task.name: task.costs for task in problem.tasks} if problem.regions else {}
        usable = [
            Region(region.device, tuple(dict.fromkeys(region.operations)), region.seconds)
            for region in problem.regions
            if region.operations and all(region.device in costs.get(name, ()) for name in region.operations)
        ]
        self.regions = sorted(usable, key=lambda region: -len(region.operations))
        self.changes = [
            region.seconds - sum(costs[name][region.device] for name in region.operations)
            for region in self.regions
        ]
        """Each region's timing less the sum of its operations' own costs."""
        self._starting: dict[tuple[str, str], list[int]] = {}
        for index, region in enumerate(self.regions):
            self._starting.setdefault((region.device, region.operations[0]), []).append(index)

    def applied(self, device: str, operations: Collection[str], first: int = 0) -> list[int]:
        """The regions, from number `first` on, that time one subgraph of these operations."""
        if not self.regions:
            return []
        found = (index for name in operations for index in self._starting.get((device, name), ()))
        return self.disjoint(sorted(index for index in found if index >= first), set(operations))

    def disjoint(self, candidates: Iterable[int], free: set[str]) -> list[int]:
        """Each candidate in turn whose operations are all still in `free`, from which it takes them."""
        chosen: list[int] = []
        for index in candidates:
            if free.issuperset(self.regions[index].operations):
                free.difference_update(self.regions[index].operations)
                chosen.append(index)
        return chosen

    def change(self, device: str, operations: Collection[str], first: int = 0) -> float:
        return sum(self.changes[index] for index in self.applied(device, operations, first))

    def own_change(self, index: int) -> float:
        """What a region changes beyond the regions inside it, so that nested regions add up."""
        region = self.regions[index]
        return self.changes[index] - self.change(region.device, region.operations, index + 1)


def spread_regions(problem: Problem) -> tuple[Task, ...]:
    """The tasks with each region's timing shared out among them, for searches that need costs to add up."""
    if not problem.regions:
        return problem.tasks
    timings = RegionTimings(problem)
    costs = {task.name: dict(task.costs) for task in problem.tasks}
    for device in problem.devices:
        for index in timings.applied(device.id, costs):
            region = timings.regions[index]
            total = sum(costs[name][device.id] for name in region.operations)
            for name in region.operations:
                share = costs[name][device.id] / total if total else 1 / len(region.operations)
                costs[name][device.id] = share * region.seconds
    return tuple(replace(task, costs=costs[task.name]) for task in problem.tasks)
