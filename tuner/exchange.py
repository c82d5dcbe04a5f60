"""Gives another device, or other settings, the parts of a plan where that gains time at little error."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
import time
from collections.abc import Collection, Mapping, Sequence

from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers.interface import Device, Settings
from trivium.scheduler.program import Program
from trivium.tuner.accuracy import MARGIN, describe
from trivium.tuner.compiler import CompileFailure
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.costs import SWITCH_SHARE, Group
from trivium.tuner.segments import split

logger = logging.getLogger(__name__)

_SEGMENTS = 8
_TAIL_SHARE = 0.5
"""An error that still grows with each region differs widely between inputs, so it keeps a wider margin."""
_LEAST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 3, 7, 1.5


class Exchange:
    """The base plan in segments. Whole segments are timed, so fusion cannot make their costs lie."""

    def __init__(self, contest: Contest, base: Candidate, device: Device, settings: Settings) -> None:
        self._contest, self._base, self._instance = contest, base, base.instance
        self._device, self._settings = device, settings
        self._limit = MARGIN * contest.verifier.tolerance
        choices = contest.support.choices(base.instance)
        favoured, wished = choices.favoured, choices.reasons
        refused = contest.support.refusals(base.instance, device)
        movable = {n for n in favoured if n not in refused and (n not in wished or device.id in favoured[n])}
        self._segments = _segments(contest, base, movable)
        self.eligible = [
            index
            for index, (owner, own, names) in enumerate(self._segments)
            if names[0] in movable and (owner, own) != (device, settings)
        ]
        """The indices of the segments that the device may take."""

    def plan(self, moved: Collection[int], *, merged: bool = True) -> Plan:
        groups = [
            (self._device, self._settings, group[2]) if index in moved else group
            for index, group in enumerate(self._segments)
        ]
        return self._contest.costs.price(self._instance, _merge(groups) if merged else groups)

    def enter_best(self, label: str) -> None:
        """Race the mix that gains the most time for its error."""
        self._contest.budget.announce(f"weighing each region's gain against its error on {label}")
        self._enter(label, self._by_worth())

    def enter_tail(self, label: str) -> None:
        """Race the longest end of the model that stays accurate: early rounding is amplified the most."""
        self._contest.budget.announce(f"finding where {label} is accurate enough")
        chosen, error = self._accurate_tail()
        if (mix := self._enter(label, chosen)) is not None and error is not None:
            cause = f"accuracy: if {self._device.label} starts a region earlier, the result {describe(error)}"
            mix.cuts[self._segments[chosen[-1]][2][0]] = cause

    def _accurate_tail(self) -> tuple[list[int], float | None]:
        """Its segments, last first, and the error that one more would cause, if that is what ends it."""
        contest, chosen = self._contest, []
        # This program stays alive, so that its subgraphs are not compiled again.
        alive = [self._program(())]
        for index in reversed(self.eligible):
            if contest.spare == 0 or (program := self._compiled([*chosen, index])) is None:
                break
            if (error := self._error(program)) > _TAIL_SHARE * self._limit:
                return chosen, error
            alive[1:] = [program]
            chosen.append(index)
        return chosen, None

    def _enter(self, label: str, chosen: Sequence[int]) -> Candidate | None:
        """If the whole is not accurate enough, the last of `chosen` is given up first."""
        contest = self._contest
        if not chosen:
            why = "no region gains within the tolerance" if contest.spare else "the budget was spent"
            contest.skip(f"{label}, in part", self.plan(self.eligible), why)
        while chosen and contest.budget.remaining > 0:
            name = f"{label} for {len(chosen)} of {len(self._segments)} regions"
            if (mix := contest.build(name, self._instance, self.plan(chosen))) is None:
                return None
            if mix.difference.error <= self._limit:
                if contest.time(mix):
                    contest.admit(mix)
                return mix
            mix.entry.outcome = "too close to the tolerance"
            chosen = chosen[:-1] if contest.spare else []
        return None

    def _by_worth(self) -> list[int]:
        """The segments to move, best value first."""
        contest = self._contest
        # Both programs stay alive, so that every mix of their subgraphs needs no more compiling.
        before = self._program(())
        after = self._program(self.eligible) if contest.spare else None
        if after is None or contest.spare == 0:
            return []
        gains = self._gains(before, after)
        penalty = SWITCH_SHARE * self._base.seconds
        errors = {
            index: self._error(self._program([index]))
            for index in best_runs(gains, len(self._segments), penalty)
            if contest.spare > 0
        }
        safe: list[int] = []
        for index in sorted(errors, key=lambda at: errors[at] ** 2 / max(gains[at], penalty)):
            # The errors of separate regions are close to independent, so their squares add.
            if math.hypot(errors[index], *(errors[each] for each in safe)) <= self._limit:
                safe.append(index)
        worthwhile = best_runs({index: gains[index] for index in safe}, len(self._segments), penalty)
        return [index for index in safe if index in worthwhile]

    def _gains(self, before: Program, after: Program) -> dict[int, float]:
        deadline = time.monotonic() + min(_TIMING_SECONDS, self._contest.spare)
        rounds: list[tuple[list[float], list[float]]] = []
        while len(rounds) < (_MOST_ROUNDS if time.monotonic() < deadline else _LEAST_ROUNDS):
            rounds.append((self._trace(before), self._trace(after)))
        # The first round prepares kernels and buffers.
        return {at: statistics.median(old[at] - new[at] for old, new in rounds[1:]) for at in self.eligible}

    def _error(self, program: Program) -> float:
        return self._contest.verifier.check(self._instance, program, probe=False).error

    def _compiled(self, moved: Collection[int]) -> Program | None:
        try:
            return self._program(moved)
        except CompileFailure as failure:
            if failure.lost:
                raise
            logger.info("a region stays where it is: %s", failure)
            return None

    def _program(self, moved: Collection[int]) -> Program:
        return self._contest.compiler.program(self._instance, self.plan(moved, merged=False))

    def _trace(self, program: Program) -> list[float]:
        spans = program.trace(self._contest.inputs(self._base))
        seconds = {span.work.operations: span.seconds for span in spans if isinstance(span.work, Subgraph)}
        return [seconds[subgraph.operations] for subgraph in program.plan.subgraphs]


def best_runs(gains: Mapping[int, float], count: int, penalty: float) -> list[int]:
    """Which of `count` segments in a row to move for the most gain, if each change between a moved segment
    and an unmoved one costs `penalty`. One with no entry in `gains` cannot move."""
    stayed: tuple[float, list[int]] = (0.0, [])
    moved: tuple[float, list[int]] = (0.0, [])
    for index in range(count):
        total, chosen = max(moved, (stayed[0] - penalty, stayed[1]))
        stayed = max(stayed, (moved[0] - penalty, moved[1]))
        moved = (total + gains.get(index, -math.inf), [*chosen, index])
    return max(stayed, moved, key=lambda each: each[0])[1]


def _segments(contest: Contest, base: Candidate, movable: Collection[str]) -> list[Group]:
    """The base's subgraphs in pieces, each wholly movable or wholly not."""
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
