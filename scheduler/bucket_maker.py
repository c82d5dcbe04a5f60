"""Makes buckets: compiles each, checks it with junk in the padding, and finds the sizes at which it pays."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trivium.graph.errors import DataError, UnsupportedError
from trivium.runtime.frame import StepFailure, StepRefusal
from trivium.scheduler.buckets import Bucket, Buckets, is_accelerated
from trivium.scheduler.table import PlanTable, Signature
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.report import TrustedPlan, Winners
from trivium.tuner.samples import Feed, UnfitSamples, made_up_feeds
from trivium.tuner.workload import Workload

if TYPE_CHECKING:
    from trivium.partitioner.plan_file import SavedBucket
    from trivium.scheduler.ladder import Point

logger = logging.getLogger(__name__)


class BucketMaker:
    """Each method takes a real request, and crops or pads it to the sizes that it needs."""

    def __init__(self, table: PlanTable, buckets: Buckets) -> None:
        self._table, self._buckets, self._tuner = table, buckets, table.tuner
        self.barred: set[Point] = set()
        """Sizes that the model or the device does not take, or at which padding changed the answer."""
        self.declined: set[Point] = set()
        """Sizes at which no accelerator won. None is likely to at smaller ones."""
        plan = table.tuner.constraints.options.plan
        self._unloaded: list[SavedBucket] = list(plan.buckets) if plan and table.tuner.is_open else []

    @property
    def is_loaded(self) -> bool:
        return not self._unloaded

    def make(self, point: Point, feed: Feed, budget: Budget | None, *, asked: bool) -> Steps[bool]:
        """Whether the sizes are settled now: with a bucket, or with the finding that none pays.

        Unless the caller `asked` for its device, a bucket gets only the requests on which it is faster.
        Without a `budget`, its plan is the first that the tuner gives.
        """
        table, padded = self._table, self._buckets.ladder.resized(feed, point)
        if padded is None or point in self.barred:
            return False
        try:
            route = table.fixed(self._buckets.signature(point))
            plan = (
                route.preferred if route else (yield from self._plan(Workload([padded], True), budget, asked))
            )
            if not is_accelerated(plan.plan) or not plan.specialised.fixed:
                (self.barred if asked else self.declined).add(point)
                return not asked
            yield Step("checking a bucket with junk in its padding", self._tuner.compile_seconds)
            if not self._ignores_junk(plan, point, feed):
                self.barred.add(point)
                return False
            least = 0 if asked or table.general is None else (yield from self._pays_from(plan, point, feed))
        except (DataError, UnsupportedError) as error:
            logger.info("there will be no bucket for %s: %s", self._buckets.ladder.describe(point), error)
            self.barred.add(point)
            return False
        if least is None:
            self.declined.add(point)
        else:
            table.install(plan)
            self._buckets.add(Bucket(point, least, signature=self._buckets.signature(point)))
        return True

    def divide(self, point: Point, feed: Feed, budget: Budget) -> Steps[None]:
        """Give an accelerator that takes open shapes the requests from some size, and the CPU the rest."""
        from trivium.tuner.crossover import Contender, crossover

        table, ladder, tuner = self._table, self._buckets.ladder, self._tuner
        if table.general is None:
            return
        general = table.general.preferred
        if is_accelerated(general.plan):
            others = frozenset(
                device.id for device in tuner.constraints.inventory.allowed if device.kind != "cpu"
            )
            light, heavy = (
                (yield from self._plan(Workload([feed], False, avoid=others), budget, True)),
                general,
            )
        else:
            light, heavy = (
                general,
                (yield from self._plan(Workload([feed], False, chosen=True), budget, True)),
            )
        if not is_accelerated(heavy.plan):
            return
        points = list(ladder.descending(point, padded=False))
        least = yield from crossover(
            tuner.constraints,
            Contender(light, partial(self._run, light)),
            Contender(heavy, partial(self._run, heavy)),
            list(map(ladder.work, points)),
            lambda index: ladder.cropped(feed, points[index]),
        )
        if heavy is general and least != 0:
            most = least or ladder.work(point) + 1
            self._buckets.add(Bucket(None, 0, most, open_route=table.route(light)))
        elif heavy is not general and least is not None:
            self._buckets.add(Bucket(None, least, open_route=table.route(heavy)))

    def load(self, feed: Feed | None) -> None:
        """Compile and verify the saved buckets. Any that made-up inputs do not suit waits for a request."""
        for saved in list(self._unloaded):
            try:
                self._load(saved, feed)
            except UnfitSamples as error:
                logger.info("a saved bucket has no inputs to be checked on: %s", error)
                if feed is None:
                    continue
            self._unloaded.remove(saved)

    def _load(self, saved: SavedBucket, feed: Feed | None) -> None:
        table, buckets, shapes = self._table, self._buckets, saved.plan.shapes
        if shapes is None:
            if feed is None:
                raise UnfitSamples("it takes any shapes")
            route = table.route(self._tuner.recall.load_saved(saved.plan, Workload([feed], False)))
            buckets.add(Bucket(None, saved.least_work, saved.most_work, open_route=route))
            return
        point = buckets.point(self._checked_signature(shapes))
        if point is None:
            raise DataError(
                f"the plan has a bucket with the shapes {dict(shapes)}, which the model does not take."
            )
        padded = feed and buckets.ladder.resized(feed, point)
        padded = padded or made_up_feeds(self._tuner.source, buckets.ladder.shapes(point), {})[0]
        plan = self._tuner.recall.load_saved(saved.plan, Workload([padded], True))
        if not self._ignores_junk(plan, point, padded):
            sizes = buckets.ladder.describe(point)
            raise UnsupportedError(
                f"padding changes the answers of the plan's bucket for {sizes}. Tune again."
            )
        table.install(plan)
        buckets.add(Bucket(point, saved.least_work, saved.most_work, buckets.signature(point)))

    def _checked_signature(self, shapes: Mapping[str, Sequence[int]]) -> Signature:
        types = self._tuner.source.types
        for name in self._tuner.open_inputs:
            if len(shapes.get(name, ())) != len(types[name].shape or ()):
                raise DataError(f"a bucket's field 'shapes.{name}' must give each size of {types[name]}.")
        return tuple(tuple(shapes[name]) for name in self._tuner.open_inputs)

    def _plan(self, workload: Workload, budget: Budget | None, alone: bool) -> Steps[TrustedPlan]:
        """Unless it stands `alone`, the plan must beat the general one, which is else the answer."""
        if budget is None:
            yield Step("compiling a bucket", self._tuner.compile_seconds)
            return self._tuner.first_plan(workload)
        general = None if alone else self._table.general
        best = None
        for event in self._tuner.tune(workload, budget, general and general.preferred, stepwise=False):
            if isinstance(event, Winners):
                best = event.plans[0]
            else:
                yield event
        assert best is not None
        return best

    def _ignores_junk(self, plan: TrustedPlan, point: Point, feed: Feed) -> bool:
        """Whether a smaller request, with junk around it, gets the reference's answer for it alone."""
        ladder = self._buckets.ladder
        inside = ladder.inside(point)
        if inside == point:
            return True
        request = ladder.resized(feed, inside)
        padded = request and ladder.resized(request, point, np.random.default_rng(0))
        if request is None or padded is None:
            return False
        outputs = dict(zip(self._tuner.source.outputs, self._run(plan, padded), strict=True))
        return self._tuner.accepts(request, ladder.padding.cut(outputs, request))

    def _pays_from(self, plan: TrustedPlan, point: Point, feed: Feed) -> Steps[int | None]:
        from trivium.tuner.crossover import Contender, crossover

        buckets, general = self._buckets, self._table.general
        assert general is not None
        full = buckets.ladder.resized(feed, point)
        assert full is not None
        points = list(buckets.ladder.descending(point, padded=True))

        def serve(request: Feed) -> object:
            return buckets.cut(self._run(plan, buckets.padded(point, request) or full), request)

        return (
            yield from crossover(
                self._tuner.constraints,
                Contender(general.preferred, partial(self._run, general.preferred)),
                Contender(plan, serve),
                list(map(buckets.ladder.work, points)),
                lambda index: buckets.ladder.cropped(full, points[index]),
            )
        )

    def _run(self, plan: TrustedPlan, feed: Feed) -> list[Any]:
        try:
            return plan.program.run(plan.inputs(self._table.inputs(feed)))
        except (StepFailure, StepRefusal) as trouble:
            raise UnsupportedError(str(trouble)) from trouble
