"""The one background worker of the process, and the allowance that its requests earn for tuning."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext

from trivium.graph.errors import TriviumError
from trivium.runtime.abandoning import abandon_threads
from trivium.runtime.forks import exiting
from trivium.scheduler.traffic import TRAFFIC
from trivium.tuner import policy
from trivium.tuner.budget import Budget, Step, Steps

logger = logging.getLogger(__name__)


class Job:
    """Work in steps. The worker holds it weakly, so it ends when its owner drops it."""

    def __init__(
        self, purpose: str, steps: Steps[None], *, paid: bool = True, advance: Callable[[], float] = float
    ) -> None:
        """A `paid` job takes a step only when the allowance covers it. Others go first, and at once.

        `advance` gives seconds that it may spend before the requests of this process have earned them.
        """
        self.purpose, self.paid, self.advance = purpose, paid, advance
        self.upcoming: Step | None = Step(purpose)
        """`None` once the job has ended."""
        self.spent = 0.0
        self._steps = steps
        self._turn = threading.Lock()

    @property
    def is_done(self) -> bool:
        return self.upcoming is None

    def step(self) -> None:
        """Take the upcoming step. An error ends the job."""
        with self._turn:
            start, upcoming = time.perf_counter(), None
            try:
                upcoming = next(self._steps, None)
            finally:
                self.spent += time.perf_counter() - start
                self.upcoming = upcoming

    def cancel(self) -> None:
        """Wait for the step that is under way, and take no other."""
        with self._turn:
            self._steps.close()
            self.upcoming = None


class Worker:
    """Its thread lives only while there is a step that it can afford."""

    def __init__(self) -> None:
        self.jobs: list[weakref.ref[Job]] = []
        """In the order of their coming."""
        self._spent = 0.0
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._pauses = 0

    @property
    def allowance(self) -> float:
        """Seconds that requests have earned and tuning has not used. A step that overruns leaves a debt."""
        return policy.TUNING_SHARE * TRAFFIC.seconds - self._spent

    def add(self, job: Job) -> Job:
        with self._lock:
            if job.paid and not any(each.paid for each in self._pending()):
                self._spent += self.allowance - min(max(self.allowance, 0.0), policy.MOST_ALLOWANCE)
            self.jobs.append(weakref.ref(job))
        self.wake()
        return job

    def finish(self, job: Job, budget: Budget) -> None:
        """Take the job's further steps on the caller's thread, and show them on the caller's budget."""
        with self._lock:
            self.jobs = [each for each in self.jobs if each() is not job]
        while (step := job.upcoming) is not None:
            budget.announce(step.activity)
            job.step()

    def wake(self) -> None:
        """Start working, if there is a step to take."""
        if self._thread is not None:
            return
        with self._lock:
            if self._thread is not None or self._next() is None:
                return
            thread = threading.Thread(target=self._work, name="trivium: background", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                logger.info("background work is put off: %s", error)
            else:
                self._thread = thread

    def wait(self, seconds: float | None = None) -> bool:
        """Until no step is under way, and none is affordable. Says whether that came about in time."""
        with self._lock:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(seconds)
        return self._thread is None

    def pause(self) -> None:
        """Let the step under way end, and take no other until `resume`."""
        with self._lock:
            self._pauses += 1
        self.wait()

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1

    def start_afresh(self) -> None:
        """After a fork, the jobs stay with the parent."""
        self.jobs, self._lock, self._thread, self._pauses = [], threading.RLock(), None, 0

    def _pending(self) -> list[Job]:
        pending = [job for each in self.jobs if (job := each()) is not None and not job.is_done]
        if len(pending) < len(self.jobs):
            self.jobs = [weakref.ref(job) for job in pending]
        return pending

    def _next(self) -> Job | None:
        """The allowance goes to the oldest job, so that searches end one by one and free their memory."""
        if self._pauses or exiting.is_set():
            return None
        funds = self.allowance
        for job in sorted(self._pending(), key=lambda job: job.paid):
            step = job.upcoming
            if step is not None and (not job.paid or step.seconds <= funds + job.advance()):
                return job
            funds = min(funds, 0.0)
        return None

    def _work(self) -> None:
        try:
            while self._take_step():
                pass
        except BaseException:
            self._thread = None
            raise

    def _take_step(self) -> bool:
        with self._lock:
            if (job := self._next()) is None:
                self._thread = None
                return False
        step, start = job.upcoming, time.perf_counter()
        try:
            with TRAFFIC.held() if step is not None and step.timed else nullcontext():
                job.step()
        except (TriviumError, MemoryError) as error:
            logger.info("gave up %s: %s", job.purpose, error)
        finally:
            self._spent += job.paid * (time.perf_counter() - start)
        return True


WORKER = Worker()


@atexit.register
def _finish() -> None:
    exiting.set()
    if not WORKER.wait(policy.EXIT_SECONDS) and not abandon_threads():
        WORKER.wait()


if sys.platform != "win32":
    # A lock that a step held at the fork would never be released in the child.
    os.register_at_fork(
        before=WORKER.pause, after_in_parent=WORKER.resume, after_in_child=WORKER.start_afresh
    )
