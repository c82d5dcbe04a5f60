"""How a program's answers differ from the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.state.caches import GROUP_QUERY
from trivium.partitioner.plan import Subgraph
from trivium.runtime.program import Program
from trivium.tuner.goal import Score
from trivium.tuner.samples import Feed
from trivium.tuner.verify import accuracy


@dataclass(frozen=True)
class Difference:
    """The worst error of a run, and the tensor that has it."""

    error: float = 0.0
    tensor: str = ""
    failure: str = ""
    """What the device said, if it gave no answer at all."""
    overall: float | None = None
    """The error in the model's outputs, where `error` is only that of the worst region."""
    is_usual: bool | None = None
    """Whether the answers are to the last bit those of onnxruntime, with its optimiser or without.
    Known only for a model that quantises."""
    score: Score | None = None
    miss: str | None = None
    """Where an accuracy goal decides in place of `error`: how it is missed, or nothing if it is not."""

    def __str__(self) -> str:
        if self.miss:
            return self.miss
        if self.failure:
            return f"it failed on inputs that the reference takes: {self.failure}"
        return f"{self.tensor!r} {accuracy.describe(self.error)}"


@dataclass(frozen=True)
class Culprit:
    subgraph: Subgraph
    difference: Difference


def answers_of(program: Program, feeds: Sequence[Feed]) -> list[Feed] | Difference:
    """Its outputs by name for each feed, or its failure."""
    model = program.model
    try:
        runs = [program.run([feed[name] for name in model.inputs]) for feed in feeds]
    except (DataError, UnsupportedError) as error:
        return Difference(math.inf, failure=str(error))
    return [dict(zip(model.outputs, outputs, strict=True)) for outputs in runs]


def between(answer: Feed, expected: Feed) -> Difference:
    return worst(Difference(accuracy.error(value, expected[name]), name) for name, value in answer.items())


def without_unused_room(model: Model, answer: Feed, expected: Feed) -> Feed:
    """The answer, with zeros past each sequence's end in its `GroupQueryAttention` caches.

    The reference has zeros there. A cache that is written in place keeps what it held, which nothing reads.
    """
    cleared = dict(answer)
    for name, value in answer.items():
        writer, wanted = model.producers.get(name), expected[name]
        is_cache = writer and (writer.domain, writer.op_type) == GROUP_QUERY and name in writer.outputs[1:3]
        if is_cache and np.shape(value) == wanted.shape:
            is_written = wanted.any(axis=(1, 3), keepdims=True)
            is_used = np.logical_or.accumulate(is_written[:, :, ::-1], axis=2)[:, :, ::-1]
            cleared[name] = np.where(is_used, value, wanted)
    return cleared


def compare(program: Program, known: Sequence[Feed]) -> Difference:
    """`known` has the program's inputs, and the reference's outputs for them."""
    answers: Any = answers_of(program, known)
    return answers if isinstance(answers, Difference) else worst(map(between, answers, known))


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda difference: difference.error, default=Difference())
