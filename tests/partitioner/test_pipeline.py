"""Pipelines have the least slowest stage, judged by evaluators that share no code with the partitioner."""

import graphlib
import itertools
import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import placement
from tests.partitioner.problems import CPU, CPU2, GPU, NPU, problem_of, random_problem, task
from trivium.graph.errors import DataError, UnsupportedError
from trivium.partitioner.check import check_plan
from trivium.partitioner.pipeline import balance as balance_module
from trivium.partitioner.pipeline.balance import balance
from trivium.partitioner.pipeline.cuts import all_cuts
from trivium.partitioner.pipeline.loads import PipelineUnits
from trivium.partitioner.pipeline.search import partition_pipeline, stage_loads
from trivium.partitioner.pipeline.stages import PipelineProblem, Worker
from trivium.partitioner.problem import Region


def largest_load(document, stages):
    """Asserts that the stages obey a placement file's rules."""
    nodes = {node["id"]: node for node in document["nodes"]}
    assert sorted(node for stage in stages for node in stage["nodes"]) == sorted(nodes)
    kinds = [stage["device"] for stage in stages]
    assert kinds.count("cpu") <= document["maxCPUs"]
    assert kinds.count("accelerator") == len(kinds) - kinds.count("cpu") <= document["maxFPGAs"]
    stage_of = {node: index for index, stage in enumerate(stages) for node in stage["nodes"]}
    colours = {}
    for key, node in nodes.items():
        assert (
            "colorClass" not in node or colours.setdefault(node["colorClass"], stage_of[key]) == stage_of[key]
        )
    crossing = [{} for _ in stages]
    for edge in document["edges"]:
        source, target = stage_of[edge["sourceId"]], stage_of[edge["destId"]]
        assert source <= target
        if source != target:
            crossing[source][edge["sourceId"]] = crossing[target][edge["sourceId"]] = edge["cost"]
    loads = []
    for stage, copies in zip(stages, crossing, strict=True):
        own = [nodes[key] for key in stage["nodes"]]
        if stage["device"] == "cpu":
            loads.append(sum(node["cpuLatency"] for node in own))
            continue
        assert all(node["supportedOnFpga"] for node in own)
        assert sum(node["size"] for node in own) <= document["maxSizePerFPGA"]
        loads.append(sum(node["fpgaLatency"] for node in own) + sum(copies.values()))
    return max(loads)


def solve(document):
    problem, ids = placement.convert(document)
    stages = balance(problem)
    listed = [
        {"device": each.worker.kind, "nodes": [ids[name] for name in each.operations]} for each in stages
    ]
    load = largest_load(document, listed)
    assert load == pytest.approx(max(each.load for each in stages))
    return load


def random_document(seed, size, reach):
    draw = random.Random(seed)
    nodes, edges, costs = [], [], [draw.lognormvariate(-0.5, 1) for _ in range(size)]
    for index in range(size):
        seconds = draw.lognormvariate(0, 1)
        nodes.append(
            {
                "id": index,
                "supportedOnFpga": index > 0 or seed % 2 == 0,
                "cpuLatency": seconds * draw.uniform(2, 10),
                "fpgaLatency": seconds,
                "colorClass": index - (draw.random() < 0.1),
                "size": draw.randint(0, 100),
            }
        )
        sources = {
            draw.randrange(max(index - reach, 0), index) for _ in range(draw.choice([1, 1, 2])) if index
        }
        edges += [{"sourceId": source, "destId": index, "cost": costs[source]} for source in sources]
    draw.shuffle(nodes)
    return {
        "maxSizePerFPGA": size * draw.uniform(12, 25),
        "maxFPGAs": 4,
        "maxCPUs": 1,
        "nodes": nodes,
        "edges": edges,
    }


@pytest.mark.parametrize(
    ("name", "optimum"),
    [
        ("bert24-layers", 17.790),
        ("resnet50-layers", 33.775),
        ("bert3-operators", 27.919),
        ("bert12-operators", 147.478),
    ],
)
def test_published_problems_are_within_two_percent_of_their_optima(public_data, name, optimum):
    document = json.loads((public_data("placement-graphs") / f"{name}.json").read_text())
    assert optimum - 1e-3 <= solve(document) <= optimum * 1.02


def test_the_script_prints_valid_stages_for_the_hardest_published_problem(public_data):
    path = public_data("placement-graphs") / "inceptionv3-layers.json"
    command = [sys.executable, str(Path(placement.__file__)), str(path), "--json"]
    stages = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["stages"]
    document = json.loads(path.read_text())
    # No pipeline beats six accelerators and a CPU of a tenth of their speed, evenly loaded, with free copies.
    bound = sum(node["fpgaLatency"] for node in document["nodes"]) / 6.1
    assert largest_load(document, stages) <= bound * 1.02


def test_sampled_cuts_come_close_to_all_cuts(monkeypatch):
    documents = [random_document(seed, 30, 4) for seed in range(2)]
    assert all(all_cuts(PipelineUnits(placement.convert(each)[0]), 2000) for each in documents)
    exact = [solve(document) for document in documents]
    monkeypatch.setattr(balance_module, "_EXACT_CUTS", 0)
    monkeypatch.setattr(balance_module, "_SAMPLED_CUTS", 200)
    for document, optimum in zip(documents, exact, strict=True):
        assert optimum * (1 - 1e-9) <= solve(document) <= optimum * 1.02


def test_thousands_of_nodes_are_balanced():
    document = random_document(0, 2000, 5) | {"maxSizePerFPGA": 40_000, "maxCPUs": 0}
    assert solve(document) <= sum(node["fpgaLatency"] for node in document["nodes"]) / 4 * 1.02


def brute_force(problem, use_all):
    """The least slowest stage over every assignment of tasks to devices."""
    best = math.inf
    writer = {name: index for index, each in enumerate(problem.tasks) for name in each.writes}
    for devices in itertools.product(
        *([d for d in problem.devices if d.id in t.costs] for t in problem.tasks)
    ):
        used = set(devices)
        if len(used) < len(problem.devices) if use_all else len({d.hardware for d in used}) < len(used):
            continue
        needs, slowest = {}, 0
        for device in used:
            own = [each for each, chosen in zip(problem.tasks, devices, strict=True) if chosen is device]
            written = {name for each in own for name in each.writes}
            entering = {name for each in own for name in each.reads} - written
            elsewhere = {name for each in problem.tasks if each not in own for name in each.reads}
            needs[device] = {devices[writer[name]] for name in entering if name in writer}
            load = problem.launch[device.id] + sum(each.costs[device.id] for each in own)
            if device.space != "host":
                upload, download = problem.links["host", device.space], problem.links[device.space, "host"]
                load += sum(
                    upload.cost(problem.nbytes[n]) for n in entering if problem.inputs.get(n) != device.space
                )
                load += sum(
                    download.cost(problem.nbytes[n]) for n in written & {*elsewhere, *problem.outputs}
                )
            held = sum(problem.nbytes[name] for name in {name for each in own for name in each.weights})
            held += max(sum(problem.nbytes[name] for name in (*each.reads, *each.writes)) for each in own)
            cut = entering & problem.uncuttable & writer.keys()
            slowest = max(slowest, math.inf if cut or held > (device.memory or math.inf) else load)
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError:
            continue
        best = min(best, slowest)
    return best


@pytest.mark.parametrize("use_all", [False, True])
def test_small_problems_on_unlike_devices_are_solved_exactly(use_all):
    for seed in range(40):
        problem = random_problem(seed, 5, memory=seed % 2 == 0, regions=False, ties=True)
        ids, expected = [device.id for device in problem.devices], brute_force(problem, use_all)
        if expected == math.inf:
            with pytest.raises(UnsupportedError):
                partition_pipeline(problem, ids, use_all=use_all)
            continue
        plan = partition_pipeline(problem, ids, use_all=use_all)
        check_plan(problem, plan)
        assert max(stage_loads(problem, plan)) == pytest.approx(expected), seed


def chain(size, **costs):
    return [
        task(f"t{index}", f"t{index - 1}" if index else "x", f"w{index}", **costs) for index in range(size)
    ]


@pytest.mark.parametrize("use_all", [False, True])
def test_many_unlike_nodes_get_work_by_their_speed(use_all):
    speeds = {f"node{index}": index + 1 for index in range(10)}
    tasks = chain(110, **{name: 1 / speed for name, speed in speeds.items()})
    stages = balance(PipelineProblem(tuple(tasks), tuple(Worker(n, n) for n in speeds), use_all=use_all))
    assert {each.worker.name: len(each.operations) / 2 for each in stages} == speeds


def test_a_stage_that_does_not_help_is_used_only_on_request():
    problem = problem_of(*chain(4, cpu=1, cpu2=2, gpu=1), devices=(CPU, CPU2, GPU), copy=10)
    assert [each.device.id for each in partition_pipeline(problem, ["gpu", "cpu2", "cpu"]).subgraphs] == [
        "cpu"
    ]
    assert len(partition_pipeline(problem, ["gpu", "cpu2", "cpu"], use_all=True).subgraphs) == 3


def test_region_timings_shift_the_balance():
    fast = Region("gpu", tuple(f"t{index}" for index in range(8)), 8 / 3)
    plan = partition_pipeline(problem_of(*chain(8, cpu=1, gpu=1), copy=0, regions=(fast,)), ["cpu", "gpu"])
    assert {each.device.id: len(each.operations) for each in plan.subgraphs} == {"cpu": 2, "gpu": 6}


def test_impossible_requests_name_the_cause():
    devices = replace(GPU, memory=25), replace(NPU, memory=25), CPU
    problem = problem_of(
        *chain(5, gpu=1, npu=1), devices=devices, nbytes={f"w{index}": 10 for index in range(5)}
    )
    with pytest.raises(UnsupportedError, match=r"needs 32 bytes on .pu, which has 25, for 't"):
        partition_pipeline(problem, ["gpu", "npu"])
    with pytest.raises(UnsupportedError, match="can run 't0'"):
        partition_pipeline(problem, ["cpu"])
    with pytest.raises(UnsupportedError, match="at most 1 stages, not 2"):
        partition_pipeline(problem_of(task("a", cpu=1, gpu=1)), ["cpu", "gpu"], use_all=True)
    with pytest.raises(UnsupportedError, match="which cannot run that"):
        partition_pipeline(
            problem_of(task("a", cpu=1), task("b", "a", gpu=1), task("c", "b", cpu=1)), ["cpu", "gpu"]
        )
    with pytest.raises(DataError, match="'tpu', which is no device"):
        partition_pipeline(problem, ["tpu"])
    with pytest.raises(DataError, match="'gpu' twice"):
        partition_pipeline(problem, ["gpu", "gpu"])
