"""Workers that together answer a request: one replica, or all stages of a pipeline."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from trivium.cluster.member import Lost, Member, receive
from trivium.tuner.samples import Feed

_SMOOTHING = 0.2


@dataclass(frozen=True)
class Hop:
    """One worker of a lane, and where its inputs come from."""

    member: Member
    inputs: Collection[str] | None = None
    """Those that the caller gives; `None` for all."""
    sources: tuple[int, ...] = ()
    """The earlier hops that give the rest."""


class Lane:
    def __init__(self, hops: Sequence[Hop]) -> None:
        self.hops = hops
        self.members = [hop.member for hop in hops]
        self.answered = 0
        self.seconds: float | None = None
        """What a call has lately taken on its slowest worker."""
        self.longest = 0.0
        """The most that a call has taken."""
        self.is_warm = False
        """Whether it has answered since its workers were loaded. The first call may tune."""

    @property
    def is_ready(self) -> bool:
        return all(member.is_ready for member in self.members)

    @property
    def is_silent(self) -> bool:
        return any(member.is_silent for member in self.members)

    @property
    def depth(self) -> int:
        """How many calls keep it busy."""
        return sum(member.depth for member in self.members)

    async def answer(self, feed: Feed) -> dict[str, Any]:
        handles, results = [], []
        for hop in self.hops:
            given = feed if hop.inputs is None else {name: feed[name] for name in hop.inputs}
            forwarded, result = hop.member.submit("run", given, *(handles[at] for at in hop.sources))
            handles.append(forwarded)
            results.append(result)
        # A result on a dead node is awaited until Ray gives the node up, which the heartbeat notices sooner.
        arrival = asyncio.ensure_future(_receive_all(results))
        try:
            await asyncio.wait(
                [arrival, *(each.lost for each in self.members)], return_when="FIRST_COMPLETED"
            )
            if not arrival.done():
                raise Lost("its worker stopped answering")
        finally:
            arrival.cancel()
        parts = arrival.result()
        self._learn(max(seconds for _, seconds in parts))
        return {name: value for outputs, _ in parts for name, value in outputs.items()}

    def _learn(self, seconds: float) -> None:
        self.answered += 1
        if self.is_warm:
            known = seconds if self.seconds is None else self.seconds
            self.seconds = known + _SMOOTHING * (seconds - known)
            self.longest = max(self.longest, seconds)
        self.is_warm = True


async def _receive_all(handles: Sequence[Any]) -> list[Any]:
    # In running order, so that the error of a stage is not hidden by what it causes later.
    return [await receive(handle) for handle in handles]
