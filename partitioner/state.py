"""State has no memory space of its own: it lives where the plan puts the operations that use it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from trivium.graph.model import Carried
from trivium.partitioner.plan import Subgraph
from trivium.partitioner.problem import Problem
from trivium.providers.interface import HOST


def state_homes(carried: Iterable[Carried], subgraphs: Sequence[Subgraph]) -> dict[Carried, str]:
    """The space in which each is written or, if it never is, first read."""
    readers = {name: each.device.space for each in reversed(subgraphs) for name in each.inputs}
    writers = {name: each.device.space for each in subgraphs for name in each.outputs}
    return {each: writers.get(each.output or "") or readers.get(each.input, HOST) for each in carried}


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

    The first task to read a state holds it like a weight, and passes it on as if it had written it. So any
    other task that reads or renews it elsewhere pays for the copy, and none pays otherwise.
    """
    if not problem.state:
        return problem
    rooms = {each.input: room for each, room in problem.state.items()}
    renewed = {each.output: each.input for each in problem.state if each.output}
    tasks, placed = [], set[str]()
    for task in problem.tasks:
        own = [name for name in task.reads if name in rooms and name not in placed]
        earlier = [renewed[name] for name in task.writes if renewed.get(name) in placed]
        placed.update(own)
        reads = tuple(name for name in dict.fromkeys((*task.reads, *earlier)) if name not in own)
        tasks.append(replace(task, reads=reads, writes=(*task.writes, *own), weights=(*task.weights, *own)))
    return replace(
        problem,
        tasks=tuple(tasks),
        nbytes={**problem.nbytes, **rooms, **{output: rooms[name] for output, name in renewed.items()}},
        inputs={name: space for name, space in problem.inputs.items() if name not in rooms},
        outputs={name: space for name, space in problem.outputs.items() if name not in renewed},
        state={},
    )
