"""What is known of a model's costs on each device, and the placement problem that follows from it."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.graph.passes.shapes import shape_arithmetic
from trivium.graph.state.caches import find_caches
from trivium.partitioner.latency.partition import partition
from trivium.partitioner.plan import Plan, Subgraph
from trivium.partitioner.problem import Link, Problem, Region, Task
from trivium.partitioner.state import with_rooms, within_layers
from trivium.profiles.estimate import apportion, estimate
from trivium.profiles.profile import DeviceProfile, ModelProfile, RegionTiming
from trivium.providers.interface import HOST, Device, Settings
from trivium.runtime.plans import Group, arrange, skeleton
from trivium.runtime.specialised import SpecialisedModel
from trivium.runtime.state import Phase
from trivium.tuner import policy
from trivium.tuner.support import Choices

logger = logging.getLogger(__name__)


class Costs:
    def __init__(
        self,
        devices: Sequence[Device],
        profile_of: Callable[[Device], DeviceProfile],
        settings: Settings,
        known: ModelProfile | None = None,
        phase: Phase | None = None,
    ) -> None:
        """`devices` are all that tensors may visit. `settings` are those that subgraphs get by default."""
        self.devices = {device.id: device for device in devices}
        self.settings = settings
        self.measured = {d: dict(seconds) for d, seconds in known.operations.items()} if known else {}
        self.regions = list(known.regions) if known else []
        self._known_regions = tuple(each for each in self.regions if each.operations)
        self.regions += known.winner.regions if known and known.winner else ()
        self._profile_of, self._phase = profile_of, phase
        self._profiles: dict[str, DeviceProfile] = {}
        self._estimates: dict[tuple[SpecialisedModel, str], Mapping[str, float]] = {}

    def profile(self, device_id: str) -> DeviceProfile:
        if device_id not in self._profiles:
            self._profiles[device_id] = self._profile_of(self.devices[device_id])
        return self._profiles[device_id]

    def replace_profile(self, profile: DeviceProfile) -> None:
        self._profiles[profile.device.id] = profile
        self._estimates = {
            key: value for key, value in self._estimates.items() if key[1] != profile.device.id
        }

    def operations(self, specialised: SpecialisedModel, device_id: str) -> dict[str, float]:
        """Seconds by operation: measured where it was, else estimated."""
        measured = self.measured.get(device_id, {})
        return {
            name: measured.get(name, guess) for name, guess in self._estimate(specialised, device_id).items()
        }

    def learn(
        self,
        specialised: SpecialisedModel,
        subgraph: Subgraph,
        seconds: float,
        timers: Mapping[str, float] | None = None,
    ) -> None:
        """Take in the time of one subgraph.

        With `timers`, even empty ones, its operations' shares are worked out anew; else they are scaled.
        """
        device_id = subgraph.device.id
        seconds = max(seconds - self.profile(device_id).launch, seconds / 10)
        identity = device_id, subgraph.settings, subgraph.operations
        self.regions = [r for r in self.regions if (r.device, r.settings, r.operations) != identity]
        self.regions.append(RegionTiming(*identity, seconds))
        if subgraph.settings == self.settings:
            known = (
                self._estimate(specialised, device_id)
                if timers is not None
                else self.operations(specialised, device_id)
            )
            shares = {name: known[name] for name in subgraph.operations}
            self.measured.setdefault(device_id, {}).update(apportion(seconds, timers or None, shares))

    def is_timed(self, plan: Plan) -> bool:
        """Whether its predicted time rests on timings of this model, and not on estimates alone."""
        return all(subgraph.device.id in self.measured for subgraph in plan.subgraphs)

    def rescale(self, factor: float) -> None:
        """Follow a change in the machine's speed."""
        self.regions = [dataclasses.replace(each, seconds=each.seconds * factor) for each in self.regions]
        for seconds in self.measured.values():
            seconds.update({name: each * factor for name, each in seconds.items()})

    def problem(self, specialised: SpecialisedModel, choices: Mapping[str, Sequence[str]]) -> Problem:
        used = {device for devices in choices.values() for device in devices}
        seconds = {device: self.operations(specialised, device) for device in used}
        moves = {device: self.moves(specialised, device) for device in used}
        costs = {
            name: {device: seconds[device][name] + moves[device].get(name, 0.0) for device in devices}
            for name, devices in choices.items()
        }
        problem = skeleton(specialised, list(self.devices.values()), costs)
        problem = with_rooms(problem, self._phase.rooms if self._phase else {})
        links = {}
        for device in problem.devices:
            profile = self.profile(device.id)
            if profile.upload is not None and profile.download is not None:
                links[HOST, device.space] = Link(profile.upload.latency, profile.upload.bandwidth)
                links[device.space, HOST] = Link(profile.download.latency, profile.download.bandwidth)
        regions = tuple(
            Region(region.device, region.operations, self._with_moves(specialised, region))
            for region in self.regions
            if region.settings == self.settings
            and all(region.device in choices.get(name, ()) for name in region.operations)
        )
        sized = specialised.sized.types
        return dataclasses.replace(
            problem,
            nbytes={name: sized[name].nbytes if name in sized else n for name, n in problem.nbytes.items()},
            launch={device.id: self.profile(device.id).launch for device in problem.devices},
            links=links,
            regions=regions,
        )

    def moves(self, specialised: SpecialisedModel, device_id: str) -> dict[str, float]:
        """Seconds, by operation, to bring its state from where a stream's tokens keep it, and back."""
        wanted, space = self._phase.destinations if self._phase else {}, self.devices[device_id].space
        model, seconds = specialised.model, dict[str, float]()
        for each in specialised.movable if wanted else ():
            if (home := wanted.get(each.input, space)) == space:
                continue
            types = specialised.sized.types
            before, after = (
                types.get(x, model.types[x]).nbytes for x in (each.input, each.output or each.input)
            )
            name = (model.producers[each.output] if each.output else model.readers[each.input][0]).name
            moving = self._copy_seconds(before, home, space) + self._copy_seconds(after, space, home)
            seconds[name] = seconds.get(name, 0.0) + moving
        return seconds

    def _with_moves(self, specialised: SpecialisedModel, region: RegionTiming) -> float:
        moves = self.moves(specialised, region.device)
        return region.seconds + sum(moves[name] for name in moves.keys() & region.operations)

    def _copy_seconds(self, nbytes: int, source: str, target: str) -> float:
        """By way of the host. A space whose devices are all out of use is not counted."""
        owners = {each.space: each.id for each in self.devices.values() if each.space != HOST}
        down = self.profile(owners[source]).download if source in owners else None
        up = self.profile(owners[target]).upload if target in owners else None
        return sum(Link(each.latency, each.bandwidth).cost(nbytes) for each in (down, up) if each and nbytes)

    def cheapest(self, specialised: SpecialisedModel, choices: Choices, anchor: Device | None = None) -> Plan:
        """The best plan that honours the caller's wishes, and puts on `anchor` all else that it can take."""
        favoured = {
            name: (anchor.id,) if anchor is not None and anchor.id in devices else devices
            for name, devices in choices.favoured.items()
        }
        try:
            plan = _partition(specialised, _with_switch_costs(self.problem(specialised, favoured)))
        except UnsupportedError:
            if favoured == choices.possible:
                raise
            # The favoured devices cannot hold it all: let the rest go elsewhere, as a last measure.
            problem = self.problem(specialised, choices.possible)
            tasks = tuple(_discouraged(task, favoured[task.name]) for task in problem.tasks)
            plan = _partition_by_layers(specialised, dataclasses.replace(problem, tasks=tasks, regions=()))
        plan = self.price(
            specialised, [(each.device, self.settings, each.operations) for each in plan.subgraphs]
        )
        groups = self._profiled_groups(specialised, favoured)
        if any(settings.options for _, settings, _ in groups):
            tuned = self.price(specialised, groups)
            return tuned if tuned.predicted < (1 - policy.SWITCH_SHARE) * plan.predicted else plan
        return plan

    def _profiled_groups(
        self, specialised: SpecialisedModel, choices: Mapping[str, Sequence[str]]
    ) -> list[Group]:
        """The quickest way through the model by regions that the profile timed, with whatever options."""
        names, positions = tuple(specialised.model.by_name), specialised.model.positions
        quickest: dict[int, tuple[float, list[Group]]] = {0: (0.0, [])}
        for region in sorted(self._known_regions, key=lambda each: positions.get(each.operations[0], 0)):
            start = positions.get(region.operations[0], 0)
            stop = start + len(region.operations)
            if (
                start in quickest
                and region.operations == names[start:stop]
                and dataclasses.replace(region.settings, options=()) == self.settings
                and all(region.device in choices[name] for name in region.operations)
                and self.devices[region.device].space == HOST
            ):
                seconds, groups = quickest[start]
                if stop not in quickest or seconds + region.seconds < quickest[stop][0]:
                    group = self.devices[region.device], region.settings, region.operations
                    quickest[stop] = seconds + region.seconds, [*groups, group]
        return quickest.get(len(names), quickest[0])[1]

    def price(self, specialised: SpecialisedModel, groups: Sequence[Group]) -> Plan:
        """The plan that runs these groups, with what it is predicted to cost."""
        choices = {name: (device.id,) for device, _, names in groups for name in names}
        plan = arrange(self.problem(specialised, choices), groups)
        timed = {(r.device, r.settings, r.operations): r for r in self.regions}
        subgraphs = tuple(
            dataclasses.replace(
                each,
                predicted=self._with_moves(specialised, timed[key]) + self.profile(each.device.id).launch,
            )
            if (key := (each.device.id, each.settings, each.operations)) in timed
            else each
            for each in plan.subgraphs
        )
        return dataclasses.replace(plan, subgraphs=subgraphs)

    def _estimate(self, specialised: SpecialisedModel, device_id: str) -> Mapping[str, float]:
        if (specialised, device_id) not in self._estimates:
            profile = self.profile(device_id)
            sized = estimate(specialised.sized, profile)
            # What the sizes fold away is shape arithmetic, which costs only its overhead.
            self._estimates[specialised, device_id] = {
                name: sized.get(name, profile.overhead) for name in specialised.model.by_name
            }
        return self._estimates[specialised, device_id]


def _partition(specialised: SpecialisedModel, problem: Problem) -> Plan:
    """Where a device has its own memory, shape arithmetic stays in the subgraph that uses it, if it can."""
    if any(device.space != HOST and device.takes_open_shapes for device in problem.devices):
        model = specialised.model
        sizes = {value for name in shape_arithmetic(model) for value in model.by_name[name].writes}
        try:
            return partition(dataclasses.replace(problem, uncuttable=problem.uncuttable | sizes))
        except UnsupportedError as error:
            logger.debug("a few sizes will have to be copied between subgraphs: %s", error)
    return partition(problem)


def _partition_by_layers(specialised: SpecialisedModel, problem: Problem) -> Plan:
    """A decoder is divided between its layers if it can be, since a cut in each would cost every token."""
    writers = {cache.output for cache in find_caches(specialised.model, problem.state)}
    if ties := within_layers(problem, writers):
        try:
            return _partition(specialised, dataclasses.replace(problem, uncuttable=problem.uncuttable | ties))
        except UnsupportedError as error:
            logger.debug("some layers will have to be cut: %s", error)
    return _partition(specialised, problem)


def _with_switch_costs(problem: Problem) -> Problem:
    extra = policy.SWITCH_SHARE * sum(min(task.costs.values()) for task in problem.tasks)
    engines = [device.id for device in problem.devices if device.kind == "cpu"]
    if len(engines) < 2:
        return problem
    launch = dict(problem.launch) | {device: problem.launch[device] + extra for device in engines}
    return dataclasses.replace(problem, launch=launch)


def _discouraged(task: Task, favoured: Sequence[str]) -> Task:
    worst = max(task.costs.values())
    costs = {
        device: cost if device in favoured else cost + 100 * worst for device, cost in task.costs.items()
    }
    return dataclasses.replace(task, costs=costs)
