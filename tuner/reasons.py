"""Why things are as they are, as values. Reports put them into words, and no code reads those."""

from __future__ import annotations

from enum import Enum, StrEnum, auto

import msgspec


class Origin(Enum):
    """How a plan came about. The value is what a saved plan says of it."""

    PROVISIONAL = "provisional: the first call's inputs decide"
    UNTUNED = "not tuned yet"
    BEST_SO_FAR = "the best so far, still being tuned"
    MEASURED = "measured on this machine"
    TINY = "too small to gain from tuning"
    ESTIMATED = "estimated, with nothing measured"
    PROFILE = "planned from a saved profile, with nothing measured"
    MADE_UP_PROFILE = "planned from a made-up profile, with nothing measured"
    SAVED = "a saved plan"

    @property
    def is_final(self) -> bool:
        """Whether tuning is over for it."""
        return self not in (Origin.PROVISIONAL, Origin.UNTUNED, Origin.BEST_SO_FAR)


class Caution(StrEnum):
    """What a user is warned of, once for each graph."""

    AMPLIFIES = auto()
    COARSE_STEP = auto()
    EXACTNESS_COSTS = auto()
    STEPS_COMPILE = auto()
    WRONG_ANSWER = auto()


class Outcome(StrEnum):
    """What became of a candidate."""

    UNFINISHED = auto()
    WON = auto()
    SLOWER = auto()
    TIED = auto()
    TOO_LITTLE_FASTER = auto()
    # It ran, and its error ruled it out.
    WRONG = auto()
    INEXACT = auto()
    TOO_CLOSE = auto()
    NEEDS_TOLERANCE = auto()
    # It broke.
    UNCOMPILABLE = auto()
    FAILED = auto()
    # It was not run.
    BUDGET_SPENT = auto()
    BUDGET_TOO_SMALL = auto()
    NO_MEMORY = auto()
    DEVICE_LOST = auto()
    MOSTLY_REFUSED = auto()
    HOPELESS = auto()
    NO_REGION_GAINS = auto()


class Option(StrEnum):
    """An option by which the caller places operations."""

    PIN = auto()
    PREFER = auto()
    OWN_DEVICE = auto()
    LOW_POWER = auto()
    PLAN = auto()


class Wish(msgspec.Struct, frozen=True, array_like=True):
    """The caller's reason for an operation's device."""

    option: Option
    value: str = ""

    def __str__(self) -> str:
        return {
            Option.PIN: f"pinned by {self.value!r}",
            Option.PREFER: f"prefer={self.value!r}",
            Option.OWN_DEVICE: "the caller's own device",
            Option.LOW_POWER: "power_preference='low-power'",
            Option.PLAN: "the saved plan",
        }[self.option]
