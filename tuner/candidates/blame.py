"""Takes from a device the operations that it gets wrong, so that the next candidate can do without them."""

from __future__ import annotations

from trivium.graph.operators import is_random
from trivium.partitioner.plan import Subgraph
from trivium.runtime.frame import StepFailure
from trivium.runtime.specialised import SpecialisedModel
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.budget import Step, Steps
from trivium.tuner.candidate import Candidate
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Search


def blame(search: Search, candidate: Candidate) -> Steps[bool]:
    """Bar the regions at fault, and say whether there were any."""
    specialised, program = candidate.specialised, candidate.program
    if program is None:
        return False
    # Until the fault is found, the candidate counts as unfinished: a process that resumes must try it again.
    outcome, candidate.trial.outcome = candidate.trial.outcome, Outcome.UNFINISHED
    seconds = 4 * search.compile_seconds(specialised, candidate.devices)
    yield Step(f"finding where {candidate.label} goes wrong", seconds)
    candidate.trial.outcome = outcome
    try:
        culprits = search.verifier.blame(specialised, program, search.patience)
    except StepFailure as failure:
        search.run_failed(candidate, failure)
        return True
    for culprit in culprits:
        wrong_alone = culprit.difference.error > search.goal.tolerance
        reason = f"it failed verification: {culprit.difference if wrong_alone else candidate.difference}"
        search.support.bar(culprit.subgraph.device, _with_random(specialised, culprit.subgraph), reason)
    for device in dict.fromkeys(culprit.subgraph.device for culprit in culprits):
        names = [
            name for each in culprits if each.subgraph.device == device for name in each.subgraph.operations
        ]
        lost = names[0] if len(names) == 1 else f"{len(names)} operations from {names[0]} on"
        search.notes.append(f"{device.label} failed verification, and lost {lost}: {candidate.difference}.")
    return bool(culprits)


def blame_if_promising(search: Search, candidate: Candidate) -> Steps[None]:
    """A wrong candidate that is also slower is not worth the search for its fault."""
    if candidate.trial.outcome is not Outcome.WRONG or candidate.lossy or search.goal.exact:
        return
    promising = candidate.trial.measured is None or not search.finalists or candidate.seconds < search.fastest
    # A CPU engine that only rounds too much gets its chance on the end of the model instead.
    only_rounds = (
        candidate.complexity < Complexity.SPLIT
        and candidate.error < policy.ROUNDING * search.goal.tolerance
        and all(device.kind == "cpu" for device in candidate.devices)
    )
    if search.planner.thorough or (promising and not only_rounds):
        yield from blame(search, candidate)


def _with_random(specialised: SpecialisedModel, subgraph: Subgraph) -> list[str]:
    """Its operations and the random ones among them, which no check covers and which would be left alone."""
    model = specialised.model
    first, last = (model.positions[subgraph.operations[end]] for end in (0, -1))
    return [*subgraph.operations, *(op.name for op in model.operations[first:last] if is_random(op, model))]
