"""Counts the memory that streams' caches take as they grow, and finds the plans that no longer leave it."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trivium.graph.model import Model
from trivium.graph.state.caches import Cache
from trivium.partitioner.memory import overflows
from trivium.partitioner.state import with_rooms
from trivium.providers.growing import room_for
from trivium.runtime.plans import devices_of, skeleton
from trivium.runtime.program import Program
from trivium.tuner.report import TrustedPlan


@dataclass(frozen=True)
class Claim:
    """What one stream's caches take."""

    positions: int
    batch: int
    nbytes: Mapping[str, int]
    """By the input that each feeds."""


class Rooms:
    def __init__(self, model: Model, caches: Iterable[Cache]) -> None:
        self._itemsizes = {each: getattr(model.types[each.input].dtype, "itemsize", 1) for each in caches}
        self._claims = weakref.WeakKeyDictionary[object, Claim]()
        self.needed: Mapping[str, int] = {}
        """The sum of all claims. It is replaced, and never changed."""
        self._checked = weakref.WeakKeyDictionary[Program, int]()
        """The most bytes that each is known to leave room for."""
        self._lock = threading.Lock()

    def claim_for(self, feed: Mapping[str, Any], added: int, held: Claim | None) -> Claim | None:
        """What a stream takes after a step that adds so many positions. It is `held` while that is enough."""
        if (first := next(iter(self._itemsizes), None)) is None:
            return None
        shape = feed[first.input].shape
        length, batch = shape[first.axis] + added, shape[0] if first.axis else 1
        if held is not None and length <= held.positions and batch == held.batch:
            return held
        positions = room_for(length, held.positions if held and batch == held.batch else 0)
        nbytes = {}
        for cache, itemsize in self._itemsizes.items():
            shape = feed[cache.input].shape
            nbytes[cache.input] = (
                itemsize * positions * math.prod(shape[: cache.axis] + shape[cache.axis + 1 :])
            )
        return Claim(positions, batch, nbytes)

    def record(self, stream: object, claim: Claim | None) -> None:
        with self._lock:
            self._claims.pop(stream, None)
            if claim is not None:
                self._claims[stream] = claim
            claims = list(self._claims.values())
            self.needed = {
                cache.input: sum(each.nbytes[cache.input] for each in claims) for cache in self._itemsizes
            }

    def outgrow(self, trusted: TrustedPlan) -> bool:
        """Whether the caches no longer fit beside what this plan puts on their devices."""
        needed, plan = self.needed, trusted.plan
        if all(each.device.memory is None for each in plan.subgraphs):
            return False
        if self._checked.get(trusted.program, 0) >= (total := sum(needed.values())):
            return False
        free = {name: {device.id: 0.0} for name, device in plan.placement.items()}
        problem = skeleton(trusted.specialised, list(devices_of(plan)), free)
        if overflows(with_rooms(problem, needed), plan.subgraphs):
            return True
        self._checked[trusted.program] = total
        return False
