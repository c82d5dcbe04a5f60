"""The one verdict on an error: whether a plan that has it may be used."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from trivium.tuner import policy

if TYPE_CHECKING:
    from trivium.tuner.verify.difference import Difference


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
    """Whether they must give onnxruntime's own bits, since the model's quantisers amplify any difference."""

    def weigh(self, difference: Difference, *, lossy: bool = False) -> Verdict:
        """`judge`, unless an accuracy goal has decided."""
        if difference.miss is not None:
            return Verdict.WRONG if difference.miss else Verdict.SOUND
        return self.judge(difference.error, lossy=lossy, is_usual=difference.is_usual)

    def judge(self, error: float, *, lossy: bool = False, is_usual: bool | None = None) -> Verdict:
        """A `lossy` plan gets its speed from other arithmetic, so it must leave a margin.

        `is_usual` is as in `Difference`.
        """
        if not error <= self.tolerance:
            return Verdict.WRONG
        if self.exact and not (is_usual or (is_usual is None and error == 0)):
            return Verdict.INEXACT
        if error > policy.SAFE_ERROR * self.tolerance:
            return Verdict.TOO_CLOSE if lossy else Verdict.MARGINAL
        return Verdict.SOUND
