"""Gives inputs their first plan: when the graph is compiled, and when a request finds none."""

from __future__ import annotations

import copy
import dataclasses
import logging
import threading
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from trivium.graph.errors import DataError, ModelError, UnsupportedError
from trivium.runtime.heap import return_memory
from trivium.scheduler.route import Route
from trivium.scheduler.table import PlanTable
from trivium.tuner import policy
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.footprint import check_capacity, why_not_unasked
from trivium.tuner.reasons import Caution, Origin
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import Feed, UnfitSamples, guess_shapes, made_up_feeds
from trivium.tuner.workload import Workload

logger = logging.getLogger(__name__)


class General(Enum):
    """The state of the plan for any shapes."""

    UNKNOWN = auto()
    """There are no inputs yet to make it with."""
    LOADED = auto()
    SOON = auto()
    """A plan for fixed shapes answers first. This one is loaded in the background."""
    ON_DEMAND = auto()
    """It would hold heavy weights again, so it is loaded only for a request that needs it."""
    IMPOSSIBLE = auto()
    """The caller insists on devices that need fixed shapes."""


class Loader:
    def __init__(self, table: PlanTable) -> None:
        self._table, self._tuner, self._constraints = table, table.tuner, table.tuner.constraints
        self.general = General.UNKNOWN
        self.first: Workload | None = None
        """The samples, the made-up inputs or the first request that the first plan was checked on."""
        self._lock = threading.RLock()

    def start(self, samples: Sequence[Feed], budget: Budget) -> None:
        """Do what can be done before the first request."""
        tuner, options = self._tuner, self._constraints.options
        background = bool(options.background) and self._constraints.may_measure
        if options.plan is not None and options.plan.shapes is not None:
            samples = [
                feed for feed in samples if tuner.recall.fits_saved_plan(Workload([feed], tuner.is_open))
            ]
        if samples:
            self._open(Workload(copy.deepcopy(samples), False, chosen=True), None if background else budget)
            return
        if background:
            started = self._start_without_inputs() or self._start_on_made_up(None)
        else:
            # Without inputs to make up, tuning would fall into the first call.
            started = self._start_on_made_up(budget) or (self._answers_first and self._start_without_inputs())
        if not started:
            self._check_support()

    def route_for(self, inputs: Sequence[Any], budget: Budget) -> Route:
        """A route for the first inputs, or for some that the table has none for."""
        table, feed = self._table, self._table.feed(inputs)
        with self._lock:
            if table.latest is None and self.general is General.LOADED:
                self.first = Workload([copy.deepcopy(feed)], False)
                check_capacity(self._tuner.specialise_for(self.first).sized)
            elif table.latest is None:
                self._open(Workload([copy.deepcopy(feed)], False), None if self._answers_first else budget)
            route = table.find(table.signature(inputs)) or self._load_general()
            return route or table.install(self._tuner.first_plan(Workload([feed], True)))

    def loading_general(self) -> Steps[None]:
        yield Step("compiling the plan for other shapes")
        with self._lock:
            self._load_general()

    @property
    def _answers_first(self) -> bool:
        return self._constraints.options.background is not False and self._constraints.may_measure

    def _start_without_inputs(self) -> bool:
        """Load the cached plan or the model on the reference, unless some shapes may have a better one."""
        tuner, workload = self._tuner, Workload.without_inputs()
        if tuner.is_open and (
            self._constraints.wants_fixed_shapes or tuner.recall.recorded(workload).has_fixed_plans
        ):
            return False
        if not tuner.is_open:
            check_capacity(tuner.general)
        if (plan := tuner.known_plan(workload)) is None:
            return False
        route, self.general = self._table.install(plan), General.LOADED
        self._table.latest = None if tuner.is_open else route
        return True

    def _start_on_made_up(self, budget: Budget | None) -> bool:
        """If the model or a saved plan fixes the shapes."""
        tuner, plan = self._tuner, self._constraints.options.plan
        shapes, values = guess_shapes(tuner.source), {}
        if plan is not None and plan.shapes is not None:
            shapes |= {name: tuple(shape) for name, shape in plan.shapes.items()}
            values = {
                n: np.asarray(v, tuner.source.types[n].dtype) for n, v in plan.values.items() if n in shapes
            }
        elif tuner.is_open:
            return False
        try:
            if reason := why_not_unasked(tuner.specialise(shapes, values).model):
                raise UnfitSamples(reason)
            self._open(Workload(made_up_feeds(tuner.source, shapes, values), False, made_up=True), budget)
        except UnfitSamples as error:
            logger.info("made-up inputs will not do, so the first call's are used: %s", error)
            return False
        return True

    def _check_support(self) -> None:
        """Refuse now what no input could make run."""
        tuner = self._tuner
        if self._constraints.options.plan is not None:
            tuner.provisional()
            return
        known = tuner.recall.recorded(Workload.without_inputs())
        if tuner.shape_inputs or known.winners or known.has_fixed_plans:
            return
        if not tuner.runs_on_reference(tuner.specialise({}, None)):
            try:
                tuner.provisional()
            except (DataError, ModelError) as error:
                logger.debug("the guessed sizes do not suit the model: %s", error)

    def _open(self, general: Workload, budget: Budget | None) -> None:
        """Make the first plans, tuned within the budget or, without one, at once."""
        table, tuner = self._table, self._tuner
        self.first, self.general = general, General.SOON
        try:
            if not tuner.is_open:
                table.latest, self.general = table.install(self._plan(general, budget)), General.LOADED
            else:
                table.latest = self._open_both(tuner.sharing_reference(general), budget)
        except BaseException:
            self.first, self.general, table.general = None, General.UNKNOWN, None
            raise

    def _open_both(self, general: Workload, budget: Budget | None) -> Route:
        """The plan for any shapes and, where that is or may be better, one for the first feed's."""
        table, tuner, constraints = self._table, self._tuner, self._constraints
        fixed = dataclasses.replace(general, fixed=True)
        heavy = general.chosen and tuner.general.weight_bytes > policy.SPARE_BYTES
        if heavy and len({table.signature(table.inputs(feed)) for feed in general.feeds}) == 1:
            self.general = General.ON_DEMAND
        frugal, wanted, earlier = (
            self.general is General.ON_DEMAND,
            constraints.options.budget,
            tuner.recall.recorded(fixed),
        )
        cached = earlier.has_own_plan and (
            earlier.is_finished(wanted) or (budget is None and earlier.budget != 0)
        )
        if cached or tuner.recall.fits_saved_plan(fixed):
            return table.install(self._plan(fixed, budget))
        known = tuner.recall.recorded(general).is_finished(wanted)
        route = self._load_general(
            general, budget and budget.share(1.0 if known else self._general_share(fixed))
        )
        # A first call whose plan for open shapes is known already must not wait on tuning.
        competes = budget is not None and constraints.may_measure and (general.chosen or not known)
        if route is None or constraints.wants_fixed_shapes:
            plan = self._plan(fixed, budget)
        elif competes and budget is not None and route.preferred.tuning.origin is not Origin.TINY:
            plan = tuner.plan(fixed, budget, route.preferred)
        else:
            return route
        if frugal and route is not None and plan is not route.preferred:
            table.general, self.general, route = None, General.ON_DEMAND, None
            return_memory(tuner.source)
        return table.install(plan)

    def _general_share(self, fixed: Workload) -> float:
        """The part of the budget for the general plan. The rest is for the plan for fixed shapes."""
        if not self._tuner.gains_from_fixing(fixed):
            return 1.0
        return 0.2 if self._constraints.wants_fixed_shapes else 0.5

    def _load_general(self, workload: Workload | None = None, budget: Budget | None = None) -> Route | None:
        workload = workload or self.first
        if self.general in (General.SOON, General.ON_DEMAND) and workload is not None:
            try:
                self._table.install(self._plan(workload, budget))
                self.general = General.LOADED
            except UnsupportedError as error:
                if self._tuner.recall.fits_saved_plan(workload):
                    raise
                logger.info("each new shape will be compiled as it comes: %s", error)
                self.general = General.IMPOSSIBLE
                self._warn_of_steps(error)
        return self._table.general

    def _warn_of_steps(self, error: UnsupportedError) -> None:
        """A cache gives every step new shapes. Devices that need static ones have chunks and buckets."""
        phase, devices = self._constraints.phase, self._constraints.inventory.allowed
        if phase is not None and phase.rooms and all(device.takes_open_shapes for device in devices):
            self._table.ledger.warn(
                Caution.STEPS_COMPILE,
                "Trivium has no plan that keeps this stream's caches on a device, so each step needs a "
                f"compile of its own. Allow more memory or another device. The cause: {error}",
            )

    def _plan(self, workload: Workload, budget: Budget | None) -> TrustedPlan:
        return self._tuner.first_plan(workload) if budget is None else self._tuner.plan(workload, budget)
