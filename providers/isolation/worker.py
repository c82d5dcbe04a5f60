"""The child process: it compiles and runs subgraphs, and answers questions, as its parent asks."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import itertools
import logging
import os
import queue
import signal
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import psutil

from trivium.graph.errors import DeviceError, TriviumError
from trivium.graph.model import Model
from trivium.graph.state.caches import Cache
from trivium.providers import registry
from trivium.providers.interface import Device, Effort, HostExecutable, Launch, Memory, Provider, Settings
from trivium.providers.isolation import channel, trials
from trivium.providers.isolation.channel import Message, Parcel
from trivium.providers.isolation.shared import SharedMemory
from trivium.providers.isolation.supervisor import ERRORS

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5.0
_FREQUENT = ("launch", "run", "download", "synchronize")
"""For a lone call of these, the reader keeps its turn. Handing it over cost 0.2 ms a call on lavapipe."""


def serve(requests: IO[bytes], replies: IO[bytes], parent: int, address: str) -> None:
    _die_with(parent)
    trials.is_child = True
    _Server(requests, replies, SharedMemory(address)).take_turns()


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


class _Server:
    """Threads take turns to read. The one that reads a call makes it, which saves waking another."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], shared: SharedMemory) -> None:
        self._requests, self._replies = requests, replies
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._spare: list[None] = []
        """An entry for each thread that is waiting for its turn."""
        self._calls = _Calls(self, shared)

    def reply(self, number: int, verb: str, arguments: dict[str, Any], data: bytes | None = None) -> None:
        with self._writing:
            channel.send(
                self._replies, Message(number, verb, arguments), None if data is None else (1, [data])
            )

    def take_turns(self) -> None:
        try:
            self._spare.append(None)
            while True:
                self._serve(self._next_call())
        except (EOFError, BrokenPipeError):
            # Engines' destructors can take long, or hang, and there is nothing to save.
            os._exit(0)
        except BaseException:
            logger.exception("the child cannot go on")
            os._exit(1)

    def _next_call(self) -> Message:
        """One that must not hold up the reading."""
        with self._reading:
            while True:
                message = channel.receive(self._requests)
                for verb, arguments in message.ahead:
                    getattr(self._calls, verb)(Message(0, verb, arguments))
                if message.verb == "stored":
                    self._calls.stored(message)
                elif message.is_alone and message.verb in _FREQUENT:
                    self.reply(message.number, *self._answer(message))
                else:
                    break
            self._spare.pop()
            if not self._spare:
                threading.Thread(target=self.take_turns, daemon=True).start()
        return message

    def _serve(self, message: Message) -> None:
        answer = self._answer(message)
        self._spare.append(None)
        self.reply(message.number, *answer)

    def _answer(self, message: Message) -> tuple[str, dict[str, Any]]:
        try:
            return "result", {"value": getattr(self._calls, message.verb)(message)}
        except Exception as error:  # It is raised again in the parent.
            if not isinstance(error, ERRORS):
                logger.debug("a provider let an exception out", exc_info=True)
                error = DeviceError(f"the provider raised {type(error).__name__}: {error}")
            kind = next(index for index, each in enumerate(ERRORS) if isinstance(error, each))
            lost = isinstance(error, DeviceError) and not self._calls.are_devices_well()
            return "error", {"kind": kind, "text": str(error), "lost": lost}


@dataclass
class _Buffer:
    memory: Memory
    buffer: Any
    failure: Exception | None = None
    """Why the latest upload failed. Nobody waits for an upload, so whoever reads the buffer gets this."""

    def readable(self) -> Any:
        if self.failure is not None:
            raise self.failure
        return self.buffer


@dataclass
class _Launch:
    launch: Launch
    inputs: list[_Buffer]
    outputs: list[_Buffer]


class _ParentStore:
    def __init__(self, server: _Server, number: int) -> None:
        self._server, self._number = server, number
        self.answers: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def get(self, kind: str, key: str) -> bytes | None:
        self._server.reply(self._number, "get", {"kind": kind, "key": key})
        return self.answers.get()

    def put(self, kind: str, key: str, data: bytes) -> None:
        self._server.reply(self._number, "put", {"kind": kind, "key": key}, data)


class _Calls:
    """One method for each verb. What the parent holds a handle to stays in `_objects` until it is dropped."""

    def __init__(self, server: _Server, shared: SharedMemory) -> None:
        self._server, self._shared = server, shared
        self._objects: dict[int, Any] = {}
        self._handles = itertools.count(1)
        self._stores: weakref.WeakValueDictionary[int, _ParentStore] = weakref.WeakValueDictionary()
        self._opened: set[Device] = set()

    def are_devices_well(self) -> bool:
        """Tells a lack of memory from a loss, after which only a new process can open the device."""
        return all(trials.is_well(device) for device in tuple(self._opened))

    def confirm(self, message: Message) -> None:
        """Its reply shows that the notices ahead of it are carried out."""

    def drop(self, message: Message) -> None:
        del self._objects[message.arguments["handle"]]

    def stored(self, message: Message) -> None:
        self._stores[message.number].answers.put(next(map(bytes, message.payloads), None))

    def ask(self, message: Message) -> Any:
        module, _, name = message.arguments["function"].partition(":")
        models = [_model(message)] if "model" in message.arguments else []
        return getattr(importlib.import_module(module), name)(_device(message), *models)

    def trial(self, message: Message) -> None:
        # This timer needs no GIL, so it ends even a hung engine whose parent is gone.
        faulthandler.dump_traceback_later(message.arguments["seconds"] + _GRACE_SECONDS, exit=True)
        try:
            device = self._open(message)[1]
            trials.compile_and_run(device, _model(message), _settings(message), self._effort(message))
        finally:
            faulthandler.cancel_dump_traceback_later()

    def compile(self, message: Message) -> tuple[int, bool]:
        provider, device = self._open(message)
        executable = provider.compile(device, _model(message), _settings(message), self._effort(message))
        return self._keep(executable), isinstance(executable, HostExecutable)

    def remember(self, message: Message) -> None:
        self._object(message).remember(self._store(message), message.arguments["key"])

    def time_operations(self, message: Message) -> dict[str, float] | None:
        provider, device = self._open(message)
        inputs = self._parcel(message).get(message.arguments["inputs"], copy=False)
        seconds = provider.time_operations(device, _model(message), _settings(message), inputs)
        return None if seconds is None else {name: float(each) for name, each in seconds.items()}

    def run(self, message: Message) -> Any:
        parcel = self._parcel(message)
        return parcel.put(self._object(message).run(parcel.get(message.arguments["inputs"], copy=False)))

    def allocate(self, message: Message) -> int:
        provider, device = self._open(message)
        memory = provider.memory(device)
        return self._keep(_Buffer(memory, memory.allocate(channel.restore_type(message.arguments["type"]))))

    def upload(self, message: Message) -> None:
        target: _Buffer = self._object(message)
        try:
            (array,) = self._parcel(message).get(message.arguments["inputs"], copy=False)
            target.memory.upload(array, target.buffer)
            target.failure = None
        except (TriviumError, MemoryError) as error:
            target.failure = error

    def download(self, message: Message) -> Any:
        sources: list[_Buffer] = [self._objects[handle] for handle in message.arguments["buffers"]]
        return self._parcel(message).put(sources[0].memory.download_all([x.readable() for x in sources]))

    def synchronize(self, message: Message) -> None:
        provider, device = self._open(message)
        provider.memory(device).synchronize()

    def shapes(self, message: Message) -> list[tuple[int, ...]]:
        sources: list[_Buffer] = [self._objects[handle] for handle in message.arguments["buffers"]]
        return sources[0].memory.shapes([each.buffer for each in sources])

    def appending(self, message: Message) -> int | None:
        executable = self._object(message).appending([Cache(*each) for each in message.arguments["caches"]])
        return None if executable is None else self._keep(executable)

    def bind(self, message: Message) -> int:
        inputs, outputs = (
            [self._objects[x] for x in message.arguments[key]] for key in ("inputs", "outputs")
        )
        launch = self._object(message).bind([x.buffer for x in inputs], [x.buffer for x in outputs])
        return self._keep(_Launch(launch, inputs, outputs))

    def launch(self, message: Message) -> Any:
        """Also downloads whichever buffers the message names."""
        bound: _Launch = self._object(message)
        for each in bound.inputs:
            each.readable()
        bound.launch()
        for each in bound.outputs:
            each.failure = None
        return self.download(message) if "buffers" in message.arguments else None

    def _keep(self, value: Any) -> int:
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def _object(self, message: Message) -> Any:
        return self._objects[message.arguments["handle"]]

    def _parcel(self, message: Message) -> Parcel:
        return Parcel(self._shared.view(message.arguments["region"]), message.arguments["used"])

    def _open(self, message: Message) -> tuple[Provider, Device]:
        device = _device(message)
        # A provider may open its devices while it lists them, as it has in the parent.
        registry.discover(device.emulated, (device.provider,))
        self._opened.add(device)
        return registry.provider(device.provider), device

    def _store(self, message: Message) -> _ParentStore:
        store = self._stores[message.number] = _ParentStore(self._server, message.number)
        return store

    def _effort(self, message: Message) -> Effort:
        tuning_seconds, has_store, key = message.arguments["effort"]
        return Effort(tuning_seconds, self._store(message) if has_store else None, key)


def _device(message: Message) -> Device:
    return msgspec.convert(message.arguments["device"], Device)


def _settings(message: Message) -> Settings:
    return msgspec.convert(message.arguments["settings"], Settings)


def _model(message: Message) -> Model:
    return channel.restore_model(message.arguments["model"], message.payloads)
