"""The errors for a process that has run out of memory or of threads."""

from trivium.graph.errors import DeviceError


def out_of_memory(error: MemoryError) -> DeviceError:
    cause = f" ({error})" if str(error) else ""
    return DeviceError(f"the process ran out of memory{cause}. Free some, or use smaller inputs.")


def out_of_threads(error: RuntimeError) -> DeviceError:
    return DeviceError(f"the process may start no more threads ({error}). Raise its limit, or use run.")
