"""The plans that serve a range of sizes, and which of them takes a request."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trivium.partitioner.plan import Plan
from trivium.scheduler.route import Route
from trivium.scheduler.table import PlanTable, Signature
from trivium.tuner.samples import Feed

if TYPE_CHECKING:
    from trivium.partitioner.plan_file import SavedBucket
    from trivium.scheduler.ladder import Ladder, Point

_MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class Bucket:
    """A plan for fixed shapes that also takes smaller requests, padded. The plan table holds its route.

    One without a `point` is a second plan for open shapes, on the other side of a crossover.
    """

    point: Point | None
    least_work: int = 0
    most_work: int | None = None
    signature: Signature = None
    open_route: Route | None = None

    def is_meant_for(self, work: int) -> bool:
        return self.least_work <= work and (self.most_work is None or work < self.most_work)


def is_accelerated(plan: Plan) -> bool:
    return any(each.device.kind != "cpu" or not each.device.takes_open_shapes for each in plan.subgraphs)


class Buckets:
    def __init__(self, table: PlanTable) -> None:
        self._table = table
        self.all: tuple[Bucket, ...] = ()
        """Some may have lost their place in the plan table."""
        self._points: dict[Signature, Point | None] = {}
        self._found: dict[Signature, Bucket | None] = {}

    @cached_property
    def ladder(self) -> Ladder:
        """It takes an analysis of the model, so a graph that stays on the CPU never asks for it."""
        from trivium.graph.padding import Padding
        from trivium.scheduler.ladder import Ladder

        return Ladder(Padding(self._table.tuner.general))

    @property
    def live(self) -> list[Bucket]:
        return [bucket for bucket in self.all if self.route(bucket) is not None]

    def route(self, bucket: Bucket) -> Route | None:
        return bucket.open_route or self._table.fixed(bucket.signature)

    def point(self, signature: Signature) -> Point | None:
        """The open sizes of such requests, or `None` if they can only run as they are."""
        tuner, points = self._table.tuner, self._points
        if signature not in points:
            if len(points) >= _MOST_REMEMBERED:
                points = self._points = {}
            shapes = self._table.shapes(signature)
            points[signature] = None if tuner.shape_inputs else self.ladder.point(shapes)
        return points[signature]

    def signature(self, point: Point) -> Signature:
        shapes = self.ladder.shapes(point)
        return tuple(shapes[name] for name in self._table.tuner.open_inputs)

    def find(self, signature: Signature) -> Bucket | None:
        """The smallest bucket that is meant for such requests."""
        found = self._found
        if signature in found and ((bucket := found[signature]) is None or self.route(bucket) is not None):
            return bucket
        if len(found) >= _MOST_REMEMBERED:
            found = self._found = {}
        bucket = found[signature] = self._choose(signature) if self.all else None
        return bucket

    def add(self, bucket: Bucket) -> None:
        self.all = (*(each for each in self.live if each.point != bucket.point), bucket)
        self._found = {}

    def padded(self, point: Point, feed: Feed) -> Feed | None:
        return self.ladder.padding.pad(feed, self.ladder.lengths(point))

    def cut(self, outputs: Sequence[Any], feed: Feed) -> list[Any] | None:
        """The request's own outputs, or `None` if the padding may have spoilt them."""
        names, padding = self._table.tuner.source.outputs, self.ladder.padding
        cut = padding.cut(dict(zip(names, outputs, strict=True)), feed)
        return None if padding.is_spoilt(cut) else [cut[name] for name in names]

    def saved(self) -> list[SavedBucket]:
        from trivium.partitioner.plan_file import SavedBucket

        routes = [(bucket, route) for bucket in self.all if (route := self.route(bucket))]
        return [
            SavedBucket(route.preferred.report.saved(), each.least_work, each.most_work)
            for each, route in routes
        ]

    def notes(self) -> list[str]:
        """What a report says of the buckets, and of the sizes that cannot be padded."""
        ladder, notes = self.ladder, []
        for bucket in self.live:
            route = self.route(bucket)
            devices = (
                dict.fromkeys(each.device.label for each in route.active.plan.subgraphs) if route else ()
            )
            sizes = "any size" if bucket.point is None else f"up to {ladder.describe(bucket.point)}, padded,"
            lower = f" if they take over {_amount(bucket.least_work)}" if bucket.least_work else ""
            upper = "" if bucket.most_work is None else f" if they take under {_amount(bucket.most_work)}"
            notes.append(f"Requests of {sizes} run on {', '.join(devices)}{lower}{upper}.")
        return notes + [f"{cause}." for cause in self.obstacles()]

    def obstacles(self) -> list[str]:
        if fixing := self._table.tuner.shape_inputs:
            return [f"Nothing can be padded, because the values of input {fixing[0]!r} fix a shape"]
        return [
            f"The size {symbol} cannot be padded, because {axis.obstacle}"
            for symbol, axis in self.ladder.padding.axes.items()
            if axis.obstacle is not None
        ]

    def _choose(self, signature: Signature) -> Bucket | None:
        ladder, point = self.ladder, self.point(signature)
        if point is None:
            return None
        work = ladder.work(point)
        meant = [
            bucket
            for bucket in self.live
            if bucket.is_meant_for(work) and (bucket.point is None or ladder.fits(point, bucket.point))
        ]
        return min(
            meant, key=lambda each: -math.inf if each.point is None else ladder.work(each.point), default=None
        )


def _amount(work: int) -> str:
    return f"about {float(f'{work:.2g}'):,.0f} multiply-adds"
