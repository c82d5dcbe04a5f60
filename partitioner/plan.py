"""A plan: which operations run where, in what order, and what is copied between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from trivium.providers.interface import KINDS, Device, Kind, Settings


@dataclass(frozen=True)
class Subgraph:
    """Operations that one device runs in one launch."""

    device: Device
    operations: tuple[str, ...]
    inputs: tuple[str, ...]
    """Run-time tensors that it reads and does not write, in order of first use."""
    outputs: tuple[str, ...]
    """Tensors that it writes and that another subgraph or the caller needs, in order of writing."""
    settings: Settings = field(default_factory=Settings)
    predicted: float = 0.0
    """Seconds, with the launch."""


@dataclass(frozen=True)
class Transfer:
    """One upload or download. `source` and `target` are memory spaces, and one of them is the host's."""

    tensor: str
    source: str
    target: str
    nbytes: int
    predicted: float = 0.0


@dataclass(frozen=True)
class Plan:
    subgraphs: tuple[Subgraph, ...]
    """In an order in which they can run."""
    transfers: tuple[Transfer, ...]
    """In order of need. A tensor enters each memory space at most once."""
    overlap: bool = False
    """Whether independent subgraphs run at once, and copies beside compute."""

    @property
    def predicted(self) -> float:
        """Seconds for one request with nothing overlapped."""
        return sum(step.predicted for step in (*self.subgraphs, *self.transfers))

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        used = {subgraph.device.kind for subgraph in self.subgraphs}
        return tuple(kind for kind in KINDS if kind in used)

    @cached_property
    def placement(self) -> Mapping[str, Device]:
        """The device of each operation."""
        return {name: subgraph.device for subgraph in self.subgraphs for name in subgraph.operations}
