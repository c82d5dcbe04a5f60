"""Compares each device with the reference on one model, and names the first tensor that differs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trivium.graph.errors import DeviceError
from trivium.providers.interface import Device
from trivium.runtime.compiler import CompileFailure
from trivium.tuner import policy
from trivium.tuner.budget import Budget
from trivium.tuner.planner import Planner
from trivium.tuner.samples import Feed
from trivium.tuner.support import Support
from trivium.tuner.tuner import Tuner
from trivium.tuner.verify.difference import Culprit, Difference
from trivium.tuner.verify.faults import SEARCH_SECONDS
from trivium.tuner.verify.verdict import Goal
from trivium.tuner.verify.verifier import verifier_for
from trivium.tuner.workload import Workload


@dataclass(frozen=True)
class Finding:
    device: Device
    operations: int
    """How many operations it ran. The reference ran those that it refuses."""
    refused: int
    tolerance: float
    difference: Difference
    """The worst of the model's outputs."""
    first: Culprit | None = None
    """The earliest region that is wrong on right inputs or, where errors only add up, the worst."""

    @property
    def passed(self) -> bool:
        return Goal(self.tolerance).judge(self.difference.error).passes


def audit(tuner: Tuner, feeds: Sequence[Feed], budget: Budget) -> Iterator[Finding]:
    """Give each allowed device all that it takes. The last resort is left out unless it is the only one."""
    constraints = tuner.constraints
    inventory = constraints.inventory
    specialised = tuner.specialise_for(Workload(feeds, True))
    compiler = constraints.compiler()
    verifier = verifier_for(constraints, tuner.source, feeds, compiler)
    for device in [d for d in inventory.allowed if d.role != "last-resort"] or inventory.allowed:
        budget.announce(f"checking {device.label}")
        company = [d for d in dict.fromkeys((device, inventory.reference, inventory.last_resort)) if d]
        planner = Planner(constraints, specialised, only=company)
        # Whatever its precision, the device is to be tried.
        planner.support = Support(company, tolerance=1.0)
        planner.keep_to(specialised)
        form, plan = planner.cheapest(device)
        taken = sum(each == device for each in plan.placement.values())
        tolerance = constraints.tolerance
        if constraints.options.tolerance is None and device.precisions[0] != "f32":
            tolerance = max(tolerance, policy.HALF_TOLERANCE)
        verifier.tolerance, first = tolerance, None
        try:
            program = compiler.program(form, plan)
            difference = verifier.check(form, program)
            if difference.error > tolerance:
                budget.announce(f"finding where {device.label} goes wrong")
                first = next(iter(verifier.blame(form, program, max(budget.remaining, SEARCH_SECONDS))), None)
        except (CompileFailure, DeviceError) as error:
            difference = Difference(float("inf"), failure=str(error))
        yield Finding(device, taken, len(plan.placement) - taken, tolerance, difference, first)
