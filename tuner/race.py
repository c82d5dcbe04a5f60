"""Times contenders against each other, in interleaved rounds so that drift and noise hit all alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_BURST_SECONDS = 0.02
_PAUSE_SECONDS = 0.002
"""Lets one engine's threads stop spinning before the next starts."""
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 30
CLOSE_ENOUGH = 0.01
"""Differences below this fraction are not worth resolving, nor a more complicated plan."""


@dataclass(frozen=True)
class Timing:
    """Seconds for a call in each round that a contender took part in."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """The median distance from the median, as a fraction of it."""
        return statistics.median(abs(seconds - self.median) for seconds in self.rounds) / self.median

    def against(self, other: Timing) -> tuple[float, float]:
        """The log of this time over the other's, from the rounds that both ran, and its standard error."""
        ratios = [math.log(mine / theirs) for mine, theirs in zip(self.rounds, other.rounds, strict=False)]
        middle = statistics.median(ratios)
        if len(ratios) < 3:
            return middle, 0.1
        deviation = 1.48 * statistics.median(abs(ratio - middle) for ratio in ratios)
        return middle, 1.25 * deviation / math.sqrt(len(ratios) - 2)

    def beats(self, other: Timing, errors: float = 2.0, least: float = CLOSE_ENOUGH) -> bool:
        """Whether this is faster by so many standard errors, and by at least that fraction."""
        ratio, noise = self.against(other)
        return ratio + errors * noise < 0 and ratio < -least


class OutsideLoad:
    """Measures how much of the CPU other programs have used since it was made."""

    def __init__(self) -> None:
        self._start = self._sample()

    def is_heavy(self) -> bool:
        total, others = (now - then for now, then in zip(self._sample(), self._start, strict=True))
        return total > 0 and others / total > 0.25

    @staticmethod
    def _sample() -> tuple[float, float]:
        import psutil

        system, own = psutil.cpu_times(), psutil.Process().cpu_times()
        busy = system.user + system.system
        return busy + system.idle, busy - own.user - own.system


def burst(call: Callable[[], object]) -> float:
    """The median time of a few calls in a row, or of one long one."""
    times: list[float] = []
    while sum(times) < _BURST_SECONDS and len(times) < 50:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    # The first call of a burst refills caches that another engine emptied.
    return max(statistics.median(times[1:] or times), 1e-9)


def race(
    calls: Sequence[Callable[[], object]], seconds: float, most_rounds: int = _MOST_ROUNDS
) -> list[Timing]:
    """Run rounds until one contender is left or time is up. A clear loser drops out early."""
    deadline = time.monotonic() + seconds
    rounds: list[list[float]] = [[] for _ in calls]
    running = list(range(len(calls)))
    for number in range(1, most_rounds + 1):
        start = time.monotonic()
        turn = number % len(running)
        for index in running[turn:] + running[:turn]:
            time.sleep(_PAUSE_SECONDS if len(running) > 1 else 0)
            rounds[index].append(burst(calls[index]))
        if 2 * time.monotonic() - start > deadline:
            break
        if number >= 2:
            timings = {index: Timing(tuple(rounds[index])) for index in running}
            leader = min(timings.values(), key=lambda timing: timing.median)
            running = [index for index in running if not _is_out(timings[index], leader)]
            if len(running) == 1 and (number >= _LEAST_ROUNDS or len(calls) > 1):
                break
    return [Timing(tuple(times)) for times in rounds]


def _is_out(timing: Timing, leader: Timing) -> bool:
    if min(timing.rounds) > 1.5 * max(leader.rounds):
        return True
    ratio, noise = timing.against(leader)
    return len(timing.rounds) > _LEAST_ROUNDS and ratio > max(4 * noise, 3 * CLOSE_ENOUGH)
