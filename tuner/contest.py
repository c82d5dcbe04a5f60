"""Builds, checks and times candidate plans, and keeps the few that could still win."""

from __future__ import annotations

import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

from trivium.graph.operators import is_random
from trivium.partitioner.plan import Plan, Subgraph
from trivium.profiles.machine import free_memory
from trivium.providers.interface import Device
from trivium.scheduler.frame import StepFailure
from trivium.scheduler.program import Program
from trivium.tuner.accuracy import MARGIN
from trivium.tuner.budget import Budget
from trivium.tuner.compiler import CompileFailure, Compiler
from trivium.tuner.costs import Costs, groups_of
from trivium.tuner.evidence import Entry
from trivium.tuner.faults import SEARCH_SECONDS, uncompilable
from trivium.tuner.footprint import largest_bytes
from trivium.tuner.instance import Instance
from trivium.tuner.race import CLOSE_ENOUGH, Timing, race
from trivium.tuner.samples import UnfitSamples
from trivium.tuner.support import Support
from trivium.tuner.verifier import Difference, Verifier

logger = logging.getLogger(__name__)

_MOST_FINALISTS = 5
_STILL_IN_REACH = 1.25
"""A candidate that is this many times slower than the leader after a short race is dropped."""
_FAR_BEHIND = 4.0
_USUAL_FINAL, _FINAL_CALLS, _FINAL_SHARE = 6.0, 32, 0.35
"""The last race gets these seconds, or time for so many calls, but at most that part of the budget."""
_LONGEST_FINAL = 15.0
_LEAST_FINAL_ROUNDS = 7
_STORED_BYTES_A_SECOND = 300e6
"""About how fast the winner's compiled blobs go into the cache, which the budget must cover too."""
_PLAIN, _VARIANT, _SPLIT, _MARGINAL = (0, 0.0), (1, CLOSE_ENOUGH), (2, CLOSE_ENOUGH), (2, 0.2)
"""By how many standard errors, and by what fraction, each sort of candidate must beat the sorts before it.

A marginal one may exceed the tolerance on other inputs, as OpenVINO on Whisper does by three times."""


@dataclass(eq=False)
class Candidate:
    instance: Instance
    program: Program
    entry: Entry
    plain: bool
    """Whether it needs no margin to win, as the whole graph on one device with its default settings."""
    difference: Difference = dataclasses.field(default_factory=Difference)
    guest: bool = False
    cuts: dict[str, str] = dataclasses.field(default_factory=dict)
    """As in `Evidence`."""
    seconds: float = 0.0
    """Its time on a scale that all candidates share, whatever the machine's load when each was timed."""

    @property
    def plan(self) -> Plan:
        return self.program.plan


class Contest:
    def __init__(
        self, support: Support, costs: Costs, compiler: Compiler, verifier: Verifier, budget: Budget
    ) -> None:
        self.support, self.costs, self.verifier, self.budget = support, costs, verifier, budget
        self.finalists: list[Candidate] = []
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        self.disturbed = False
        """Whether a device was lost meanwhile, so that the result should not be remembered."""
        self.compiler = compiler
        self._seen: set[object] = set()
        self._predicted_by_timing: list[Entry] = []
        self._compile_seconds: dict[Device, float] = {}

    @property
    def leader(self) -> Candidate:
        return min(self.finalists, key=lambda candidate: candidate.seconds)

    @property
    def base(self) -> Candidate | None:
        """The best candidate that can be varied."""
        own = [candidate for candidate in self.finalists if not candidate.guest]
        return min(own, key=lambda candidate: candidate.seconds, default=None)

    @property
    def spare(self) -> float:
        """Seconds left for new candidates."""
        wanted = max(_USUAL_FINAL, _FINAL_CALLS * self._call_seconds)
        return max(0.0, self.budget.remaining - min(_FINAL_SHARE * self.budget.length, wanted))

    @property
    def _call_seconds(self) -> float:
        return self.leader.seconds if self.finalists else 0.0

    def obstacle(
        self, instance: Instance, devices: Iterable[Device], *, essential: bool = False
    ) -> str | None:
        """Why a candidate on these devices cannot be tried now, if that is so.

        An `essential` one may use the time that is set aside for the final and for later searches.
        """
        devices = set(devices)
        if lost := next((device for device in devices if device.id in self.support.lost), None):
            return f"{lost.label} has failed"
        if (self.budget.whole.remaining if essential else self.spare) == 0:
            return "the budget was spent"
        needed = sum(self._compile_seconds.get(device, 0.0) for device in devices)
        if not essential and self.budget.whole.remaining < 1.5 * needed + 8 * self._call_seconds:
            return "the rest of the budget would not cover it"
        if free_memory() < 4 * (instance.model.weight_bytes + largest_bytes(instance.sized)):
            return "there is too little memory to hold it beside the leader"
        return None

    def is_new(self, instance: Instance, plan: Plan) -> bool:
        return _identity(instance, plan) not in self._seen

    def skip(self, label: str, plan: Plan, why: str) -> None:
        self._record(label, plan).outcome = f"not run: {why}"

    def build(
        self, label: str, instance: Instance, plan: Plan, *, plain: bool = False, check: bool = True
    ) -> Candidate | None:
        """Compile a plan and check it. A device is barred from what it cannot compile."""
        self._seen.add(_identity(instance, plan))
        entry = self._record(label, plan)
        if check:
            # The reference's memory is free again before the candidate takes its own.
            self.verifier.prepare()
        self.budget.announce(f"compiling {label}")
        try:
            start = time.monotonic()
            program = self.compiler.program(instance, plan, self.spare / (4 if self.finalists else 2))
            # An accelerator's first compile includes a trial and its own tuning, which are not repeated.
            if len(plan.subgraphs) == 1 and plan.subgraphs[0].device.kind == "cpu":
                self._compile_seconds[plan.subgraphs[0].device] = time.monotonic() - start
            candidate = Candidate(instance, program, entry, plain)
            if check:
                self.budget.announce(f"checking {label}")
                candidate.difference = self._check(instance, program)
                entry.error = (
                    candidate.difference.error if math.isfinite(candidate.difference.error) else None
                )
            return candidate
        except CompileFailure as failure:
            entry.outcome = f"failed to compile: {failure.reason}"
            usual = failure.subgraph.settings == self.costs.settings
            if failure.lost and not usual and failure.subgraph.device.kind == "cpu":
                # A CPU is lost only for want of memory, which says nothing against the plans that fit.
                self.disturbed = True
            elif failure.lost:
                self._lose(failure.subgraph.device, failure.reason)
            elif usual:
                for operations, reason in uncompilable(self.compiler, instance, failure, self._patience()):
                    self.support.bar(failure.subgraph.device, operations, reason)
        except StepFailure as failure:
            self._fail(entry, failure)
        return None

    def time(self, candidate: Candidate) -> bool:
        """A short race against the leader, which teaches the cost model. False if it would not run."""
        if candidate.difference.failure:
            return False
        self.budget.announce(f"timing {candidate.entry.label}")
        runners = [candidate, self.leader] if self.finalists else [candidate]
        try:
            timings = self._race(
                runners, min(max(1.5, 5 * self._call_seconds), self.budget.whole.remaining / 8), 5
            )
            mine = timings[0]
            scale = math.exp(mine.against(timings[1])[0]) * runners[1].seconds if runners[1:] else mine.median
            candidate.seconds = candidate.entry.measured = scale
            candidate.entry.spread = mine.spread
            self._learn(candidate)
        except StepFailure as failure:
            self._fail(candidate.entry, failure)
            return False
        return True

    def enter(self, outsider: Candidate) -> None:
        """Race a plan that was verified elsewhere. It teaches the cost model nothing."""
        outsider.guest = True
        self.entries.append(outsider.entry)
        if self.time(outsider):
            self.admit(outsider)

    def admit(self, candidate: Candidate) -> None:
        """Take a verified candidate into the final, and free those that cannot win."""
        candidate.entry.outcome = "slower"
        ranked = sorted([*self.finalists, candidate], key=lambda each: each.seconds)
        # Each finalist holds the weights, and some engines hold them twice.
        room = free_memory() // max(1, 8 * candidate.instance.model.weight_bytes) if ranked[2:] else 2
        close = [each for each in ranked if each.seconds <= _STILL_IN_REACH * ranked[0].seconds]
        # One short race is not enough to unseat the plain plan that all others must beat.
        plain = [each for each in ranked if each.plain and each.seconds <= _FAR_BEHIND * ranked[0].seconds]
        best_plain = min(plain, key=self._handicap, default=close[0])
        kept = dict.fromkeys([close[0], best_plain, *close])
        self.finalists = list(kept)[: min(_MOST_FINALISTS, max(2, room))]

    def reject(self, candidate: Candidate, *, blame: bool) -> bool:
        """Record a wrong answer. With `blame`, bar the regions at fault, and say whether there were any."""
        candidate.entry.outcome = f"rejected: {candidate.difference}"
        if not blame:
            return False
        self.budget.announce(f"finding where {candidate.entry.label} goes wrong")
        try:
            culprits = self.verifier.blame(candidate.instance, candidate.program, self._patience())
        except StepFailure as failure:
            self._fail(candidate.entry, failure)
            return True
        for culprit in culprits:
            difference = culprit.difference
            if difference.error <= self.verifier.tolerance:
                difference = candidate.difference
            reason = f"it failed verification: {difference}"
            self.support.bar(
                culprit.subgraph.device, _with_random(candidate.instance, culprit.subgraph), reason
            )
        for device in dict.fromkeys(culprit.subgraph.device for culprit in culprits):
            own = [culprit for culprit in culprits if culprit.subgraph.device == device]
            names = [name for culprit in own for name in culprit.subgraph.operations]
            lost = names[0] if len(names) == 1 else f"{len(names)} operations from {names[0]} on"
            self.notes.append(f"{device.label} failed verification, and lost {lost}: {candidate.difference}.")
        return bool(culprits)

    def final(self) -> Candidate:
        """Race the finalists. Anything but a plain candidate must win by more than the noise."""
        winner = self.leader
        if len(self.finalists) > 1:
            left = self.budget.whole.remaining - winner.instance.model.weight_bytes / _STORED_BYTES_A_SECOND
            share = max(min(self.budget.remaining, left), left / 4)
            seconds = min(0.9 * share, _LONGEST_FINAL)
            # A few rounds among the best tell more than one round among all.
            del self.finalists[max(3, int(seconds / (_LEAST_FINAL_ROUNDS * winner.seconds))) :]
            self.budget.announce(f"racing {len(self.finalists)} finalists")
            winner = self._decide(seconds)
        winner.entry.outcome = "won"
        self.finalists = [winner]
        return winner

    def _decide(self, seconds: float) -> Candidate:
        try:
            timings = dict(zip(self.finalists, self._race(self.finalists, seconds), strict=True))
        except StepFailure as failure:
            sound = [each for each in self.finalists if not failure.devices & _device_ids(each.plan)]
            if not sound:
                raise
            self.finalists, self.disturbed = sound, True
            return self._decide(seconds / 2)
        longest = max(timings.values(), key=lambda timing: len(timing.rounds))
        # Earlier times follow the machine's change of speed, so that the report has one scale.
        drift = longest.median / next(each.seconds for each in timings if timings[each] is longest)
        self.costs.rescale(drift)
        for entry in self.entries:
            entry.measured = entry.measured and entry.measured * drift
        for entry in self._predicted_by_timing:
            entry.predicted = entry.predicted and entry.predicted * drift
        for candidate, timing in timings.items():
            candidate.seconds = longest.median * math.exp(timing.against(longest)[0])
            candidate.entry.measured, candidate.entry.spread = candidate.seconds, timing.spread
            if len(candidate.plan.subgraphs) == 1 and not candidate.plan.transfers:
                self._learn(candidate)
        holder, *challengers = sorted(timings, key=lambda each: (self._handicap(each), each.seconds))
        for challenger in challengers:
            if challenger.seconds >= holder.seconds:
                continue
            if timings[challenger].beats(timings[holder], *self._handicap(challenger)):
                holder = challenger
        for candidate in timings:
            if candidate.seconds < holder.seconds:
                marginal = self._handicap(candidate) == _MARGINAL
                reason = "too little faster for its error" if marginal else "no faster beyond the noise"
                candidate.entry.outcome = reason
        return holder

    def _handicap(self, candidate: Candidate) -> tuple[int, float]:
        if (candidate.entry.error or 0.0) > MARGIN * self.verifier.tolerance:
            return _MARGINAL
        return _PLAIN if candidate.plain else _VARIANT if len(candidate.plan.subgraphs) == 1 else _SPLIT

    def priced(self, candidate: Candidate) -> Program:
        """The candidate's program, its plan carrying the best predictions now to be had."""
        program = candidate.program
        if candidate.entry.measured is not None:
            self._learn(candidate)
        plan = self.costs.price(candidate.instance, groups_of(program.plan))
        program.plan = dataclasses.replace(plan, overlap=program.plan.overlap)
        return program

    def inputs(self, candidate: Candidate) -> list[object]:
        return [self.verifier.feeds[0][name] for name in candidate.program.model.inputs]

    def _check(self, instance: Instance, program: Program) -> Difference:
        verifier = self.verifier
        free = any(len(each) > 1 for each in self.support.choices(instance).possible.values())
        difference = verifier.check(instance, program, probe=free)
        near_miss = verifier.tolerance < difference.error < 3 * verifier.tolerance
        if near_miss and verifier.made_up and not (free or self.finalists):
            # Noise can be far worse conditioned than real data, and there is no other plan to turn to.
            raise UnfitSamples(f"on them, {difference}")
        return difference

    def _race(self, runners: list[Candidate], seconds: float, *rounds: int) -> list[Timing]:
        return race([each.program.rehearsal(self.inputs(each)) for each in runners], seconds, *rounds)

    def _learn(self, candidate: Candidate) -> None:
        plan = candidate.plan
        if candidate.guest:
            return
        if len(plan.subgraphs) == 1 and not plan.transfers:
            self.costs.learn(candidate.instance, plan.subgraphs[0], candidate.seconds)
            return
        count = 3 if candidate.seconds < self.budget.remaining / 50 else 1
        traces = [candidate.program.trace(self.inputs(candidate)) for _ in range(count)]
        times = [statistics.median(span.seconds for span in spans) for spans in zip(*traces, strict=True)]
        scale = 1.0 if plan.overlap else candidate.seconds / (sum(times) or 1.0)
        for span, seconds in zip(traces[0], times, strict=True):
            if isinstance(span.work, Subgraph):
                self.costs.learn(candidate.instance, span.work, scale * seconds)

    def _record(self, label: str, plan: Plan) -> Entry:
        emulated = any(subgraph.device.emulated for subgraph in plan.subgraphs)
        self.entries.append(Entry(label, "not finished", len(plan.subgraphs), emulated, plan.predicted))
        if _device_ids(plan) <= self.costs.measured.keys():
            self._predicted_by_timing.append(self.entries[-1])
        return self.entries[-1]

    def _patience(self) -> float:
        """Seconds for finding a fault: what is spare, or what it takes while there is no plan at all."""
        return self.spare / 2 if self.finalists else max(self.spare / 2, SEARCH_SECONDS)

    def _fail(self, entry: Entry, failure: StepFailure) -> None:
        entry.outcome = f"failed: {failure}"
        if not failure.devices:
            raise failure
        for device_id in failure.devices:
            self._lose(self.costs.devices[device_id], str(failure))

    def _lose(self, device: Device, reason: str) -> None:
        logger.warning("%s failed while tuning, and is left out: %s", device.label, reason)
        self.disturbed = True
        self.support.lose(device, reason)
        self.finalists = [each for each in self.finalists if device.id not in _device_ids(each.plan)]


def _with_random(instance: Instance, subgraph: Subgraph) -> list[str]:
    """Its operations and the random ones among them, which no check covers and which would be left alone."""
    model = instance.model
    first, last = (model.positions[subgraph.operations[end]] for end in (0, -1))
    return [*subgraph.operations, *(op.name for op in model.operations[first:last] if is_random(op, model))]


def _device_ids(plan: Plan) -> set[str]:
    return {subgraph.device.id for subgraph in plan.subgraphs}


def _identity(instance: Instance, plan: Plan) -> object:
    return instance, plan.overlap, tuple(groups_of(plan))
