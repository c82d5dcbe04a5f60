"""A server's limits, and the names of its models. Importing this needs no web framework."""

from __future__ import annotations

import os
import re
from pathlib import PurePath

from trivium.graph.errors import DataError

PACKAGES = "starlette", "uvicorn", "prometheus_client"
"""What serving imports, and the `serve` extra installs."""

MAX_BATCH = 16
MAX_REQUEST_BYTES = 64_000_000
MAX_QUEUE = 256
MAX_QUEUE_BYTES = 256_000_000
DRAIN_SECONDS = 20.0
"""Kubernetes kills a process 30 s after it has asked it to stop."""

_UNFIT = re.compile(r"[^\w.-]+", re.ASCII)


def name_of(model: object) -> str:
    return fit_name(PurePath(os.fsdecode(model)).stem if isinstance(model, str | os.PathLike) else "")


def fit_name(text: str) -> str:
    return _UNFIT.sub("_", text).strip(".") or "model"


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip(".") or _UNFIT.search(name):
        raise DataError(f"the model's name is {name!r}; expected letters, digits, '_', '.' and '-'.")
    return name
