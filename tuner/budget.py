"""Tuning as steps that can wait, and the time that they may take."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar

from trivium.runtime.forks import exiting

logger = logging.getLogger(__name__)

T = TypeVar("T")
Event = TypeVar("Event")


@dataclass(frozen=True)
class Step:
    """Work that is about to be done. A generator yields one, and does the work when it is resumed.

    Whoever drives the generator thus decides when the work happens: at once, or when there is time for it.
    """

    activity: str
    seconds: float = 0.0
    """About how long it will take."""
    timed: bool = False
    """Whether it measures, so that nothing else should run meanwhile."""


Steps = Generator[Step, None, T]
Progress = Callable[[float, str], None]
"""Takes the seconds spent so far and what is being done now."""


class Budget:
    """Seconds for tuning. Its clock stands still while steps wait to be taken."""

    def __init__(self, seconds: float, progress: Progress | None = None) -> None:
        self.seconds = seconds
        self.length = seconds
        """`seconds`, less what was spent before this share began."""
        self.whole = self
        """The budget that this is a share of."""
        self._progress = progress
        self._start = time.monotonic()
        self._announced = ""

    @property
    def spent(self) -> float:
        return time.monotonic() - self.whole._start

    @property
    def remaining(self) -> float:
        return 0.0 if exiting.is_set() else max(0.0, self.seconds - self.spent)

    def share(self, fraction: float) -> Budget:
        """A budget that ends once this part of what remains is spent."""
        if self.seconds == 0:
            return self
        share = Budget(self.spent + fraction * self.remaining, self._progress)
        share.whole, share.length = self.whole, share.remaining
        return share

    def charge(self, seconds: float) -> None:
        """Count time that an earlier process spent on the same search."""
        self.whole._start -= seconds

    def extend(self, seconds: float) -> None:
        for each in {self, self.whole}:
            each.seconds += seconds

    def announce(self, activity: str) -> None:
        if activity != self._announced:
            logger.info("%.1f s: %s", self.spent, activity)
        self._announced = activity
        if self._progress is not None:
            self._progress(self.spent, activity)

    def spend(self, steps: Steps[T]) -> T:
        """Take all the steps now, and announce each."""
        while True:
            try:
                self.announce(next(steps).activity)
            except StopIteration as end:
                return end.value

    def metered(self, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
        """The same events, with each step announced, and with the waits between them left out."""
        for event in events:
            waiting_since = time.monotonic()
            yield event
            self.whole._start += time.monotonic() - waiting_since
            if isinstance(event, Step):
                self.announce(event.activity)
