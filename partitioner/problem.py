"""A placement problem as plain data: operations, tensors, devices and what each costs. Times are seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trivium.graph.model import Carried
from trivium.providers.interface import Device


@dataclass(frozen=True, slots=True)
class Task:
    """An operation as the partitioner sees it."""

    name: str
    reads: tuple[str, ...]
    """Tensors that are computed or fed at run time."""
    writes: tuple[str, ...]
    costs: Mapping[str, float]
    """Compute time by device id. It may go only to a device listed here."""
    weights: tuple[str, ...] = ()
    """Constants: they take memory on the task's device, and are never transferred at run time."""


@dataclass(frozen=True)
class Link:
    """The cost of copying in one direction between two memory spaces."""

    latency: float
    bandwidth: float
    """Bytes a second."""

    def cost(self, nbytes: int) -> float:
        return self.latency + nbytes / self.bandwidth


@dataclass(frozen=True)
class Region:
    """A timing of several operations together. It replaces their own costs where one subgraph on that
    device holds them all, since engines fuse. It excludes the launch."""

    device: str
    operations: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class Problem:
    """Minimise compute + launches + copies. Copies between two device spaces pass through the host."""

    tasks: tuple[Task, ...]
    """In an order in which they can run."""
    devices: tuple[Device, ...]
    """In priority order, which breaks ties."""
    nbytes: Mapping[str, int]
    """The size of every tensor and weight."""
    inputs: Mapping[str, str]
    """The memory space in which each graph input arrives."""
    outputs: Mapping[str, str]
    """The memory space in which each graph output is wanted."""
    launch: Mapping[str, float]
    """The fixed cost of each subgraph, by device id."""
    links: Mapping[tuple[str, str], Link]
    """By source and target space: both directions between the host and every other space."""
    regions: tuple[Region, ...] = field(default=())
    uncuttable: frozenset[str] = frozenset()
    """Tensors of unknown type: the writer and the readers of each must share one subgraph."""
    state: Mapping[Carried, int] = field(default_factory=dict)
    """Inputs and outputs that stay wherever the plan uses them, each with the bytes to set aside there."""
