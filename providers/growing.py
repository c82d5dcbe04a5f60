"""A host array with room to grow along one axis, for an engine that appends to a cache in place."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

_STEP = 256
"""Room comes in multiples of so many positions."""


def room_for(length: int, present_room: int) -> int:
    """The positions to allocate for a cache that has outgrown its room. Doubling keeps the copies cheap."""
    return -(-max(length, 2 * present_room, 1) // _STEP) * _STEP


@dataclass(slots=True)
class GrowingArray:
    """The first `length` positions of `room`. One that is longer may share the room."""

    room: np.ndarray
    axis: int
    length: int
    views: dict[object, Any] = field(default_factory=dict)
    """An engine's own handles of the room, which it need then make only once."""

    @classmethod
    def of(cls, array: np.ndarray, axis: int) -> GrowingArray:
        """A copy of an array, with room for more."""
        return cls(array, axis, array.shape[axis])._moved(room_for(array.shape[axis] + 1, 0))

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.room.shape)
        shape[self.axis] = self.length
        return tuple(shape)

    @property
    def array(self) -> np.ndarray:
        """A view."""
        return self.room[(slice(None),) * self.axis + (slice(self.length),)]

    def extended(self, length: int) -> GrowingArray:
        """The same followed by more positions, which are for the caller to fill."""
        room = self.room.shape[self.axis]
        roomy = self if length <= room else self._moved(room_for(length, room))
        return GrowingArray(roomy.room, self.axis, length, roomy.views)

    def _moved(self, positions: int) -> GrowingArray:
        shape = (*self.room.shape[: self.axis], positions, *self.room.shape[self.axis + 1 :])
        moved = GrowingArray(np.zeros(shape, self.room.dtype), self.axis, self.length)
        moved.array[...] = self.array
        return moved
