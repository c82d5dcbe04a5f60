"""Lets the process exit while a daemon thread is still inside an engine."""

import ctypes
import sys


def abandon_threads() -> bool:
    """Call this as the interpreter exits. If it returns `False`, such a thread must be waited for.

    Two things would otherwise crash the process. A thread that comes back from C++ to an interpreter that
    is shutting down is unwound by force, which C++ answers with `std::terminate`; so that is made to park the
    thread, as Python itself does from 3.14. And the engines' static destructors would run under the thread's
    feet; so the process ends before them, with its own status, once Python has finalised everything.
    """
    if sys.platform != "linux":
        return False
    try:
        libc, runtime = ctypes.CDLL(None), ctypes.CDLL("libstdc++.so.6")
        set_terminate, on_exit = runtime["_ZSt13set_terminatePFvvE"], libc.on_exit
    except (OSError, AttributeError):  # This is not glibc with libstdc++.
        return False
    set_terminate(libc.pause)
    return on_exit(libc["_exit"], None) == 0
