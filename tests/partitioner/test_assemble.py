"""Placements and groupings become valid plans with the right boundaries, copies and costs."""

import itertools
import random
from dataclasses import replace

import pytest

from tests.partitioner.problems import CPU, CPU2, GPU, NPU, problem_of, random_problem, task
from trivium.graph.errors import DataError
from trivium.partitioner.assemble import assemble, from_groups
from trivium.partitioner.check import check_plan
from trivium.partitioner.problem import Region
from trivium.providers.interface import HOST, Settings

ANYWHERE = {"cpu": 1, "cpu2": 1, "gpu": 1, "npu": 1}
DIAMOND = problem_of(
    task("a", **ANYWHERE),
    task("b", "a", **ANYWHERE),
    task("c", "a", **ANYWHERE),
    task("d", "c b", **ANYWHERE),
    devices=(CPU, CPU2, GPU, NPU),
    launch=0.5,
)


def placed(problem, devices, cuts=()):
    plan = assemble(
        problem, dict(zip((each.name for each in problem.tasks), devices.split(), strict=True)), cuts
    )
    check_plan(problem, plan)
    return plan


def copies(plan):
    return [(each.tensor, each.source, each.target) for each in plan.transfers]


def fewest_subgraphs(problem, assignment):
    """Tries every sequence of devices, shortest first."""
    for length in itertools.count(1):
        for sequence in itertools.product(set(assignment.values()), repeat=length):
            ready = set(problem.inputs)
            for device, each in itertools.product(sequence, problem.tasks):
                if assignment[each.name] == device and ready.issuperset(each.reads):
                    ready.update(each.writes)
            if all(ready.issuperset(each.writes) for each in problem.tasks):
                return length


def test_random_placements_give_valid_plans_with_the_fewest_subgraphs():
    for seed in range(80):
        problem = random_problem(seed, 8, memory=False, regions=False)
        problem = replace(problem, launch=dict.fromkeys(problem.launch, 1.0))
        draw = random.Random(seed)
        assignment = {each.name: draw.choice(list(each.costs)) for each in problem.tasks}
        plan = assemble(problem, assignment)
        check_plan(problem, plan)
        assert {name: device.id for name, device in plan.placement.items()} == assignment
        assert len(plan.subgraphs) == fewest_subgraphs(problem, assignment), seed


def test_device_to_device_is_one_download_and_an_upload_for_each_space():
    plan = placed(DIAMOND, "gpu npu cpu cpu2")
    assert sorted(copies(plan)) == [
        ("a", "gpu", HOST),
        ("a", HOST, "npu"),
        ("b", "npu", HOST),
        ("x", HOST, "gpu"),
    ]
    assert plan.predicted == 4 + 4 * 0.5 + 4


def test_boundaries_are_in_order_of_use_and_of_writing():
    _, middle, last = placed(DIAMOND, "cpu gpu gpu cpu").subgraphs
    assert (middle.inputs, middle.outputs, last.inputs) == (("a",), ("b", "c"), ("c", "b"))


def test_outputs_may_be_inputs_or_constants():
    problem = replace(DIAMOND, inputs={"x": "gpu"}, outputs={"x": "npu", "constant": "gpu", "d": "gpu"})
    assert copies(placed(problem, "gpu gpu gpu gpu")) == [("x", "gpu", HOST), ("x", HOST, "npu")]


def test_cuts_start_new_subgraphs():
    plan = placed(DIAMOND, "gpu gpu gpu gpu", cuts=["b", "d"])
    assert [each.operations for each in plan.subgraphs] == [("a",), ("b", "c"), ("d",)]
    assert copies(plan) == [("x", HOST, "gpu"), ("d", "gpu", HOST)]


def test_the_largest_whole_region_applies():
    regions = Region("cpu", ("a", "b"), 0.5), Region("cpu", ("b", "c", "d"), 2.25), Region("gpu", ("a",), 9)
    problem = replace(DIAMOND, regions=regions)
    assert placed(problem, "cpu cpu cpu cpu").predicted == 0.5 + 1 + 2.25
    assert [each.predicted for each in placed(problem, "cpu cpu cpu cpu2").subgraphs] == [2, 1.5]


def test_a_region_is_kept_whole_although_part_of_it_is_ready_early():
    problem = replace(DIAMOND, regions=(Region("cpu", ("c", "d"), 1),))
    assert [each.operations for each in placed(problem, "cpu gpu cpu cpu").subgraphs] == [
        ("a",),
        ("b",),
        ("c", "d"),
    ]


def test_groups_are_kept_ordered_and_given_their_settings():
    half = Settings(precision="f16")
    plan = from_groups(DIAMOND, [("gpu", ["d", "c"], half), ("npu", []), ("gpu", ["b", "a"])])
    check_plan(DIAMOND, plan)
    assert [(each.operations, each.settings) for each in plan.subgraphs] == [
        (("a", "b"), Settings()),
        (("c", "d"), half),
    ]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([("gpu", "acd"), ("cpu", "b")], "cycle: subgraph 0 needs 'b' from 1; subgraph 1 needs 'a' from 0"),
        ([("gpu", "abc")], "no subgraph holds 'd'"),
        ([("gpu", "abcde")], "no operation 'e'"),
        ([("gpu", "abcd"), ("cpu", "d")], "'d' is listed twice"),
        ([("tpu", "abcd")], "'tpu', but there is no such device"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(DataError, match=message):
        from_groups(DIAMOND, groups)


def test_bad_assignments_are_refused():
    problem = problem_of(task("a", cpu=1, gpu=1), task("b", "a", cpu=1))
    tied = replace(problem, uncuttable=frozenset("a"))
    for message, call in {
        "no device for 'b'": lambda: assemble(problem, {"a": "cpu"}),
        "'gpu' cannot run 'b'": lambda: placed(problem, "gpu gpu"),
        "cuts name 'z'": lambda: placed(problem, "cpu cpu", ["z"]),
        "ties 'a', 'b' together": lambda: placed(tied, "gpu cpu"),
        "type of 'a' is unknown": lambda: from_groups(tied, [("cpu", "a"), ("cpu", "b")]),
        "'b' reads 'a', which is no graph input": lambda: placed(
            replace(problem, tasks=problem.tasks[::-1]), "cpu cpu"
        ),
        "no link from 'host' to 'gpu'": lambda: placed(replace(problem, links={}), "gpu cpu"),
    }.items():
        with pytest.raises(DataError, match=message):
            call()
