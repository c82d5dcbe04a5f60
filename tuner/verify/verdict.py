"""The one verdict on an error: whether a plan that has it may be used."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from trivium.tuner import policy


class Verdict(Enum):
    SOUND = "sound"
    MARGINAL = "marginal"
    """Within the tolerance, but so near it that other inputs may exceed it."""
    TOO_CLOSE = "too close"
    """As near, for a plan that gives up accuracy by choice."""
    INEXACT = "inexact"
    """Within the tolerance, where only an exact answer will do."""
    WRONG = "wrong"

    @property
    def passes(self) -> bool:
        return self in (Verdict.SOUND, Verdict.MARGINAL)


@dataclass(frozen=True)
class Goal:
    """How accurate a model's plans must be."""

    tolerance: float
    exact: bool = False
    """Whether they must match the reference to the last bit, because the model amplifies any difference."""

    def judge(self, error: float, *, lossy: bool = False) -> Verdict:
        """A `lossy` plan gets its speed from other arithmetic, so it must leave a margin."""
        if not error <= self.tolerance:
            return Verdict.WRONG
        if self.exact and error > 0:
            return Verdict.INEXACT
        if error > policy.SAFE_ERROR * self.tolerance:
            return Verdict.TOO_CLOSE if lossy else Verdict.MARGINAL
        return Verdict.SOUND
