"""Predicts and minimises latency when different hardware works at once."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trivium.partitioner.assemble import from_groups
from trivium.partitioner.latency.partition import best_layout
from trivium.partitioner.memory import Memory
from trivium.partitioner.overlap.branches import branches
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Problem
from trivium.partitioner.regions import spread_regions
from trivium.partitioner.units import Layout, Units

_LEAST_GAIN = 0.01
"""A smaller share of the latency would not pay for the threads."""
_EFFORT = 40_000
"""Units scheduled in all."""
_HOST_HARDWARE = "cpu"


def makespan(problem: Problem, plan: Plan) -> float:
    """Seconds for one request if the plan ran overlapped, whatever `plan.overlap` says.

    Each piece of hardware takes its subgraphs in the plan's order, and so does each direction of each link.
    A copy for a device that runs on the host's own hardware, such as a stand-in, occupies that hardware.
    """
    devices = (*problem.devices, *(subgraph.device for subgraph in plan.subgraphs))
    remote = {device.space for device in devices if device.hardware != _HOST_HARDWARE}
    local = {device.space for device in devices} - remote
    pending = {(transfer.tensor, transfer.target): transfer for transfer in plan.transfers}
    ready: dict[tuple[str, str], float] = {}
    free: dict[object, float] = {}

    def arrival(tensor: str, space: str) -> float:
        if transfer := pending.pop((tensor, space), None):
            ends = transfer.source, transfer.target
            lane = _HOST_HARDWARE if local.issuperset(ends) else ends
            start = max(arrival(tensor, transfer.source), free.get(lane, 0.0))
            free[lane] = ready[tensor, space] = start + transfer.predicted
        return ready.get((tensor, space), 0.0)

    for subgraph in plan.subgraphs:
        space, lane = subgraph.device.space, subgraph.device.hardware
        start = max((arrival(tensor, space) for tensor in subgraph.inputs), default=0.0)
        free[lane] = max(start, free.get(lane, 0.0)) + subgraph.predicted
        ready.update(((tensor, space), free[lane]) for tensor in subgraph.outputs)
    for tensor, space in list(pending):
        arrival(tensor, space)
    return max(free.values(), default=0.0)


def partition_for_overlap(problem: Problem, serial: Plan | None = None) -> Plan | None:
    """A plan with `overlap` set that is predicted to beat the best serial plan, or `None`.

    Pass `serial`, the result of `partition`, to save finding it again.
    """
    if len({device.hardware for device in problem.devices}) < 2 or not problem.tasks:
        return None
    units = Units(problem)
    memory = Memory(units)
    if serial is None:
        serial = from_groups(problem, units.groups(best_layout(units, memory)))
    search = _Search(units, memory, serial)
    search.run()
    gains = search.score[0] < serial.predicted * (1 - _LEAST_GAIN)
    return replace(search.plan, overlap=True) if gains else None


class _Search:
    """Starts from the serial placement and from a list schedule, and moves whole branches while that pays."""

    def __init__(self, units: Units, memory: Memory, serial: Plan) -> None:
        self.units, self.memory = units, memory
        self.lane = [device.hardware for device in units.problem.devices]
        spread = {task.name: task.costs for task in spread_regions(units.problem)}
        self.costs = [
            [sum(spread[task.name].get(device, math.inf) for task in tasks) for device in units.ids]
            for tasks in units.tasks
        ]
        self.plan, self.placement = serial, units.layout_of(serial).placement
        self.score = makespan(units.problem, serial), serial.predicted
        self.trials = max(_EFFORT // units.count, 6)
        self.seen: set[tuple[int, ...]] = set()

    def run(self) -> None:
        least = [min(costs) for costs in self.costs]
        if max(self._ahead(least)) >= self.score[0] * (1 - _LEAST_GAIN):
            return
        movable = branches(self.units, least)
        starts = [self.placement, self._earliest_finish(least)]
        scores = [self._try(start) for start in starts]
        for score, placement in sorted(zip(scores, starts, strict=True)):
            self._descend(placement, score, movable)

    def _descend(
        self, placement: list[int], score: tuple[float, float], movable: Sequence[Sequence[int]]
    ) -> None:
        improved = True
        while improved and self.trials > 0:
            improved = False
            for branch in movable:
                if self.trials <= 0:
                    return
                for moved in list(self._moved(placement, branch)):
                    if (other := self._try(moved)) < score:
                        placement, score, improved = moved, other, True

    def _moved(self, placement: Sequence[int], branch: Sequence[int]) -> Iterator[list[int]]:
        """The placement with the branch on each device, as far as that device can run it."""
        for device in range(len(self.lane)):
            moved = list(placement)
            for unit in branch:
                if self.costs[unit][device] < math.inf:
                    moved[unit] = device
            if sum(self.costs[unit][moved[unit]] for unit in branch) < self.score[0]:
                yield moved

    def _try(self, placement: list[int]) -> tuple[float, float]:
        """The makespan and, to break ties, the serial time. The best plan so far is kept."""
        if tuple(placement) in self.seen:
            return math.inf, math.inf
        self.seen.add(tuple(placement))
        self.trials -= 1
        if not self.memory.fits(placement):
            return math.inf, math.inf
        problem = self.units.problem
        plan = from_groups(problem, self.units.groups(self._cut(placement)))
        score = makespan(problem, plan), plan.predicted
        if score < self.score:
            self.plan, self.score = plan, score
        return score

    def _ahead(self, seconds: Sequence[float]) -> list[float]:
        """The compute on the longest path from each unit."""
        ahead = list(seconds)
        for unit in reversed(range(self.units.count)):
            ahead[unit] += max((ahead[other] for other in self.units.successors[unit]), default=0.0)
        return ahead

    def _ready(self, unit: int, device: int, placement: Sequence[int], finish: Sequence[float]) -> float:
        """When the unit's inputs can be on the device, with a launch for those from another device."""
        units, latest = self.units, 0.0
        for tensor in units.reads[unit]:
            writer = units.writer[tensor]
            if writer >= 0 and placement[writer] == device:
                time = finish[writer]
            else:
                time = units.copy_cost(tensor, units.source(tensor, placement), 1 << units.space[device])
                time += units.launch[device] + (finish[writer] if writer >= 0 else 0.0)
            latest = max(latest, time)
        return latest

    def _earliest_finish(self, least: Sequence[float]) -> list[int]:
        """HEFT: each unit in order of urgency goes where it would finish first."""
        units, ahead = self.units, self._ahead(least)
        placement, finish = [0] * units.count, [0.0] * units.count
        free = dict.fromkeys(self.lane, 0.0)
        for unit in sorted(range(units.count), key=lambda unit: -ahead[unit]):
            finish[unit], placement[unit] = min(
                (max(self._ready(unit, device, placement, finish), free[self.lane[device]]) + cost, device)
                for device, cost in enumerate(self.costs[unit])
            )
            free[self.lane[placement[unit]]] = finish[unit]
        return placement

    def _schedule(self, placement: Sequence[int]) -> tuple[list[int], list[float], list[float]]:
        """Units in order of starting, and when each starts and finishes, as if each ran by itself.
        Hardware that is free takes the most urgent unit that is ready."""
        units = self.units
        seconds = [costs[device] for costs, device in zip(self.costs, placement, strict=True)]
        ahead = self._ahead(seconds)
        waiting = [len(others) for others in units.predecessors]
        start, finish = [0.0] * units.count, [0.0] * units.count
        free = dict.fromkeys(self.lane, 0.0)
        coming: dict[str, list[tuple[float, int]]] = {lane: [] for lane in free}
        present: dict[str, list[tuple[float, int]]] = {lane: [] for lane in free}

        def release(unit: int) -> None:
            ready = self._ready(unit, placement[unit], placement, finish)
            heapq.heappush(coming[self.lane[placement[unit]]], (ready, unit))

        for unit in range(units.count):
            if not waiting[unit]:
                release(unit)
        order: list[int] = []
        while len(order) < units.count:
            now, lane = min(
                (time if present[lane] else max(time, coming[lane][0][0]), lane)
                for lane, time in free.items()
                if present[lane] or coming[lane]
            )
            while coming[lane] and coming[lane][0][0] <= now:
                unit = heapq.heappop(coming[lane])[1]
                heapq.heappush(present[lane], (-ahead[unit], unit))
            unit = heapq.heappop(present[lane])[1]
            order.append(unit)
            start[unit] = now
            free[lane] = finish[unit] = now + seconds[unit]
            for other in units.successors[unit]:
                waiting[other] -= 1
                if not waiting[other]:
                    release(other)
        return order, start, finish

    def _cut(self, placement: Sequence[int]) -> Layout:
        """Subgraphs that follow the schedule. One ends where going on would keep other hardware waiting for
        its outputs (a fork) or would make it wait for other hardware (a join) for longer than a launch."""
        units = self.units
        order, start, finish = self._schedule(placement)
        subgraph = [0] * units.count
        devices: list[int] = []
        begins: list[float] = []
        due: list[float] = []
        latest: dict[str, int] = {}
        for unit in order:
            device = placement[unit]
            lane, slack = self.lane[device], units.launch[device]
            sources = [other for other in units.predecessors[unit] if placement[other] != device]
            index = latest.get(lane)
            if (
                index is None
                or devices[index] != device
                or finish[unit] > due[index] + slack
                or any(subgraph[other] > index or finish[other] > begins[index] + slack for other in sources)
            ):
                index = latest[lane] = len(devices)
                devices.append(device)
                begins.append(start[unit])
                due.append(math.inf)
            subgraph[unit] = index
            for tensor in units.writes[unit]:
                for other in units.readers[tensor]:
                    if self.lane[target := placement[other]] != lane:
                        copy = units.copy_cost(tensor, units.space[device], 1 << units.space[target])
                        due[index] = min(due[index], start[other] - (units.launch[target] + copy))
        return Layout(subgraph, devices)
