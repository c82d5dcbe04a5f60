"""The requests of the whole process: how long they have taken, and a way to hold them back for a moment."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trivium.tuner import policy

_POLL_SECONDS = 0.0005


class Traffic:
    """Every request passes through here, so the usual way takes no lock."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """For how long at least one request has been running."""
        self.is_held = False
        self._running: list[None] = []
        self._released = threading.Event()

    @property
    def is_idle(self) -> bool:
        return not self._running

    def enter(self) -> float:
        """Note that a request starts, once it may. Returns the time, for `leave`."""
        # Counting first and looking second means that `held` never misses a request.
        self._running.append(None)
        if self.is_held:
            self._running.pop()
            self.wait()
            self._running.append(None)
        return time.perf_counter()

    def leave(self, start: float) -> float:
        """Note that a request has ended, and return its seconds."""
        seconds = time.perf_counter() - start
        if running := self._running:  # Empty only if this very request forked.
            self.seconds += seconds / len(running)
            running.pop()
        return seconds

    def wait(self) -> None:
        self._released.wait(policy.LONGEST_HOLD)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Let the running requests end, and start no others meanwhile, so that a timing is not disturbed."""
        self._released.clear()
        self.is_held = True
        try:
            deadline = time.monotonic() + policy.LONGEST_HOLD
            while self._running and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            self.is_held = False
            self._released.set()

    def start_afresh(self) -> None:
        """After a fork, the running requests stay with the parent."""
        self.is_held, self._running, self._released = False, [], threading.Event()


TRAFFIC = Traffic()

if sys.platform != "win32":
    os.register_at_fork(after_in_child=TRAFFIC.start_afresh)
