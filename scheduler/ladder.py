"""Chooses the sizes of buckets from the traffic. It is pure: it compiles nothing and reads no clock."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from trivium.graph.padding import Padding
from trivium.graph.symbolic import Symbol, evaluate
from trivium.graph.symbolic.work import work
from trivium.tuner import policy
from trivium.tuner.samples import Feed

Point = tuple[int, ...]
"""A number for each of the model's open sizes."""

_SHRINKING = 0.7


class Ladder:
    """A request fits a bucket that is no smaller along the axes that can be padded, and else equal."""

    def __init__(self, padding: Padding) -> None:
        self.padding, self._sizes = padding, padding.sizes
        self._symbols = padding.sizes.symbols
        self._paddable = [symbol in padding.paddable for symbol in self._symbols]
        self._work = work(padding.sizes)

    def point(self, shapes: Mapping[str, Sequence[int]]) -> Point | None:
        """`None` for inputs that are empty, or that the model takes only by broadcasting, if at all."""
        lengths = self._sizes.lengths(shapes)
        is_known = lengths and all(name in self._sizes.shapes for name in shapes)
        return (
            tuple(lengths.values())
            if lengths and is_known and all(map(lengths.get, self.padding.paddable))
            else None
        )

    def describe(self, point: Point) -> str:
        return ", ".join(f"{symbol} = {size}" for symbol, size in self.lengths(point).items())

    def lengths(self, point: Point) -> dict[Symbol, int]:
        return dict(zip(self._symbols, point, strict=True))

    def shapes(self, point: Point) -> dict[str, tuple[int, ...]]:
        return self._sizes.input_shapes(self.lengths(point))

    def work(self, point: Point) -> int:
        return evaluate(self._work, self.lengths(point))

    def family(self, point: Point) -> Point:
        """Equal for requests that could share a bucket."""
        return tuple(size for size, pads in zip(point, self._paddable, strict=True) if not pads)

    def fits(self, request: Point, bucket: Point) -> bool:
        return self.family(request) == self.family(bucket) and all(map(int.__le__, request, bucket))

    def resized(self, feed: Feed, point: Point, junk: np.random.Generator | None = None) -> Feed | None:
        """The request with its ends cut off or padded, to stand for one of these sizes."""
        return self.padding.pad(self.cropped(feed, point), self.lengths(point), junk)

    def cropped(self, feed: Feed, point: Point) -> Feed:
        shapes = self.shapes(point).items()
        return {**feed, **{name: feed[name][(*map(slice, shape), ...)].copy() for name, shape in shapes}}

    def covering(self, request: Point, buckets: Collection[Point]) -> list[Point]:
        """Buckets for a request that fits none, best first. They leave room for what may come next."""
        kin = [bucket for bucket in buckets if self.family(bucket) == self.family(request)]
        largest = max(kin, key=self.work, default=None)

        def rounded(headroom: float) -> Point:
            return tuple(
                size
                if not pads or (self._is_rows(axis) and (largest is None or size <= largest[axis]))
                else _power_of_two(size if self._is_rows(axis) else max(size * headroom, policy.LEAST_BUCKET))
                for axis, (size, pads) in enumerate(zip(request, self._paddable, strict=True))
            )

        choices = [rounded(policy.BUCKET_HEADROOM), rounded(1), self.snug(request), request]
        if largest is not None:
            joined = tuple(
                old if old >= size else new
                for old, size, new in zip(largest, request, choices[0], strict=True)
            )
            if self.work(joined) <= policy.MOST_JOINED_WORK * self.work(choices[0]):
                choices.insert(0, joined)
        return list(filter(self._is_valid, dict.fromkeys(choices)))

    def addition(
        self,
        traffic: Mapping[Point, int],
        buckets: Sequence[Point],
        barred: Collection[Point],
        unserved: float,
        least_calls: int,
    ) -> Point | None:
        """The bucket that would save this traffic the most work, if that is worth a compile.

        A request that fits no bucket counts as `unserved` times its own work. `least_calls` must gain.
        """
        most_rows = [max(sizes) for sizes in zip(*traffic, strict=True)]
        snug = list(map(self.snug, traffic))
        tall = [
            tuple(most_rows[at] if self._is_rows(at) else size for at, size in enumerate(each))
            for each in snug
        ]
        choices = [
            each
            for each in dict.fromkeys((*snug, *tall, *traffic))
            if each not in barred and each not in buckets and self._is_valid(each)
        ]
        if not choices:
            return None
        now, counts = self._costs(traffic, buckets, unserved).min(0), np.array(list(traffic.values()))
        saved = np.maximum(now - self._costs(traffic, choices, math.inf)[1:], 0)
        gains = np.where((saved > 0) @ counts >= least_calls, saved @ counts, 0)
        return choices[gains.argmax()] if gains.max() >= policy.BUCKET_GAIN * (now @ counts) else None

    def least_useful(self, traffic: Mapping[Point, int], buckets: Sequence[Point], unserved: float) -> Point:
        """The bucket whose loss would add the least work."""
        costs, counts = self._costs(traffic, buckets, unserved), np.array(list(traffic.values()))
        without = [np.delete(costs, row, 0).min(0) @ counts for row in range(1, len(costs))]
        return buckets[int(np.argmin(without))]

    def descending(self, point: Point, *, padded: bool) -> Iterator[Point]:
        """This point and ever smaller ones. If they are to be `padded`, they all fit it."""
        axes = [axis for axis, pads in enumerate(self._paddable) if pads or not padded]
        while True:
            yield point
            smaller = (
                each for axis in sorted(axes, key=lambda axis: -point[axis]) for each in _below(point, axis)
            )
            if (found := next(filter(self._is_valid, smaller), None)) is None:
                return
            point = found

    def inside(self, bucket: Point) -> Point:
        """A request that leaves padding along every axis that can have any."""
        for axis in (axis for axis, pads in enumerate(self._paddable) if pads):
            bucket = next(filter(self._is_valid, _below(bucket, axis)), bucket)
        return bucket

    def _costs(self, traffic: Collection[Point], buckets: Sequence[Point], unserved: float) -> np.ndarray:
        """The work that each request takes with no bucket, and then with each."""
        requests = np.array(list(traffic)).reshape(len(traffic), len(self._symbols))
        rows = [unserved * np.array([float(self.work(each)) for each in traffic])]
        for bucket in buckets:
            fitting = np.where(self._paddable, requests <= bucket, requests == bucket).all(1)
            rows.append(np.where(fitting, float(self.work(bucket)), math.inf))
        return np.array(rows)

    def snug(self, request: Point) -> Point:
        """The next round sizes."""
        step = policy.BUCKET_STEP
        return tuple(
            -(-size // step) * step if pads and not self._is_rows(axis) else size
            for axis, (size, pads) in enumerate(zip(request, self._paddable, strict=True))
        )

    def _is_rows(self, axis: int) -> bool:
        """Callers choose their batches, so those seldom grow unannounced."""
        symbol = self._symbols[axis]
        return symbol == self.padding.rows and symbol.axis == 0

    def _is_valid(self, point: Point) -> bool:
        return self._sizes.lengths(self.shapes(point)) == self.lengths(point)


def _power_of_two(size: float) -> int:
    return 1 << (math.ceil(size) - 1).bit_length()


def _below(point: Point, axis: int) -> Iterator[Point]:
    """Points that are well below along one axis. There are several, as a model may take only some sizes."""
    start = int(point[axis] * _SHRINKING)
    for size in range(start, max(start - 64, 0), -1):
        yield (*point[:axis], size, *point[axis + 1 :])
