"""Independent branches go to different hardware, in subgraphs that can really run at once."""

from dataclasses import replace

import pytest

from tests.partitioner.problems import CPU, CPU2, GPU, NPU, problem_of, random_problem, task
from trivium.partitioner.assemble import from_groups
from trivium.partitioner.check import check_plan
from trivium.partitioner.latency.partition import partition
from trivium.partitioner.overlap.search import makespan, partition_for_overlap


def towers(devices, count=2, depth=3, stem=True, **fields):
    """Equal branches of residual blocks, listed level by level, each taking 60 in all."""

    def anywhere(name, reads, seconds):
        return task(name, reads, **{device.id: seconds for device in devices})

    tasks = [anywhere("stem", "x", 1)] if stem else []
    ends = ["stem" if stem else "x"] * count
    for level in range(depth):
        for index, end in enumerate(ends):
            ends[index] = name = f"{index}.{level}"
            tasks += (
                anywhere(f"{name}.inner", end, 40 / depth),
                anywhere(name, f"{end} {name}.inner", 20 / depth),
            )
    tasks += [anywhere("join", " ".join(ends), 1)] if stem else []
    return problem_of(*tasks, devices=devices, **{"copy": 0.25, "launch": 0.25, **fields})


@pytest.mark.parametrize("devices", [(CPU, GPU), (GPU, NPU), (CPU, replace(CPU2, hardware="other"))])
@pytest.mark.parametrize("depth", [1, 12])
@pytest.mark.parametrize("stem", [True, False])
def test_two_equal_branches_come_out_one_on_each_device(devices, depth, stem):
    problem = towers(devices, depth=depth, stem=stem)
    plan = partition_for_overlap(problem)
    check_plan(problem, plan)
    used = [{device.id for name, device in plan.placement.items() if name[0] == side} for side in "01"]
    assert plan.overlap and len(used[0]) == len(used[1]) == 1 and used[0] != used[1]
    assert len(plan.subgraphs) == (4 if stem else 2)
    assert makespan(problem, plan) <= 65


def test_six_branches_are_shared_among_three_devices():
    problem = towers((CPU, GPU, NPU), count=6)
    assert makespan(problem, partition_for_overlap(problem)) <= 126


@pytest.mark.parametrize(
    "problem",
    [
        towers((CPU, GPU), count=1),
        towers((CPU, CPU2)),
        towers((CPU, replace(GPU, hardware="cpu", emulated=True))),
        towers((CPU, GPU), copy=70),
        towers((CPU, replace(GPU, memory=1))),
        problem_of(),
    ],
    ids=["a chain", "two engines", "a stand-in", "dear copies", "no memory", "no tasks"],
)
def test_no_gain_gives_no_plan(problem):
    assert partition_for_overlap(problem) is None


@pytest.mark.parametrize(("second", "expected"), [(GPU, 7), (CPU2, 9), (replace(GPU, hardware="cpu"), 11)])
def test_only_different_hardware_runs_at_once(second, expected):
    problem = problem_of(task("a", cpu=4), task("b", **{second.id: 5}), devices=(CPU, second))
    assert makespan(problem, from_groups(problem, [("cpu", "a"), (second.id, "b")])) == expected


def test_random_problems_give_valid_plans_that_gain():
    gains = 0
    for seed in range(12):
        problem = random_problem(seed, ties=seed % 2 == 0)
        serial = partition(problem)
        assert makespan(problem, serial) <= serial.predicted * (1 + 1e-9)
        if plan := partition_for_overlap(problem, serial):
            check_plan(problem, plan)
            assert (
                max(each.predicted for each in plan.subgraphs) <= makespan(problem, plan) < serial.predicted
            )
            gains += 1
    assert gains >= 8
