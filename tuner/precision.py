"""Spends a loose tolerance where it buys the most speed, and says what one would buy."""

from __future__ import annotations

import dataclasses
import math

from trivium.providers.interface import Device, Precision
from trivium.tuner.accuracy import HALF_TOLERANCE, LEAST_HALF_TOLERANCE, MARGIN
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.exchange import Exchange

_WORTHWHILE = 1.05


def try_lower(
    contest: Contest, base: Candidate, device: Device, precision: Precision, *, permitted: bool, exact: bool
) -> None:
    """Move what the device can take of the leader's work to it at this precision, as far as is safe.

    If lower precision is not `permitted`, only note what it would gain. `exact` is as for the search.
    """
    # The options that won at full precision were chosen for its speeds and its rounding.
    exchange = Exchange(
        contest, base, device, dataclasses.replace(contest.costs.settings, precision=precision)
    )
    label = f"{device.label} in {precision}"
    if not exchange.eligible:
        return
    plan = exchange.plan(exchange.eligible)
    # What is permitted gains the most of all, so only a lack of time or memory keeps it out.
    if obstacle := contest.obstacle(base.instance, [device], essential=permitted):
        contest.skip(label, plan, obstacle)
        return
    if not (whole := contest.build(label, base.instance, plan)):
        return
    error, limit = whole.difference.error, MARGIN * contest.verifier.tolerance
    if not contest.time(whole) and not whole.difference.failure:
        return
    if not math.isfinite(error):
        contest.reject(whole, blame=False)
        return
    gain = base.seconds / whole.seconds
    if permitted and error <= limit:
        contest.admit(whole)
        return
    enough = 10.0 ** math.ceil(
        math.log10(max(error / MARGIN, HALF_TOLERANCE if exact else LEAST_HALF_TOLERANCE))
    )
    whole.entry.outcome = f"needs tolerance={enough:g}"
    if gain < _WORTHWHILE:
        return
    contest.notes.append(f"tolerance={enough:g} would admit {label}: {gain:.2f}× as fast, error {error:.1e}.")
    del whole
    if permitted and len(exchange.eligible) > 1 and contest.spare > 0:
        exchange.enter_best(label)
