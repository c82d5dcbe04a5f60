"""The time that tuning may take, and word of how it is going."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from trivium.scheduler.background import exiting

logger = logging.getLogger(__name__)

Progress = Callable[[float, str], None]
"""Takes the seconds spent so far and what is being done now."""


class Budget:
    def __init__(self, seconds: float, progress: Progress | None = None, start: float | None = None) -> None:
        self.seconds = seconds
        self.length = seconds
        """`seconds`, less what was spent before this share began."""
        self._progress = progress
        self.whole = self
        """The budget that this is a share of."""
        self._start = time.monotonic() if start is None else start

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        return 0.0 if exiting.is_set() else max(0.0, self.seconds - self.spent)

    def share(self, fraction: float) -> Budget:
        """A budget that ends once this part of what remains is spent."""
        if self.seconds == 0:
            return self
        share = Budget(self.spent + fraction * self.remaining, self._progress, self._start)
        share.whole, share.length = self.whole, share.remaining
        return share

    def announce(self, activity: str) -> None:
        logger.info("%.1f s: %s", self.spent, activity)
        if self._progress is not None:
            self._progress(self.spent, activity)
