"""Measures what batches of each size take on one piece of hardware, and chooses the next one by that."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trivium.tuner import policy


@dataclass
class _Bin:
    """Runs whose work is within one doubling."""

    runs: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=policy.BATCH_RECENT_RUNS))
    """The logarithm of each one's work, and its seconds for a unit of work."""
    middle: tuple[float, float] = (0.0, 0.0)
    """The median of both."""
    latest: int = 0
    """The number of its latest run, among all."""
    tried: int = 0
    """Its runs since it was last out of date."""


class BatchCosts:
    """A run's work is the product of its open sizes, padding included. Its callers hold a lock."""

    def __init__(self) -> None:
        self._bins: dict[int, _Bin] = {}
        self._runs = 0

    def observe(self, work: int, seconds: float) -> None:
        bin = self._bins.setdefault(work.bit_length(), _Bin())
        if self._is_stale(bin):
            bin.runs.clear()
            bin.tried = 0
        self._runs += 1
        bin.runs.append((math.log2(work), max(seconds, 1e-9) / work))
        bin.middle = (
            statistics.median(size for size, _ in bin.runs),
            statistics.median(cost for _, cost in bin.runs),
        )
        bin.latest, bin.tried = self._runs, bin.tried + 1

    def choose(self, batches: Sequence[tuple[int, int]], most_seconds: float = math.inf) -> int:
        """The position of the batch that does the most useful work in a second.

        Each is given as its useful work and its whole work, in growing order. The first may take any time.
        A size that has not been measured lately is taken to be the best yet, so that it gets measured. But
        sizes grow by one doubling at a time, and a trial goes beyond `most_seconds` by one request at most.
        """
        if not self._bins:
            return 0
        sizes, known = zip(*sorted(bin.middle for bin in self._bins.values()), strict=True)
        curve = [*sizes, sizes[-1] + 1], [*known, policy.BATCH_HOPE * known[-1]]
        costs = np.interp(np.log2([float(work) for _, work in batches]), *curve).tolist()
        largest, hoped = max(self._bins) + 1, policy.BATCH_HOPE * min(known)
        best, best_rate = 0, 0.0
        for position, ((useful, work), cost) in enumerate(zip(batches, costs, strict=True)):
            bin = self._bins.get(work.bit_length())
            is_untried = bin is None or bin.tried < policy.BATCH_TRIALS or self._is_stale(bin)
            is_late = cost * work > most_seconds
            if position and (work.bit_length() > largest or (is_late and not is_untried)):
                break
            rate = (
                useful / ((hoped if is_untried else cost) * work) / (1 + policy.BATCH_GAIN) ** math.log2(work)
            )
            if rate > best_rate:
                best, best_rate = position, rate
            if is_late:
                break
        return best

    def _is_stale(self, bin: _Bin) -> bool:
        return self._runs - bin.latest > policy.BATCH_STALE_RUNS
