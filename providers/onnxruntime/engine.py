"""Imports onnxruntime, and turns its exceptions into ours."""

from __future__ import annotations

import os
import re
from contextvars import ContextVar
from functools import cache
from typing import Any

from trivium.graph.errors import DataError, DeviceError, TriviumError, UnsupportedError
from trivium.providers.refusal import RefusedValuesError

CPU = "onnxruntime:cpu"

RUN_OPTIONS: ContextVar[Any] = ContextVar("run_options", default=None)
"""The `RunOptions` of the request that this thread serves, through which its caller can stop it."""

_DEVICE_FAULT = re.compile(
    r"bad_alloc|bad allocation|failed to allocate|out of memory|device.{0,12}(lost|removed|hung)"
    r"|is smaller than requested bytes"  # An arena has reached its limit.
    r"|(CUDA|CUDNN|CUBLAS|HIP) (failure|error)|cudaError|execution context enqueue failed"
    r"|DXGI_ERROR|\b(887A000[567]|8007000E)\b"  # DirectML gives a removed device or no memory by number.
    r"|Error executing model|QNN graph execute error|NPU crashed",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\(.*?\)(?: const)? )?"
)


@cache
def load() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        # On Windows the events go through the system's tracing, which the variable does not govern.
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def session_class() -> Any:
    """onnxruntime's own `InferenceSession`, even where Trivium's has taken its name."""
    return load().capi.onnxruntime_inference_collection.InferenceSession


def complaint(error: BaseException) -> str:
    """The engine's message, without status codes and C++ source positions."""
    return " ".join(_PREAMBLE.sub("", str(error)[:2000]).split())[:400].rstrip(". ") or type(error).__name__


def translate(error: Exception, device: str, *, running: bool) -> TriviumError:
    kind, text = type(error).__name__, complaint(error)
    if (
        isinstance(error, MemoryError)
        or kind in ("EPFail", "DeviceReset")
        or _DEVICE_FAULT.search(str(error))
    ):
        return DeviceError(f"{device} failed: {text}. Free some memory, or use another device.")
    if running and device != CPU:
        # A vendor's kernel may fail for causes of its own, so the reference has to judge the values.
        return RefusedValuesError(f"{device} failed on this request: {text}. Allow the CPU too.")
    if running and kind != "NotImplemented":
        return DataError(f"{device} rejects the values it was given: {text}. Check the inputs.")
    return UnsupportedError(
        f"{device} cannot {'run' if running else 'compile'} this: {text}. Allow another device."
    )
