"""What the caller asked for, checked once."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal, get_args

from trivium.graph.errors import DataError
from trivium.profiles.cache import parse_size
from trivium.profiles.records import MOST_THREADS
from trivium.providers.interface import Device
from trivium.tuner.goal import AccuracyGoal

if TYPE_CHECKING:
    from trivium.partitioner.plan_file import SavedPlan
    from trivium.profiles.profile import Profile

PowerPreference = Literal["default", "high-performance", "low-power"]

DEFAULT_BUDGET = 30.0
ACCURACY_BUDGET = 150.0
"""The default with an accuracy goal, since each candidate then runs on many samples."""


@dataclass(frozen=True)
class ContextOptions:
    """Which devices may be used, and which are favoured."""

    devices: tuple[str, ...] | None = None
    prefer: str | None = None
    power_preference: PowerPreference = "default"
    accelerated: bool = True
    emulate: bool = False
    threads: int | None = None
    adopted: Device | None = None
    """The caller's own device. It replaces its provider's other devices, and is preferred."""
    isolate: bool = False
    memory_limit: int | float | None = None
    """For each accelerator: bytes if it is an `int`, and otherwise a share of the device's memory."""

    def __post_init__(self) -> None:
        if self.devices is not None and not (self.devices and all(isinstance(d, str) for d in self.devices)):
            raise DataError(f"devices is {list(self.devices)!r}; expected names such as ['gpu', 'cpu'].")
        if self.prefer is not None and not isinstance(self.prefer, str):
            raise DataError(f"prefer is {self.prefer!r}; expected one name, such as 'gpu'.")
        if self.power_preference not in get_args(PowerPreference):
            choices = ", ".join(map(repr, get_args(PowerPreference)))
            raise DataError(f"power_preference is {self.power_preference!r}; expected one of {choices}.")
        if self.threads is not None:
            if not (isinstance(self.threads, Integral) and 1 <= int(self.threads) <= MOST_THREADS):
                raise DataError(f"threads is {self.threads!r}; expected a whole number, 1 to {MOST_THREADS}.")
            # numpy's numbers cannot be saved as JSON.
            object.__setattr__(self, "threads", int(self.threads))
        if self.isolate not in (True, False):
            raise DataError(f"isolate is {self.isolate!r}; expected True or False.")
        if self.isolate and self.adopted is not None:
            raise DataError(
                "isolate uses another process, which cannot share your gpu_device or adapter. Drop one."
            )
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", _memory_limit(self.memory_limit))


@dataclass(frozen=True)
class CompileOptions:
    """How one model is to be tuned."""

    tolerance: float | None = None
    pin: Mapping[str, str] = field(default_factory=dict)
    budget: float = DEFAULT_BUDGET
    profile: Profile | None = None
    plan: SavedPlan | None = None
    background: bool | None = None
    """`None` tunes in the background only what would otherwise be tuned in the first call."""
    max_batch: int = 1
    latency_target: float | None = None
    accuracy: AccuracyGoal | None = None

    @property
    def goal(self) -> AccuracyGoal | None:
        """The caller's or, unless the caller gives a tolerance, the one that a saved plan was tuned to."""
        is_inherited = self.accuracy is None and self.tolerance is None and self.plan and self.plan.accuracy
        return AccuracyGoal.parse(self.plan.accuracy) if self.plan and is_inherited else self.accuracy

    def __post_init__(self) -> None:
        if self.accuracy is not None:
            object.__setattr__(self, "accuracy", AccuracyGoal.parse(self.accuracy))
            if self.tolerance is not None:
                raise DataError(
                    "accuracy takes the place of tolerance, so they cannot both be given. Drop one."
                )
        if self.tolerance is not None and not (_is_amount(self.tolerance) and math.isfinite(self.tolerance)):
            raise DataError(f"tolerance is {self.tolerance!r}; expected a number, 0 or more, such as 1e-4.")
        if not _is_amount(self.budget):
            raise DataError(f"budget is {self.budget!r}; expected seconds, 0 or more.")
        object.__setattr__(self, "budget", float(self.budget))
        if not isinstance(self.pin, Mapping) or not all(
            isinstance(text, str) for item in self.pin.items() for text in item
        ):
            raise DataError(f"pin is {self.pin!r}; expected a mapping such as {{'Conv': 'gpu'}}.")
        if self.background not in (None, True, False):
            raise DataError(f"background is {self.background!r}; expected True or False.")
        rows, target = self.max_batch, self.latency_target
        if isinstance(rows, bool) or not (isinstance(rows, Integral) and int(rows) >= 1):
            raise DataError(f"max_batch is {rows!r}; expected a whole number, 1 or more.")
        if target is not None and not (_is_amount(target) and target > 0):
            raise DataError(f"latency_target is {target!r}; expected a number of seconds above 0.")
        if self.plan is not None and (self.pin or self.profile is not None):
            raise DataError("a saved plan fixes every placement, so it cannot be given with pin or profile.")


def _memory_limit(given: object) -> int | float:
    value = given
    if isinstance(given, str):
        value = float(given) if re.fullmatch(r"0?\.\d+|1(\.0*)?", given.strip()) else parse_size(given)
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if 0 < number <= 1:
            return number
        if number > 1 and number.is_integer():
            return int(number)
    raise DataError(
        f"memory_limit is {given!r}; expected bytes, a size such as '6GB', or a share such as 0.25."
    )


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and float(value) >= 0
