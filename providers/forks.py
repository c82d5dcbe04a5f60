"""Keeps the CPU engines usable in a forked child, which has none of the parent's threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
import time
from pathlib import Path

_POLL_SECONDS = 0.001
# An idle worker falls asleep well within this. A thread that is still busy then belongs to another library.
_SETTLING_SECONDS = 1.0
_STATE_AND_SWITCHES = re.compile(rb"^(?:State|\w+_ctxt_switches):\s+(\w+)", re.MULTILINE)


class _Gate:
    """Marks the calls into an engine. A fork waits for them to end, since it would copy their locks held."""

    def __init__(self) -> None:
        # Appending and removing are atomic, so a request takes no lock.
        self._inside: list[int] = []
        self._forking = threading.Lock()
        self._used_since_fork = False

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._inside.append(thread)
        while self._forking.locked() and self._inside.count(thread) == 1:
            self._inside.remove(thread)
            time.sleep(_POLL_SECONDS)
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        self._used_since_fork = True
        self._inside.remove(threading.get_ident())

    def close(self) -> None:
        self._forking.acquire()
        while set(self._inside) - {threading.get_ident()}:
            time.sleep(_POLL_SECONDS)
        if self._used_since_fork:
            self._used_since_fork = False
            _wait_for_workers_to_sleep()

    def open(self) -> None:
        self._forking.release()

    def open_in_child(self) -> None:
        self._inside[:] = [thread for thread in self._inside if thread == threading.get_ident()]
        self.open()


def _wait_for_workers_to_sleep() -> None:
    """An engine's workers still take its locks after a call has returned, on their way to sleep."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while time.monotonic() < deadline:
        threads = _native_threads()
        # Threads are read one by one, so a second look must show that none woke another in between.
        if all(state == b"S" for state, *_ in threads.values()) and threads == _native_threads():
            return
        time.sleep(_POLL_SECONDS)


def _native_threads() -> dict[str, list[bytes]]:
    """The state and the counts of context switches of each thread that is not Python's. Only Linux tells."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()} | {str(threading.get_native_id())}
    threads = {}
    for folder in Path("/proc/self/task").glob("*"):
        if folder.name not in pythons:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
                threads[folder.name] = _STATE_AND_SWITCHES.findall((folder / "status").read_bytes())
    return threads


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
