"""Splits a graph into pipeline stages so that the slowest is as fast as possible.

Dynamic programming picks the best chain of cuts, and the worker for each stage, from a family of cuts. Where
the family can hold every cut the answer is exact. Otherwise it is a sample, redrawn around the best chain.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trivium.graph.errors import UnsupportedError
from trivium.partitioner.pipeline.cuts import CutSampler, all_cuts
from trivium.partitioner.pipeline.loads import Loads, PipelineUnits, Rates
from trivium.partitioner.pipeline.stages import PipelineProblem, Stage
from trivium.partitioner.wording import some

_EXACT_CUTS = 2000
_SAMPLED_CUTS = 480
_MOST_ROUNDS = 36
_MOST_STARTS = 6
_PATIENCE = 4
"""Rounds without a gain before the search starts afresh from another order."""
_EFFORT = 9_000
"""Units times rounds."""
_MOST_STATES = 64
"""Beyond this many combinations of unlike workers, a round tries only one order of them."""
_EVENNESS = 8
"""Among chains with the same slowest stage, the search follows the least sum of loads to this power."""

_Step = tuple[int, int, int | None]
"""From one state to a later one, by giving a stage to a worker of some class, or to none."""


@dataclass(frozen=True)
class _Chain:
    cuts: list[int]
    """From the empty cut to the full one."""
    classes: list[int]
    loads: list[float]

    @property
    def score(self) -> tuple[float, float]:
        slowest = max(self.loads)
        return slowest, sum((load / slowest) ** _EVENNESS for load in self.loads) if slowest else 0.0


def balance(problem: PipelineProblem) -> tuple[Stage, ...]:
    """The stages in running order. Raises `UnsupportedError`, naming operations, if none are found."""
    if not problem.tasks:
        return ()
    kinds = {worker.kind for worker in problem.workers}
    if stranded := [task.name for task in problem.tasks if kinds.isdisjoint(task.costs)]:
        raise UnsupportedError(f"no stage of the pipeline can run {some(stranded)}. Add a device that can.")
    search = _Search(PipelineUnits(problem))
    return search.stages(search.run())


class _Search:
    def __init__(self, units: PipelineUnits) -> None:
        self.units, self.problem = units, units.problem
        self.rates = [Rates(units, worker) for worker in self.problem.workers]
        self.forbidden = 2 * max(rates.most for rates in self.rates) or 1.0
        seats: dict[object, list[int]] = {}
        for index, worker in enumerate(self.problem.workers):
            alone = worker.hardware is None or self.problem.use_all
            seats.setdefault(index if alone else worker.hardware, []).append(index)
        alike: dict[object, list[list[int]]] = {}
        for workers in seats.values():
            alike.setdefault(tuple(self.rates[index].key for index in workers), []).append(workers)
        self.classes = list(alike.values())
        """Interchangeable seats. A seat takes one stage, on the best of the workers that share it."""
        self.seats = len(seats)
        counts = [len(each) for each in self.classes]
        self.any_order = len(counts) == 1 or math.prod(count + 1 for count in counts) <= _MOST_STATES
        self._random = random.Random(0)
        if self.problem.use_all and self.seats > units.count:
            raise UnsupportedError(
                f"the model can be cut into at most {units.count} stages, not {self.seats}. Ask for fewer."
            )

    def run(self) -> _Chain:
        units = self.units
        every = all_cuts(units, _EXACT_CUTS if self.any_order else _SAMPLED_CUTS)
        if every is not None and self.any_order:
            return self._solve(every, None, 1)
        sampler = CutSampler(units, self.rates)
        rounds = min(max(_EFFORT // units.count, 6), _MOST_ROUNDS)
        found: list[_Chain] = []
        while rounds > 0 and len(found) < _MOST_STARTS:
            order = sampler.order(len(found))
            cuts = every or sampler.along(order, max(_SAMPLED_CUTS, 8 * self.seats))
            if self.problem.use_all:
                cuts = [*cuts, *itertools.accumulate(1 << unit for unit in order[: self.seats])]
            best, idle, index = self._solve(cuts, None, _EVENNESS), 0, len(found)
            while rounds > 0 and idle < _PATIENCE:
                chain = self._solve(every or self._sample(sampler, best, index), best, _EVENNESS)
                gained = chain.score[0] < best.score[0] * (1 - 1e-4) or chain.score[1] < best.score[1] * 0.99
                best, idle, index, rounds = chain, 0 if gained else idle + 1, index + 1, rounds - 1
            found.append(best)
        # Stages from different starts may combine, and the least total load makes the shortest latency.
        pooled = every or [cut for chain in found for cut in chain.cuts]
        return self._solve(pooled, min(found, key=lambda chain: chain.score), 1)

    def _sample(self, sampler: CutSampler, best: _Chain, index: int) -> list[int]:
        """By turns, cuts from all over the graph and cuts close to the best chain's."""
        inner = best.cuts[1:-1]
        wide = _SAMPLED_CUTS * 3 // 4 if index % 2 == 0 or not inner else _SAMPLED_CUTS // 4
        cuts: set[int] = set()
        for extra in range(max(2 * wide // self.units.count, 1)):
            if len(cuts) < wide:
                order = sampler.order(index // 2 + 1 + extra, inner if index % 2 else ())
                cuts.update(sampler.along(order, wide))
        spare = _SAMPLED_CUTS - min(len(cuts), wide)
        for place, cut in enumerate(inner):
            quota = len(cuts) + max(spare // len(inner), 4)
            for moved in sampler.near(cut, quota - len(cuts)):
                # A unit may jump several stages, and then the cuts on its way must follow.
                cuts.update(other & moved for other in inner[:place])
                cuts.update(other | moved for other in (moved, *inner[place + 1 :]))
                if len(cuts) >= quota:
                    break
        return list(cuts)

    def _solve(self, family: Sequence[int], known: _Chain | None, power: int) -> _Chain:
        """The chain with the least largest load and, among those, the least sum of loads to a power."""
        ends = [0, (1 << self.units.count) - 1]
        cuts = sorted({*family, *(known.cuts if known else ends)}, key=lambda cut: (cut.bit_count(), cut))
        loads = Loads(self.units, cuts, self.forbidden)
        tables = [
            np.minimum.reduce([loads.of(self.rates[worker]) for worker in seats[0]]) for seats in self.classes
        ]
        rounding = self.forbidden * 1e-12
        bound = max(known.loads) + rounding if known else math.inf
        found: list[_Chain] = []
        for steps in self._lattices(known):
            pairs = [_Pairs(table, bound) for table in tables]
            slowest = min(values[-1] for values in self._finals(_reach(steps, pairs, np.maximum)))
            if slowest == math.inf:
                continue
            bound = slowest + rounding
            pairs = [_Pairs(table, bound) for table in tables]
            for each in pairs:
                # The constant makes fewer stages win a tie.
                each.values = (each.values / (slowest or 1.0)) ** power + 1e-9
            places, classes = self._trace(steps, pairs, _reach(steps, pairs, np.add))
            stages = zip(classes, itertools.pairwise(places), strict=True)
            found.append(
                _Chain([cuts[place] for place in places], classes, [float(tables[c][at]) for c, at in stages])
            )
        return found[-1]

    def _finals(self, values: list[np.ndarray]) -> list[np.ndarray]:
        return values[-1:] if self.problem.use_all else values

    def _lattices(self, known: _Chain | None) -> list[list[_Step]]:
        """The ways to hand out workers: all at once if they are few, else some orders of them."""
        counts = [len(seats) for seats in self.classes]
        if self.any_order:
            states = list(itertools.product(*(range(count + 1) for count in counts)))
            strides = [math.prod(count + 1 for count in counts[index + 1 :]) for index in range(len(counts))]
            return [
                [
                    (number, number + strides[index], index)
                    for number, state in enumerate(states)
                    for index, used in enumerate(state)
                    if used < counts[index]
                ]
            ]
        order = list(known.classes) if known else []
        for index, count in enumerate(counts):
            for _ in range(count - order.count(index)):
                order.insert(self._random.randint(0, len(order)) if known else len(order), index)
        orders = [order]
        for _ in range(4):
            other = list(order)
            one, two = self._random.sample(range(len(order)), 2)
            other[one], other[two] = other[two], other[one]
            orders.append(other)
        uses = (True,) if self.problem.use_all else (True, False)
        return [
            [
                (number, number + 1, index if use else None)
                for number, index in enumerate(each)
                for use in uses
            ]
            for each in orders
        ]

    def _trace(
        self, steps: Sequence[_Step], pairs: Sequence[_Pairs], values: list[np.ndarray]
    ) -> tuple[list[int], list[int]]:
        """The cuts, by position in the family, and the class of each stage."""
        first = len(values) - len(self._finals(values))
        state = min(range(first, len(values)), key=lambda state: values[state][-1])
        places, classes = [len(values[0]) - 1], []
        while places[-1]:
            place = places[-1]
            ways: list[tuple[float, int, int, int]] = []
            for source, target, index in steps:
                if target == state and index is None:
                    ways.append((values[source][place], -1, source, place))
                elif target == state and index is not None:
                    own = pairs[index].ends == place
                    starts = pairs[index].starts[own]
                    totals = values[source][starts] + pairs[index].values[own]
                    if len(starts):
                        ways.append((totals.min(), index, source, int(starts[totals.argmin()])))
            _, index, state, place = min(ways)
            if index >= 0:
                places.append(place)
                classes.append(index)
        return places[::-1], classes[::-1]

    def stages(self, chain: _Chain) -> tuple[Stage, ...]:
        units, loads = self.units, Loads(self.units, chain.cuts, self.forbidden)
        member = units.membership(chain.cuts)
        free = [iter(seats) for seats in self.classes]
        stages: list[Stage] = []
        for number, index in enumerate(chain.classes):
            own = np.flatnonzero(member[:, number + 1] & ~member[:, number]).tolist()
            offers = (
                (loads.of(self.rates[worker])[number, number + 1], worker) for worker in next(free[index])
            )
            load, worker = min(offers)
            if load >= self.forbidden:
                raise self._impossible(worker, own, loads.memory[number, number + 1])
            stages.append(Stage(self.problem.workers[worker], tuple(units.names(own)), float(load)))
        return tuple(stages)

    def _impossible(self, index: int, own: Sequence[int], needed: float) -> UnsupportedError:
        worker, units = self.problem.workers[index], self.units
        if refused := [unit for unit in own if self.rates[index].refused[unit]]:
            return UnsupportedError(
                f"no pipeline with one stage for each device was found: the nearest gives "
                f"{some(units.names(refused))} to {worker.name}, which cannot run that. "
                "Add a device, or use replicas instead of stages."
            )
        largest = sorted(own, key=lambda unit: -units.weights[unit] - units.working[unit])
        return UnsupportedError(
            f"no pipeline that fits in memory was found: the nearest needs {needed:,.0f} bytes on "
            f"{worker.name}, which has {worker.memory:,.0f}, for {some(units.names(largest))}. "
            "Add stages, or use devices with more memory."
        )


class _Pairs:
    """The stages of one class of worker whose load is within a bound, in order of their ends."""

    def __init__(self, table: np.ndarray, bound: float) -> None:
        self.size = len(table)
        self.ends, self.starts = np.nonzero(((table <= bound) & (table < np.inf)).T)
        self.values = table[self.starts, self.ends]
        self.firsts = np.flatnonzero(np.diff(self.ends, prepend=-1))


def _reach(
    steps: Sequence[_Step], pairs: Sequence[_Pairs], combine: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    """For each state and cut, the least combined value of stages that cover the cut."""
    values = [np.full(pairs[0].size, np.inf) for _ in range(max(step[1] for step in steps) + 1)]
    values[0][0] = 0.0
    for source, target, index in steps:
        if index is None:
            values[target] = np.minimum(values[target], values[source])
        elif len((own := pairs[index]).ends):
            best = np.minimum.reduceat(combine(values[source][own.starts], own.values), own.firsts)
            ends = own.ends[own.firsts]
            values[target][ends] = np.minimum(values[target][ends], best)
    return values
