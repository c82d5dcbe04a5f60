"""Decides which candidate plans to try, in order of promise, for as long as the budget lasts."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.partitioner.overlap.search import partition_for_overlap
from trivium.partitioner.plan import Plan
from trivium.profiles.measure import SECONDS_PER_DEVICE
from trivium.profiles.profile import DeviceProfile
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.tuner.accuracy import LEAST_HALF_TOLERANCE, MARGIN, ROUNDING
from trivium.tuner.compiler import CompileFailure, piece_of
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.costs import Costs, groups_of
from trivium.tuner.instance import Instance
from trivium.tuner.precision import try_lower
from trivium.tuner.support import Support
from trivium.tuner.variants import Variants

logger = logging.getLogger(__name__)

_HOPELESS = 10.0
"""A device estimated to be this many times slower than the leader is not worth compiling for."""
_MOST_PIECES = 8
"""A device that would need more subgraphs than this to take all it can is left to the partitioner."""
_MOST_MIXES = 3
_MOST_BARRINGS = 12
_LEAST_GAIN = 0.02


class Search:
    def __init__(
        self,
        contest: Contest,
        instances: Sequence[Instance],
        measure_device: Callable[[Device], DeviceProfile],
        *,
        lossy: bool,
        thorough: bool = False,
        exact: bool = False,
    ) -> None:
        """`instances` are equivalent forms of the model, the plainest first.

        `lossy` is whether the caller chose the tolerance, which permits trading accuracy for speed.
        With `exact`, a plan must match the reference to the last bit.
        """
        self._contest, self._instances = contest, instances
        self._measure_device, self._lossy = measure_device, lossy
        self._thorough, self._exact = thorough, exact
        self._hopeless = math.inf if thorough else _HOPELESS
        self._support, self._costs = contest.support, contest.costs
        self._variants = Variants(contest, functools.partial(self._try, optional=True), exact=exact)

    def first(self, anchor: Device | None, *, timed: bool, trusting: bool = False) -> Candidate:
        """A plan that compiles and is right, whatever the budget.

        With `trusting`, one that uses no device but the reference and the last resort is not checked.
        """
        contest = self._contest
        for attempt in range(_MOST_BARRINGS + len(self._support.devices) + 1):
            instance, plan = self._cheapest(anchor)
            engines = {each.device for each in plan.subgraphs if each.device.role == "engine"}
            candidate = contest.build(
                _label(plan), instance, plan, plain=True, check=bool(engines) or not trusting
            )
            if candidate is None:
                continue
            exact = self._exact and instance.folded and not engines
            if candidate.difference.error <= (0 if exact else contest.verifier.tolerance):
                if not timed or contest.time(candidate):
                    self._variants.note(candidate)
                    contest.admit(candidate)
                    return candidate
            elif attempt >= _MOST_BARRINGS and engines:
                contest.reject(candidate, blame=False)
                for device in engines:
                    self._support.bar(
                        device, plan.placement, f"it failed verification: {candidate.difference}"
                    )
            elif not contest.reject(candidate, blame=True):
                if not instance.folded:
                    break
                contest.notes.append("Folding changed the reference's answer, so the model runs as it came.")
                self._instances = [instance.unfolded()]
        raise UnsupportedError(
            f"no plan on the allowed devices matches the reference within {contest.verifier.tolerance:g}: "
            f"the last was {contest.entries[-1].outcome}. Loosen tolerance=, or run `trivium verify`."
        )

    def improve(self) -> None:
        variants = self._variants
        refinements = [self._mixes, variants.try_tails, variants.try_likeliest, self._overlap]
        refinements += [self._precision_hints, variants.try_rest]
        if all(device.kind == "cpu" for device in self._engines()) and not self._thorough:
            # Between CPU engines, settings gain more often than cuts do, and are quicker to try.
            refinements.append(refinements.pop(0))
        for stage in (self._whole_graphs, self._lossy_precisions, *refinements):
            try:
                stage()
            except (CompileFailure, DeviceError) as error:
                self._contest.notes.append(f"Part of the search was given up: {error}")
                self._contest.disturbed |= isinstance(error, DeviceError)
            if not self._contest.finalists:
                self.first(None, timed=True)

    def _whole_graphs(self) -> None:
        contest, plans = self._contest, []
        for device in self._engines():
            if device.precisions[0] == "f32" or contest.verifier.tolerance >= LEAST_HALF_TOLERANCE:
                instance, plan = self._cheapest(device)
                if any(each.device == device for each in plan.subgraphs) and contest.is_new(instance, plan):
                    plans.append((device, instance, plan))
        plans.sort(key=lambda each: each[2].predicted)
        for device, instance, plan in plans:
            if not contest.finalists or not contest.is_new(instance, plan):
                continue
            if len(plan.subgraphs) > max(_MOST_PIECES, len(contest.leader.plan.subgraphs)):
                contest.skip(_label(plan), plan, "too much of the model is refused")
            elif self._is_hopeless(plan):
                contest.skip(_label(plan), plan, f"estimated to be over {_HOPELESS:g} times slower")
            else:
                self._try(_label(plan), instance, plan, plain=True)
                # A device that has just lost a region gets another go with the rest.
                tried = contest.finalists and not contest.is_new(instance, plan)
                if tried and sum(each[0] == device for each in plans) < _MOST_MIXES:
                    plans.append((device, *self._cheapest(device)))

    def _mixes(self) -> None:
        contest = self._contest
        devices = self._worth_mixing()
        if len(devices) < 2:
            return
        for device in devices:
            if contest.spare > 0:
                self._profile(device)
        for _ in range(_MOST_MIXES):
            if contest.spare == 0 or not contest.finalists:
                return
            instance, plan = self._cheapest(None)
            if plan.predicted > (1 - _LEAST_GAIN) * contest.leader.seconds or not contest.is_new(
                instance, plan
            ):
                return
            self._try(_label(plan), instance, plan)

    def _overlap(self) -> None:
        base = self._contest.base
        if base is None or len({d.hardware for d in self._engines()}) < 2 or self._contest.spare == 0:
            return
        instance = base.instance
        plan = partition_for_overlap(self._costs.problem(instance, self._support.choices(instance).favoured))
        if plan is not None:
            groups = [(device, self._costs.settings, names) for device, _, names in groups_of(plan)]
            plan = dataclasses.replace(self._costs.price(instance, groups), overlap=True)
            self._try(f"{_label(plan)}, overlapped", instance, plan)

    def _lossy_precisions(self) -> None:
        if self._may_lower():
            self._lower(permitted=True)

    def _precision_hints(self) -> None:
        if not self._may_lower():
            self._lower(permitted=False)

    def _may_lower(self) -> bool:
        return self._lossy and not self._exact and self._contest.verifier.tolerance >= LEAST_HALF_TOLERANCE

    def _lower(self, *, permitted: bool) -> None:
        contest = self._contest
        for device in self._engines():
            for precision in device.precisions:
                base = contest.base
                if precision == "f32" or contest.spare == 0 or base is None:
                    continue
                instance = base.instance
                taken = instance.model.by_name.keys() - self._support.refusals(instance, device).keys()
                costs = self._costs.operations(instance, device.id)
                if (
                    sum(costs[name] for name in taken) < self._hopeless * contest.leader.seconds
                    and not device.emulated
                ):
                    try_lower(contest, base, device, precision, permitted=permitted, exact=self._exact)

    def _try(
        self, label: str, instance: Instance, plan: Plan, *, plain: bool = False, optional: bool = False
    ) -> float | None:
        """Its time, if it is right. A mistake in an `optional` plan is not held against its devices."""
        contest, tolerance = self._contest, self._contest.verifier.tolerance
        devices = set(plan.placement.values())
        if obstacle := contest.obstacle(instance, devices, essential=plain):
            contest.skip(label, plan, obstacle)
            return None
        candidate = contest.build(label, instance, plan, plain=plain)
        if candidate is None:
            return None
        error = candidate.difference.error
        if optional and MARGIN * tolerance < error <= tolerance:
            candidate.entry.outcome = "too close to the tolerance"
            return None
        ran = not (optional and error > (0 if self._exact else tolerance)) and contest.time(candidate)
        if ran:
            self._variants.note(candidate)
        # Half precision that the caller did not ask for by name keeps a margin for unseen inputs.
        halved = self._lossy and any(device.precisions[0] != "f32" for device in devices)
        if self._exact and error > 0:
            contest.reject(candidate, blame=False)
            candidate.entry.outcome += ", and the model's quantisers would amplify any difference"
        elif error > tolerance * (MARGIN if halved else 1):
            promising = not ran or not contest.finalists or candidate.seconds < contest.leader.seconds
            rescued = plain and error < ROUNDING * tolerance and all(d.kind == "cpu" for d in devices)
            wanted = self._thorough or (promising and not rescued)
            contest.reject(candidate, blame=wanted and not halved and not optional)
        elif ran:
            contest.admit(candidate)
            return candidate.seconds
        return None

    def _worth_mixing(self) -> list[Device]:
        """The devices with a real choice of operations, and not far too slow for any of them to matter."""
        leader = self._contest.leader
        instance = self._cheapest(None)[0]
        favoured = self._support.choices(instance).favoured
        free = [name for name, devices in favoured.items() if len(devices) > 1]
        devices = []
        for device in self._engines():
            costs = self._costs.operations(instance, device.id)
            own = [costs[name] for name in free if device.id in favoured[name]]
            if own and sum(own) < self._hopeless * leader.seconds:
                devices.append(device)
        return devices

    def _profile(self, device: Device) -> None:
        """Learn where the device spends its time: from its own timers, or else from its throughputs."""
        contest = self._contest
        contest.budget.announce(f"profiling {device.label}")
        raced = self._variants.raced.get(device)
        instance, plan = (raced.instance, raced.plan) if raced else (None, None)
        whole = plan is not None and len(plan.subgraphs) == 1
        affordable = contest.spare > (2.0 if device.kind == "cpu" else SECONDS_PER_DEVICE)
        if affordable and not device.emulated and (device.kind != "cpu" or not whole):
            self._costs.replace_profile(self._measure_device(device))
        if instance is None or plan is None or not whole or contest.obstacle(instance, [device]):
            return
        subgraph, feed = plan.subgraphs[0], contest.verifier.feeds[0]
        seconds = self._costs.price(instance, groups_of(plan)).subgraphs[0].predicted
        piece = piece_of(instance.model, subgraph)
        try:
            timers = registry.provider(device.provider).time_operations(
                device, piece, subgraph.settings, [feed[name] for name in piece.inputs]
            )
        except (UnsupportedError, DataError) as error:
            logger.info("%s gave no timers: %s", device.label, error)
            return
        self._costs.learn(instance, subgraph, seconds, timers or {})

    def _is_hopeless(self, plan: Plan) -> bool:
        """Stand-ins are judged by their estimates; a real device always gets its chance."""
        emulated = any(subgraph.device.emulated for subgraph in plan.subgraphs)
        return emulated and plan.predicted > self._hopeless * self._contest.leader.seconds

    def _engines(self) -> list[Device]:
        support = self._support
        return [d for d in support.devices if d.role != "last-resort" and d.id not in support.lost]

    def _cheapest(self, anchor: Device | None) -> tuple[Instance, Plan]:
        return cheapest(self._instances, self._support, self._costs, anchor)


def cheapest(
    instances: Sequence[Instance], support: Support, costs: Costs, anchor: Device | None
) -> tuple[Instance, Plan]:
    """Over the model's forms: the fewest operations out of place, and then the lowest cost."""
    options, failure = [], None
    for rank, instance in enumerate(instances):
        try:
            choices = support.choices(instance)
            plan = costs.cheapest(instance, choices, anchor)
        except UnsupportedError as error:
            failure = failure or error
            continue
        strays = [
            name
            for name, device in plan.placement.items()
            if name not in choices.reasons and (choices.reasons or anchor not in (None, device))
        ]
        # A rewritten form must earn its place.
        options.append((len(strays), plan.predicted * (1 + _LEAST_GAIN * rank), rank, instance, plan))
    if not options:
        assert failure is not None
        raise failure
    return min(options)[3:]


def _label(plan: Plan) -> str:
    devices = " + ".join(dict.fromkeys(subgraph.device.label for subgraph in plan.subgraphs))
    return f"{devices} in {len(plan.subgraphs)} subgraphs" if plan.subgraphs[1:] else devices or "constants"
