"""Sends each request down the lane that will finish it first, and sends it again if it is lost."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from trivium.cluster.member import DEPTH, Lost, Member, receive
from trivium.graph.errors import DeviceError
from trivium.tuner.samples import Feed

logger = logging.getLogger(__name__)

_SHARED_ATTEMPTS, _LONE_ATTEMPTS = 2, 2
"""A request that keeps being lost may be what kills its worker. It then runs alone, to spare the others."""
_SMOOTHING = 0.2
_FORGETTING = 0.99
"""An idle lane's time shrinks whenever it is passed over, so that one which was slow once is tried again."""


@dataclass(frozen=True)
class Hop:
    """One worker of a lane, and where its inputs come from."""

    member: Member
    inputs: Collection[str] | None = None
    """Those that the caller gives; `None` for all."""
    sources: tuple[int, ...] = ()
    """The earlier hops that give the rest."""


class Lane:
    """Workers that together answer a request: one replica, or all stages of a pipeline."""

    def __init__(self, hops: Sequence[Hop]) -> None:
        self.hops = hops
        self.members = [hop.member for hop in hops]
        self.in_flight = self.answered = 0
        self.seconds: float | None = None
        """What a request has lately taken on its slowest worker."""
        self.is_reserved = False

    @property
    def is_ready(self) -> bool:
        return all(member.is_ready for member in self.members)

    async def answer(self, feed: Feed) -> dict[str, Any]:
        handles, results = [], []
        for hop in self.hops:
            given = feed if hop.inputs is None else {name: feed[name] for name in hop.inputs}
            forwarded, result = hop.member.submit("run", given, *(handles[at] for at in hop.sources))
            handles.append(forwarded)
            results.append(result)
        # A result on a dead node is awaited until Ray gives the node up, which the heartbeat notices sooner.
        arrival = asyncio.ensure_future(_receive_all(results))
        endings = [arrival, *(member.lost for member in self.members)]
        try:
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
            if not arrival.done():
                raise Lost("its worker stopped answering")
        except asyncio.CancelledError:
            # The workers compute it anyway. If it gave up its place, abandoned work would pile up on them.
            await asyncio.wait(endings, return_when="FIRST_COMPLETED")
            raise
        finally:
            arrival.cancel()
        parts = arrival.result()
        self._learn(max(seconds for _, seconds in parts))
        return {name: value for outputs, _ in parts for name, value in outputs.items()}

    def _learn(self, seconds: float) -> None:
        self.answered += 1
        if self.answered > 1:  # The first call may have tuned.
            known = seconds if self.seconds is None else self.seconds
            self.seconds = known + _SMOOTHING * (seconds - known)


class Dispatcher:
    """Lives on the fleet's event loop. Inference has no side effects, so sending a request again is safe."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.lanes = lanes
        self.members = [member for lane in lanes for member in lane.members]
        self.capacity = DEPTH * len(self.members)
        self._slots = asyncio.Semaphore(self.capacity)
        self._change = asyncio.Event()
        self._watchers: list[asyncio.Task[None]] = []

    def watch(self) -> None:
        """From now until the loop ends, bring back the members that are lost."""
        self._watchers = [asyncio.create_task(member.watch(self._announce)) for member in self.members]

    async def answer(self, feed: Feed) -> dict[str, Any]:
        cause = None
        async with self._slots:
            for attempt in range(_SHARED_ATTEMPTS + _LONE_ATTEMPTS):
                try:
                    return await self._attempt(feed, alone=attempt >= _SHARED_ATTEMPTS)
                except Lost as error:
                    logger.info("a request was lost, and is sent again: %s", error)
                    cause = error
        raise DeviceError(
            f"this request lost its worker {_SHARED_ATTEMPTS + _LONE_ATTEMPTS} times, even running alone, "
            f"so it is the likely cause. Check its size against the workers' memory. Ray says: {cause}"
        )

    async def _attempt(self, feed: Feed, *, alone: bool) -> dict[str, Any]:
        while (lane := self._choose()) is None:
            await self._change.wait()
        lane.is_reserved = alone
        lane.in_flight += 1
        try:
            while alone and (lane.in_flight > 1 or not lane.is_ready):
                self._check_hope([lane])
                await self._change.wait()
            return await lane.answer(feed)
        except Lost:
            await asyncio.gather(*(member.probe() for member in lane.members))
            raise
        finally:
            lane.in_flight -= 1
            if alone:
                lane.is_reserved = False
            self._announce()

    def _choose(self) -> Lane | None:
        lanes = [lane for lane in self.lanes if lane.is_ready and not lane.is_reserved]
        if not lanes:
            self._check_hope(self.lanes)
            return None
        least = min((lane.seconds for lane in lanes if lane.seconds is not None), default=0.0)
        best = min(
            lanes,
            key=lambda lane: ((lane.in_flight + 1) * (lane.seconds or least), lane.answered + lane.in_flight),
        )
        for lane in lanes:
            if lane is not best and lane.in_flight == 0 and lane.seconds is not None:
                lane.seconds *= _FORGETTING
        return best

    def _check_hope(self, lanes: Sequence[Lane]) -> None:
        failures = [next((m.failure for m in lane.members if m.failure), None) for lane in lanes]
        if all(failures):
            raise DeviceError(f"a worker was lost, and has not come back: {failures[0]}")

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()


async def _receive_all(handles: Sequence[Any]) -> list[Any]:
    # In running order, so that the error of a stage is not hidden by what it causes later.
    return [await receive(handle) for handle in handles]
