"""Spends a loose tolerance where it buys the most speed, and says what one would buy."""

from __future__ import annotations

import dataclasses
import math

from trivium.providers.interface import Device, Precision
from trivium.tuner.accuracy import MARGIN
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.exchange import Exchange

_WORTHWHILE = 1.05


def try_lower(
    contest: Contest, base: Candidate, device: Device, precision: Precision, *, permitted: bool
) -> None:
    """Move what the device can take of the leader's work to it at this precision, as far as is safe.

    If lower precision is not `permitted`, only note what it would gain.
    """
    # The options that won at full precision were chosen for its speeds and its rounding.
    exchange = Exchange(
        contest, base, device, dataclasses.replace(contest.costs.settings, precision=precision)
    )
    label = f"{device.label} in {precision}"
    if not exchange.eligible:
        return
    if not (whole := contest.build(label, base.instance, exchange.plan(exchange.eligible))):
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
    if permitted and len(exchange.eligible) > 1 and contest.spare > 0:
        exchange.enter_best(label)
