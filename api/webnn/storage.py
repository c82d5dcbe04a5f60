"""The data behind a tensor, in whichever memory space holds it now."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import numpy as np

from trivium.graph.model import ValueType
from trivium.providers import registry
from trivium.providers.interface import HOST, Device, Memory
from trivium.webnn.descriptors import Descriptor, as_data_type


def memory_of(device: Device) -> Memory:
    return registry.provider_of(device).memory(device)


class _Loan:
    """Returns a buffer to a list of spares when its storage goes."""

    def __init__(self, buffer: Any, spares: deque[Any] | None) -> None:
        self.buffer, self.spares = buffer, spares

    def __del__(self) -> None:
        if self.spares is not None:
            self.spares.append(self.buffer)


class Storage:
    """Only jobs on the context's timeline may touch `home`, `data` and `error`.

    Eager use makes one for every operation, so what it does not touch has its default in the class.
    """

    home: Device | None = None
    data: Any = None
    """An array on the host, else a buffer. `None` until something is written to a new result."""
    error: BaseException | None = None
    """Why the work that last wrote here failed. Whoever reads gets the error."""
    fixed = False
    """Whether it stays at its home. Otherwise it moves to the device that uses it."""
    shared = False
    """Whether the caller can reach `data` too, so that it must be written in place."""
    _loan: _Loan | None = None

    def __init__(self, descriptor: Descriptor, deferred: Any = None) -> None:
        self.descriptor = descriptor
        self.deferred = deferred
        """The eager operation, if any, that has yet to compute it, as its result at `position`."""
        self.position = 0
        self.constant = False
        self.held = False
        """Whether a tensor stands for it."""
        self.uses = 0
        """How many eager operations may yet read it."""

    @classmethod
    def of(cls, array: np.ndarray) -> Storage:
        """Keeps the array itself."""
        storage = cls(Descriptor(array.shape, as_data_type(array.dtype)))
        storage.data = array
        return storage

    @property
    def type(self) -> ValueType:
        return ValueType(np.dtype(self.descriptor.data_type), self.descriptor.shape)

    @property
    def space(self) -> str:
        return HOST if self.home is None else self.home.space

    def raise_error(self) -> None:
        if self.error is not None:
            raise copy.copy(self.error) from self.error

    def view(self) -> np.ndarray:
        """The values on the host. The array may be the storage's own."""
        self.raise_error()
        return self.data if self.home is None else memory_of(self.home).download(self.data)

    def read(self) -> np.ndarray:
        return self.view().copy() if self.home is None else self.view()

    def write(self, array: np.ndarray, *, owned: bool = False) -> None:
        """With `owned`, nobody else has the array, so the host can keep it without a copy."""
        if self.home is not None:
            memory_of(self.home).upload(array, self.data)
        elif self.data is not None and (self.shared or not owned):
            np.copyto(self.data, array)
        else:
            self.data = array if owned else np.array(array, order="C")
        self.error = None

    def move(self, home: Device | None, *, keep: bool = True, spares: deque[Any] | None = None) -> None:
        """Go to another memory space: with the values if `keep`, else ready to be overwritten."""
        if self.space == (HOST if home is None else home.space):
            return
        data = self.view() if keep else None
        if home is not None:
            memory = memory_of(home)
            buffer = spares.pop() if spares else memory.allocate(self.type)
            if data is not None:
                memory.upload(data, buffer)
            data = buffer
        self.home, self.data = home, data
        self._loan = _Loan(data, spares) if home else None

    def share(self) -> None:
        self.fixed = self.shared = True
        if self._loan:
            self._loan.spares = None

    def successor(self) -> Storage:
        """A storage to take this one's place in its tensor, while eager operations need the old values."""
        fresh = Storage(self.descriptor)
        fresh.fixed, fresh.shared = self.fixed, self.shared
        if self.shared:
            fresh.home, fresh.data, self.data = self.home, self.data, self.read()
            self.home = None
            self.fixed = self.shared = False
        else:
            fresh.move(self.home, keep=False)
        return fresh
