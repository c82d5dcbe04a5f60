"""Lets one thread at a time into an execution provider whose sessions are not safe beside each other."""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import Any

from trivium.providers.interface import Device

# Sessions of these share nothing that is unguarded. Two of WebGPU's corrupt each other, and the rest make
# no promise.
_INDEPENDENT = frozenset(
    f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "NvTensorRTRTX", "Dml", "ROCM", "MIGraphX")
)


class Turn:
    """Held while a session is opened, run or freed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._discarded: deque[Any] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._discarded.clear()
        self._lock.release()

    def discard(self, holder: list[Any]) -> None:
        """Free what the list holds, now or when the turn ends. The garbage collector must never wait."""
        self._discarded.append(holder.pop())
        if self._lock.acquire(blocking=False):
            self.__exit__()


_shared: dict[str, Turn] = {}


def turn_for(device: Device) -> Turn:
    """The turn for a new session: its execution provider's, or one of its own where that is enough."""
    name = dict(device.capabilities).get("execution_provider")
    return Turn() if name is None or name in _INDEPENDENT else _shared.setdefault(name, Turn())


if hasattr(os, "register_at_fork"):
    # The thread that held a turn is not in the child.
    os.register_at_fork(after_in_child=_shared.clear)
