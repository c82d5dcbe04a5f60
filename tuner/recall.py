"""Finds the plans that were made earlier, in the cache or in the caller's file, and compiles them again."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.fingerprint import fingerprint
from trivium.partitioner.plan import Plan
from trivium.profiles.machine import device_key
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.runtime.heap import return_memory
from trivium.runtime.specialised import Shapes, SpecialisedModel
from trivium.tuner import policy, record, saved
from trivium.tuner.reasons import Option, Origin, Wish
from trivium.tuner.record import Record
from trivium.tuner.report import PlanReport, Trial, TrustedPlan, Winners
from trivium.tuner.verify.verdict import Goal
from trivium.tuner.workload import Constraints, Workload

if TYPE_CHECKING:
    from trivium.partitioner.plan_file import SavedPlan

from trivium.tuner.specialiser import Specialiser

logger = logging.getLogger(__name__)

_FEW_OPERATIONS = 100
"""With more, looking in the cache is quicker than finding out whether the graph is tiny."""


@dataclasses.dataclass(frozen=True)
class Recall:
    model: Specialiser
    constraints: Constraints
    environment: Callable[[], str | None]
    """Gives the key of this machine's software and hardware."""

    # The cache

    def recorded(self, workload: Workload) -> Record:
        return record.read(self.constraints.store, self.key(workload))

    def key(self, workload: Workload, in_use: TrustedPlan | None = None) -> str | None:
        """All that the best plan depends on, or `None` where it is not worth remembering."""
        constraints = self.constraints
        inventory, options = constraints.inventory, constraints.options
        has_code = self.model.source.custom_operators or (constraints.goal and constraints.goal.function)
        if workload.avoid or options.profile or options.plan or has_code:
            return None
        sizes, values, residence = self.model.particulars(workload)
        sized = not self.model.is_open or bool(sizes)
        small = sized and len(self.model.general.operations) <= _FEW_OPERATIONS
        if small and constraints.gains_nothing(self.model.specialise_for(workload)):
            return None
        machine = self.environment()
        if machine is None or registry.has_registered():
            machine = [device_key(device, None) for device in inventory.allowed]
        # A plan for open shapes that was tuned on requests serves requests of any other shape.
        fixed = workload.fixed and self.model.is_open
        # One that meets an accuracy goal must be found by a process that has no samples.
        is_for_samples = workload.chosen and self.model.is_open and not (workload.traffic or constraints.goal)
        shapes = sizes if fixed or is_for_samples else None
        listed = {name: value.tolist() for name, value in values.items()}
        asked = constraints.tolerance, options.tolerance, dict(options.pin), inventory.options
        if constraints.goal is not None:
            asked = *asked, constraints.goal.spec
        base = (
            [(s.device.id, s.settings) for s in in_use.plan.subgraphs]
            if workload.traffic and in_use
            else None
        )
        model = fingerprint(self.model.source), self.model.source.session_options
        if constraints.phase is not None:
            model = *model, self.model.source.carried, constraints.phase.name
        return repr((model, machine, asked, fixed, shapes, listed, residence, base))

    def revive(
        self, workload: Workload, key: str | None, earlier: Record, rival: TrustedPlan | None = None
    ) -> Winners | None:
        """The record's winners, compiled again. They are checked only on samples that are new to them."""
        tuning, plans = earlier.report, []
        if tuning is None or (rival is None and any(each.plan is None for each in earlier.winners)):
            return None
        unseen = workload.chosen and record.digest(workload.samples) != earlier.samples
        unseen |= bool(self.constraints.counterexamples)
        try:
            for winner in earlier.winners:
                if winner.plan is None:
                    assert rival is not None
                    plans.append(dataclasses.replace(rival, pace=winner.pace) if workload.traffic else rival)
                    continue
                report = PlanReport(*self.restore(workload, earlier.sizes, winner.plan), tuning)
                plans.append(
                    dataclasses.replace(self._load(workload, report, verify=unseen), pace=winner.pace)
                )
        except (DataError, DeviceError, UnsupportedError) as error:
            logger.info("the cached plan no longer serves, so tuning starts again: %s", error)
            return None
        if unseen and earlier.checkpoint is None:
            record.update(self.constraints.store, key, samples=record.digest(workload.samples))
        tuning.cached = True
        return Winners(tuple(plans), tuning)

    def restore(self, workload: Workload, sizes: Shapes, text: str) -> tuple[SpecialisedModel, Plan]:
        """A plan from a record. One for open shapes keeps the sizes at which its times hold."""
        from trivium.partitioner import plan_file

        given = plan_file.loads(text)
        specialised = (
            self.model.specialise(sizes, None) if self.model.is_open and given.shapes is None else None
        )
        present = [device for device in given.devices if registry.still_has(device)]
        inventory = self.constraints.inventory
        return saved.restore(
            given, specialised or self.model.specialise_for(workload), inventory, workload.homes, present
        )

    # Saved plans

    def fits_saved_plan(self, workload: Workload) -> bool:
        plan, feed = self.constraints.options.plan, workload.feeds[0]
        if plan is None or any(subgraph.device in workload.avoid for subgraph in plan.subgraphs):
            return False
        if plan.shapes is None or not self.model.is_open:
            return not (workload.fixed and self.model.is_open)
        return (
            workload.fixed
            and all(feed[name].shape == tuple(shape) for name, shape in plan.shapes.items() if name in feed)
            and all(np.array_equal(feed[name], value) for name, value in plan.values.items() if name in feed)
        )

    def load_saved(self, given: SavedPlan, workload: Workload) -> TrustedPlan:
        """The caller's saved plan, or one of its buckets, compiled and verified."""
        return self._load(
            workload,
            self.describe_saved(given, self.model.specialise_for(workload), workload.homes),
            verify=True,
        )

    def describe_saved(
        self, given: SavedPlan, specialised: SpecialisedModel, homes: Sequence[Device]
    ) -> PlanReport:
        """A saved plan on this machine's devices."""
        from trivium.tuner.planner import Planner

        specialised, plan = saved.restore(given, specialised, self.constraints.inventory, homes)
        planner = Planner(self.constraints, specialised, homes, only=[each.device for each in plan.subgraphs])
        saved.check_support(specialised, plan, planner.support)
        tuning = planner.report(specialised, Origin.SAVED)
        tuning.saved_as, tuning.wishes = given.origin, dict.fromkeys(plan.placement, Wish(Option.PLAN))
        tuning.unhonoured = ""
        tuning.cautions = planner.support.caution(specialised, plan)
        tuning.notes += [*saved.changes(given, plan), *tuning.cautions.values()]
        return PlanReport(specialised, plan, tuning)

    def _load(self, workload: Workload, report: PlanReport, *, verify: bool) -> TrustedPlan:
        compiler, specialised = self.constraints.compiler(workload.homes), report.specialised
        program = compiler.program(specialised, report.plan, keep=True)
        if verify:
            from trivium.tuner.verify.verifier import verifier_for

            verifier = verifier_for(self.constraints, self.model.source, workload.feeds, compiler)
            verifier.made_up = workload.made_up
            difference = verifier.check(specialised, program, probe=False)
            if difference.miss:
                raise UnsupportedError(f"the plan misses the accuracy goal here: {difference}. Tune again.")
            if not Goal(self.constraints.tolerance).weigh(difference).passes:
                raise UnsupportedError(
                    f"the plan is not within tolerance {self.constraints.tolerance:g} here: {difference}. "
                    "`trivium verify` finds where; or loosen tolerance=, or tune again."
                )
            if difference.miss is None:
                verifier.describe(report.tuning, specialised, difference.error, difference.overall)
            else:
                trial = Trial("", error=min(difference.error, policy.UNRELATED), score=difference.score)
                verifier.describe_goal(report.tuning, specialised, trial)
            return_memory(self.model.source)
        return TrustedPlan(specialised, program, report.tuning)
