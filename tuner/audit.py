"""Compares each device with the reference on one model, and names the first tensor that differs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trivium.graph.errors import DeviceError
from trivium.providers.interface import Device
from trivium.tuner.accuracy import HALF_TOLERANCE
from trivium.tuner.budget import Budget
from trivium.tuner.compiler import CompileFailure, Compiler
from trivium.tuner.faults import SEARCH_SECONDS
from trivium.tuner.planning import Planning
from trivium.tuner.samples import Feed
from trivium.tuner.search import cheapest
from trivium.tuner.support import Support
from trivium.tuner.tuner import Order, Tuner
from trivium.tuner.verifier import Culprit, Difference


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
        return self.difference.error <= self.tolerance


def audit(tuner: Tuner, feeds: Sequence[Feed], budget: Budget) -> Iterator[Finding]:
    """Give each allowed device all that it takes. The last resort is left out unless it is the only one."""
    terms = tuner.terms
    inventory = terms.inventory
    instance = tuner.instance(Order(feeds, True))
    compiler = Compiler(terms.store)
    verifier = tuner.verifier(feeds, compiler)
    for device in [d for d in inventory.allowed if d.role != "last-resort"] or inventory.allowed:
        budget.announce(f"checking {device.label}")
        company = [d for d in dict.fromkeys((device, inventory.reference, inventory.last_resort)) if d]
        planning = Planning(terms, instance, only=company)
        # Whatever its precision, the device is to be tried.
        form, plan = cheapest([instance], Support(company, tolerance=1.0), planning.costs, device)
        taken = sum(each == device for each in plan.placement.values())
        tolerance = terms.tolerance
        if terms.options.tolerance is None and device.precisions[0] != "f32":
            tolerance = max(tolerance, HALF_TOLERANCE)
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
