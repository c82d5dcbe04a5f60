"""How the partitioner's time and memory grow, on made-up graphs with made-up costs for four devices."""

import argparse
import json
import random
import time
from dataclasses import replace

import harness
from trivium.partitioner.check import check_plan
from trivium.partitioner.latency.partition import partition
from trivium.partitioner.problem import Link, Problem, Region, Task
from trivium.providers.interface import HOST, Device

DEVICES = (
    Device("npu", "npu", "made-up", space="npu", hardware="npu"),
    Device("gpu", "gpu", "made-up", space="gpu", hardware="gpu"),
    Device("cpu", "cpu", "made-up"),
    Device("other cpu", "cpu", "made-up"),
)
SHAPES = {
    "layered": "residual blocks that all read one mask",
    "tangled": "edges of any length",
    "crowded": "layered, with region timings and a GPU that holds a third of the weights",
}


def made_up(shape, size):
    draw = random.Random(size)
    tensors, tasks, nbytes = ["input"], [], {"input": 600_000, "mask": 50_000}
    for index in range(size):
        if shape == "tangled":
            reads = {
                draw.choice(tensors[-8:]),
                draw.choice(tensors if draw.random() < 0.3 else tensors[-40:]),
            }
        else:
            # Three projections, their meeting with the mask, a chain, and the residual sum.
            back = [(1,), (2,), (3,), (2, 3), (1,), (1, 3), (1,), (1,), (1,), (1, 10)][index % 10]
            reads = {tensors[-step] for step in back} | ({"mask"} if index % 10 == 4 else set())
        work = draw.lognormvariate(-8, 1.2)
        costs = {
            device.id: work / speed * draw.lognormvariate(0, 0.4)
            for device, speed, share in zip(DEVICES, (6, 5, 1, 1.1), (0.9, 0.97, 1, 0.98), strict=True)
            if draw.random() < share
        }
        name, weights = f"t{index}", (f"w{index}",) if draw.random() < 0.4 else ()
        nbytes |= {each: draw.randint(10_000, 2_000_000) for each in (name, *weights)}
        tasks.append(Task(f"op{index}", tuple(sorted(reads)), (name,), costs, weights))
        tensors.append(name)
    devices, regions = DEVICES, []
    if shape == "crowded":
        memory = sum(nbytes[name] for task in tasks for name in task.weights) // 3
        devices = tuple(replace(each, memory=memory) if each.id == "gpu" else each for each in DEVICES)
        for start in range(0, size, 10):
            for device in ("cpu", "gpu"):
                fused = tasks[start + 6 : start + 10]
                if all(device in task.costs for task in fused):
                    seconds = 0.8 * sum(task.costs[device] for task in fused)
                    regions.append(Region(device, tuple(task.name for task in fused), seconds))
    read = {name for task in tasks for name in task.reads}
    return Problem(
        tuple(tasks),
        devices,
        nbytes,
        {"input": HOST, "mask": HOST},
        {name: HOST for name in tensors if name not in read},
        {"npu": 2e-4, "gpu": 1e-4, "cpu": 1e-5, "other cpu": 2e-5},
        {pair: Link(3e-5, 8e9) for space in ("gpu", "npu") for pair in ((HOST, space), (space, HOST))},
        tuple(regions),
    )


def measure(shape, size):
    """The least processor time of three runs, and how far the problem and its solving raise peak memory."""
    before = harness.peak_resident()
    problem = made_up(shape, size)
    times = []
    for _ in range(3):
        start = time.process_time()
        plan = partition(problem)
        times.append(time.process_time() - start)
        check_plan(problem, plan)
    return min(times), harness.peak_resident() - before


def main():
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], int(arguments.measure[1]))))
        return
    report = harness.Report("Partitioner", arguments.json)
    for shape in arguments.shapes:
        small, large = (harness.in_fresh_process(__file__, "--measure", shape, n) for n in (10_000, 100_000))
        report.add(f"{shape}: 10,000 nodes", small[0], unit="s", at_most=2, note=SHAPES[shape])
        report.add(f"{shape}: time, 100,000 nodes / 10,000", large[0] / small[0], at_most=15)
        report.add(f"{shape}: memory, 100,000 nodes / 10,000", large[1] / small[1], at_most=15)
    report.finish()


if __name__ == "__main__":
    main()
