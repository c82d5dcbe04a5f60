"""Work grows with the size of the graph, not with its square. The tests count steps and time nothing."""

import random

from tests.partitioner.problems import CPU, CPU2, problem_of, random_problem, task
from trivium.partitioner.latency import sweep
from trivium.partitioner.latency.moves import Mover, polish
from trivium.partitioner.memory import Memory
from trivium.partitioner.overlap.branches import post_dominators
from trivium.partitioner.problem import Region
from trivium.partitioner.units import Layout, Units


def test_a_tensor_with_many_readers_is_not_priced_again_after_each_one_moves(monkeypatch):
    readers = [task(f"r{index}", "hub", cpu=2, cpu2=1) for index in range(200)]
    tasks = task("hub", cpu=2, cpu2=1), task("fixed", "hub", cpu2=1), *readers
    units = Units(problem_of(*tasks, devices=(CPU, CPU2)))
    visited, window = [], Mover.window
    monkeypatch.setattr(Mover, "window", lambda mover, unit: visited.append(unit) or window(mover, unit))
    polished = polish(units, Memory(units), Layout([0, 1, *[0] * 200], [0, 1]))
    assert polished.devices == [1]
    assert visited.count(0) <= 2


def test_regions_that_span_the_order_neither_widen_the_sweep_nor_crowd_out_others(monkeypatch):
    def chain(prefix, **costs):
        return [task(f"{prefix}{n}", f"{prefix}{n - 1}" if n else "x", **costs) for n in range(200)]

    middle = task("stop", cpu2=1), task("p", cpu=2, cpu2=1), task("q", "p", cpu=2, cpu2=1)
    regions = *(Region("cpu", (f"a{n}", f"b{n}"), 1.9) for n in range(200)), Region("cpu", ("p", "q"), 1)
    tasks = *chain("a", cpu=1, cpu2=2), *middle, *chain("b", cpu=1, cpu2=2)
    units = Units(problem_of(*tasks, devices=(CPU, CPU2), regions=regions))
    widths, prune = [], sweep._Sweep._prune
    monkeypatch.setattr(
        sweep._Sweep,
        "_prune",
        lambda own, states: widths.append(own.region_bits.bit_count()) or prune(own, states),
    )
    layout = sweep.sweep(units, Memory(units), range(units.count), [0] * units.count, sweep.Strategy(2))
    assert layout.placement == [*[0] * 200, 1, *[0] * 202]
    assert max(widths) < 50


def test_post_dominators_found_by_jumps_match_their_definition():
    draw = random.Random(0)
    skipping = [
        task(f"t{n}", f"t{n - 1} t{draw.randrange(n)}" if draw.random() < 0.1 else f"t{n - 1}", cpu=1)
        for n in range(1, 150)
    ]
    problems = [problem_of(task("t0", cpu=1), *skipping), *(random_problem(seed, 60) for seed in range(10))]
    for units in map(Units, problems):
        end, parent = units.count, post_dominators(units)
        always = {end: {end}}
        for unit in reversed(range(end)):
            after = set.intersection(*(always[other] for other in units.successors[unit] or [end]))
            assert parent[unit] == min(after)
            always[unit] = after | {unit}
