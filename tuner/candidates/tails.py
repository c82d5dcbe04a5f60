"""A CPU engine whose rounding is near the tolerance, on the end of the model alone.

Early rounding is amplified the most, so the longest end on which the engine stays accurate is the best part.
"""

from __future__ import annotations

from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.budget import Step, Steps
from trivium.tuner.candidate import Candidate
from trivium.tuner.candidates.devices import main_subgraph
from trivium.tuner.candidates.regions import Regions
from trivium.tuner.candidates.settings import changes, other_settings, within_reach
from trivium.tuner.search import Proposals, Search
from trivium.tuner.verify.accuracy import describe


def accurate_tails(search: Search) -> Proposals:
    tolerance = search.goal.tolerance
    # Under an accuracy goal, an engine that is near the tolerance may take the whole model.
    is_needless = search.goal.exact or search.verifier.panel is not None
    for whole in [] if is_needless else within_reach(search, policy.TAIL_REACH):
        device = main_subgraph(whole.plan).device
        near = policy.SAFE_ERROR * tolerance < whole.error < policy.ROUNDING * tolerance
        others = (each for each in search.finalists if not each.is_in_use and device not in each.devices)
        base = min(others, key=lambda each: each.seconds, default=None)
        if device.kind != "cpu" or not near or base is None:
            continue
        if whole.error > tolerance or whole.seconds < base.seconds:
            yield from _tail(search, base, whole)


def _tail(search: Search, base: Candidate, whole: Candidate) -> Proposals:
    main = main_subgraph(whole.plan)
    device, usual = main.device, main.settings
    if obstacle := search.obstacle(base.specialised, [device]):
        search.skip(
            Candidate(f"{device.label}, in part", base.specialised, base.plan, Complexity.SPLIT), *obstacle
        )
        return
    # There is one attempt, and fewer threads seldom win.
    settings = next((each for each in other_settings(search, whole) if each.threads == usual.threads), usual)
    label = ", ".join(filter(None, (device.label, changes(search, settings))))
    regions = Regions(search, base, device, settings, label)
    chosen, error = yield from _longest_accurate(search, regions)
    cuts = {}
    if chosen and error is not None:
        cause = f"accuracy: if {device.label} starts a region earlier, the result {describe(error)}"
        cuts[regions.first_operation(chosen[-1])] = cause
    yield from regions.propose(chosen, cuts)


def _longest_accurate(search: Search, regions: Regions) -> Steps[tuple[list[int], float | None]]:
    """The tail's regions, last first, and the error that one more would cause, if that is what ends it."""
    activity, chosen = f"finding where {regions.label} is accurate enough", []
    yield Step(activity, regions.compile_seconds)
    # These programs stay alive, so that their subgraphs are not compiled again.
    alive = [regions.program(())]
    for index in reversed(regions.movable):
        yield Step(activity, regions.compile_seconds / policy.REGIONS + regions.check_seconds)
        if search.spare == 0 or (program := regions.program_if_it_compiles([*chosen, index])) is None:
            break
        if (error := regions.error(program)) > policy.SAFE_TAIL_ERROR * search.goal.tolerance:
            return chosen, error
        alive[1:] = [program]
        chosen.append(index)
    return chosen, None
