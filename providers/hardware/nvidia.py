"""Asks NVIDIA's driver about its cards: NVML for all that the machine has, and CUDA for those it may use."""

from __future__ import annotations

import ctypes
import logging
import sys
from ctypes import byref, c_char, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

from trivium.providers.hardware.card import NVIDIA, Card, marks_of

logger = logging.getLogger(__name__)

_CUDA_INTEGRATED = 18


class _Pci(ctypes.Structure):
    _fields_ = (
        ("old_address", c_char * 16),
        ("place", c_uint * 3),
        ("ids", c_uint),
        ("subsystem", c_uint),
        ("address", c_char * 32),
    )


@cache
def cards() -> tuple[Card, ...]:
    """As `nvidia-smi` lists them. This starts no CUDA, so the process may still fork."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        _call(nvml.nvmlInit_v2)
        try:
            count = c_uint()
            _call(nvml.nvmlDeviceGetCount_v2, byref(count))
            return tuple(_managed_card(nvml, index) for index in range(count.value))
        finally:
            nvml.nvmlShutdown()
    except (OSError, AttributeError) as error:
        logger.debug("NVML cannot be asked about the cards: %s", error)
        return ()


def _managed_card(nvml: Any, index: int) -> Card:
    handle, pci, memory = c_void_p(), _Pci(), (c_ulonglong * 3)()
    name, uuid, driver = (ctypes.create_string_buffer(96) for _ in range(3))
    _call(nvml.nvmlDeviceGetHandleByIndex_v2, index, byref(handle))
    _call(nvml.nvmlDeviceGetPciInfo_v3, handle, byref(pci))
    # These may be withheld, as the memory is of a card that is cut into slices. They then stay empty.
    nvml.nvmlDeviceGetName(handle, name, len(name))
    nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
    nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    nvml.nvmlSystemGetDriverVersion(driver, len(driver))
    digits = uuid.value.decode().partition("-")[2].replace("-", "")
    marks = marks_of(pci.address.decode(), bytes.fromhex(digits))
    return Card(NVIDIA, pci.ids >> 16, name.value.decode(), marks, memory[0] or None, driver.value.decode())


def cuda_cards() -> list[Card]:
    """By CUDA's `device_id`. Raises `OSError`. A fork of a process that called this cannot use CUDA."""
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    _call(cuda.cuInit, 0)
    count = c_int()
    _call(cuda.cuDeviceGetCount, byref(count))
    return [_cuda_card(cuda, ordinal) for ordinal in range(count.value)]


def _cuda_card(cuda: Any, ordinal: int) -> Card:
    device, memory, integrated = c_int(), c_size_t(), c_int()
    name, address, uuid = (ctypes.create_string_buffer(size) for size in (256, 32, 16))
    _call(cuda.cuDeviceGet, byref(device), ordinal)
    _call(cuda.cuDeviceGetName, name, len(name), device)
    _call(cuda.cuDeviceTotalMem_v2, byref(memory), device)
    _call(cuda.cuDeviceGetAttribute, byref(integrated), _CUDA_INTEGRATED, device)
    _call(cuda.cuDeviceGetPCIBusId, address, len(address), device)
    _call(cuda.cuDeviceGetUuid, uuid, device)
    marks = marks_of(address.value.decode(), uuid.raw)
    return Card(NVIDIA, 0, name.value.decode(), marks, memory.value, integrated=bool(integrated.value))


def _call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise OSError(f"{function.__name__} gave status {status}")
