"""Merges waiting requests into one run, where that is known to give each the answer it would get alone."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trivium.graph.model import ValueType
from trivium.inputs import Inputs
from trivium.reports import wording
from trivium.tuner.verify import accuracy

logger = logging.getLogger(__name__)

_PROOFS = 3
_RECHECK_EVERY = 200
"""Merged runs are compared with separate ones at first, and then now and again. A model may mix its rows,
as dynamic quantisation does, and then one client's answer would depend on another's request."""

_Values = dict[str, Any]


class Runnable(Protocol):
    @property
    def inputs(self) -> dict[str, ValueType]: ...

    def run(self, inputs: Mapping[str, Any]) -> _Values: ...


@dataclass(frozen=True, eq=False)
class _Request:
    feed: _Values
    rows: int
    kind: Hashable | None
    """Equal for requests that can be merged, and `None` for one that cannot."""
    answer: asyncio.Future[_Values]


class Batcher:
    """Never waits for a batch to fill: it merges what came while the model was busy. For one event loop."""

    def __init__(self, graph: Runnable, max_rows: int, tolerance: float, parallel: int = 1) -> None:
        """`parallel` runs may be under way at once."""
        self._graph, self._max_rows, self._tolerance, self._parallel = graph, max_rows, tolerance, parallel
        # The loop's own pool has only a few threads on a small machine, however many workers a cluster has.
        self._threads = ThreadPoolExecutor(parallel, "trivium: batch")
        self._inputs = Inputs(graph.inputs)
        self._waiting: deque[_Request] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._obstacle = _obstacle(graph.inputs, max_rows)
        self._requests = self._merged = self._batches = self._proofs = 0

    async def run(self, inputs: Mapping[str, Any]) -> _Values:
        feed = dict(zip(self._inputs.types, self._inputs.check(inputs), strict=True))
        rows, kind = 1, None
        if self._obstacle is None and len({len(value) for value in feed.values()}) == 1:
            rows = len(next(iter(feed.values())))
            kind = tuple(value.shape[1:] for value in feed.values()) if rows else None
        request = _Request(feed, rows, kind, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._requests += 1
        self._advance()
        return await request.answer

    def __str__(self) -> str:
        done = f"{self._merged:,} of {wording.count(self._requests, 'request')} ran in merged batches"
        return done if self._obstacle is None else f"{done}; each runs alone, since {self._obstacle}"

    def _advance(self, finished: asyncio.Task[None] | None = None) -> None:
        if finished is not None:
            self._running.discard(finished)
        while len(self._running) < self._parallel and (batch := self._take()):
            task = asyncio.create_task(self._serve(batch))
            self._running.add(task)
            task.add_done_callback(self._advance)

    def _take(self) -> list[_Request]:
        """The oldest request that is still wanted, with those that fit beside it."""
        while self._waiting and self._waiting[0].answer.done():
            self._waiting.popleft()
        if not self._waiting:
            return []
        first = self._waiting.popleft()
        batch, rows = [first], first.rows
        if first.kind is not None and self._obstacle is None:
            for other in list(self._waiting):
                if (
                    other.kind == first.kind
                    and rows + other.rows <= self._max_rows
                    and not other.answer.done()
                ):
                    self._waiting.remove(other)
                    batch.append(other)
                    rows += other.rows
        return batch

    async def _serve(self, batch: Sequence[_Request]) -> None:
        try:
            answers = await asyncio.get_running_loop().run_in_executor(self._threads, self._answers, batch)
        except Exception as error:  # It is raised to the clients, which would otherwise wait for ever.
            answers = [error] * len(batch)
        for request, answer in zip(batch, answers, strict=True):
            if request.answer.done():
                continue
            if isinstance(answer, Exception):
                request.answer.set_exception(answer)
            else:
                request.answer.set_result(answer)

    def _answers(self, batch: Sequence[_Request]) -> Sequence[_Values | Exception]:
        merged = self._run_merged(batch) if len(batch) > 1 else None
        if merged is not None:
            self._batches += 1
            if self._proofs >= _PROOFS and self._batches % _RECHECK_EVERY and self._obstacle is None:
                self._merged += len(batch)
                return merged
        alone = [self._run(request.feed) for request in batch]
        if merged is not None:
            self._compare(batch, merged, alone)
        return alone

    def _run(self, feed: _Values) -> _Values | Exception:
        try:
            return self._graph.run(feed)
        except Exception as error:  # It is raised to the client that waits for it.
            return error

    def _run_merged(self, batch: Sequence[_Request]) -> list[_Values] | None:
        """Each request's rows of one run, or `None` if they must run alone."""
        try:
            feed = {name: np.concatenate([each.feed[name] for each in batch]) for name in batch[0].feed}
            outputs = self._graph.run(feed)
        except Exception as error:  # Whichever request caused it meets it again alone.
            logger.info("a batch failed, so its requests run alone: %s", error)
            return None
        ends = np.cumsum([request.rows for request in batch])
        for name, value in outputs.items():
            if not (isinstance(value, np.ndarray) and value.shape[:1] == (ends[-1],)):
                self._give_up(f"output {name!r} does not have a row for each row of the inputs")
                return None
        return [
            {name: value[end - request.rows : end].copy() for name, value in outputs.items()}
            for request, end in zip(batch, ends, strict=True)
        ]

    def _compare(
        self, batch: Sequence[_Request], merged: Sequence[_Values], alone: Sequence[_Values | Exception]
    ) -> None:
        for together, apart in zip(merged, alone, strict=True):
            if isinstance(apart, Exception):
                return
            for name, value in apart.items():
                if accuracy.error(together[name], value) > self._tolerance:
                    self._give_up(f"output {name!r} of one request depends on the others in its batch")
                    return
        # Copies of one request prove nothing: their mean or maximum is that of each.
        first = batch[0].feed
        if any(not np.array_equal(each.feed[name], first[name]) for each in batch[1:] for name in first):
            self._proofs += 1

    def _give_up(self, reason: str) -> None:
        logger.warning("requests are not merged any more: %s.", reason)
        self._obstacle = reason


def _obstacle(types: Mapping[str, ValueType], max_rows: int) -> str | None:
    if max_rows == 1:
        return "the largest batch is 1"
    for name, type in types.items():
        if not type.shape or isinstance(type.shape[0], int):
            return f"input {name!r}, {type}, has no open first axis"
    return None if types else "the model has no inputs"
