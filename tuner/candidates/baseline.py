"""The plans that a search starts from, which are made whatever the budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Device, Settings
from trivium.runtime.plans import Group, devices_of, groups_of
from trivium.tuner import names
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.candidates.blame import blame
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search
from trivium.tuner.verify.verdict import Goal

_MOST_BARRINGS = 12
"""After so many regions have been taken from devices one by one, a device that is still wrong loses all."""
_LOWER_LEVELS = ("basic", "none")


def baseline(search: Search, anchor: Device | None) -> Proposals:
    """The caller's placement, with all else that it takes on `anchor`, mended until it is right."""
    planner, lower_levels, level = search.planner, list(_LOWER_LEVELS), ""
    for attempt in range(_MOST_BARRINGS + len(search.support.devices) + len(lower_levels) + 1):
        specialised, plan = planner.cheapest(anchor)
        if level:
            plan = search.costs.price(specialised, [_at_level(level, *group) for group in groups_of(plan)])
        engines = {device for device in devices_of(plan) if device.role == "engine"}
        candidate = Candidate(
            names.by_placement(specialised, plan) + f", optimization={level}" * bool(level),
            specialised,
            plan,
            Complexity.ONE_DEVICE if engines else Complexity.REFERENCE,
            priority=Priority.REQUIRED,
            # All that can make the reference inexact is folding, and that can be undone.
            goal=Goal(search.goal.tolerance, search.goal.exact and specialised.folded and not engines),
            verified=planner.is_tiny and not engines and not planner.constraints.counterexamples,
        )
        yield candidate
        if candidate.is_usable:
            return
        if candidate.trial.outcome not in (Outcome.WRONG, Outcome.INEXACT):
            continue
        is_wrong = candidate.trial.outcome is Outcome.WRONG
        if is_wrong and lower_levels and search.verifier.blames_optimiser(specialised, plan):
            level = lower_levels.pop(0)
            search.notes.append(
                f"onnxruntime's optimiser changed the answer, so it runs at the level {level!r}: "
                f"{candidate.difference}."
            )
        elif attempt >= _MOST_BARRINGS and engines:
            for device in engines:
                search.support.bar(device, plan.placement, f"it failed verification: {candidate.difference}")
        elif not (yield from blame(search, candidate)):
            if not specialised.folded:
                break
            search.notes.append("Folding changed the reference's answer, so the model runs as it came.")
            planner.keep_to(specialised.unfolded())
    raise UnsupportedError(
        f"no plan on the allowed devices matches the reference within {search.goal.tolerance:g}: in the last "
        f"one, {search.candidates[-1].trial.detail}. Loosen tolerance=, or run `trivium verify`."
    )


def _at_level(level: str, device: Device, settings: Settings, operations: Sequence[str]) -> Group:
    if device.role == "reference":
        settings = dataclasses.replace(settings, options=(("optimization", level),))
    return device, settings, operations


def open_shapes_first(search: Search, anchor: Device | None) -> Proposals:
    """A plan for fixed shapes holds the weights again, so it must beat the plan for open ones."""
    assert search.in_use is not None
    yield Candidate.in_use("the plan for open shapes", search.in_use)
    yield from baseline(search, anchor)


def plan_in_use(search: Search) -> Proposals:
    """The plan that `run` uses, with a few requests in flight."""
    assert search.in_use is not None
    yield Candidate.in_use(names.by_settings(search.in_use.specialised, search.in_use.plan), search.in_use)
