"""The child process: compiles each subgraph that it is sent, runs it once, and says how that went."""

from __future__ import annotations

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from typing import IO, Any

import numpy as np
import psutil

from trivium.graph.errors import DataError, TriviumError
from trivium.graph.model import Model, ValueType
from trivium.providers import registry
from trivium.providers.interface import Device, Effort, HostExecutable, Settings
from trivium.providers.isolation import channel
from trivium.providers.refusal import RefusedValuesError

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5.0


def serve(replies: IO[bytes], parent: int) -> None:
    _die_with(parent)
    requests = sys.stdin.buffer
    channel.send(replies, {"is": "ready"})
    try:
        while True:
            request = channel.receive(requests)
            # This timer needs no GIL, so it ends even a hung engine whose parent is gone.
            faulthandler.dump_traceback_later(request["timeout"] + _GRACE_SECONDS, exit=True)
            reason = _attempt(request, requests, replies)
            faulthandler.cancel_dump_traceback_later()
            channel.send(replies, {"is": "verdict", "reason": reason})
    except (EOFError, BrokenPipeError):
        # Engines' destructors can take long, or hang, and there is nothing to save.
        os._exit(0)


def _die_with(parent: int) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while psutil.pid_exists(parent):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _ParentStore:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies

    def get(self, kind: str, key: str) -> bytes | None:
        channel.send(self._replies, {"is": "get", "kind": kind, "key": key})
        return channel.receive_bytes(self._requests) if channel.receive(self._requests)["found"] else None

    def put(self, kind: str, key: str, data: bytes) -> None:
        channel.send(self._replies, {"is": "put", "kind": kind, "key": key}, data)


def _attempt(request: dict[str, Any], requests: IO[bytes], replies: IO[bytes]) -> str | None:
    model = channel.receive_model(requests, request["model"])
    store = _ParentStore(requests, replies) if request["store"] else None
    try:
        _compile_and_run(
            channel.restore_device(request["device"]),
            model,
            channel.restore_settings(request["settings"]),
            Effort(request["tuning_seconds"], store, request["key"]),
        )
    except TriviumError as error:
        return str(error)
    except Exception as error:
        return f"the provider raised {type(error).__name__}: {error}"
    return None


def _compile_and_run(device: Device, model: Model, settings: Settings, effort: Effort) -> None:
    # A provider may open its devices while it lists them, as it has in the parent.
    registry.discover(device.emulated, (device.provider,))
    provider = registry.provider(device.provider)
    executable = provider.compile(device, model, settings, effort)
    types = [model.types[name] for name in model.inputs]
    if any(value.dtype is None or value.shape is None for value in types):
        return
    inputs = [_made_up(value) for value in types]
    try:
        if isinstance(executable, HostExecutable):
            executable.run(inputs)
            return
        memory = provider.memory(device)
        sources = [memory.allocate(value) for value in types]
        results = [memory.allocate(model.types[name]) for name in model.outputs]
        for array, buffer in zip(inputs, sources, strict=True):
            memory.upload(array, buffer)
        executable.bind(sources, results)()
        for buffer in results:
            memory.download(buffer)
    except (DataError, RefusedValuesError) as error:
        logger.debug(
            "the made-up inputs do not suit the subgraph, which is no fault of the device: %s", error
        )


def _made_up(value: ValueType) -> np.ndarray:
    """Ones, since zeros may be divided by."""
    shape = [size if isinstance(size, int) else 1 for size in value.shape or ()]
    return np.full(shape, "1", object) if value.dtype == object else np.ones(shape, value.dtype)
