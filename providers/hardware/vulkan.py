"""Asks the Vulkan loader for what wgpu keeps to itself: each card's address, UUID, LUID and memory."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
from ctypes import byref, c_char, c_uint8, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from trivium.providers.hardware.card import Card, marks_of
from trivium.providers.native_output import captured_stderr

logger = logging.getLogger(__name__)

_VERSION_1_2 = 1 << 22 | 2 << 12
_INTEGRATED, _SOFTWARE = 1, 4
_DEVICE_LOCAL = 1


def _structure(**fields: Any) -> Any:
    """A structure that starts, as Vulkan's do, with its type and the next one in its chain."""
    members = [("type", c_uint32), ("next", c_void_p), *fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": members})


_Application = _structure(name=c_void_p, version=c_uint32, engine=c_void_p, revision=c_uint32, api=c_uint32)
_Instance = _structure(flags=c_uint32, application=c_void_p, no_layers_or_extensions=c_uint64 * 4)
_Properties = _structure(
    versions=c_uint32 * 2,
    vendor=c_uint32,
    product=c_uint32,
    kind=c_uint32,
    name=c_char * 256,
    rest=c_uint64 * 128,
)
_Ids = _structure(uuid=c_uint8 * 16, driver=c_uint8 * 16, luid=c_uint64, mask=c_uint32, has_luid=c_uint32)
_Driver = _structure(id=c_uint32, name=c_char * 256, info=c_char * 256, conformance=c_uint32)
_Address = _structure(domain=c_uint32, bus=c_uint32, slot=c_uint32, function=c_uint32)


class _Heap(ctypes.Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _Memory(ctypes.Structure):
    _fields_ = (("types", c_uint32 * 65), ("count", c_uint32), ("heaps", _Heap * 16))


def prepare_drivers() -> None:
    """Call this before anything loads a Vulkan driver."""
    if sys.platform == "linux":
        # With AVX-512, the LLVM 15 in Debian 12's lavapipe miscompiles bitwise logic on the result of a
        # select: tanh(softplus(x)) comes out as denormals. This keeps Mesa to AVX2. It is read when the
        # driver loads, before its version can be asked.
        os.environ.setdefault("GALLIUM_OVERRIDE_CPU_CAPS", "avx")


@cache
def cards(software: bool = False) -> tuple[Card, ...]:
    """In the loader's order, which is also wgpu's. Empty where there is no Vulkan."""
    prepare_drivers()
    try:
        library = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
        with captured_stderr():
            described = [_describe(library, handle) for handle in _physical_devices(library)]
    except (OSError, AttributeError) as error:
        logger.debug("Vulkan cannot be asked about the cards: %s", error)
        return ()
    return tuple(card for card, kind in described if software or kind != _SOFTWARE)


def _physical_devices(library: Any) -> list[c_void_p]:
    application = _Application(type=0, api=_VERSION_1_2)
    request, instance = _Instance(type=1, application=ctypes.addressof(application)), c_void_p()
    # The instance is never destroyed: that unloads the drivers, which an engine is about to load again.
    if status := library.vkCreateInstance(byref(request), None, byref(instance)):
        raise OSError(f"vkCreateInstance gave {status}")
    count, handles = c_uint32(64), (c_void_p * 64)()
    if (status := library.vkEnumeratePhysicalDevices(instance, byref(count), handles)) < 0:
        raise OSError(f"vkEnumeratePhysicalDevices gave {status}")
    return [c_void_p(handle) for handle in handles[: count.value]]


def _describe(library: Any, handle: c_void_p) -> tuple[Card, int]:
    # A driver leaves a structure that it does not know as it is: all zeros, which mean unknown.
    address = _Address(type=1000212000)
    driver = _Driver(type=1000196000, next=ctypes.addressof(address))
    ids = _Ids(type=1000071004, next=ctypes.addressof(driver))
    properties, memory = _Properties(type=1000059001, next=ctypes.addressof(ids)), _Memory()
    library.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    library.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    place = f"{address.domain:x}:{address.bus:x}:{address.slot:x}"
    card = Card(
        properties.vendor,
        properties.product,
        properties.name.decode(errors="replace"),
        marks_of(place, bytes(ids.uuid), ids.luid if ids.has_luid else 0),
        max((heap.size for heap in memory.heaps[: memory.count] if heap.flags & _DEVICE_LOCAL), default=None),
        driver.info.decode(errors="replace"),
        properties.kind == _INTEGRATED,
    )
    return card, properties.kind
