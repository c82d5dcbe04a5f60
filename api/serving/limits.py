"""A served model's name and default limits. Importing this needs no web framework."""

from __future__ import annotations

import os
import re
from pathlib import PurePath

from trivium.graph.errors import DataError

MAX_BATCH = 16
MAX_REQUEST_BYTES = 64_000_000

_UNFIT = re.compile(r"[^\w.-]+", re.ASCII)


def name_of(model: object) -> str:
    stem = PurePath(os.fsdecode(model)).stem if isinstance(model, str | os.PathLike) else ""
    return _UNFIT.sub("_", stem).strip(".") or "model"


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip(".") or _UNFIT.search(name):
        raise DataError(f"the model's name is {name!r}; expected letters, digits, '_', '.' and '-'.")
    return name
