"""Decides from the traffic which of a graph's plans to tune for latency, and when."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.scheduler.loading import General, Loader
from trivium.scheduler.route import Route
from trivium.scheduler.savings import Savings
from trivium.scheduler.searching import searching
from trivium.scheduler.table import PlanTable, Signature
from trivium.scheduler.worker import WORKER, Job
from trivium.tuner import policy
from trivium.tuner.budget import Budget
from trivium.tuner.samples import Feed
from trivium.tuner.workload import Workload

_MOST_TALLIES = 1024
_CHEAP_BYTES_A_SECOND = 50e6
"""Copying inputs at this many bytes for each second of their request adds about a hundredth to it."""
_FREE_BYTES, _COPY_OVERHEAD = 32e6, 30e3
"""So much may be copied before any request has paid for it, and the least copy costs as much as this."""
_ANY: Signature = "any shapes"


@dataclass
class _Tally:
    calls: int = 0
    seconds: float = 0.0


class LatencyTuning:
    """One search at a time, for the shapes that take the most time."""

    def __init__(self, table: PlanTable, loader: Loader) -> None:
        self._table, self._loader, self._tuner = table, loader, table.tuner
        self._job: Job | None = None
        self._errand: Job | None = None
        """A compile that the caller's own choices call for, and so waits for no allowance."""
        self._tallies: dict[Signature, _Tally] = {}
        """The requests that ran on plans which could be bettered, by their shapes and under `_ANY`."""
        self._searched: dict[Signature, bool] = {}
        """The shapes that have had a search, and whether they were last seen on a plan of their own."""
        self._sample: tuple[Signature, Feed] | None = None
        """A recent request, for `finish` to tune on."""
        self._copyable = _FREE_BYTES
        self._savings: Savings | None = None
        self._served = self._spent = self._longest_search = 0.0
        self._calls = self._failed_checks = 0
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return self._spent + (self._job.spent if self._job else 0.0)

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.is_done

    def can_better(self, route: Route) -> bool:
        """Whether its plan is one that tuning has not finished with."""
        return self._tuner.constraints.may_measure and not route.preferred.tuning.origin.is_final

    def observe(self, route: Route, signature: Signature, inputs: Sequence[Any], seconds: float) -> None:
        """Note an answered request, and start a job if the traffic now calls for one."""
        self._calls += 1
        if self._loader.general is General.SOON and self._calls > 1 and self._has_no_errand:
            # Not after the first call: a process that makes only one would gain nothing by it.
            self._errand = WORKER.add(Job("loading a plan", self._loader.loading_general(), paid=False))
        if route is not self._table.general and not route.preferred.specialised.fixed:
            return  # It was replaced while the request ran, and must not pass for a plan for these shapes.
        stands_in = self._stands_in(route, signature)
        if (not stands_in and not self.can_better(route)) or not self._lock.acquire(blocking=False):
            return
        try:
            if self._failed_checks != self._table.ledger.failed_checks:
                self._start_again()
            self._keep_sample(signature, inputs, seconds)
            tally = self._count(signature, seconds)
            if route is self._table.general:
                self._count(_ANY, seconds)
            if route.avoided or (stands_in and self._tuner.constraints.wants_fixed_shapes):
                return
            if self._tuner.constraints.may_measure:
                self._earn(seconds)
                if not self.is_busy and (key := self._due(route, signature, tally)) is not None:
                    self._job = WORKER.add(self._new_job(key, self._table.feed(copy.deepcopy(inputs))))
        finally:
            self._lock.release()

    def finish(self, budget: Budget) -> None:
        """Take every step now: of the job under way, then for any shapes, then for the latest ones."""
        table, constraints = self._table, self._tuner.constraints
        with self._lock:
            if self._job is not None:
                WORKER.finish(self._job, budget)
            feed = self._sample[1] if self._sample else self._loader.first and self._loader.first.feeds[0]
            if not constraints.may_measure:
                return
            signature = table.signature(table.inputs(feed)) if feed else ()
            is_latest = table.find(signature) is table.latest
            only_stands_in = self._tuner.is_open and constraints.wants_fixed_shapes
            if table.general and self.can_better(table.general) and not only_stands_in:
                self._finish(_ANY, feed, budget.share(0.5 if self._tuner.is_open else 1.0))
            if self._tuner.is_open and feed:
                own = table.fixed(signature)
                if self.can_better(own) if own else signature not in self._searched:
                    self._finish(signature, feed, budget.share(1.0))
                if is_latest:
                    table.latest = table.find(signature)

    def cancel(self) -> None:
        for job in filter(None, (self._job, self._errand)):
            job.cancel()

    @property
    def _has_no_errand(self) -> bool:
        return self._errand is None or self._errand.is_done

    def _start_again(self) -> None:
        """A plan was found wrong. Searches so far were not checked on that request, so they do not count."""
        self._failed_checks, self._spent, self._job = self._table.ledger.failed_checks, self.seconds, None
        self._searched.clear()

    def _keep_sample(self, signature: Signature, inputs: Sequence[Any], seconds: float) -> None:
        """The latest request with new shapes, unless those come so often that copying would slow them."""
        self._copyable += _CHEAP_BYTES_A_SECOND * seconds
        is_cheap = self._copyable > 0 and not self._tuner.source.carried
        if self._sample is None or (self._sample[0] != signature and is_cheap):
            self._copyable -= _COPY_OVERHEAD + sum(
                each.nbytes for each in inputs if isinstance(each, np.ndarray)
            )
            self._sample = signature, self._table.feed(copy.deepcopy(inputs))

    def _stands_in(self, route: Route, signature: Signature) -> bool:
        """Whether it is the general route, and these shapes might do better with a plan of their own."""
        if route is not self._table.general:
            if signature in self._searched:
                self._searched[signature] = True
            return False
        if self._searched.get(signature):
            # The table has dropped their plan, so they may earn it again.
            self._searched.pop(signature, None)
        return self._tuner.is_open and signature not in self._searched

    def _count(self, key: Signature, seconds: float) -> _Tally:
        if len(self._tallies) >= _MOST_TALLIES:
            self._tallies = {_ANY: self._tallies.get(_ANY, _Tally())}
        tally = self._tallies.get(key) or self._tallies.setdefault(key, _Tally())
        tally.calls += 1
        tally.seconds += seconds
        return tally

    def _earn(self, seconds: float) -> None:
        self._served += seconds
        if self._savings is None and self._served >= policy.LEAST_TRAFFIC:
            self._savings = Savings(
                self._tuner.constraints.store, self._tuner.recall.key(Workload.without_inputs())
            )
            weakref.finalize(self, self._savings.save)
        if self._savings is not None:
            self._savings.served, self._savings.spent = self._served, self.seconds

    def _due(self, route: Route, signature: Signature, tally: _Tally) -> Signature | None:
        """What to tune for now, if anything: these shapes, or any."""
        if self._savings is None:
            return None
        advance, everything = self._savings.advance(), self._tallies.get(_ANY, tally)

        def pays(tally: _Tally, seconds: float) -> bool:
            return policy.TUNING_SHARE * tally.seconds + advance >= max(seconds, self._tuner.opening_seconds)

        if route is not self._table.general:
            return signature if signature not in self._searched and pays(tally, 0) else None
        fixable = (
            self._tuner.is_open and signature not in self._searched and tally.calls >= policy.LEAST_CALLS
        )
        if self.can_better(route) and _ANY not in self._searched:
            dominant = fixable and tally.seconds >= policy.DOMINANT_SHARE * everything.seconds
            return (signature if dominant else _ANY) if pays(everything, 0) else None
        longest = max(self._longest_search, route.preferred.tuning.seconds, policy.START_SECONDS)
        return signature if fixable and pays(tally, longest) else None

    def _finish(self, key: Signature, feed: Feed | None, budget: Budget) -> None:
        self._job = self._new_job(key, feed, budget)
        WORKER.finish(self._job, budget)

    def _new_job(self, key: Signature, feed: Feed | None, budget: Budget | None = None) -> Job:
        if self._job is not None:
            self._spent += self._job.spent
            self._longest_search = max(self._longest_search, self._job.spent)
        self._searched[key] = False
        self._tallies.pop(key, None)
        if len(self._searched) > _MOST_TALLIES:
            del self._searched[next(each for each in list(self._searched) if each is not _ANY)]
        steps = searching(self._table, self._loader.first, feed, budget, fixed=key is not _ANY)
        return Job("tuning", steps, advance=self._savings.advance if self._savings else float)
