"""The path of one request: find its route in the table, run it, and tell the tuning what it took."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from trivium.graph.errors import DataError
from trivium.runtime.state import fetch
from trivium.scheduler.bucketing import Bucketing
from trivium.scheduler.buckets import Bucket, Buckets
from trivium.scheduler.latency import LatencyTuning
from trivium.scheduler.loading import Loader
from trivium.scheduler.route import Route
from trivium.scheduler.table import PlanTable, Signature
from trivium.tuner.budget import Budget
from trivium.tuner.report import TrustedPlan

logger = logging.getLogger(__name__)

BudgetMaker = Callable[[], AbstractContextManager[Budget]]
"""Makes a budget for tuning that the caller has to wait for, and shows its progress."""


class Router:
    def __init__(
        self,
        table: PlanTable,
        loader: Loader,
        tuning: LatencyTuning,
        buckets: Buckets,
        bucketing: Bucketing,
        later: BudgetMaker,
    ) -> None:
        self._table, self._loader, self._tuning, self._later = table, loader, tuning, later
        self._buckets, self._bucketing = buckets, bucketing
        self._final: TrustedPlan | None = None
        """The plan of every request, once a model with static shapes is tuned."""
        self._has_warned = False

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        table, route = self._table, self._table.general
        if route is not None and route.preferred is self._final:
            table.latest = route
            return route.run(inputs)
        signature = table.signature(inputs)
        is_exact = not table.tuner.is_open or table.fixed(signature) is not None
        if is_exact and not self._buckets.all:
            return self._run_as_given(signature, inputs)
        bucket = None if is_exact else self._bucket_for(signature, inputs)
        start = time.perf_counter()
        outputs = bucket and self._run_in(bucket, inputs)
        if outputs is None:
            outputs = self._run_as_given(signature, inputs)
        self._bucketing.observe(signature, inputs, time.perf_counter() - start)
        return outputs

    def is_bucketed(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs run in a bucket, or may be about to, and not on a plan of their own."""
        table, signature = self._table, self._table.signature(inputs)
        if not table.tuner.is_open or table.fixed(signature) is not None:
            return False
        return self._buckets.find(signature) is not None or self._bucketing.is_asked

    def route_for(self, inputs: Sequence[Any]) -> Route:
        """The route that these inputs take now. If there is none, the caller waits for one."""
        table = self._table
        if route := table.latest and table.find(table.signature(inputs)):
            return route
        with self._later() as budget:
            return self._loader.route_for(fetch(inputs), budget)

    def warn(self, route: Route, cause: str | None) -> None:
        """Say, once for the graph, why `prefer` is not honoured."""
        if cause and not self._has_warned:
            self._has_warned = True
            prefer = self._table.tuner.constraints.inventory.options.prefer
            kinds = " and ".join(route.active.plan.kinds) or "cpu"
            message = f"Trivium cannot honour prefer={prefer!r}, and uses the {kinds}: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _bucket_for(self, signature: Signature, inputs: Sequence[Any]) -> Bucket | None:
        if self._bucketing.is_awaited and self._buckets.find(signature) is None:
            with self._later() as budget:
                self._bucketing.prepare(signature, fetch(inputs), budget)
        return self._buckets.find(signature)

    def _run_in(self, bucket: Bucket, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs, or `None` if the request must run as it is after all."""
        table = self._table
        if bucket.open_route is not None:
            table.latest = bucket.open_route
            return bucket.open_route.run(inputs)
        assert bucket.point is not None
        feed = table.feed(fetch(inputs))
        if (padded := self._buckets.padded(bucket.point, feed)) is None:
            return None
        try:
            return self._buckets.cut(self._run_as_given(bucket.signature, table.inputs(padded)), feed)
        except DataError as error:
            logger.info("a padded request was refused, so it runs as it came: %s", error)
            return None

    def _run_as_given(self, signature: Signature, inputs: Sequence[Any]) -> list[Any]:
        table = self._table
        route = table.latest = (table.latest and table.find(signature)) or self.route_for(inputs)
        if route.preferred.tuning.unhonoured and not self._has_warned:
            stands_in = table.tuner.is_open and route is table.general
            cause = route.preferred.tuning.unhonoured
            self.warn(route, self._bucketing.why_unserved(signature, inputs) if stands_in else cause)
        start = time.perf_counter()
        outputs = route.run(inputs)
        self._tuning.observe(route, signature, inputs, time.perf_counter() - start)
        plan = route.preferred
        self._final = None if table.tuner.is_open or self._tuning.can_better(route) else plan
        return outputs
