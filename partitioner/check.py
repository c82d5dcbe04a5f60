"""Validates a plan against its problem. It shares no logic with the code that builds plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from trivium.graph.errors import DataError
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Problem, Task
from trivium.partitioner.state import settled
from trivium.partitioner.wording import some
from trivium.providers.interface import HOST


def check_plan(problem: Problem, plan: Plan) -> None:
    """Raise `DataError` naming the first fault. Predicted times are not checked."""
    tasks = {task.name: task for task in problem.tasks}
    _check_coverage(tasks, plan)
    _check_support(problem, tasks, plan)
    _check_order(problem, tasks, plan)
    _check_boundaries(problem, tasks, plan)
    _check_transfers(settled(problem, plan.subgraphs), plan)
    _check_memory(problem, tasks, plan)


def _fault(kind: str, detail: str) -> DataError:
    return DataError(f"the plan is invalid ({kind}): {detail}. Correct the plan, or make it again.")


def _check_coverage(tasks: Mapping[str, Task], plan: Plan) -> None:
    counts = Counter(name for subgraph in plan.subgraphs for name in subgraph.operations)
    if unknown := [name for name in counts if name not in tasks]:
        raise _fault("coverage", f"the model has no operation {some(unknown)}")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise _fault("coverage", f"it runs {some(repeated)} more than once")
    if missing := [name for name in tasks if name not in counts]:
        raise _fault("coverage", f"no subgraph holds {some(missing)}")
    for index, subgraph in enumerate(plan.subgraphs):
        if not subgraph.operations:
            raise _fault("coverage", f"subgraph {index} is empty")


def _check_support(problem: Problem, tasks: Mapping[str, Task], plan: Plan) -> None:
    spaces = {device.id: device.space for device in problem.devices}
    for index, subgraph in enumerate(plan.subgraphs):
        device = subgraph.device
        if spaces.get(device.id) != device.space:
            raise _fault("support", f"subgraph {index} is on {device.id!r}, which is not among the devices")
        if refused := [name for name in subgraph.operations if device.id not in tasks[name].costs]:
            raise _fault("support", f"{device.id!r} cannot run {some(refused)}")


def _check_order(problem: Problem, tasks: Mapping[str, Task], plan: Plan) -> None:
    ready = set(problem.inputs)
    for index, subgraph in enumerate(plan.subgraphs):
        for name in subgraph.operations:
            if early := [tensor for tensor in tasks[name].reads if tensor not in ready]:
                raise _fault(
                    "order", f"{name!r} in subgraph {index} reads {some(early)} before it is written"
                )
            ready.update(tasks[name].writes)


def _check_boundaries(problem: Problem, tasks: Mapping[str, Task], plan: Plan) -> None:
    needed_later = set(problem.outputs)
    for index, subgraph in reversed(list(enumerate(plan.subgraphs))):
        own = [tasks[name] for name in subgraph.operations]
        written = dict.fromkeys(tensor for task in own for tensor in task.writes)
        inputs = list(dict.fromkeys(tensor for task in own for tensor in task.reads if tensor not in written))
        _compare(f"the inputs of subgraph {index}", subgraph.inputs, inputs)
        outputs = [tensor for tensor in written if tensor in needed_later]
        _compare(f"the outputs of subgraph {index}", subgraph.outputs, outputs)
        if cut := [name for name in inputs if name in problem.uncuttable and name not in problem.inputs]:
            raise _fault("boundaries", f"{some(cut)} has no known type, but is passed to subgraph {index}")
        needed_later.update(inputs)


def _compare(what: str, listed: Sequence[str], expected: Sequence[str]) -> None:
    if missing := sorted(set(expected) - set(listed)):
        raise _fault("boundaries", f"{what} lack {some(missing)}")
    if extra := sorted(set(listed) - set(expected)):
        raise _fault("boundaries", f"{what} should not have {some(extra)}")
    if list(listed) != list(expected):
        raise _fault("boundaries", f"{what} are {some(listed)}, but should be {some(expected)}")


def _check_transfers(problem: Problem, plan: Plan) -> None:
    home = dict(problem.inputs)
    home.update((name, subgraph.device.space) for subgraph in plan.subgraphs for name in subgraph.outputs)
    needs = [(name, subgraph.device.space) for subgraph in plan.subgraphs for name in subgraph.inputs]
    needs += [(name, space) for name, space in problem.outputs.items() if name in home]
    required = dict.fromkeys(
        (name, stop) for name, space in needs if space != home[name] for stop in (HOST, space)
    )
    present = set(home.items())
    for transfer in plan.transfers:
        name = transfer.tensor
        what = f"{name!r} from {transfer.source!r} to {transfer.target!r}"
        if (name, transfer.target) in present:
            raise _fault("duplicate transfer", f"it copies {what}, where it already is")
        if (name, transfer.target) not in required:
            raise _fault("needless transfer", f"it copies {what}, where nothing needs it")
        if HOST not in (transfer.source, transfer.target):
            raise _fault("transfer route", f"it copies {what} without passing through the host")
        if (name, transfer.source) not in present:
            raise _fault("missing transfer", f"it copies {what} before it is in {transfer.source!r}")
        if transfer.nbytes != (nbytes := problem.nbytes.get(name, 0)):
            raise _fault("transfer size", f"it copies {transfer.nbytes} bytes of {what}, not {nbytes}")
        present.add((name, transfer.target))
    for name, space in required:
        if (name, space) not in present:
            raise _fault("missing transfer", f"nothing copies {name!r} to {space!r}")


def _check_memory(problem: Problem, tasks: Mapping[str, Task], plan: Plan) -> None:
    devices = {device.id: device for device in problem.devices}
    held: dict[tuple[str, int | None], list[tuple[str, Task]]] = {}
    for subgraph in plan.subgraphs:
        device = devices[subgraph.device.id]
        if device.memory is not None:
            placed = held.setdefault(device.memory_pool, [])
            placed.extend((device.id, tasks[name]) for name in subgraph.operations)
    for (_, limit), placed in held.items():
        assert limit is not None
        copies = {(device, name) for device, task in placed for name in task.weights}
        weights = sum(problem.nbytes.get(name, 0) for _, name in copies)
        tensors = max(
            sum(problem.nbytes.get(name, 0) for name in {*task.reads, *task.writes}) for _, task in placed
        )
        if weights + tensors > limit:
            raise _fault(
                "memory",
                f"{some(dict.fromkeys(device for device, _ in placed))} would hold {weights:,} bytes of "
                f"weights and {tensors:,} of tensors, but has {limit:,}",
            )
