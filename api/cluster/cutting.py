"""Cuts a model into one stage for each node, from the nodes' speeds, links and memory. It calls no node."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes.extract import extract
from trivium.partitioner.pipeline.balance import balance
from trivium.partitioner.pipeline.stages import PipelineProblem, Stage, Worker
from trivium.partitioner.problem import Link
from trivium.partitioner.units import tied_tasks
from trivium.profiles.estimate import estimate
from trivium.profiles.profile import DeviceProfile
from trivium.reports import wording
from trivium.runtime.plans import skeleton
from trivium.runtime.specialised import SpecialisedModel

logger = logging.getLogger(__name__)

COPIES = 4
"""While it is checked, a stage holds its weights in the object store, in the reference and in an engine,
which needs room to repack them."""
_UNEVENNESS = 1.5
"""If the model allows it, no stage holds more than this many equal shares of the weights."""


@dataclass(frozen=True)
class Survey:
    """What was measured on one worker."""

    profiles: Sequence[DeviceProfile]
    receive: Link
    send: Link
    memory: float


@dataclass(frozen=True)
class Piece:
    """One stage. Other stages are named by their positions in running order."""

    worker: int
    """The index of its survey."""
    model: Model
    inputs: tuple[str, ...]
    """Those that the caller gives."""
    sources: tuple[int, ...]
    forwards: Mapping[int, tuple[str, ...]]
    results: tuple[str, ...]
    load: float
    """Estimated seconds for one request, with its transfers."""
    received_bytes: int


def cut(instance: SpecialisedModel, surveys: Sequence[Survey]) -> list[Piece]:
    """The stages in running order."""
    model, sized = instance.model, instance.sized
    if len(model.operations) < len(surveys):
        raise UnsupportedError(
            f"the model has {wording.count(len(model.operations), 'operation')} left after folding, too few "
            f"for {wording.count(len(surveys), 'stage')}. Ask for fewer, or for replicas."
        )
    nbytes = {name: sized.types.get(name, type).nbytes for name, type in model.types.items()}
    try:
        stages = _balanced(_problem(instance, surveys, nbytes), model.weight_bytes)
    except UnsupportedError as error:
        room = ", ".join(wording.size(survey.memory) for survey in surveys)
        raise UnsupportedError(
            f"the model, with {wording.size(model.weight_bytes)} of weights, cannot be cut into "
            f"{wording.count(len(surveys), 'stage')}: {str(error).rstrip('.')}. The workers have {room} of "
            f"memory, and a stage may fill 1/{COPIES} of that, since tuning holds its weights {COPIES} times."
        ) from error

    parts = [extract(model, stage.operations) for stage in stages]
    writer = {name: position for position, part in enumerate(parts) for name in part.outputs}
    names, pieces = _names(surveys), []
    for position, (part, stage) in enumerate(zip(parts, stages, strict=True)):
        forwards = {
            later: read
            for later, reader in enumerate(parts)
            if (read := tuple(name for name in reader.inputs if writer.get(name) == position))
        }
        pieces.append(
            Piece(
                names.index(stage.worker.name),
                part,
                tuple(name for name in part.inputs if name not in writer),
                tuple(sorted({writer[name] for name in part.inputs if name in writer})),
                forwards,
                tuple(name for name in part.outputs if name in model.outputs),
                stage.load,
                sum(nbytes[name] for name in part.inputs),
            )
        )
    return pieces


def _names(surveys: Sequence[Survey]) -> list[str]:
    return [f"worker {number}" for number in range(1, len(surveys) + 1)]


def _problem(
    instance: SpecialisedModel, surveys: Sequence[Survey], nbytes: Mapping[str, int]
) -> PipelineProblem:
    """Only weights take memory in it. Room for the largest operation's tensors is set aside."""
    model, nodes = instance.model, dict(zip(_names(surveys), surveys, strict=True))
    seconds = {name: _seconds(instance, survey) for name, survey in nodes.items()}
    costs = {operation: {name: seconds[name][operation] for name in nodes} for operation in model.by_name}
    problem = skeleton(instance, [], costs)
    tensors = [*model.inputs, *model.producers]
    working = max(sum(nbytes[name] for name in (*task.reads, *task.writes)) for task in problem.tasks)
    workers = tuple(
        Worker(
            name,
            name,
            max(0.0, (survey.memory - working) / COPIES),
            receive={tensor: survey.receive.cost(nbytes[tensor]) for tensor in tensors},
            send={tensor: survey.send.cost(nbytes[tensor]) for tensor in tensors},
        )
        for name, survey in nodes.items()
    )
    return PipelineProblem(
        problem.tasks,
        workers,
        {name: nbytes[name] for name in model.constants},
        tuple(tuple(problem.tasks[index].name for index in tied) for tied in tied_tasks(problem)),
        frozenset(model.outputs),
        use_all=True,
    )


def _balanced(problem: PipelineProblem, weight_bytes: int) -> Sequence[Stage]:
    """Stages are asked for to spread the weights, which speed alone might leave on one node."""
    fair = _UNEVENNESS * weight_bytes / len(problem.workers)
    limits = (fair, 2 * fair, 0.9 * weight_bytes, 0.99 * weight_bytes) if len(problem.workers) > 1 else ()
    for limit in sorted(limit for limit in limits if limit < weight_bytes):
        workers = tuple(dataclasses.replace(w, memory=min(w.memory or 0, limit)) for w in problem.workers)
        try:
            return balance(dataclasses.replace(problem, workers=workers))
        except UnsupportedError as error:
            logger.debug("no cut keeps each stage to %s: %s", wording.size(limit), error)
    return balance(problem)


def _seconds(instance: SpecialisedModel, survey: Survey) -> dict[str, float]:
    """Each operation's time on the node's best device. Shape arithmetic costs only its overhead."""
    choices = []
    for profile in survey.profiles:
        sized = estimate(instance.sized, profile)
        choices.append({name: sized.get(name, profile.overhead) for name in instance.model.by_name})
    return min(choices, key=lambda seconds: sum(seconds.values()))
