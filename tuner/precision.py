"""Spends a loose tolerance where it buys the most speed, and says what one would buy."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers.interface import Device, Precision
from trivium.scheduler.frame import Span
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.costs import Group
from trivium.tuner.segments import split

MARGIN = 0.5
"""Lower precision may use this share of the tolerance on the samples. The rest is for other inputs."""

_SEGMENTS = 8
_WORTHWHILE = 1.05


def try_lower(
    contest: Contest, base: Candidate, device: Device, precision: Precision, *, permitted: bool
) -> None:
    """Move what the device can take of the leader's work to it at this precision, as far as is safe.

    If lower precision is not `permitted`, only note what it would gain.
    """
    instance = base.instance
    choices = contest.support.choices(instance)
    favoured, wished = choices.favoured, choices.reasons
    refused = contest.support.refusals(instance, device)
    movable = {n for n in favoured if n not in refused and (n not in wished or device.id in favoured[n])}
    settings = dataclasses.replace(contest.costs.settings, precision=precision)
    segments = _segments(contest, base, movable)
    eligible = [index for index, (_, _, names) in enumerate(segments) if names[0] in movable]

    def plan(lowered: Collection[int], *, merged: bool = True) -> Plan:
        groups = [(device, settings, g[2]) if index in lowered else g for index, g in enumerate(segments)]
        return contest.costs.price(instance, _merge(groups) if merged else groups)

    label = f"{device.label} in {precision}"
    if not eligible or not (whole := contest.build(label, instance, plan(eligible))):
        return
    error, limit = whole.difference.error, MARGIN * contest.verifier.tolerance
    if not contest.time(whole) or not math.isfinite(error):
        contest.reject(whole, blame=False)
        return
    gain = base.seconds / whole.seconds
    if permitted and error <= limit:
        contest.admit(whole)
        return
    enough = 10.0 ** math.ceil(math.log10(max(error / MARGIN, 1e-3)))
    whole.entry.outcome = f"needs tolerance={enough:g}"
    if gain < _WORTHWHILE:
        return
    contest.notes.append(f"tolerance={enough:g} would admit {label}: {gain:.2f}× as fast, error {error:.1e}.")
    del whole
    if not permitted or len(eligible) < 2:
        return
    order = _by_worth(contest, base, eligible, plan((), merged=False), plan(eligible, merged=False))
    chosen: list[int] = []
    # The errors of separate regions are close to independent, so their squares add.
    for index, own in order:
        if math.hypot(own, *(error for each, error in order if each in chosen)) <= limit:
            chosen.append(index)
    while chosen and contest.spare > 0:
        partial = contest.build(
            f"{label} for {len(chosen)} of {len(segments)} regions", instance, plan(chosen)
        )
        if partial is None:
            return
        if partial.difference.error <= limit and contest.time(partial):
            contest.admit(partial)
            return
        partial.entry.outcome = "too close to the tolerance"
        chosen.pop()


def _segments(contest: Contest, base: Candidate, movable: Collection[str]) -> list[Group]:
    """The leader's subgraphs in pieces, each wholly movable or wholly not."""
    total = sum(subgraph.predicted for subgraph in base.plan.subgraphs) or 1.0
    segments: list[Group] = []
    for subgraph in base.plan.subgraphs:
        costs = contest.costs.operations(base.instance, subgraph.device.id)
        count = max(1, round(_SEGMENTS * subgraph.predicted / total))
        for piece in split(base.instance, subgraph.operations, count, costs):
            for _, names in itertools.groupby(piece, key=movable.__contains__):
                segments.append((subgraph.device, subgraph.settings, tuple(names)))
    return segments


def _merge(groups: Sequence[Group]) -> list[Group]:
    return [
        (device, settings, [name for _, _, names in run for name in names])
        for (device, settings), run in itertools.groupby(groups, key=lambda group: group[:2])
    ]


def _by_worth(
    contest: Contest, base: Candidate, eligible: Sequence[int], exact: Plan, lowered: Plan
) -> list[tuple[int, float]]:
    """The segments that gain by lower precision, with the error that each alone causes, best value first."""
    instance = base.instance
    contest.budget.announce("weighing each region's gain against its error")
    # Both programs stay alive, so that every mix of their subgraphs needs no more compiling.
    programs = [contest.compiler.program(instance, plan) for plan in (exact, lowered)]
    before, after = ([_segment_times(p.trace(contest.inputs(base))) for _ in range(3)] for p in programs)
    worth = []
    for index in eligible:
        gain = min(times[index] for times in before) - min(times[index] for times in after)
        if gain <= 0 or contest.spare == 0:
            continue
        mix = [(lowered if at == index else exact).subgraphs[at] for at in range(len(exact.subgraphs))]
        plan = contest.costs.price(instance, [(each.device, each.settings, each.operations) for each in mix])
        error = contest.verifier.check(instance, contest.compiler.program(instance, plan)).error
        worth.append((error**2 / gain, index, error))
    return [(index, error) for _, index, error in sorted(worth)]


def _segment_times(spans: Sequence[Span]) -> list[float]:
    return [span.seconds for span in spans if isinstance(span.work, Subgraph)]
