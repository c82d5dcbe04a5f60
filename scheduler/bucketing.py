"""Decides from the traffic which buckets a graph gets, and when."""

from __future__ import annotations

import copy
import logging
import threading
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from trivium.graph.errors import DataError, UnsupportedError
from trivium.providers.interface import HOST, Device
from trivium.runtime.plans import devices_of
from trivium.scheduler.bucket_maker import BucketMaker
from trivium.scheduler.buckets import Buckets, is_accelerated
from trivium.scheduler.loading import General, Loader
from trivium.scheduler.table import PlanTable, Signature
from trivium.scheduler.worker import WORKER, Job
from trivium.tuner import policy
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.reasons import Origin
from trivium.tuner.samples import Feed
from trivium.tuner.workload import Workload

if TYPE_CHECKING:
    from trivium.scheduler.ladder import Point

logger = logging.getLogger(__name__)

_KEPT_BYTES = 16 << 20
"""A larger request is copied only when a job is about to use it."""
_KEPT_GROWTH = 1.25
_MUST_SERVE = 1e6
"""How many times its work a request counts for, off the device that the caller asked for."""


class Bucketing:
    """Requests that miss a device which the caller asked for get a bucket at once. Others must earn it."""

    def __init__(self, table: PlanTable, loader: Loader, buckets: Buckets) -> None:
        self._table, self._loader, self._buckets, self._tuner = table, loader, buckets, table.tuner
        self._constraints = table.tuner.constraints
        self._maker = BucketMaker(table, buckets)
        self._recent: deque[Signature] = deque(maxlen=policy.BUCKET_TRAFFIC)
        self._misses: Counter[Hashable] = Counter()
        self._samples: dict[Hashable, Feed] = {}
        """The largest request of each recent family, to check and time buckets on."""
        self._job: Job | None = None
        self._interval = self._countdown = policy.LEAST_CALLS
        self._served = self._spent = 0.0
        self._divided_at = 0
        """The work at which an accelerator that takes open shapes was last tried."""
        self._refusal = ""
        """Why the preferred device does not take the model even with its shapes fixed."""
        self._lock = threading.RLock()

    @property
    def seconds(self) -> float:
        return self._spent + (self._job.spent if self._job else 0.0)

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.is_done

    @property
    def is_asked(self) -> bool:
        """Whether the caller wants a device that the plan for open shapes does not, or cannot, use."""
        if self._loader.general is General.IMPOSSIBLE:
            return True
        general, options = self._table.general, self._constraints.options
        if options.plan is not None or self._refusal:
            return False
        if self._constraints.prefers_static_device:
            return True
        # A device that takes open shapes, but not this model's, may yet take it with fixed ones.
        is_left_out = general is not None and bool(general.preferred.tuning.unhonoured)
        return is_left_out and any(
            each.space != HOST for each in self._constraints.inventory.preferences()[0][1]
        )

    @property
    def _has_preferred_plan(self) -> bool:
        """Whether every shape already runs where the caller wants it, so that no other plan may take any."""
        general, inventory = self._table.general, self._constraints.inventory
        if general is None or not inventory.has_preference or self.is_asked:
            return False
        preferred = {device for _, tier in inventory.preferences() for device in tier}
        return not general.preferred.tuning.unhonoured and not preferred.isdisjoint(
            devices_of(general.preferred.plan)
        )

    @property
    def is_prompt(self) -> bool:
        """Whether buckets wait for no allowance: the caller asked for them, or a profile decides for free."""
        return self.is_asked or self._constraints.options.profile is not None

    def start(self, samples: Sequence[Feed], budget: Budget) -> None:
        """Load the saved buckets, or make those that samples of several shapes call for."""
        self._maker.load(samples[0] if samples else None)
        inputs = list(map(self._table.inputs, samples))
        signatures = list(map(self._table.signature, inputs))
        if len(set(signatures)) > 1 and self.is_prompt and not self._constraints.options.background:
            for signature, each in zip(signatures, inputs, strict=True):
                self._recent.append(signature)
                self._keep(self._family(signature, each), each)
            self._finish_all(budget, None)

    def prepare(self, signature: Signature, inputs: Sequence[Any], budget: Budget) -> None:
        """Make a bucket while the request waits, if it would have to wait for a plan anyway."""
        with self._lock:
            feed, is_first = self._table.feed(inputs), self._table.latest is None
            self._maker.load(feed)
            point = self._point(signature, inputs) if self.is_asked else None
            if point is None or self._buckets.find(signature) is not None:
                return
            if not is_first:
                WORKER.finish(Job("making a bucket", self._cover(feed, None)), budget)
            elif self._constraints.options.background is not False:
                WORKER.finish(Job("making a bucket", self._open(point, feed, budget)), budget)

    @property
    def is_awaited(self) -> bool:
        """Whether a request without a bucket must `prepare` one."""
        if self._table.latest is None:
            return self._tuner.is_open and (self.is_asked or not self._maker.is_loaded)
        return self._loader.general is General.IMPOSSIBLE or not self._maker.is_loaded

    def observe(self, signature: Signature, inputs: Sequence[Any], seconds: float) -> None:
        """Note a request that had no plan for exactly its shapes, or whose plan is a bucket."""
        prompt = self.is_prompt
        if not (prompt or self._constraints.may_measure) or not self._lock.acquire(blocking=False):
            return
        try:
            is_new = not self._recent or signature != self._recent[-1]
            self._recent.append(signature)
            self._served += seconds
            self._countdown -= 1
            family = self._family(signature, inputs) if prompt else None
            is_due = prompt and not self._is_settled(signature, inputs) and self._is_missed(family)
            is_due = not self.is_busy and (is_due or (self._countdown <= 0 and (prompt or self._may_pay())))
            # Each step of a stream has new shapes, and so many inputs that even weighing them would slow it.
            is_new &= prompt or family not in self._samples or not self._tuner.source.carried
            if is_due or (is_new and _nbytes(inputs) <= _KEPT_BYTES):
                self._keep(family, inputs)
            if is_due:
                self._misses.pop(family, None)
                self._interval = self._countdown = min(2 * self._interval, policy.LONGEST_REVIEW)
                budget = None if prompt else Budget(self._constraints.options.budget)
                steps = self._review(self._samples[family], budget, policy.LEAST_CALLS)
                self._spent, self._served = self.seconds, 0.0
                self._job = WORKER.add(Job("making buckets", steps, paid=not prompt))
        finally:
            self._lock.release()

    def finish(self, budget: Budget) -> None:
        """Make now every bucket that the traffic so far calls for."""
        with self._lock:
            if self._job is not None:
                WORKER.finish(self._job, budget)
            if self.is_prompt or (self._constraints.may_measure and self._may_use_accelerator()):
                self._finish_all(budget, budget if self._constraints.may_measure else None)

    def cancel(self) -> None:
        if self._job is not None:
            self._job.cancel()

    def why_unserved(self, signature: Signature, inputs: Sequence[Any]) -> str | None:
        """Why this request missed the preferred device, or `None` if its bucket is merely yet to come."""
        general = self._table.general
        if self._refusal or not self._constraints.prefers_static_device:
            return self._refusal or (general and general.preferred.tuning.unhonoured)
        ladder, point = self._buckets.ladder, self._point(signature, inputs)
        if point is not None and any(
            ladder.family(each) == ladder.family(point) for each in self._compiled()
        ):
            return None
        causes = self._buckets.obstacles() or ["This request cannot be padded"]
        return f"the device takes only static shapes. {causes[0]}. Shapes that recur get a plan of their own"

    # What the traffic shows

    def _point(self, signature: Signature, inputs: Sequence[Any]) -> Point | None:
        """The sizes of a request that can be padded."""
        point, padding = self._buckets.point(signature), self._buckets.ladder.padding
        feed = self._table.feed(inputs)
        return point if point and all(padding.can_pad(feed, symbol) for symbol in padding.paddable) else None

    def _family(self, signature: Signature, inputs: Sequence[Any]) -> Hashable:
        point = self._point(signature, inputs)
        return ("exactly", signature) if point is None else self._buckets.ladder.family(point)

    def _is_settled(self, signature: Signature, inputs: Sequence[Any]) -> bool:
        """Whether the request has its plan, or is known to be better off without one."""
        if self._table.fixed(signature) is not None or self._has_preferred_plan:
            return True
        point, general = self._point(signature, inputs), self._table.general
        if general is not None and (
            general.avoided or (not self.is_asked and is_accelerated(general.active.plan))
        ):
            return self._divided_at > 0 or bool(general.avoided)
        if point is None:
            return False
        judged = [*self._maker.declined, *(each.point for each in self._buckets.live if each.point)]
        return bool(self._buckets.find(signature)) or any(
            self._buckets.ladder.fits(point, each) for each in judged
        )

    def _is_missed(self, family: Hashable) -> bool:
        """Count a miss. With the table full, new shapes must prove themselves before they displace others."""
        if len(self._misses) > policy.LONGEST_REVIEW:
            self._misses.clear()
        self._misses[family] += 1
        is_known = any(self._buckets.ladder.family(each) == family for each in self._compiled())
        return self._misses[family] >= (4 * policy.LEAST_CALLS if self._table.is_full and not is_known else 2)

    def _keep(self, family: Hashable, inputs: Sequence[Any]) -> None:
        kept = self._samples.pop(family, None)
        # A decoder's inputs grow with each token, and should not be copied as often.
        if kept is None or _KEPT_GROWTH * _nbytes(self._table.inputs(kept)) < _nbytes(inputs):
            kept = self._table.feed(copy.deepcopy(inputs))
        self._samples[family] = kept
        if len(self._samples) > self._table.room:
            del self._samples[next(iter(self._samples))]

    def _compiled(self) -> list[Point]:
        """The sizes of the accelerators' plans for fixed shapes, be they buckets or not."""
        routes = self._table.fixed_routes().items()
        points = (self._buckets.point(each) for each, route in routes if is_accelerated(route.preferred.plan))
        return [point for point in points if point]

    def _may_pay(self) -> bool:
        """Whether the requests since the last search have paid for another, and the general plan is tuned."""
        general = self._table.general
        if general is None or general.avoided or not general.preferred.tuning.origin.is_final:
            return False
        price = max(policy.START_SECONDS, self._job.spent if self._job else 0.0)
        return policy.TUNING_SHARE * self._served >= price and self._may_use_accelerator()

    def _may_use_accelerator(self) -> bool:
        """Going by the devices that tuning saw, so that no engine is imported to ask."""
        general = self._table.general
        if general is None or not self._recent:
            return False
        return general.preferred.tuning.origin is Origin.TINY or self._has_seen_accelerator

    @cached_property
    def _has_seen_accelerator(self) -> bool:
        assert self._table.general is not None
        return any(each.device.kind != "cpu" for each in self._table.general.preferred.report.profile.devices)

    # Making buckets

    def _open(self, request: Point, feed: Feed, budget: Budget) -> Steps[None]:
        """Make the graph's first plan for a bucket around its first request."""
        for point in self._buckets.ladder.covering(request, ()):
            padded = self._buckets.padded(point, feed)
            if point == request or padded is None:
                return
            try:
                self._loader.route_for(self._table.inputs(padded), budget)
            except (DataError, UnsupportedError) as error:
                logger.info(
                    "the first plan cannot be for %s: %s", self._buckets.ladder.describe(point), error
                )
                continue
            if not (yield from self._maker.make(point, feed, None, asked=True)):
                self._table.remove(self._buckets.signature(point))
                yield from self._compile_exactly(feed)
            return

    def _finish_all(self, shown_on: Budget, budget: Budget | None) -> None:
        for feed in list(self._samples.values()):
            self._spent, self._job = self.seconds, Job("making buckets", self._review(feed, budget, 1))
            WORKER.finish(self._job, shown_on)

    def _review(self, feed: Feed, budget: Budget | None, least_calls: int) -> Steps[None]:
        """Bring the buckets of this request's family up to date with the traffic."""
        yield Step("choosing buckets")
        if self._constraints.gains_nothing(self._tuner.specialise_for(Workload([feed], False))):
            return
        inputs, asked = self._table.inputs(feed), self.is_asked
        signature, accelerators = self._table.signature(inputs), self._accelerators()
        if self._has_preferred_plan:
            return
        if not asked and any(device.takes_open_shapes for device in accelerators):
            yield from self._divide(feed, budget)
        if not self.is_prompt and all(device.takes_open_shapes for device in accelerators):
            return
        if self.is_prompt:
            yield from self._cover_recent(feed, budget)
        if point := self._point(signature, inputs):
            yield from self._follow(point, feed, budget, least_calls)

    def _accelerators(self) -> list[Device]:
        return [device for device in self._constraints.inventory.allowed if device.kind != "cpu"]

    def _divide(self, feed: Feed, budget: Budget | None) -> Steps[None]:
        table, first = self._table, self._loader.first
        feed = max([feed, *(first.feeds if first else ())], key=lambda each: _nbytes(table.inputs(each)))
        point = self._buckets.point(table.signature(table.inputs(feed)))
        is_divided = any(each.least_work for each in self._buckets.all if each.point is None)
        if (
            point
            and not is_divided
            and (work := self._buckets.ladder.work(point)) > policy.RETRY_GROWTH * self._divided_at
        ):
            self._divided_at = work
            try:
                yield from self._maker.divide(point, feed, budget.share(0.5) if budget else Budget(0))
            except (DataError, UnsupportedError) as error:
                logger.info("one plan keeps all open shapes: %s", error)

    def _traffic(self, like: Point) -> Counter[Point]:
        ladder, points = self._buckets.ladder, map(self._buckets.point, list(self._recent))
        return Counter(point for point in points if point and ladder.family(point) == ladder.family(like))

    def _cover_recent(self, feed: Feed, budget: Budget | None) -> Steps[None]:
        """Give a plan to each recent request of the family that has none, the largest first."""
        table, ladder, inputs = self._table, self._buckets.ladder, self._table.inputs(feed)
        point = self._point(table.signature(inputs), inputs)
        points = sorted(self._traffic(point), key=ladder.work, reverse=True) if point else []
        requests = (ladder.resized(feed, each) for each in points) if point else [feed]
        for request in filter(None, requests):
            inputs = table.inputs(request)
            if not self._refusal and not self._is_settled(table.signature(inputs), inputs):
                yield from self._cover(request, budget)
                if table.is_full:
                    return

    def _cover(self, feed: Feed, budget: Budget | None) -> Steps[None]:
        """A bucket for this request, compiled already or else new; failing that, a plan for it alone."""
        ladder, inputs, asked = self._buckets.ladder, self._table.inputs(feed), self.is_asked
        barred = set(self._maker.barred)
        if request := self._point(self._table.signature(inputs), inputs):
            compiled = self._compiled()
            larger = sorted((each for each in compiled if ladder.fits(request, each)), key=ladder.work)
            new = ladder.covering(request, compiled) if asked else [ladder.snug(request)]
            for point in (each for each in (*larger, *new) if each != request):
                if (yield from self._maker.make(point, feed, budget and budget.share(0.5), asked=asked)):
                    return
        try:
            yield from self._compile_exactly(feed)
        except DataError:
            # The request was at fault, and not the sizes that were tried with it.
            self._maker.barred = barred
            raise

    def _compile_exactly(self, feed: Feed) -> Steps[None]:
        yield Step("compiling for exact shapes")
        plan = self._table.install(self._tuner.first_plan(Workload([feed], True))).preferred
        routes = self._table.fixed_routes().values()
        is_empty = any(isinstance(each, np.ndarray) and not each.size for each in feed.values())
        if not is_empty and not any(is_accelerated(route.preferred.plan) for route in routes):
            self._refusal = plan.tuning.unhonoured

    def _follow(self, like: Point, feed: Feed, budget: Budget | None, least_calls: int) -> Steps[None]:
        """Add the buckets that would save the most work, in place of the least useful if need be."""
        table, ladder, maker, asked = self._table, self._buckets.ladder, self._maker, self.is_asked
        unserved = _MUST_SERVE if asked else policy.EXPECTED_SPEEDUP
        for _ in range(table.room):
            traffic = self._traffic(like)
            for point in [each for each in traffic if any(ladder.fits(each, no) for no in maker.declined)]:
                del traffic[point]
            points = [each.point for each in self._buckets.live if each.point]
            if not traffic or self._refusal or len(points) < len(self._buckets.live):
                return
            point = ladder.addition(traffic, points, maker.barred, unserved, least_calls)
            if point is None:
                return
            if table.is_full and points and table.fixed(self._buckets.signature(point)) is None:
                spare = ladder.least_useful(traffic, [*points, point], unserved)
                if spare == point:
                    return
                table.demote(self._buckets.signature(spare))
            if not (yield from maker.make(point, feed, budget and budget.share(0.5), asked=asked)):
                maker.barred.add(point)
            self._interval = self._countdown = 2 * policy.LEAST_CALLS


def _nbytes(values: Sequence[Any]) -> int:
    return sum(each.nbytes for each in values if isinstance(each, np.ndarray))
