"""Places tensors in shared buffers, so that those never alive together use the same bytes."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Lifetime:
    nbytes: int
    first: int
    last: int
    """The last step that uses it, inclusive."""


@dataclass(frozen=True)
class Layout(Generic[Key]):
    sizes: tuple[int, ...]
    """Of each buffer."""
    places: Mapping[Key, tuple[int, int]]
    """The buffer and the offset of each tensor."""


def place(lifetimes: Mapping[Key, Lifetime], alignment: int, largest: int) -> Layout[Key]:
    """Largest first, each in the lowest gap that its contemporaries leave. No buffer exceeds `largest`."""
    buffers: list[list[tuple[int, int, int, int]]] = []
    places: dict[Key, tuple[int, int]] = {}
    for key, life in sorted(lifetimes.items(), key=lambda item: (-item[1].nbytes, item[1].first)):
        for number, taken in enumerate([*buffers, []]):
            offset = 0
            for start, end, first, last in taken:
                if first <= life.last and life.first <= last:
                    if offset + life.nbytes <= start:
                        break
                    offset = max(offset, -(-end // alignment) * alignment)
            if offset + life.nbytes <= largest or not taken:
                if not taken:
                    buffers.append(taken)
                bisect.insort(taken, (offset, offset + life.nbytes, life.first, life.last))
                places[key] = (number, offset)
                break
    return Layout(tuple(max(end for _, end, _, _ in taken) for taken in buffers), places)


def live_peak(lifetimes: Mapping[Key, Lifetime]) -> int:
    """The largest sum of the sizes of tensors that are alive together: no layout can be smaller."""
    changes = [(life.first, life.nbytes) for life in lifetimes.values()]
    changes += [(life.last + 1, -life.nbytes) for life in lifetimes.values()]
    peak = total = 0
    for _, change in sorted(changes):
        total += change
        peak = max(peak, total)
    return peak
