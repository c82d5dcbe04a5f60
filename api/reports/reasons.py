"""Works out why each operation has its device, and what caused each cut."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from trivium.partitioner.latency.alternatives import alternatives
from trivium.partitioner.plan import Subgraph
from trivium.reports.wording import count, duration
from trivium.tuner import policy
from trivium.tuner.reasons import Option, Origin
from trivium.tuner.report import PlanReport


class OperationRow(msgspec.Struct, omit_defaults=True):
    name: str
    type: str
    device: str
    emulated: bool
    subgraph: int
    reason: str
    predicted: float
    alternatives: dict[str, float]
    """By device id, the change in the plan's predicted time if this operation alone moved there."""
    refusals: dict[str, str]
    """By device id, why it could not go there."""
    failed: list[str] = []
    """Those of these devices that failed, and did not merely decline."""


class CutRow(msgspec.Struct, omit_defaults=True):
    """The start of the subgraph `target`. `source` is the latest one that it reads from, or follows."""

    source: int
    target: int
    operation: str
    """The one that forced the cut."""
    cause: str
    tensors: list[str]
    """What the target reads from other subgraphs."""
    nbytes: int
    copied: bool
    """Whether any of them changes memory space."""
    notable: bool = False
    """Whether a pin or a failure forced it, so that a summary must give its cause whole."""


class Reasons:
    def __init__(self, report: PlanReport) -> None:
        self._report, self._plan, self._wishes = report, report.plan, report.tuning.wishes
        self.devices = {each.device.id: each.device for each in report.profile.devices}
        self.devices |= {each.device.id: each.device for each in self._plan.subgraphs}
        self._refusals = report.profile.models[0].refusals
        self._faults = {device: set(names) for device, names in report.tuning.faults.items()}
        self._timed = report.profile.models[0].operations
        self._costs = {task.name: task.costs for task in report.problem.tasks}
        self._too_coarse = {
            device.id: f"it computes in {device.precisions[0]}, which needs a tolerance of at least "
            f"{policy.LEAST_HALF_TOLERANCE:g}"
            for device in self.devices.values()
            if device.precisions[0] != "f32"
            and report.tuning.tolerance < policy.LEAST_HALF_TOLERANCE
            and report.tuning.accuracy is None
        }

    def operations(self) -> list[OperationRow]:
        """In the model's order."""
        report, plan = self._report, self._plan
        changes = alternatives(report.problem, plan) if plan.subgraphs else {}
        home = {name: index for index, each in enumerate(plan.subgraphs) for name in each.operations}
        favoured = self._favoured()
        rows = []
        for operation in report.specialised.model.operations:
            name = operation.name
            device = plan.placement[name]
            refusals = {
                other: reason
                for other in (*self._refusals, *report.avoided)
                if other != device.id and (reason := self._refusal(other, name))
            }
            others = {other: change for other, change in changes[name].items() if other not in refusals}
            reason = str(self._wishes.get(name) or self._reason(refusals, others, favoured))
            predicted = self._costs[name][device.id]
            rows.append(
                OperationRow(
                    name,
                    operation.op_type,
                    device.id,
                    device.emulated,
                    home[name],
                    reason,
                    predicted,
                    others,
                    refusals,
                    [other for other in refusals if self._failed(other, name)],
                )
            )
        return rows

    def cuts(self) -> list[CutRow]:
        subgraphs, nbytes = self._plan.subgraphs, self._report.problem.nbytes
        writers = {name: index for index, each in enumerate(subgraphs) for name in each.outputs}
        rows = []
        for index, target in enumerate(subgraphs[1:], 1):
            tensors = [name for name in target.inputs if name in writers]
            source = max((writers[name] for name in tensors), default=index - 1)
            # Work that reads only its own device's results is cut off by what runs just before it.
            if subgraphs[source].device == target.device:
                source = index - 1
            copied = any(subgraphs[writers[name]].device.space != target.device.space for name in tensors)
            operation, cause = self._cause(subgraphs[source], target)
            wish, ends = self._wishes.get(operation), (subgraphs[source].device.id, target.device.id)
            notable = (wish is not None and wish.option is Option.PIN) or any(
                self._failed(d, operation) for d in ends
            )
            size = sum(nbytes[name] for name in tensors)
            rows.append(CutRow(source, index, operation, cause, tensors, size, copied, notable))
        return rows

    def _refusal(self, device: str, name: str) -> str | None:
        if device in self._report.avoided:
            return f"out of use now: {self._report.avoided[device]}"
        return self._refusals.get(device, {}).get(name) or self._too_coarse.get(device)

    def _failed(self, device: str, name: str) -> bool:
        return device in self._report.avoided or name in self._faults.get(device, ())

    def _favoured(self) -> list[str]:
        """The ids of the devices that get all that they run."""
        placement = self._plan.placement
        return list(
            {placement[n].id: None for n, wish in self._wishes.items() if wish.option is not Option.PIN}
        )

    def _reason(self, refusals: dict[str, str], others: dict[str, float], favoured: list[str]) -> str:
        if refused := next((device for device in favoured if device in refusals), None):
            return f"falls back, since {self.devices[refused].label} refuses it"
        if self._report.tuning.origin in (Origin.UNTUNED, Origin.PROVISIONAL) and not refusals:
            return "it starts there, until tuning finds a faster plan"
        if not any(self.devices[other].role != "last-resort" for other in others):
            return "every other engine refuses it" if refusals else "no other device was considered"
        if self._report.tuning.measured is not None:
            return "part of the plan that won the race"
        return "part of the plan with the lowest predicted time"

    def _cause(self, source: Subgraph, target: Subgraph) -> tuple[str, str]:
        first = target.operations[0]
        if cause := self._report.tuning.cuts.get(first):
            return first, cause
        if source.device == target.device:
            if source.settings != target.settings:
                return first, "the engine's settings change here"
            return first, "the plan runs these as separate launches"
        if forced := min(self._obstacles(source, target), default=None):
            return forced[1:]
        costs = [self._costs[name] for name in target.operations]
        # Operations are costed at the default settings, so only the subgraph's own time reflects others.
        tuned = target.settings.options or target.settings.precision
        seconds = target.predicted if tuned else sum(each[target.device.id] for each in costs)
        if not {source.device.id, target.device.id} <= self._timed.keys():
            faster = f"estimated to be faster on {target.device.label} than on {source.device.label}"
            return first, f"cost: {count(len(costs), 'operation')} {faster}"
        here = f"{count(len(costs), 'operation')} predicted to take {duration(seconds)}"
        if not all(source.device.id in each for each in costs):
            return first, f"cost: {here} on {target.device.label}"
        there = duration(sum(each[source.device.id] for each in costs))
        return first, f"cost: {here} on {target.device.label}, and {there} on {source.device.label}"

    def _obstacles(self, source: Subgraph, target: Subgraph) -> Iterator[tuple[tuple[int, ...], str, str]]:
        """What keeps each side from joining the other, ranked: specific causes, nearest the cut, first."""
        sides = (target.operations, source.device), (source.operations[::-1], target.device)
        for side, (names, other) in enumerate(sides):
            for distance, name in enumerate(names):
                wish, refusal = self._wishes.get(name), self._refusal(other.id, name)
                if wish is not None and wish.option is Option.PIN:
                    yield (wish.value == "*", distance, 1, side), name, str(wish)
                elif refusal is not None:
                    yield (0, distance, 0, side), name, f"{other.label} refuses it: {refusal}"
                elif wish is not None:
                    yield (2, distance, 0, side), name, f"placed by {wish}"
