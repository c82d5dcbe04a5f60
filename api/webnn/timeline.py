"""Runs a context's work in the order of the calls, without holding up the caller."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")

_MOST_JOBS = 1024
"""A caller this far ahead waits, since each queued write holds a copy of its data."""
_IDLE_SECONDS = 0.05
"""How long the thread outlives its last job. It is no daemon, so this also delays the interpreter's exit."""


class Timeline:
    """A queue that a background thread works through. A caller that has to wait does the work itself,
    which spares it two hand-overs between threads."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._turn = threading.RLock()
        self._arrival = threading.Condition()
        self._thread: threading.Thread | None = None

    def later(self, job: Callable[[], object]) -> None:
        """Queue a job, which must keep its own errors."""
        if len(self._jobs) >= _MOST_JOBS:
            self.now(lambda: None)
        with self._arrival:
            self._jobs.append(job)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name="trivium: dispatch")
                self._thread.start()
            self._arrival.notify()

    def now(self, job: Callable[[], R]) -> R:
        """Run a job in this thread, after all that were queued before it."""
        with self._turn:
            self._catch_up()
            return job()

    def soon(self, job: Callable[[], object]) -> bool:
        """Run a job in this thread if nothing is ahead of it, and say whether it ran."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            if self._jobs:
                return False
            job()
            return True
        finally:
            self._turn.release()

    def _catch_up(self) -> None:
        # Other threads may keep adding jobs; those are not this caller's to wait for.
        for _ in range(len(self._jobs)):
            if self._jobs:
                self._jobs.popleft()()

    def _serve(self) -> None:
        while True:
            with self._arrival:
                if not self._arrival.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                    self._thread = None
                    return
            with self._turn:
                self._catch_up()
