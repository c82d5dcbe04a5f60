"""A whole model on each of several workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from trivium.cluster.dispatch import Dispatcher
from trivium.cluster.fleet import together
from trivium.cluster.lane import Hop, Lane
from trivium.cluster.member import Member
from trivium.cluster.options import Options
from trivium.cluster.shipping import SharedModel
from trivium.cluster.worker import Job
from trivium.graph.model import Model
from trivium.graph.passes.fold import fold
from trivium.reports import wording
from trivium.tuner.samples import Feed


class Replicas:
    def __init__(self, source: Model, options: Options, members: Sequence[Member]) -> None:
        self.dispatcher = Dispatcher([Lane([Hop(member)]) for member in members])
        self._source, self._turns = source, itertools.count()
        results = tuple(dict.fromkeys(source.outputs))
        self._job = Job(SharedModel.of(source), dataclasses.replace(options, custom_operators=()), results)

    async def start(self) -> None:
        members = self.dispatcher.members
        if self._job.options.compile.budget > 0:
            # One worker tunes on each machine, undisturbed, and the others find its plan in the cache.
            leaders = {member.site and member.site.host: member for member in reversed(members)}
            await together(member.load(self._job) for member in leaders.values())
        await together(member.load(self._job) for member in members if not member.is_ready)
        self.dispatcher.watch()

    async def answer(self, feed: Feed) -> dict[str, Any]:
        return await self.dispatcher.answer(feed)

    @cached_property
    def folded(self) -> Model:
        return fold(self._source)

    async def prepare(self, feed: Feed) -> None:
        """Nothing is left to check: each replica checks its own plans."""

    def route(self) -> list[tuple[Hop, Model]]:
        """The worker of a new stream, with its model. The replicas that answer take turns."""
        lanes = [lane for lane in self.dispatcher.lanes if lane.is_ready] or self.dispatcher.lanes
        return [(lanes[next(self._turns) % len(lanes)].hops[0], self._source)]

    def summary(self) -> list[str]:
        return [
            f"{wording.count(len(self.dispatcher.lanes), 'replica')} of the whole model; "
            "a request goes to the one that will finish it first",
            "accuracy  each replica is checked on its own node, as its plan says below",
        ]
