"""Serves many requests at once, and tunes for throughput as far as the traffic repays it."""

from __future__ import annotations

import copy
import functools
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from trivium.graph.errors import TriviumError
from trivium.partitioner.plan import Plan
from trivium.scheduler import forks
from trivium.scheduler.background import Background
from trivium.scheduler.dispatcher import Dispatcher, Request
from trivium.scheduler.replicas import Replica, Team
from trivium.tuner.lineup import Lineup, width
from trivium.tuner.recruiting import Recruiting, Steps
from trivium.tuner.routing import Router

logger = logging.getLogger(__name__)

T = TypeVar("T")

SHARE = 1 / 3
"""Tuning may take this much for each second of the requests that were served or are known to be coming."""
LEAST_SECONDS = 0.25
"""Less traffic than this is not worth a search, however small the model."""
_COMPILE_BYTES_A_SECOND = 100e6
_PAYBACK, _LEAST_SHARE = 10.0, 0.1
"""One shape among many gets its own search once it has taken ten times as long as a search, and a tenth of
the traffic."""
_BRIEF_SECONDS, _BRIEF_EVIDENCE = 100e-6, 4
"""A request this brief takes less than handing it to a thread, once so many have shown that."""
_RECENT = 8
_MOST_TALLIES = 1024
_ANY = "any shapes"


class Throughput:
    """Until a lineup is found for its shapes, a request takes the plan that `run` would take."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._dispatcher = Dispatcher()
        self.background = Background()
        self.latest: Lineup | None = None
        """The lineup of the latest request, unless that took `run`'s plan."""
        self.reported: Lineup | None = None
        """The lineup that was found or used last."""
        self._plain = Replica(router.run, functools.partial(_latest_plan, router), 2, 0.0)
        self._plain_plan: Plan | None = None
        self._plain_team = self._team = Team((self._plain,))
        self._lineups: dict[Hashable, Lineup] = {}
        options = router.tuner.terms.options
        self._tunes = options.plan is None and options.profile is None
        self._least = max(LEAST_SECONDS, router.tuner.general.weight_bytes / _COMPILE_BYTES_A_SECOND)
        self._lock = threading.Lock()
        self._searched: set[Hashable] = set()
        self._search: tuple[Recruiting, Steps[None]] | None = None
        self._recent: deque[tuple[Hashable, Sequence[Any]]] = deque(maxlen=_RECENT)
        self._tallies: defaultdict[Hashable, float] = defaultdict(float)
        self._served = self._spent = self._longest_search = 0.0
        self._coming = 0
        self._alone = False
        forks.owners.add(self)

    @property
    def is_tuned(self) -> bool:
        """Whether a search has ended, and none is under way."""
        return bool(self._searched) and self._search is None

    def in_flight(self) -> int:
        return 1 if self._is_brief() else self._team.in_flight

    def submit(
        self, inputs: Sequence[Any], present: Callable[[list[Any]], T], coming: int | None = None
    ) -> Future[T]:
        """Start a request on checked inputs, which may change once this returns.

        A caller that would only wait for it anyway says how many more it knows to be `coming`.
        """
        self._coming = coming or 0
        if coming is not None and self._is_brief():
            return self._run_here(inputs, present)
        own = [value.copy() if type(value) is np.ndarray else copy.deepcopy(value) for value in inputs]
        signature, untuned = self._router.signature(own), self._router.latest is None

        def finish(outputs: list[Any], seconds: float) -> T:
            if untuned:
                # It waited for the graph's first tuning, so its time says nothing about the traffic.
                self._plain.pace, self._plain.answered = 0.0, 0
            elif self._tunes:
                self._account(signature, own, seconds)
            return present(outputs)

        choose = functools.partial(self._choose, signature, streamed=coming is not None)
        return self._dispatcher.submit(Request(own, choose, finish))

    def submit_call(self, call: Callable[[], T]) -> Future[T]:
        """Start a request that no replica can take, in line with the others."""
        return self._dispatcher.submit(Request(call, lambda: _CALLS))

    def notes(self) -> list[str]:
        if self.reported is not None:
            return self.reported.describe()
        if not self._plain.answered:
            return []
        if self._is_brief():
            return ["map runs this plan on the caller's thread: its requests are too brief to hand over."]
        options = self._router.tuner.terms.options
        why = "it has not had enough work to repay tuning for throughput"
        if not self._tunes or options.budget == 0:
            why = "budget=0, a saved plan, a profile or a fork rules out measuring anything else"
        return [f"map runs this plan, {self._plain.width} requests at a time: {why}."]

    def close(self) -> None:
        self._tunes = False
        self._dispatcher.close()
        self.background.wait()
        self._search = self.latest = self.reported = None
        self._lineups.clear()

    def disown(self, devices: frozenset[str]) -> None:
        """After a fork: keep to `run`'s plan, since an engine set up for throughput waits on its threads."""
        self._tunes, self._lineups, self._lock = False, {}, threading.Lock()
        self._search = self.latest = self.reported = None
        self.background = Background()

    def _is_brief(self) -> bool:
        plain = self._plain
        return plain.pace < _BRIEF_SECONDS and plain.answered >= _BRIEF_EVIDENCE and not self._lineups

    def _run_here(self, inputs: Sequence[Any], present: Callable[[list[Any]], T]) -> Future[T]:
        start = time.perf_counter()
        outputs = self._router.run(inputs)
        self._plain.observe(time.perf_counter() - start)
        future: Future[T] = Future()
        future.set_result(present(outputs))
        return future

    def _choose(self, signature: Hashable, *, streamed: bool) -> Team:
        router, dispatcher = self._router, self._dispatcher
        lineup = self._lineups.get(signature)
        if lineup is None and not router.has_accelerated_route(signature):
            lineup = self._lineups.get(_ANY)
        if lineup is None and (plan := self._plain.plan()) is not self._plain_plan and plan is not None:
            self._plain_plan, self._plain.width = plan, width(plan)
            self._plain_team = Team((self._plain,))
        self._team = self._plain_team if lineup is None else lineup.team
        # A request that has the hardware to itself is answered soonest by the plan that was tuned for that.
        # But the first of a stream will not have it for long.
        was_alone, self._alone = self._alone, dispatcher.is_idle and dispatcher.load.is_idle(self._plain)
        if lineup is None or (self._alone and (was_alone or not streamed)):
            self.latest = None
            return self._plain_team
        self.latest = self.reported = lineup
        router.latest = lineup.base
        return lineup.team

    def _account(self, signature: Hashable, inputs: Sequence[Any], seconds: float) -> None:
        """Note an answered request, and take a step of tuning if one is affordable."""
        with self._lock:
            team = self._team
            self._served += seconds / len(team.replicas)
            if signature not in self._searched:
                self._recent.append((signature, inputs))
                if len(self._tallies) >= _MOST_TALLIES:
                    self._tallies.clear()
                self._tallies[signature] += seconds
            elif self._search is None:
                return
            # Unless requests queue, more throughput would go unused.
            if self._dispatcher.is_idle or self._router.background.is_busy:
                return
            pace = 1 / sum(1 / max(replica.pace, 1e-9) for replica in team.replicas)
            traffic = self._served + self._coming * pace
            if traffic < self._least or SHARE * traffic < self._spent or self._is_brief():
                return
            if self._search is None and len(self._recent) > 1:
                self._begin(signature)
            if self._search is not None:
                self.background.start("tuning for throughput", self._step)

    def _begin(self, signature: Hashable) -> None:
        """Search for this shape if it makes most of the traffic or much of it, else for any shapes."""
        router = self._router
        own = [inputs for each, inputs in self._recent if each == signature]
        enough = max(self._least, _PAYBACK * self._longest_search, _LEAST_SHARE * self._served)
        dominant = 4 * len(own) > 3 * _RECENT and not self._searched
        recurs = bool(self._searched or router.general is None) and self._tallies[signature] > enough
        if not router.tuner.is_open or dominant or recurs:
            key, requests, base = signature, own[-2:], router.ready_route(signature)
        elif _ANY not in self._searched and len(self._recent) == _RECENT:
            key, requests, base = _ANY, [inputs for _, inputs in self._recent], router.general
        else:
            return
        if base is None:
            return
        self._searched.add(key)
        self._recent.clear()
        if self._plain.pace < 10 * _BRIEF_SECONDS and router.is_settled(base):
            return
        publish = functools.partial(self._adopt, key)
        search = Recruiting(router, self._dispatcher, base, requests, publish, fixed=key is not _ANY)
        self._search = search, search.steps()

    def _step(self) -> None:
        if self._search is None:
            return
        (search, steps), start, ended = self._search, time.perf_counter(), True
        try:
            ended = next(steps, True) is True
        except (TriviumError, MemoryError) as error:
            logger.info("gave up tuning for throughput: %s", error)
            if self.reported is not None:
                self.reported.origin = f"tuning was given up: {error}"
        finally:
            seconds = time.perf_counter() - start
            search.spent += seconds
            self._spent += seconds
            if ended:
                self._longest_search = max(self._longest_search, search.spent)
                self._search = None

    def _adopt(self, key: Hashable, lineup: Lineup) -> None:
        """Each lineup holds the weights again, so the oldest for one shape makes room."""
        with self._lock:
            self._lineups[key] = self.reported = lineup
            for old in [each for each in self._lineups if each is not _ANY][
                : -max(1, self._router.room // 2)
            ]:
                del self._lineups[old]
                self._searched.discard(old)
                self._tallies.pop(old, None)


def _latest_plan(router: Router) -> Plan | None:
    route = router.latest
    return None if route is None else route.failover.active.program.plan


def _call(call: Any) -> Any:
    return call()


_CALLS = Team((Replica(_call, lambda: None, 2, 0.0),))
