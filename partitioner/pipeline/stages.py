"""A pipeline problem and its answer as plain data. Any unit of time will do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trivium.partitioner.problem import Task


@dataclass(frozen=True)
class Worker:
    """Something that can run one stage: a device, an accelerator card or a node of a cluster."""

    name: str
    kind: str
    """Its key in each task's costs."""
    memory: float | None = None
    launch: float = 0.0
    receive: Mapping[str, float] = field(default_factory=dict)
    """The cost of each tensor that enters its stage, however many tasks read it. Others are free."""
    send: Mapping[str, float] = field(default_factory=dict)
    """The cost of each tensor that leaves its stage, however many stages read it."""
    hardware: str | None = None
    """Of the workers with the same value, only one gets a stage."""


@dataclass(frozen=True)
class PipelineProblem:
    """Give workers one stage each, in any order but with no cycle, so that the largest load is least.

    A stage's load is its launch, compute, receiving and sending. Its memory holds its weights and the
    tensors of its largest task.
    """

    tasks: tuple[Task, ...]
    """In any order. A tensor that none of them writes comes from outside."""
    workers: tuple[Worker, ...]
    nbytes: Mapping[str, float] = field(default_factory=dict)
    """Sizes of weights and tensors. Others take no memory."""
    together: tuple[tuple[str, ...], ...] = ()
    """Sets of tasks that must each share a stage."""
    outputs: frozenset[str] = frozenset()
    """Tensors that are sent even if no other stage reads them."""
    use_all: bool = False
    """Whether every worker gets a stage, even one that only slows the pipeline."""


@dataclass(frozen=True)
class Stage:
    worker: Worker
    operations: tuple[str, ...]
    load: float
