"""Keeps the engines safe when the process forks, which leaves their threads behind, or exits."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from typing import Protocol

from trivium.graph.errors import DeviceError
from trivium.providers.interface import Device

CAUSE = "it was opened before this process forked. Compile after the fork, or start processes with 'spawn'."


class _Owner(Protocol):
    def disown(self, devices: frozenset[str]) -> None: ...


exiting = threading.Event()
"""Set when the interpreter exits. Long work on another thread should watch it and stop early."""
owners: weakref.WeakSet[_Owner] = weakref.WeakSet()
"""Whatever holds engines, and must let go of some in a child."""
_opened: set[str] = set()
_inherited: set[str] = set()


def claim(device: Device) -> None:
    """Note that a device is in use here. Raises `DeviceError` if its driver belongs to the parent."""
    if device.id in _inherited:
        raise DeviceError(f"{device.label} cannot be used: {CAUSE}")
    if device.kind != "cpu":
        _opened.add(device.id)


def _in_child() -> None:
    _inherited.update(_opened)
    for owner in owners:
        # Freeing an engine's objects, even at exit, would wait for threads that are not here.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(owner))))
        owner.disown(frozenset(_inherited))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_in_child)
