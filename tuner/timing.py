"""The one paired timer: contenders take turns, so that drift and noise hit all of them alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trivium.tuner import policy
from trivium.tuner.budget import Step, Steps

Turn = Callable[[], float]
"""Runs one contender for a moment, and gives its seconds for a request."""

_DEVIATIONS_PER_MAD, _MEDIAN_INEFFICIENCY = 1.48, 1.25
"""For normal noise: a standard deviation in median distances, and a median's standard error in a mean's."""
_LEAST_ROUNDS = 4


class Comparison(NamedTuple):
    ratio: float
    """One contender's time over another's: the median of each round's ratio."""
    noise: float
    """The standard error of the ratio's logarithm."""


@dataclass(frozen=True)
class Timing:
    """Seconds for a request in each round that a contender took part in."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float | None:
        """The median distance from the median, as a fraction of it. Under three rounds, it is unknown."""
        return _median_distance(self.rounds) / self.median if len(self.rounds) >= 3 else None

    def against(self, other: Timing) -> Comparison:
        """From the rounds that both ran."""
        logs = [math.log(mine / theirs) for mine, theirs in zip(self.rounds, other.rounds, strict=False)]
        count = len(logs)
        # Among a few rounds, none can be called an outlier.
        few = 1 < count <= _LEAST_ROUNDS
        seen = statistics.stdev(logs) if few else _DEVIATIONS_PER_MAD * _median_distance(logs)
        # The assumed noise counts as one more round's scatter, and fades as real ones come.
        deviation = math.sqrt(seen**2 + policy.ASSUMED_NOISE**2 / count)
        noise = _MEDIAN_INEFFICIENCY * deviation / math.sqrt(max(1, count - 2))
        return Comparison(math.exp(statistics.median(logs)), noise)

    def beats(self, other: Timing, errors: float = 2.0, gain: float = policy.LEAST_GAIN) -> bool:
        """Whether this is faster by so many standard errors, and saves at least that part of the time."""
        ratio, noise = self.against(other)
        return ratio < 1 - gain and (math.log(ratio) + errors * noise < 0 or self.outruns(other))

    def outruns(self, other: Timing) -> bool:
        """Whether even its worst round is far ahead of the other's best, so that noise does not matter."""
        return policy.CLEAR_LEAD * max(self.rounds) < min(other.rounds)


def paired(
    turns: Sequence[Turn],
    seconds: float,
    activity: str,
    *,
    least_rounds: int = 1,
    most_rounds: float = math.inf,
    drop_losers: bool = True,
    pause: float = policy.PAUSE_SECONDS,
    clock: Callable[[], float] = time.monotonic,
) -> Steps[list[Timing]]:
    """Run rounds, one a step, until they have taken `seconds` or only one contender is left."""
    rounds: list[list[float]] = [[] for _ in turns]
    running = list(range(len(turns)))
    number, spent, latest = 0, 0.0, 0.0
    while number < least_rounds or (number < most_rounds and spent + latest <= seconds):
        yield Step(activity, latest, timed=True)
        number, start = number + 1, clock()
        first = number % len(running)
        for index in running[first:] + running[:first]:
            time.sleep(pause if len(running) > 1 else 0)
            rounds[index].append(turns[index]())
        latest = clock() - start
        spent += latest
        if drop_losers and number >= 2:
            timings = {index: Timing(tuple(rounds[index])) for index in running}
            fastest = min(timings.values(), key=lambda timing: timing.median)
            running = [index for index in running if not _has_lost(timings[index], fastest)]
            if len(running) == 1 and (number >= _LEAST_ROUNDS or len(turns) > 1):
                break
    yield Step(activity)  # Whatever the caller does next must not count as part of a timed step.
    return [Timing(tuple(times)) for times in rounds]


def one_at_a_time(request: Callable[[], object]) -> Turn:
    """A turn that measures latency: the median of a few requests in a row, or one long one."""

    def turn() -> float:
        times: list[float] = []
        while sum(times) < policy.TURN_SECONDS and len(times) < 50:
            start = time.perf_counter()
            request()
            times.append(time.perf_counter() - start)
        # The first refills the caches that another engine emptied.
        return max(statistics.median(times[1:] or times), 1e-9)

    return turn


class OutsideLoad:
    """Measures how much of the CPU other programs have used since it was made."""

    def __init__(self) -> None:
        self._start = self._sample()

    def is_heavy(self) -> bool:
        total, others = (now - then for now, then in zip(self._sample(), self._start, strict=True))
        return total > 0 and others / total > policy.HEAVY_LOAD

    @staticmethod
    def _sample() -> tuple[float, float]:
        import psutil

        system, own = psutil.cpu_times(), psutil.Process().cpu_times()
        busy = system.user + system.system
        return busy + system.idle, busy - own.user - own.system


def _median_distance(values: Sequence[float]) -> float:
    middle = statistics.median(values)
    return statistics.median(abs(value - middle) for value in values)


def _has_lost(timing: Timing, fastest: Timing) -> bool:
    if fastest.outruns(timing):
        return True
    return len(timing.rounds) > _LEAST_ROUNDS and fastest.beats(timing, 4, 3 * policy.LEAST_GAIN)
