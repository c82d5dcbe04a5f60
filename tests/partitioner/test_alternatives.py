"""An alternative's cost is what assembling the changed plan would add."""

import random
from dataclasses import replace

import pytest

from tests.partitioner.problems import CPU, CPU2, GPU, NPU, problem_of, random_problem, task
from trivium.partitioner.assemble import assemble
from trivium.partitioner.latency.alternatives import alternatives
from trivium.partitioner.problem import Region


def compare_with_assembling(problem, draw):
    assignment = {each.name: draw.choice(list(each.costs)) for each in problem.tasks}
    plan = assemble(problem, assignment)
    found = alternatives(problem, plan)
    for each in problem.tasks:
        expected = {
            device: assemble(problem, assignment | {each.name: device}).predicted - plan.predicted
            for device in each.costs
            if device != assignment[each.name]
        }
        assert found[each.name] == pytest.approx(expected), each.name


def test_compute_and_copies_are_exact_on_any_graph():
    for seed in range(40):
        problem = random_problem(seed, regions=False)
        compare_with_assembling(replace(problem, launch={}), random.Random(seed))


def test_launches_and_nested_regions_are_exact_on_a_chain():
    for seed in range(80):
        draw = random.Random(seed)
        devices = draw.choice([(CPU, GPU), (CPU, CPU2, GPU, NPU)])
        tasks = [
            task(name, before, **{device.id: draw.uniform(1, 2) for device in devices})
            for before, name in zip("xabcde", "abcdef", strict=True)
        ]
        regions = Region("cpu", ("b", "c"), 1.5), Region("cpu", ("b", "c", "d"), 2), Region("gpu", ("e",), 3)
        problem = problem_of(*tasks, devices=devices, regions=regions)
        compare_with_assembling(replace(problem, launch={each.id: draw.random() for each in devices}), draw)


def test_tied_operations_move_together():
    tasks = task("a", cpu=1, gpu=2, npu=1), task("b", "a", cpu=1, gpu=4)
    problem = problem_of(*tasks, devices=(CPU, GPU, NPU), uncuttable=frozenset("a"))
    assert alternatives(problem, assemble(problem, {"a": "cpu", "b": "cpu"})) == {
        "a": {"gpu": 6},
        "b": {"gpu": 6},
    }
