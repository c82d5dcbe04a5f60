"""Cuts a model into one stage for each node, from the nodes' speeds, links and memory. It calls no node."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trivium.graph.errors import UnsupportedError
from trivium.graph.extract import extract
from trivium.graph.model import Model
from trivium.partitioner.pipeline import partition_pipeline, stage_loads
from trivium.partitioner.problem import Link
from trivium.profiles.estimate import estimate
from trivium.profiles.profile import DeviceProfile
from trivium.providers.interface import HOST, Device
from trivium.reports import wording
from trivium.tuner.costs import skeleton
from trivium.tuner.instance import Instance

COPIES = 3
"""While it tunes, a stage holds its weights in the object store, in the reference and in an engine."""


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


def cut(instance: Instance, surveys: Sequence[Survey]) -> list[Piece]:
    """The stages in running order."""
    model, sized = instance.model, instance.sized
    if len(model.operations) < len(surveys):
        raise UnsupportedError(
            f"the model has {wording.count(len(model.operations), 'operation')} left after folding, too few "
            f"for {wording.count(len(surveys), 'stage')}. Ask for fewer, or for replicas."
        )
    names = [f"worker {index + 1}" for index in range(len(surveys))]
    nodes = [
        Device(name, "cpu", "ray", space=name, hardware=name, memory=int(survey.memory / COPIES))
        for name, survey in zip(names, surveys, strict=True)
    ]
    seconds = {name: _seconds(instance, survey) for name, survey in zip(names, surveys, strict=True)}
    costs = {operation: {name: seconds[name][operation] for name in names} for operation in model.by_name}
    problem = skeleton(instance, nodes, costs)
    links: dict[tuple[str, str], Link] = {}
    for name, survey in zip(names, surveys, strict=True):
        links[HOST, name], links[name, HOST] = survey.receive, survey.send
    nbytes = {name: sized.types.get(name, type).nbytes for name, type in model.types.items()}
    problem = dataclasses.replace(problem, links=links, nbytes=nbytes)
    try:
        plan = partition_pipeline(problem, names, use_all=True)
    except UnsupportedError as error:
        room = ", ".join(wording.size(survey.memory) for survey in surveys)
        raise UnsupportedError(
            f"the model, with {wording.size(model.weight_bytes)} of weights, cannot be cut into "
            f"{wording.count(len(surveys), 'stage')}: {str(error).rstrip('.')}. The workers have {room} of "
            f"memory, and a stage may fill 1/{COPIES} of that, since tuning holds its weights {COPIES} times."
        ) from error

    parts = [extract(model, subgraph.operations) for subgraph in plan.subgraphs]
    writer = {name: position for position, part in enumerate(parts) for name in part.outputs}
    pieces = []
    for position, (part, subgraph, load) in enumerate(
        zip(parts, plan.subgraphs, stage_loads(problem, plan), strict=True)
    ):
        forwards = {
            later: read
            for later, reader in enumerate(parts)
            if (read := tuple(name for name in reader.inputs if writer.get(name) == position))
        }
        pieces.append(
            Piece(
                names.index(subgraph.device.id),
                part,
                tuple(name for name in part.inputs if name not in writer),
                tuple(sorted({writer[name] for name in part.inputs if name in writer})),
                forwards,
                tuple(name for name in part.outputs if name in model.outputs),
                load,
                sum(nbytes[name] for name in part.inputs),
            )
        )
    return pieces


def _seconds(instance: Instance, survey: Survey) -> dict[str, float]:
    """Each operation's time on the node's best device. Shape arithmetic costs only its overhead."""
    choices = []
    for profile in survey.profiles:
        sized = estimate(instance.sized, profile)
        choices.append({name: sized.get(name, profile.overhead) for name in instance.model.by_name})
    return min(choices, key=lambda seconds: sum(seconds.values()))
