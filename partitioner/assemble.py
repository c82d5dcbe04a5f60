"""Turns a placement or a grouping into a plan, with its boundaries, transfers and predicted costs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from trivium.graph.errors import DataError
from trivium.partitioner.grouping import group
from trivium.partitioner.ordering import reverse, sort_by
from trivium.partitioner.plan import Plan, Subgraph, Transfer
from trivium.partitioner.problem import Problem, Task
from trivium.partitioner.regions import RegionTimings
from trivium.partitioner.state import settled
from trivium.partitioner.units import Units, link, unwritten
from trivium.partitioner.wording import some
from trivium.providers.interface import HOST, Settings

Group = tuple[str, Iterable[str]] | tuple[str, Iterable[str], Settings]
"""A device id, the names of operations and, if wanted, the settings of their subgraph."""


def assemble(problem: Problem, assignment: Mapping[str, str], cuts: Iterable[str] = ()) -> Plan:
    """The plan with the fewest launches found that runs each operation on its assigned device.

    Each of `cuts` names an operation that starts a new subgraph: those before it in the problem's order
    share no subgraph with it or with those after it. Memory is not considered; `check_plan` does that.
    """
    units = Units(problem)
    if missing := [task.name for task in problem.tasks if task.name not in assignment]:
        raise DataError(f"the assignment has no device for {some(missing)}. Give every operation one.")
    placement: list[int] = []
    for tasks in units.tasks:
        device = assignment[tasks[0].name]
        if any(assignment[task.name] != device for task in tasks):
            raise DataError(
                f"a tensor of unknown type ties {some(task.name for task in tasks)} together, but they are "
                "assigned to different devices. Put them on one."
            )
        _require_support(units.ids, device, tasks)
        placement.append(units.ids.index(device))
    sections = None
    if starts := set(cuts):
        if unknown := sorted(starts - units.unit_of.keys()):
            raise DataError(
                f"the cuts name {some(unknown)}, but there is no such operation. Check the names."
            )
        first = {units.unit_of[name] for name in starts}
        sections = list(itertools.accumulate(int(unit in first) for unit in range(units.count)))
    return from_groups(problem, units.groups(group(units, placement, sections)))


def from_groups(problem: Problem, groups: Iterable[Group]) -> Plan:
    """The plan with one subgraph for each group that is not empty, in the given order where that can run."""
    listed = list(groups)
    owner = _owners(problem, listed)
    members: list[list[Task]] = [[] for _ in listed]
    inputs: list[dict[str, None]] = [{} for _ in listed]
    written_in: dict[str, int] = {}
    for task in problem.tasks:
        index = owner[task.name]
        members[index].append(task)
        for name in task.reads:
            if name not in written_in and name not in problem.inputs:
                raise unwritten(task, name)
            if written_in.get(name) != index:
                inputs[index][name] = None
        for name in task.writes:
            written_in[name] = index
    exported = {name for names in inputs for name in names if name in written_in}
    if cut := sorted(exported & problem.uncuttable):
        raise DataError(
            f"the type of {some(cut)} is unknown, so it cannot pass between subgraphs. "
            "Keep its writer and its readers in one subgraph."
        )
    exported.update(problem.outputs)

    devices = {device.id: device for device in problem.devices}
    timings = RegionTimings(problem)
    subgraphs: list[Subgraph] = []
    for index in _order(inputs, written_in):
        if not (tasks := members[index]):
            continue
        entry = listed[index]
        device = entry[0]
        _require_support(list(devices), device, tasks)
        names = tuple(task.name for task in tasks)
        compute = sum(task.costs[device] for task in tasks) + timings.change(device, names)
        subgraphs.append(
            Subgraph(
                devices[device],
                names,
                tuple(inputs[index]),
                tuple(name for task in tasks for name in task.writes if name in exported),
                entry[2] if len(entry) == 3 else Settings(),
                problem.launch.get(device, 0.0) + max(compute, 0.0),
            )
        )
    return Plan(tuple(subgraphs), _transfers(settled(problem, subgraphs), subgraphs))


def _require_support(devices: Sequence[str], device: str, tasks: Sequence[Task]) -> None:
    if device not in devices:
        raise DataError(
            f"{some(task.name for task in tasks)} would run on {device!r}, but there is no such device. "
            f"Use one of {some(devices)}."
        )
    if refused := [task for task in tasks if device not in task.costs]:
        raise DataError(
            f"{device!r} cannot run {some(task.name for task in refused)}. "
            f"{refused[0].name!r} can go to {some(refused[0].costs) or 'no device'}."
        )


def _owners(problem: Problem, groups: Sequence[Group]) -> dict[str, int]:
    owner: dict[str, int] = {}
    for index, entry in enumerate(groups):
        for name in entry[1]:
            if name in owner:
                raise DataError(
                    f"operation {name!r} is listed twice, in subgraphs {owner[name]} and {index}. Remove one."
                )
            owner[name] = index
    known = {task.name for task in problem.tasks}
    if unknown := [name for name in owner if name not in known]:
        raise DataError(f"the model has no operation {some(unknown)}. Check the names, or plan it again.")
    if missing := [task.name for task in problem.tasks if task.name not in owner]:
        raise DataError(f"no subgraph holds {some(missing)}. Put every operation in one.")
    return owner


def _order(inputs: Sequence[Iterable[str]], written_in: Mapping[str, int]) -> list[int]:
    sources = [{written_in[name]: name for name in names if name in written_in} for names in inputs]
    order = sort_by(reverse([list(source) for source in sources]), range(len(inputs)))
    if len(order) == len(inputs):
        return order
    stuck = set(range(len(inputs))) - set(order)
    waits_for: dict[int, int] = {}
    index = min(stuck)
    while index not in waits_for:
        waits_for[index] = min(stuck.intersection(sources[index]))
        index = waits_for[index]
    cycle = list(waits_for.items())[list(waits_for).index(index) :]
    steps = "; ".join(
        f"subgraph {one} needs {sources[one][other]!r} from {other}" for one, other in cycle[:8]
    )
    raise DataError(
        f"the subgraphs form a cycle: {steps}. Split one of them into the part before and the part after."
    )


def _transfers(problem: Problem, subgraphs: Sequence[Subgraph]) -> tuple[Transfer, ...]:
    home = dict(problem.inputs)
    transfers: dict[tuple[str, str], Transfer] = {}

    def bring(name: str, target: str) -> None:
        if home[name] == target or (name, target) in transfers:
            return
        source = home[name] if target == HOST else HOST
        bring(name, source)
        nbytes = problem.nbytes.get(name, 0)
        seconds = link(problem, source, target).cost(nbytes)
        transfers[name, target] = Transfer(name, source, target, nbytes, seconds)

    for subgraph in subgraphs:
        for name in subgraph.inputs:
            bring(name, subgraph.device.space)
        home.update(dict.fromkeys(subgraph.outputs, subgraph.device.space))
    for name, space in problem.outputs.items():
        if name in home:
            bring(name, space)
    return tuple(transfers.values())
