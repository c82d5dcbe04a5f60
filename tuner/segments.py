"""Cuts a run of operations into pieces of similar cost, where the fewest bytes cross."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from trivium.runtime.specialised import SpecialisedModel


def split(
    specialised: SpecialisedModel,
    operations: Sequence[str],
    count: int,
    costs: Mapping[str, float] | None = None,
) -> list[tuple[str, ...]]:
    """At most `count` consecutive pieces: fewer where values of unknown type leave no place to cut."""
    crossing, blocked = _crossings(specialised, operations)
    reached = list(itertools.accumulate(costs[name] + 1e-12 if costs else 1.0 for name in operations))
    open_cuts = [cut for cut in range(1, len(operations)) if not blocked[cut]]
    cuts: set[int] = set()
    for number in range(1, count if open_cuts else 0):
        share = reached[-1] / count
        # A third of a piece either way is near enough, and leaves room to find a narrow place.
        distance = {cut: abs(reached[cut - 1] - number * share) / share for cut in open_cuts}
        cuts.add(min(open_cuts, key=lambda cut: (max(distance[cut], 1 / 3), crossing[cut], distance[cut])))
    bounds = [0, *sorted(cuts), len(operations)]
    return [tuple(operations[start:end]) for start, end in itertools.pairwise(bounds)]


def _crossings(specialised: SpecialisedModel, operations: Sequence[str]) -> tuple[list[int], list[int]]:
    """For a cut before each operation: the bytes that cross it, and how many values cannot."""
    model, sized = specialised.model, specialised.sized.types
    written = {name: at for at, each in enumerate(operations) for name in model.by_name[each].writes}
    last_read = {name: at for at, each in enumerate(operations) for name in model.by_name[each].reads}
    nbytes, blocked = [0] * (len(operations) + 1), [0] * (len(operations) + 1)
    for name in written.keys() & last_read.keys():
        size = (sized.get(name) or model.types[name]).nbytes
        for changes, amount in ((nbytes, size), (blocked, name in specialised.uncuttable)):
            changes[written[name] + 1] += amount
            changes[last_read[name] + 1] -= amount
    return list(itertools.accumulate(nbytes)), list(itertools.accumulate(blocked))
