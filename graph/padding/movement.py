"""Padding rules for operators that move or make elements, and compute nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from trivium.graph.padding.intervals import ANY, ZERO, Interval, at_most, hull
from trivium.graph.padding.step import Facts, Spoilt, Step, Track
from trivium.graph.symbolic.expressions import product, quotient
from trivium.graph.symbolic.node import table
from trivium.graph.symbolic.positions import counted_axes
from trivium.graph.symbolic.rules import is_from_end

_SHIFTS = "moves elements along that axis"


def _same(first: Interval, *others: Interval) -> Interval:
    return first


def _spread(step: Step, facts: Facts) -> Facts:
    """With a track for each growing axis along which the elements only repeat."""
    repeated = Track(1, facts.real, facts.real)
    axes = [axis for axis, size in enumerate(step.result) if step.varies(size)]
    return replace(facts, tracks={axis: facts.tracks.get(axis, repeated) for axis in axes})


def _with_track(facts: Facts, axis: int, track: Track) -> Facts:
    return replace(facts, tracks={**facts.tracks, axis: track})


def _transpose(step: Step) -> Facts:
    rank = len(step.result)
    order = list(step.attribute("perm") or range(rank)[::-1])
    return step.carry({0: [order.index(axis) for axis in range(rank)]}, _same)


def _reshape(step: Step) -> Facts:
    """Each track survives if the number of runs before it, in memory, does not depend on the padding."""
    source, facts = step.shape(0), step.operand(0)
    targets = [axis for axis, size in enumerate(step.result) if step.varies(size)]
    if len(targets) != len(facts.tracks):
        raise Spoilt("folds that axis into another that grows with it")
    tracks = {}
    for target, (axis, track) in zip(targets, sorted(facts.tracks.items()), strict=True):
        runs = quotient(product(source[:axis]) * track.runs, product(step.result[:target]))
        if runs is None or step.varies(runs) or quotient(step.result[target], runs) is None:
            raise Spoilt("lays out the elements in a way that depends on that size")
        is_whole = step.result[target] * track.runs == source[axis] * runs
        tracks[target] = Track(runs, track.padding, track.first if is_whole else facts.real)
    return replace(facts, tracks=tracks)


def _tile(step: Step) -> Facts:
    facts, repeats = step.carry({0: step.kept(0)}, _same, resized=True), step.parameter(1)
    if any(step.varies(repeats[axis]) for axis in facts.tracks):
        raise Spoilt("repeats that axis by its own size")
    tracks = {axis: replace(track, runs=track.runs * repeats[axis]) for axis, track in facts.tracks.items()}
    facts = _spread(step, replace(facts, tracks=tracks))
    is_cyclic = any(
        step.varies(count) and size != 1 for count, size in zip(repeats, step.shape(0), strict=True)
    )
    return replace(facts, positional=step.numbered()) if is_cyclic else facts


def _fill(step: Step) -> Facts:
    value = step.attribute("value")
    return _spread(step, Facts(real=ZERO if value is None else Interval.of(value)))


def _range(step: Step) -> Facts:
    (start,), (limit,), (stride,) = map(step.parameter, range(3))
    if step.varies(start, stride):
        raise Spoilt("uses that size as a number")
    is_integer = getattr(step.model.types[step.operation.outputs[0]].dtype, "kind", "") == "i"
    is_counting = stride == 1 and is_integer
    real = Interval(start, limit - 1) if is_counting else ANY
    if not step.varies(limit):
        return Facts(real=real)
    track = Track(1, Interval(limit, math.inf), Interval(start, start)) if is_counting else Track()
    return Facts({0: track}, real, step.numbered())


def _concat(step: Step) -> Facts:
    axis, last = step.axis(1), step.given[-1]
    routes = {position: step.kept(position, axis) for position in step.given}
    cause = "puts other elements after that axis, so the padding would stand between them"
    facts = step.carry(routes, hull, cause=cause, settled=[(last, axis)])
    track = step.operand(last).tracks.get(axis)
    if track is None:
        return facts
    if track.runs != 1:
        raise Spoilt(cause)
    step.mixes = _SHIFTS if last else None
    return _with_track(facts, axis, Track(1, track.padding, facts.real))


def _slice(step: Step) -> Facts:
    source, slices = step.operand(0), step.slices()
    facts = step.carry({0: step.kept(0)}, _same, resized=True)
    for axis, (start, end, stride) in slices.items():
        if start == 0 and stride == 1 and step.result[axis] == step.shape(0)[axis]:
            continue
        track = source.tracks.get(axis)
        if (
            step.varies(start)
            or (track and is_from_end(start))
            or (stride < 0 and (track or step.varies(end)))
        ):
            raise Spoilt("counts from the end of that axis")
        if track and track.runs != 1:
            raise Spoilt(_SHIFTS)
        if track:
            step.mixes = _SHIFTS
            tracks = {other: each for other, each in facts.tracks.items() if other != axis}
            if step.varies(step.result[axis]):
                # What follows a shortened part is partly real and partly padding.
                first = track.first if start == 0 else source.real
                tracks[axis] = Track(1, hull(track.padding, source.real), first)
            facts = replace(facts, tracks=tracks)
        elif step.varies(step.result[axis]):
            facts = _with_track(facts, axis, Track(1, source.real, source.real))
            facts = replace(facts, positional=step.numbered())
    return facts


def _pad(step: Step) -> Facts:
    pads, tracks = step.pads(), step.operand(0).tracks
    if step.varies(*(amount for pair in pads.values() for amount in pair)):
        raise Spoilt("uses that size as a number")
    for axis, (before, after) in pads.items():
        if axis in tracks and (before, after) != (0, 0):
            if after != 0 or tracks[axis].runs != 1 or step.attribute("mode", "constant") != "constant":
                raise Spoilt("adds an edge to that axis, where the padding would be")
            step.mixes = _SHIFTS
    return step.carry({0: step.kept(0)}, resized=True)


def _gather(step: Step) -> Facts:
    axis, depth = step.axis(), len(step.shape(1))
    data = [
        each if each < axis else None if each == axis else each + depth - 1
        for each in range(len(step.shape(0)))
    ]
    indices, track, settled = (
        step.model.constants.get(step.operation.inputs[1]),
        step.operand(0).tracks.get(axis),
        [],
    )
    if track and track.runs == 1 and indices is not None and (indices >= 0).all():
        step.mixes, settled = "picks places along that axis", [(0, axis)]
    routes = {0: data, 1: range(axis, axis + depth)}
    return step.carry(
        routes, _same, cause="picks places along that axis that may be padding", settled=settled
    )


def _gather_quantised(step: Step) -> Facts:
    """Rows of a table that is no part of the request."""
    if step.attribute("gather_axis", 0) != 0:
        raise Spoilt("picks along an inner axis, for which there is no rule")
    return step.carry({1: step.kept(1)})


def _gather_nd(step: Step) -> Facts:
    """PyTorch reads a mask at every (row, position), which only moves its axes."""
    counted, tracks = counted_axes(step), step.operand(0).tracks
    if counted is None or any(track.runs != 1 for track in tracks.values()):
        raise Spoilt("picks places along that axis that may be padding")
    rest = range(len(step.shape(1)) - 1, len(step.result))
    settled = [(1, axis) for axis in step.operand(1).tracks]
    facts = step.carry({0: [*counted, *rest]}, _same, settled=settled)
    reads_table = any(step.varies(step.result[target]) and target not in facts.tracks for target in counted)
    return _spread(
        step, replace(facts, positional=step.numbered() if reads_table else step.operand(0).positional)
    )


def _triangle(step: Step) -> Facts:
    (diagonal,), is_upper = step.parameter(1) or [0], step.attribute("upper", 1)
    source, column = step.operand(0), len(step.result) - 1
    facts = step.carry({0: step.kept(0)}, lambda bounds: hull(bounds, ZERO))
    edges = [track for axis, track in source.tracks.items() if axis >= column - 1]
    if any(track.runs != 1 for track in edges):
        raise Spoilt(_SHIFTS)
    if track := source.tracks.get(column):
        # Seen from a real row, the first column is never right of the diagonal, and padding is this far.
        beyond = step.result[-1] - step.result[-2] + 1
        boundary = diagonal if is_upper else diagonal + 1
        padding, first = facts.tracks[column].padding, facts.tracks[column].first
        if at_most(boundary, beyond):
            padding = track.padding if is_upper else ZERO
        if at_most(1, boundary):
            first = ZERO if is_upper else track.first
        facts = _with_track(facts, column, Track(1, padding, first))
    return replace(facts, positional=step.numbered()) if edges else facts


RULES: dict[str, Callable[[Step], Facts]] = table(
    {
        "Transpose": _transpose,
        "Flatten Reshape Squeeze Unsqueeze": _reshape,
        "Expand": lambda step: _spread(step, step.carry({0: step.aligned(0)}, _same)),
        "Tile": _tile,
        "ConstantOfShape": _fill,
        "Range": _range,
        "Concat": _concat,
        "Split": lambda step: step.carry({0: step.kept(0, step.axis())}, _same, cause="splits that axis"),
        "Slice": _slice,
        "Pad": _pad,
        "Gather": _gather,
        "GatherElements": lambda step: step.carry({0: step.kept(0, step.axis()), 1: step.kept(1)}, _same),
        "GatherND": _gather_nd,
        "ms.GatherBlockQuantized": _gather_quantised,
        "Trilu": _triangle,
    }
)
