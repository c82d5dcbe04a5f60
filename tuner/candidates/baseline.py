"""The plans that a search starts from, which are made whatever the budget."""

from __future__ import annotations

from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Device
from trivium.runtime.plans import devices_of
from trivium.tuner import names
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.candidates.blame import blame
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search
from trivium.tuner.verify.verdict import Goal

_MOST_BARRINGS = 12
"""After so many regions have been taken from devices one by one, a device that is still wrong loses all."""


def baseline(search: Search, anchor: Device | None) -> Proposals:
    """The caller's placement, with all else that it takes on `anchor`, mended until it is right."""
    planner = search.planner
    for attempt in range(_MOST_BARRINGS + len(search.support.devices) + 1):
        specialised, plan = planner.cheapest(anchor)
        engines = {device for device in devices_of(plan) if device.role == "engine"}
        candidate = Candidate(
            names.by_placement(specialised, plan),
            specialised,
            plan,
            Complexity.ONE_DEVICE if engines else Complexity.REFERENCE,
            priority=Priority.REQUIRED,
            # All that can make the reference inexact is folding, and that can be undone.
            goal=Goal(search.goal.tolerance, search.goal.exact and specialised.folded and not engines),
            verified=planner.is_tiny and not engines,
        )
        yield candidate
        if candidate.is_usable:
            return
        if candidate.trial.outcome not in (Outcome.WRONG, Outcome.INEXACT):
            continue
        if attempt >= _MOST_BARRINGS and engines:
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


def open_shapes_first(search: Search, anchor: Device | None) -> Proposals:
    """A plan for fixed shapes holds the weights again, so it must beat the plan for open ones."""
    assert search.in_use is not None
    yield Candidate.in_use("the plan for open shapes", search.in_use)
    yield from baseline(search, anchor)


def plan_in_use(search: Search) -> Proposals:
    """The plan that `run` uses, with a few requests in flight."""
    assert search.in_use is not None
    yield Candidate.in_use(names.by_settings(search.in_use.specialised, search.in_use.plan), search.in_use)
