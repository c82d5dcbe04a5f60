"""Finds the parts of a graph that could run beside other work."""

from __future__ import annotations

from collections.abc import Sequence

from trivium.partitioner.units import Units

_MOST_BRANCHES = 400


def branches(units: Units, seconds: Sequence[float]) -> list[list[int]]:
    """Sets of units, in order of the time that running each beside its siblings could save.

    A branch is a unit with all that exists only to feed it: its subtree in the post-dominator tree.
    """
    end = units.count
    parent = post_dominators(units)
    work, children = [*seconds, 0.0], [list[int]() for _ in parent]
    for unit in range(end):
        work[parent[unit]] += work[unit]
        children[parent[unit]].append(unit)
    # A fork comes before its siblings in the tree, so it cannot run beside them.
    beside = [0.0] * (end + 1)
    for unit in range(end):
        if len(units.successors[unit]) <= 1:
            beside[parent[unit]] += work[unit]
    promise = [0.0] * (end + 1)
    for unit in reversed(range(end)):
        own = work[unit] if len(units.successors[unit]) <= 1 else 0.0
        # Part of a branch is worth trying too, to even out the sides, but after whole ones.
        promise[unit] = min(work[unit], max(beside[parent[unit]] - own, promise[parent[unit]] / 4))

    found: list[list[int]] = []
    heads = sorted((unit for unit in range(end) if promise[unit] > 0), key=lambda unit: -promise[unit])
    for head in heads[:_MOST_BRANCHES]:
        members = [head]
        for unit in members:
            members.extend(children[unit])
        found.append(members)
    alone = sorted(range(end), key=lambda unit: -seconds[unit])[:_MOST_BRANCHES]
    return found + [[unit] for unit in alone]


def post_dominators(units: Units) -> list[int]:
    """The first unit on every path from each unit to the end, which has the number `units.count`."""
    end = units.count
    parent, depth = [end] * (end + 1), [0] * (end + 1)
    # Skew-binary jump pointers: a long edge beside a long chain costs the logarithm of its length.
    jump = [end] * (end + 1)
    for unit in reversed(range(end)):
        meeting, *others = units.successors[unit] or [end]
        for other in others:
            if depth[meeting] < depth[other]:
                meeting, other = other, meeting
            while depth[meeting] > depth[other]:
                meeting = jump[meeting] if depth[jump[meeting]] >= depth[other] else parent[meeting]
            while meeting != other:
                step = parent if jump[meeting] == jump[other] else jump
                meeting, other = step[meeting], step[other]
        parent[unit], depth[unit] = meeting, depth[meeting] + 1
        far = jump[meeting]
        jump[unit] = jump[far] if depth[meeting] - depth[far] == depth[far] - depth[jump[far]] else meeting
    return parent
