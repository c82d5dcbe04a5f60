"""Puts a plan's subgraphs and transfers in one sequence, and says what each step reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trivium.partitioner.plan import Plan, Subgraph, Transfer
from trivium.providers.interface import HOST

Place = tuple[str, str]
"""A tensor in a memory space."""


@dataclass(frozen=True)
class Step:
    work: Subgraph | Transfer
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]

    @property
    def lane(self) -> str:
        """Steps in one lane share hardware, so they gain nothing by running at once."""
        if isinstance(self.work, Subgraph):
            return self.work.device.hardware
        return f"{self.work.source} to {self.work.target}"


def sequence(plan: Plan) -> list[Step]:
    """Each transfer comes as late as it can, so that a download never waits on a device needlessly."""
    pending = {(transfer.tensor, transfer.target): transfer for transfer in plan.transfers}
    steps: list[Step] = []

    def bring(place: Place) -> None:
        if transfer := pending.pop(place, None):
            source = (transfer.tensor, transfer.source)
            bring(source)
            steps.append(Step(transfer, (source,), (place,)))

    for subgraph in plan.subgraphs:
        space = subgraph.device.space
        reads = tuple((name, space) for name in subgraph.inputs)
        for place in reads:
            bring(place)
        steps.append(Step(subgraph, reads, tuple((name, space) for name in subgraph.outputs)))
    for place in list(pending):
        bring(place)
    return steps


def download_groups(steps: Sequence[Step], *, together: bool) -> dict[int, list[Transfer]]:
    """What each download fetches. `together`, the last of a run from one space fetches all, in one wait."""
    groups: dict[int, list[Transfer]] = {}
    for index, step in enumerate(steps):
        if isinstance(step.work, Transfer) and step.work.target == HOST:
            before = groups.get(index - 1) if together else None
            groups[index] = [step.work]
            if before and before[0].source == step.work.source:
                groups[index - 1], groups[index] = [], [*before, step.work]
    return groups


def expiries(steps: Sequence[Step], kept: set[Place]) -> list[list[Place]]:
    """For each step, the places that no later step reads, other than those to be kept."""
    last = {place: index for index, step in enumerate(steps) for place in (*step.writes, *step.reads)}
    expired: list[list[Place]] = [[] for _ in steps]
    for place, index in last.items():
        if place not in kept:
            expired[index].append(place)
    return expired


def dependencies(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the earlier steps that write what it reads."""
    writers = {place: index for index, step in enumerate(steps) for place in step.writes}
    return [{writers[place] for place in step.reads if place in writers} for step in steps]
