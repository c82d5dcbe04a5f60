"""A problem in numbered form, which the searches work on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import getitem

from trivium.graph.errors import DataError
from trivium.partitioner.ordering import contract, reverse
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Link, Problem, Task
from trivium.partitioner.regions import RegionTimings
from trivium.partitioner.state import unsettled
from trivium.providers.interface import HOST


@dataclass(frozen=True, slots=True)
class Fusion:
    """A region in numbered form."""

    device: int
    units: tuple[int, ...]
    change: float
    """Seconds added, beyond the regions inside it, when one subgraph on the device holds it."""


@dataclass(frozen=True)
class Layout:
    """A plan in numbered form. No unit's subgraph comes before that of a unit which it reads from."""

    subgraph: list[int]
    """By unit."""
    devices: list[int]
    """By subgraph."""

    @cached_property
    def placement(self) -> list[int]:
        """The device of each unit."""
        return [self.devices[index] for index in self.subgraph]


class Units:
    """A unit is a task, or several that uncuttable tensors tie together. Units are numbered in an order that
    can run. Space 0 is the host's, and a set of spaces is a bit mask."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem = unsettled(problem)
        self.ids = [device.id for device in problem.devices]
        spaces = [HOST, *(device.space for device in problem.devices)]
        self.spaces = list(dict.fromkeys([*spaces, *problem.inputs.values(), *problem.outputs.values()]))
        self.space = [self.spaces.index(device.space) for device in problem.devices]
        self.launch = [problem.launch.get(device, 0.0) for device in self.ids]
        self._up_links = [link(problem, HOST, space) for space in self.spaces[1:]]
        self._down_links = [link(problem, space, HOST) for space in self.spaces[1:]]
        self.tasks = _tie(problem)
        self.count = len(self.tasks)
        self.unit_of = {task.name: unit for unit, tasks in enumerate(self.tasks) for task in tasks}
        if len(self.unit_of) != len(problem.tasks):
            raise DataError("two tasks of the problem have the same name. Give each its own.")
        self.costs = [self._costs(tasks) for tasks in self.tasks]
        """By unit and device; infinite where the device cannot run the unit."""
        self.choices = self._choices()
        """The devices that can run each unit."""
        self._number_tensors()
        self.timings = RegionTimings(problem)
        self.fusions = [
            Fusion(
                self.ids.index(region.device) if region.device in self.ids else -1,
                tuple(sorted({self.unit_of[name] for name in region.operations})),
                self.timings.own_change(index),
            )
            for index, region in enumerate(self.timings.regions)
        ]

    def _costs(self, tasks: Sequence[Task]) -> tuple[float, ...]:
        if len(tasks) == 1:
            return tuple(map(tasks[0].costs.get, self.ids, repeat(math.inf)))
        return tuple(sum(task.costs.get(device, math.inf) for task in tasks) for device in self.ids)

    def _choices(self) -> list[tuple[int, ...]]:
        every = tuple(range(len(self.ids)))
        return [
            tuple(device for device in every if costs[device] < math.inf) if math.inf in costs else every
            for costs in self.costs
        ]

    def _number_tensors(self) -> None:
        problem = self.problem
        number = {name: index for index, name in enumerate(problem.inputs)}
        self.origin = [self.spaces.index(space) for space in problem.inputs.values()]
        """The space of each graph input. They are the first tensors."""
        self.writer = [-1] * len(number)
        self.reads: list[tuple[int, ...]] = []
        self.writes: list[tuple[int, ...]] = []
        self.predecessors: list[tuple[int, ...]] = []
        writer = self.writer
        for unit, tasks in enumerate(self.tasks):
            first = len(writer)
            reads: dict[int, None] = {}
            for task in tasks:
                for name in task.reads:
                    if name not in number:
                        raise unwritten(task, name)
                    if number[name] < first:
                        reads[number[name]] = None
                for name in task.writes:
                    number[name] = len(writer)
                    writer.append(unit)
            self.reads.append(tuple(reads))
            self.writes.append(tuple(range(first, len(writer))))
            self.predecessors.append(tuple({writer[tensor] for tensor in reads} - {-1}))
        self.successors = reverse(self.predecessors)
        self.readers: list[list[int]] = [[] for _ in writer]
        for unit, tensors in enumerate(self.reads):
            for tensor in tensors:
                self.readers[tensor].append(unit)
        self.nbytes = [0] * len(writer)
        self.wanted = [0] * len(writer)
        """The spaces in which the caller wants each tensor."""
        for name, tensor in number.items():
            self.nbytes[tensor] = problem.nbytes.get(name, 0)
            if name in problem.outputs:
                self.wanted[tensor] = 1 << self.spaces.index(problem.outputs[name])

    @cached_property
    def fusions_of(self) -> dict[int, list[int]]:
        """The regions that each unit is part of, largest first."""
        found: dict[int, list[int]] = {}
        for index, fusion in enumerate(self.fusions):
            for unit in fusion.units if fusion.device >= 0 else ():
                found.setdefault(unit, []).append(index)
        return found

    @cached_property
    def downloads(self) -> list[tuple[float, ...]]:
        """Seconds to copy each tensor from each space to the host."""
        return self._seconds(self._down_links)

    @cached_property
    def uploads(self) -> list[tuple[float, ...]]:
        """Seconds to copy each tensor from the host to each space."""
        return self._seconds(self._up_links)

    def _seconds(self, links: Sequence[Link]) -> list[tuple[float, ...]]:
        return list(
            zip(repeat(0.0, len(self.nbytes)), *(map(each.cost, self.nbytes) for each in links), strict=True)
        )

    def names(self, units: Iterable[int]) -> list[str]:
        return [task.name for unit in units for task in self.tasks[unit]]

    def source(self, tensor: int, placement: Sequence[int]) -> int:
        writer = self.writer[tensor]
        return self.origin[tensor] if writer < 0 else self.space[placement[writer]]

    def copy_cost(self, tensor: int, source: int, needed: int) -> float:
        """Seconds to bring a tensor from the space `source` to each of a set of spaces."""
        needed &= ~(1 << source)
        if not needed:
            return 0.0
        seconds, uploads = self.downloads[tensor][source], self.uploads[tensor]
        space = 0
        while needed := needed >> 1:
            space += 1
            if needed & 1:
                seconds += uploads[space]
        return seconds

    def placement_cost(self, placement: Sequence[int]) -> float:
        """Compute and copies: the part of the cost that grouping does not change."""
        seconds = sum(map(getitem, self.costs, placement))
        if len(self.spaces) == 1:
            return seconds
        spaces = [self.space[device] for device in placement]
        for tensor, writer in enumerate(self.writer):
            source = self.origin[tensor] if writer < 0 else spaces[writer]
            needed = self.wanted[tensor]
            for reader in self.readers[tensor]:
                needed |= 1 << spaces[reader]
            if needed != 1 << source:
                seconds += self.copy_cost(tensor, source, needed)
        return seconds

    def grouping_cost(self, layout: Layout) -> float:
        """Launches and region timings: the rest of the cost."""
        seconds = sum(self.launch[device] for device in layout.devices)
        if self.fusions:
            whole = [index for index, fusion in enumerate(self.fusions) if holds(layout, fusion)]
            applied = self.timings.disjoint(whole, set(self.unit_of))
            seconds += sum(self.timings.changes[index] for index in applied)
        return seconds

    def layout_of(self, plan: Plan) -> Layout:
        """The numbered form of a valid plan."""
        subgraph = [0] * self.count
        for index, each in enumerate(plan.subgraphs):
            for name in each.operations:
                subgraph[self.unit_of[name]] = index
        return Layout(subgraph, [self.ids.index(each.device.id) for each in plan.subgraphs])

    def groups(self, layout: Layout) -> list[tuple[str, list[str]]]:
        members: list[list[int]] = [[] for _ in layout.devices]
        for unit, subgraph in enumerate(layout.subgraph):
            members[subgraph].append(unit)
        pairs = zip(layout.devices, members, strict=True)
        return [(self.ids[device], self.names(units)) for device, units in pairs]


def holds(layout: Layout, fusion: Fusion) -> bool:
    """Whether one subgraph on the region's device holds all of it."""
    subgraph = layout.subgraph
    own = subgraph[fusion.units[0]]
    return layout.devices[own] == fusion.device and {subgraph[unit] for unit in fusion.units} == {own}


def compact(subgraph: Sequence[int], devices: Sequence[int]) -> Layout:
    """A layout without the subgraphs that hold nothing."""
    used = sorted(set(subgraph))
    number = {old: new for new, old in enumerate(used)}
    return Layout([number[old] for old in subgraph], [devices[old] for old in used])


def link(problem: Problem, source: str, target: str) -> Link:
    if (source, target) not in problem.links:
        raise DataError(f"the problem has no link from {source!r} to {target!r}. Add its cost to `links`.")
    return problem.links[source, target]


def unwritten(task: Task, tensor: str) -> DataError:
    return DataError(
        f"operation {task.name!r} reads {tensor!r}, which is no graph input and which no earlier operation "
        "writes. List the tasks in an order in which they can run, and constants under `weights`."
    )


def tied_tasks(problem: Problem) -> list[list[int]]:
    """The writer and readers of each uncuttable tensor, by position."""
    tied: dict[str, list[int]] = {}
    for index, task in enumerate(problem.tasks):
        for name in task.reads:
            if name in tied:
                tied[name].append(index)
        tied.update((name, [index]) for name in task.writes if name in problem.uncuttable)
    return list(tied.values())


def _tie(problem: Problem) -> list[tuple[Task, ...]]:
    tasks = problem.tasks
    if not problem.uncuttable:
        return [(task,) for task in tasks]
    writer = {name: index for index, task in enumerate(tasks) for name in task.writes}
    successors = reverse([[writer[name] for name in task.reads if name in writer] for task in tasks])
    return [tuple(tasks[index] for index in unit) for unit in contract(successors, tied_tasks(problem))]
