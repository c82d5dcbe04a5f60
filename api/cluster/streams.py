"""A stream on Ray: each worker keeps the state that only its own part of the model uses."""

from __future__ import annotations

import asyncio
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trivium.cluster.fleet import Fleet, together
from trivium.cluster.lane import Hop
from trivium.cluster.member import Lost, Member, receive
from trivium.graph.errors import DeviceError
from trivium.graph.model import Model
from trivium.graph.state.stepping import Stepping


class RemoteSteps:
    """State that one stage writes and another reads stays with the caller, and travels with each step."""

    def __init__(
        self,
        fleet: Fleet,
        route: Sequence[tuple[Hop, Model]],
        stepping: Stepping,
        before_first: Callable[[Mapping[str, Any]], Awaitable[None]],
    ) -> None:
        """`route` has each worker with its part of the model. `before_first` is given the first inputs."""
        self._fleet, self._hops, self._before_first = fleet, [hop for hop, _ in route], before_first
        parts = [part for _, part in route]
        self._steppings = [
            _own(stepping, part, [each for each in parts if each is not part]) for part in parts
        ]
        remote = {each for own in self._steppings for each in own.carried}
        self._carried, self._shortened = stepping.carried, stepping.shortened
        self._travelling = [each for each in stepping.carried if each not in remote]
        self._kept: dict[str, np.ndarray] = {}
        self._is_started = self._is_broken = False
        self._take_key()

    def step(self, given: Mapping[str, Any]) -> dict[str, Any]:
        self._check_whole()
        feed = {**self._kept, **given}
        # Until every stage has answered, some may have taken the step and others not.
        self._is_broken = self._is_started
        outputs = self._fleet.wait(lambda: self._step(feed))
        self._is_started, self._is_broken = True, False
        self._kept = {x.input: outputs.get(x.output or "", feed[x.input]) for x in self._travelling}
        carried = {each.output for each in self._carried}
        return {
            name: np.array(value[:, -1:] if name in self._shortened else value, order="C")
            for name, value in outputs.items()
            if name not in carried
        }

    def state(self) -> dict[str, np.ndarray]:
        self._check_whole()
        if not self._is_started:
            return {}
        state = dict(self._kept)
        for part in self._fleet.wait(lambda: together(map(self._state_of, self._hops))):
            state.update(part)
        return {each.input: np.array(state[each.input], order="C") for each in self._carried}

    def clear(self) -> None:
        self._kept, self._is_started, self._is_broken = {}, False, False
        # Ray does not keep calls in order, so the next first step must not share a key with this one.
        self._forget()
        self._take_key()

    def _take_key(self) -> None:
        self._key, members = uuid.uuid4().hex, [hop.member for hop in self._hops]
        self._forget = weakref.finalize(self, _forget, self._fleet, members, self._key)

    def _check_whole(self) -> None:
        if self._is_broken:
            raise DeviceError("an earlier step failed midway, so the stream's state is gone. Call reset().")

    async def _step(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not self._is_started:
            await self._before_first(feed)
        handles, replies = [], []
        for hop, stepping in zip(self._hops, self._steppings, strict=True):
            own = {name: feed[name] for name in feed if hop.inputs is None or name in hop.inputs}
            earlier = (handles[source] for source in hop.sources)
            arguments = self._key, None if self._is_started else stepping, own, *earlier
            handle, reply = hop.member.submit("step", *arguments)
            handles.append(handle)
            replies.append(reply)
        outputs = {}
        for hop, reply in zip(self._hops, replies, strict=True):
            outputs.update(await _answer(hop.member, reply))
        return outputs

    async def _state_of(self, hop: Hop) -> dict[str, np.ndarray]:
        return await _answer(hop.member, hop.member.submit("state", self._key))


def _own(stepping: Stepping, part: Model, others: Sequence[Model]) -> Stepping:
    """The part of the stream that needs no other stage."""
    foreign = {name for other in others for name in other.inputs}
    carried = tuple(
        each
        for each in stepping.carried
        if each.input in part.inputs
        and (each.output is None or each.output in part.outputs)
        and foreign.isdisjoint((each.input, each.output))
    )
    shortened = tuple(name for name in stepping.shortened if name in part.outputs and name not in foreign)
    return Stepping(carried, shortened)


async def _answer(member: Member, reply: Any) -> Any:
    """A step is never sent again, since a restarted worker has no state."""
    answer = asyncio.ensure_future(receive(reply))
    try:
        await asyncio.wait([answer, member.lost], return_when="FIRST_COMPLETED")
        if not answer.done():
            raise Lost("it stopped answering")
        return answer.result()
    except Lost as error:
        raise DeviceError(
            f"{member.name} was lost with its part of the stream's state. Call reset(), and start again."
        ) from error
    finally:
        answer.cancel()


def _forget(fleet: Fleet, members: Sequence[Member], key: str) -> None:
    async def tell() -> None:
        for member in members:
            if member.is_ready:
                member.submit("forget", key)

    if fleet.is_open:
        fleet.start(tell)
