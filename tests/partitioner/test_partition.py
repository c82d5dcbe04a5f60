"""The partitioner finds the cheapest plan, or nearly, within every constraint."""

import statistics
from dataclasses import replace

import pytest

from tests.partitioner.integer_program import optimum
from tests.partitioner.problems import CPU, CPU2, GPU, NPU, problem_of, random_problem, task
from trivium.graph.errors import DataError, UnsupportedError
from trivium.partitioner.assemble import assemble
from trivium.partitioner.check import check_plan
from trivium.partitioner.latency.partition import partition
from trivium.partitioner.problem import Region


def planned(problem):
    plan = partition(problem)
    check_plan(problem, plan)
    return plan


def pieces(problem):
    return [(each.device.id, " ".join(each.operations)) for each in planned(problem).subgraphs]


def plain_costs(problem):
    """Of priority order, and of each device with all that it can run, where those fit."""
    ids = [device.id for device in problem.devices]
    for first in ids:
        assignment = {each.name: next(d for d in (first, *ids) if d in each.costs) for each in problem.tasks}
        plan = assemble(problem, assignment)
        try:
            check_plan(problem, plan)
        except DataError as error:
            assert "(memory)" in str(error)
        else:
            yield plan.predicted


def test_close_to_the_optimum_of_200_random_problems():
    ratios = []
    for seed in range(200):
        problem = random_problem(seed, size=6 + seed % 4)
        cost = planned(problem).predicted
        ratios.append(cost / optimum(problem))
        assert cost <= min(plain_costs(problem)) * (1 + 1e-9), seed
    assert min(ratios) > 1 - 1e-6, "the integer program and the plan disagree about costs"
    assert statistics.mean(ratios) <= 1.01
    assert max(ratios) <= 1.05


@pytest.mark.parametrize(("seed", "size"), [(0, 40), (1, 700), (2, 4100)])
def test_larger_problems_beat_plain_placements(seed, size):
    problem = random_problem(seed, size, memory=seed % 2 == 1, regions=seed > 0)
    assert planned(problem).predicted < min(plain_costs(problem))


def test_random_uncuttable_tensors_are_respected_and_plans_repeat():
    for seed in range(12):
        problem = random_problem(seed, ties=True)
        assert planned(problem) == partition(problem)


@pytest.mark.parametrize(("saving", "expected"), [(2.4, ["cpu"]), (3.1, ["cpu", "gpu", "cpu"])])
def test_an_island_moves_only_if_it_pays_for_its_copies_and_launches(saving, expected):
    tasks = task("a", cpu=1), task("b", "a", cpu=5, gpu=5 - saving), task("c", "b", cpu=1)
    assert [device for device, _ in pieces(problem_of(*tasks, launch=0.5))] == expected


def test_an_edge_around_another_device_makes_no_cycle():
    problem = problem_of(task("a", gpu=1), task("b", "a", cpu=1), task("c", "a b", gpu=1))
    assert pieces(problem) == [("gpu", "a"), ("cpu", "b"), ("gpu", "c")]


def test_readers_share_a_copy_that_none_could_pay_for_alone():
    readers = [task(f"r{index}", "a", cpu=2, gpu=1) for index in range(6)]
    total = task("sum", " ".join(each.name for each in readers), cpu=1, gpu=1)
    plan = planned(problem_of(task("a", cpu=1), *readers, total, copy=2))
    assert [each.tensor for each in plan.transfers] == ["a", "sum"]


def test_interleaved_branches_each_get_one_subgraph():
    tasks = []
    for index in range(40):
        tasks.append(task(f"g{index}", f"g{index - 1}" if index else "x", cpu=1.2, gpu=1))
        tasks.append(task(f"c{index}", f"c{index - 1}" if index else "x", cpu=1, gpu=1.2))
    assert sorted(device for device, _ in pieces(problem_of(*tasks, launch=2))) == ["cpu", "gpu"]


def test_ties_go_to_the_earlier_device():
    for devices in ((CPU, CPU2), (CPU2, CPU)):
        assert pieces(problem_of(task("a", cpu=1, cpu2=1), devices=devices)) == [(devices[0].id, "a")]


def test_a_region_timing_overrules_its_operations_costs():
    tasks = [task("a", cpu=1, cpu2=3), task("b", "a", cpu=3, cpu2=4), task("c", "b", cpu=3, cpu2=4)]
    problem = problem_of(*tasks, task("d", "c", cpu=1, cpu2=3), devices=(CPU, CPU2), launch=0.1)
    assert pieces(problem) == [("cpu", "a b c d")]
    fused = replace(problem, regions=(Region("cpu2", ("b", "c"), 2),))
    assert pieces(fused) == [("cpu", "a"), ("cpu2", "b c"), ("cpu", "d")]
    whole = replace(fused, regions=(*fused.regions, Region("cpu", ("a", "b", "c", "d"), 4)))
    assert pieces(whole) == [("cpu", "a b c d")]


def layers(gains, memory, **fields):
    tasks = [
        task(f"l{index}", f"l{index - 1}" if index else "x", f"w{index}", cpu=1 + gain, gpu=1)
        for index, gain in enumerate(gains)
    ]
    nbytes = {f"w{index}": 100 for index in range(len(gains))}
    return problem_of(*tasks, devices=(replace(GPU, memory=memory), CPU), nbytes=nbytes, **fields)


@pytest.mark.parametrize("size", [12, 300, 4200])
def test_a_model_too_large_keeps_its_most_valuable_part_on_the_gpu(size):
    third = size // 3
    plan = planned(layers([2] * third + [9] * third + [3] * third, memory=100 * third + 2))
    on_gpu = [name for name, device in plan.placement.items() if device.id == "gpu"]
    assert on_gpu == [f"l{index}" for index in range(third, 2 * third)]


@pytest.mark.parametrize("size", [12, 300, 4200])
def test_equal_layers_fill_the_gpu_but_leave_room_for_a_better_one(size):
    plan = planned(layers([2] * (size - 1) + [50], memory=50 * size + 2))
    assert sum(device.id == "gpu" for device in plan.placement.values()) == size // 2
    assert plan.placement[f"l{size - 1}"].id == "gpu"


def test_a_shared_weight_counts_once():
    tasks = (
        task("a", "x", "w", cpu=9, gpu=1),
        task("b", "a", "w", cpu=9, gpu=1),
        task("c", "b", "v", cpu=3, gpu=1),
    )
    problem = problem_of(*tasks, devices=(replace(GPU, memory=150), CPU), nbytes={"w": 100, "v": 100})
    assert pieces(problem) == [("gpu", "a b"), ("cpu", "c")]


def test_hundreds_of_shared_weights_each_count_once():
    """Two passes over 300 layers, of which the GPU holds the better half."""
    tasks = [
        task(f"l{n}", f"l{n - 1}" if n else "x", f"w{n % 300}", cpu=2 if n % 300 < 150 else 9, gpu=1)
        for n in range(600)
    ]
    nbytes = {f"w{n}": 100 for n in range(300)}
    plan = planned(problem_of(*tasks, devices=(replace(GPU, memory=15_002), CPU), nbytes=nbytes))
    on_gpu = [name for name, device in plan.placement.items() if device.id == "gpu"]
    assert on_gpu == [f"l{n}" for n in range(600) if n % 300 >= 150]


def test_precisions_of_one_engine_share_its_memory_and_need_no_copies():
    full, half = replace(GPU, memory=250), replace(GPU, id="half", memory=250)
    tasks = (
        task("a", "x", "u", cpu=9, gpu=1),
        task("b", "a", "v", cpu=9, half=1),
        task("c", "b", "w", cpu=5, half=1),
    )
    problem = problem_of(*tasks, devices=(full, half, CPU), nbytes=dict.fromkeys("uvw", 100))
    assert pieces(problem) == [("gpu", "a"), ("half", "b"), ("cpu", "c")]
    assert [each.tensor for each in planned(problem).transfers] == ["x", "b"]


def test_a_tight_packing_is_found_when_every_device_is_limited():
    sizes = {"w0": 40, "w1": 40, "w2": 30, "w3": 30, "w4": 30, "w5": 30}
    tasks = [task(f"t{name}", "x", name, gpu=1, npu=2) for name in sizes]
    devices = replace(GPU, memory=102), replace(NPU, memory=102)
    assert [
        len(each.operations) for each in planned(problem_of(*tasks, devices=devices, nbytes=sizes)).subgraphs
    ] == [3, 3]


def test_an_uncuttable_tensor_takes_what_lies_between_its_ends_along():
    tasks = (
        task("a", cpu=9, gpu=1),
        task("b", "a", cpu=1),
        task("c", "a b", cpu=9, gpu=1),
        task("d", "c", cpu=9, gpu=1),
    )
    assert pieces(problem_of(*tasks, uncuttable=frozenset("a"))) == [("cpu", "a b c"), ("gpu", "d")]


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (problem_of(task("a", cpu=1), task("b", "a", tpu=1), task("c", "b")), "can run 'b', 'c'"),
        (problem_of(task("a", cpu=1), task("b", "a", gpu=1), uncuttable=frozenset("a")), "ties 'a', 'b'"),
        (
            problem_of(task("a", "x", "w", gpu=1), devices=(CPU, replace(GPU, memory=50)), nbytes={"w": 49}),
            r"no memory for 'a'.*49 bytes for weights and 2 for tensors.*gpu \(50 bytes\)",
        ),
    ],
)
def test_an_impossible_problem_names_its_operations(problem, message):
    with pytest.raises(UnsupportedError, match=message):
        partition(problem)


def test_no_tasks_give_an_empty_plan():
    plan = planned(problem_of(devices=(replace(GPU, memory=0), CPU)))
    assert (plan.subgraphs, plan.transfers) == ((), ())
