"""Plans whose inputs and outputs stay in the memory of a device."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from trivium.providers.interface import HOST, Device
from trivium.runtime.frame import Frame, Residence
from trivium.runtime.plans import devices_of, groups_of, unpriced
from trivium.scheduler.table import PlanTable
from trivium.tuner.budget import Budget
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import Feed, made_up_feeds
from trivium.tuner.tuner import Tuner
from trivium.tuner.workload import Workload

Homes = Mapping[str, Device | None]
"""By input or output, the device in whose memory it lives, or `None` for the host."""


class Binding:
    """A plan with a home for each input and output. Those that the caller fixed keep theirs."""

    def __init__(
        self, table: PlanTable, base: TrustedPlan, feed: Feed, inputs: Homes, outputs: Homes
    ) -> None:
        """`base` serves the same shapes from the host. Of `feed`, only what fixes shapes counts."""
        tuner, plan = table.tuner, base
        # A plan for open shapes does not say how large a buffer must be on a device that it does not use.
        is_general = tuner.is_open and not base.specialised.fixed
        strangers = {*inputs.values(), *outputs.values()} - {None, *devices_of(base.plan)}
        if (strangers and is_general) or _may_change_plan(tuner, base, inputs, outputs):
            plan = _tuned_for(tuner, feed, inputs, outputs)
        natural_inputs, natural_outputs = _natural_homes(plan)
        self.inputs = {name: inputs.get(name, home) for name, home in natural_inputs.items()}
        self.outputs = {name: outputs.get(name, home) for name, home in natural_outputs.items()}
        plan = _relinked(tuner, plan, self.inputs, self.outputs)
        self.program = plan.program
        self._table, self._route = table, table.route(plan)

    def run(self, frame: Frame, inputs: Sequence[Any]) -> list[Any]:
        """Run a frame from `program.bind`. A device's failure is raised: its tensors cannot go elsewhere."""
        self.report_this()
        return self._route.run_frame(frame, inputs)

    def report_this(self) -> None:
        """Have the graph's reports describe this plan."""
        self._table.latest = self._route


def home_of(device: Device) -> Device | None:
    """The device if it has a memory space of its own. `None` stands for the host."""
    return None if device.space == HOST else device


def _tuned_for(tuner: Tuner, feed: Feed, inputs: Homes, outputs: Homes) -> TrustedPlan:
    shapes = {name: value.shape for name, value in feed.items()}
    feeds = made_up_feeds(tuner.source, shapes, {name: feed[name] for name in tuner.shape_inputs})
    workload = Workload(feeds, True, input_homes=_on_devices(inputs), output_homes=_on_devices(outputs))
    return tuner.plan(workload, Budget(tuner.constraints.options.budget))


def _on_devices(homes: Homes) -> dict[str, Device]:
    return {name: home for name, home in homes.items() if home}


def _natural_homes(plan: TrustedPlan) -> tuple[Homes, Homes]:
    """Where the plan first reads each input, and where it writes each output."""
    model, subgraphs = plan.program.model, plan.plan.subgraphs
    readers = {name: home_of(each.device) for each in reversed(subgraphs) for name in each.inputs}
    writers = {name: home_of(each.device) for each in subgraphs for name in each.outputs}
    inputs = {name: None if name in model.outputs else readers.get(name) for name in model.inputs}
    return inputs, {name: writers.get(name) for name in model.outputs}


def _may_change_plan(tuner: Tuner, base: TrustedPlan, inputs: Homes, outputs: Homes) -> bool:
    """Whether tensors that are fixed on devices could make another plan cheaper than that for host arrays.

    They cannot where they only spare that plan its copies, or where the caller has dictated the placement.
    """
    inventory = tuner.constraints.inventory
    if inventory.has_preference or tuner.constraints.options.plan is not None or len(inventory.allowed) == 1:
        return False
    return any(
        home is not None and home != natural.get(name, home)
        for fixed, natural in zip((inputs, outputs), _natural_homes(base), strict=True)
        for name, home in fixed.items()
    )


def _relinked(tuner: Tuner, trusted: TrustedPlan, inputs: Homes, outputs: Homes) -> TrustedPlan:
    """The same compiled subgraphs, with the transfers that these homes need."""
    program, plan = trusted.program, trusted.plan
    sources, targets = _on_devices(inputs), _on_devices(outputs)
    residence = Residence(
        *(tuple((name, home.space) for name, home in each.items()) for each in (sources, targets))
    )
    if residence == program.residence:
        return trusted
    specialised = dataclasses.replace(trusted.specialised, residence=residence)
    homes = [*sources.values(), *targets.values()]
    priced = {dataclasses.replace(each, predicted=0.0): each for each in plan.transfers}
    needed = unpriced(specialised, groups_of(plan), homes).transfers
    plan = dataclasses.replace(plan, transfers=tuple(priced.get(each, each) for each in needed))
    program = tuner.constraints.compiler(homes).link(specialised, plan, program.executables)
    return dataclasses.replace(trusted, specialised=specialised, program=program)
