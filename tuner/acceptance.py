"""The one rule by which a candidate wins: the simplest holds, until another beats it beyond the noise."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, TypeVar

from trivium.tuner import policy
from trivium.tuner.timing import Timing

C = TypeVar("C")


class Complexity(IntEnum):
    """What a candidate asks for beyond the plainest plan, in memory, start-up time and ways to go wrong."""

    IN_USE = 0
    """A plan that stays loaded anyway."""
    REFERENCE = 1
    ONE_DEVICE = 2
    """All that another device takes."""
    SETTINGS = 3
    SPLIT = 4
    """Several subgraphs by choice, or several replicas."""


class Score(NamedTuple):
    """All but speed that counts in choosing. Lower is better."""

    marginal: bool
    """Whether its error is so near the tolerance that other inputs may exceed it."""
    complexity: Complexity
    subgraphs: int = 1


def choose(scores: Mapping[C, Score], timings: Mapping[C, Timing]) -> C:
    """The winner among candidates that were timed in the same rounds."""
    longest = max(timings.values(), key=lambda timing: len(timing.rounds))
    holder, *challengers = sorted(timings, key=lambda each: (scores[each], timings[each].against(longest)))
    for challenger in challengers:
        if _unseats(scores[challenger], timings[challenger], scores[holder], timings[holder]):
            holder = challenger
    return holder


def shortlist(scores: Mapping[C, Score], seconds: Mapping[C, float], best: C, room: int) -> list[C]:
    """Those that could still win, most needed first. `best` is the winner so far."""
    ranked = sorted(seconds, key=seconds.__getitem__)
    least = seconds[ranked[0]]
    simplest = min(
        (each for each in ranked if seconds[each] <= policy.FAR_BEHIND * least), key=scores.__getitem__
    )
    close = [each for each in ranked if seconds[each] <= policy.IN_REACH * least]
    return list(dict.fromkeys([ranked[0], best, simplest, *close]))[:room]


def _unseats(score: Score, timing: Timing, holder: Score, held: Timing) -> bool:
    if score.marginal and not holder.marginal:
        return timing.beats(held, 2, policy.MARGINAL_GAIN)
    if score.complexity is Complexity.SPLIT:
        spread = max(timing.spread or 0.0, held.spread or 0.0)
        return timing.beats(held, 2, max(policy.SPLIT_GAIN, spread / 2))
    return timing.beats(held, 1, policy.LEAST_GAIN)
