"""Cuts a placement problem into pipeline stages, for throughput or for a model too large for one device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from trivium.graph.errors import DataError
from trivium.partitioner.assemble import from_groups
from trivium.partitioner.pipeline.balance import balance
from trivium.partitioner.pipeline.stages import PipelineProblem, Worker
from trivium.partitioner.plan import Plan
from trivium.partitioner.problem import Problem
from trivium.partitioner.regions import spread_regions
from trivium.partitioner.units import link, tied_tasks
from trivium.partitioner.wording import some
from trivium.providers.interface import HOST, Device


def partition_pipeline(problem: Problem, stages: Sequence[str], *, use_all: bool = False) -> Plan:
    """The plan with one subgraph for each device used, whose slowest stage is as fast as possible.

    `stages` are distinct device ids; the plan's order of them may differ. Of devices that share hardware
    only one is used, and a device that does not help is left out, unless `use_all` gives each a stage.
    """
    devices = {device.id: device for device in problem.devices}
    if unknown := [name for name in stages if name not in devices]:
        raise DataError(f"the stages name {some(unknown)}, which is no device. Use {some(devices)}.")
    if repeated := [name for name, count in Counter(stages).items() if count > 1]:
        raise DataError(f"the stages name {some(repeated)} twice. Describe each node as a device of its own.")
    chosen = [devices[name] for name in stages]
    sharing = Counter(device.memory_pool for device in chosen)
    workers: list[Worker] = []
    for device in chosen:
        shares = sharing[device.memory_pool] if use_all else 1
        memory = None if device.memory is None else device.memory // shares
        receive, send = _copy_costs(problem, device, (name for task in problem.tasks for name in task.writes))
        launch = problem.launch.get(device.id, 0.0)
        workers.append(Worker(device.id, device.id, memory, launch, receive, send, device.hardware))
    together = tuple(tuple(problem.tasks[index].name for index in tied) for tied in tied_tasks(problem))
    found = balance(
        PipelineProblem(
            spread_regions(problem),
            tuple(workers),
            problem.nbytes,
            together,
            frozenset(problem.outputs),
            use_all,
        )
    )
    return from_groups(problem, [(stage.worker.name, stage.operations) for stage in found])


def stage_loads(problem: Problem, plan: Plan) -> list[float]:
    """The seconds that each subgraph keeps its device busy for one request, with its copies."""
    loads: list[float] = []
    for subgraph in plan.subgraphs:
        receive, send = _copy_costs(problem, subgraph.device, (*subgraph.inputs, *subgraph.outputs))
        copies = sum(receive.get(name, 0.0) for name in subgraph.inputs)
        loads.append(subgraph.predicted + copies + sum(send.get(name, 0.0) for name in subgraph.outputs))
    return loads


def _copy_costs(
    problem: Problem, device: Device, tensors: Iterable[str]
) -> tuple[Mapping[str, float], Mapping[str, float]]:
    """What the device pays to receive and to send each of these tensors and of the graph's inputs."""
    if device.space == HOST:
        return {}, {}
    upload, download = link(problem, HOST, device.space), link(problem, device.space, HOST)
    sizes = {name: problem.nbytes.get(name, 0) for name in (*problem.inputs, *tensors)}
    return (
        {name: upload.cost(size) for name, size in sizes.items() if problem.inputs.get(name) != device.space},
        {name: download.cost(size) for name, size in sizes.items()},
    )
