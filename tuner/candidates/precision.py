"""Lower precision: where a loose tolerance buys the most speed, or else what one would buy."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping

from trivium.partitioner.plan import Subgraph
from trivium.providers.interface import Device, Precision
from trivium.runtime.program import Program
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.budget import Step, Steps
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.candidates.devices import is_hopeless
from trivium.tuner.candidates.regions import Regions
from trivium.tuner.objectives import inputs_for
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search
from trivium.tuner.timing import Turn, paired


def whole(search: Search) -> Proposals:
    if _is_permitted(search):
        yield from _each_precision(search)


def in_part(search: Search) -> Proposals:
    if _is_permitted(search):
        yield from _each_precision(search, in_part=True)


def exact_base(search: Search) -> Candidate | None:
    """The fastest usable plan that has all its bits or, failing that, the fastest that can be varied."""
    usable = [each for each in search.candidates if each.is_usable and not each.is_in_use]
    exact = [
        x
        for x in usable
        if not any(s.settings.precision or s.settings.quantisation for s in x.plan.subgraphs)
    ]
    working = [each for each in exact if not any(d.id in search.support.lost for d in each.devices)]
    return min(working, key=lambda each: each.seconds, default=search.base)


def hints(search: Search) -> Proposals:
    """Timed only so that the report can say what a looser tolerance would gain."""
    if not _is_permitted(search) and search.verifier.panel is None:
        yield from _each_precision(search)


def _is_permitted(search: Search) -> bool:
    if (panel := search.verifier.panel) is not None:
        return panel.can_judge(search.planner.specialised)
    chosen, goal = search.planner.constraints.options.tolerance is not None, search.goal
    return chosen and not goal.exact and goal.tolerance >= policy.LEAST_HALF_TOLERANCE


def _each_precision(search: Search, *, in_part: bool = False) -> Proposals:
    for device in search.planner.engines:
        for precision in device.precisions:
            if precision == "f32" or device.emulated or search.spare == 0 or not (base := exact_base(search)):
                continue
            refused = search.support.refusals(base.specialised, device)
            costs = search.costs.operations(base.specialised, device.id)
            if not is_hopeless(
                search, sum(seconds for name, seconds in costs.items() if name not in refused)
            ):
                yield from _lower(search, base, device, precision, in_part)


def _lower(search: Search, base: Candidate, device: Device, precision: Precision, in_part: bool) -> Proposals:
    """Give the device all that it takes at this precision or, if that is not accurate enough, a part."""
    # The options that won at full precision were chosen for its speeds and its rounding.
    settings = dataclasses.replace(search.costs.settings, precision=precision)
    regions = Regions(search, base, device, settings, f"{device.label} in {precision}")
    if not regions.movable:
        return
    plan, allowed = regions.plan(regions.movable), _is_permitted(search)
    lowered = Candidate(
        regions.label,
        base.specialised,
        plan,
        Complexity.SETTINGS if len(plan.subgraphs) == 1 else Complexity.SPLIT,
        # What is permitted gains the most of all, so only a lack of time or memory keeps it out.
        priority=Priority.ESSENTIAL if allowed else Priority.SPARE,
        lossy=True,
        timed_if_wrong=True,
        may_win=allowed,
    )
    yield lowered
    error = lowered.trial.error
    if lowered.is_usable or error is None or lowered.trial.measured is None:
        return
    gain = search.fastest / lowered.seconds
    if not lowered.trial.by_goal and lowered.trial.outcome is not Outcome.NEEDS_TOLERANCE:
        least = policy.HALF_TOLERANCE if search.goal.exact else policy.LEAST_HALF_TOLERANCE
        enough = 10.0 ** math.ceil(math.log10(max(error / policy.SAFE_ERROR, least)))
        lowered.conclude(Outcome.NEEDS_TOLERANCE, f"{enough:g}")
        if gain >= policy.WORTH_A_HINT:
            hint = (
                f"tolerance={enough:g} would admit {lowered.label}: {gain:.2f}× as fast, error {error:.1e}."
            )
            search.notes.append(hint)
    if in_part and gain >= policy.WORTH_A_HINT and len(regions.movable) > 1 and search.spare > 0:
        yield from regions.propose((yield from _by_worth(search, base, regions)))


def _by_worth(search: Search, base: Candidate, regions: Regions) -> Steps[list[int]]:
    """The regions to lower. Those that save the most time for the least error go first."""
    activity = f"weighing each region's gain against its error on {regions.label}"
    # Both programs stay alive, so that every mix of their subgraphs needs no more compiling.
    programs = []
    for moved in ((), regions.movable):
        yield Step(activity, regions.compile_seconds)
        programs.append(regions.program(moved))
        if search.spare == 0:
            return []
    savings = yield from _savings(search, programs, activity)
    gains = {index: savings[index] for index in regions.movable}
    penalty, errors = policy.SWITCH_SHARE * base.seconds, {}
    for index in best_runs(gains, len(regions), penalty):
        if search.spare > 0:
            yield Step(activity, regions.check_seconds)
            errors[index] = regions.share(regions.program([index]))
    safe: list[int] = []
    for index in sorted(errors, key=lambda at: errors[at] ** 2 / max(gains[at], penalty)):
        # The errors of separate regions are close to independent, so their squares add.
        if math.hypot(*(errors[each] for each in (*safe, index))) <= 1:
            safe.append(index)
    worthwhile = best_runs({index: gains[index] for index in safe}, len(regions), penalty)
    return [index for index in safe if index in worthwhile]


def _savings(search: Search, programs: list[Program], activity: str) -> Steps[list[float]]:
    """For each region, the seconds that it takes in the first program less those in the second."""
    traces: dict[Program, list[list[float]]] = {program: [] for program in programs}

    def traced(program: Program) -> Turn:
        def turn() -> float:
            spans = program.trace(inputs_for(program, search.verifier.feeds[0]))
            seconds = {
                each.work.operations: each.seconds for each in spans if isinstance(each.work, Subgraph)
            }
            traces[program].append([seconds[subgraph.operations] for subgraph in program.plan.subgraphs])
            return sum(seconds.values())

        return turn

    seconds, turns = min(policy.SHORT_SECONDS, search.spare), [traced(each) for each in programs]
    yield from paired(turns, seconds, activity, least_rounds=3, most_rounds=7, drop_losers=False)
    # The first round prepares kernels and buffers.
    rounds = list(zip(*traces.values(), strict=True))[1:]
    return [statistics.median(old[at] - new[at] for old, new in rounds) for at in range(len(rounds[0][0]))]


def best_runs(gains: Mapping[int, float], count: int, penalty: float) -> list[int]:
    """Which of `count` regions in a row to move for the most gain, if each change between a moved region
    and an unmoved one costs `penalty`. One with no entry in `gains` cannot move."""
    stayed: tuple[float, list[int]] = (0.0, [])
    moved: tuple[float, list[int]] = (0.0, [])
    for index in range(count):
        total, chosen = max(moved, (stayed[0] - penalty, stayed[1]))
        stayed = max(stayed, (moved[0] - penalty, moved[1]))
        moved = (total + gains.get(index, -math.inf), [*chosen, index])
    return max(stayed, moved, key=lambda each: each[0])[1]
