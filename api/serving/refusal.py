"""Why a request gets no answer, in HTTP's terms."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping

from trivium.graph.errors import DataError, DeviceError, TriviumError, UnsupportedError
from trivium.runtime.exhaustion import out_of_memory

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""The status that logs and metrics give, by custom, to a request whose client did not wait."""

_STATUS = ((DataError, 400), (UnsupportedError, 422), (TriviumError, 500))


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def unavailable(message: str, retry_seconds: float = 1) -> Refusal:
    return Refusal(503, message, {"Retry-After": str(max(1, math.ceil(retry_seconds)))})


def client_left() -> Refusal:
    return Refusal(CLIENT_LEFT, "the client left before it had its answer.")


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, DeviceError | MemoryError):
        return unavailable(str(out_of_memory(error) if isinstance(error, MemoryError) else error))
    if isinstance(error, TriviumError):
        return Refusal(next(status for kind, status in _STATUS if isinstance(error, kind)), str(error))
    logger.error("a request failed", exc_info=error)
    return Refusal(500, f"the server failed with {type(error).__name__}. See its log.")
