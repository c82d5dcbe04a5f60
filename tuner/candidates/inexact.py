"""onnxruntime with the rewrites that change answers: used if the tolerance allows, and else only priced."""

from __future__ import annotations

import dataclasses
import math

from trivium.providers.onnxruntime.options import INEXACT, has_inexact_rewrites
from trivium.runtime.plans import groups_of
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.candidates.devices import timed_devices
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search


def plain_session(search: Search) -> Proposals:
    starts = [each for device, each in timed_devices(search).items() if device.role == "reference"]
    if not starts:
        return
    is_held_back = any(each.settings.options for each in starts[0].plan.subgraphs)
    if not (is_held_back or has_inexact_rewrites(starts[0].specialised.model)):
        return
    start, asked = starts[0], search.planner.constraints.options.tolerance
    groups = [
        (device, dataclasses.replace(own, options=(INEXACT,)) if device.role == "reference" else own, names)
        for device, own, names in groups_of(start.plan)
    ]
    # Passing on the samples proves little for these rewrites, so the caller must have allowed their error.
    allowed = bool(search.verifier.panel) or (asked is not None and asked >= policy.HALF_TOLERANCE)
    candidate = Candidate(
        f"{start.label}, inexact",
        start.specialised,
        search.costs.price(start.specialised, groups),
        Complexity.SETTINGS,
        priority=Priority.ESSENTIAL,
        lossy=True,
        timed_if_wrong=True,
        may_win=allowed,
    )
    yield candidate
    error = candidate.trial.overall or candidate.trial.error
    if (
        not (candidate.is_usable or candidate.trial.by_goal)
        and error is not None
        and error < policy.SAFE_ERROR * policy.UNRELATED
        and candidate.trial.measured
    ):
        least = max(error / policy.SAFE_ERROR, policy.HALF_TOLERANCE)
        unit = 10.0 ** math.floor(math.log10(least))
        candidate.conclude(Outcome.NEEDS_TOLERANCE, f"{math.ceil(least / unit) * unit:g}")


def cost_of_exactness(search: Search) -> str | None:
    """What to tell the user, if the best plan is much slower than a plain session for being exact."""
    for candidate in search.candidates:
        trial, is_inexact = (
            candidate.trial,
            any(INEXACT in x.settings.options for x in candidate.plan.subgraphs),
        )
        if is_inexact and trial.outcome is Outcome.NEEDS_TOLERANCE and trial.measured:
            ratio = search.best.seconds / trial.measured
            if ratio > 1 + policy.WORTH_A_WARNING + (trial.spread or 0.0) / 2:
                return (
                    f"Computing this model as written takes {ratio:.2f} times as long as with onnxruntime's "
                    f"inexact rewrites, whose error is {trial.overall or trial.error or 0:.1e}. "
                    f"tolerance={trial.detail} allows them."
                )
    return None
