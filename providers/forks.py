"""Keeps the CPU engines usable in a forked child, which has none of the parent's threads."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import time

_POLL_SECONDS = 0.001


class _Gate:
    """Marks the calls into an engine. A fork waits for them to end, since it would copy their locks held."""

    def __init__(self) -> None:
        # Appending and removing are atomic, so a request takes no lock.
        self._inside: list[int] = []
        self._forking = threading.Lock()

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._inside.append(thread)
        while self._forking.locked() and self._inside.count(thread) == 1:
            self._inside.remove(thread)
            time.sleep(_POLL_SECONDS)
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        self._inside.remove(threading.get_ident())

    def close(self) -> None:
        self._forking.acquire()
        while set(self._inside) - {threading.get_ident()}:
            time.sleep(_POLL_SECONDS)

    def open(self) -> None:
        self._forking.release()

    def open_in_child(self) -> None:
        self._inside[:] = [thread for thread in self._inside if thread == threading.get_ident()]
        self.open()


in_engine = _Gate()


@functools.cache
def abandon_in_children(engine: object) -> None:
    """For an engine that, when it is freed or its library is unloaded, waits for threads that are gone."""

    def in_child() -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            # This runs once Python has finished, with the exit status, and before the library's destructors.
            libc.on_exit(libc._exit, None)

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


if sys.platform != "win32":
    os.register_at_fork(
        before=in_engine.close, after_in_parent=in_engine.open, after_in_child=in_engine.open_in_child
    )
