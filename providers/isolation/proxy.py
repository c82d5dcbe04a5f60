"""A provider whose subgraphs and buffers live in a child process, so that a driver cannot end this one."""

from __future__ import annotations

import dataclasses
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trivium.graph.errors import DataError, DeviceError
from trivium.graph.model import ValueType
from trivium.graph.state.caches import Cache
from trivium.providers.interface import (
    HOST,
    Device,
    DeviceExecutable,
    Effort,
    Executable,
    HostExecutable,
    Launch,
    Memory,
    Missing,
    Provider,
    Settings,
    Store,
)
from trivium.providers.isolation import channel, limits
from trivium.providers.isolation.channel import Parcel
from trivium.providers.isolation.shared import Region
from trivium.providers.isolation.supervisor import Child

if TYPE_CHECKING:
    from trivium.graph.model import Model

_children: dict[tuple[str, str], Child] = {}
_starting: dict[tuple[str, str], threading.Lock] = {}


class IsolatedProvider(Provider):
    """Once a child has ended, all that it held raises `DeviceError`, and the next compile starts another."""

    def __init__(self, inner: Provider) -> None:
        self.name, self._inner = inner.name, inner

    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        return self._inner.devices(emulate)

    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        return self._inner.support(_plain(device), model)

    def variants(self, device: Device, model: Model) -> Sequence[Settings]:
        return self._inner.variants(_plain(device), model)

    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> Executable:
        child = _child_of(device)
        arguments, payloads = channel.describe_compile(_plain(device), model, settings, effort)
        seconds = limits.compile_seconds() + 2 * effort.tuning_seconds
        handle, on_host = child.call("compile", arguments, seconds, payloads, effort.store)
        if on_host:
            return _HostExecutable(child, handle, [model.types[name] for name in model.outputs])
        return _DeviceExecutable(child, handle)

    def memory(self, device: Device) -> Memory:
        return _Memory(_plain(device))

    def time_operations(
        self, device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
    ) -> Mapping[str, float] | None:
        child = _child_of(device)
        arguments, payloads = channel.describe_compile(_plain(device), model, settings, Effort())
        region, _, packed = _pack(child, inputs, 0)
        seconds = child.call("time_operations", arguments | packed, limits.compile_seconds(), payloads)
        child.pool.give_back(region)
        return seconds


class _Remote:
    """An object in the child, which lives as long as this one."""

    def __init__(self, child: Child, handle: int) -> None:
        self.child, self.handle = child, handle
        self._seconds = limits.run_seconds()
        weakref.finalize(self, child.hold(handle))

    def call(self, verb: str, **arguments: Any) -> Any:
        return self.child.call(verb, {"handle": self.handle, **arguments}, self._seconds)

    def exchange(self, verb: str, inputs: Sequence[Any], room: int, **more: Any) -> Any:
        """A call that takes and gives tensors. `room` is the shared memory to set aside for its result."""
        region, parcel, arguments = _pack(self.child, inputs, room)
        try:
            result = parcel.get(self.call(verb, **arguments, **more), copy=True)
        except Exception:
            # Not after an interrupt, when the child may still write there.
            self.child.pool.give_back(region)
            raise
        self.child.pool.give_back(region)
        return result

    def fetch(self, verb: str, buffers: Sequence[_Buffer]) -> list[np.ndarray]:
        """A call that gives the values of these buffers."""
        room = sum(buffer.room for buffer in buffers)
        arrays = self.exchange(verb, [], room, buffers=self.handles_of(buffers))
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.room = max(buffer.room, channel.room_for(array))
        return arrays

    def handles_of(self, buffers: Sequence[Any]) -> list[int]:
        if any(_own(buffer).child is not self.child for buffer in buffers):
            raise DeviceError(
                f"{self.child.subject} was opened again after a failure, and what it held before is gone. "
                "Make the graph and its tensors again."
            )
        return [buffer.handle for buffer in buffers]

    def remember(self, store: Store, key: str) -> None:
        self.child.call(
            "remember", {"handle": self.handle, "key": key}, limits.compile_seconds(), None, store
        )


class _HostExecutable(_Remote, HostExecutable):
    def __init__(self, child: Child, handle: int, outputs: Sequence[ValueType]) -> None:
        super().__init__(child, handle)
        self._room = sum(type.nbytes for type in outputs)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        outputs = self.exchange("run", inputs, self._room)
        self._room = max(self._room, channel.room_for(outputs))
        return outputs


class _Buffer(_Remote):
    def __init__(self, child: Child, handle: int, type: ValueType) -> None:
        super().__init__(child, handle)
        self.type, self.room = type, type.nbytes
        self.is_wanted = False
        """Whether its latest value was downloaded, as its next one then probably will be."""
        self.fetched: list[np.ndarray] = []
        """Its value, if that came back with the launch and nobody has taken it yet."""

    def write(self, array: np.ndarray) -> None:
        if self.type.is_static and ValueType.of(array) != self.type:
            raise DataError(f"a {ValueType.of(array)} array does not fit a {self.type} tensor.")
        self.forget()
        region, _, arguments = _pack(self.child, [array], 0)
        self.child.notify(("upload", {"handle": self.handle, **arguments}), region, self._seconds)

    def forget(self) -> None:
        self.is_wanted, self.fetched = False, []

    def take(self) -> np.ndarray | None:
        self.is_wanted = True
        try:
            return self.fetched.pop()
        except IndexError:
            return None


class _Memory(Memory):
    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, type: ValueType) -> _Buffer:
        child = _child_of(self._device)
        arguments = {"device": self._device, "type": channel.describe_type(type)}
        return _Buffer(child, child.call("allocate", arguments, limits.run_seconds()), type)

    def upload(self, array: np.ndarray, buffer: Any) -> None:
        _own(buffer).write(array)

    def download(self, buffer: Any) -> np.ndarray:
        return self.download_all([buffer])[0]

    def download_all(self, buffers: Sequence[Any]) -> list[np.ndarray]:
        arrays = [_own(buffer).take() for buffer in buffers]
        absent = [buffer for buffer, array in zip(buffers, arrays, strict=True) if array is None]
        fetched = iter(absent[0].fetch("download", absent) if absent else ())
        return [next(fetched) if array is None else array for array in arrays]

    def shapes(self, buffers: Sequence[Any]) -> list[tuple[int, ...]]:
        if all(each.type.is_static for each in buffers):
            return super().shapes(buffers)
        return list(map(tuple, buffers[0].call("shapes", buffers=buffers[0].handles_of(buffers))))

    def synchronize(self) -> None:
        child = _children.get(_key(self._device))
        if child is not None and child.holds_anything:
            child.call("synchronize", {"device": self._device}, limits.run_seconds())


class _DeviceExecutable(_Remote, DeviceExecutable):
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Launch:
        handle = self.call("bind", inputs=self.handles_of(inputs), outputs=self.handles_of(outputs))
        return _Launch(self.child, handle, outputs)

    def appending(self, caches: Sequence[Cache]) -> DeviceExecutable | None:
        handle = self.call("appending", caches=[(each.input, each.output, each.axis) for each in caches])
        return None if handle is None else _DeviceExecutable(self.child, handle)


class _Launch(_Remote, Launch):
    """The outputs that were downloaded last time come back with the reply, so a request is one round trip."""

    def __init__(self, child: Child, handle: int, outputs: Sequence[_Buffer]) -> None:
        super().__init__(child, handle)
        self._outputs = tuple(outputs)

    def __call__(self) -> None:
        wanted = [buffer for buffer in self._outputs if buffer.is_wanted]
        for buffer in self._outputs:
            buffer.forget()
        if not wanted:
            self.call("launch")
            return
        for buffer, array in zip(wanted, self.fetch("launch", wanted), strict=True):
            buffer.fetched = [array]


def _own(buffer: Any) -> _Buffer:
    if not isinstance(buffer, _Buffer):
        raise DataError("a tensor is not on the isolated device. Create it in the same context.")
    return buffer


def _pack(child: Child, inputs: Sequence[Any], room: int) -> tuple[Region, Parcel, dict[str, Any]]:
    child.check()  # After a fork, the memory is not this process's to write.
    try:
        region = child.pool.borrow(channel.room_for(inputs) + room)
    except OSError as error:
        raise DeviceError(f"there is no memory to share with {child.subject}: {error}. Free some.") from error
    parcel = Parcel(child.pool.view(region))
    return region, parcel, {"inputs": parcel.put(inputs), "region": region, "used": parcel.used}


def _plain(device: Device) -> Device:
    return dataclasses.replace(device, isolated=False)


def _key(device: Device) -> tuple[str, str]:
    """Devices that share a memory space share a process. The rest fail alone."""
    return device.provider, device.id if device.space == HOST else device.space


def _child_of(device: Device) -> Child:
    key = _key(device)
    with _starting.setdefault(key, threading.Lock()):
        if key not in _children or not _children[key].claim():
            _children[key] = Child(device.label)
        return _children[key]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_starting.clear)
