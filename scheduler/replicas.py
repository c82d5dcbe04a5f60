"""Copies of a model that serve requests side by side, and how busy each piece of hardware is."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trivium.partitioner.plan import Plan
from trivium.runtime.plans import HOST_HARDWARE, hardware_shares, streams

_MOST_IN_FLIGHT = 256
_MEMORY = 0.2
"""The weight of the latest request in a replica's pace."""
_STALE_SECONDS, _STALE_PACES = 1.0, 20
"""A replica that has had no request for so long is trusted to be as fast as when it was tuned."""


class Replica:
    """One plan, which takes `width` requests at a time."""

    def __init__(
        self,
        run: Callable[[Sequence[Any]], list[Any]],
        plan: Callable[[], Plan | None],
        width: int,
        seconds: float,
        *,
        takes_any_shape: bool = False,
    ) -> None:
        """`plan` gives what `run` follows now, which a failover changes. `seconds` is its pace when tuned."""
        self.run, self.plan, self.width = run, plan, width
        self.seconds, self.takes_any_shape = seconds, takes_any_shape
        self.pace = seconds
        """Recent seconds from one answer to the next, when it is kept busy and has its hardware to itself."""
        self.answered = 0
        self.merges = False
        """Whether it has been checked on merged requests."""
        self._seen = time.monotonic()
        self._known: tuple[Plan | None, Mapping[str, float], int] = None, {HOST_HARDWARE: 1.0}, 1

    @property
    def shares(self) -> Mapping[str, float]:
        """How long a request occupies each piece of hardware, relative to the busiest, which is first."""
        return self._describe()[1]

    @property
    def streams(self) -> int:
        """How many requests it computes side by side with none slowing another."""
        return self._describe()[2]

    def expected_pace(self, now: float) -> float:
        # One that was slow for a while would otherwise never get the request that shows it has recovered.
        if now - self._seen > max(_STALE_SECONDS, _STALE_PACES * self.pace):
            self.pace, self._seen = min(self.pace, self.seconds or self.pace), now
        return self.pace

    def observe(self, seconds: float) -> None:
        self.pace += (seconds - self.pace) * (_MEMORY if self.pace else 1.0)
        self.answered += 1
        self._seen = time.monotonic()

    def _describe(self) -> tuple[Plan | None, Mapping[str, float], int]:
        plan = self.plan()
        if plan is not self._known[0] and plan is not None:
            self._known = plan, hardware_shares(plan), streams(plan)
        return self._known


@dataclass(frozen=True, eq=False)
class Team:
    """Replicas, any of which may take a request."""

    replicas: tuple[Replica, ...]

    @property
    def seconds(self) -> float:
        """From one answer to the next, if the replicas do not hinder each other."""
        return 1 / sum(1 / max(replica.seconds, 1e-9) for replica in self.replicas)

    @cached_property
    def in_flight(self) -> int:
        """Enough that no replica idles while results wait, in order, for the slowest one's."""
        widths = sum(replica.width for replica in self.replicas)
        if len(self.replicas) == 1:
            return 2 * widths
        longest = max(replica.seconds * replica.width for replica in self.replicas)
        return min(widths + math.ceil(1.25 * longest / self.seconds), max(_MOST_IN_FLIGHT, widths))


class Hardware:
    """The work that one piece of silicon has been given. Its callers hold a lock."""

    def __init__(self) -> None:
        self.requests = 0
        self.owed = 0.0
        """Expected seconds of the requests that are assigned to it and unfinished."""
        self._running = 0
        self._clock = self._updated = 0.0

    def owe(self, requests: int, seconds: float) -> None:
        self.requests += requests
        self.owed = self.owed + requests * seconds if self.requests else 0.0

    def clock(self, started: int) -> float:
        """Note that a request starts (1) or ends (-1), and read a clock that runs n times slower while n
        requests share the hardware. On it, a request takes as long as it would have taken alone."""
        now = time.perf_counter()
        if self._running:
            self._clock += (now - self._updated) / self._running
        self._updated = now
        self._running += started
        return self._clock


class Load:
    """Each piece of hardware, by its name."""

    def __init__(self) -> None:
        self.hardware: defaultdict[str, Hardware] = defaultdict(Hardware)

    def is_idle(self, replica: Replica) -> bool:
        return not any(self.hardware[name].requests for name in replica.shares)

    def soonest(self, team: Team) -> Replica:
        """The replica that would finish one more request first."""
        if len(team.replicas) == 1:
            return team.replicas[0]
        now = time.monotonic()

        def finish(replica: Replica) -> float:
            pace = replica.expected_pace(now)
            queued = max(self.hardware[name].owed + share * pace for name, share in replica.shares.items())
            return max(queued, pace * replica.streams)

        return min(team.replicas, key=finish)
