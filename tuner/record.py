"""The one cache record: a search's winner and, until the search is over, how far it has come."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from trivium.providers.interface import Store
from trivium.tuner.acceptance import Complexity
from trivium.tuner.report import Trial, TuningReport
from trivium.tuner.samples import Feed

logger = logging.getLogger(__name__)

_VERSION = 2
"""Raise it when old entries would mislead: they are then never found, and age out of the cache."""


class Winner(msgspec.Struct):
    plan: str | None
    """The text of a saved plan, or `None` for the plan that was in use already."""
    pace: float = 0.0


class Tried(msgspec.Struct):
    """A candidate of an unfinished search, whose `Trial` has the same place in the report."""

    plan: str | None
    """As in `Winner`."""
    complexity: Complexity
    replicas: list[int]
    """The places of the candidates that it runs side by side."""
    cuts: dict[str, str]


class Checkpoint(msgspec.Struct):
    """What another process needs to go on with a search."""

    trials: list[Trial]
    tried: list[Tried]
    finalists: list[int]
    """Places in `tried`, the best first."""
    exhausted: list[str]
    """The proposers that have nothing more to offer."""
    spent: float
    notes: list[str]


class Record(msgspec.Struct, kw_only=True):
    winners: list[Winner] = []
    """One plan, or the replicas that serve many requests together. Empty where nothing is known yet."""
    report: TuningReport | None = None
    sizes: dict[str, tuple[int, ...]] = {}
    """The input shapes at which the report's times hold."""
    samples: str = ""
    """The digest of the inputs that the winners were verified on."""
    budget: float | None = None
    """The budget with which the search came to its end, if it has."""
    checkpoint: Checkpoint | None = None
    savings: float = 0.0
    """Seconds of tuning that the requests of earlier processes earned and did not use."""
    has_fixed_plans: bool = False
    """In the record for open shapes, whether some shapes have a record of their own."""
    expires: float | None = None

    @property
    def has_own_plan(self) -> bool:
        return any(each.plan is not None for each in self.winners)

    def is_finished(self, budget: float) -> bool:
        """Whether searching again with this budget would find nothing new."""
        return self.budget is not None and self.budget >= budget


def read(store: Store, key: str | None) -> Record:
    """An empty record, where there is no key or the entry is absent, unreadable or expired."""
    data = None if key is None else store.get("plans", f"{_VERSION} {key}")
    try:
        record = Record() if data is None else msgspec.json.decode(data, type=Record)
    except msgspec.DecodeError as error:
        logger.info("ignoring a cached plan: %s", error)
        return Record()
    return Record() if record.expires is not None and record.expires < time.time() else record


def update(store: Store, key: str | None, **fields: Any) -> None:
    """Of two processes that write at once, one wins whole. The other's work is repeated, no more."""
    if key is not None:
        record = msgspec.structs.replace(read(store, key), **fields)
        store.put("plans", f"{_VERSION} {key}", msgspec.json.encode(record))


def digest(feeds: Sequence[Feed]) -> str:
    hasher = xxhash.xxh3_128()

    def add(value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype != object:
            hasher.update(f"{value.dtype}{value.shape}".encode())
            hasher.update(value.tobytes())
        elif isinstance(value, list | np.ndarray):
            for item in value if isinstance(value, list) else value.flat:
                add(item)
        else:
            hasher.update(repr(value).encode())

    add([value for feed in feeds for value in feed.values()])
    return hasher.hexdigest()


def count_different(feeds: Sequence[Feed]) -> int:
    return len({digest([feed]) for feed in feeds})
