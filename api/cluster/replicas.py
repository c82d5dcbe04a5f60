"""A whole model on each of several workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from trivium.cluster.dispatch import Dispatcher
from trivium.cluster.fleet import together
from trivium.cluster.lane import Hop, Lane
from trivium.cluster.member import Member
from trivium.cluster.options import Options
from trivium.cluster.shipping import SharedModel
from trivium.cluster.worker import Job
from trivium.graph.model import Model
from trivium.reports import wording
from trivium.tuner.samples import Feed


class Replicas:
    def __init__(self, source: Model, options: Options, members: Sequence[Member]) -> None:
        self.dispatcher = Dispatcher([Lane([Hop(member)]) for member in members])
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

    def summary(self) -> list[str]:
        return [
            f"{wording.count(len(self.dispatcher.lanes), 'replica')} of the whole model; "
            "a request goes to the one that will finish it first",
            "accuracy  each replica is checked on its own node, as its plan says below",
        ]
