"""Proposes the cuts at which pipeline stages may meet: all of them, or a promising sample."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence

import numpy as np

from trivium.partitioner.ordering import depth_first, sort_by
from trivium.partitioner.pipeline.loads import PipelineUnits, Rates


def all_cuts(units: PipelineUnits, limit: int) -> list[int] | None:
    """Every cut, unless there are more than `limit`."""
    if units.count >= limit:
        return None
    needs = [sum(1 << other for other in others) for others in units.predecessors]
    cuts: list[int] = []
    stack = [(0, [unit for unit in range(units.count) if not needs[unit]])]
    while stack:
        cut, ready = stack.pop()
        cuts.append(cut)
        if len(cuts) + len(stack) + len(ready) > limit:
            return None
        # Each choice rules out the units before it in the list, so no cut is reached twice.
        for index, unit in enumerate(ready):
            larger = cut | 1 << unit
            freed = [other for other in units.successors[unit] if not needs[other] & ~larger]
            stack.append((larger, ready[index + 1 :] + freed))
    return cuts


class CutSampler:
    def __init__(self, units: PipelineUnits, rates: Sequence[Rates]) -> None:
        self._units = units
        self._random = random.Random(0)
        edges = [(unit, other) for unit, others in enumerate(units.successors) for other in others]
        self._edges = np.array(edges, int).reshape(-1, 2)
        self._ends = [
            unit for unit in range(units.count) if not units.successors[unit] or not units.predecessors[unit]
        ]
        self._price = np.mean([each.receive + each.send for each in rates], 0)
        parts = [np.mean([each.compute for each in rates], 0), np.ones(units.count)]
        if any(each.memory is not None for each in rates):
            parts.append(units.weights)
        self._progress = np.mean([part / part.sum() for part in parts if part.any()], 0)
        # A change in what a worker can run may force a cut, so such places are always proposed.
        self._support = np.unique([each.refused for each in rates], axis=1, return_inverse=True)[1].ravel()

    def order(self, style: int, through: Sequence[int] = ()) -> list[int]:
        """One of several kinds of order, passing through the given nested cuts. Style 0 is the given one."""
        units, draw = self._units, self._random.random
        rank = [draw() for _ in range(units.count)]
        if style == 0:
            order = depth_first(units.predecessors, range(units.count))
        elif style % 4 == 1:
            order = depth_first(units.successors, rank)[::-1]
        elif style % 4 == 2:
            order = self._abreast(rank)
        else:
            order = depth_first(units.predecessors, rank)
        if through:
            stage = (~units.membership(through)).sum(1).tolist()
            order.sort(key=stage.__getitem__)
        return order

    def _abreast(self, noise: Sequence[float]) -> list[int]:
        """An order in which parallel branches advance together, each unit as late as it can be."""
        units = self._units
        ahead = (self._progress * (0.5 + np.array(noise))).tolist()
        for unit in reversed(range(units.count)):
            ahead[unit] += max((ahead[other] for other in units.successors[unit]), default=0.0)
        return sort_by(units.predecessors, ahead)[::-1]

    def along(self, order: Sequence[int], count: int) -> list[int]:
        """About `count` prefixes of an order: the cheapest to cross in each equal stretch of the way."""
        units, tensors = self._units, self._units.tensors
        position = np.empty(units.count, int)
        position[order] = np.arange(units.count)
        steps = np.zeros(units.count)
        if tensors.names:
            first = np.where(units.writer < 0, 0, position[units.writer])
            last = np.maximum.reduceat(position[tensors.units], tensors.starts)
            steps = np.bincount(first, self._price, units.count) - np.bincount(last, self._price, units.count)
        stretch = (np.cumsum(self._progress[order]) * count + self._random.random()).astype(int)
        ranked = np.lexsort((np.cumsum(steps).astype(np.float32), stretch))
        chosen = set(ranked[np.unique(stretch[ranked], return_index=True)[1]].tolist())
        changes = np.flatnonzero(np.diff(self._support[order])).tolist()
        chosen.update(changes if len(changes) <= count else changes[: count // 2] + changes[-(count // 2) :])
        cuts, cut = [], 0
        for place, unit in enumerate(order):
            cut |= 1 << unit
            if place in chosen or units.count <= count:
                cuts.append(cut)
        return cuts

    def near(self, cut: int, count: int) -> Iterator[int]:
        """The cuts along `count` short random walks that start at `cut`."""
        units, draw = self._units, self._random
        member = units.membership([cut])[:, 0]
        start = member.tolist()
        onward, back = units.successors, units.predecessors
        bordering = np.unique(self._edges[member[self._edges[:, 0]] != member[self._edges[:, 1]]]).tolist()
        # Sources and sinks can move without bordering on anything.
        loose = [unit for unit in self._ends if not (onward[unit] if start[unit] else back[unit])]
        frontier = bordering + draw.sample(loose, min(len(loose), 1 + len(bordering) // 2))
        for _ in range(count if frontier else 0):
            inside, walked = list(start), cut
            unit = draw.choice(frontier)
            for _ in range(draw.choice((1, 2, 4, 8, 16))):
                # A unit enters with all that it needs, and leaves with all that needs it.
                was = inside[unit]
                stack = [unit]
                while stack:
                    other = stack.pop()
                    if inside[other] == was:
                        inside[other] = not was
                        walked ^= 1 << other
                        stack.extend(onward[other] if was else back[other])
                yield walked
                further = [other for other in (back[unit] if was else onward[unit]) if inside[other] == was]
                unit = draw.choice(further if further and draw.random() < 0.75 else frontier)
