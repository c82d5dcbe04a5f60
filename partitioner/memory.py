"""Accounts for device memory: each weight once per device, and room for the tensors of the largest task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trivium.graph.errors import UnsupportedError
from trivium.partitioner.plan import Subgraph
from trivium.partitioner.problem import Problem, Task
from trivium.partitioner.state import unsettled
from trivium.partitioner.units import Units
from trivium.partitioner.wording import some

Size = TypeVar("Size", int, float)

_PACKING_RETREATS = 20_000


def working_set(task: Task, nbytes: Mapping[str, Size]) -> Size | int:
    """The bytes of the tensors that must be on a device at once for a task to run."""
    return sum([nbytes.get(name, 0) for name in dict.fromkeys((*task.reads, *task.writes))])


def overflows(problem: Problem, subgraphs: Sequence[Subgraph]) -> bool:
    """Whether these subgraphs, with the state that they keep, need more memory than a device has."""
    problem = unsettled(problem)
    tasks, nbytes = {task.name: task for task in problem.tasks}, problem.nbytes
    pools: dict[tuple[str, int | None], list[tuple[str, Task]]] = {}
    for each in subgraphs:
        placed = pools.setdefault(each.device.memory_pool, [])
        placed += [(each.device.id, tasks[name]) for name in each.operations]
    for (_, limit), placed in pools.items():
        copies = {(device, name) for device, task in placed for name in task.weights}
        working = max(working_set(task, nbytes) for _, task in placed)
        if limit is not None and sum(nbytes.get(name, 0) for _, name in copies) + working > limit:
            return True
    return False


@dataclass(frozen=True)
class Pool:
    """Devices that draw on the same memory, such as one engine at several precisions."""

    devices: tuple[int, ...]
    limit: int


class Memory:
    """The pools that could overflow, and what each unit would put in them."""

    def __init__(self, units: Units) -> None:
        self.units = units
        self.nbytes = nbytes = units.problem.nbytes
        shared: dict[tuple[str, int | None], list[int]] = {}
        for index, device in enumerate(units.problem.devices):
            if device.memory is not None:
                shared.setdefault(device.memory_pool, []).append(index)
        self.weights: list[tuple[str, ...]] = []
        self.working: list[int] = []
        for tasks in units.tasks if shared else ():
            self.weights.append(tuple({name: None for task in tasks for name in task.weights}))
            self.working.append(max([working_set(task, nbytes) for task in tasks]))
        self.users = Counter(name for names in self.weights for name in names)
        room = max(self.working, default=0)
        self.pools: list[Pool] = []
        self.pool_of = [-1] * len(units.ids)
        for (_, limit), devices in shared.items():
            assert limit is not None
            most = sum(nbytes.get(name, 0) * min(count, len(devices)) for name, count in self.users.items())
            if most + room > limit:
                for device in devices:
                    self.pool_of[device] = len(self.pools)
                self.pools.append(Pool(tuple(devices), limit))

    def size(self, unit: int) -> int:
        return sum(self.nbytes.get(name, 0) for name in self.weights[unit])

    def fits(self, placement: Sequence[int]) -> bool:
        return all(free >= 0 for free in self.free(placement))

    def free(self, placement: Sequence[int]) -> list[int]:
        """The bytes left in each pool, which are negative where it overflows."""
        left: list[int] = []
        for pool in self.pools:
            used = largest = 0
            for device in pool.devices:
                own = [unit for unit, each in enumerate(placement) if each == device]
                names = {name for unit in own for name in self.weights[unit]}
                used += sum(self.nbytes.get(name, 0) for name in names)
                largest = max(largest, max(map(self.working.__getitem__, own), default=0))
            left.append(pool.limit - used - largest)
        return left

    def pack(self, choices: Sequence[Sequence[int]]) -> list[int]:
        """Any placement that fits, given each unit's devices in order of preference."""
        placement = [devices[0] for devices in choices]
        bound: list[int] = []
        for unit, devices in enumerate(choices):
            roomy = [device for device in devices if self.pool_of[device] < 0]
            if roomy:
                placement[unit] = roomy[0]
            else:
                bound.append(unit)
        bound.sort(key=lambda unit: (len(choices[unit]) > 1, -self.size(unit) - self.working[unit]))
        ledger = Ledger(self)
        tried = [0] * len(bound)
        depth = deepest = retreats = 0
        while depth < len(bound):
            unit = bound[depth]
            deepest = max(deepest, depth)
            if tried[depth] < len(choices[unit]):
                placement[unit] = choices[unit][tried[depth]]
                tried[depth] += 1
                depth += ledger.add(unit, placement[unit])
                continue
            if depth == 0 or retreats == _PACKING_RETREATS:
                raise self._overflow(bound[deepest], bound[:deepest], choices)
            tried[depth] = 0
            depth -= 1
            retreats += 1
            ledger.remove(bound[depth], placement[bound[depth]])
        return placement

    def _overflow(
        self, unit: int, placed: Sequence[int], choices: Sequence[Sequence[int]]
    ) -> UnsupportedError:
        devices = [self.units.problem.devices[device] for device in choices[unit]]
        rivals = self.units.names(other for other in placed if set(choices[other]) & set(choices[unit]))
        beside = f" beside {some(rivals)}" if rivals else ""
        return UnsupportedError(
            f"there is no memory for {some(self.units.names([unit]))}{beside}: it needs {self.size(unit):,} "
            f"bytes for weights and {self.working[unit]:,} for tensors, and can run only on "
            f"{', '.join(f'{device.id} ({device.memory:,} bytes)' for device in devices)}. "
            "Allow another device, remove a pin, or use smaller inputs."
        )


class Ledger:
    """What the pools hold as units come and go."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._users: Counter[tuple[int, str]] = Counter()
        self._used = [0] * len(memory.pools)
        self._working: list[Counter[int]] = [Counter() for _ in memory.pools]
        self._largest = [0] * len(memory.pools)

    def add(self, unit: int, device: int) -> bool:
        """Add the unit if it fits."""
        memory = self._memory
        pool = memory.pool_of[device]
        if pool < 0:
            return True
        names = memory.weights[unit]
        used = self._used[pool] + sum(memory.nbytes.get(n, 0) for n in names if not self._users[device, n])
        largest = max(self._largest[pool], memory.working[unit])
        if used + largest > memory.pools[pool].limit:
            return False
        for name in names:
            self._users[device, name] += 1
        self._working[pool][memory.working[unit]] += 1
        self._used[pool], self._largest[pool] = used, largest
        return True

    def remove(self, unit: int, device: int) -> None:
        memory = self._memory
        pool = memory.pool_of[device]
        if pool < 0:
            return
        for name in memory.weights[unit]:
            self._users[device, name] -= 1
            if not self._users[device, name]:
                self._used[pool] -= memory.nbytes.get(name, 0)
        sizes, size = self._working[pool], memory.working[unit]
        sizes[size] -= 1
        if not sizes[size]:
            del sizes[size]
            if size == self._largest[pool]:
                self._largest[pool] = max(sizes, default=0)
