"""The range of each float input on which a plan was verified, to tell a request that is unlike them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trivium.partitioner.plan import Subgraph
from trivium.providers.interface import Device, Settings
from trivium.tuner import policy

_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


class Range(NamedTuple):
    """An infinity counts as the largest float32, so that a range can be written as JSON."""

    low: float
    high: float
    faintest: float
    """The least of the inputs' greatest magnitudes. An input of zeros does not count."""

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def overflows_float16(self) -> bool:
        return self.size > _LARGEST_FLOAT16

    def is_far_from(self, verified: Range) -> bool:
        margin = (policy.FAR_ABOVE - 1) * verified.size
        return (
            self.low < verified.low - margin
            or self.high > verified.high + margin
            or self.faintest * policy.FAR_BELOW < verified.faintest < _LARGEST
            or self.overflows_float16 > verified.overflows_float16
        )


Ranges = dict[str, Range]


def ranges_of(feed: Mapping[str, Any]) -> Ranges | None:
    """`None` if it has a NaN, whose fate is not defined."""
    ranges = {}
    for name, value in feed.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
            low, high = float(value.min()), float(value.max())
            if low != low:
                return None
            low, high = min(max(low, -_LARGEST), _LARGEST), max(min(high, _LARGEST), -_LARGEST)
            ranges[name] = Range(low, high, max(-low, high) or _LARGEST)
    return ranges


def joined(several: Iterable[Ranges | None]) -> Ranges:
    ranges: Ranges = {}
    for each in filter(None, several):
        for name, new in each.items():
            old = ranges.get(name, new)
            ranges[name] = Range(
                min(old.low, new.low), max(old.high, new.high), min(old.faintest, new.faintest)
            )
    return ranges


def is_unlike(request: Ranges, verified: Ranges) -> bool:
    return any(name not in verified or each.is_far_from(verified[name]) for name, each in request.items())


def computes_narrowly(subgraph: Subgraph) -> bool:
    """Whether it computes float32 operations in 16 or 8 bits, and so is right on a narrow range only."""
    return is_narrow_on(subgraph.device, subgraph.settings)


def is_narrow_on(device: Device | None, settings: Settings) -> bool:
    """A saved plan need not describe a device that was written in by hand."""
    usual = device.precisions[0] if device else "f32"
    return (settings.precision or usual) != "f32" or settings.quantisation is not None
