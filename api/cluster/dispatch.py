"""Sends each request down the lane that will finish it first, and again if that lane is lost or silent."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trivium.cluster.lane import Lane
from trivium.cluster.member import HEARTBEAT_SECONDS, Lost
from trivium.graph.errors import DeviceError
from trivium.tuner.samples import Feed

logger = logging.getLogger(__name__)

_SHARED_ATTEMPTS, _LONE_ATTEMPTS = 2, 2
"""A request that keeps being lost may be what kills its worker. It then runs alone, to spare the others."""
_FORGETTING = 0.99
"""An idle lane's time shrinks whenever the others have had a request each, so that one which was slow once
is tried again."""
_STUCK_SECONDS, _STUCK_CALLS, _FIRST_CALL_SECONDS = 5.0, 10, 120.0
"""A worker's engine may hang while its heart beats. A lane counts as stuck once it has answered nothing for
so many seconds and for so many times its longest call. Its first call gets longer, since that may tune."""


@dataclass(eq=False)
class _Request:
    feed: Feed
    answer: asyncio.Future[dict[str, Any]]
    losses: int = 0
    copies: int = 1
    """In how many places it waits or runs."""
    was_stuck: bool = False
    """Whether it was the oldest on a lane that got stuck, and so perhaps the cause."""

    @property
    def runs_alone(self) -> bool:
        return self.losses >= _SHARED_ATTEMPTS


@dataclass(eq=False)
class _Station:
    """A lane with the calls that it has been given."""

    lane: Lane
    calls: dict[asyncio.Task[None], _Request] = field(default_factory=dict)
    """The oldest first. A call keeps its place when it is cancelled, since the workers compute it anyway."""
    quiet: float = 0.0
    """Seconds for which it has had calls and answered none."""
    is_reserved: bool = False

    @property
    def oldest(self) -> _Request:
        return next(iter(self.calls.values()))

    @property
    def is_stuck(self) -> bool:
        lane = self.lane
        allowed = max(_STUCK_SECONDS, _STUCK_CALLS * lane.longest)
        return self.quiet >= (_FIRST_CALL_SECONDS if lane.seconds is None or not lane.is_warm else allowed)

    @property
    def is_answering(self) -> bool:
        return self.lane.is_ready and not self.lane.is_silent and not self.is_stuck


class Dispatcher:
    """Lives on the fleet's event loop. Inference has no side effects, so sending a request again is safe."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.lanes = lanes
        self.members = [member for lane in lanes for member in lane.members]
        self._stations = [_Station(lane) for lane in lanes]
        self._waiting: deque[_Request] = deque()
        self._open: list[_Station] = []
        """Those that take new calls."""
        self._room = 0
        """How many more calls they take together."""
        self._sent = 0
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def capacity(self) -> int:
        """How many calls keep all lanes busy."""
        return sum(lane.depth for lane in self.lanes)

    @property
    def is_answering(self) -> bool:
        return any(station.is_answering for station in self._stations)

    def watch(self) -> None:
        """From now until the loop ends, bring back the members that are lost, silent or stuck."""
        watchers = [*(member.watch(self._review) for member in self.members), self._watch_progress()]
        self._watchers = [asyncio.create_task(each) for each in watchers]

    async def answer(self, feed: Feed) -> dict[str, Any]:
        request = _Request(feed, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._open:
            self._advance()
        else:
            self._review()
        try:
            return await request.answer
        finally:
            request.feed = {}  # It may stay in line long after it is cancelled.

    def _review(self) -> None:
        """Take stock after a lane has come or gone."""
        self._open = [each for each in self._stations if each.is_answering and not each.is_reserved]
        self._room = sum(each.lane.depth - len(each.calls) for each in self._open)
        if self._open:
            for station in self._stations:
                if station.lane.is_ready and not station.is_answering:
                    self._copy_elsewhere(station)
        elif failure := _failure(self.lanes):
            while self._waiting:
                _settle(self._waiting.popleft(), failure)
        self._advance()

    def _copy_elsewhere(self, station: _Station) -> None:
        """The station keeps its calls, since it may only be slow. The first answer counts."""
        held = [request for request in station.calls.values() if request.copies == 1]
        if not station.lane.is_silent:
            # A request that hangs its worker must not go round them all.
            held = [request for request in held if not request.was_stuck]
            station.oldest.was_stuck = True
        for request in reversed(held):
            self._send_again(request)

    def _send_again(self, request: _Request) -> None:
        request.copies += 1
        self._waiting.appendleft(request)

    def _advance(self) -> None:
        while self._waiting and self._room > 0:
            request = self._waiting.popleft()
            if not request.answer.done():
                self._start(self._soonest(), request)

    def _soonest(self) -> _Station:
        self._sent += 1
        if self._sent % len(self._open) == 0:
            for station in self._open:
                if not station.calls and station.lane.seconds is not None:
                    station.lane.seconds *= _FORGETTING

        def finish(station: _Station) -> tuple[float, int]:
            lane, calls = station.lane, len(station.calls)
            if lane.seconds is None:  # It gets calls until it is known, but no more than keep it busy.
                return 0.0 if calls < lane.depth else float("inf"), lane.answered + calls
            return (calls + 1) * lane.seconds, lane.answered + calls

        return min(self._open, key=finish)

    def _start(self, station: _Station, request: _Request) -> None:
        earlier = list(station.calls) if request.runs_alone else []
        station.calls[asyncio.create_task(self._call(station, request, earlier))] = request
        self._room -= 1
        if request.runs_alone:
            station.is_reserved = True
            self._open.remove(station)
            self._room -= station.lane.depth - len(station.calls)

    async def _call(
        self, station: _Station, request: _Request, earlier: Sequence[asyncio.Task[None]]
    ) -> None:
        """A call that is to run alone waits for the `earlier` ones."""
        lane = station.lane
        try:
            if earlier:
                await asyncio.wait(earlier)
            if not lane.is_ready:
                self._send_again(request)
            elif not request.answer.done():
                _settle(request, await lane.answer(request.feed))
        except Lost as error:
            lane.is_warm = False
            await asyncio.gather(*(member.probe() for member in lane.members))
            self._lose(request, error)
        except Exception as error:  # It is raised to the caller that waits for it.
            _settle(request, error)
        request.copies -= 1
        self._release(station)

    def _release(self, station: _Station) -> None:
        was_open = station.is_answering and not station.is_reserved
        task = asyncio.current_task()
        assert task is not None
        del station.calls[task]
        station.quiet = 0.0
        station.is_reserved = station.is_reserved and bool(station.calls)
        if was_open:
            self._room += 1
            self._advance()
        else:
            self._review()

    def _lose(self, request: _Request, cause: Lost) -> None:
        logger.info("a request was lost, and is sent again: %s", cause)
        if request.copies > 1:
            return
        request.losses += 1
        if request.losses < _SHARED_ATTEMPTS + _LONE_ATTEMPTS:
            self._send_again(request)
        else:
            error = DeviceError(
                f"this request lost its worker {request.losses} times, even running alone, so it is the "
                f"likely cause. Check its size against the workers' memory. Ray says: {cause}"
            )
            _settle(request, error)

    async def _watch_progress(self) -> None:
        # Time is counted in beats, so that a pause of this process is not held against the workers.
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for station in self._stations:
                station.quiet = station.quiet + HEARTBEAT_SECONDS if station.calls else 0.0
                # A long request is left to finish, unless nobody waits for it any more.
                if station.is_stuck and station.lane.is_ready and station.oldest.answer.done():
                    for member in station.lane.members:
                        if station.quiet >= member.patience:
                            member.replace(f"it has answered no request for {station.quiet:g} s")
            self._review()


def _settle(request: _Request, outcome: dict[str, Any] | Exception) -> None:
    if request.answer.done():
        return
    if isinstance(outcome, Exception):
        request.answer.set_exception(outcome)
    else:
        request.answer.set_result(outcome)


def _failure(lanes: Sequence[Lane]) -> DeviceError | None:
    """The error for every request, if each lane has a member that has had its time to come back."""
    failures = [next((each.failure for each in lane.members if each.failure), None) for lane in lanes]
    return DeviceError(f"a worker was lost, and has not come back: {failures[0]}") if all(failures) else None
