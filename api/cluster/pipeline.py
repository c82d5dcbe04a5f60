"""A model in stages on several workers: surveys the nodes, loads the pieces and checks the whole."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray

from trivium.cluster import goals
from trivium.cluster.cutting import Piece, Survey, cut
from trivium.cluster.dispatch import Dispatcher
from trivium.cluster.fleet import together
from trivium.cluster.lane import Hop, Lane
from trivium.cluster.member import Lost, Member, receive
from trivium.cluster.options import Options
from trivium.cluster.shipping import SharedModel
from trivium.cluster.worker import Job
from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.operators import is_random
from trivium.graph.passes.fold import fold
from trivium.partitioner.problem import Link
from trivium.reports import wording
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import policy
from trivium.tuner.goal import AccuracyGoal, Score
from trivium.tuner.pins import pin_for
from trivium.tuner.samples import Feed, guess_shapes, make_up
from trivium.tuner.verify import accuracy
from trivium.tuner.verify.panel import calibrating_among

logger = logging.getLogger(__name__)

_SMALL_BYTES, _LARGE_BYTES, _TRIALS = 1 << 10, 4 << 20, 3
_MOST_TIGHTENINGS = 2
"""Each tunes stages again. If the whole then still misses its accuracy goal, every stage is made exact."""


def sized(source: Model, options: Options) -> SpecialisedModel:
    """The folded model, with the input sizes at which to balance its stages."""
    model = fold(source)
    if options.samples:
        shapes = {name: value.shape for name, value in options.samples[0].items() if hasattr(value, "shape")}
    else:
        shapes = guess_shapes(source)
    instance = SpecialisedModel(source, model, shapes)
    try:
        _ = instance.sized
    except DataError as error:
        if options.samples:
            raise
        logger.info("the guessed sizes do not suit the model, so open sizes count as 1: %s", error)
        return SpecialisedModel(source, model, {})
    return instance


async def survey(members: Sequence[Member], options: Options, memory: float | None) -> list[Survey]:
    """One at a time, since workers may share a machine and a network."""
    totals = {node["NodeID"]: node["Resources"].get("memory", 0) for node in ray.nodes()}
    nodes = [(await member.place()).node for member in members]
    sharing, surveys = Counter(nodes), []
    bare = Options(options.context, dataclasses.replace(options.compile, accuracy=None))
    for index, (member, node) in enumerate(zip(members, nodes, strict=True)):
        profiles = await member.call("profiles", lambda member=member: (bare, member.turn))
        # A transfer within a node says nothing of the network, which any cut may have to cross.
        others = [*range(index + 1, len(members)), *range(index + 1)]
        peer = members[next((other for other in others if nodes[other] != node), others[0])]
        sending, receiving = [], []
        for nbytes in (_SMALL_BYTES, _LARGE_BYTES):
            handles, seconds = await peer.call("offer", lambda nbytes=nbytes: (nbytes, _TRIALS))
            sending.append(seconds)
            receiving.append(await member.call("fetch", lambda handles=handles: (handles,)))
        surveys.append(
            Survey(profiles, _link(*receiving), _link(*sending), memory or totals[node] / sharing[node])
        )
    return surveys


def _link(small: float, large: float) -> Link:
    # Under load the small transfer may come out slower than the large one.
    latency = min(small, large / 2)
    return Link(latency, _LARGE_BYTES / (large - latency))


class Pipeline:
    def __init__(
        self,
        instance: SpecialisedModel,
        options: Options,
        members: Sequence[Member],
        surveys: Sequence[Survey],
    ) -> None:
        self._source, self.folded, self._options = instance.source, instance.model, options
        self._pieces = cut(instance, surveys)
        self._surveys = [surveys[piece.worker] for piece in self._pieces]
        self._members = [members[piece.worker] for piece in self._pieces]
        self._jobs = [self._job(position, piece) for position, piece in enumerate(self._pieces)]
        hops = []
        for position, (member, piece) in enumerate(zip(self._members, self._pieces, strict=True)):
            member.name = f"stage {position + 1}"
            hops.append(Hop(member, piece.inputs, piece.sources))
        self.dispatcher = Dispatcher([Lane(hops)])
        self._tolerance = accuracy.tolerance_for(self._source, options.context, options.compile)
        self._verdict: str | None = None
        self._restarts_when_checked = 0
        self._checking = asyncio.Lock()
        self._goals: list[AccuracyGoal | None] = [None] * len(self._pieces)
        """Each stage's part of the caller's accuracy goal."""
        self._known: Sequence[Feed] = ()
        """The samples with the reference's values, kept to judge the whole by its goal again."""

    async def start(self) -> None:
        source, feeds = self._source, self._options.samples
        if not feeds and all(source.types[name].is_static for name in source.inputs):
            try:
                feeds = [make_up(source, guess_shapes(source), seed) for seed in range(2)]
                known = await self._reference(feeds)
            except DataError as error:
                logger.info("made-up inputs will not do, so the first call's are used: %s", error)
                known = []
        else:
            known = await self._reference(feeds) if feeds else []
        if (goal := self._options.compile.accuracy) and not await self._is_random(known):
            self._goals = goals.first_goals(goal, self.folded, [each.model for each in self._pieces], known)
        await self._load(known, self._options.compile.tolerance)
        self.dispatcher.watch()
        if any(self._goals):
            self._known = known
            await self._check_goal()
        elif known:
            await self._check(known)

    async def answer(self, feed: Feed) -> dict[str, Any]:
        while True:
            await self.prepare(feed)
            has_goal, checked = bool(self._known), self._restarts_when_checked
            outputs = await self._run(feed)
            # A restarted stage may have another plan, whose answers wait until the whole is judged again.
            if not has_goal or self._restarts() == checked:
                return outputs

    async def prepare(self, feed: Feed) -> None:
        """Check the whole on these inputs, unless it has been checked."""
        if self._is_unjudged:
            # Cancelling one request must not leave a stage half loaded.
            await asyncio.shield(self._check_goal())
        elif self._verdict is None:
            async with self._checking:
                if self._verdict is None:
                    await self._check(await self._reference([feed]))

    def route(self) -> list[tuple[Hop, Model]]:
        """The workers of a new stream, each with its part of the model."""
        (lane,) = self.dispatcher.lanes
        return [(hop, piece.model) for hop, piece in zip(lane.hops, self._pieces, strict=True)]

    def summary(self) -> list[str]:
        verdict = self._verdict or "not checked yet: the first call's inputs will serve"
        if self._verdict and self._restarts() > self._restarts_when_checked:
            verdict += "; a stage has restarted since, and " + (
                "the next call checks the whole again" if self._known else "its new plan was checked alone"
            )
        rows = [
            (
                member.name,
                f"{len(piece.model.operations):,}",
                piece.model.operations[0].name,
                piece.model.operations[-1].name,
                wording.size(piece.received_bytes),
                f"{wording.duration(survey.receive.latency)} + {wording.size(survey.receive.bandwidth)}/s",
                wording.duration(piece.load),
            )
            for member, piece, survey in zip(self._members, self._pieces, self._surveys, strict=True)
        ]
        header = "stage", "operations", "first", "last", "receives", "measured link", "estimated load"
        return [
            f"{wording.count(len(rows), 'stage')}, cut to spread the weights and balance the load",
            f"accuracy  {verdict}",
            *wording.table(header, rows, ["operations", "receives", "estimated load"]),
        ]

    @property
    def _is_unjudged(self) -> bool:
        """Whether stages have goals, and their present plans have not met the caller's together."""
        return bool(self._known) and (self._verdict is None or self._restarts() > self._restarts_when_checked)

    def _job(self, position: int, piece: Piece) -> Job:
        compile = self._options.compile
        patterns = {pin_for(operation, compile.pin) for operation in piece.model.operations}
        pin = {pattern: device for pattern, device in compile.pin.items() if pattern in patterns}
        options = Options(self._options.context, dataclasses.replace(compile, pin=pin, accuracy=None))
        return Job(SharedModel.of(piece.model), options, piece.results, piece.forwards, position)

    async def _run(self, feed: Feed) -> dict[str, Any]:
        # An output may be an input or a constant, which no stage computes.
        model = self.folded
        kept = {name: model.constants.get(name, feed.get(name)) for name in model.outputs}
        return kept | await self.dispatcher.answer(feed)

    async def _reference(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Each feed with the reference's value of every tensor that leaves a stage."""
        known = [dict(feed) for feed in feeds]
        for member, piece, job in zip(self._members, self._pieces, self._jobs, strict=True):
            given = _only(known, piece.model.inputs)
            outputs = await member.call("reference", lambda j=job, g=given, m=member: (j, g, m.turn))
            for values, more in zip(known, outputs, strict=True):
                values.update(more)
        return list(known)

    async def _load(self, known: Sequence[Feed], tolerance: float | None) -> None:
        """Each stage tunes on what the reference gives it, which is more like real traffic than noise is."""
        hosts: dict[object, asyncio.Lock] = {}

        async def load(member: Member, piece: Piece, job: Job, goal: AccuracyGoal | None) -> None:
            compile = dataclasses.replace(job.options.compile, tolerance=tolerance, accuracy=goal)
            if goal is not None:  # The plan that is judged must be the one that stays.
                compile = dataclasses.replace(compile, background=False)
            last = member.job and member.job.options.compile
            if self._known and last == compile and member.is_ready:
                return
            options = Options(job.options.context, compile, tuple(_only(known, piece.model.inputs)))
            # Stages on one machine would disturb each other's timings.
            place = member.site and member.site.host if compile.budget > 0 else member
            async with hosts.setdefault(place, asyncio.Lock()):
                await member.load(dataclasses.replace(job, options=options))

        await together(map(load, self._members, self._pieces, self._jobs, self._goals))

    async def _check(self, known: Sequence[Feed]) -> None:
        """Errors that each stage may have can add up, so their share shrinks until the whole passes."""
        feeds, tolerance = _only(known, self._source.inputs), self._tolerance
        if await self._is_random(known):
            self._verdict = "only each stage is checked, as its plan says below: the model is random"
            return
        share = tolerance / len(self._pieces)
        if self._options.compile.tolerance is None:  # A loose one, once given, would permit lower precision.
            share = min(share, policy.LEAST_HALF_TOLERANCE / 2)
        error, note = self._error([await self._run(feed) for feed in feeds], known), ""
        for tighter in (share, share / 10):
            if error > tolerance:
                self._goals = [None] * len(self._pieces)
                await self._load(known, tighter)
                error = self._error([await self._run(feed) for feed in feeds], known)
                note = f"; that took a tolerance of {tighter:.2g} in each stage"
        if error > tolerance:
            raise UnsupportedError(
                f"the stages together are not within tolerance {tolerance:g}: an output "
                f"{accuracy.describe(error)}. Loosen tolerance=, or narrow devices=."
            )
        self._restarts_when_checked = self._restarts()
        self._verdict = (
            f"checked end to end on {wording.count(len(known), 'input')} (error {wording.error(error)}, "
            f"tolerance {tolerance:g}), against the reference run stage by stage on the folded model{note}"
        )

    async def _check_goal(self) -> None:
        """Stages within their goals may miss the caller's together, so theirs tighten until it is met."""
        async with self._checking:
            while self._is_unjudged:
                restarts = self._restarts()
                await self._meet_goal(self._known)
                self._restarts_when_checked = restarts

    async def _meet_goal(self, known: Sequence[Feed]) -> None:
        goal, names = self._options.compile.accuracy, self._source.outputs
        assert goal is not None
        calibrating = calibrating_among(range(len(known)))
        judging = [values for at, values in enumerate(known) if at not in calibrating]
        feeds = _only(judging, self._source.inputs)
        expected = [{n: values.get(n, self.folded.constants.get(n)) for n in names} for values in judging]
        for tightenings in itertools.count():
            answers = _only(await together(map(self._run, feeds)), names)
            whole = goals.judge(goal, self.folded, self._tolerance, answers, expected)
            if not whole.miss:
                self._verdict = (
                    f"{whole.score or 'within tolerance'}, end to end on {len(feeds)} samples that did not "
                    "calibrate it, against the reference run stage by stage on the folded model"
                ) + "; that took tighter goals for the stages" * bool(tightenings)
                return
            logger.info("the stages together miss the accuracy goal: %s", whole.miss)
            scores = await together(map(_score_of, self._members))
            if not any(scores):
                break
            is_last = tightenings == _MOST_TIGHTENINGS
            self._goals = [
                own if not (own and score) else None if is_last else goals.tightened(own, score, whole)
                for own, score in zip(self._goals, scores, strict=True)
            ]
            await self._load(known, None)
            if is_last:
                break
        await self._check(known)
        self._verdict = f"exact, since no plans with fewer bits meet the accuracy goal; {self._verdict}"

    async def _is_random(self, known: Sequence[Feed]) -> bool:
        """Whether a second run of the reference gives other outputs."""
        if not any(is_random(operation, self.folded) for operation in self.folded.operations):
            return False
        return self._error(await self._reference(_only(known, self._source.inputs)), known) > 0

    def _error(self, actual: Sequence[Feed], expected: Sequence[Feed]) -> float:
        names = [name for piece in self._pieces for name in piece.results]
        pairs = zip(actual, expected, strict=True)
        return max(
            (accuracy.error(got[name], wanted[name]) for got, wanted in pairs for name in names), default=0
        )

    def _restarts(self) -> int:
        return sum(member.restarts for member in self._members)


async def _score_of(member: Member) -> Score | None:
    """A stage that is lost has no plan to speak of. Its restart brings a new check."""
    try:
        return await receive(member.submit("score"))
    except Lost as error:
        logger.info("%s gave no score: %s", member.name, error)
        return None


def _only(feeds: Sequence[Feed], names: Sequence[str]) -> list[Feed]:
    return [{name: feed[name] for name in names} for feed in feeds]
