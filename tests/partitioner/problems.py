"""Made-up placement problems."""

import random
from dataclasses import replace

from trivium.partitioner.problem import Link, Problem, Region, Task
from trivium.providers.interface import HOST, Device

CPU = Device("cpu", "cpu", "made-up")
CPU2 = Device("cpu2", "cpu", "made-up")
GPU = Device("gpu", "gpu", "made-up", space="gpu", hardware="gpu")
NPU = Device("npu", "npu", "made-up", space="npu", hardware="npu")


def task(name, reads="x", weights="", **costs):
    """A task that writes one tensor, which has its name."""
    return Task(name, tuple(reads.split()), (name,), costs, tuple(weights.split()))


def problem_of(*tasks, devices=(CPU, GPU), copy=1.0, launch=0.0, nbytes=None, **fields):
    """Every copy takes `copy`, `x` is the input, and whatever nothing reads is an output."""
    read = {name for task in tasks for name in task.reads}
    spaces = {device.space for device in devices} - {HOST}
    names = ["x", *(name for task in tasks for name in (*task.writes, *task.weights))]
    problem = Problem(
        tasks,
        tuple(devices),
        dict.fromkeys(names, 1) | (nbytes or {}),
        {"x": HOST},
        {name: HOST for task in tasks for name in task.writes if name not in read},
        {device.id: launch for device in devices},
        {pair: Link(copy, float("inf")) for space in spaces for pair in ((HOST, space), (space, HOST))},
    )
    return replace(problem, **fields)


def random_problem(seed, size=None, *, memory=None, regions=None, ties=False):
    """Compute, launches and copies are of like size, so that no plain placement is usually the best."""
    draw = random.Random(seed)
    size = size or draw.randint(6, 12)
    memory = draw.random() < 0.35 if memory is None else memory
    regions = draw.random() < 0.35 if regions is None else regions
    devices = [*draw.choice([[GPU], [NPU, GPU], [NPU, GPU], [GPU, CPU2], [NPU, GPU, CPU2]]), CPU]
    speed = {device.id: 1.0 if device.kind == "cpu" else draw.uniform(1, 5) for device in devices}
    reach = draw.choice([2, 4, 12])
    tensors, tasks, nbytes = ["x", "y"], [], {"x": draw.randint(1, 100), "y": draw.randint(1, 100)}
    weights = []
    for index in range(size):
        reads = tuple(draw.sample(tensors[-reach:], draw.choice([1, 1, 2])))
        writes = tuple(f"t{index}.{part}" for part in range(draw.choice([1, 1, 1, 1, 2])))
        work = draw.lognormvariate(1.5, 0.9)
        costs = {
            device.id: work / speed[device.id] * draw.lognormvariate(0, 0.6)
            for device in devices
            if device is CPU or draw.random() < 0.8
        }
        own = ()
        if draw.random() < 0.7:
            own = (draw.choice(weights) if weights and draw.random() < 0.2 else f"w{index}",)
            weights += own
            nbytes.setdefault(own[0], draw.randint(50, 600))
        nbytes |= {name: draw.randint(1, 100) for name in writes}
        tensors += writes
        tasks.append(Task(f"op{index}", reads, writes, costs, own))
    if memory:
        total = sum(nbytes[name] for name in set(weights))
        devices = [
            device
            if device.kind == "cpu"
            else replace(device, memory=150 + int(total * draw.uniform(0.1, 0.7)))
            for device in devices
        ]
    timed = []
    for device in devices if regions else ():
        start = draw.randrange(3)
        while start < size - 1:
            members = tasks[start : start + draw.randint(2, 4)]
            start += len(members) + draw.randrange(3)
            if all(device.id in member.costs for member in members):
                seconds = sum(member.costs[device.id] for member in members) * draw.uniform(0.4, 1.0)
                timed.append(Region(device.id, tuple(member.name for member in members), seconds))
    spaces = list(dict.fromkeys(device.space for device in devices))
    read = {name for task in tasks for name in task.reads}
    return Problem(
        tuple(tasks),
        tuple(devices),
        nbytes,
        {"x": HOST, "y": draw.choice([HOST, *spaces])},
        {
            name: HOST if draw.random() < 0.9 else draw.choice(spaces)
            for name in tensors
            if name not in read or draw.random() < 0.05
        },
        {device.id: draw.uniform(0.05, 1 if device.kind == "cpu" else 3) for device in devices},
        {
            pair: Link(draw.uniform(0.05, 1), draw.uniform(20, 150))
            for space in spaces
            if space != HOST
            for pair in ((HOST, space), (space, HOST))
        },
        tuple(timed),
        frozenset(name for name in tensors if ties and draw.random() < 0.1),
    )
