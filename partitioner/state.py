"""State has no memory space of its own: it lives where the plan puts the operations that use it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from trivium.graph.model import Carried
from trivium.partitioner.plan import Subgraph
from trivium.partitioner.problem import Problem, Task
from trivium.providers.interface import HOST

_ROOM = "/trivium.room"


def state_homes(carried: Iterable[Carried], subgraphs: Sequence[Subgraph]) -> dict[Carried, str]:
    """The space in which each is written or, if it never is, first read."""
    readers = {name: each.device.space for each in reversed(subgraphs) for name in each.inputs}
    writers = {name: each.device.space for each in subgraphs for name in each.outputs}
    return {each: writers.get(each.output or "") or readers.get(each.input, HOST) for each in carried}


def with_rooms(problem: Problem, rooms: Mapping[str, int]) -> Problem:
    """The problem with at least these bytes set aside for the states that feed these inputs."""
    state = {each: max(room, rooms.get(each.input, 0)) for each, room in problem.state.items()}
    return replace(problem, state=state)


def within_layers(problem: Problem, caches: Collection[str]) -> frozenset[str]:
    """The tensors that stay inside one layer of a decoder, whose steps write these caches.

    The model's two ends are left out, and so is a layer that would keep a task from its best device.
    """
    layer_of, layers = _layers(problem.tasks, caches), dict[int, list[Task]]()
    for task in problem.tasks:
        layers.setdefault(layer_of[task.name], []).append(task)
    inner = (tasks for layer, tasks in layers.items() if 0 < layer < max(layers) and _go_together(tasks))
    written = {name: layer_of[task.name] for tasks in inner for task in tasks for name in task.writes}
    leaving = {n for task in problem.tasks for n in task.reads if written.get(n) != layer_of[task.name]}
    return frozenset(written.keys() - leaving)


def _layers(tasks: Sequence[Task], caches: Collection[str]) -> dict[str, int]:
    """By task. A layer ends with the task whose result bypasses the next attention, as a residual does."""
    writers: dict[str, str] = {}
    depths: dict[str, int] = {}
    ends: set[str] = set()
    for task in tasks:
        sources, attends = (
            {writers[n] for n in task.reads if n in writers},
            any(n in caches for n in task.writes),
        )
        depth = depths[task.name] = max(map(depths.__getitem__, sources), default=0) + attends
        ends.update(each for each in sources if depths[each] < depth and not attends)
        writers.update(dict.fromkeys(task.writes, task.name))
    layers: dict[str, int] = {}
    for task in tasks:
        sources = (writers[name] for name in task.reads if name in writers)
        starts = (max(layers[each], depths[each] + (each in ends)) for each in sources)
        layers[task.name] = max([depths[task.name], *starts])
    return layers


def _go_together(tasks: Sequence[Task]) -> bool:
    best = {min(task.costs, key=task.costs.__getitem__) for task in tasks}
    return all(best <= task.costs.keys() for task in tasks)


def settled(problem: Problem, subgraphs: Sequence[Subgraph]) -> Problem:
    """The problem in which the state arrives, and is wanted, where these subgraphs keep it."""
    if not problem.state:
        return problem
    homes = state_homes(problem.state, subgraphs)
    return replace(
        problem,
        inputs={**problem.inputs, **{each.input: space for each, space in homes.items()}},
        outputs={**problem.outputs, **{each.output: space for each, space in homes.items() if each.output}},
        state={},
    )


def unsettled(problem: Problem) -> Problem:
    """A problem without state, whose best plan is the same.

    The first task to read a state passes it on as if it had written it. So any other task that reads or
    renews it elsewhere pays for the copy, and none pays otherwise. The task at its home holds its room,
    like a weight.
    """
    if not problem.state:
        return problem
    rooms = {each.input: room for each, room in problem.state.items()}
    renewed = {each.output: each.input for each in problem.state if each.output}
    constant = rooms.keys() - renewed.values()
    tasks, placed = [], set[str]()
    for task in problem.tasks:
        own = [name for name in task.reads if name in rooms and name not in placed]
        written = [renewed[name] for name in task.writes if name in renewed]
        earlier = [name for name in written if name in placed]
        placed.update(own)
        reads = tuple(name for name in dict.fromkeys((*task.reads, *earlier)) if name not in own)
        held = [name + _ROOM for name in (*written, *(name for name in own if name in constant))]
        tasks.append(replace(task, reads=reads, writes=(*task.writes, *own), weights=(*task.weights, *held)))
    return replace(
        problem,
        tasks=tuple(tasks),
        nbytes={**problem.nbytes, **{name + _ROOM: room for name, room in rooms.items()}},
        inputs={name: space for name, space in problem.inputs.items() if name not in rooms},
        outputs={name: space for name, space in problem.outputs.items() if name not in renewed},
        state={},
    )
