"""What is known of a model's costs on each device, and the placement problem that follows from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.partitioner.assemble import from_groups
from trivium.partitioner.latency.partition import partition
from trivium.partitioner.plan import Plan, Subgraph
from trivium.partitioner.problem import Link, Problem, Region, Task
from trivium.profiles.estimate import apportion, estimate
from trivium.profiles.profile import DeviceProfile, ModelProfile, RegionTiming
from trivium.providers.interface import HOST, Device, Settings
from trivium.tuner.instance import Instance
from trivium.tuner.support import Choices

Group = tuple[Device, Settings, Sequence[str]]
"""Operations to run as one subgraph."""

SWITCH_SHARE = 0.01
"""What handing over between CPU engines is taken to cost, as a share of the whole model's time. It stands
for changed layouts and cold caches, which no launch timing shows, and keeps noise from causing cuts."""


class Costs:
    def __init__(
        self,
        devices: Sequence[Device],
        profile_of: Callable[[Device], DeviceProfile],
        settings: Settings,
        known: ModelProfile | None = None,
    ) -> None:
        """`devices` are all that tensors may visit. `settings` are those that subgraphs get by default."""
        self.devices = {device.id: device for device in devices}
        self.settings = settings
        self.measured = {d: dict(seconds) for d, seconds in known.operations.items()} if known else {}
        self.regions = list(known.regions) if known else []
        self._known_regions = tuple(each for each in self.regions if each.operations)
        self._profile_of = profile_of
        self._profiles: dict[str, DeviceProfile] = {}
        self._estimates: dict[tuple[Instance, str], Mapping[str, float]] = {}

    def profile(self, device_id: str) -> DeviceProfile:
        if device_id not in self._profiles:
            self._profiles[device_id] = self._profile_of(self.devices[device_id])
        return self._profiles[device_id]

    def replace_profile(self, profile: DeviceProfile) -> None:
        self._profiles[profile.device.id] = profile
        self._estimates = {
            key: value for key, value in self._estimates.items() if key[1] != profile.device.id
        }

    def operations(self, instance: Instance, device_id: str) -> dict[str, float]:
        """Seconds by operation: measured where it was, else estimated."""
        measured = self.measured.get(device_id, {})
        return {
            name: measured.get(name, guess) for name, guess in self._estimate(instance, device_id).items()
        }

    def learn(
        self,
        instance: Instance,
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
                self._estimate(instance, device_id)
                if timers is not None
                else self.operations(instance, device_id)
            )
            shares = {name: known[name] for name in subgraph.operations}
            self.measured.setdefault(device_id, {}).update(apportion(seconds, timers or None, shares))

    def rescale(self, factor: float) -> None:
        """Follow a change in the machine's speed."""
        self.regions = [dataclasses.replace(each, seconds=each.seconds * factor) for each in self.regions]
        for seconds in self.measured.values():
            seconds.update({name: each * factor for name, each in seconds.items()})

    def problem(self, instance: Instance, choices: Mapping[str, Sequence[str]]) -> Problem:
        used = {device for devices in choices.values() for device in devices}
        seconds = {device: self.operations(instance, device) for device in used}
        costs = {
            name: {device: seconds[device][name] for device in devices} for name, devices in choices.items()
        }
        problem = skeleton(instance, list(self.devices.values()), costs)
        links = {}
        for device in problem.devices:
            profile = self.profile(device.id)
            if profile.upload is not None and profile.download is not None:
                links[HOST, device.space] = Link(profile.upload.latency, profile.upload.bandwidth)
                links[device.space, HOST] = Link(profile.download.latency, profile.download.bandwidth)
        regions = tuple(
            Region(region.device, region.operations, region.seconds)
            for region in self.regions
            if region.settings == self.settings
            and all(region.device in choices.get(name, ()) for name in region.operations)
        )
        sized = instance.sized.types
        return dataclasses.replace(
            problem,
            nbytes={name: sized[name].nbytes if name in sized else n for name, n in problem.nbytes.items()},
            launch={device.id: self.profile(device.id).launch for device in problem.devices},
            links=links,
            regions=regions,
        )

    def cheapest(self, instance: Instance, choices: Choices, anchor: Device | None = None) -> Plan:
        """The best plan that honours the caller's wishes, and puts on `anchor` all else that it can take."""
        favoured = {
            name: (anchor.id,) if anchor is not None and anchor.id in devices else devices
            for name, devices in choices.favoured.items()
        }
        try:
            plan = partition(_with_switch_costs(self.problem(instance, favoured)))
        except UnsupportedError:
            if favoured == choices.possible:
                raise
            # The favoured devices cannot hold it all: let the rest go elsewhere, as a last measure.
            problem = self.problem(instance, choices.possible)
            tasks = tuple(_discouraged(task, favoured[task.name]) for task in problem.tasks)
            plan = partition(dataclasses.replace(problem, tasks=tasks, regions=()))
        plan = self.price(
            instance, [(each.device, self.settings, each.operations) for each in plan.subgraphs]
        )
        groups = self._profiled_groups(instance, favoured)
        if any(settings.options for _, settings, _ in groups):
            tuned = self.price(instance, groups)
            return tuned if tuned.predicted < (1 - SWITCH_SHARE) * plan.predicted else plan
        return plan

    def _profiled_groups(self, instance: Instance, choices: Mapping[str, Sequence[str]]) -> list[Group]:
        """The quickest way through the model by regions that the profile timed, with whatever options."""
        names, positions = tuple(instance.model.by_name), instance.model.positions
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

    def price(self, instance: Instance, groups: Sequence[Group]) -> Plan:
        """The plan that runs these groups, with what it is predicted to cost."""
        choices = {name: (device.id,) for device, _, names in groups for name in names}
        plan = arrange(self.problem(instance, choices), groups)
        timed = {(r.device, r.settings, r.operations): r.seconds for r in self.regions}
        subgraphs = tuple(
            dataclasses.replace(each, predicted=timed[key] + self.profile(each.device.id).launch)
            if (key := (each.device.id, each.settings, each.operations)) in timed
            else each
            for each in plan.subgraphs
        )
        return dataclasses.replace(plan, subgraphs=subgraphs)

    def _estimate(self, instance: Instance, device_id: str) -> Mapping[str, float]:
        if (instance, device_id) not in self._estimates:
            profile = self.profile(device_id)
            sized = estimate(instance.sized, profile)
            # What the sizes fold away is shape arithmetic, which costs only its overhead.
            self._estimates[instance, device_id] = {
                name: sized.get(name, profile.overhead) for name in instance.model.by_name
            }
        return self._estimates[instance, device_id]


def skeleton(
    instance: Instance, devices: Sequence[Device], costs: Mapping[str, Mapping[str, float]]
) -> Problem:
    """The problem with these costs by operation and device, and with free launches and copies."""
    model, residence = instance.model, instance.residence
    constants = model.constants
    tasks = tuple(
        Task(
            operation.name,
            tuple(name for name in operation.reads if name not in constants),
            operation.writes,
            costs[operation.name],
            tuple(name for name in operation.reads if name in constants),
        )
        for operation in model.operations
    )
    used = {device for each in costs.values() for device in each}
    devices = [device for device in devices if device.id in used or device.space in residence.spaces]
    spaces = {device.space for device in devices} - {HOST}
    free = Link(0.0, float("inf"))
    return Problem(
        tasks=tasks,
        devices=tuple(devices),
        nbytes={name: type.nbytes for name, type in model.types.items()},
        inputs=dict.fromkeys(model.inputs, HOST) | dict(residence.inputs),
        outputs=dict.fromkeys(model.outputs, HOST) | dict(residence.outputs),
        launch={device.id: 0.0 for device in devices},
        links={pair: free for space in spaces for pair in ((HOST, space), (space, HOST))},
        uncuttable=instance.uncuttable,
    )


def arrange(problem: Problem, groups: Sequence[Group]) -> Plan:
    """The plan with exactly these subgraphs."""
    return from_groups(problem, [(device.id, names, settings) for device, settings, names in groups])


def groups_of(plan: Plan) -> list[Group]:
    return [(subgraph.device, subgraph.settings, subgraph.operations) for subgraph in plan.subgraphs]


def _with_switch_costs(problem: Problem) -> Problem:
    extra = SWITCH_SHARE * sum(min(task.costs.values()) for task in problem.tasks)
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
