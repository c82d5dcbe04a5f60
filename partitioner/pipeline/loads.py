"""The load of every stage that a family of cuts allows, for all pairs of cuts at once.

A cut is a set of units that holds all that its members need, written as a bit mask. A stage is the difference
of two nested cuts. Each term of its load sums over the facts that hold for one cut and not for the other,
such as "this tensor crosses it", so the loads of all pairs are a few matrix operations.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from trivium.partitioner.memory import working_set
from trivium.partitioner.ordering import contract, reverse
from trivium.partitioner.pipeline.stages import PipelineProblem, Worker

_SPARSE = 128
"""A fact that holds for no more cuts than this is handled pair by pair."""


class Uses:
    """Which units use each of some named things, flattened to one entry for each use."""

    def __init__(self, users: Mapping[str, Sequence[int]]) -> None:
        self.names = list(users)
        self.counts = np.array([len(units) for units in users.values()], int)
        self.starts = np.cumsum(self.counts) - self.counts
        self.units = np.array([unit for units in users.values() for unit in units], int)
        self.thing = np.repeat(np.arange(len(users)), self.counts)

    def amounts(self, by_name: Mapping[str, float]) -> np.ndarray:
        return np.array([by_name.get(name, 0.0) for name in self.names], float)

    def inside(self, member: np.ndarray) -> np.ndarray:
        """How many users of each thing each cut holds, by thing and cut."""
        counts = member[self.units[self.starts]].astype(np.int32)
        for thing in np.flatnonzero(self.counts > 1):
            start = self.starts[thing]
            counts[thing] = member[self.units[start : start + self.counts[thing]]].sum(0)
        return counts


class PipelineUnits:
    """A pipeline problem in numbered form. A unit is a set of tasks that must share a stage."""

    def __init__(self, problem: PipelineProblem) -> None:
        self.problem = problem
        tasks = problem.tasks
        position = {task.name: index for index, task in enumerate(tasks)}
        written_by = {name: index for index, task in enumerate(tasks) for name in task.writes}
        after = reverse([[written_by[name] for name in task.reads if name in written_by] for task in tasks])
        together = [[position[name] for name in names] for names in problem.together]
        self.tasks = [[tasks[index] for index in unit] for unit in contract(after, together)]
        self.count = len(self.tasks)

        writer = {name: unit for unit, own in enumerate(self.tasks) for task in own for name in task.writes}
        readers: dict[str, list[int]] = {}
        holders: dict[str, list[int]] = {}
        self.predecessors: list[list[int]] = []
        for unit, own in enumerate(self.tasks):
            reads = dict.fromkeys(name for task in own for name in task.reads if writer.get(name) != unit)
            self.predecessors.append(sorted({writer[name] for name in reads if name in writer}))
            for name in reads:
                readers.setdefault(name, []).append(unit)
            for name in dict.fromkeys(name for task in own for name in task.weights):
                holders.setdefault(name, []).append(unit)
        self.successors = reverse(self.predecessors)
        # An output is sent whatever the cuts are, so its sending counts with its writer's compute.
        self.outputs = {name: unit for name, unit in writer.items() if name in problem.outputs}
        self.tensors = Uses(readers)
        self.writer = np.array([writer.get(name, -1) for name in readers], int)
        self.shared_weights = Uses({name: units for name, units in holders.items() if len(units) > 1})
        self.weights = np.zeros(self.count)
        """The bytes of the weights that only one unit uses."""
        for name, units in holders.items():
            if len(units) == 1:
                self.weights[units[0]] += problem.nbytes.get(name, 0)
        self.working = np.array(
            [max(working_set(task, problem.nbytes) for task in own) for own in self.tasks]
        )
        self.most_memory = sum(problem.nbytes.get(name, 0) for name in holders) + self.working.max(initial=0)

    def names(self, units: Sequence[int]) -> list[str]:
        return [task.name for unit in units for task in self.tasks[unit]]

    def membership(self, cuts: Sequence[int]) -> np.ndarray:
        """Whether each unit is in each cut, by unit and cut."""
        width = (self.count + 7) // 8
        packed = np.frombuffer(b"".join(cut.to_bytes(width, "little") for cut in cuts), np.uint8)
        bits = np.unpackbits(packed.reshape(len(cuts), width), axis=1, count=self.count, bitorder="little")
        return np.ascontiguousarray(bits.T).view(bool)


class Rates:
    """What a worker pays for each unit and tensor. Workers with equal `key`s are interchangeable."""

    def __init__(self, units: PipelineUnits, worker: Worker) -> None:
        costs = np.array([sum(task.costs.get(worker.kind, math.inf) for task in own) for own in units.tasks])
        self.refused = np.isinf(costs)
        self.compute = np.where(self.refused, 0.0, costs)
        for name, unit in units.outputs.items():
            self.compute[unit] += worker.send.get(name, 0.0)
        self.receive = units.tensors.amounts(worker.receive)
        self.send = units.tensors.amounts(worker.send) * [n not in units.outputs for n in units.tensors.names]
        self.launch = worker.launch
        self.memory = (
            worker.memory if worker.memory is not None and worker.memory < units.most_memory else None
        )
        arrays = self.refused, self.compute, self.receive, self.send
        self.key = self.launch, self.memory, *(array.tobytes() for array in arrays)
        self.most = float(self.launch + self.compute.sum() + self.receive.sum() + self.send.sum())


class Loads:
    """Matrices by the cut at which a stage starts and the cut at which it ends."""

    def __init__(self, units: PipelineUnits, cuts: Sequence[int], forbidden: float) -> None:
        self._units, self._forbidden = units, forbidden
        self._member = member = units.membership(cuts)
        self._nested = _nested(member)
        self._read = units.tensors.inside(member)
        self._written = member[units.writer] | (units.writer < 0)[:, None]
        self._copies: dict[tuple[bytes, bytes], np.ndarray] = {}

    def of(self, rates: Rates) -> np.ndarray:
        """Infinite where the cuts make no stage. A stage that the worker cannot run or hold costs more than
        `forbidden`, and the more the further it is from possible, which leads a search towards what is."""
        loads = rates.launch + self._between(rates.compute) + self._copying(rates)
        excess = self._between(rates.refused)
        if rates.memory is not None:
            excess += np.maximum(self.memory - rates.memory, 0) / self._units.most_memory
        return np.where(self._nested, np.where(excess > 0, self._forbidden * (1 + excess), loads), np.inf)

    def _between(self, amounts: np.ndarray) -> np.ndarray:
        totals = np.einsum("u,uc->c", amounts.astype(float), self._member)
        return totals[None, :] - totals[:, None]

    def _copying(self, rates: Rates) -> np.ndarray:
        key = rates.receive.tobytes(), rates.send.tobytes()
        if key not in self._copies:
            tensors = self._units.tensors
            leaving = self._written & (self._read < tensors.counts[:, None])
            sending = _only_in_first(leaving, rates.send).T
            self._copies[key] = sending + _first_uses(tensors, self._read, self._written, rates.receive)
        return self._copies[key]

    @cached_property
    def memory(self) -> np.ndarray:
        units, shared = self._units, self._units.shared_weights
        held = shared.inside(self._member)
        sizes = shared.amounts(units.problem.nbytes)
        weights = self._between(units.weights) + _first_uses(shared, held, np.ones(held.shape, bool), sizes)
        return weights + self._largest_working_set()

    def _largest_working_set(self) -> np.ndarray:
        """Bisects, for all stages at once, for the largest size of which the stage has a unit."""
        working = self._units.working
        falling = np.argsort(-working, kind="stable")
        sizes, counts = zip(*Counter(working[falling].tolist()).items(), strict=True)
        at_least = np.cumsum(self._member[falling], 0, dtype=np.int32)[np.cumsum(counts) - 1]
        starts, ends = np.nonzero(self._nested)
        low, high = np.zeros(len(starts), int), np.full(len(starts), len(sizes) - 1)
        for _ in range((len(sizes) - 1).bit_length()):
            middle = (low + high) // 2
            found = at_least[middle, ends] > at_least[middle, starts]
            low, high = np.where(found, low, middle + 1), np.where(found, middle, high)
        largest = np.zeros(self._nested.shape)
        largest[starts, ends] = np.array(sizes)[low]
        return largest


def _first_uses(uses: Uses, inside: np.ndarray, available: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The total amount of the things that are available at a stage's start and that the stage uses.

    A stage uses a thing if, for some k, its start holds exactly k of the users and its end does not.
    """
    rank = (np.arange(len(uses.thing)) - uses.starts[uses.thing])[:, None]
    start = available[uses.thing] & (inside[uses.thing] == rank)
    return _only_in_first(start, amounts[uses.thing])


def _only_in_first(facts: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """For each pair of cuts, the total amount of the facts that hold for the first and not for the second."""
    size = facts.shape[1]
    counts = facts.sum(1) * (amounts > 0)
    both = np.zeros((size, size))
    # Most tensors cross few cuts, and listing those pairs is far quicker than a dense product.
    for count in np.unique(counts[(counts > 0) & (counts <= _SPARSE)]):
        rows = np.flatnonzero(counts == count)
        cuts = np.nonzero(facts[rows])[1].reshape(len(rows), count)
        pairs = cuts[:, :, None] * size + cuts[:, None, :]
        np.add.at(both.reshape(-1), pairs.ravel(), np.repeat(amounts[rows], count * count))
    if (dense := counts > _SPARSE).any():
        both += (facts[dense] * amounts[dense, None]).T @ facts[dense].astype(float)
    return np.maximum(both.diagonal()[:, None] - both, 0)


def _nested(member: np.ndarray) -> np.ndarray:
    """Whether each cut lies strictly inside each other one."""
    packed = np.packbits(member, axis=0)
    words = np.ascontiguousarray(np.pad(packed, ((0, -len(packed) % 8), (0, 0))).T).view(np.uint64)
    outside = np.eye(member.shape[1], dtype=bool)
    for word in np.ascontiguousarray(words.T):
        kinds, kind = np.unique(word, return_inverse=True)
        outside |= (kinds[:, None] & ~kinds != 0)[:, kind][kind]
    return ~outside
