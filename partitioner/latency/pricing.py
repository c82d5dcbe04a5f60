"""Finds what a byte of scarce device memory is worth: the price at which demand for it meets supply."""

from __future__ import annotations

import math
from dataclasses import replace

from trivium.partitioner.latency.sweep import Strategy, sweep
from trivium.partitioner.memory import Memory
from trivium.partitioner.ordering import depth_first
from trivium.partitioner.units import Units

_SAMPLE = 600
_STRETCH = 30
"""Units of a large graph that are priced, and how many of them lie together."""
_SAMPLING_MARGIN = 0.85
"""Room that is left can be filled later, but room given to the wrong units is lost."""
_STEPS = 6


def price_range(units: Units, memory: Memory) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Seconds a byte, for each pool: a price a little too low for all that wants it to fit, and one just
    high enough. It bisects on sweeps that pay rent but know no limit."""
    sizes = {
        task.name: sum(memory.nbytes.get(name, 0) / memory.users[name] for name in task.weights)
        for tasks in units.tasks
        for task in tasks
    }
    sample = _sample(units)
    size = [sum(sizes[task.name] for task in tasks) for tasks in sample.tasks]
    share = sum(size) / (sum(sizes.values()) or 1)
    if sample.count < units.count:
        share *= _SAMPLING_MARGIN
    room = max(memory.working)
    supply = [max(pool.limit - room, pool.limit / 2) * share for pool in memory.pools]
    prices = [_first_guess(units, memory, pool, sizes) for pool in range(len(supply))]
    low, high = [0.0] * len(supply), [math.inf] * len(supply)

    costs, unlimited = sample.costs, Memory(sample)
    order = depth_first(sample.predecessors, range(sample.count))
    known = [min(range(len(each)), key=each.__getitem__) for each in costs]
    for _ in range(_STEPS):
        rents = [prices[pool] if pool >= 0 else 0.0 for pool in memory.pool_of]
        sample.costs = [
            tuple(cost + rent * nbytes for cost, rent in zip(each, rents, strict=True))
            for each, nbytes in zip(costs, size, strict=True)
        ]
        layout = sweep(sample, unlimited, order, known, Strategy(1))
        known = known if layout is None else layout.placement
        for pool, available in enumerate(supply):
            demand = sum(size[unit] for unit, device in enumerate(known) if memory.pool_of[device] == pool)
            (low if demand > available else high)[pool] = prices[pool]
            if high[pool] == math.inf:
                prices[pool] *= 3
            else:
                prices[pool] = math.sqrt(low[pool] * high[pool]) or high[pool] / 3
    return tuple(low), tuple(
        price if top == math.inf else top for price, top in zip(prices, high, strict=True)
    )


def _first_guess(units: Units, memory: Memory, index: int, sizes: dict[str, float]) -> float:
    """The gain in compute for a byte of the first unit that does not fit, were units taken best first."""
    pool = memory.pools[index]
    others = [device for device in range(len(units.ids)) if device not in pool.devices]
    offers: list[tuple[float, float]] = []
    for tasks, costs in zip(units.tasks, units.costs, strict=True):
        if size := sum(sizes[task.name] for task in tasks):
            elsewhere = min((costs[device] for device in others), default=math.inf)
            offers.append(((elsewhere - min(costs[device] for device in pool.devices)) / size, size))
    free, price = float(pool.limit), 0.0
    for worth, size in sorted(offers, reverse=True):
        if worth <= 0 or (free < 0 and price):
            break
        free -= size
        price = worth if worth < math.inf else 0.0
    return price or sum(map(min, units.costs)) / (sum(sizes.values()) or 1)


def _sample(units: Units) -> Units:
    """Evenly spaced stretches of the problem, on devices with unlimited memory."""
    problem = units.problem
    problem = replace(problem, devices=tuple(replace(device, memory=None) for device in problem.devices))
    if units.count <= _SAMPLE:
        return Units(problem)
    starts = range(0, units.count, units.count * _STRETCH // _SAMPLE)
    tasks = tuple(task for start in starts for unit in units.tasks[start : start + _STRETCH] for task in unit)
    written = {name for task in tasks for name in task.writes}
    # What crosses a stretch's edge is left out, since its copies would favour the host.
    tasks = tuple(
        replace(task, reads=tuple(name for name in task.reads if name in written)) for task in tasks
    )
    return Units(replace(problem, tasks=tasks))
