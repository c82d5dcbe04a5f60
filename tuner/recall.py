"""Remembers tuned plans between processes."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
import xxhash

from trivium.providers.interface import Store
from trivium.tuner.evidence import Evidence
from trivium.tuner.samples import Feed

logger = logging.getLogger(__name__)

_VERSION = 1
"""Raise it when old entries would mislead: they are then never found, and age out of the cache."""


class Record(msgspec.Struct):
    plan: str | None
    """The text of a saved plan, or `None` where the plan for open shapes was the best for these too."""
    evidence: Evidence
    budget: float
    samples: str
    """The digest of the inputs that it was verified on."""
    expires: float | None = None


class _Expiring(Protocol):
    expires: float | None


R = TypeVar("R", bound=_Expiring)


def read(store: Store, key: str, record_type: type[R] = Record) -> R | None:
    """The record, unless it is absent, unreadable or expired. Each type of record needs keys of its own."""
    data = store.get("plans", f"{_VERSION} {key}")
    try:
        record = None if data is None else msgspec.json.decode(data, type=record_type)
    except msgspec.DecodeError as error:
        logger.info("ignoring a cached plan: %s", error)
        return None
    return None if record and record.expires is not None and record.expires < time.time() else record


def write(store: Store, key: str, record: _Expiring) -> None:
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
