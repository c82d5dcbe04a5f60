"""Runs one graph's requests on threads, each on the replica that is expected to finish it first."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trivium.graph.errors import DataError
from trivium.runtime.exhaustion import out_of_memory, out_of_threads
from trivium.runtime.forks import exiting
from trivium.scheduler.replicas import Load, Replica, Team
from trivium.scheduler.statistics import BatchStatistics
from trivium.scheduler.traffic import TRAFFIC
from trivium.tuner import policy

if TYPE_CHECKING:
    from trivium.scheduler.batching import Batcher, Part

_IDLE_SECONDS = 1.0
"""A thread that has had no request for so long ends."""
_SWEEP_SECONDS = 0.1
"""So often, cancelled requests are taken out of the line, where they would hold their inputs."""

MACHINE = Load()
"""Hardware is shared by every graph in the process, whatever its context."""
_lock = threading.RLock()
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


@dataclass(eq=False)
class Request:
    inputs: Any
    team: Callable[[], Team]
    """Asked, under the lock, only when the request's turn comes, since tuning may have moved on by then."""
    finish: Callable[[Any, float], Any] = lambda outputs, seconds: outputs
    """Makes the result from the outputs and from the seconds of hardware that they took."""
    future: Future[Any] = field(default_factory=Future)
    claims: Sequence[tuple[str, float]] = ()
    """Expected seconds by hardware, the busiest first."""
    part: Part | None = None
    """Set if it may be merged with others."""
    arrival: float = field(default_factory=time.perf_counter)


class _Station:
    """A replica's queue and threads."""

    def __init__(self) -> None:
        self.queue: deque[Request] = deque()
        self.wakeup = threading.Condition(_lock)
        self.threads = self.running = 0


class Dispatcher:
    """Requests wait in one line, from which only as many as keep the team busy are given to replicas.

    When a request's turn comes on its replica, the batcher may pick others from the line to run with it.
    """

    def __init__(self, load: Load = MACHINE, batcher: Batcher | None = None) -> None:
        self.load, self._batcher = load, batcher
        self.batches: dict[int, BatchStatistics] = {}
        """By the number of requests that ran together."""
        self._swept = 0.0
        self._closed = False
        self._start_afresh()
        with _lock:
            _dispatchers.add(self)

    @property
    def is_idle(self) -> bool:
        return not self._assigned

    def submit(self, request: Request) -> Future[Any]:
        """Cancelling the future spares the work, unless that has started."""
        with _lock:
            if self._closed or exiting.is_set():
                raise _closed_error()
            if request.arrival - self._swept > _SWEEP_SECONDS:
                self._swept = request.arrival
                self._waiting = deque(each for each in self._waiting if not each.future.cancelled())
            self._waiting.append(request)
            self._assign()
        return request.future

    def close(self) -> None:
        """Fail the requests that have not started, and wait for the others and for the threads."""
        with _lock:
            self._closed = True
            dropped = [*self._waiting]
            self._waiting.clear()
            for station in self._stations.values():
                while station.queue:
                    dropped.append(station.queue.popleft())
                    self._release(dropped[-1])
            self._wake_all()
        for request in dropped:
            _fail(request, _closed_error())
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start_afresh(self) -> None:
        self._waiting: deque[Request] = deque()
        self._assigned = 0
        self._stations: dict[Replica, _Station] = {}
        self._threads: list[threading.Thread] = []

    def _assign(self) -> None:
        while self._waiting:
            request = self._waiting[0]
            if request.future.cancelled():
                self._waiting.popleft()
                continue
            team = request.team()
            if self._assigned >= team.in_flight:
                return
            replica = self.load.soonest(team)
            station = self._stations.get(replica) or self._stations.setdefault(replica, _Station())
            if station.threads < min(replica.width, station.running + len(station.queue) + 1):
                try:
                    self._hire(replica, station)
                except RuntimeError as error:
                    # One thread is enough to work the queue off. With none, the request would wait for ever.
                    if not station.threads:
                        del self._stations[replica]
                        _fail(self._waiting.popleft(), out_of_threads(error))
                        continue
            request.claims = [(name, share * replica.pace) for name, share in replica.shares.items()]
            for name, seconds in request.claims:
                self.load.hardware[name].owe(1, seconds)
            self._assigned += 1
            station.queue.append(self._waiting.popleft())
            station.wakeup.notify()

    def _release(self, request: Request) -> None:
        self._assigned -= 1
        for name, seconds in request.claims:
            self.load.hardware[name].owe(-1, seconds)

    def _hire(self, replica: Replica, station: _Station) -> None:
        thread = threading.Thread(
            target=self._work, args=(replica, station), name="trivium: map", daemon=True
        )
        thread.start()
        station.threads += 1
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _wake_all(self) -> None:
        for station in self._stations.values():
            station.wakeup.notify_all()

    def _work(self, replica: Replica, station: _Station) -> None:
        while self._serve(replica, station):
            pass

    def _serve(self, replica: Replica, station: _Station) -> bool:
        """Wait for one request and run it, with any that join it. False once the thread should end."""
        # Waiting here keeps a round of timing out of the replica's pace, and the request open to cancelling.
        if TRAFFIC.is_held:
            TRAFFIC.wait()
        with _lock:
            while not station.queue:
                idle = self._closed or not station.wakeup.wait(_IDLE_SECONDS)
                if idle and not station.queue:
                    station.threads -= 1
                    if not station.threads:
                        del self._stations[replica]
                    return False
                if TRAFFIC.is_held:
                    return True
            request = station.queue.popleft()
            if not request.future.set_running_or_notify_cancel():
                self._release(request)
                self._assign()
                return True
            station.running += 1
            batch = [request, *self._companions(request, replica, station)]
            hardware = self.load.hardware[request.claims[0][0]]
            start, shared_start = time.perf_counter(), hardware.clock(1)
        outcomes, is_one_run = self._run(replica, batch)
        with _lock:
            elapsed = time.perf_counter() - start
            seconds = min(hardware.clock(-1) - shared_start, elapsed / replica.streams)
            if is_one_run:
                replica.observe(seconds)
                self._observe(batch, seconds, start, elapsed)
            station.running -= 1
            self._release(request)
            self._assign()
            could_merge = is_one_run and replica.takes_any_shape and bool(self._waiting or station.queue)
        for each, outcome in zip(batch, outcomes, strict=True):
            _answer(each, outcome, seconds / len(batch))
        if could_merge and self._batcher is not None and request.part is not None:
            self._batcher.verify(request.part, replica)
        return True

    def _companions(self, first: Request, replica: Replica, station: _Station) -> list[Request]:
        """Take the requests that are to run with the first out of the station's queue and the line."""
        if self._batcher is None or first.part is None or not replica.merges:
            return []
        reach = policy.BATCH_REACH * self._batcher.max_rows
        near = [*station.queue, *itertools.islice(self._waiting, reach)]
        offered = {each.part: each for each in near if each.part is not None and not each.future.cancelled()}
        parts = self._batcher.choose(first.part, list(offered), first.claims[0][0], replica.width)
        chosen = [offered[part] for part in parts]
        for request in chosen:
            if request.claims:
                station.queue.remove(request)
                self._release(request)
            else:
                self._waiting.remove(request)
        self._assign()
        return [request for request in chosen if request.future.set_running_or_notify_cancel()]

    def _run(self, replica: Replica, batch: Sequence[Request]) -> tuple[list[Any], bool]:
        """Each request's outputs or error, and whether one run answered them all."""
        merged: Sequence[Any] = [None]
        if len(batch) > 1:
            assert self._batcher is not None
            merged = self._batcher.run([each.part for each in batch if each.part], replica.run)
        outcomes = []
        for request, outputs in zip(batch, merged, strict=True):
            try:
                outcomes.append(replica.run(request.inputs) if outputs is None else outputs)
            except BaseException as error:
                outcomes.append(_Failure(error))
        if len(batch) == 1:
            return outcomes, not isinstance(outcomes[0], _Failure)
        return outcomes, all(outputs is not None for outputs in merged)

    def _observe(self, batch: Sequence[Request], seconds: float, start: float, elapsed: float) -> None:
        """`seconds` are those of the hardware, and `elapsed` those of the clock."""
        if self._batcher is not None and (parts := [each.part for each in batch if each.part]):
            self._batcher.observe(parts, batch[0].claims[0][0], seconds)
        known = self.batches.get(len(batch)) or BatchStatistics(0, 0.0, 0.0)
        waited = sum(start - request.arrival for request in batch)
        self.batches[len(batch)] = BatchStatistics(
            known.runs + 1, known.seconds + elapsed, known.waited + waited
        )


@dataclass(frozen=True)
class _Failure:
    error: BaseException


def _answer(request: Request, outcome: Any, seconds: float) -> None:
    try:
        if isinstance(outcome, _Failure):
            raise outcome.error
        request.future.set_result(request.finish(outcome, seconds))
    except MemoryError as error:
        request.future.set_exception(out_of_memory(error))
    except BaseException as error:
        request.future.set_exception(error)


def _fail(request: Request, error: Exception) -> None:
    if request.future.set_running_or_notify_cancel():
        request.future.set_exception(error)


def _closed_error() -> DataError:
    return DataError("the graph was closed before this request could run. Close it after its last result.")


@atexit.register
def _finish() -> None:
    # A daemon thread that is inside an engine when the interpreter ends would crash the process.
    exiting.set()
    with _lock:
        dispatchers = list(_dispatchers)
    for dispatcher in dispatchers:
        dispatcher.close()


def _in_child() -> None:
    """The threads stay with the parent, and so do their requests. One of them may have held the lock."""
    global _lock
    _lock = threading.RLock()
    MACHINE.hardware.clear()
    for dispatcher in _dispatchers:
        dispatcher._start_afresh()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_in_child)
