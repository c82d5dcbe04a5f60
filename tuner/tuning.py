"""One search from its set-up to its record, with word of each better plan as it is found."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import math
import sys
import time

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.profiles.profile import ModelProfile, Profile
from trivium.providers.interface import Device
from trivium.runtime.forks import exiting
from trivium.runtime.plans import groups_of
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import candidates, checkpoint, policy, record
from trivium.tuner.budget import Budget, Steps
from trivium.tuner.candidate import Candidate
from trivium.tuner.candidates import baseline, inexact
from trivium.tuner.checkpoint import Restore
from trivium.tuner.footprint import check_capacity
from trivium.tuner.objectives import Latency, Objective, Throughput
from trivium.tuner.planner import Planner, profile_origin
from trivium.tuner.reasons import Caution, Origin, Outcome
from trivium.tuner.record import Record, Winner
from trivium.tuner.report import Events, TrustedPlan, TuningReport, Winners
from trivium.tuner.search import Search
from trivium.tuner.timing import OutsideLoad
from trivium.tuner.verify.verdict import Goal
from trivium.tuner.verify.verifier import verifier_for
from trivium.tuner.workload import Constraints, Workload

logger = logging.getLogger(__name__)


class Tuning:
    def __init__(
        self,
        constraints: Constraints,
        workload: Workload,
        specialised: SpecialisedModel,
        budget: Budget,
        in_use: TrustedPlan | None = None,
        *,
        key: str | None = None,
        restore: Restore | None = None,
        thorough: bool = False,
    ) -> None:
        """`in_use` serves the workload meanwhile.

        `key` is that of the record, if there is to be one, and `restore` makes a plan from its text there.
        """
        check_capacity(specialised.sized)
        self._constraints, self._workload, self._in_use, self._key = constraints, workload, in_use, key
        self._earlier = self._resumable(record.read(constraints.store, key)) if budget.seconds else None
        self._restore = restore
        self._outside: OutsideLoad | None = None
        homes, known = workload.homes, self._known_costs(specialised)
        everywhere = thorough or bool(workload.traffic)
        planner = Planner(constraints, specialised, homes, workload.avoid, known=known, thorough=everywhere)
        compiler = constraints.compiler(homes)
        verifier = workload.verifier or verifier_for(
            constraints, specialised.source, workload.feeds, compiler
        )
        verifier.made_up = workload.made_up
        # One quantisation step is about 1e-2, and no number of samples shows that none will ever flip.
        exact = verifier.quantises and constraints.tolerance < policy.HALF_TOLERANCE and not constraints.goal
        goal = Goal(constraints.tolerance, exact and constraints.starts_on_reference and not homes)
        self.search = Search(
            planner, verifier, compiler, goal, budget, self._objective(planner, budget), in_use
        )

    def events(self, *, stepwise: bool = False) -> Events:
        """The search's steps and then its winners.

        With `stepwise`, each better plan is passed on at once, and the progress is kept in the cache.
        """
        search, best, progress = self.search, None, None
        for step in self._steps():
            earlier, progress = progress, (len(checkpoint.concluded(search)), len(search.exhausted))
            if stepwise and search.finalists and search.objective is not None and progress != earlier:
                winners = self._winners(Origin.BEST_SO_FAR)
                self._remember(winners)
                if search.best is not best:
                    best = search.best
                    yield winners
                del winners
            yield step
        winners = self._winners(self._origin())
        self._remember(winners)
        yield winners

    def _steps(self) -> Steps[None]:
        search, earlier, restore = self.search, self._earlier, self._restore
        if earlier and earlier.checkpoint and earlier.report and restore:
            try:
                yield from checkpoint.resume(search, earlier.checkpoint, earlier.report, restore)
            except (DataError, DeviceError, UnsupportedError) as error:
                logger.info("the earlier progress no longer serves, so tuning starts again: %s", error)
        start, proposers = functools.partial(baseline.baseline, anchor=self._anchor()), {}
        if search.objective is not None:
            self._outside = OutsideLoad()
            if self._workload.traffic:
                start, proposers = baseline.plan_in_use, candidates.for_throughput()
            else:
                proposers = candidates.for_latency(search.planner)
                if self._has_rival:
                    start = functools.partial(baseline.open_shapes_first, anchor=self._anchor())
        yield from search.run(start, proposers)

    @property
    def _has_rival(self) -> bool:
        """Whether the plan in use stays loaded whatever wins, and so is a candidate too."""
        return self._in_use is not None and self._workload.is_rivalled_by(self._in_use.specialised)

    def _objective(self, planner: Planner, budget: Budget) -> Objective | None:
        workload = self._workload
        if budget.seconds == 0 or self._constraints.options.profile is not None or planner.is_tiny:
            return None
        if workload.traffic:
            return Throughput(workload.traffic, mixed=not workload.fixed)
        return Latency(workload.feeds[0], planner.costs)

    def _anchor(self) -> Device | None:
        """The reference, which is sure to be right, unless the caller, estimates or a profile decide."""
        search, constraints = self.search, self._constraints
        stays = search.planner.is_tiny and constraints.options.profile is None and not self._workload.homes
        leading = constraints.inventory.leading if self._workload.untuned else None
        if leading in search.support.devices and not (search.goal.exact or stays):
            return leading
        anchored = search.objective is not None or search.goal.exact or stays or self._workload.untuned
        reference = constraints.inventory.reference if anchored else None
        return reference if reference in search.support.devices else None

    def _origin(self) -> Origin:
        if self.search.objective is not None:
            return Origin.MEASURED
        if (profile := self._constraints.options.profile) is not None:
            return profile_origin(profile)
        if self.search.planner.is_tiny:
            return Origin.TINY
        return Origin.UNTUNED if self._workload.untuned else Origin.ESTIMATED

    def _resumable(self, earlier: Record) -> Record | None:
        """Unless the caller has since chosen other samples, which its candidates were not checked on."""
        workload = self._workload
        if earlier.checkpoint is None or (
            workload.chosen and earlier.samples != record.digest(workload.samples)
        ):
            return None
        if not self._has_rival:
            earlier.checkpoint = checkpoint.without_plan_in_use(earlier.checkpoint)
        return earlier if earlier.checkpoint.finalists else None

    def _known_costs(self, specialised: SpecialisedModel) -> ModelProfile | None:
        """What an earlier process found or, for throughput, what tuning for latency did."""
        if self._earlier is not None and self._earlier.report is not None:
            return Profile.loads(self._earlier.report.profile).models[0]
        in_use = self._in_use
        if not self._workload.traffic or in_use is None or not in_use.tuning.profile:
            return None
        same = (in_use.specialised.fixed, in_use.specialised.sizes) == (specialised.fixed, specialised.sizes)
        return in_use.report.profile.models[0] if same else None

    def _winners(self, origin: Origin) -> Winners:
        search, best = self.search, self.search.best
        own = search.planner.specialised if best.is_in_use or self._workload.traffic else best.specialised
        report = search.planner.report(own, origin)
        report.trials = [copy.copy(each.trial) for each in search.candidates]
        report.measured, report.cuts = best.trial.measured, best.cuts
        report.cautions = search.support.caution(best.specialised, best.plan)
        report.notes += [*search.notes, *report.cautions.values()]
        report.seconds = search.budget.spent
        if origin is Origin.MEASURED and self._is_unsure:
            report.notes.append("Other programs kept the CPU busy during tuning, so the timings are unsure.")
        if best.trial.by_goal:
            search.verifier.describe_goal(report, best.specialised, best.trial)
        elif best.trial.error is None:
            report.verification = "it runs on the reference itself"
        else:
            search.verifier.describe(report, best.specialised, best.trial.error, best.trial.overall)
        if origin is Origin.MEASURED and (caution := inexact.cost_of_exactness(search)):
            report.cautions = {**report.cautions, Caution.EXACTNESS_COSTS: caution}
            report.notes.append(caution)
        if origin.is_final and self._constraints.goal and not best.trial.by_goal:
            report.notes.append(_why_exact(search))
        return Winners(tuple(self._trusted(each, report) for each in best.members), report)

    def _trusted(self, candidate: Candidate, report: TuningReport) -> TrustedPlan:
        program, in_use = candidate.program, self._in_use
        assert program is not None
        if self._workload.traffic:
            assert in_use is not None
            return TrustedPlan(candidate.specialised, program, in_use.tuning, candidate.seconds)
        if candidate.is_in_use:
            assert in_use is not None
            note = "For some shapes, plans of their own were timed against this one, and were no faster."
            if report.origin.is_final and note not in in_use.tuning.notes:
                in_use.tuning.notes.append(note)
            return in_use
        # The plan carries the best predictions now to be had.
        priced = self.search.costs.price(candidate.specialised, groups_of(candidate.plan))
        program.plan = candidate.plan = dataclasses.replace(priced, overlap=candidate.plan.overlap)
        return TrustedPlan(candidate.specialised, program, report)

    @property
    def _is_unsure(self) -> bool:
        return self._outside is not None and self._outside.is_heavy()

    def _expiry(self, origin: Origin) -> float | None:
        """A record lapses with the passing faults that it was made around, and with unsure timings."""
        inherited = self._earlier.expires if self._earlier else None
        unsure = time.time() + policy.UNSURE_LIFETIME if origin.is_final and self._is_unsure else None
        earliest = min(self.search.compiler.retry_at, inherited or math.inf, unsure or math.inf)
        return earliest if earliest < math.inf else None

    def _remember(self, winners: Winners) -> None:
        search, origin = self.search, winners.report.origin
        if self._key is None or search.disturbed or search.support.lost or exiting.is_set():
            return
        budget = min(self._constraints.options.budget, sys.float_info.max) if search.budget.seconds else 0.0
        if self._constraints.lacks_samples(self._workload):
            budget = min(budget, sys.float_info.min)  # A caller who has samples is to search again.
        members = search.best.members
        record.update(
            self._constraints.store,
            self._key,
            winners=[
                Winner(checkpoint.plan_text(search, c), p.pace)
                for c, p in zip(members, winners.plans, strict=True)
            ],
            report=winners.report,
            sizes=dict(search.planner.specialised.sizes),
            samples=record.digest(self._workload.samples),
            budget=budget if origin.is_final else None,
            checkpoint=checkpoint.take(search) if origin is Origin.BEST_SO_FAR else None,
            expires=self._expiry(origin),
        )
        for each in members if origin is not Origin.BEST_SO_FAR else ():
            if not each.is_in_use and each.program is not None:
                search.compiler.remember(each.program)


def _why_exact(search: Search) -> str:
    tried = [each.trial for each in search.candidates if each.trial.by_goal]
    if not tried:
        cause = "no plan with fewer bits could be tried"
    elif all(each.outcome is Outcome.WRONG for each in tried):
        cause = "no plan with fewer bits meets the accuracy goal"
    else:
        cause = "no plan with fewer bits that meets the accuracy goal is faster"
    return f"This is the exact plan, because {cause}."
