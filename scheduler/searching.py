"""The job that tunes for latency: it picks the inputs, drives the tuner, and installs each winner."""

from __future__ import annotations

import dataclasses
import logging

from trivium.graph.errors import DataError, UnsupportedError
from trivium.runtime.heap import return_memory
from trivium.scheduler.table import PlanTable
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.footprint import why_not_unasked
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import Feed, UnfitSamples, guess_shapes, made_up_feeds
from trivium.tuner.workload import Workload

logger = logging.getLogger(__name__)


def searching(
    table: PlanTable, first: Workload | None, request: Feed | None, budget: Budget | None, *, fixed: bool
) -> Steps[None]:
    """Tune for the request's shapes if `fixed`, and else for any. `first` is the first plan's workload."""
    tuner, feeds = table.tuner, [] if request is None else [request]
    # The budget is made here, so that its clock does not run while the job waits for its first step.
    budget = budget or Budget(tuner.constraints.options.budget)
    if first is not None and first.chosen:
        signatures = {table.signature(table.inputs(feed)) for feed in (first.feeds[0], *feeds)}
        if not fixed or len(signatures) == 1:
            yield from _tuning(table, dataclasses.replace(first, fixed=fixed), budget)
            return
    if not tuner.is_open and not why_not_unasked(tuner.general):
        # One request may be a warm-up of zeros, which would check nothing.
        try:
            made_up = made_up_feeds(tuner.source, guess_shapes(tuner.source), {})
            yield from _tuning(table, Workload([*feeds, *made_up], False), budget)
            return
        except (UnfitSamples, UnsupportedError) as error:
            logger.info("made-up inputs will not do: %s", error)
    if not feeds:
        raise DataError("there are no inputs to tune on. Run the graph once, or compile it with samples=.")
    yield from _tuning(table, Workload(feeds, fixed), budget)


def _tuning(table: PlanTable, workload: Workload, budget: Budget) -> Steps[None]:
    yield from _installing(table, workload, budget)
    yield Step("freeing memory")
    return_memory(table.tuner.source)


def _installing(table: PlanTable, workload: Workload, budget: Budget) -> Steps[None]:
    for event in table.tuner.tune(workload, budget, _in_use(table, workload)):
        if isinstance(event, Step):
            yield event
        elif workload.fixed and not event.plans[0].specialised.fixed:
            table.remove(table.signature(table.inputs(workload.feeds[0])))
        else:
            table.install(event.plans[0])


def _in_use(table: PlanTable, workload: Workload) -> TrustedPlan | None:
    """The plan that serves it now, unless it only stands in for a device that the caller wants."""
    route = table.general
    if workload.fixed:
        own = table.fixed(table.signature(table.inputs(workload.feeds[0])))
        route = own or (None if table.tuner.constraints.wants_fixed_shapes else route)
    return route and route.preferred
