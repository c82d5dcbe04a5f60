"""Groups placed units into few subgraphs with no cycle.

A subgraph loses nothing by taking every unit of its device that is ready, so the only choice is which device
goes next. That is the shortest common supersequence problem, which is NP-hard from three devices on.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trivium.partitioner.ordering import Edges
from trivium.partitioner.units import Layout, Units, compact

_EXACT_STEPS = 20_000
"""How many units the exact search may visit before the greedy answer stands."""


def group(units: Units, placement: Sequence[int], sections: Sequence[int] | None = None) -> Layout:
    """The cheapest grouping found. Units in different `sections` never share a subgraph."""
    devices = len(units.ids)
    labels = placement
    if sections is not None:
        labels = [section * devices + device for section, device in zip(sections, placement, strict=True)]
    used = set(labels)
    if len(used) <= 1:
        return Layout([0] * units.count, list(placement[:1]))
    # The small constant keeps the count low where launches are free.
    launch = {label: units.launch[label % devices] + 1e-12 for label in used}
    layouts = (
        _reunite(units, Layout(subgraph, [label % devices for label in sequence]), labels)
        for subgraph, sequence in _schedules(units, labels, launch)
    )
    return min(layouts, key=lambda layout: (units.grouping_cost(layout), len(layout.devices)))


def _schedules(
    units: Units, labels: Sequence[int], launch: dict[int, float]
) -> Iterator[tuple[list[int], list[int]]]:
    """Ever more laborious attempts, until one costs no more than the dearest path through the graph."""
    before, after = units.predecessors, units.successors
    ahead = _launches_ahead(after, range(units.count - 1, -1, -1), labels, launch)
    subgraph, sequence = _greedy(before, after, labels, ahead)
    yield subgraph, sequence
    best = sum(launch[label] for label in sequence)
    if best <= max(max(ahead), sum(launch.values())) * (1 + 1e-12):
        return
    behind = _launches_ahead(before, range(units.count), labels, launch)
    subgraph, sequence = _greedy(after, before, labels, behind)
    yield [len(sequence) - 1 - index for index in subgraph], sequence[::-1]
    best = min(best, sum(launch[label] for label in sequence))
    if units.count * len(sequence) <= _EXACT_STEPS and (found := _exact(before, labels, launch, ahead, best)):
        yield found


def _launches_ahead(
    after: Edges, order: range, labels: Sequence[int], launch: dict[int, float]
) -> list[float]:
    """The launches on the dearest path from each unit, its own among them."""
    ahead = [0.0] * len(labels)
    for unit in order:
        label = labels[unit]
        own = most = launch[label]
        for other in after[unit]:
            cost = ahead[other] if labels[other] == label else ahead[other] + own
            if cost > most:
                most = cost
        ahead[unit] = most
    return ahead


def _greedy(
    before: Edges, after: Edges, labels: Sequence[int], ahead: Sequence[float]
) -> tuple[list[int], list[int]]:
    """Always go on with the label of the ready unit that has the most launches ahead of it."""
    waiting = list(map(len, before))
    subgraph = [-1] * len(labels)
    sequence: list[int] = []
    ready: defaultdict[int, list[int]] = defaultdict(list)
    urgent: list[tuple[float, int]] = []
    for unit, count in enumerate(waiting):
        if not count:
            ready[labels[unit]].append(unit)
            heapq.heappush(urgent, (-ahead[unit], unit))
    while urgent:
        first = heapq.heappop(urgent)[1]
        if subgraph[first] >= 0:
            continue
        label, index = labels[first], len(sequence)
        sequence.append(label)
        taken = ready.pop(label)
        for unit in taken:
            subgraph[unit] = index
            for other in after[unit]:
                if waiting[other] > 1:
                    waiting[other] -= 1
                elif labels[other] == label:
                    taken.append(other)
                else:
                    ready[labels[other]].append(other)
                    heapq.heappush(urgent, (-ahead[other], other))
    return subgraph, sequence


def _exact(
    before: Edges, labels: Sequence[int], launch: dict[int, float], ahead: Sequence[float], bound: float
) -> tuple[list[int], list[int]] | None:
    """A* over the sets of finished units, for a schedule cheaper than `bound`."""
    count = len(labels)
    needs = [sum(1 << other for other in others) for others in before]
    members: dict[int, list[int]] = {}
    for unit, label in enumerate(labels):
        members.setdefault(label, []).append(unit)
    dearest = sorted(range(count), key=lambda unit: -ahead[unit])
    queue: list[tuple[float, float, tuple[tuple[int, int], ...], int]] = [(0.0, 0.0, (), 0)]
    seen: set[int] = set()
    while queue and len(seen) * count <= _EXACT_STEPS:
        _, spent, steps, done = heapq.heappop(queue)
        if done.bit_count() == count:
            subgraph = [sum(not reached >> unit & 1 for _, reached in steps) for unit in range(count)]
            return subgraph, [label for label, _ in steps]
        if done in seen:
            continue
        seen.add(done)
        for label, own in members.items():
            reached = done
            for unit in own:
                if not needs[unit] & ~reached:
                    reached |= 1 << unit
            cost = spent + launch[label]
            least = cost + next((ahead[unit] for unit in dearest if not reached >> unit & 1), 0.0)
            if reached != done and least < bound * (1 - 1e-12):
                heapq.heappush(queue, (least, cost, (*steps, (label, reached)), reached))
    return None


def _reunite(units: Units, layout: Layout, labels: Sequence[int]) -> Layout:
    """Where order allows, gather each profitable region that is spread over subgraphs of its device."""
    if not units.fusions:
        return layout
    subgraph = list(layout.subgraph)
    for fusion in reversed(units.fusions):
        members = fusion.units
        if fusion.change >= 0 or layout.placement[members[0]] != fusion.device:
            continue
        spread = {subgraph[unit] for unit in members}
        if len(spread) == 1 or len({labels[unit] for unit in members}) > 1:
            continue
        inside = set(members)
        earlier = (other for unit in members for other in units.predecessors[unit] if other not in inside)
        later = (other for unit in members for other in units.successors[unit] if other not in inside)
        low = max((subgraph[other] for other in earlier), default=0)
        high = min((subgraph[other] for other in later), default=len(layout.devices))
        target = max((index for index in spread if low <= index <= high), default=None)
        if target is not None:
            for unit in members:
                subgraph[unit] = target
    return compact(subgraph, layout.devices)
