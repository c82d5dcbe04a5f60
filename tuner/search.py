"""The tuning loop: propose, compile, verify, time, accept. It yields before each step, so it can wait."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from trivium.graph.errors import DeviceError
from trivium.partitioner.plan import Plan
from trivium.profiles.machine import free_memory
from trivium.providers.interface import Device
from trivium.runtime.compiler import CompileFailure, Compiler
from trivium.runtime.frame import StepFailure, StepRefusal
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import acceptance, policy
from trivium.tuner.acceptance import Score
from trivium.tuner.budget import Budget, Step, Steps
from trivium.tuner.candidate import Candidate, Priority, plan_key
from trivium.tuner.footprint import largest_bytes
from trivium.tuner.objectives import Objective
from trivium.tuner.planner import Planner
from trivium.tuner.reasons import Outcome
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import UnfitSamples
from trivium.tuner.timing import Timing, paired
from trivium.tuner.verify.faults import SEARCH_SECONDS, uncompilable
from trivium.tuner.verify.verdict import Goal, Verdict
from trivium.tuner.verify.verifier import Verifier

logger = logging.getLogger(__name__)

Proposals = Iterator[Candidate | Step]
"""Candidates, each of which has been tried by the time its proposer is resumed, and the proposer's steps."""
Proposer = Callable[["Search"], Proposals]

_REJECTIONS = {
    Verdict.WRONG: Outcome.WRONG,
    Verdict.INEXACT: Outcome.INEXACT,
    Verdict.TOO_CLOSE: Outcome.TOO_CLOSE,
}
_USUAL_FINAL, _FINAL_CALLS = 6.0, 32
"""A final is expected to take these seconds, or so many calls."""
_LEAST_FINAL_ROUNDS = 7


class Search:
    """One run of the loop. Its proposers read it to decide what to offer next."""

    def __init__(
        self,
        planner: Planner,
        verifier: Verifier,
        compiler: Compiler,
        goal: Goal,
        budget: Budget,
        objective: Objective | None,
        in_use: TrustedPlan | None = None,
    ) -> None:
        """Without an `objective`, nothing is timed. `in_use` is the plan that serves the workload now."""
        self.planner, self.verifier, self.compiler = planner, verifier, compiler
        self.support, self.costs = planner.support, planner.costs
        self.goal, self.budget, self.objective, self.in_use = goal, budget, objective, in_use
        self.candidates: list[Candidate] = []
        """All that were proposed, in order."""
        self.finalists: list[Candidate] = []
        """Those that could still win. The first is the best so far."""
        self.exhausted: list[str] = []
        """The names of the proposers that have nothing more to offer."""
        self.notes: list[str] = []
        self.disturbed = False
        """Whether a device was lost meanwhile, so that the result should not be remembered."""
        self.tried: dict[Hashable, Candidate] = {}
        """The candidates that were not skipped, by their keys."""
        self._compile_seconds: dict[Device, float] = {}

    # The loop

    def run(self, start: Proposer, proposers: Mapping[str, Proposer]) -> Steps[None]:
        """`start` gives a plan that is sure to work. It is asked again if a lost device leaves none."""
        yield from self._ensure_a_plan(start)
        for name, proposer in proposers.items():
            if name in self.exhausted:
                continue
            try:
                yield from self._follow(proposer)
            except (CompileFailure, DeviceError) as error:
                self.notes.append(f"Part of the search was given up: {error}")
                self.disturbed |= isinstance(error, DeviceError)
            self.exhausted.append(name)
            yield from self._ensure_a_plan(start)
        yield from self._final()
        yield from self._ensure_a_plan(start)

    def _ensure_a_plan(self, start: Proposer) -> Steps[None]:
        if not self.finalists:
            yield from self._follow(start)
        if not self.finalists:
            raise DeviceError(f"no plan is left to run: {self.candidates[-1].trial.detail}")

    def _follow(self, proposer: Proposer) -> Steps[None]:
        for proposal in proposer(self):
            if isinstance(proposal, Step):
                self._free()
                yield proposal
            elif proposal.priority is not Priority.REQUIRED and proposal.key in self.tried:
                proposal.trial = self.tried[proposal.key].trial
            elif obstacle := self.obstacle(proposal.specialised, proposal.devices, proposal.priority):
                self.skip(proposal, *obstacle)
            else:
                yield from self._try(proposal)

    def _try(self, candidate: Candidate) -> Steps[None]:
        self.enter(candidate)
        self._free(candidate.members)
        try:
            yield from self.compile(candidate)
            verdict = yield from self._verify(candidate)
            timings: dict[Candidate, Timing] = {}
            if verdict.passes or (candidate.timed_if_wrong and not candidate.difference.failure):
                timings = yield from self._time(candidate)
            if not verdict.passes:
                candidate.conclude(_REJECTIONS[verdict], candidate.difference)
            elif candidate.may_win:
                self._accept(candidate, timings)
        except CompileFailure as failure:
            yield from self._compile_failed(candidate, failure)
        except (StepFailure, StepRefusal) as failure:
            self.run_failed(candidate, failure)

    def compile(self, candidate: Candidate) -> Steps[None]:
        for member in candidate.members:
            in_use = self.in_use
            if in_use is not None and member.key == (plan_key(in_use.specialised, in_use.plan),):
                member.program = in_use.program
            if member.program is not None:
                continue
            if not member.verified and not self.verifier.is_prepared:
                # The reference's memory is free again before the candidate takes its own.
                yield Step("running the reference", self.compile_seconds(member.specialised, ()))
                self.verifier.prepare()
            yield Step(f"compiling {member.label}", self.compile_seconds(member.specialised, member.devices))
            start, subgraphs = time.monotonic(), member.plan.subgraphs
            effort = (
                self.spare / (4 if self.finalists else 2) if self.objective else self.budget.remaining / 2
            )
            member.program = self.compiler.program(member.specialised, member.plan, effort)
            # An accelerator's first compile includes a trial and its own tuning, which are not repeated.
            if len(subgraphs) == 1 and subgraphs[0].device.kind == "cpu":
                self._compile_seconds[subgraphs[0].device] = time.monotonic() - start

    def _verify(self, candidate: Candidate) -> Steps[Verdict]:
        if candidate.verified:
            return Verdict.SOUND
        for member in (each for each in candidate.members if not each.verified):
            yield Step(f"checking {member.label}", len(self.verifier.feeds) * self._call_seconds)
            self._check(member)
        if candidate.replicas:
            candidate.difference = max(
                (each.difference for each in candidate.replicas),
                key=lambda d: (not self.goal.weigh(d).passes, d.error),
            )
            candidate.trial.by_goal = any(each.trial.by_goal for each in candidate.replicas)
            candidate.trial.error = max(each.trial.error or 0.0 for each in candidate.replicas)
        candidate.lossy |= self._adds_half_precision(candidate)
        verdict = (candidate.goal or self.goal).weigh(candidate.difference, lossy=candidate.lossy)
        candidate.verified = verdict.passes
        return verdict

    def _time(self, candidate: Candidate) -> Steps[dict[Candidate, Timing]]:
        """A few rounds against the best so far, which put all times on one scale whatever the load."""
        if self.objective is None:
            return {}
        contenders = [candidate, *self.finalists[:1]]
        seconds = min(max(policy.SHORT_SECONDS, 5 * self._call_seconds), self.budget.whole.remaining / 8)
        turns = [self.objective.turn(each) for each in contenders]
        mine, *other = yield from paired(
            turns, seconds, f"timing {candidate.label}", most_rounds=policy.SHORT_ROUNDS
        )
        candidate.trial.measured = mine.against(other[0]).ratio * self.best.seconds if other else mine.median
        candidate.trial.spread = mine.spread
        yield from self.objective.learn(candidate)
        return dict(zip(contenders, (mine, *other), strict=True))

    def _accept(self, candidate: Candidate, timings: Mapping[Candidate, Timing]) -> None:
        """Make it the best if it wins, and keep those that could still win."""
        contenders = [*self.finalists, candidate]
        scores = {each: self._score(each) for each in contenders}
        best = acceptance.choose(scores, timings) if len(timings) > 1 else candidate
        # Each finalist holds the weights, and some engines hold them twice.
        weights = candidate.specialised.model.weight_bytes
        room = free_memory() // max(1, 8 * weights) if len(contenders) > 2 else 2
        seconds = {each: each.seconds for each in contenders}
        most = policy.MOST_FINALISTS if self.verifier.panel is None else policy.MOST_FINALISTS_FOR_GOAL
        kept = acceptance.shortlist(scores, seconds, best, min(most, max(2, room)))
        self._crown(best, contenders)
        self.finalists = list(dict.fromkeys([best, *kept]))

    def _final(self) -> Steps[None]:
        """Time the finalists together, for as long as that tells them apart."""
        self._free()
        if self.objective is None or len(self.finalists) < 2:
            return
        budget, call = self.budget, self._call_seconds
        left = (
            budget.whole.remaining - self.best.specialised.model.weight_bytes / policy.STORED_BYTES_A_SECOND
        )
        unloaded = (each for each in self.finalists if not each.is_loaded)
        left = max(0.0, left - sum(self.compile_seconds(each.specialised, each.devices) for each in unloaded))
        seconds = min(0.9 * max(min(budget.remaining, left), left / 4), policy.FINAL_SECONDS)
        # A few rounds among the best tell more than one round among all.
        del self.finalists[max(3, int(seconds / (_LEAST_FINAL_ROUNDS * call))) :]
        if seconds < 2 * len(self.finalists) * call:
            return
        for candidate in self.finalists[1:]:
            yield from self._reload(candidate)
        try:
            turns = [self.objective.turn(each) for each in self.finalists]
            rounds = yield from paired(
                turns, seconds, f"timing {len(turns)} finalists", most_rounds=policy.FINAL_ROUNDS
            )
            timings = dict(zip(self.finalists, rounds, strict=True))
            self._rescale(timings)
            winner = acceptance.choose({each: self._score(each) for each in timings}, timings)
            self._crown(winner, self.finalists)
            for each in dict.fromkeys((*(c for c in timings if len(c.plan.subgraphs) == 1), winner)):
                yield from self.objective.learn(each)
            self.finalists = [winner]
        except StepFailure as failure:
            if not failure.devices:
                raise
            self._lose(failure.devices, str(failure))
            yield from self._final()

    # What proposers may ask

    @property
    def best(self) -> Candidate:
        return self.finalists[0]

    @property
    def fastest(self) -> float:
        """The least time of any finalist. The best may take a little longer, for being simpler."""
        return min(each.seconds for each in self.finalists)

    @property
    def base(self) -> Candidate | None:
        """The fastest finalist that can be varied."""
        own = (each for each in self.finalists if not each.is_in_use)
        return min(own, key=lambda each: each.seconds, default=None)

    @property
    def spare(self) -> float:
        """Seconds left for new candidates."""
        final = max(_USUAL_FINAL, _FINAL_CALLS * self._call_seconds)
        return max(0.0, self.budget.remaining - min(policy.FINAL_SHARE * self.budget.length, final))

    @property
    def patience(self) -> float:
        """Seconds for finding a fault: what is spare, or what it takes while there is no plan at all."""
        return self.spare / 2 if self.finalists else max(self.spare / 2, SEARCH_SECONDS)

    def is_new(self, specialised: SpecialisedModel, plan: Plan) -> bool:
        return (plan_key(specialised, plan),) not in self.tried

    def compile_seconds(self, specialised: SpecialisedModel, devices: Iterable[Device]) -> float:
        guess = specialised.model.weight_bytes / policy.COMPILE_BYTES_A_SECOND
        return max((self._compile_seconds.get(device, guess) for device in devices), default=guess)

    def obstacle(
        self, specialised: SpecialisedModel, devices: Iterable[Device], priority: Priority = Priority.SPARE
    ) -> tuple[Outcome, str] | None:
        """Why a candidate on these devices cannot be tried now, if that is so."""
        devices, essential = set(devices), priority is Priority.ESSENTIAL
        if lost := next((device for device in devices if device.id in self.support.lost), None):
            return Outcome.DEVICE_LOST, lost.label
        if priority is Priority.REQUIRED:
            return None
        if (self.budget.whole.remaining if essential else self.spare) == 0:
            return Outcome.BUDGET_SPENT, ""
        needed = sum(self._compile_seconds.get(device, 0.0) for device in devices)
        if not essential and self.budget.whole.remaining < 1.5 * needed + 8 * self._call_seconds:
            return Outcome.BUDGET_TOO_SMALL, ""
        if free_memory() < 4 * (specialised.model.weight_bytes + largest_bytes(specialised.sized)):
            return Outcome.NO_MEMORY, ""
        return None

    def skip(self, candidate: Candidate, outcome: Outcome, detail: str = "") -> None:
        """List a candidate in the report without trying it."""
        candidate.conclude(outcome, detail)
        self.candidates.append(candidate)

    def enter(self, candidate: Candidate) -> None:
        """List a candidate as tried, so that the same plan is not tried again."""
        if candidate.trial.outcome is Outcome.UNFINISHED and self.costs.is_timed(candidate.plan):
            candidate.trial.predicted = None if candidate.is_in_use else candidate.plan.predicted
        self.candidates.append(candidate)
        self.tried[candidate.key] = candidate

    def run_failed(self, candidate: Candidate, failure: StepFailure | StepRefusal) -> None:
        candidate.conclude(Outcome.FAILED, failure)
        if isinstance(failure, StepFailure):
            if not failure.devices:
                raise failure
            self._lose(failure.devices, str(failure))

    # Details

    @property
    def _call_seconds(self) -> float:
        return self.fastest if self.finalists and self.objective else 0.0

    def _score(self, candidate: Candidate) -> Score:
        marginal = Goal(self.goal.tolerance).judge(candidate.trial.error or 0.0) is not Verdict.SOUND
        return Score(
            marginal and not candidate.trial.by_goal, candidate.complexity, candidate.trial.subgraphs
        )

    def _crown(self, winner: Candidate, contenders: Sequence[Candidate]) -> None:
        for each in contenders:
            if each.seconds >= winner.seconds:
                each.conclude(Outcome.WON if each is winner else Outcome.SLOWER)
            elif self._score(each).marginal and not self._score(winner).marginal:
                each.conclude(Outcome.TOO_LITTLE_FASTER)
            else:
                each.conclude(Outcome.TIED)

    def _check(self, candidate: Candidate) -> None:
        verifier, specialised = self.verifier, candidate.specialised
        assert candidate.program is not None
        has_choice = any(len(each) > 1 for each in self.support.choices(specialised).possible.values())
        difference = candidate.difference = verifier.check(specialised, candidate.program, probe=has_choice)
        candidate.trial.error = difference.error if math.isfinite(difference.error) else None
        candidate.trial.overall = difference.overall and min(difference.overall, policy.UNRELATED)
        candidate.trial.score, candidate.trial.by_goal = difference.score, difference.miss is not None
        near_miss = verifier.tolerance < difference.error < policy.NEAR_MISS * verifier.tolerance
        if near_miss and verifier.made_up and not (has_choice or self.finalists):
            # Noise can be far worse conditioned than real data, and there is no other plan to turn to.
            raise UnfitSamples(f"on them, {difference}")

    def _adds_half_precision(self, candidate: Candidate) -> bool:
        """Whether a loose tolerance lets in a 16-bit device that the caller did not ask for by name."""
        if self.planner.constraints.options.tolerance is None or candidate.priority is Priority.REQUIRED:
            return False
        return any(device.precisions[0] != "f32" for device in candidate.devices - self.candidates[0].devices)

    def _rescale(self, timings: Mapping[Candidate, Timing]) -> None:
        """Take the final's times. Earlier ones follow the machine's change of speed, to keep one scale."""
        longest = max(timings, key=lambda each: len(timings[each].rounds))
        drift = timings[longest].median / longest.seconds
        self.costs.rescale(drift)
        for trial in (each.trial for each in self.candidates):
            trial.measured = trial.measured and trial.measured * drift
            trial.predicted = trial.predicted and trial.predicted * drift
        for candidate, timing in timings.items():
            candidate.trial.measured = timings[longest].median * timing.against(timings[longest]).ratio
            candidate.trial.spread = timing.spread

    def _reload(self, finalist: Candidate) -> Steps[None]:
        try:
            yield from self.compile(finalist)
        except CompileFailure as failure:
            finalist.conclude(Outcome.UNCOMPILABLE, failure.reason)
            self.finalists.remove(finalist)

    def _free(self, wanted: Sequence[Candidate] = ()) -> None:
        # Under an accuracy goal the samples need the room, so a runner-up is compiled again for the final.
        loaded = self.finalists if self.verifier.panel is None else self.finalists[:1]
        needed = {*wanted, *(member for each in loaded for member in each.members)}
        for candidate in self.candidates:
            if candidate not in needed and not candidate.is_in_use:
                candidate.program = None

    def _compile_failed(self, candidate: Candidate, failure: CompileFailure) -> Steps[None]:
        """A device is barred from what it cannot compile, unless unusual settings may be at fault."""
        device, usual = failure.subgraph.device, failure.subgraph.settings == self.costs.settings
        if failure.lost and not usual and device.kind == "cpu":
            # A CPU is lost only for want of memory, which says nothing against the plans that fit.
            self.disturbed = True
        elif failure.lost:
            self._lose([device.id], failure.reason)
        elif usual:
            seconds = self.compile_seconds(candidate.specialised, [device])
            yield Step(f"finding what {device.label} cannot compile", 2 * seconds)
            for operations, reason in uncompilable(
                self.compiler, candidate.specialised, failure, self.patience
            ):
                self.support.bar(device, operations, reason)
        candidate.conclude(Outcome.UNCOMPILABLE, failure.reason)

    def _lose(self, device_ids: Iterable[str], reason: str) -> None:
        self.disturbed = True
        for device in (self.costs.devices[each] for each in device_ids):
            logger.warning("%s failed while tuning, and is left out: %s", device.label, reason)
            self.support.lose(device, reason)
            for each in self.finalists:
                if device in each.devices:
                    each.conclude(Outcome.FAILED, reason)
        self.finalists = [each for each in self.finalists if each.is_usable]
        while self.finalists and not self.best.is_loaded:
            self.budget.spend(self._reload(self.best))
        if self.finalists:
            self._crown(self.best, self.finalists)
