"""Searches for the plans that answer the most requests a second, in steps between which requests go on."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, TypeVar

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.partitioner import plan_file
from trivium.partitioner.plan import Plan
from trivium.profiles.machine import Machine, free_memory
from trivium.providers.interface import Device, Settings
from trivium.scheduler.dispatcher import Dispatcher, Request
from trivium.scheduler.replicas import HOST_HARDWARE, Load, Team, hardware_shares
from trivium.tuner import recall, saved
from trivium.tuner.accuracy import MARGIN
from trivium.tuner.compiler import Compiler
from trivium.tuner.costs import groups_of
from trivium.tuner.evidence import Deployment
from trivium.tuner.instance import Instance
from trivium.tuner.lineup import Lineup, Member, Record, SavedMember, label, rate
from trivium.tuner.planning import Planning, must_be_exact
from trivium.tuner.race import OutsideLoad, Timing
from trivium.tuner.routing import Route, Router
from trivium.tuner.tuner import Order
from trivium.tuner.verifier import Verifier

logger = logging.getLogger(__name__)

T = TypeVar("T")
Steps = Generator[None, None, T]
"""Work that yields wherever it can be left for later."""
Options = Mapping[Device, tuple[tuple[str, str], ...]]
"""Each engine's `Settings.options`."""

_BURST_SECONDS = 0.08
_MOST_ROUNDS = 15
_CLEAR = 1.2
"""One side wins at once if it has been this many times faster in every timing."""
_IN_REACH = 1.6
"""An engine whose one request takes this many times as long as another's on its hardware is not tried."""
_WORTH_JOINING = 20.0
"""A replica this many times slower than the fastest would add little, and hold many results up."""
_MANY_CORES = 8
_NOISY_LIFETIME = 3600.0


class Recruiting:
    """One search, for the shapes of some requests or, unless `fixed`, for any."""

    def __init__(
        self,
        router: Router,
        dispatcher: Dispatcher,
        base: Route,
        requests: Sequence[Sequence[Any]],
        publish: Callable[[Lineup], None],
        *,
        fixed: bool,
    ) -> None:
        """`base` is what `run` uses for the `requests`. `publish` gets each better lineup at once."""
        self._router, self._tuner, self._dispatcher = router, router.tuner, dispatcher
        self._requests, self._publish = requests, publish
        self._base = Member(base)
        feeds = [dict(zip(self._tuner.source.inputs, each, strict=True)) for each in requests[:2]]
        self._order = Order(feeds, fixed, avoid=frozenset(base.failover.avoided))
        self._compiler = Compiler(self._tuner.terms.store)
        self._notes: list[str] = []
        self._lifetime = math.inf
        self._published: Sequence[Member] = ()
        self.spent = 0.0
        """Seconds in steps so far. Whoever takes the steps counts them."""

    def steps(self) -> Steps[None]:
        budget = self._tuner.terms.options.budget
        key = self._tuner.key(self._order, self._instance)
        if key is not None:
            key = f"map {key} {[(each.device.id, each.settings) for each in self._base.plan.subgraphs]}"
        record = None if key is None else recall.read(self._tuner.terms.store, key, Record)
        if record is not None and record.budget >= budget and self._revive(record):
            return
        if budget == 0:
            return
        outside = OutsideLoad()
        members = yield from self._search()
        if outside.is_heavy():
            self._lifetime = min(self._lifetime, _NOISY_LIFETIME)
        self._adopt(members, "measured on this machine")
        if key is not None and self._lifetime > 0:
            self._remember(key, members)

    def _search(self) -> Steps[Sequence[Member]]:
        base = self._base
        self._time(base)
        self._adopt([base])
        yield
        # The best plan on each piece of hardware. One that spreads over several would crowd the others out.
        spread = len(base.replica.shares) > 1
        best = {} if spread else dict.fromkeys(base.replica.shares, base)
        for instance, plan in self._proposals():
            member = yield from self._recruit(instance, plan)
            if member is None:
                continue
            hardware = next(iter(member.replica.shares))
            if hardware not in best or (yield from self._beats([member], [best[hardware]])):
                best[hardware] = member
                if not spread or _team(self._joining(best)).seconds < base.replica.seconds:
                    self._adopt(self._joining(best))
        winner = [min([*best.values(), *[base] * spread], key=lambda member: member.replica.seconds)]
        if len(replicas := self._joining(best)) > 1 and not (yield from self._beats(winner, replicas)):
            winner = replicas
        self._adopt(winner)
        staged = self._pipeline(_team(winner).seconds)
        member = staged and (yield from self._recruit(*staged, staged=True))
        return [member] if member and (yield from self._beats([member], winner)) else winner

    def _joining(self, best: dict[str, Member]) -> list[Member]:
        ranked = sorted(best.values(), key=lambda member: member.replica.seconds)
        return [each for each in ranked if each.replica.seconds <= _WORTH_JOINING * ranked[0].replica.seconds]

    def _proposals(self) -> Iterator[tuple[Instance, Plan]]:
        """Idle hardware first, which gains the most; then each CPU engine's settings for throughput."""
        base = self._base.route.failover.active
        plans = [(base.instance, base.program.plan)]
        plans += [(instance, _with_options(plan, self._options)) for instance, plan in self._anchored()]
        busy = self._base.replica.shares.keys()
        for instance, plan in plans[1:]:
            if len(busy) > 1 or _busiest(plan) not in busy:
                yield instance, plan
        plans += self._unfixed(plans)
        for threads, concurrency in self._cpu_settings():
            for instance, plan in plans:
                if _busiest(plan) == HOST_HARDWARE:
                    changed = _with_cpu_settings(plan, threads, concurrency)
                    if changed != plan:
                        yield instance, changed

    def _anchored(self) -> list[tuple[Instance, Plan]]:
        """For each device, the plan with all that it may take, if that promises anything. The best first."""
        planning, base = self._planning, self._base.plan
        plans: dict[object, tuple[Instance, Plan]] = {}
        for device in self._engines():
            try:
                instance, plan = planning.estimate(device)
            except UnsupportedError as error:
                logger.info("no replica on %s: %s", device.label, error)
                continue
            if device in plan.placement.values() and _devices(plan) != _devices(base):
                plans.setdefault(tuple(groups_of(plan)), (instance, plan))
        ranked = sorted(plans.values(), key=lambda each: each[1].predicted)
        known = [plan for plan in (base, *(plan for _, plan in ranked)) if self._is_known(plan)]

        def is_hopeless(plan: Plan) -> bool:
            return self._is_known(plan) and any(
                plan.predicted
                > other.predicted * (_IN_REACH if _busiest(other) == _busiest(plan) else _WORTH_JOINING)
                for other in known
                if len(hardware_shares(other)) == 1
            )

        self._notes += [
            f"map does not use {label(plan)}: one request takes too long there for it to help."
            for _, plan in ranked
            if is_hopeless(plan)
        ]
        return [(instance, plan) for instance, plan in ranked if not is_hopeless(plan)]

    def _unfixed(self, plans: Sequence[tuple[Instance, Plan]]) -> list[tuple[Instance, Plan]]:
        """The reference with the shapes left open, if `plans` has it only with fixed ones.

        Fixed shapes let an engine make other fusions, which are not always faster.
        """
        terms = self._tuner.terms
        reference = terms.inventory.reference
        fixed = [instance.fixed for instance, plan in plans if _devices(plan) == {reference}]
        if not fixed or not all(fixed):
            return []
        try:
            planning = Planning(terms, self._tuner.form(self._instance.sizes, None), avoid=self._order.avoid)
            instance, plan = planning.estimate(reference)
        except UnsupportedError as error:
            logger.info("no replica for open shapes: %s", error)
            return []
        return [(instance, _with_options(plan, self._options))] if _devices(plan) == {reference} else []

    def _is_known(self, plan: Plan) -> bool:
        """Whether to go by its predicted time. A real device that was never timed gets its chance."""
        measured = self._planning.costs.measured
        return all(d.emulated or d.role == "last-resort" or d.id in measured for d in _devices(plan))

    def _cpu_settings(self) -> list[tuple[int | None, int]]:
        """Threads for a request, and requests at once."""
        cores, threads = Machine.current().cores, self._tuner.terms.settings.threads
        if threads is not None:
            options = [(each, cores // each) for each in dict.fromkeys((threads, 1))]
        else:
            options = [(None, cores), *([(None, cores // 4)] if cores >= _MANY_CORES else [])]
        return [(each, concurrency) for each, concurrency in options if concurrency > 1]

    def _pipeline(self, to_beat: float) -> tuple[Instance, Plan] | None:
        engines = self._engines()
        if len({device.hardware for device in engines}) < 2:
            return None
        from trivium.partitioner.pipeline.search import partition_pipeline, stage_loads

        planning = self._planning
        try:
            instance = planning.estimate()[0]
            problem = planning.costs.problem(instance, planning.support.choices(instance).favoured)
            plan = partition_pipeline(problem, [device.id for device in problem.devices])
        except UnsupportedError as error:
            logger.info("no pipeline: %s", error)
            return None
        if len(plan.subgraphs) < 2 or max(stage_loads(problem, plan)) > _CLEAR * to_beat:
            return None
        groups = [(device, planning.costs.settings, names) for device, _, names in groups_of(plan)]
        return instance, _with_options(planning.costs.price(instance, groups), self._options)

    def _recruit(self, instance: Instance, plan: Plan, *, staged: bool = False) -> Steps[Member | None]:
        """Compile, verify and time a plan, unless something stands in the way."""
        obstacle = member = None
        unfit = False
        if self._remaining <= 0:
            obstacle = "the budget was spent"
        elif free_memory() < 4 * instance.model.weight_bytes:
            obstacle = "there is too little memory to hold the weights again"
        else:
            try:
                member = self._build(instance, plan, staged=staged, verify=True)
            except (UnsupportedError, DeviceError, DataError) as error:
                obstacle = str(error).rstrip(".")
                if isinstance(error, DeviceError) or getattr(error, "lost", False):
                    self._lifetime = 0.0
                else:
                    unfit = True
            yield
        if member is None:
            self._notes.append(f"map does not use {label(plan, staged=staged)}: {obstacle}.")
            # Options that suited the device's part of `run`'s plan may not suit this part.
            plain = _with_options(plan, {})
            if unfit and plain != plan:
                return (yield from self._recruit(instance, plain, staged=staged))
            return None
        self._time(member)
        yield
        return member

    def _build(
        self, instance: Instance, plan: Plan, *, staged: bool, verify: bool, seconds: float = 0.0
    ) -> Member:
        terms = self._tuner.terms
        if verify:
            self._verifier.prepare()
        # A plan with a known pace comes from the cache, where its engines may have left compiled blobs.
        program = self._compiler.program(instance, plan, max(0.0, self._remaining / 10), keep=seconds > 0)
        if verify:
            difference = self._verifier.check(instance, program)
            # As in any plan, half precision that the caller did not ask for by name keeps a margin.
            halved = terms.options.tolerance is not None and any(
                device.precisions[0] != "f32" for device in _devices(plan) - _devices(self._base.plan)
            )
            if difference.error > terms.tolerance * (MARGIN if halved else 1):
                raise UnsupportedError(f"it failed verification: {difference}")
            if must_be_exact(terms, self._verifier) and difference.error > 0:
                raise UnsupportedError(f"{difference}, and the model's quantisers would amplify that")
        deployment = Deployment(instance, program, self._base.route.failover.active.evidence)
        return Member(self._router.replica_route(deployment), seconds, staged=staged)

    def _time(self, member: Member) -> None:
        """Warm each of its threads up, and find its pace."""
        replica = member.replica
        replica.seconds = self._burst([member], replica.width)
        replica.seconds = replica.pace = self._burst([member], self._count([member]))

    def _beats(self, challengers: Sequence[Member], holders: Sequence[Member]) -> Steps[bool]:
        """Race two sides on the same requests, a round at a step."""
        sides = challengers, holders
        ratios = [_team(challengers).seconds / _team(holders).seconds]
        rounds: tuple[list[float], list[float]] = [], []
        for number in range(1, _MOST_ROUNDS + 1):
            for side in (number % 2, 1 - number % 2):
                rounds[side].append(self._burst(sides[side], self._count(sides[side])))
            yield
            new, old = Timing(tuple(rounds[0])), Timing(tuple(rounds[1]))
            ratios.append(new.rounds[-1] / old.rounds[-1])
            clear = min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR
            if clear or self._remaining <= 0 or (number >= 4 and (new.beats(old) or old.beats(new))):
                break
        new, old = Timing(tuple(rounds[0])), Timing(tuple(rounds[1]))
        ratio = math.exp(new.against(old)[0])
        paces = old.median * ratio, old.median
        for side, seconds in zip(sides, paces, strict=True):
            if len(side) == 1:
                side[0].replica.seconds = seconds
        loser = int(ratio < 1)
        names = " beside ".join(member.label for member in sides[loser])
        self._notes.append(
            f"map does not use {names}: {rate(paces[loser])} against {rate(paces[1 - loser])}."
        )
        return ratio < 1

    def _count(self, members: Sequence[Member]) -> int:
        """Enough requests for a timing, in a number that leaves no stream idle at the end."""
        team, first = _team(members), members[0].replica
        alone = len(members) == 1 and len(first.shares) == 1
        # Several devices take a while to fill and to drain, which a longer timing makes up for.
        least = 1 if alone else max(team.in_flight, 4 * first.width)
        unit = math.lcm(first.streams if alone else 1, 1 if self._order.fixed else len(self._requests))
        return unit * math.ceil(max(_BURST_SECONDS / team.seconds, least) / unit)

    def _burst(self, members: Sequence[Member], count: int) -> float:
        """Seconds a request, with the graph's own requests held back meanwhile."""
        team = _team(members)
        with self._dispatcher.paused(), closing(Dispatcher(Load())) as private:
            start = time.perf_counter()
            inputs = itertools.islice(itertools.cycle(self._requests), count)
            for future in [private.submit(Request(each, lambda: team)) for each in inputs]:
                future.result()
            seconds = (time.perf_counter() - start) / count
        if any(member.route.failover.avoided for member in members):
            self._lifetime = 0.0
        return seconds

    def _adopt(self, members: Sequence[Member], origin: str = "still being tuned") -> None:
        self._publish(Lineup(self._base.route, tuple(members), origin, self._notes))

    def _remember(self, key: str, members: Sequence[Member]) -> None:
        entries = []
        for member in members:
            deployment, text = member.route.failover.preferred, None
            if member is not self._base:
                text = plan_file.dumps(deployment.outcome.saved())
                self._compiler.remember(deployment.program)
            entries.append(SavedMember(text, member.replica.seconds, member.staged))
        terms = self._tuner.terms
        expires = time.time() + self._lifetime if math.isfinite(self._lifetime) else None
        budget, samples = min(terms.options.budget, 1e300), recall.digest(self._router.feeds)
        recall.write(terms.store, key, Record(entries, self._notes, budget, samples, expires))

    def _revive(self, record: Record) -> bool:
        unseen = record.samples != recall.digest(self._router.feeds)
        members = []
        try:
            for each in record.members:
                if each.plan is None:
                    members.append(Member(self._base.route, each.seconds))
                    continue
                given = plan_file.loads(each.plan)
                form = self._instance if given.shapes else self._tuner.form(self._instance.sizes, None)
                instance, plan = saved.restore(given, form, self._tuner.terms.inventory)
                members.append(
                    self._build(instance, plan, staged=each.staged, verify=unseen, seconds=each.seconds)
                )
        except (DataError, DeviceError, UnsupportedError) as error:
            logger.info("the cached replicas no longer serve, so tuning starts again: %s", error)
            return False
        self._notes += record.notes
        self._adopt(members, "measured on this machine, and taken from the cache")
        return True

    @property
    def _remaining(self) -> float:
        return self._tuner.terms.options.budget - self.spent

    @cached_property
    def _options(self) -> Options:
        """Those of each device's longest subgraph in `run`'s plan, where they won a race."""
        ranked = sorted(self._base.plan.subgraphs, key=lambda subgraph: subgraph.predicted)
        return {subgraph.device: subgraph.settings.options for subgraph in ranked}

    @cached_property
    def _instance(self) -> Instance:
        return self._tuner.instance(self._order)

    @cached_property
    def _planning(self) -> Planning:
        """It starts from what tuning for one request found, where that was for the same form of the model."""
        terms, base = self._tuner.terms, self._base.route.failover.active
        instance = self._instance
        if not instance.fixed and not base.instance.fixed:
            instance = self._tuner.form(base.instance.sizes, None)
        if base.instance.fixed == instance.fixed:
            options = dataclasses.replace(terms.options, profile=base.outcome.profile)
            terms = dataclasses.replace(terms, options=options)
        return Planning(terms, instance, avoid=self._order.avoid)

    @cached_property
    def _verifier(self) -> Verifier:
        """On real requests, and on the samples that the graph's own plan had to pass."""
        feeds = [*self._order.feeds, *self._router.feeds]
        return self._tuner.verifier([feed for feed in feeds if self._instance.takes(feed)], self._compiler)

    def _engines(self) -> list[Device]:
        return [device for device in self._planning.support.devices if device.role != "last-resort"]


def _team(members: Sequence[Member]) -> Team:
    return Team(tuple(member.replica for member in members))


def _devices(plan: Plan) -> set[Device]:
    return {subgraph.device for subgraph in plan.subgraphs}


def _busiest(plan: Plan) -> str:
    return next(iter(hardware_shares(plan)))


def _with_cpu_settings(plan: Plan, threads: int | None, concurrency: int) -> Plan:
    def changed(device: Device, settings: Settings) -> Settings:
        if device.kind != "cpu" or device.role == "last-resort":
            return settings
        return dataclasses.replace(settings, threads=threads, concurrency=concurrency)

    return _with_settings(plan, changed)


def _with_options(plan: Plan, options: Options) -> Plan:
    return _with_settings(plan, lambda device, old: dataclasses.replace(old, options=options.get(device, ())))


def _with_settings(plan: Plan, changed: Callable[[Device, Settings], Settings]) -> Plan:
    subgraphs = (dataclasses.replace(s, settings=changed(s.device, s.settings)) for s in plan.subgraphs)
    return dataclasses.replace(plan, subgraphs=tuple(subgraphs))
