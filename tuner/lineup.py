"""The plans that serve many requests together: how they are described, and remembered between processes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import msgspec

from trivium.partitioner.plan import Plan
from trivium.profiles.machine import Machine
from trivium.providers.interface import KINDS, Kind
from trivium.scheduler.program import MOST_FRAMES
from trivium.scheduler.replicas import HOST_HARDWARE, Replica, Team, hardware_shares
from trivium.tuner.routing import Route

_BRIEF_SECONDS = 0.002
"""Between requests this brief, a core would idle for a part of its time that counts."""


class Member:
    """A verified plan, with its own failover, as a replica."""

    def __init__(self, route: Route, seconds: float = 0.0, *, staged: bool = False) -> None:
        self.route, self.staged = route, staged
        failover = route.failover
        self.replica = Replica(route.run, lambda: failover.active.program.plan, width(self.plan), seconds)

    @property
    def plan(self) -> Plan:
        """The plan in use now."""
        return self.route.failover.active.program.plan

    @property
    def label(self) -> str:
        failover = self.route.failover
        shapes = " for fixed shapes" if failover.active.instance.fixed else ""
        return label(self.plan, staged=self.staged and not failover.avoided) + shapes


@dataclass(eq=False)
class Lineup:
    """What `map` uses for some shapes."""

    base: Route
    """What `run` uses for them."""
    members: tuple[Member, ...]
    origin: str
    notes: list[str]
    """What became of the other candidates."""

    @cached_property
    def team(self) -> Team:
        return Team(tuple(member.replica for member in self.members))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        used = {kind for member in self.members for kind in member.plan.kinds}
        return tuple(kind for kind in KINDS if kind in used)

    def describe(self) -> list[str]:
        parts = "; ".join(f"{each.label}, {rate(each.replica.seconds)}" for each in self.members)
        how = f"{len(self.members)} replicas, fed by expected finish time: " if self.members[1:] else ""
        avoided = {d: why for each in self.members for d, why in each.route.failover.avoided.items()}
        return [
            f"map uses {how}{parts} ({self.origin}).",
            *(f"map has left {device} for now, because {why}" for device, why in avoided.items()),
            *self.notes,
        ]


def width(plan: Plan) -> int:
    """How many requests to run at once: what the hardware can take, and one more if it would else wait."""
    shares = hardware_shares(plan)
    settings = [each.settings for each in plan.subgraphs if each.device.hardware == HOST_HARDWARE]
    cores = Machine.current().cores
    streams = max((max(s.concurrency, cores // (s.threads or cores)) for s in settings), default=1)
    if all(each.device.kind == "cpu" for each in plan.subgraphs):
        # With a request on every core, one more would share a core and its caches with another.
        return streams + (streams == 1 or plan.predicted < _BRIEF_SECONDS)
    return min(len(shares) + streams, MOST_FRAMES)


def label(plan: Plan, *, staged: bool = False) -> str:
    names = []
    for subgraph in plan.subgraphs:
        settings = subgraph.settings
        changes = [f"concurrency={settings.concurrency}"] * (settings.concurrency > 1)
        changes += [f"threads={settings.threads}"] * (settings.threads is not None)
        changes += ["=".join(option) for option in settings.options]
        names.append(subgraph.device.label + (f" with {' and '.join(changes)}" if changes else ""))
    if staged:
        return f"a pipeline of {', then '.join(names)}"
    return " + ".join(dict.fromkeys(names)) or "constants"


def rate(seconds: float) -> str:
    requests = 1 / max(seconds, 1e-9)
    return f"{requests:,.0f} requests a second" if requests >= 100 else f"{requests:.3g} requests a second"


class SavedMember(msgspec.Struct):
    plan: str | None
    """The text of a saved plan, or `None` for the plan that `run` uses."""
    seconds: float
    staged: bool


class Record(msgspec.Struct):
    members: list[SavedMember]
    notes: list[str]
    budget: float
    samples: str
    """The digest of the graph's samples, on which the members were verified."""
    expires: float | None = None
