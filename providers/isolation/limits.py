"""How long a child process may take before it counts as hung."""

from __future__ import annotations

import math
import os

from trivium.graph.errors import DataError

_LONGEST = 86_400.0


def compile_seconds() -> float:
    return _read("TRIVIUM_COMPILE_TIMEOUT", 120.0)


def run_seconds() -> float:
    return _read("TRIVIUM_RUN_TIMEOUT", 60.0)


def _read(variable: str, default: float) -> float:
    text = os.environ.get(variable, default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise DataError(f"{variable} is {text!r}; expected seconds, such as 300.")
    return min(seconds, _LONGEST)
