"""A workload in, a trusted plan out: from a saved plan, from the cache, or by searching.

The search and the partitioner are imported only when they are needed, since a first answer needs neither.
"""

from __future__ import annotations

import copy
import dataclasses
import logging
import sys
import weakref
from collections.abc import Sequence
from functools import cache, partial

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes.fold import fold
from trivium.profiles.machine import environment_key
from trivium.providers import registry
from trivium.providers.interface import Executable, Store
from trivium.runtime.compiler import CompileFailure, Compiler
from trivium.runtime.heap import return_memory
from trivium.runtime.plans import devices_of, groups_of, unpriced
from trivium.runtime.specialised import SpecialisedModel, needed_for
from trivium.runtime.state import Home, Phase
from trivium.tuner import policy, record, saved
from trivium.tuner.budget import Budget, Step
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions
from trivium.tuner.pins import check_pins
from trivium.tuner.reasons import Origin
from trivium.tuner.recall import Recall
from trivium.tuner.record import Winner
from trivium.tuner.report import Events, PlanReport, TrustedPlan, TuningReport, Winners
from trivium.tuner.samples import Feed, guess_shapes
from trivium.tuner.specialiser import Specialiser
from trivium.tuner.support import Support
from trivium.tuner.verify import accuracy
from trivium.tuner.verify.accuracy import tolerance_for
from trivium.tuner.verify.verdict import Goal
from trivium.tuner.workload import Constraints, Workload

logger = logging.getLogger(__name__)


class Tuner(Specialiser):
    """Makes the plans of one model."""

    def __init__(self, source: Model, inventory: Inventory, options: CompileOptions, store: Store) -> None:
        check_pins(source, options.pin)
        if options.plan is not None:
            saved.check_model(options.plan, source)
        if (goal := options.goal) is not None:
            goal.check_model(source)
        super().__init__(source)
        tolerance = tolerance_for(source, inventory.options, options)
        self.constraints = Constraints(inventory.naming(options.pin.values()), options, tolerance, store)
        self._samples: Sequence[Feed] = ()
        self._executables = weakref.WeakValueDictionary[object, Executable]()
        self._environment = cache(environment_key)

    @property
    def recall(self) -> Recall:
        return Recall(self, self.constraints, self._environment)

    def check_samples(self, samples: Sequence[Feed]) -> None:
        """An accuracy goal needs real samples, unless a plan for it is at hand."""
        options, count = self.constraints.options, record.count_different(samples)
        if options.accuracy is None or options.profile or count >= policy.LEAST_SAMPLES:
            return
        if options.plan is not None:
            return saved.check_goal(options.plan, options.accuracy, self.source)
        known = self.recall.recorded(Workload.without_inputs())
        if samples or not (known.winners or known.has_fixed_plans):
            given = f"{count or 'no'} different one{' was' if count == 1 else 's were'} given"
            raise DataError(
                f"accuracy needs at least {policy.LEAST_SAMPLES} real samples, and better 64, to "
                f"calibrate and judge on; {given}. Pass samples=, or a plan= that was tuned with them."
            )

    def for_steps(self, model: Model) -> Tuner:
        """A tuner for the form of the model that streams run."""
        tuner = copy.copy(self)
        tuner.source, tuner._samples = model, ()
        if model.outputs != self.source.outputs or model.by_name.keys() != self.source.by_name.keys():
            tuner.general = fold(model)
        return tuner

    def for_phase(self, name: str, handover: dict[str, Home]) -> Tuner:
        """A tuner for one kind of step. The arguments are as in `Phase`."""
        tuner, phase = copy.copy(self), Phase(name, self._executables, handover)
        tuner.constraints = dataclasses.replace(self.constraints, counterexamples=[], phase=phase)
        return tuner

    # Plans

    def tune(
        self, workload: Workload, budget: Budget, in_use: TrustedPlan | None = None, *, stepwise: bool = True
    ) -> Events:
        """The steps towards the best plan, and each better plan as it is found. The last one is the best.

        `in_use` serves the workload meanwhile. Without `stepwise`, only the best plan is given and cached.
        """
        self._samples = self._samples or (() if workload.avoid else workload.samples)
        return budget.metered(self._tune(workload, budget, in_use, stepwise))

    def plan(self, workload: Workload, budget: Budget, in_use: TrustedPlan | None = None) -> TrustedPlan:
        """`tune`, with every step taken now."""
        *_, winners = self.tune(workload, budget, in_use, stepwise=False)
        assert isinstance(winners, Winners)
        if winners.report.origin is not Origin.TINY and not winners.report.cached:
            return_memory(self.source)
        return winners.plans[0]

    def first_plan(self, workload: Workload) -> TrustedPlan:
        """The best plan that takes no timing: the cached one, the caller's placement or the reference."""
        if not self.constraints.may_measure:
            return self.plan(workload, Budget(0))
        return self.known_plan(workload) or self.plan(dataclasses.replace(workload, untuned=True), Budget(0))

    def known_plan(self, workload: Workload) -> TrustedPlan | None:
        """A plan that needs no check, and so no inputs: the cached one, else the model on the reference."""
        key = self.recall.key(workload)
        earlier = record.read(self.constraints.store, key)
        if (
            earlier.has_own_plan
            and earlier.budget != 0
            and (winners := self.recall.revive(workload, key, earlier))
        ):
            if not earlier.is_finished(self.constraints.options.budget) and winners.report.origin.is_final:
                winners.report.origin = Origin.BEST_SO_FAR
            return winners.plans[0]
        return None if workload.fixed or workload.avoid else self._as_loaded(workload)

    def accepts(self, feed: Feed, outputs: Feed) -> bool:
        """Whether these outputs are near enough to the reference's for this request."""
        from trivium.tuner.verify.reference import Reference

        constraints, names = self.constraints, self.source.outputs
        reference = Reference(constraints.inventory, constraints.compiler(), constraints.settings)
        (expected,) = reference.evaluate(needed_for(self.source, names), [feed])
        return (
            Goal(constraints.tolerance)
            .judge(max(accuracy.error(outputs[n], expected[n]) for n in names))
            .passes
        )

    def sharing_reference(self, workload: Workload) -> Workload:
        """The same workload, whose copies all check their plans against one run of the reference."""
        from trivium.tuner.verify.verifier import verifier_for

        verifier = verifier_for(self.constraints, self.source, workload.feeds, self.constraints.compiler())
        return dataclasses.replace(workload, verifier=verifier)

    def replacement(self, wrong: TrustedPlan, feed: Feed, avoid: frozenset[str]) -> TrustedPlan:
        """A first plan that is right on this request too, which joins the samples of all later plans."""
        counterexamples = self.constraints.counterexamples
        counterexamples[:] = [*counterexamples, feed][-policy.MOST_COUNTEREXAMPLES :]
        workload = Workload([feed, *self._samples], wrong.specialised.fixed, untuned=True, avoid=avoid)
        plan = self.plan(workload, Budget(0))
        if groups_of(plan.plan) != groups_of(wrong.plan):
            return plan
        # The fault did not show again, so it cannot be pinned on a region.
        suspects = {device.id for device in devices_of(wrong.plan) if device.role == "engine"}
        return self.plan(dataclasses.replace(workload, avoid=avoid | suspects), Budget(0))

    def recompiled(self, trusted: TrustedPlan) -> TrustedPlan:
        # Not with the phase's compiler, which would give the same executables again.
        program = Compiler(self.constraints.store).program(trusted.specialised, trusted.plan)
        return dataclasses.replace(trusted, program=program)

    def provisional(self) -> PlanReport:
        """The saved plan, or what estimates alone would choose at guessed sizes. It is never run."""
        from trivium.tuner.planner import Planner

        if (given := self.constraints.options.plan) is not None:
            values = None if given.shapes is None else given.values
            return self.recall.describe_saved(given, self.specialise(given.shapes or {}, values), ())
        reference = self.constraints.inventory.reference
        try:
            planner = Planner(self.constraints, self.specialise({}, None))
            specialised, plan = planner.cheapest(reference)
        except UnsupportedError as error:
            logger.debug("there is no plan for open shapes: %s", error)
            planner = Planner(self.constraints, self.specialise(guess_shapes(self.source), {}))
            specialised, plan = planner.cheapest(reference)
        return PlanReport(specialised, plan, planner.report(specialised, Origin.PROVISIONAL))

    # What can be told without a plan

    def gains_from_fixing(self, workload: Workload) -> bool:
        specialised = self.specialise_for(workload)
        return not self.constraints.gains_nothing(specialised) and self.is_worth_fixing(specialised)

    def is_worth_fixing(self, specialised: SpecialisedModel) -> bool:
        """Where shapes depend on data, fixed inputs help only a device that takes no open shapes."""
        model = specialised.model
        static = all(model.types[name].is_static for name in model.producers)
        return static or any(not device.takes_open_shapes for device in self.constraints.inventory.allowed)

    def runs_on_reference(self, specialised: SpecialisedModel) -> bool:
        """Whether the reference alone may and can run it all, which takes no other engine to find out."""
        reference = self.constraints.inventory.reference
        return self.constraints.starts_on_reference and Support([reference] if reference else []).covers(
            specialised
        )

    @property
    def compile_seconds(self) -> float:
        return self.general.weight_bytes / policy.COMPILE_BYTES_A_SECOND

    @property
    def opening_seconds(self) -> float:
        """About what a search takes until its first candidate is decided. Less time would be wasted."""
        engines = 0.0 if self.constraints.inventory.is_discovered else policy.START_SECONDS
        return engines + 3 * self.compile_seconds

    # Details

    def _tune(self, workload: Workload, budget: Budget, in_use: TrustedPlan | None, stepwise: bool) -> Events:
        given = self.constraints.options.plan
        if (
            given is not None
            and self.recall.fits_saved_plan(workload)
            and not self.constraints.counterexamples
        ):
            plan = self.recall.load_saved(given, workload)
            yield Winners((plan,), plan.tuning)
            return
        store, key = self.constraints.store, self.recall.key(workload, in_use)
        earlier = record.read(store, key)
        rival = in_use if in_use is not None and workload.is_rivalled_by(in_use.specialised) else None
        wanted = min(budget.seconds, self.constraints.options.budget)
        good_enough = earlier.is_finished(wanted) or (wanted == 0 and earlier.checkpoint is not None)
        # A search that cannot calibrate must not take the place of one that could.
        good_enough |= earlier.has_own_plan and self.constraints.lacks_samples(workload)
        if good_enough and not workload.untuned:
            yield Step("loading the cached plan", self.compile_seconds * earlier.has_own_plan)
            if winners := self.recall.revive(workload, key, earlier, rival):
                yield winners
                return
        if workload.traffic and wanted == 0:
            return
        yield Step("asking each device what it runs", self.opening_seconds)
        if rival is not None and not workload.traffic and not self.gains_from_fixing(workload):
            # Finding that out took a fold and every engine's import, which the next process is spared.
            record.update(store, key, winners=[Winner(None)], report=rival.tuning, budget=sys.float_info.max)
            yield Winners((rival,), rival.tuning)
            return
        from trivium.tuner.tuning import Tuning

        if key is not None and workload.fixed and self.is_open and not workload.traffic:
            record.update(store, self.recall.key(Workload.without_inputs()), has_fixed_plans=True)
        specialised = self.specialise_for(workload)
        if workload.traffic and rival is not None and rival.specialised.sizes and not specialised.fixed:
            # At these sizes, the costs are known from tuning for latency.
            specialised = self.specialise(rival.specialised.sizes, None)
        restore = partial(self.recall.restore, workload, specialised.sizes)
        tuning = Tuning(self.constraints, workload, specialised, budget, in_use, key=key, restore=restore)
        yield from tuning.events(stepwise=stepwise)

    def _as_loaded(self, workload: Workload) -> TrustedPlan | None:
        """The model as it was loaded, on the reference. Nothing could check it but itself."""
        specialised = self.specialise_for(workload).unfolded()
        reference = self.constraints.inventory.reference
        if reference is None or not specialised.model.operations or not self.constraints.starts_on_reference:
            return None
        if self.constraints.inventory.leading is not None:
            return None
        # Asking for support would load each kind of operation, which the compile is about to do anyway.
        if registry.provider(reference.provider).known_faults(reference, specialised.model):
            return None
        plan = unpriced(
            specialised, [(reference, self.constraints.settings, tuple(specialised.model.by_name))]
        )
        try:
            program = self.constraints.compiler().program(specialised, plan)
        except CompileFailure as failure:
            logger.info("the reference does not take the model whole: %s", failure)
            return None
        origin = Origin.TINY if not self.is_open and self.constraints.is_tiny(specialised) else Origin.UNTUNED
        verification = "it runs on the reference itself"
        tuning = TuningReport(origin=origin, tolerance=self.constraints.tolerance, verification=verification)
        tuning.accuracy = self.constraints.goal and self.constraints.goal.spec
        return TrustedPlan(specialised, program, tuning)
