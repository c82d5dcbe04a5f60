"""Imports OpenVINO, holds its one `Core`, and turns its exceptions into ours."""

from __future__ import annotations

import importlib
import os
import re
import sys
import threading
from functools import cache
from typing import Any

from trivium.graph.errors import DeviceError, TriviumError, UnsupportedError
from trivium.providers.forks import abandon_in_children
from trivium.providers.interface import Device
from trivium.providers.refusal import RefusedValuesError

_CONVERTER = "openvino.tools.ovc"
_DEVICE_FAULT = re.compile(
    r"bad_alloc|bad allocation|failed to allocate|out of memory|OUT_OF_\w*(MEMORY|RESOURCES)|DEVICE_LOST"
    r"|DEVICE_REQUIRES_RESET|DEVICE_NOT_AVAILABLE|ZE_RESULT_ERROR_UNINITIALIZED|ALLOCATION_FAILURE"
    r"|exceeded max size of memory|CL_EXEC_STATUS_ERROR",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"Exception from \S+|Check '.*?' failed at \S+|FrontEnd API failed with \w+:")
_lock = threading.RLock()


@cache
def load() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    with _lock:
        if "openvino" in sys.modules or _CONVERTER in sys.modules:
            return importlib.import_module("openvino")
        # OpenVINO imports its model converter if it can, which is slow and is what reports telemetry.
        sys.modules[_CONVERTER] = None  # pyright: ignore[reportArgumentType]
        try:
            module = importlib.import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]
        vars(module).setdefault("__getattr__", _import_converter)
        return module


def _import_converter(name: str) -> Any:
    """Keeps `openvino.convert_model` working for the rest of the program."""
    if name not in ("convert_model", "tools"):
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    converter = importlib.import_module(_CONVERTER)
    return converter.convert_model if name == "convert_model" else sys.modules["openvino.tools"]


@cache
def core() -> Any:
    core = load().Core()
    abandon_in_children(core)
    return core


def target(device: Device) -> str:
    """OpenVINO's name for the device, such as `GPU.1`. A stand-in's is `CPU`."""
    return "CPU" if device.emulated else dict(device.capabilities).get("target", device.kind.upper())


@cache
def supported_properties(name: str) -> frozenset[str]:
    return frozenset(core().get_property(name, "SUPPORTED_PROPERTIES"))


def complaint(error: BaseException) -> str:
    """The engine's message, without C++ source positions."""
    return " ".join(_PREAMBLE.sub("", str(error)[:4000]).split())[:400].rstrip(". ") or type(error).__name__


def translate(error: Exception, device: Device, *, running: bool) -> TriviumError:
    text = complaint(error)
    if isinstance(error, MemoryError) or _DEVICE_FAULT.search(str(error)):
        return DeviceError(f"{device.label} was lost or ran out of memory: {text}. Use another device.")
    if running:
        # OpenVINO also rejects some valid values, such as negative indices, so the reference has to judge.
        return RefusedValuesError(f"{device.label} rejects these values: {text}. Allow onnxruntime too.")
    return UnsupportedError(f"{device.label} cannot compile this: {text}. Allow another device.")
