"""Sends each call to the plan for its shapes, and tunes for shapes that recur."""

from __future__ import annotations

import copy
import dataclasses
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trivium.graph.errors import DataError, ModelError, UnsupportedError
from trivium.providers.interface import HOST, Device
from trivium.scheduler.background import Background
from trivium.scheduler.failover import Failover
from trivium.tuner.budget import Budget
from trivium.tuner.compiler import Compiler
from trivium.tuner.evidence import Deployment, Outcome
from trivium.tuner.footprint import why_not_unasked
from trivium.tuner.heap import return_memory
from trivium.tuner.planning import Planning, is_tiny, runs_on_reference, stays_put
from trivium.tuner.samples import Feed, UnfitSamples, guess_shapes, make_up
from trivium.tuner.tuner import Order, Tuner

logger = logging.getLogger(__name__)

MOST_SHAPES = 8
_MOST_SHAPE_BYTES = 2 << 30
"""Each plan for fixed shapes holds the weights again, so large models get fewer than `MOST_SHAPES`."""
_SPARE_BYTES = 64 << 20
"""Larger weights are not held twice for shapes that the caller's samples give no sign of."""
_MOST_TALLIES = 1024
_LEAST_CALLS = 8
_LEAST_SECONDS, _PAYBACK = 1.0, 10.0
"""A shape is tuned once calls with it have taken at least a second, and ten times what tuning takes."""


class Route:
    """One plan with its failover. It takes all of the model's inputs, whichever the plan still needs."""

    def __init__(
        self, tuner: Tuner, deployment: Deployment, warned: set[str], *, watch_speed: bool = True
    ) -> None:
        instance = deployment.instance

        def without(devices: frozenset[str], inputs: Sequence[Any]) -> Deployment:
            feed = {**instance.values, **dict(zip(instance.model.inputs, inputs, strict=True))}
            return tuner.deploy(Order([feed], instance.fixed, avoid=devices), Budget(0))

        names = tuner.source.inputs
        needed = deployment.program.model.inputs
        self._positions = None if needed == names else [names.index(name) for name in needed]
        terms = tuner.terms
        placed = bool(terms.options.pin or terms.inventory.has_preference or terms.options.plan)
        watch_speed = watch_speed and not placed
        self.failover = Failover(
            deployment,
            without,
            tuner.rebuild,
            watch_speed=watch_speed,
            usual=deployment.evidence.measured,
            warned=warned,
        )
        if self._positions is None:
            self.run = self.failover.run

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        assert self._positions is not None
        return self.failover.run([inputs[position] for position in self._positions])


@dataclass
class _Tally:
    calls: int = 0
    seconds: float = 0.0


class Router:
    """Until there are inputs to tune on, which may be the first call's, it has only a provisional plan."""

    def __init__(
        self,
        tuner: Tuner,
        samples: Sequence[Feed],
        budget: Budget,
        later: Callable[[], AbstractContextManager[Budget]],
    ) -> None:
        """`budget` is for tuning now; `later` makes one for tuning on the first call."""
        self._later = later
        self.tuner = tuner
        self.background = Background()
        self.latest: Route | None = None
        """The route of the latest call."""
        self.feeds: Sequence[Feed] = ()
        """The inputs that the first plan was verified on, which any replica must pass too."""
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._only: Route | None = None
        self._general: Route | None = None
        self._has_general, self._has_answered = True, False
        self._frugal = False
        """Whether the plan for open shapes is compiled only when a call needs it."""
        self._general_order: Order | None = None
        self._fixed: OrderedDict[Hashable, Route] = OrderedDict()
        self._tallies: dict[Hashable, _Tally] = {}
        self._in_flight = 0
        self._tuning_seconds = 0.0
        self.room = max(1, min(MOST_SHAPES, _MOST_SHAPE_BYTES // max(1, tuner.general.weight_bytes)))
        position = tuner.source.inputs.index
        self._open = [position(name) for name in tuner.open_inputs]
        self._valued = [position(name) for name in tuner.shape_inputs]
        plan = tuner.terms.options.plan
        if plan is not None and plan.shapes is not None:
            samples = [feed for feed in samples if tuner.fits_saved_plan(Order([feed], tuner.is_open))]
        if samples:
            self._start(samples, budget, chosen=True)
        elif not self._start_unaided(budget):
            self._check_support()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if self._only is not None:
            self.latest = self._only  # A dispatch on device tensors may have reported its own plan.
            return self._only.run(inputs)
        signature = self.signature(inputs)
        route = self._fixed.get(signature)
        if route is None:
            return self._run_unfixed(signature, inputs)
        if route is not self.latest:
            with self._lock:
                if signature in self._fixed:
                    self._fixed.move_to_end(signature)
            self.latest = route
        outputs = route.run(inputs)
        if self._general_order is not None and not self._frugal:
            # Not after the first call: a process that makes only one would wait for this as it exits.
            if self._has_answered:
                self.background.start("compiling the plan for other shapes", self._prepare_general)
            self._has_answered = True
        return outputs

    def route(self, inputs: Sequence[Any]) -> Route:
        """The route that these inputs would take now, after tuning if nothing has been tuned yet."""
        signature = self.signature(inputs)
        with self._lock:
            if self.latest is None:
                with self._later() as budget:
                    self._start([copy.deepcopy(self._feed(inputs))], budget, chosen=False)
            route = self._only or self._fixed.get(signature) or self._general_route()
            return route or self._fix(signature, Order([self._feed(inputs)], True), Budget(0))

    def signature(self, inputs: Sequence[Any]) -> Hashable:
        """Equal for inputs that one plan for fixed shapes takes."""
        return *[inputs[at].shape for at in self._open], *[inputs[at].tobytes() for at in self._valued]

    def ready_route(self, signature: Hashable) -> Route | None:
        """The route that such inputs take now, unless a better one is due to replace it."""
        return self._only or self._fixed.get(signature) or self.general

    @property
    def general(self) -> Route | None:
        """The route for any shapes, unless it only stands in until each shape has its own."""
        return None if self._general is None or self._wants_fixed() else self._general

    def has_accelerated_route(self, signature: Hashable) -> bool:
        route = self._fixed.get(signature)
        return route is not None and route.failover.active.program.plan.kinds not in ((), ("cpu",))

    def replica_route(self, deployment: Deployment) -> Route:
        """A replica that turns slow just gets less work, so its speed is not watched."""
        return Route(self.tuner, deployment, self._warned, watch_speed=False)

    def resident(
        self, feed: Feed, input_homes: Mapping[str, Device], output_homes: Mapping[str, Device], *, real: bool
    ) -> Deployment:
        """A plan for these shapes with some inputs and outputs in device memory. The caller keeps it.

        Unless the feed is `real`, only its shapes and its shape-fixing values count, and the rest is made up.
        """
        feeds = [feed]
        if not real:
            shapes = {name: value.shape for name, value in feed.items()}
            feeds = self._made_up(shapes, {name: feed[name] for name in self.tuner.shape_inputs})
        order = Order(feeds, True, input_homes=input_homes, output_homes=output_homes)
        return self.tuner.deploy(order, Budget(self.tuner.terms.options.budget))

    def outcome(self) -> Outcome:
        """The plan of the latest call."""
        if self.latest is None:
            return self._provisional
        failover = self.latest.failover
        return dataclasses.replace(failover.active.outcome, avoided=dict(failover.avoided))

    @cached_property
    def _provisional(self) -> Outcome:
        """What estimates alone would choose, at guessed sizes. It is never run."""
        tuner, shapes = self.tuner, guess_shapes(self.tuner.source)
        if tuner.terms.options.plan is not None:
            return tuner.restore()
        failure = None
        for values in (None, {}):
            try:
                planning = Planning(tuner.terms, tuner.form(shapes if values is not None else {}, values))
                instance, plan = planning.estimate(tuner.terms.inventory.reference)
                return Outcome(
                    instance, plan, planning.evidence(instance, "provisional: the first call's inputs decide")
                )
            except UnsupportedError as error:
                failure = error
        assert failure is not None
        raise failure

    def _start_unaided(self, budget: Budget) -> bool:
        """Tune on made-up inputs, if the model or a saved plan fixes their shapes."""
        tuner, plan = self.tuner, self.tuner.terms.options.plan
        shapes, values = guess_shapes(tuner.source), {}
        if plan is not None and plan.shapes is not None:
            shapes |= {name: tuple(shape) for name, shape in plan.shapes.items()}
            values = {
                n: np.asarray(v, tuner.source.types[n].dtype) for n, v in plan.values.items() if n in shapes
            }
        elif tuner.is_open:
            return False
        try:
            if reason := why_not_unasked(tuner.form(shapes, values).model):
                raise UnfitSamples(reason)
            feeds = self._made_up(shapes, values)
            self._start(feeds, budget, chosen=False, made_up=True)
        except UnfitSamples as error:
            logger.info("made-up inputs will not do, so the first call's are used: %s", error)
            return False
        return True

    def _made_up(self, shapes: Mapping[str, tuple[int, ...]], values: Feed) -> list[Feed]:
        return [make_up(self.tuner.source, shapes, seed) | dict(values) for seed in range(2)]

    def _check_support(self) -> None:
        """Refuse now what no input could make run."""
        tuner = self.tuner
        if tuner.terms.options.plan is not None:
            self.outcome()
        elif tuner.shape_inputs or tuner.remembered(Order([{}], False)) is not None:
            return
        elif not runs_on_reference(tuner.terms, tuner.form({}, None)):
            try:
                self.outcome()
            except (DataError, ModelError) as error:
                logger.debug("the guessed sizes do not suit the model: %s", error)

    def _start(self, feeds: Sequence[Feed], budget: Budget, *, chosen: bool, made_up: bool = False) -> None:
        tuner = self.tuner
        self.feeds = copy.deepcopy(feeds) if chosen else feeds
        verifier = tuner.verifier(feeds, Compiler(tuner.terms.store))
        verifier.made_up = made_up
        general, fixed = (Order(feeds, each, chosen, verifier=verifier) for each in (False, True))
        if not tuner.is_open:
            self.latest = self._only = self._new_route(tuner.deploy(general, budget))
            return
        signature = self.signature([feeds[0][name] for name in tuner.source.inputs])
        record = tuner.remembered(fixed)
        self._general_order = general
        heavy = tuner.general.weight_bytes > _SPARE_BYTES
        self._frugal = chosen and heavy and all(map(tuner.instance(fixed).takes, feeds))
        if tuner.fits_saved_plan(fixed) or (record is not None and record.plan is not None):
            # The plan for other shapes can wait, so that this process answers sooner.
            self._fix(signature, fixed, budget)
            return
        known = tuner.remembered(general) is not None
        alone = known or (stays_put(tuner.terms) and is_tiny(tuner.terms, tuner.instance(general)))
        share = 1.0 if alone or not tuner.gains_from_fixing(fixed) else 0.2 if self._wants_fixed() else 0.5
        route = self._general_route(budget.share(share))
        # A first call whose plan for open shapes is known already must not wait on tuning.
        racing = budget.seconds > 0 and (chosen or not known) and tuner.terms.options.plan is None
        if route is None or self._wants_fixed() or (racing and (record or not self.is_settled(route))):
            if self._fix(signature, fixed, budget) is not route and route is not None and self._frugal:
                self._general, self._general_order, route = None, general, None
                return_memory(tuner.source)
        else:
            self.latest = route
        self._tuning_seconds = budget.spent / 2

    def is_settled(self, route: Route) -> bool:
        """Whether it is too small to gain from any tuning."""
        terms = self.tuner.terms
        return is_tiny(terms, route.failover.active.instance) and stays_put(terms)

    def _general_route(self, budget: Budget | None = None) -> Route | None:
        """The plan for any shapes, unless the caller insists on devices that need static ones."""
        if self._general is None and self._has_general:
            assert self._general_order is not None
            try:
                self._general = self._new_route(self.tuner.deploy(self._general_order, budget or Budget(0)))
            except UnsupportedError as error:
                if self.tuner.fits_saved_plan(self._general_order):
                    raise
                logger.info("each new shape will be compiled as it comes: %s", error)
                self._has_general = False
            self._general_order = None
        return self._general

    def _prepare_general(self) -> None:
        with self._lock:
            self._general_route()

    def _wants_fixed(self) -> bool:
        """Whether the caller favours a device that takes only static shapes."""
        terms = self.tuner.terms
        tiers = terms.inventory.preferences() if terms.inventory.has_preference else []
        favoured = terms.options.plan is None and any(d.space != HOST for _, tier in tiers for d in tier)
        return favoured or terms.options.profile is not None

    def _fix(self, signature: Hashable, order: Order, budget: Budget) -> Route:
        general = self._general
        rival = None if general is None or self._wants_fixed() else general.failover.active
        if general is not None and general.failover.avoided:
            order = dataclasses.replace(order, avoid=frozenset(general.failover.avoided))
        deployment = self.tuner.deploy(order, budget, rival)
        route = general if general is not None and deployment is rival else self._new_route(deployment)
        with self._lock:
            self._fixed[signature] = route
            own = [key for key, each in self._fixed.items() if each is not general]
            for key in own[: -self.room] + list(self._fixed)[:-_MOST_TALLIES]:
                self._fixed.pop(key, None)
            self.latest = self.latest or route
        return route

    def _run_unfixed(self, signature: Hashable, inputs: Sequence[Any]) -> list[Any]:
        route = self.latest = self._general or self.route(inputs)
        if route is not self._general:
            return route.run(inputs)
        self._in_flight += 1
        start = time.perf_counter()
        try:
            outputs = route.run(inputs)
            seconds = (time.perf_counter() - start) / max(1, self._in_flight)
        finally:
            self._in_flight -= 1
        if len(self._tallies) >= _MOST_TALLIES:
            self._tallies.clear()
        tally = self._tallies.setdefault(signature, _Tally())
        tally.calls += 1
        tally.seconds += seconds
        if tally.calls >= 2 and self._is_due(tally):
            self._tallies.pop(signature, None)
            order = Order([copy.deepcopy(self._feed(inputs))], True)
            self.background.start(
                "tuning for a shape that recurs", lambda: self._specialise(signature, order)
            )
        return outputs

    def _is_due(self, tally: _Tally) -> bool:
        options = self.tuner.terms.options
        if self._wants_fixed():
            # With the cache full, a shape must prove itself before it displaces another.
            return len(self._fixed) < self.room or tally.calls >= 4 * _LEAST_CALLS
        worthwhile = max(_LEAST_SECONDS, _PAYBACK * self._tuning_seconds)
        return (
            options.budget > 0
            and options.plan is None
            and tally.calls >= _LEAST_CALLS
            and tally.seconds > worthwhile
        )

    def _specialise(self, signature: Hashable, order: Order) -> None:
        budget = Budget(self.tuner.terms.options.budget)
        try:
            self._fix(signature, order, budget)
        finally:
            self._tuning_seconds = max(self._tuning_seconds, budget.spent)

    def _new_route(self, deployment: Deployment) -> Route:
        return Route(self.tuner, deployment, self._warned)

    def _feed(self, inputs: Sequence[Any]) -> Feed:
        return dict(zip(self.tuner.source.inputs, inputs, strict=True))
