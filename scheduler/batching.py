"""Merges waiting requests into one run, where the graph shows that each gets the same answer as alone."""

from __future__ import annotations

import logging
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trivium.graph.model import Model
from trivium.graph.padding import Padding
from trivium.scheduler.batch_costs import BatchCosts
from trivium.scheduler.replicas import Replica
from trivium.tuner import policy
from trivium.tuner.samples import Feed
from trivium.tuner.verify import accuracy

logger = logging.getLogger(__name__)

_RECENT = 4

Run = Callable[[Sequence[Any]], list[Any]]
"""From a model's inputs to its outputs, by position."""


@dataclass(frozen=True, eq=False)
class Part:
    """A request that may share a run."""

    feed: Mapping[str, Any]
    kind: Hashable
    """Equal for those that may share one."""
    rows: int
    lengths: tuple[int, ...]
    """Its other open sizes."""


class Batcher:
    """One graph's batching. It never waits for a batch to fill: it merges what came while devices were busy.

    `choose` and `observe` are called under one lock, and the rest from any thread.
    """

    def __init__(
        self, source: Model, folded: Model, max_rows: int, latency_target: float | None, tolerance: float
    ) -> None:
        self.max_rows = max_rows
        self._inputs, self._outputs = source.inputs, source.outputs
        self._latency_target, self._tolerance = latency_target, tolerance
        self._padding = Padding(folded)
        self.obstacle = None if self._padding.rows is not None else str(self._padding.why_not_rows)
        """Why each request runs alone."""
        self.recent: deque[Feed] = deque(maxlen=_RECENT)
        """The latest merged requests, for tuning on."""
        self._costs: defaultdict[str, BatchCosts] = defaultdict(BatchCosts)
        self._doubts = 0
        self._verifying = threading.Lock()

    def part(self, inputs: Sequence[Any]) -> Part | None:
        """`None` for a request that must run alone."""
        padding, feed = self._padding, dict(zip(self._inputs, inputs, strict=True))
        if self.obstacle is not None or (kind := padding.kind(feed)) is None:
            return None
        lengths = padding.lengths(feed)
        assert lengths is not None and padding.rows is not None
        others = tuple(max(1, length) for symbol, length in lengths.items() if symbol != padding.rows)
        return Part(feed, kind, lengths[padding.rows], others)

    def choose(self, first: Part, waiting: Sequence[Part], hardware: str, sharing: int) -> list[Part]:
        """The waiting requests to run with the first, on hardware that `sharing` runs share.

        Those nearest to it in length come first, and the oldest among equals.
        """
        alike = sorted(
            (part for part in waiting if part.kind == first.kind), key=lambda p: _distance(first, p)
        )
        rows, lengths, useful = first.rows, first.lengths, _work([first])
        joined, batches = [], [(useful, useful)]
        for part in alike:
            if rows + part.rows <= self.max_rows:
                rows, lengths = rows + part.rows, tuple(map(max, lengths, part.lengths))
                useful += part.rows * math.prod(part.lengths)
                joined.append(part)
                batches.append((useful, rows * math.prod(lengths)))
        if not joined:
            return []
        # A request may have to wait for one whole batch, and then runs in its own.
        most_seconds = math.inf if self._latency_target is None else self._latency_target / 2 / sharing
        return joined[: self._costs[hardware].choose(batches, most_seconds)]

    def observe(self, parts: Sequence[Part], hardware: str, seconds: float) -> None:
        self._costs[hardware].observe(_work(parts), seconds)

    def run(self, parts: Sequence[Part], run: Run) -> list[list[Any] | None]:
        """Each request's outputs from one run, or `None` for one that must run again alone."""
        feeds, padding = [part.feed for part in parts], self._padding
        try:
            if (merged := padding.merge(feeds)) is None:
                return [None] * len(parts)
            answers = padding.split(self._run_named(merged, run), feeds)
        except Exception as error:  # Whichever request caused it meets it again alone.
            logger.info("a batch failed, so its requests run alone: %s", error)
            return [None] * len(parts)
        self.recent.append(merged)
        return [
            None if padding.is_spoilt(each) else [each[name] for name in self._outputs] for each in answers
        ]

    def repeated(self, inputs: Sequence[Any]) -> Feed | None:
        """A typical batch made of one request, for tuning before there is any traffic."""
        part = self.part(inputs)
        return part and self._padding.merge([part.feed] * max(1, self.max_rows // 4 // part.rows))

    def verify(self, part: Part, replica: Replica) -> None:
        """Check the graph's proof on a replica, once, with junk beside a request that it has answered."""
        if replica.merges or self.obstacle is not None or not self._verifying.acquire(blocking=False):
            return
        try:
            replica.merges = replica.merges or self._padding.verify(
                part.feed,
                lambda feed: self._run_named(feed, replica.run),
                lambda actual, expected: accuracy.error(actual, expected) <= self._tolerance,
            )
        except Exception as error:  # No request waits for this, and they can all run alone.
            logger.info("batching could not be checked on this request: %s", error)
        finally:
            self._doubts = 0 if replica.merges else self._doubts + 1
            self._verifying.release()
        if self._doubts == policy.BATCH_CHECKS:
            self.obstacle = f"{self._doubts} trials with junk in the padding and in other rows did not pass"
            logger.warning("requests are not merged: %s.", self.obstacle)

    def _run_named(self, feed: Mapping[str, Any], run: Run) -> dict[str, Any]:
        return dict(zip(self._outputs, run([feed[name] for name in self._inputs]), strict=True))


def _work(parts: Sequence[Part]) -> int:
    """The product of the open sizes of these requests, once merged."""
    longest = map(max, zip(*(part.lengths for part in parts), strict=True))
    return sum(part.rows for part in parts) * math.prod(longest)


def _distance(one: Part, other: Part) -> float:
    return sum(abs(math.log(a / b)) for a, b in zip(one.lengths, other.lengths, strict=True))
