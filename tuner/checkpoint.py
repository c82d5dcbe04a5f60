"""Writes down how far a search has come, and takes it up again in another process."""

from __future__ import annotations

from collections.abc import Callable

from trivium.partitioner import plan_file
from trivium.partitioner.plan import Plan
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner.acceptance import Complexity
from trivium.tuner.budget import Steps
from trivium.tuner.candidate import Candidate
from trivium.tuner.reasons import Origin, Outcome
from trivium.tuner.record import Checkpoint, Tried
from trivium.tuner.report import PlanReport, TuningReport
from trivium.tuner.search import Search

Restore = Callable[[str], tuple[SpecialisedModel, Plan]]


def concluded(search: Search) -> list[Candidate]:
    """The candidates that need never be compiled again, unless they could still win."""
    return [each for each in search.tried.values() if each.trial.outcome is not Outcome.UNFINISHED]


def take(search: Search) -> Checkpoint:
    candidates = concluded(search)
    places = {each.key: place for place, each in enumerate(candidates)}
    tried = [
        Tried(plan_text(search, each), each.complexity, [places[r.key] for r in each.replicas], each.cuts)
        for each in candidates
    ]
    trials, finalists = [each.trial for each in candidates], [places[each.key] for each in search.finalists]
    return Checkpoint(trials, tried, finalists, search.exhausted, search.budget.spent, search.notes)


def resume(
    search: Search,
    checkpoint: Checkpoint,
    report: TuningReport,
    restore: Restore,
) -> Steps[None]:
    """Only the best candidate is compiled now. The other finalists wait for the final."""
    candidates: list[Candidate] = []
    for trial, tried in zip(checkpoint.trials, checkpoint.tried, strict=True):
        replicas = tuple(candidates[place] for place in tried.replicas)
        if replicas:
            specialised, plan = replicas[0].specialised, replicas[0].plan
        elif tried.plan is not None:
            specialised, plan = restore(tried.plan)
        else:
            assert search.in_use is not None
            specialised, plan = search.in_use.specialised, search.in_use.plan
        candidate = Candidate(
            trial.label, specialised, plan, tried.complexity, replicas=replicas, cuts=tried.cuts
        )
        candidate.trial = trial
        candidate.verified = candidate.is_usable
        candidates.append(candidate)
    finalists = [candidates[place] for place in checkpoint.finalists]
    yield from search.compile(finalists[0])
    for candidate in candidates:
        search.enter(candidate)
    search.finalists, search.exhausted = finalists, checkpoint.exhausted
    search.notes, search.support.faults = checkpoint.notes, report.faults
    search.budget.charge(checkpoint.spent)


def without_plan_in_use(checkpoint: Checkpoint) -> Checkpoint:
    """For a process that has loaded the best plan for fixed shapes, and so not its rival for open ones."""
    kept = [place for place, each in enumerate(checkpoint.tried) if each.complexity is not Complexity.IN_USE]
    return Checkpoint(
        [checkpoint.trials[place] for place in kept],
        [checkpoint.tried[place] for place in kept],
        [kept.index(place) for place in checkpoint.finalists if place in kept],
        checkpoint.exhausted,
        checkpoint.spent,
        checkpoint.notes,
    )


def plan_text(search: Search, candidate: Candidate) -> str | None:
    if candidate.is_in_use or candidate.replicas:
        return None
    tuning = TuningReport(origin=Origin.MEASURED, tolerance=search.goal.tolerance)
    return plan_file.dumps(PlanReport(candidate.specialised, candidate.plan, tuning).saved())
