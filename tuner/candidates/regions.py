"""Cuts a plan into regions, some of which go to another device or other settings."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Mapping, Sequence

from trivium.partitioner.plan import Plan
from trivium.providers.interface import Device, Settings
from trivium.runtime.compiler import CompileFailure
from trivium.runtime.plans import Group
from trivium.runtime.program import Program
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search
from trivium.tuner.segments import split

logger = logging.getLogger(__name__)


class Regions:
    """A region is named by its index. Whole regions are timed, so fusion cannot make their costs lie."""

    def __init__(
        self, search: Search, base: Candidate, device: Device, settings: Settings, label: str
    ) -> None:
        """Regions of `base` may move to `device` with `settings`, which `label` names."""
        self._search, self._specialised = search, base.specialised
        self._device, self._settings, self.label = device, settings, label
        choices = search.support.choices(base.specialised)
        favoured, wished = choices.favoured, choices.wishes
        refused = search.support.refusals(base.specialised, device, settings.precision)
        free = {n for n in favoured if n not in refused and (n not in wished or device.id in favoured[n])}
        self._regions = _regions(search, base, free)
        self.movable = [
            index
            for index, (owner, own, names) in enumerate(self._regions)
            if names[0] in free and (owner, own) != (device, settings)
        ]
        self.compile_seconds = search.compile_seconds(base.specialised, [device])
        self.check_seconds = len(search.verifier.feeds) * base.seconds

    def __len__(self) -> int:
        return len(self._regions)

    def first_operation(self, index: int) -> str:
        return self._regions[index][2][0]

    def plan(self, moved: Collection[int], *, merged: bool = True) -> Plan:
        groups = [
            (self._device, self._settings, group[2]) if index in moved else group
            for index, group in enumerate(self._regions)
        ]
        return self._search.costs.price(self._specialised, _merge(groups) if merged else groups)

    def program(self, moved: Collection[int]) -> Program:
        """With a subgraph for each region."""
        return self._search.compiler.program(self._specialised, self.plan(moved, merged=False))

    def program_if_it_compiles(self, moved: Collection[int]) -> Program | None:
        try:
            return self.program(moved)
        except CompileFailure as failure:
            if failure.lost:
                raise
            logger.info("a region stays where it is: %s", failure)
            return None

    def share(self, program: Program) -> float:
        return self._search.verifier.share(self._specialised, program)

    def error(self, program: Program) -> float:
        return self._search.verifier.check(self._specialised, program, probe=False).error

    def propose(self, chosen: Sequence[int], cuts: Mapping[str, str] | None = None) -> Proposals:
        """Move these regions. If that is not accurate enough, the last of them is given up first."""
        search = self._search
        if not chosen:
            none = Candidate(
                f"{self.label}, in part", self._specialised, self.plan(self.movable), Complexity.SPLIT
            )
            search.skip(none, Outcome.NO_REGION_GAINS if search.spare else Outcome.BUDGET_SPENT)
        while chosen:
            label, plan = f"{self.label} for {len(chosen)} of {len(self)} regions", self.plan(chosen)
            complexity = Complexity.SPLIT if len(plan.subgraphs) > 1 else Complexity.SETTINGS
            mix = Candidate(
                label, self._specialised, plan, complexity, priority=Priority.ESSENTIAL, lossy=True
            )
            mix.cuts.update(cuts or {})
            yield mix
            inaccurate = mix.trial.outcome in (Outcome.WRONG, Outcome.TOO_CLOSE)
            chosen = chosen[:-1] if inaccurate and search.spare else []


def _regions(search: Search, base: Candidate, movable: Collection[str]) -> list[Group]:
    """The base's subgraphs in pieces, each wholly movable or wholly not."""
    total = sum(subgraph.predicted for subgraph in base.plan.subgraphs) or 1.0
    regions: list[Group] = []
    for subgraph in base.plan.subgraphs:
        costs = search.costs.operations(base.specialised, subgraph.device.id)
        count = max(1, round(policy.REGIONS * subgraph.predicted / total))
        for piece in split(base.specialised, subgraph.operations, count, costs):
            for _, names in itertools.groupby(piece, key=movable.__contains__):
                regions.append((subgraph.device, subgraph.settings, tuple(names)))
    return regions


def _merge(groups: Sequence[Group]) -> list[Group]:
    return [
        (device, settings, [name for _, _, names in run for name in names])
        for (device, settings), run in itertools.groupby(groups, key=lambda group: group[:2])
    ]
