"""The plan table: which route serves which inputs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from trivium.scheduler.checks import LiveChecks
from trivium.scheduler.route import Route
from trivium.scheduler.statistics import Ledger
from trivium.tuner import policy
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import Feed
from trivium.tuner.tuner import Tuner

Signature = Hashable
"""Equal for inputs that one plan for fixed shapes takes."""


class PlanTable:
    """One general route for whatever the model takes, and a few for fixed shapes, which come first."""

    def __init__(self, tuner: Tuner, ledger: Ledger) -> None:
        self.tuner, self.ledger = tuner, ledger
        self.checks = LiveChecks(tuner, self.ledger)
        self.general: Route | None = None
        self.latest: Route | None = None
        """The route that reports describe: that of the latest request or, before any, of the samples."""
        self.room = max(
            1, min(policy.MOST_SHAPES, policy.MOST_SHAPE_BYTES // max(1, tuner.general.weight_bytes))
        )
        """How many routes for fixed shapes are kept. The least recently used goes."""
        self._fixed: OrderedDict[Signature, Route] = OrderedDict()
        self._lock = threading.Lock()
        position = tuner.source.inputs.index
        self._open = [position(name) for name in tuner.open_inputs]
        self._valued = [position(name) for name in tuner.shape_inputs]

    @property
    def is_full(self) -> bool:
        return len(self._fixed) >= self.room

    def signature(self, inputs: Sequence[Any]) -> Signature:
        return *[inputs[at].shape for at in self._open], *[inputs[at].tobytes() for at in self._valued]

    def shapes(self, signature: Signature) -> dict[str, tuple[int, ...]]:
        """Those of the inputs whose shapes are open."""
        assert isinstance(signature, tuple)
        return dict(zip(self.tuner.open_inputs, signature, strict=False))

    def feed(self, inputs: Sequence[Any]) -> Feed:
        return dict(zip(self.tuner.source.inputs, inputs, strict=True))

    def inputs(self, feed: Feed) -> list[Any]:
        return [feed[name] for name in self.tuner.source.inputs]

    def find(self, signature: Signature) -> Route | None:
        route = self._fixed.get(signature)
        if route is None:
            return self.general
        if route is not self.latest:
            with self._lock:
                if signature in self._fixed:
                    self._fixed.move_to_end(signature)
        return route

    def fixed(self, signature: Signature) -> Route | None:
        return self._fixed.get(signature)

    def fixed_routes(self) -> dict[Signature, Route]:
        with self._lock:
            return dict(self._fixed)

    def demote(self, signature: Signature) -> None:
        """Make this route the next to go."""
        with self._lock:
            if signature in self._fixed:
                self._fixed.move_to_end(signature, last=False)

    def install(self, plan: TrustedPlan) -> Route:
        """Put the plan in service, in place of any that took the same inputs."""
        specialised = plan.specialised
        shapes = [specialised.sizes[name] for name in self.tuner.open_inputs if specialised.fixed]
        signature = *shapes, *(specialised.values[name].tobytes() for name in specialised.values)
        with self._lock:
            old = self._fixed.get(signature) if specialised.fixed else self.general
            if old is not None and old.preferred is plan:
                return old
            route = self.route(plan)
            if specialised.fixed:
                self._fixed[signature] = route
                while len(self._fixed) > self.room:
                    self._fixed.popitem(last=False)
            else:
                self.general = route
            if old is not None and self.latest is old:
                self.latest = route
        for caution, message in plan.tuning.cautions.items():
            self.ledger.warn(caution, message)
        return route

    def remove(self, signature: Signature) -> None:
        """Send these shapes to the general route again."""
        with self._lock:
            if self._fixed.pop(signature, None) is self.latest:
                self.latest = self.general

    def route(self, plan: TrustedPlan, *, watch_speed: bool = True) -> Route:
        """A route that is counted in the graph's statistics, but that the table does not hold."""
        return Route(self.tuner, self.ledger, self.checks, plan, watch_speed=watch_speed)
