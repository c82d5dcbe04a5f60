"""Replicas for throughput: the best plan on each piece of hardware, and those side by side."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.partitioner.plan import Plan
from trivium.profiles.machine import Machine
from trivium.providers.interface import Device, Settings
from trivium.runtime.plans import HOST_HARDWARE, devices_of, groups_of, hardware_shares
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import names, policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.planner import Planner
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search

logger = logging.getLogger(__name__)

Placed = tuple[SpecialisedModel, Plan]


def replicas(search: Search) -> Proposals:
    base = search.candidates[0]
    shares = hardware_shares(base.plan)
    # A plan that spreads over several pieces of hardware would crowd the other replicas out.
    best = {} if len(shares) > 1 else dict.fromkeys(shares, base)
    for specialised, plan, complexity in _singles(search, base):
        candidate = yield from propose_with_fallback(specialised, plan, complexity)
        hardware = _busiest(plan)
        if candidate.is_usable and (hardware not in best or candidate.seconds < best[hardware].seconds):
            best[hardware] = candidate
            ranked = sorted(best.values(), key=lambda each: each.seconds)
            joining = [each for each in ranked if each.seconds <= policy.WORTH_JOINING * ranked[0].seconds]
            if len(joining) > 1:
                yield side_by_side(joining)


def side_by_side(members: Sequence[Candidate]) -> Candidate:
    label, first = " beside ".join(each.label for each in members), members[0]
    return Candidate(
        label,
        first.specialised,
        first.plan,
        Complexity.SPLIT,
        priority=Priority.ESSENTIAL,
        replicas=tuple(members),
    )


def propose_with_fallback(
    specialised: SpecialisedModel, plan: Plan, complexity: Complexity
) -> Generator[Candidate, None, Candidate]:
    """Options that suited a device's part of `run`'s plan may not suit this part. Then it goes without."""
    plain = _with_settings(plan, lambda _, settings: dataclasses.replace(settings, options=()))
    label = names.by_settings(specialised, plan, staged=complexity is Complexity.SPLIT)
    yield (candidate := Candidate(label, specialised, plan, complexity, priority=Priority.ESSENTIAL))
    unfit = (Outcome.UNCOMPILABLE, Outcome.WRONG, Outcome.INEXACT, Outcome.TOO_CLOSE)
    if candidate.trial.outcome in unfit and plain != plan:
        return (yield from propose_with_fallback(specialised, plain, complexity))
    return candidate


def with_options_of(base: Plan, plan: Plan) -> Plan:
    """Each device gets the engine options of its longest subgraph in `base`, where they won."""
    ranked = sorted(base.subgraphs, key=lambda subgraph: subgraph.predicted)
    options = {subgraph.device: subgraph.settings.options for subgraph in ranked}
    return _with_settings(plan, lambda device, old: dataclasses.replace(old, options=options.get(device, ())))


def _singles(search: Search, base: Candidate) -> Iterator[tuple[SpecialisedModel, Plan, Complexity]]:
    """Idle hardware first, which gains the most; then each CPU engine's settings for throughput."""
    others = [(form, with_options_of(base.plan, plan)) for form, plan in _other_devices(search, base.plan)]
    busy = hardware_shares(base.plan)
    for specialised, plan in others:
        if len(busy) > 1 or _busiest(plan) not in busy:
            yield specialised, plan, Complexity.ONE_DEVICE
    plans = [(base.specialised, base.plan), *others]
    plans += [(form, with_options_of(base.plan, plan)) for form, plan in _open_shapes(search, plans)]
    for threads, concurrency in _cpu_settings(search.costs.settings.threads):
        for specialised, plan in plans:
            if _busiest(plan) == HOST_HARDWARE and (changed := _on_cpu(plan, threads, concurrency)) != plan:
                yield specialised, changed, Complexity.SETTINGS


def _other_devices(search: Search, base: Plan) -> list[Placed]:
    """For each device, the plan with all that it may take, if that promises anything. The best first."""
    plans: dict[object, Placed] = {}
    for device in search.planner.engines:
        try:
            specialised, plan = search.planner.cheapest(device)
        except UnsupportedError as error:
            logger.info("no replica on %s: %s", device.label, error)
            continue
        if device in devices_of(plan) and devices_of(plan) != devices_of(base):
            plans.setdefault(tuple(groups_of(plan)), (specialised, plan))
    ranked = sorted(plans.values(), key=lambda each: each[1].predicted)
    known = [plan for plan in (base, *(plan for _, plan in ranked)) if _is_known(plan, search.costs.measured)]
    promising = []
    for specialised, plan in ranked:
        if plan in known and any(_outclasses(other, plan) for other in known):
            label = names.by_settings(specialised, plan)
            search.skip(Candidate(label, specialised, plan, Complexity.ONE_DEVICE), Outcome.HOPELESS)
        else:
            promising.append((specialised, plan))
    return promising


def _is_known(plan: Plan, measured: Mapping[str, object]) -> bool:
    """Whether to go by its predicted time. A real device that was never timed gets its chance."""
    return all(d.emulated or d.role == "last-resort" or d.id in measured for d in devices_of(plan))


def _outclasses(better: Plan, plan: Plan) -> bool:
    reach = policy.REPLICA_REACH if _busiest(better) == _busiest(plan) else policy.WORTH_JOINING
    return len(hardware_shares(better)) == 1 and plan.predicted > reach * better.predicted


def _open_shapes(search: Search, plans: Sequence[Placed]) -> list[Placed]:
    """The reference with the shapes left open, if `plans` has it only with fixed ones.

    Fixed shapes let an engine make other fusions, which are not always faster.
    """
    constraints = search.planner.constraints
    reference = constraints.inventory.reference
    fixed = [specialised.fixed for specialised, plan in plans if devices_of(plan) == {reference}]
    if not fixed or not all(fixed):
        return []
    try:
        planner = Planner(constraints, search.planner.specialised.opened(), avoid=search.planner.avoid)
        specialised, plan = planner.cheapest(reference)
    except UnsupportedError as error:
        logger.info("no replica for open shapes: %s", error)
        return []
    return [(specialised, plan)] if devices_of(plan) == {reference} else []


def _cpu_settings(threads: int | None) -> list[tuple[int | None, int]]:
    """Threads for a request, and requests at once."""
    cores = Machine.current().cores
    if threads is not None:
        options = [(each, cores // each) for each in dict.fromkeys((threads, 1))]
    else:
        options = [(None, cores), *([(None, cores // 4)] if cores >= policy.MANY_CORES else [])]
    return [(each, concurrency) for each, concurrency in options if concurrency > 1]


def _busiest(plan: Plan) -> str:
    return next(iter(hardware_shares(plan)))


def _on_cpu(plan: Plan, threads: int | None, concurrency: int) -> Plan:
    def changed(device: Device, settings: Settings) -> Settings:
        if device.kind != "cpu" or device.role == "last-resort":
            return settings
        return dataclasses.replace(settings, threads=threads, concurrency=concurrency)

    return _with_settings(plan, changed)


def _with_settings(plan: Plan, changed: Callable[[Device, Settings], Settings]) -> Plan:
    subgraphs = (dataclasses.replace(s, settings=changed(s.device, s.settings)) for s in plan.subgraphs)
    return dataclasses.replace(plan, subgraphs=tuple(subgraphs))
